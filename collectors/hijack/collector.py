"""The collector for hijacked programs: puts the probes in, and drains their rings."""

from __future__ import annotations

import ctypes
import os
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from optap.collectors.hijack.descendants import Descendants
from optap.collectors.hijack.processes import now_s
from optap.collectors.hijack.python.observer import Observer
from optap.collectors.hijack.python.processes import PythonProcess, PythonProcesses, announced
from optap.collectors.hijack.python.ranks import Ranks
from optap.collectors.hijack.python.sampler import Sampler, build_sampler, check_rate
from optap.collectors.hijack.taps import all_taps
from optap.collectors.hijack.watcher.carrying import build_watcher, preload_watcher
from optap.collectors.probe.cache import CACHE_VARIABLE
from optap.collectors.probe.compiler import CORE_VARIABLE, BuildError, build_core
from optap.collectors.probe.messages import RINGS_VARIABLE
from optap.collectors.ring.budgeting import Budgeting
from optap.collectors.ring.folder import RingFolder
from optap.collectors.ring.inbox import Message
from optap.collectors.ring.switch import Switch
from optap.errors import OptapError
from optap.frameworks.communication import load_own_patterns
from optap.plugins import Harvest, Options
from optap.recording.plan import SESSION_VARIABLE
from optap.recording.survivors import Survivor
from optap.sanitizer import SANITIZE_VARIABLE, choose_checks

if TYPE_CHECKING:
    from optap.collectors.metrics.monitor import Monitor
    from optap.collectors.ring.drain import Drain


class HijackCollector:
    needs_every_record = False

    def __init__(self, options: Options) -> None:
        if options.paused and options.sanitize:
            raise OptapError("--sanitize needs every record, so it does not go with --paused or --duty")
        check_rate(options.sample_rate)
        load_own_patterns()  # a fault in the user's file must not wait for the first kernel
        self.can_pause = options.paused
        self._switch: Switch | None = None
        self._budgeting: Budgeting | None = None
        self._options = options
        self._checks = choose_checks(options.checks) if options.sanitize else ()
        self._folder = RingFolder(lossless=options.sanitize or self.needs_every_record)
        self._folder.control.has_budget = options.budget is not None
        self._pythons = PythonProcesses(self._folder.inbox)
        self._pythons.on_arrival = self._follow
        self._ranks = Ranks()
        self._sampler: Sampler | None = None
        self._observer = Observer(self._pythons, self._folder)
        self._core: Path | None = None
        self._descendants: Descendants | None = None
        self._monitor: Monitor | None = None
        self._began_s = now_s()

    def prepare(self, environment: MutableMapping[str, str], carried: Iterable[str] = ()) -> None:
        """`carried` names further variables that must reach every descendant."""
        environment.pop(SANITIZE_VARIABLE, None)
        runtimes = {tap.name: tap.libraries for tap in all_taps()}
        written: dict[str, str] = {}
        edited = ChainMap(written, environment)
        try:
            core = self._put_probes_in(edited)
            preload_watcher(edited, [*carried, *written, SESSION_VARIABLE], chain(*runtimes.values()))
        except BuildError as error:
            self.warn(f"nothing can be recorded: {error}")
        else:
            self._core = core
            environment.update(written)
        if self._core and self._options.sample_rate:
            self._prepare_sampler()
        if self._core and self.can_pause:
            self._switch = Switch(self._folder, self._core, self._options.duty, self._observer.wake)
        if self._core and self._options.budget:
            self._budgeting = Budgeting(self._folder, self._core, self._options.budget)
        cache = self._core.parent if self._core else None
        self._descendants = Descendants(self._options.parent or os.getpid(), self._folder, runtimes, cache)
        self._descendants.is_followed = self._pythons.follows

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
                stack.enter_context(announced())
                core.optap_recording()  # makes the ring now, so the first step starts with the block
            yield

    def collect(self, final: bool) -> Harvest:
        if final and self._descendants:
            self._descendants.finish()
        harvest = self._drain.collect(final)
        for process in harvest.processes:
            self._pythons.set_rank(process.pid, process.rank_id)
        if self._sampler:
            self._sampler.collect(harvest, final)
        self._observer.collect(harvest, final=final)
        if not (self._monitor or final):
            self._start_monitor()
        if self._monitor:
            self._monitor.collect(harvest, self._ranks.best_known(), final=final)
        self._ranks.assign(harvest, self._pythons.live(), final)
        return harvest

    @property
    def host_only(self) -> set[int]:
        """The processes in the last harvest whose ops on the CPU would launch nothing on a device."""
        return self._drain.host_only

    def can_wait(self) -> bool:
        return self._drain.can_wait() and not (self._budgeting and self._budgeting.steps_have_stopped())

    def record_for(self, seconds: float) -> None:
        if self._switch:
            self._switch.record_for(seconds)

    def is_at_rest(self) -> bool:
        return self._switch is not None and self._switch.is_at_rest()

    def survivors(self) -> list[Survivor]:
        """The program's processes that are still there."""
        return self._descendants.survivors() if self._descendants else []

    def warn(self, message: str) -> None:
        self._folder.inbox.put(Message("warning", message))

    def close(self) -> None:
        self._observer.stop()
        if self._monitor:
            self._monitor.stop()
        if self._descendants:
            self._descendants.stop()
        if self._switch:
            self._switch.stop()
        if self._budgeting:
            self._budgeting.stop()
        if self._sampler:
            self._sampler.close()
        self._folder.remove()

    def _start_monitor(self) -> None:
        """Only now, so that neither the program's start nor a short run's end waits for it."""
        # This machine's figures are not those of a predicted run.
        if self._options.simulate is None and os.environ.get("OPTAP_METRICS") != "0":
            from optap.collectors.metrics.monitor import Monitor

            self._monitor = Monitor(self._pids, self._folder.epoch_offset_ns, self._began_s, bool(self._options.budget))

    def _pids(self) -> list[int]:
        found = self._descendants.pids() if self._descendants else []
        return found + [process.outer_pid for process in self._pythons.live()]

    def _prepare_sampler(self) -> None:
        try:
            self._sampler = Sampler(self._folder, self._options.sample_rate)
        except BuildError as error:
            self.warn(f"there are no stack samples: {error}")

    def _follow(self, process: PythonProcess) -> None:
        if self._sampler:
            self._sampler.add(process)
        self._ranks.add(process)

    def _put_probes_in(self, environment: MutableMapping[str, str]) -> Path:
        first_use: list[bool] = []
        core = build_core(lambda: first_use.append(True))
        if (chosen := os.environ.get(CACHE_VARIABLE)) and Path(chosen).absolute() != core.parent:
            self._folder.inbox.put(Message("notice", f"probes cannot be kept in {chosen}, and are in {core.parent}"))
        environment.update({RINGS_VARIABLE: str(self._folder.address), CORE_VARIABLE: str(core)})
        environment[CACHE_VARIABLE] = str(core.parent)
        if self._checks:
            environment[SANITIZE_VARIABLE] = ",".join(self._checks)
        if first_use:
            self._build_all_at_once(environment, core)
        for tap in all_taps():
            try:
                tap.prepare(environment, core, self._options)
            except BuildError as error:
                self.warn(f"{tap.name} is not recorded: {error}")
        return core

    def _build_all_at_once(self, environment: MutableMapping[str, str], core: Path) -> None:
        """Only fills the cache. Any failure comes again, and is reported, when the taps are prepared in turn."""
        from concurrent.futures import ThreadPoolExecutor

        if sys.stderr and sys.stderr.isatty():
            print("optap: building the probes; this takes a few seconds, once", file=sys.stderr)
        with ThreadPoolExecutor() as pool:
            pool.submit(build_watcher)
            pool.submit(build_sampler)
            for tap in all_taps():
                pool.submit(tap.prepare, dict(environment), core, self._options)

    @cached_property
    def _drain(self) -> Drain:
        from optap.collectors.ring.drain import Drain  # numpy and Arrow load after the program has started

        return Drain(self._folder, self._core, self._checks, self._switch, self._budgeting)
