"""Follows every ring of a session from its first record to the end of its process."""

from __future__ import annotations

import os
import time
from pathlib import Path

import numpy as np

from optap.collectors.probe.messages import SIMULATED_NPU
from optap.collectors.ring.budgeting import Budgeting
from optap.collectors.ring.decoder import Decoder
from optap.collectors.ring.devices import HostDevices
from optap.collectors.ring.folder import RingFolder
from optap.collectors.ring.inbox import Message
from optap.collectors.ring.layout import RUNTIMES, Kind
from optap.collectors.ring.losses import Losses
from optap.collectors.ring.reader import Records, RingReader, load_core
from optap.collectors.ring.step_windows import StepWindows
from optap.collectors.ring.switch import Switch
from optap.plugins import Harvest
from optap.records import WINDOWS, Batch
from optap.transport.health import Process
from optap.util.text import plural

_BATCH_SLOTS = 1 << 17  # a full packet: much of the work is per batch
_HARVEST_SLOTS = 1 << 18
_WORTH_A_ROUND_SLOTS = 1 << 16
_LONGEST_RECORD_SLOTS = 4
_LONG_OPEN_NS = 10**9
_MOST_MESSAGES = 1000
_RUNTIME_TITLES = {"cuda": "CUDA", "hip": "HIP", "ascend": "The Ascend runtime", "opencl": "OpenCL"}


class Drain:
    def __init__(
        self,
        folder: RingFolder,
        core: Path | None,
        checks: tuple[str, ...] = (),
        switch: Switch | None = None,
        budgeting: Budgeting | None = None,
    ) -> None:
        self._switch, self._budgeting = switch, budgeting
        self._windows_seen = 0
        self._checks = checks
        self._folder = folder
        self._core = load_core(core) if core else None
        self._devices = HostDevices()
        self._rings: dict[RingReader, Decoder] = {}
        self._dropped = self._rings_seen = 0
        self._losses = Losses()
        self._heard: set[tuple[str, str]] = set()
        self._frameworks: list[str] = []
        self._runtimes: set[str] = set()
        self._has_warned = self._closing = False
        # Those in the last harvest whose ops on the CPU get no simulated kernels: loaders' workers, and any that
        # have torch_npu to launch their own.
        self.host_only: set[int] = set()
        self.held_up: dict[int, int] = {}  # those that it found waiting for room in their rings, and when

    def collect(self, final: bool) -> Harvest:
        harvest = Harvest(checks=self._checks)
        self.host_only.clear()
        self.held_up.clear()
        if final:
            self._folder.control.recording = 0  # processes left in the background stand down
            if self._switch:
                self._switch.stop()
            if self._budgeting:
                self._budgeting.stop()
        windows = self._budgeting.take_windows() if self._budgeting else []
        if self._switch:  # asked first, so that every ring made in these windows is among the news
            harvest.paused, harvest.switched_ns, windows = self._switch.take_news()
        self._take_news(harvest)
        is_backed_up = final and bool(self._rings) and self._folder.inbox.is_backed_up()
        if final and not self._closing:
            self._closing = True
            self._warn_of_survivors(harvest)
        budget = _HARVEST_SLOTS
        for ring in list(self._rings):
            if budget <= 0:
                harvest.more = True
                break
            self._rings[ring] = self._rings.pop(ring)  # to the back of the queue
            budget -= self._drain(ring, harvest, final)
        harvest.more |= is_backed_up
        self._losses.report_kills(harvest, final=final and not harvest.more)
        if self._budgeting:
            self._budgeting.take(harvest, windows)
        harvest.batches += map(self._window_rows, windows)
        harvest.stuck = self._long_open_scopes()
        if final and not harvest.more:
            self._explain_silence(harvest)
        harvest.batches += self._devices.take_summaries()
        dropped = self._folder.control.dropped
        harvest.dropped += dropped - self._dropped
        self._dropped = dropped
        return harvest

    def can_wait(self) -> bool:
        backlogs = [ring.backlog for ring in self._rings]
        control = self._folder.control
        # Under a budget, a ring that grows is cheaper than a round for each recorded step.
        may_grow = self._budgeting and 2 * (control.spare_slots - control.ring_slots) > control.pool_slots
        is_roomy = all(ring.backlog < (control.ring_slots if may_grow else ring.usable) // 4 for ring in self._rings)
        return is_roomy and sum(backlogs) < _WORTH_A_ROUND_SLOTS and not self._folder.inbox.has_news()

    def _window_rows(self, window: tuple[int, int]) -> Batch:
        self._windows_seen += 1
        pids = self._devices.rank_pids or {0: os.getpid()}
        times = {"start_ns": window[0], "duration_ns": window[1] - window[0]}
        return WINDOWS.batch(len(pids), rank_id=list(pids), pid=list(pids.values()), **times)

    def _take_news(self, harvest: Harvest) -> None:
        folder = self._folder
        files, messages = folder.inbox.take()
        for file in files:
            assert self._core  # with none, no process has the address
            ring = RingReader(file, self._core)
            self._rings[ring] = Decoder(
                ring.header.rank, ring.pid, self._devices, folder.created_ns, folder.epoch_offset_ns
            )
            self._rings[ring].windows = StepWindows() if self._budgeting else None
            self._rings[ring].reports.recorder.checks = self._checks
            self._rings_seen += 1
        for message in messages:
            self._take_message(message, harvest)

    def _take_message(self, message: Message, harvest: Harvest) -> None:
        self._has_warned |= message.kind in ("warning", "unrecorded")
        if message.kind == "unrecorded":
            self._losses.note_unrecorded(message, harvest)
        elif message.kind == "killed":
            self._losses.note_kill(message)
        elif message.kind == "runtime":
            self._runtimes.add(RUNTIMES[int(message.text)])
        elif message[:2] not in self._heard and len(self._heard) < _MOST_MESSAGES:  # once, however many say it
            self._heard.add(message[:2])
            lists = {"warning": harvest.warnings, "notice": harvest.notices, "framework": self._frameworks}
            lists[message.kind].append(message.text)

    def _drain(self, ring: RingReader, harvest: Harvest, final: bool) -> int:
        decoder = self._rings[ring]
        alive = ring.writer_alive()  # asked first: nothing can follow what a dead writer's ring holds now
        backlog = ring.backlog
        if backlog + _LONGEST_RECORD_SLOTS > ring.capacity - ring.usable // 8:
            self.held_up[ring.pid] = time.monotonic_ns() + self._folder.epoch_offset_ns
        slots, torn = ring.take(_BATCH_SLOTS, abandoned=final or not alive)
        self._folder.show_progress()
        harvest.dropped += torn
        decoder.set_rank(ring.header.rank)
        if ring.header.worker or SIMULATED_NPU in self._frameworks:
            self.host_only.add(ring.pid)
        if len(slots):
            decoder.decode(slots, harvest)
            decoder.texts.forget_old(ring.texts_in_use)
        harvest.processes.append(Process(ring.pid, ring.header.rank, "alive", ring.callbacks_ns))
        if backlog > _BATCH_SLOTS or (len(slots) and backlog > ring.usable // 4):
            harvest.more = True
        elif final or not alive:
            self._retire(ring, harvest, alive)
        return len(slots)

    def _retire(self, ring: RingReader, harvest: Harvest, alive: bool) -> None:
        scopes, died = ring.open_scopes(), not alive and not ring.header.exited
        if not alive:
            harvest.processes.append(
                Process(ring.pid, ring.header.rank, "died" if died else "exited", ring.callbacks_ns)
            )
        if died and not ring.header.worker:
            self._losses.note_death(ring)
        self._rings[ring].finish(harvest)
        if len(scopes):
            _close_at(scopes, time.monotonic_ns())
            self._rings[ring].decode(scopes, harvest, finished=False)
            # Any process may leave by os._exit inside a range, but only a worker inside an op.
            at_work = bool((scopes["kind"] != Kind.RANGE).any()) and not ring.header.worker
            harvest.interrupted |= died and at_work
        if (awaited := ring.header.awaited) > 0:
            harvest.dropped += awaited
            harvest.interrupted |= died  # a graph launch counts as one, however many kernels it had
            harvest.warnings.append(
                f"process {ring.pid} ended before its device had reported {plural(awaited, 'task')}"
            )
        del self._rings[ring]
        ring.close(self._folder.control)

    def _long_open_scopes(self) -> list[Batch]:
        """The evidence of a hang, in case optap is killed together with the program."""
        found, now_ns = Harvest(), time.monotonic_ns()
        for ring, decoder in self._rings.items():
            scopes = ring.open_scopes()
            scopes = scopes[scopes["scope"]["start_ns"] < now_ns - _LONG_OPEN_NS]
            if len(scopes):
                _close_at(scopes, now_ns)
                decoder.decode(scopes, found, finished=False)
        return found.batches

    def _warn_of_survivors(self, harvest: Harvest) -> None:
        if running := sum(ring.writer_alive() and not ring.header.exited for ring in self._rings):
            harvest.warnings.append(f"{plural(running, 'process')} outlived the program; later work is not recorded")

    def _explain_silence(self, harvest: Harvest) -> None:
        if self._switch and not self._windows_seen:
            harvest.notices.append("nothing was recorded: the job was paused throughout; see `optap capture --help`")
        # A job that pauses may have done its work in the pauses.
        pauses = self._switch or self._budgeting
        silent = set() if pauses else self._runtimes - self._devices.launching_runtimes
        if "opencl" in self._devices.launching_runtimes:
            silent.discard("cuda")  # NVIDIA's OpenCL starts the CUDA driver
        for runtime in sorted(silent):
            harvest.warnings.append(
                f"{_RUNTIME_TITLES.get(runtime, runtime)} was loaded but no kernel launch was seen; "
                "if the program did launch some, try `optap doctor`"
            )
        if self._rings_seen:
            return
        self._devices.cpu(0, os.getpid())
        if self._has_warned or self._runtimes or (pauses and (self._frameworks or not self._windows_seen)):
            return
        cause = (
            f"loaded {', '.join(self._frameworks)} but ran no op"
            if self._frameworks
            else "did not import torch or use a device runtime, or had that done elsewhere (by ssh, in a container)"
        )
        harvest.silence = f"nothing was recorded: the program {cause}"


def _close_at(scopes: Records, end_ns: int) -> None:
    """Gives open scopes the time they had run when their process was found gone."""
    rows = scopes["scope"]
    rows["duration_ns"] = np.maximum(end_ns - rows["start_ns"], 0)
    places = {id: place for place, id in enumerate(rows["id"].tolist())}
    for op in rows[scopes["kind"] == Kind.OP]:
        if (parent := int(op["parent"])) in places:
            rows["children_ns"][places[parent]] += op["duration_ns"]
