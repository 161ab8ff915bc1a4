"""Sends the writers that bypass Python's `open` to the scratch folder too. Placeholders become holes in their files."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...hijack.pytorch.patching import Undo, wrap
from ...hijack.pytorch.watcher import ImportWatcher
from .files import Files, Function
from .placeholders import LARGE_BYTES, is_placeholder
from .settings import Settings


def _with_path(place: int, choose: Callable[[Any], Any]) -> Function:
    def call(usual: Function, *arguments: Any, **keywords: Any) -> Any:
        keywords = {name: choose(value) if name in ("f", "filename") else value for name, value in keywords.items()}
        return usual(*(choose(value) if at == place else value for at, value in enumerate(arguments)), **keywords)

    return call


def _divert_torch(files: Files) -> None:
    class Writer(torch._C.PyTorchFileWriter):
        def __init__(self, file: Any, *options: Any) -> None:
            files.divert_open(file)
            super().__init__(files.for_saving(file), *options)
            # The buffer may be on its way to another rank, and a hole at its end would be lost.
            self._can_skip = isinstance(file, str) or hasattr(file, "raw")

        def write_record(self, name: str, data: Any, size: int) -> None:
            if (
                self._can_skip
                and size >= LARGE_BYTES
                and isinstance(data, torch.UntypedStorage)
                and is_placeholder(data)
            ):
                self.write_record_metadata(name, size)
            else:
                super().write_record(name, data, size)

    torch._C.PyTorchFileWriter = Writer
    wrap(torch.UntypedStorage, "from_file", _with_path(0, files.for_reading))
    for owner in (torch._C.ScriptModule, torch._C.ScriptFunction):
        wrap(owner, "save", _with_path(1, files.for_saving))


def _save_holes(module: Any, files: Files, tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
    """A safetensors file of zeros."""
    names, end = {dtype: name for name, dtype in module._TYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": metadata or {}}
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(files.for_saving(filename)).open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)


def divert_checkpoints(files: Files, settings: Settings) -> None:
    def in_safetensors(module: ModuleType) -> Undo:
        wrap(module, "safe_open", _with_path(0, files.for_reading))
        return wrap(module, "serialize_file", _with_path(1, files.for_saving))

    def in_safetensors_torch(module: ModuleType) -> Undo:
        def save(usual: Function, tensors: dict[str, torch.Tensor], *rest: Any, **keywords: Any) -> None:
            if any(
                x.nbytes >= LARGE_BYTES and (x.is_cuda or is_placeholder(x.untyped_storage())) for x in tensors.values()
            ):
                _save_holes(module, files, tensors, *rest, **keywords)
            else:
                usual(tensors, *rest, **keywords)

        def load(usual: Function, filename: Any, device: Any = "cpu", **keywords: Any) -> Any:
            """Its own way to a GPU reads the whole file into memory."""
            return {name: tensor.to(device) for name, tensor in usual(filename, **keywords).items()}

        wrap(module, "load_file", load)
        return wrap(module, "save_file", save)

    def in_distributed(module: Any) -> Undo:
        """One rank's shards do not add up to a checkpoint, and PyTorch would say so."""

        def skip(*_: Any, **__: Any) -> Any:
            files.tell()
            return module.Metadata({})

        return wrap(module, "_save_state_dict", skip)

    _divert_torch(files)
    hooks: dict[str, Callable[[ModuleType], Undo]] = {}
    for name in ("safetensors", "safetensors.numpy"):  # the second may have been imported before PyTorch
        hooks[name] = in_safetensors
    if not settings.computes:
        hooks["safetensors.torch"] = in_safetensors_torch
    if settings.ranks:
        hooks["torch.distributed.checkpoint.state_dict_saver"] = in_distributed
    ImportWatcher(hooks).install()
