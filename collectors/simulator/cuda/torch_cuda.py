"""The bindings behind `torch.cuda` that the CPU build lacks, made from those of `torch.accelerator`."""

from __future__ import annotations

import ctypes
import os
import uuid
from types import SimpleNamespace
from typing import Any

import torch

from ...hijack.pytorch.patching import wrap
from ...probe.messages import leave_message
from .native import handle, library
from .settings import Settings

_C: Any = torch._C
_cuda: Any = torch.cuda
_fallbacks = torch.library.Library("_", "IMPL")


class Stream(torch.Stream):
    priority = 0  # no stream overtakes another here

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        if identity:
            return super().__new__(cls, **identity)
        index = _cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)


class Event(torch.Event):
    _timer: torch.Event
    _is_timed: bool

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, *_: bool, **__: bool) -> Any:
        event = super().__new__(cls, "cuda", blocking=blocking)
        event._timer = torch.Event("cuda", enable_timing=enable_timing)  # it times no subclass
        event._is_timed = enable_timing
        return event

    def record(self, stream: Any = None) -> None:
        super().record(stream)
        if self._is_timed:
            self._timer.record(stream)

    def elapsed_time(self, end_event: Any) -> float:
        return self._timer.elapsed_time(getattr(end_event, "_timer", end_event))


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else int(_C._accelerator_exchangeDevice(index))


def _identity(stream: torch.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _properties(settings: Settings, index: int) -> SimpleNamespace:
    is_amd, (major, minor) = settings.vendor == "amd", settings.capability
    return SimpleNamespace(
        name=f"{settings.vendor.upper()} {settings.name} (simulated)",
        major=major,
        minor=minor,
        total_memory=settings.memory_gib << 30,
        multi_processor_count=settings.cores,
        L2_cache_size=settings.cache_mib << 20,
        gcnArchName=settings.target if is_amd else settings.name,
        # The catalog has the product of these two, and none of the others.
        memory_bus_width=4096,
        memory_clock_rate=round(settings.memory_gb_per_s * 1e6 / (2 * 4096 / 8)),
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=64 << 10,
        max_threads_per_block=1024,
        warp_size=64 if is_amd else 32,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid.UUID(int=index),
    )


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _no_snapshot(*_: Any) -> dict[str, list[Any]]:
    leave_message("warning", "a simulated GPU's memory snapshots are empty: see `optap report --by memory`")
    return {"segments": [], "device_traces": []}


def _no_reading(*_: Any, **__: Any) -> int:
    leave_message("warning", "a simulated GPU has no sensors, so its utilization, power and temperature read as 0")
    return 0


def _refuse_sparse(*_: Any, **__: Any) -> None:
    raise NotImplementedError("optap cannot simulate sparse tensors on a GPU")


class _LegacyType(type):
    """Such as `torch.cuda.FloatTensor`. `Tensor.type` knows one by its name."""

    dtype: torch.dtype

    def __call__(cls, *arguments: Any, device: Any = None) -> Any:
        return torch.empty(0, dtype=cls.dtype, device="cuda" if device is None else device).new(*arguments)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _set_default_type(usual: Any, kind: Any) -> None:
    on_device = isinstance(kind, _LegacyType)
    torch.set_default_device("cuda" if on_device else None)
    usual(getattr(torch, kind.__name__.rpartition(".")[2]) if on_device else kind)


def _make_legacy_types() -> None:
    for name in ("Byte", "Char", "Short", "Int", "Long", "Bool", "Half", "BFloat16", "Float", "Double"):
        facts = {"dtype": getattr(torch, f"{name}Tensor").dtype, "is_cuda": True}
        setattr(_cuda, f"{name}Tensor", _LegacyType(f"torch.cuda.{name}Tensor", (), facts))
    wrap(_C, "_set_default_tensor_type", _set_default_type)


def _bindings(settings: Settings) -> dict[str, Any]:
    major, minor = settings.capability
    return {
        "getDeviceCount": lambda: settings.devices,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _C._accelerator_setDeviceIndex,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": lambda index: _exchange_device(index),  # Dynamo wants two distinct functions
        "canDeviceAccessPeer": lambda index, peer: index != peer,
        "getArchFlags": lambda: f"sm_{major}{minor}",
        "synchronize": lambda: _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex()),
        "getCurrentStream": lambda index: _identity(_C._accelerator_getStream(index)),
        "getCurrentRawStream": lambda index: _C._accelerator_getStream(index).stream_id,
        "getDefaultStream": lambda index: (0, index, _C._accelerator_getStream(index).device_type),
        "setStream": lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
        "memoryStats": _C._accelerator_getDeviceStats,
        "emptyCache": _C._accelerator_emptyCache,
        "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
        "getAllocatorBackend": lambda: "native",
        "getMemoryFraction": lambda index: 1.0,
        "get_sync_debug_mode": lambda: 0,
        **dict.fromkeys(("init", "ipc_collect", "setMemoryFraction", "set_sync_debug_mode", "sleep"), _nothing),
        **dict.fromkeys(("clearCublasWorkspaces", "record_memory_history", "record_memory_history_legacy"), _nothing),
        "memorySnapshot": _no_snapshot,
    }


def _make_storages() -> None:
    """The CPU build refuses to make or resize a storage on CUDA, though it does so for a tensor."""
    base = _C.StorageBase

    def new(cls: Any, *arguments: Any, device: Any = None, **keywords: Any) -> Any:
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *arguments, **keywords, **({} if device is None else {"device": device}))
        make: Any = torch.empty if not arguments or isinstance(arguments[0], int) else torch.tensor
        return make(*arguments or (0,), dtype=torch.uint8, device=device).untyped_storage()

    def resize(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "cuda":
            return base.resize_(storage, size)
        library.optap_cuda_resize(handle(storage), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize


def _scatter(tensor: torch.Tensor, devices: list[int], sizes: Any, axis: int, _: Any) -> list[torch.Tensor]:
    parts = tensor.split(sizes, axis) if sizes else tensor.chunk(len(devices), axis)
    return [part.to(device) for part, device in zip(parts, devices)]


def _gather(tensors: list[torch.Tensor], axis: int, device: int) -> torch.Tensor:
    return torch.cat([tensor.to("cpu" if device < 0 else device) for tensor in tensors], axis)


def _profile_host_only(make: Any, profile: Any, *arguments: Any, **keywords: Any) -> None:
    """PyTorch's own profiler would try to time each op with CUDA's events, and complain at each."""
    make(profile, *arguments, **keywords)
    if profile.profiler_kind == _C._profiler.ProfilerState.KINETO_GPU_FALLBACK:
        profile.profiler_kind = _C._profiler.ProfilerState.KINETO


def install(settings: Settings) -> None:
    for name, binding in _bindings(settings).items():
        setattr(_C, f"_cuda_{name}", binding)
    _C._has_cuda, torch.version.cuda = True, "13.0"
    _C._host_emptyCache, _C._nccl_version_suffix = _nothing, lambda: b""
    _C._nccl_version = lambda: 2 << 32 | 27 << 16
    _cuda._initialized = True
    _cuda._exchange_device, _cuda._maybe_exchange_device = _exchange_device, _C._cuda_maybeExchangeDevice
    _cuda._get_device_properties = lambda index: _properties(settings, index)
    _cuda._device_count_nvml = _cuda._device_count_amdsmi = lambda: settings.devices
    _cuda._cudart = SimpleNamespace(
        cudaMemGetInfo=_C._accelerator_getMemoryInfo, cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0
    )
    _cuda._cudart.cudaError = SimpleNamespace(success=0)
    _cuda.nvtx._nvtx = SimpleNamespace(
        **dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), _nothing)
    )
    for module in (_cuda, _cuda.streams):
        module.Stream, module.Event = Stream, Event
    count = max(settings.devices, 8)
    _cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(count))
    for index, generator in enumerate(_cuda.default_generators):
        library.optap_cuda_adopt_generator(index, handle(generator))
    _make_storages()
    _make_legacy_types()
    for name in ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"):
        setattr(_cuda, name, _no_reading)
    _cuda.device_memory_used = _cuda.memory_reserved
    backends: Any = torch.backends
    backends.cudnn.is_available = backends.cuda.is_flash_attention_available = lambda: True
    backends.cudnn.version = lambda: 91900
    wrap(torch.autograd.profiler.emit_nvtx, "__init__", lambda make, marks, *_, **__: make(marks, enabled=False))
    for key in ("SparseCUDA", "SparseCsrCUDA"):
        _fallbacks.fallback(_refuse_sparse, key)
    _C._scatter, _C._gather = _scatter, _gather  # for DataParallel
    _C._broadcast_coalesced = lambda tensors, devices, _: [[tensor.to(to) for tensor in tensors] for to in devices]
    wrap(torch.autograd.profiler.profile, "__init__", _profile_host_only)
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or Transformers would download CUDA code, which cannot run here
