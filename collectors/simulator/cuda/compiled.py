"""`torch.compile` for the simulated GPU, which has no Triton: Inductor's graphs, with neighbouring ops fused."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from ...hijack.pytorch.patching import Undo, wrap
from .graphs import GRAPH_LAUNCH, Capture
from .native import as_op, emulating, keep, launching, tensors_in

# Besides those that PyTorch tags as pointwise or as reductions.
_ALSO_FUSED = (
    "_to_copy convert_element_type clone copy copy_ full full_like scalar_tensor iota arange cat constant_pad_nd "
    "embedding gather index _unsafe_index index_select slice_scatter select_scatter scatter flip repeat var_mean sum "
    "mean amax amin any native_dropout rand rand_like randn _softmax _log_softmax"
)
_NAMES_SHOWN = 6


def _name(node: Node) -> str:
    return str(getattr(node.target, "_opname", ""))


def _is_view(node: Node) -> bool:
    """Or anything else that is no work for the device: picking from a tuple, or arithmetic on sizes."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    return not _name(node) or node.target.is_view or _name(node).startswith(("sym_", "_unsafe_view"))


def _can_fuse(node: Node) -> bool:
    tags = {tag.name for tag in getattr(node.target, "tags", ())}
    results = tensors_in(node.meta.get("val"))
    is_simple = _name(node) in _ALSO_FUSED.split() or bool(tags & {"pointwise", "reduction"})
    return is_simple and bool(results) and all(result.is_cuda for result in results)


def _distinct_bytes(tensor: torch.Tensor) -> int:
    """A broadcast is read once."""
    count = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride()):
        count *= size if stride else 1
    return count


class _Kernel:
    """A run of ops with no library call among them."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes, self.ops = nodes, [node for node in nodes if not _is_view(node)]
        self.name = "_".join(["triton_fused", *sorted({_name(op).strip("_") for op in self.ops})[:_NAMES_SHOWN]])
        self.made = set(self.ops)  # and views of them
        for node in nodes:
            if _is_view(node) and tensors_in(node.meta.get("val")) and self.made.intersection(node.all_input_nodes):
                self.made.add(node)
        inside = set(nodes)
        self.outputs = [node for node in self.made if not inside.issuperset(node.users) or _name(node) == "copy_"]


class _Run(Interpreter):
    env: dict[Any, Any]

    def call(self, parts: list[Node | _Kernel], arguments: list[Any]) -> Any:
        self.env = dict(zip(self.graph.find_nodes(op="placeholder"), arguments))
        arguments.clear()  # so that saved tensors are freed at their last use
        for part in parts:
            if isinstance(part, _Kernel):
                self._launch(part)
            elif _is_view(part):
                with emulating():  # generated code has these worked out already
                    self._step(part)
            else:
                self._step(part)
        result, self.env = self.env[parts[-1]], {}
        return result

    def _step(self, node: Node) -> list[torch.Tensor]:
        self.env[node] = self.run_node(node)
        results = tensors_in(self.env[node])
        for finished in self.user_to_last_uses.get(node, ()):
            del self.env[finished]
        return results

    def _launch(self, kernel: _Kernel) -> None:
        traffic: dict[Any, int] = {}
        held, operations = [], 0  # a kernel's inputs live until it has ended

        def touch(tensor: torch.Tensor, most: float = float("inf")) -> None:
            held.append(tensor)
            traffic[tensor.untyped_storage()._cdata, tensor.storage_offset()] = int(min(_distinct_bytes(tensor), most))

        with launching(kernel.name, lambda: f"{sum(traffic.values())} {operations}"):
            written = []
            for node in kernel.nodes:
                read = tensors_in([self.env[source] for source in node.all_input_nodes if source not in kernel.made])
                results = self._step(node)
                written += results if node in kernel.outputs else []
                if not _is_view(node):
                    operations += max(tensor.numel() for tensor in (*read, *results))
                    picks_rows = _name(node).lstrip("_").startswith(("embedding", "gather", "index", "unsafe_index"))
                    for tensor in read:
                        touch(tensor, results[0].nbytes if picks_rows else float("inf"))
            for tensor in written:
                touch(keep(tensor))
            held.clear()


def _compile(is_graphed: bool, module: GraphModule, _: Any) -> Callable[[list[Any]], Any]:
    parts: list[Node | _Kernel] = []
    run: list[Node] = []
    for node in module.graph.nodes:
        if node.target is torch.ops.aten.view.default:  # as in Inductor, whose decompositions change strides
            node.target = torch.ops.aten.reshape.default
        if node.op == "call_function" and (bool(run) if _is_view(node) else _can_fuse(node)):
            run.append(node)
        elif node.op != "placeholder":
            parts += [_Kernel(run), node] if run else [node]
            run = []
    runner = _Run(module)

    def call(arguments: list[Any]) -> Any:
        if capture := Capture.current:
            inputs = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
            written = [inputs[node.args[0]] for node in module.graph.nodes if _name(node) == "copy_"]
            return capture.note(lambda *given: runner.call(parts, [*given]), arguments, {}, written)
        with as_op(GRAPH_LAUNCH) if is_graphed else nullcontext():
            return runner.call(parts, arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def replace_inductor(compile_fx: ModuleType) -> Undo:
    def compile_graph(usual: Callable[..., Any], module: GraphModule, inputs: Any, *rest: Any, **keywords: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
        if not any(tensor.is_cuda for tensor in tensors_in(values)):
            return usual(module, inputs, *rest, **keywords)
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        is_graphed = (keywords.get("config_patches") or {}).get(
            "triton.cudagraphs", compile_fx.config.triton.cudagraphs
        )
        backend = aot_autograd(
            fw_compiler=functools.partial(_compile, is_graphed),
            decompositions=compile_fx.select_decomp_table(),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )
        return backend(module, inputs)

    return wrap(compile_fx, "compile_fx", compile_graph)
