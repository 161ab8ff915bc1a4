"""Stops the simulated runtime from computing, and stands in for HCCL, once the program has imported torch_npu."""

from __future__ import annotations

import ctypes
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch

from ....hijack.pytorch.patching import wrap
from ....probe.compiler import CORE_VARIABLE, BuildError, build_library
from ....probe.messages import leave_message
from ...cuda.settings import NPU_SETTINGS_VARIABLE, Settings

_FOLDER = Path(__file__).parent
_C: Any = torch._C
dist: Any = torch.distributed


def install() -> None:
    settings = Settings(*json.loads(os.environ[NPU_SETTINGS_VARIABLE]))
    try:
        sources = [_FOLDER / "hooks.c", _FOLDER.parents[2] / "hijack/interpose/tables.c"]
        hooks = ctypes.CDLL(str(build_library("npu-simulation", sources, [os.environ[CORE_VARIABLE], "-ldl"])))
        from ...cuda import checkpoints, files, placeholders

        if not settings.computes:
            _stop_computing(hooks)
            placeholders.install(torch.npu.is_initialized)
    except (BuildError, OSError) as error:  # running on would compute for real, or wait for ranks that never come
        raise SystemExit(f"optap: --no-compute and --ranks cannot work with this torch_npu: {error}") from None
    assert settings.scratch
    checkpoints.divert_checkpoints(files.protect_files(settings.scratch, settings.started_ns), settings)
    _replace_hccl(hooks, settings._replace(ranks=settings.ranks or 1))


def _stop_computing(hooks: ctypes.CDLL) -> None:
    hooks.optap_npu_supply_operators.restype = ctypes.c_bool
    if not hooks.optap_npu_supply_operators(ctypes.CDLL("libopapi.so").optapSimLaunchUncomputed):
        raise BuildError("its search for operators could not be hooked")
    ctypes.CDLL("libruntime.so").optapSimStopComputing()
    leave_message("notice", "with --no-compute, the values that the program reads from the device are placeholders")


def _replace_hccl(hooks: ctypes.CDLL, settings: Settings) -> None:
    from ...cuda import collectives
    from ...cuda.native import tensors_in

    hooks.optap_npu_begin_collective.restype = ctypes.c_void_p

    def run(op: Any, *arguments: Any) -> Any:
        named = dict(zip((parameter.name for parameter in op._schema.arguments), arguments))
        group = dist.ProcessGroup.unbox(named["process_group"])
        ranks = dist.distributed_c10d._world.pg_group_ranks.get(group) or range(group.size())
        call = ctypes.c_void_p(hooks.optap_npu_begin_collective())
        try:
            _ = torch.npu.current_stream().npu_stream  # which empties the task queue
            collectives.exchange(settings, op, named, len(ranks))
        finally:
            members = f"{len(ranks)} {min(ranks)} {max(ranks)}"
            hooks.optap_npu_end_collective(call, op._schema.name.encode(), members.encode())
        future: Any = torch.futures.Future()
        future.set_result(tensors_in(arguments[0]))
        work = _C._distributed_c10d._create_work_from_future(future).boxed()
        return (arguments[0], work) if len(op._schema.returns) > 1 else work

    collectives.implement(run, "PrivateUse1")
    wrap(dist.distributed_c10d, "_new_process_group_helper", functools.partial(collectives.make_group, settings))
    collectives.stand_for(settings.ranks or 1, "npu")
    # torch_npu's own check of DDP's parameters needs HCCL itself.
    dist._verify_params_across_processes = lambda *_: None
