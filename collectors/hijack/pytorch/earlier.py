"""Counts the tensors that a program already holds when a `profile` block begins, such as its model's weights."""

from __future__ import annotations

import ctypes
import gc
from types import ModuleType

from . import loop


def count_earlier_tensors(torch: ModuleType) -> None:
    if not loop.probe:
        return
    # isinstance() would run the code of proxies and lazy modules.
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        addresses = [torch._C.TensorBase._cdata.__get__(tensor) for tensor in tensors]
    loop.probe.optap_torch_count_earlier((ctypes.c_void_p * len(tensors))(*addresses), ctypes.c_size_t(len(tensors)))
