"""CUDA graphs. A capture notes its ops and where their tensors lie, and a replay runs them as one launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .native import as_op, emulating, keep, tensors_in

GRAPH_LAUNCH = b"cudaGraphLaunch"  # timeline/host.py spells it too
_SYNCHRONIZES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class _Place:
    """Where a tensor lay. It does not keep that memory, which a graph's later ops would use again."""

    storage: StorageWeakRef
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def tensor(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class Capture(TorchDispatchMode):
    current: ClassVar[Capture | None] = None

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Callable[..., Any], Any, list[Any]]] = []
        self.last_uses: dict[StorageWeakRef, int] = {}
        self._given: list[torch.UntypedStorage] = []  # kept for the replays

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        named = {**dict(zip((parameter.name for parameter in op._schema.arguments), arguments)), **keywords}
        on_device = any(x.is_cuda for x in tensors_in(named)) or str(named.get("device")).startswith("cuda")
        if op.is_view or torch.Tag.inplace_view in op.tags or not on_device:
            return op(*arguments, **keywords)
        if _SYNCHRONIZES.intersection(op.tags) and op._opname != "index":
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing: {op} waits for the device"
            )
        written = [named.get(it.name) for it in op._schema.arguments if it.alias_info and it.alias_info.is_write]
        return self.note(op, arguments, keywords, tensors_in(written))

    def note(self, function: Callable[..., Any], arguments: Any, keywords: Any, written: list[torch.Tensor]) -> Any:
        """Runs it for its results' shapes, and undoes its writes, since a capture computes nothing."""
        given = tree_map_only(torch.Tensor, self._place, (arguments, keywords))
        with _disable_current_modes(), emulating():
            before = [tensor.detach().clone() for tensor in written]
            results = function(*arguments, **keywords)
            for tensor, old in zip(written, before):
                if tensor.shape == old.shape:
                    tensor.data.copy_(old)
        made: list[Any] = []
        for result in tensors_in(results):
            is_new = result.is_cuda and StorageWeakRef(result.untyped_storage()) not in self.last_uses
            made.append(self._place(keep(result), is_given=False) if is_new else None)
        self.steps.append((function, given, made))
        return results

    def _place(self, tensor: torch.Tensor, is_given: bool = True) -> Any:
        if not tensor.is_cuda:
            return tensor
        storage = StorageWeakRef(tensor.untyped_storage())
        if is_given and storage not in self.last_uses:
            self._given.append(tensor.untyped_storage())
        self.last_uses[storage] = len(self.steps)
        return _Place(storage, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def replay(self) -> None:
        temporaries: dict[StorageWeakRef, Any] = {}

        def find(place: _Place) -> torch.Tensor:
            storage = temporaries.get(place.storage)
            if storage is None:
                storage = torch.UntypedStorage._new_with_weak_ptr(place.storage.cdata)
            return place.tensor(storage)

        for at, (function, given, made) in enumerate(self.steps):
            with emulating():
                arguments, keywords = tree_map_only(_Place, find, given)
            results = tensors_in(function(*arguments, **keywords))
            with emulating():
                for place, result in zip(made, results):
                    if place and place.storage.expired():
                        temporaries[place.storage] = result.untyped_storage()
                    elif place:
                        find(place).copy_(result)
            for place in (*tree_leaves(given), *made):
                if isinstance(place, _Place) and self.last_uses[place.storage] == at:
                    temporaries.pop(place.storage, None)
            arguments = keywords = results = result = None  # type: ignore[assignment]


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._capture: Any = None

    def capture_begin(self, *_: Any, **__: Any) -> None:
        Capture.current = self._capture = Capture()
        self._capture.__enter__()

    def capture_end(self) -> None:
        Capture.current = None
        self._capture.__exit__(None, None, None)

    def replay(self) -> None:
        if self._capture is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with torch.inference_mode(), torch.autocast("cuda", enabled=False), as_op(GRAPH_LAUNCH):
            self._capture.replay()

    def pool(self) -> tuple[int, int]:
        return 0, 1

    def instantiate(self) -> None:
        """There is nothing to prepare."""

    def register_generator_state(self, _: torch.Generator) -> None:
        """Each replay draws from its ops' generators anyway."""


def install() -> None:
    cuda: Any = torch.cuda
    cuda.CUDAGraph = cuda.graphs.CUDAGraph = CUDAGraph
    cuda.graphs._graph_pool_handle = lambda: (0, 1)
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: Capture.current is not None
    torch._C._cuda_isCurrentStreamCapturing = lambda: Capture.current is not None
