"""Works out which nodes of a graph each generated kernel computes, from the two texts that Inductor's cache keeps.

A Triton kernel's nodes are listed in a comment. A C++ kernel's are not written anywhere, so they are found from the
data's flow: they are those between the buffers that it reads and the buffers that it writes.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .places import Place, function_name

_KERNEL = re.compile(r"((?:^#.*\n)*)^(\w+) = async_compile\.(?:cpp_pybinding|triton|multi_kernel)\(", re.MULTILINE)
_LISTED_NODE = re.compile(r"^#   %(\w+) : .* = call_function\[", re.MULTILINE)
_PLACE = re.compile(r" File: (.+?):(\d+) in (.+?), code: (.*)")
_NODE = re.compile(r' {8}(\w+)(?:: "([^"]*)")? = (.*?)(?:;  .* = None)?')
_NAME = re.compile(r"(?<![\w.'])[A-Za-z_]\w*(?![\w.(]| ?=)")
_VIEWS = {
    *("view", "reshape", "_unsafe_view", "permute", "t", "transpose", "expand", "squeeze", "unsqueeze", "alias"),
    *("detach", "slice", "select", "split", "split_with_sizes", "unbind", "as_strided"),
}


@dataclass(eq=False)
class Node:
    op: str = ""  # empty for an input or a constant
    inputs: list[Node] = field(default_factory=list)
    place: Place | None = None
    order: int = 0
    item: int | None = None  # which of its input's results it is
    is_given: bool = True  # an input, or the result of a call that is no generated kernel

    @property
    def base(self) -> Node:
        """The node whose memory this one shows."""
        node = self
        while node.inputs and (node.op in _VIEWS or (node.item is not None and node.inputs[0].op in _VIEWS)):
            node = node.inputs[0]
        return node


@dataclass(eq=False)
class _Call:
    kernel: str
    buffers: list[str]
    results: list[Node] = field(default_factory=list)
    reads: set[Node] = field(default_factory=set)
    nodes: set[Node] = field(default_factory=set)
    joins: bool = False  # writes parts of a concatenation
    _computable: dict[Node, bool] = field(default_factory=dict)

    def can_compute(self, node: Node) -> bool:
        """Inductor computes a cheap node again in each kernel that needs it."""
        if node not in self._computable:
            given_first = sorted(node.inputs, key=lambda each: not each.base.is_given)  # which keeps the search shallow
            self._computable[node] = node in self.reads or (
                not node.is_given and all(map(self.can_compute, given_first))
            )
        return self._computable[node]


def fused_nodes(source: str, graph_text: str) -> dict[str, list[Node]]:
    """For each kernel that `source` defines, in the graph's order. Views, which do no work, are left out."""
    nodes, outputs = _read_graph(graph_text)
    found = {
        name: {nodes[listed] for listed in _LISTED_NODE.findall(comment) if listed in nodes}
        for comment, name in _KERNEL.findall(source)
    }
    unlisted = {name for name, listed in found.items() if not listed}
    if unlisted and nodes:
        for call in _DataFlow(nodes, outputs, set(found)).follow(list(_statements(source))):
            if call.kernel in unlisted:
                found[call.kernel] |= call.nodes
    return {
        name: sorted([node for node in own if node.base is node and node.item is None] or own, key=lambda n: n.order)
        for name, own in found.items()
    }


def places_in(graph_text: str) -> list[Place]:
    return list(dict.fromkeys(map(_place, _PLACE.finditer(graph_text))))


def _place(found: re.Match[str]) -> Place:
    return Place(found[1], int(found[2]), function_name(found[3]), found[4].strip())


def _read_graph(text: str) -> tuple[dict[str, Node], list[Node | None]]:
    """Of `GraphModule.print_readable()`: the tensors by name, and the outputs. Subgraphs are not read."""
    nodes: dict[str, Node] = {}
    place = None
    for line in text.splitlines():
        if line.startswith("    def forward("):
            nodes.update((name, Node()) for name in re.findall(r'(\w+): "(?!Sym\()', line))
        elif line.lstrip().startswith("#"):
            place = _place(found) if (found := _PLACE.search(line)) else None
        elif line.startswith("        return "):
            return nodes, [nodes.get(ast.unparse(item)) for item in _items(ast.parse(line[15:], mode="eval").body)]
        elif (found := _NODE.fullmatch(line)) and not (found[2] or "").startswith("Sym("):
            name, value = found[1], found[3]
            inputs = [nodes[each] for each in _NAME.findall(value) if each in nodes]
            if item := re.fullmatch(r"\w+\[(\d+)\]", value):
                nodes[name] = Node("getitem", inputs, place, len(nodes), int(item[1]), is_given=False)
            else:
                op = _op_name(value.partition("(")[0]) if "(" in value else ""
                nodes[name] = Node(op, inputs, place, len(nodes), is_given=not op)
    return nodes, []


def _op_name(target: str) -> str:
    """`mm` for both `torch.ops.aten.mm.default` and `extern_kernels.mm`."""
    parts = target.removeprefix("torch.ops.").split(".")
    return parts[min(1, len(parts) - 1)].removeprefix("bias_")


def _items(value: ast.expr | None) -> list[ast.expr]:
    return value.elts if isinstance(value, (ast.Tuple, ast.List)) else [value] if value else []


def _statements(source: str) -> Iterator[ast.stmt]:
    def flat(body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            yield from flat(statement.body) if isinstance(statement, ast.With) else [statement]

    for outer in ast.parse(source).body:
        for inner in outer.body if isinstance(outer, ast.ClassDef) else [outer]:
            if isinstance(inner, ast.FunctionDef) and inner.name == "call":
                yield from flat(inner.body)


class _DataFlow:
    """Finds the node in each buffer that is an input, an output, or an argument or result of a library call."""

    def __init__(self, nodes: dict[str, Node], outputs: list[Node | None], kernels: set[str]) -> None:
        self._nodes, self._outputs, self._kernels = nodes, outputs, kernels
        self._holds = {name: node for name, node in nodes.items() if node.is_given}  # by buffer, as far as known
        self._inputs = set(self._holds)
        self._writers: dict[str, list[_Call]] = defaultdict(list)
        self._reuses: dict[str, str] = {}  # the buffer whose memory each has taken over
        self._aliases: dict[str, str] = {}  # the buffer that each is a part of, or another name for
        self._calls: list[_Call] = []

    def follow(self, statements: list[ast.stmt]) -> list[_Call]:
        library_calls: dict[str, list[tuple[str, list[str]]]] = defaultdict(list)
        picks, returned, written = [], [], set(self._inputs)
        deleting = {statement.lineno for statement in statements if isinstance(statement, ast.Delete)}
        for statement in statements:
            value = getattr(statement, "value", None)
            target = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else ""
            called = ast.unparse(value.func).removesuffix(".run") if isinstance(value, ast.Call) else ""
            buffers = self._buffers(value) if value else []
            if isinstance(statement, ast.Return):
                returned = [self._buffers(item) for item in _items(value)]
            elif value and called in self._kernels:
                self._calls.append(call := _Call(called, buffers))
                for name, buffer in zip(self._names(value), buffers):
                    if name not in written:
                        self._writers[buffer].append(call)
                        call.joins |= name != buffer
                written.update(self._names(value), buffers)
            elif isinstance(value, ast.Subscript) and buffers:
                picks.append((target, buffers[0], ast.unparse(value.slice)))
                written.add(target)
            elif isinstance(value, ast.Call) and called.startswith(("extern_kernels.", "torch.ops.", "aten.")):
                out = [buffers.pop() for keyword in value.keywords if keyword.arg == "out"]
                library_calls[_op_name(called)].append((target or "".join(out), buffers))
                written.update([target, *out])
            elif target and buffers and called in ("", "reinterpret_tensor"):
                (self._reuses if statement.lineno in deleting else self._aliases)[target] = buffers[0]
                if not called and target in self._aliases:
                    written.add(target)
        for op, calls in library_calls.items():
            self._match_library_calls(op, calls)
        items = {(node.inputs[0], str(node.item)): node for node in self._nodes.values() if node.inputs}
        for target, buffer, item in picks:
            if buffer in self._holds and (node := items.get((self._holds[buffer], item))):
                self._holds[target], node.is_given = node, True
        for buffers, output in zip(returned, self._outputs if len(returned) == len(self._outputs) else []):
            if buffers and output:
                self._note(buffers[0], output)
        self._assign_nodes()
        return self._calls

    def _names(self, value: ast.AST) -> list[str]:
        names = [each for each in ast.walk(value) if isinstance(each, ast.Name)]
        ordered = [name.id for name in sorted(names, key=lambda name: (name.lineno, name.col_offset))]
        return [name for name in ordered if name in self._inputs or re.fullmatch(r"buf\d+", name)]

    def _buffers(self, value: ast.AST) -> list[str]:
        return [self._aliases.get(name, name) for name in self._names(value)]

    def _match_library_calls(self, op: str, calls: list[tuple[str, list[str]]]) -> None:
        """Calls may be reordered, but their results are numbered in the graph's order."""
        nodes = [node for node in self._nodes.values() if node.op.rstrip("_") == op.rstrip("_")]
        for node in nodes:
            node.is_given = True
        calls = sorted(calls, key=lambda call: int(call[0][3:]) if call[0][3:].isdecimal() else 0)
        for (result, buffers), node in zip(calls, nodes if len(nodes) == len(calls) else []):
            self._holds[result] = node
            for buffer, given in zip(buffers, node.inputs if len(buffers) == len(node.inputs) else []):
                self._note(buffer, given)

    def _note(self, buffer: str, node: Node) -> None:
        self._holds.setdefault(buffer, node)
        for call in self._writers.get(buffer, ()):
            call.results.append(node)

    def _assign_nodes(self) -> None:
        last_users = {buffer: call for call in self._calls for buffer in call.buffers}
        names = {node: name for name, node in self._nodes.items()}
        for node in self._nodes.values():
            if node.op == "copy_" and node.inputs and (user := last_users.get(names[node.inputs[0].base])):
                user.results.append(node)  # it overwrites an input
        joins = [node for node in self._nodes.values() if node.op == "cat" and not node.is_given]
        done: set[Node] = set()
        readers: dict[Node, _Call] = {}
        for call in self._calls:
            written = [buffer for buffer in call.buffers if call in self._writers.get(buffer, ())]
            read = [self._reuses.get(each, "") if each in written else each for each in call.buffers]  # maybe in place
            call.reads = {self._holds[buffer].base for buffer in read if buffer in self._holds}
            readers.update(dict.fromkeys(call.reads, call))
            for buffer in written if call.joins else ():  # a concatenation that only another kernel reads
                if written.count(buffer) > 1 and buffer not in self._holds:
                    waiting = (node for node in joins if node not in done and node not in call.results)
                    for node in itertools.islice(filter(call.can_compute, waiting), 1):
                        self._note(buffer, node)
            _walk_back(call, readers, done)


def _walk_back(call: _Call, readers: dict[Node, _Call], done: set[Node]) -> None:
    """From a call's results. `readers` has each node's latest reader so far, and `done` the earlier calls' nodes."""
    waiting, own = [(node, call) for node in call.results], set()
    while waiting:
        node, owner = waiting.pop()
        if node in own or node.is_given or node in owner.reads or (node in done and not owner.can_compute(node)):
            continue
        # What needs a buffer that this call is not given came to it through one whose node is unknown.
        lacking = [each.base for each in node.inputs if each.base.is_given and each.base not in owner.reads]
        owner = next((readers[each] for each in lacking if each in readers and node.base is node), owner)
        own.add(node)
        owner.nodes.add(node)
        waiting += [(each, owner) for each in node.inputs]
    done |= own
