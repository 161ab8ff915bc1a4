"""A daemon's sessions as metrics with bounded labels, for any exporter. docs/metrics.md lists them."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from optap.monitor.costs import COST_COLUMNS, add_costs, cost_totals, costs_in
from optap.monitor.families import STEP_BOUNDS_S, Distribution, Point
from optap.monitor.hangs import ENDED, HANG_AFTER_S, JobDiagnosis, Silences, diagnose
from optap.monitor.readings import RankUsage, gpu_figures, resident_by_rank
from optap.monitor.wording import place
from optap.query.totals import Totals
from optap.recording.batch_rows import clipped, equals
from optap.records import DEVICES, KERNELS, METRICS, OPS, STEPS, Batch, Frame
from optap.store.metadata import SessionInfo
from optap.util.arrays import Flags

MAX_SESSIONS = 64
MAX_NAMES = 200  # of ops and of kernels, in a session
MAX_RANKS = 256  # and as many devices
MAX_CULPRITS = 8
OTHER_SESSIONS = "(other sessions)"
ENDED_KEPT_NS, SILENT_KEPT_NS = 300 * 10**9, 1800 * 10**9

_MAX_FOLLOWED = 4096


class _LabelTotals:
    """What has been counted under one session label. Simulated and measured time are never added together."""

    def __init__(self) -> None:
        self.since_ns = time.time_ns()
        self._rows: Counter[str] = Counter()
        self._usage = RankUsage(MAX_RANKS)
        self._costs: dict[tuple[Frame, bool], Totals] = defaultdict(lambda: cost_totals(MAX_NAMES))
        self._steps: dict[bool, Distribution] = defaultdict(lambda: Distribution([0] * (len(STEP_BOUNDS_S) + 1), 0))

    def add(self, batch: Batch, from_simulator: bool) -> None:
        frame, table = batch
        self._rows[frame.name] += table.num_rows
        if frame is METRICS:
            self._usage.add(table)
        if frame not in (OPS, KERNELS, STEPS):
            return
        for rows in table.to_batches():
            simulated = is_simulated(frame, rows) | from_simulator
            for kind in np.unique(simulated).tolist():
                part = rows if (simulated == kind).all() else rows.filter(simulated == kind)
                if frame in COST_COLUMNS:
                    add_costs(self._costs[frame, kind], frame, pa.Table.from_batches([part]))
                else:
                    self._add_steps(part["duration_ns"].to_numpy() / 1e9, kind)

    def points(self, session: str) -> Iterator[Point]:
        def point(family: str, value: float | Distribution, **labels: object) -> Point:
            return Point.of(family, value, self.since_ns, session=session, **labels)

        for frame_name, rows in self._rows.items():
            yield point("records", rows, frame=frame_name)
        for (family, rank), total in self._usage.totals.items():
            yield point(family, total, rank=rank)
        for (frame, simulated), costs in self._costs.items():
            noun, seconds = ("op", "op_self_seconds") if frame is OPS else ("kernel", "kernel_seconds")
            for cost in costs_in(costs):
                yield point(f"{noun}_calls", cost.calls, **{noun: cost.name}, simulated=simulated)
                yield point(seconds, cost.time_ns / 1e9, **{noun: cost.name}, simulated=simulated)
        for simulated, steps in self._steps.items():
            yield point("step_duration_seconds", steps, simulated=simulated)

    def _add_steps(self, seconds: np.ndarray, simulated: bool) -> None:
        counts, total = self._steps[simulated]
        added = np.bincount(np.searchsorted(STEP_BOUNDS_S, seconds), minlength=len(counts))
        self._steps[simulated] = Distribution((added + counts).tolist(), total + float(seconds.sum()))


class _ExportedSession:
    def __init__(self, info: SessionInfo, totals: _LabelTotals | None) -> None:
        self.info, self.totals = info, totals  # no totals of its own when there was no label left for it
        self.silences = Silences(fresh=True)
        self.committed_at = 0
        self.from_simulator = False

    def diagnose(self, now: int, hang_after_s: float) -> JobDiagnosis:
        producers = self.info.producers.items()
        return diagnose([(each.status, now - self.silences.heard_at(name)) for name, each in producers], hang_after_s)

    def points(self, diagnosis: JobDiagnosis, since_ns: int) -> Iterator[Point]:
        info = self.info

        def point(family: str, value: float, **labels: object) -> Point:
            return Point.of(family, value, since_ns, session=info.name, **labels)

        yield point("session_state", 1, state=diagnosis.state)
        yield point("session_hung", diagnosis.state == "hung")
        yield point("dropped_records", info.dropped)
        yield point("invalid_records", info.invalid)
        for state, count in Counter(rank.state for rank in diagnosis.ranks).items():
            yield point("ranks", count, state=state)
        if diagnosis.state in ENDED:
            return
        for rank in diagnosis.with_role("culprit")[:MAX_CULPRITS] if diagnosis.hung else ():
            where = {"rank": rank.health.rank_id, "host": clipped(rank.host), "place": clipped(place(rank))}
            yield point("hang_culprit_since_seconds", rank.since_ns / 1e9, state=rank.state, **where)
        for rank in diagnosis.ranks[:MAX_RANKS]:
            where = {"rank": rank.health.rank_id, "host": clipped(rank.host)}
            yield point("rank_idle_seconds", rank.health.idle_ns / 1e9, **where, simulated=self.from_simulator)
            if rank.health.step is not None:
                yield point("rank_step", rank.health.step, **where)
        statuses = [each.status for each in info.producers.values() if each.status.state == "running"]
        for host, device in [(each.host, device) for each in statuses for device in each.health.devices][:MAX_RANKS]:
            where = {"rank": device.rank_id, "host": clipped(host), "device": f"{device.runtime}:{device.ordinal}"}
            where |= {"model": device.name, "simulated": device.simulated}
            if device.busy_ns is not None:
                yield point("device_busy_seconds", device.busy_ns / 1e9, **where)
            for family, amount in (("used", device.used_bytes), ("capacity", device.memory_bytes)):
                if amount is not None:
                    yield point(f"device_memory_{family}_bytes", amount, **where)
            for family, figure, labels in gpu_figures(device.reading) if device.reading else ():
                yield point(family, figure, **where, **labels)
        for rank_id, size in [*resident_by_rank(statuses).items()][:MAX_RANKS]:
            yield point("rank_resident_bytes", size, rank=rank_id)


class SessionMetrics:
    """A sink for every session at once. `points` may be called from any thread."""

    def __init__(self, hang_after_s: float = HANG_AFTER_S) -> None:
        self._hang_after_s = hang_after_s
        self._lock = threading.Lock()
        self._sessions: dict[str, _ExportedSession] = {}
        self._overflow = _LabelTotals()

    def open_sink(self, _directory: Path) -> SessionMetrics:
        return self

    def commit(self, batches: list[Batch], info: SessionInfo) -> None:
        with self._lock:
            earlier = self._sessions.get(info.name)
            if earlier and earlier.info.producers and earlier.info.producers.keys().isdisjoint(info.producers):
                del self._sessions[info.name]  # a second run has taken the name, and counts from zero
            session = self._sessions.get(info.name) or self._admit(info)
            session.info, session.committed_at = info, time.monotonic_ns()
            session.silences.update(info)
            session.from_simulator = session.from_simulator or _is_from_simulator(batches, info)
            for batch in batches:
                (session.totals or self._overflow).add(batch, session.from_simulator)

    def close(self) -> None:
        """A session's series outlast it, so that its end is scraped."""

    def points(self) -> list[Point]:
        with self._lock:
            now = time.monotonic_ns()
            self._expire(now)
            points = list(self._overflow.points(OTHER_SESSIONS))
            states = Counter[str](dict.fromkeys(("running", "hung", "silent"), 0))
            for name, session in self._sessions.items():
                diagnosis = session.diagnose(now, self._hang_after_s)
                states[diagnosis.state] += 1
                if totals := session.totals:
                    points += [*totals.points(name), *session.points(diagnosis, totals.since_ns)]
            return points + [Point.of("sessions", count, 0, state=state) for state, count in states.items()]

    def _admit(self, info: SessionInfo) -> _ExportedSession:
        self._expire(time.monotonic_ns())
        labelled = [session for session in self._sessions.values() if session.totals]
        has_label = len(labelled) < MAX_SESSIONS
        if not has_label and (ended := [session for session in labelled if session.info.has_ended]):
            has_label = True
            self._forget_stalest(ended)
        if len(self._sessions) >= _MAX_FOLLOWED:
            self._forget_stalest(list(self._sessions.values()))
        self._sessions[info.name] = _ExportedSession(info, _LabelTotals() if has_label else None)
        return self._sessions[info.name]

    def _forget_stalest(self, sessions: list[_ExportedSession]) -> None:
        del self._sessions[min(sessions, key=lambda session: session.committed_at).info.name]

    def _expire(self, now: int) -> None:
        self._sessions = {
            name: session
            for name, session in self._sessions.items()
            if now - session.committed_at < (ENDED_KEPT_NS if session.info.has_ended else SILENT_KEPT_NS)
        }


def is_simulated(frame: Frame, rows: pa.RecordBatch) -> Flags:
    if frame is OPS:
        return np.zeros(len(rows), np.bool_)
    return equals(rows["timing" if frame is KERNELS else "source"], "simulated")


def _is_from_simulator(batches: list[Batch], info: SessionInfo) -> bool:
    """Then even the ops are simulated. A real program on a simulated device has real ones."""
    runtimes = {device.runtime for each in info.producers.values() for device in each.status.health.devices}
    runtimes.update(name for frame, table in batches if frame is DEVICES for name in table["runtime"].to_pylist())
    return "simulator" in runtimes
