"""The collector for `optap run --simulate`. It is made before the program starts, and so imports little."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Iterable, MutableMapping
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.simulator.ascend.runtime import replace_runtime
from optap.collectors.simulator.cuda.launch import ask_for_gpu
from optap.errors import OptapError
from optap.hardware.catalog import find_device
from optap.plugins import Harvest, Options

if TYPE_CHECKING:
    from optap.collectors.simulator.programs.predictor import Predictor


class SimulatingCollector(HijackCollector):
    """Keeps the program off real devices, and predicts its timeline beside the simulated one."""

    needs_every_record = True  # without its op, the CPU's work would count as the host's time

    def __init__(self, options: Options) -> None:
        if not options.shapes:
            raise OptapError(
                "--simulate works out each kernel's time from its op's shapes, so it needs them: drop --no-shapes"
            )
        self._device = find_device(options.simulate or "")
        super().__init__(options)
        self._scratch = TemporaryDirectory(prefix="optap-files-", ignore_cleanup_errors=True)

    def prepare(self, environment: MutableMapping[str, str], carried: Iterable[str] = ()) -> None:
        written = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1")
        replace_runtime(ChainMap(written, environment), self._device.name)
        ask_for_gpu(written, self._device, self._options, self._scratch.name)
        environment.update(written)
        super().prepare(environment, [*written, *carried])

    def close(self) -> None:
        self._scratch.cleanup()
        super().close()

    def collect(self, final: bool) -> Harvest:
        now_ns = time.monotonic_ns() + self._folder.epoch_offset_ns
        harvest = super().collect(final)
        self._predictor.waits_for_optap += self._drain.held_up.items()
        self._predictor.rewrite(harvest, now_ns, final=final and not harvest.more, workers=self.host_only)
        return harvest

    @cached_property
    def _predictor(self) -> Predictor:
        from optap.collectors.simulator.programs.predictor import Predictor

        return Predictor(self._device, self._options.ranks)
