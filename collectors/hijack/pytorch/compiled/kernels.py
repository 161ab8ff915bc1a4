"""Makes each call of a generated kernel an op, and records the ops and lines that the kernel fuses."""

from __future__ import annotations

import ctypes
import functools
import gc
import json
import linecache
import re
import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from difflib import SequenceMatcher
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import loop
from ..patching import Undo, wrap
from .fusion import Node, fused_nodes, places_in
from .places import Place, parse_stack
from .rows import or_without, record_row, stand_down

_MISSING = "generated kernels"
_MOST_REGIONS = 1024
_MOST_LINES = 100  # of a kernel, so that its row fits in a record


class _Traced:
    """The lines that Dynamo has just traced. A cached graph has older ones, maybe of another file."""

    def __init__(self, places: list[Place]) -> None:
        self._places = list(dict.fromkeys(places))
        self._current = {place: place for place in places}

    def relocate(self, cached: list[Place], is_backward: bool) -> dict[Place, Place]:
        if not is_backward and not all(place in self._current for place in cached):
            before, now = ([place.code for place in places] for places in (cached, self._places))
            self._current = {}  # even a line that is still there may be another one with the same text
            for _, old, old_end, new, new_end in SequenceMatcher(None, before, now, autojunk=False).get_opcodes():
                if old_end - old == new_end - new:
                    self._current.update(zip(cached[old:old_end], self._places[new:new_end]))
        for place in cached:
            alike = [each for each in self._places if each.code == place.code] if place not in self._current else []
            if place in alike or len(alike) == 1:
                self._current[place] = place if place in alike else alike[0]
        return self._current


class _Launcher:
    """Stands for a Triton kernel in one module. The kernel itself is shared by graphs, and is pickled."""

    def __init__(self, kernel: Any, run: Callable[..., Any]) -> None:
        self._kernel, self.run = kernel, run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


class _Kernels:
    def __init__(self) -> None:
        self._traced: OrderedDict[str | None, _Traced] = OrderedDict()  # by region
        self._originals: weakref.WeakKeyDictionary[ModuleType, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._uses: Counter[str] = Counter()

    def note_trace(self, compile: Callable[..., Any], output: Any, graph: Any, /, *rest: Any, **keywords: Any) -> Any:
        with or_without(f"the lines of {_MISSING}"):
            parts = [each.graph for each in graph.modules() if isinstance(each, sys.modules["torch.fx"].GraphModule)]
            stacks = dict.fromkeys(node.stack_trace for part in parts for node in part.nodes if node.stack_trace)
            self._traced[_current_region()] = _Traced([place for stack in stacks for place in parse_stack(stack)[-1:]])
            while len(self._traced) > _MOST_REGIONS:
                self._traced.popitem(last=False)
        return compile(output, graph, *rest, **keywords)

    def note_loaded(self, finish: Callable[..., Any], graph: Any, /, *rest: Any, **keywords: Any) -> Any:
        """After compiling or loading from a cache, and before any CUDA graph is made."""
        with or_without(_MISSING):
            for module in [each for each in _loaded_modules() if each.key == graph.cache_key][-1:]:
                self.wrap_kernels(module, graph.source_code, _text_of(graph), _current_region())
        return finish(graph, *rest, **keywords)

    def wrap_earlier(self, graph_type: type) -> None:
        """Before a `profile` block. A program that has frozen its objects hides the graphs, and so their lines."""
        graphs = [each for each in gc.get_objects() if type(each) is graph_type] if _loaded_modules() else []
        by_key: dict[str, Any] = {vars(graph).get("cache_key", ""): graph for graph in graphs}
        for module in _loaded_modules():
            if graph := by_key.get(module.key):
                self.wrap_kernels(module, graph.source_code, _text_of(graph), None)
            elif hasattr(module, "call") and (path := Path(module.__file__)).exists():
                self.wrap_kernels(module, path.read_text(), "", None)

    def wrap_kernels(self, module: ModuleType, source: str, graph_text: str, region: str | None) -> None:
        if module in self._originals or not (probe := loop.probe):
            return
        is_backward = bool(re.search(r"^# AOT ID: .*_backward", source, re.MULTILINE))
        kernels, current = fused_nodes(source, ""), {}
        with or_without(f"the lines of {_MISSING}"):
            kernels, cached = fused_nodes(source, graph_text), places_in(graph_text)
            traced = self._traced.get(region)
            current = traced.relocate(cached, is_backward) if traced else _still_in_place(cached)
        originals = self._originals[module] = {name: getattr(module, name) for name in kernels}
        for kernel, nodes in kernels.items():
            self._uses[kernel] += 1
            name = kernel if self._uses[kernel] == 1 else f"{kernel} ({self._uses[kernel]})"
            row = _describe(kernel, nodes, current)
            record_row(
                "generated_kernels", name=name, region=region, backward=is_backward, code_file=module.__file__, **row
            )
            original, line = originals[kernel], f"{row['line']}\n{row['file']}" if "file" in row else ""
            described = (getattr(original, "run", original), name.encode(), line.encode(errors="surrogateescape"))
            run = probe.optap_torch_wrap_kernel(ctypes.py_object(described))
            setattr(module, kernel, _Launcher(original, run) if hasattr(original, "run") else run)

    def unwrap(self) -> None:
        for module, originals in list(self._originals.items()):
            vars(module).update(originals)


def follow_kernels(output_code: ModuleType) -> Undo:
    kernels, undo, compiled = _Kernels(), ExitStack(), getattr(output_code, "CompiledFxGraph", None)
    undo.callback(kernels.unwrap)
    if not (compiled and hasattr(compiled, "post_compile")):
        stand_down(_MISSING)
        return undo.close
    tracer = getattr(sys.modules.get("torch._dynamo.output_graph"), "OutputGraph", None)
    undo.callback(wrap(tracer, "call_user_compiler", kernels.note_trace))
    undo.callback(wrap(compiled, "post_compile", kernels.note_loaded))
    with or_without(_MISSING):
        kernels.wrap_earlier(compiled)
    return undo.close


def _loaded_modules() -> list[Any]:
    """The cache may be in the middle of its import."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return list(cache.modules) if cache else []


def _text_of(graph: Any) -> str:
    return getattr(graph, "inductor_post_grad_graph_str", None) or ""


def _current_region() -> str | None:
    found = sys.modules["torch._guards"].CompileContext.current_compile_id()
    return None if found is None else str(found)


def _still_in_place(cached: list[Place]) -> dict[Place, Place]:
    """With no trace to go by, a line is found by its text: in its file if that is loaded, else in compiled ones."""
    codes = [reference() for reference in sys.modules["torch._dynamo.convert_frame"].input_codes.seen]
    compiled = {code.co_filename for code in codes if code}
    loaded = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType}
    current = {}
    for place in cached:
        files = [place.file] if place.file in loaded or place.file in compiled else compiled
        if place.file in files and linecache.getline(place.file, place.line).strip() == place.code:
            current[place] = place
            continue
        alike = [
            place._replace(file=file, line=line)
            for file in files
            for line, text in enumerate(linecache.getlines(file), 1)
            if text.strip() == place.code
        ]
        if len(alike) == 1:
            current[place] = alike[0]
    return current


def _describe(kernel: str, nodes: list[Node], current: dict[Place, Place]) -> dict[str, Any]:
    lines: dict[tuple[str, int, str], list[str]] = {}
    for node in nodes:
        if node.place in current:
            lines.setdefault(current[node.place][:3], []).append(node.op)
    ops = _ops_in_name(kernel) or list(dict.fromkeys(node.op for node in nodes))
    row: dict[str, Any] = {"ops": json.dumps(ops) if ops else None}
    if lines:
        row.update(zip(("file", "line", "function"), max(lines, key=lambda place: len(lines[place]))))
        row["lines"] = json.dumps([[*place, list(dict.fromkeys(own))] for place, own in lines.items()][:_MOST_LINES])
    return row


def _ops_in_name(kernel: str) -> list[str]:
    """Inductor joins the names of the ops as the program called them with underscores, which names have too."""
    words, ops = kernel.partition("_fused_")[2].split("_")[:-1], []
    while words:
        length = next((count for count in range(len(words), 0, -1) if "_".join(words[:count]) in _op_names()), 0)
        if not length:
            return []
        ops.append("_".join(words[:length]))
        del words[:length]
    return ops


@functools.cache
def _op_names() -> frozenset[str]:
    names = sys.modules["torch"]._C._dispatch_get_all_op_names()
    return frozenset(name.partition("::")[2].partition(".")[0] for name in names)
