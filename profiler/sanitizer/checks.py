"""Runs the chosen checks on a session, and says what they could not see."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa

from optap.query.query import Query
from optap.records import DEVICES, MSTX
from optap.sanitizer import CHECKS, PARTS, Names, choose_checks, choose_parts, needs_cross_syncs
from optap.sanitizer import interfaces as mstx
from optap.sanitizer.findings import Fault, Verdict
from optap.sanitizer.limits import MOST_FINDINGS, TooTangled
from optap.sanitizer.model.memories import Memories
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.order.events import SyncEvents
from optap.sanitizer.order.ordering import Ordering
from optap.sanitizer.rules.bounds import check_bounds
from optap.sanitizer.rules.host_memory import check_host_memory
from optap.sanitizer.rules.races import check_overwrites, check_races
from optap.sanitizer.rules.sync import SyncCheck
from optap.sanitizer.rules.unwritten import check_unused, check_unwritten
from optap.util.text import plural

_T = TypeVar("_T")


def check_session(query: Query, names: Names = None) -> Verdict:
    info, asked = query.info, choose_checks(names)
    statuses = [producer.status for producer in info.producers.values()]
    recorded = [name for name in CHECKS if statuses and all(name in status.checks for status in statuses)]
    verdict = Verdict({part for part in choose_parts(names) if any(part in PARTS[name] for name in recorded)})
    if not recorded:
        verdict.losses.append("the session was not recorded for checking: use `optap run --sanitize`")
        return verdict
    if missing := [name for name in asked if name not in recorded]:
        verdict.losses.append(
            f"the session was not recorded for {', '.join(missing)}: "
            f"record it again, or check only what it has with --checks {','.join(recorded)}"
        )
    if info.dropped or info.invalid or info.rejected_packets:
        lost = plural(info.dropped + info.invalid, "record") if info.dropped or info.invalid else "some records"
        verdict.losses.append(f"{lost} dropped: faults may be missed, and some findings may be false")
    if not info.finished:
        verdict.gaps.append("the session is unfinished (still running, or killed), so its last records may be missing")
    if set(verdict.checks) - {"host-memory"} and query.stored_rows(MSTX):
        program = KernelProgram(query.snapshot.scan(MSTX), query.unfiltered().table(DEVICES))
        if query.is_filtered:
            _report_only(program, query.scan(MSTX, ["device", "launch"]))
        KernelChecks(program, recorded).run(verdict)
    if "host-memory" in verdict.checks:
        verdict.add("host-memory", check_host_memory(query))
    return verdict


def _report_only(program: KernelProgram, kept: Iterable[pa.Table]) -> None:
    """All launches are followed, since each leaves memory to the next, but only some are reported on."""
    pairs = (table.group_by(["device", "launch"]).aggregate([]).to_pylist() for table in kept)
    launches = {(row["device"], row["launch"]) for rows in pairs for row in rows}
    named = zip(*(program[name][program.begin_by_launch].tolist() for name in ("device", "launch")), strict=True)
    program.wanted = np.array([launch in launches for launch in named], np.bool_)[program.launch]


def _once(build: Callable[[], _T]) -> Callable[[], _T]:
    """Remembers giving up too, since that takes the longest of all."""
    outcomes: list[_T | TooTangled] = []

    def built() -> _T:
        if not outcomes:
            try:
                outcomes.append(build())
            except TooTangled as error:
                outcomes.append(error.with_traceback(None))  # which would keep all that was built
        if isinstance(outcome := outcomes[0], TooTangled):
            raise outcome
        return outcome

    return built


class KernelChecks:
    def __init__(self, program: KernelProgram, recorded: Collection[str] = CHECKS) -> None:
        self._program, self._events = program, SyncEvents(program)
        self._all_syncs = needs_cross_syncs(recorded)

    def run(self, verdict: Verdict) -> None:
        program, events = self._program, self._events
        memories, ordering = _once(lambda: Memories(program)), _once(lambda: Ordering(program, events))
        steps: dict[tuple[str, ...], Callable[[], Iterator[Fault]]] = {
            ("memory", "bounds", "alignment"): lambda: check_bounds(program, memories()),
            ("sync", "flags", "deadlock"): lambda: SyncCheck(program, events, ordering()).findings(),
            ("race", "race"): lambda: check_races(program, memories(), ordering()),
            ("memory", "unwritten"): lambda: check_unwritten(program, memories(), ordering(), self._all_syncs),
            ("memory", "overwrite"): lambda: check_overwrites(program, ordering()),
            ("memory", "unused"): lambda: check_unused(program, memories()),
        }
        verdict.add("records", self._bad_records())
        verdict.launches = int(np.count_nonzero(program.is_kind(mstx.KERNEL_BEGIN) & program.wanted))
        if unread := int(np.count_nonzero(program.is_kind(mstx.ERROR))):
            verdict.losses.append(f"{plural(unread, 'report')} could not be read, and so went unchecked")
        verdict.gaps += self._gaps()
        for (check, *parts), step in steps.items():
            try:
                program.budget.renew()
                verdict.add(check, step() if verdict.parts & set(parts) and not program.gave_up else ())
            except TooTangled as error:
                if (gap := f"the {check} check gave up at {self._where(error.row)}: {error}") not in verdict.gaps:
                    verdict.gaps.append(gap)
        verdict.notes += (
            f"only the first {MOST_FINDINGS} {kind} faults are listed" for kind in sorted(program.unlisted)
        )

    def _bad_records(self) -> Iterator[Fault]:
        program = self._program
        unread = np.flatnonzero(program.is_kind(mstx.ERROR))
        for place, repeats in program.repeats("bad_record", unread):
            row = int(unread[place])
            at = program.place(row, "reported")
            yield program.finding("bad_record", "error", row, at, program.instruction(row), repeats=repeats)
        for reason in dict.fromkeys(reason for _, reason in program.bad):
            rows = np.unique(np.concatenate([rows for rows, why in program.bad if why == reason]))
            rows = rows[program.in_effect[rows]]
            for place, repeats in program.repeats("bad_instruction", rows):
                name = program.instruction(row := int(rows[place]))
                at = program.place(row, name)
                yield program.finding("bad_instruction", "error", row, at, f"{name} {reason}", repeats=repeats)

    def _gaps(self) -> Iterator[str]:
        program = self._program
        begins = program.begin_by_launch[~program.ended_by_launch]
        if len(begins := begins[program.wanted[begins]]):
            more = f", as were {len(begins) - 1:,} more" if len(begins) > 1 else ""
            yield f"the launch of {program.text('kernel', begins[0])} at {self._where(begins[0])} was cut short{more}"
        if program.gave_up:
            yield f"the kernel checks gave up at {self._where(program.gave_up.row)}: {program.gave_up}"

    def _where(self, row: int) -> str:
        place = self._program.place(row, "")
        return f"{place.file}:{place.line}" if place.file else f"record {row + 1:,}"
