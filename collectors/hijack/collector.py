"""The collector for hijacked programs: puts the probes in, and drains their rings."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from optap.collectors.hijack.taps import all_taps
from optap.collectors.probe.compiler import CORE_VARIABLE, BuildError, build_core
from optap.collectors.probe.messages import RINGS_VARIABLE, leave_message
from optap.collectors.ring.folder import RingFolder
from optap.collectors.ring.switch import Switch
from optap.collectors.simulator.substitute import hide_real_gpus, simulated_device
from optap.errors import OptapError
from optap.plugins import Harvest, Options
from optap.sanitizer import SANITIZE_VARIABLE, choose_checks

if TYPE_CHECKING:
    from optap.collectors.ring.drain import Drain
    from optap.collectors.simulator.shadow import ShadowDevices


class HijackCollector:
    def __init__(self, options: Options) -> None:
        if options.paused and options.sanitize:
            raise OptapError("--sanitize needs every record, so it does not go with --paused or --duty")
        self.can_pause = options.paused
        self._switch: Switch | None = None
        self._options = options
        self._simulated = simulated_device(options)
        self._checks = choose_checks(options.checks) if options.sanitize else ()
        self._folder = RingFolder(lossless=options.sanitize)
        self._core: Path | None = None

    def prepare(self, environment: MutableMapping[str, str]) -> None:
        if self._simulated:
            hide_real_gpus(environment)
        rings = str(self._folder.path)
        first_use: list[bool] = []
        try:
            self._core = build_core(lambda: first_use.append(True))
        except BuildError as error:
            leave_message("warning", f"nothing can be recorded: {error}", rings)
            return
        environment[RINGS_VARIABLE] = rings
        environment[CORE_VARIABLE] = str(self._core)
        environment.pop(SANITIZE_VARIABLE, None)
        if self._checks:
            environment[SANITIZE_VARIABLE] = ",".join(self._checks)
        if first_use:
            self._build_all_at_once(environment, self._core)
        for tap in all_taps():
            try:
                tap.prepare(environment, self._core, self._options)
            except BuildError as error:
                leave_message("warning", f"{tap.name} is not recorded: {error}", rings)
        if self.can_pause:
            self._switch = Switch(self._folder, self._core, self._options.duty)

    @staticmethod
    @contextmanager
    def attach(options: Options) -> Iterator[None]:
        with ExitStack() as stack:
            if CORE_VARIABLE in os.environ:
                core = ctypes.CDLL(os.environ[CORE_VARIABLE])
                core.optap_attach(os.fsencode(os.environ[RINGS_VARIABLE]))
                stack.callback(core.optap_detach)
                for tap in all_taps():
                    stack.enter_context(tap.attach(options))
                core.optap_recording()  # makes the ring now, so the first step starts with the block
            yield

    def collect(self, final: bool) -> Harvest:
        harvest = self._drain.collect(final)
        if self._shadow:
            self._shadow.add_kernels(harvest, final=final and not harvest.more, host_only=self._drain.workers)
        return harvest

    def can_wait(self) -> bool:
        return self._drain.can_wait()

    def record_for(self, seconds: float) -> None:
        if self._switch:
            self._switch.record_for(seconds)

    def is_at_rest(self) -> bool:
        return self._switch is not None and self._switch.is_at_rest()

    def close(self) -> None:
        if self._switch:
            self._switch.stop()
        self._folder.remove()

    def _build_all_at_once(self, environment: MutableMapping[str, str], core: Path) -> None:
        """Only fills the cache. Any failure comes again, and is reported, when the taps are prepared in turn."""
        from concurrent.futures import ThreadPoolExecutor

        if sys.stderr and sys.stderr.isatty():
            print("optap: building the probes; this takes a few seconds, once", file=sys.stderr)
        with ThreadPoolExecutor() as pool:
            for tap in all_taps():
                pool.submit(tap.prepare, dict(environment), core, self._options)

    @cached_property
    def _shadow(self) -> ShadowDevices | None:
        if self._simulated is None:
            return None
        from optap.collectors.simulator.shadow import ShadowDevices

        return ShadowDevices(self._simulated)

    @cached_property
    def _drain(self) -> Drain:
        from optap.collectors.ring.drain import Drain  # numpy and Arrow load after the program has started

        return Drain(self._folder, self._core, self._checks, self._switch)
