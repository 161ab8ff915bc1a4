"""The part of `optap run --simulate` that comes before the program starts, and so imports little."""

from __future__ import annotations

from collections.abc import MutableMapping

from optap.errors import OptapError
from optap.hardware.catalog import DeviceModel, find_device
from optap.plugins import Options


def simulated_device(options: Options) -> DeviceModel | None:
    if options.simulate is None:
        return None
    if not options.shapes:
        raise OptapError(
            "--simulate works out each kernel's time from its op's shapes, so it needs them: drop --no-shapes"
        )
    return find_device(options.simulate)


def hide_real_gpus(environment: MutableMapping[str, str]) -> None:
    """A program that picks a GPU where it finds one then runs on the CPU."""
    environment.update(dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1"))
