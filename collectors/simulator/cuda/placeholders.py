"""With --no-compute, a model that is built on the host before it is moved takes no memory there either."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable

import torch

from ...hijack.pytorch.patching import wrap
from ...probe.messages import leave_message
from .kernels import register
from .native import emulating, handle, library

LARGE_BYTES = 128 << 10  # as in allocators.hpp

# What initializers, `load_state_dict` and changes of dtype write with.
_WRITERS = "copy_ uniform_ normal_ fill_.Scalar zero_ erfinv_ clamp_ mul_.Tensor div_.Tensor add_.Tensor"


def is_placeholder(storage: torch.UntypedStorage) -> bool:
    return bool(library.optap_cuda_is_placeholder(handle(storage)))


def _drop_data(at_exit: Callable[[], None], module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    is_plain = type(parameter) is torch.nn.Parameter and parameter.is_cpu and parameter.layout == torch.strided
    is_large = is_plain and parameter.is_floating_point() and parameter.nbytes >= LARGE_BYTES
    if is_large and not is_placeholder(parameter.untyped_storage()):
        atexit.unregister(at_exit)
        atexit.register(at_exit)
        with emulating():
            parameter.data = torch.empty_like(parameter.data)  # the program may have other uses for the old data
            library.optap_cuda_make_placeholder(handle(parameter.untyped_storage()))


def _has_used_gpu() -> bool:
    devices = range(len(torch.cuda.default_generators))
    return any(torch._C._cuda_memoryStats(index)["allocation"]["all"]["allocated"] for index in devices)


def _pass_check(usual: Callable[..., torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
    """Distributions check their arguments with it, and zeros are no valid scale or probabilities."""
    result = usual(mask)
    if is_placeholder(result.untyped_storage()):
        with emulating():
            result.fill_(True)
    return result


def _format_on_host(make: Callable[..., None], formatter: object, tensor: torch.Tensor) -> None:
    """Printing selects by a mask, which should not be taken for the program's own doing."""
    make(formatter, tensor.cpu())


def install(has_used_device: Callable[[], bool] = _has_used_gpu) -> None:
    def warn_if_unused() -> None:
        if not has_used_device():
            message = "the program never used the GPU, so --no-compute only made its large parameters placeholders"
            leave_message("warning", message)

    wrap(torch, "_is_all_true", _pass_check)
    wrap(torch._tensor_str._Formatter, "__init__", _format_on_host)
    for op in _WRITERS.split():
        register(op, "spare_placeholders")
    torch.nn.modules.module.register_module_parameter_registration_hook(functools.partial(_drop_data, warn_if_unused))
