"""The nccl back end. Gloo moves the data, or with --ranks every other rank is taken to hold the same as this one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...hijack.pytorch.patching import wrap
from .native import launching, tensors_in
from .settings import Settings

dist: Any = torch.distributed
_C: Any = torch._C
_library = torch.library.Library("c10d", "IMPL")
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
_COLLECTIVES = (
    "broadcast_ allreduce_ allreduce_coalesced_ reduce_ allgather_ _allgather_base_ allgather_coalesced_ "
    "allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ "
    "gather_ scatter_ alltoall_ alltoall_base_ barrier"
)
_MOST_FLOATS_WITH_DATA = 64  # as in emulation.hpp


class ProcessGroupNCCL:
    """Only for programs that name it, or set its options."""

    class Options(SimpleNamespace):
        def __init__(self, **options: Any) -> None:
            super().__init__(config=SimpleNamespace(), **options)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """In the same memory."""
    storage = tensor.untyped_storage()
    memory = _C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@functools.cache
def _stream_of(group: str, device: int) -> Any:
    return torch.cuda.Stream(device)


def exchange(settings: Settings, op: Any, named: dict[str, Any], size: int) -> Any:
    """Returns the work that is still to be waited for, if any."""
    name = op._opname
    # Every rank has to decide alike, and their parts of an all-to-all may differ in size.
    most = -1 if "alltoall" in name else _MOST_FLOATS_WITH_DATA
    if not settings.computes and any(x.is_floating_point() and x.numel() > most for x in tensors_in(named)):
        return None
    arguments = tree_map_only(torch.Tensor, _on_host, [*named.values()])
    result = op(*arguments)
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    if name in _POINT_TO_POINT:  # two ranks may both send before either receives
        return work
    work.wait()
    if settings.ranks and "reduce_op" in named and named["reduce_op"].op() == int(dist.ReduceOp.SUM):
        for tensor in tensors_in(arguments[0]):
            tensor.mul_(size if tensor.dtype != torch.bool else True)
    return None


def _run(settings: Settings, op: Any, *arguments: Any) -> Any:
    named = {parameter.name: value for parameter, value in zip(op._schema.arguments, arguments)}
    group = dist.ProcessGroup.unbox(named["process_group"])
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group) or range(group.size())
    device = tensors_in(arguments)[0].device
    stream = current = torch.cuda.current_stream(device)
    if named.get("async_op", True):
        stream = _stream_of(group.group_name, device.index)
        stream.wait_stream(current)
    with stream:
        with launching(op._schema.name, lambda: f"{len(ranks)} {min(ranks)} {max(ranks)}", is_collective=True):
            work = exchange(settings, op, named, len(ranks))
        if work is None:
            # Whoever waits for such a future makes their stream wait for this one.
            future: Any = torch.futures.Future(devices=[device])
            future.set_result(tensors_in(arguments[0]))
            work = _C._distributed_c10d._create_work_from_future(future)
    if op._opname == "barrier":
        stream.synchronize()
    return (arguments[0], work.boxed()) if len(op._schema.returns) > 1 else work.boxed()


def make_group(settings: Settings, make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    size, rank, members, backend, *rest = arguments
    if not (settings.ranks or "nccl" in backend or backend == dist.Backend.UNDEFINED):
        return make(*arguments, **keywords)
    keywords.pop("backend_options", None)
    keywords.pop("device_id", None)  # or subgroups would be split from this one, which only NCCL itself can do
    group, store = make(size, rank, members, dist.Backend("fake" if settings.ranks else "gloo"), *rest, **keywords)
    if store is not None:
        world = dist.distributed_c10d._world
        world.pg_map[group], world.pg_backend_config[group] = (backend, store), str(dist.BackendConfig(backend))
    return group, store


def _barrier(
    usual: Callable[..., Any], group: Any = None, async_op: bool = False, device_ids: Any = None, **rest: Any
) -> Any:
    """Or PyTorch would see that the group can do it on the CPU."""
    if device_ids is None and group != dist.GroupMember.NON_GROUP_MEMBER and dist.get_backend(group) == "nccl":
        device_ids = [torch.cuda.current_device()]
    return usual(group, async_op, device_ids, **rest)


def stand_for(ranks: int, device: str = "cuda") -> None:
    def meet_nobody(_: Any, url: str, rank: int = -1, world_size: int = -1, **__: Any) -> Any:
        if rank > 0 or world_size not in (-1, ranks):
            raise ValueError(
                f"with --ranks {ranks}, optap makes this process rank 0 of {ranks}, but it asks to be rank {rank} of "
                f"{world_size}: start one process, and let it read RANK and WORLD_SIZE"
            )
        yield dist.HashStore(), 0, ranks

    def make(_: Any, rank: int, size: int, timeout: Any) -> Any:
        return _C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)

    dist.Backend.register_backend("fake", make, devices=["cpu", device])
    wrap(dist.distributed_c10d, "rendezvous", meet_nobody)


def implement(run: Callable[..., Any], dispatch_key: str) -> None:
    for name in (*_COLLECTIVES.split(), *_POINT_TO_POINT):
        _library.impl(name, functools.partial(run, getattr(torch.ops.c10d, name).default), dispatch_key)


def install(settings: Settings) -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, c10d.default_pg_timeout
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    wrap(c10d, "_new_process_group_helper", functools.partial(make_group, settings))
    wrap(dist, "barrier", _barrier)
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's timer for CUDA is not in this build
    implement(functools.partial(_run, settings), "CUDA")
    if settings.ranks:
        stand_for(settings.ranks)
