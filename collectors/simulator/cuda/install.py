"""Gives PyTorch's CPU build a simulated GPU, as soon as the program has imported it."""

from __future__ import annotations

import json
import os

import torch

from ...hijack.pytorch.watcher import ImportWatcher
from ...probe.compiler import BuildError
from ...probe.messages import leave_message
from .settings import SETTINGS_VARIABLE, Settings

OLDEST_TORCH = (2, 13)
_WRONG_BUILD = (
    "it needs the CPU build of PyTorch 2.13 or later, and this is {}. In a new virtual environment, "
    "run: pip install uv && uv pip install --torch-backend cpu 'torch>=2.13'"
)


def install() -> None:
    if hasattr(torch._C, "_optap_simulates"):
        return
    settings = Settings(*json.loads(os.environ[SETTINGS_VARIABLE]))
    try:
        if torch.version.cuda or getattr(torch.version, "hip", None) or torch.__version__ < OLDEST_TORCH:
            raise BuildError(_WRONG_BUILD.format(torch.__version__))
        from .native import library
    except (BuildError, OSError) as error:
        if settings.scratch:  # running on would compute for real, or wait for ranks that never come
            raise SystemExit(f"optap: --no-compute and --ranks need the simulated GPU: {error}") from None
        leave_message(
            "warning", f"the program sees no GPU, and all its ops are costed. There is no simulated GPU: {error}"
        )
        return
    from . import checkpoints, collectives, compiled, files, graphs, kernels, placeholders, recurrent, torch_cuda

    torch._C._optap_simulates = True
    devices = max(settings.devices, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    texts = (text.encode() for text in (settings.name, settings.vendor, settings.target))
    # A program that starts its own ranks may use more devices than it was told of.
    library.optap_cuda_install(*texts, settings.cores, settings.memory_gib, max(devices, 8), settings.computes)
    torch_cuda.install(settings._replace(devices=devices))
    kernels.install()
    graphs.install()
    recurrent.install(settings.computes)
    collectives.install(settings)
    ImportWatcher({"torch._inductor.compile_fx": compiled.replace_inductor}).install()
    if not settings.computes:
        placeholders.install()
    if settings.scratch:
        checkpoints.divert_checkpoints(files.protect_files(settings.scratch, settings.started_ns), settings)
