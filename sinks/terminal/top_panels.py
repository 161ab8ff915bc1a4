"""The tables of `optap top`. Each is given the room it may take, its heading included."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from optap.monitor.costs import RECENT_S, NamedCost
from optap.monitor.hangs import RankDiagnosis
from optap.monitor.jobs import JobSummary
from optap.monitor.wording import span
from optap.sinks.terminal.grid import Cell, GridColumn, grid
from optap.transport.health import DeviceHealth
from optap.util.text import format_bytes, format_duration, plural

_TROUBLED = ("hung", "stalled", "died", "failing", "silent", "failed", "interrupted")
STATE_STYLES = {
    "running": "green",
    "paused": "cyan",
    **dict.fromkeys(("slow", "waiting", "blocked"), "yellow"),
    **dict.fromkeys(_TROUBLED, "bold red"),
}
_NOT_MEASURED = ("paused", "silent", "exited", "died")
_BAR_CELLS = 6


class Glyphs(NamedTuple):
    full: str
    empty: str
    rule: str
    levels: str


BLOCKS, ASCII = Glyphs("█", "·", "─", "▁▂▃▄▅▆▇█"), Glyphs("#", ".", "-", "_.-=*#")


def jobs_table(summaries: Sequence[JobSummary], chosen: int | None, width: int, room: int) -> list[Text]:
    fitting = len(summaries) if len(summaries) < room else max(1, room - 2)
    first = max(0, min((chosen or 0) - fitting // 2, len(summaries) - fitting))
    rows: list[list[Cell | str]] = [
        [
            Cell(
                ("" if chosen is None else "> " if index == chosen else "  ") + job.session, "bold" * (index == chosen)
            ),
            Cell(job.state, STATE_STYLES.get(job.state, "")),
            str(len(job.diagnosis.ranks)),
            _step(job, job.step) or "-",
            format_duration(job.step_ns) if job.step_ns else "-",
            "-" if job.records_per_s is None else _count(job.records_per_s),
            Cell(_count(job.dropped), "bold red" if job.dropped else ""),
        ]
        for index, job in list(enumerate(summaries))[first : first + fitting]
    ]
    figures = [GridColumn(heading, True) for heading in ("ranks", "step", "step time", "records/s", "dropped")]
    columns = [
        GridColumn("session" if chosen is None else "  session", floor=14, fills=True),
        GridColumn("state"),
        *figures,
    ]
    lines = grid(columns, rows, width)
    if hidden := [*summaries[:first], *summaries[first + fitting :]]:
        troubled = sum(job.state in _TROUBLED for job in hidden)
        more = f"  and {plural(len(hidden), 'more job')}" + (f", {troubled} in trouble" if troubled else "")
        lines.append(Text(more, "bold red" if troubled else "dim"))
    return lines


def rank_rows(job: JobSummary) -> list[tuple[RankDiagnosis, DeviceHealth | None]]:
    """A row for each accelerator of each rank, or else for its CPU."""
    devices = defaultdict(list)
    for host, device in job.devices:
        devices[host, device.rank_id].append(device)
    rows: list[tuple[RankDiagnosis, DeviceHealth | None]] = []
    for rank in job.diagnosis.ranks:
        own = devices[rank.host, rank.health.rank_id]
        used = [each for each in own if each.runtime != "host" and (each.busy_ns or each.used_bytes)]
        rows += [(rank, device) for device in used or own[:1]] or [(rank, None)]
    return rows


def ranks_table(job: JobSummary, glyphs: Glyphs, width: int, room: int) -> list[Text]:
    everything = rank_rows(job)
    shown = everything
    if len(everything) >= room:
        shown = sorted(everything, key=lambda row: _urgency(row[0]))[: max(1, room - 2)]
    rows: list[list[Cell | str]] = [
        [
            str(rank.health.rank_id),
            Cell(rank.state, STATE_STYLES.get(rank.state, "")),
            _step(job, rank.health.step),
            format_duration(rank.health.step_ns) if rank.health.step_ns else "",
            rank.host if len(job.hosts) > 1 else "",
            device_name(device) if device else "",
            _bar(device.busy_share, glyphs) if device and not job.is_over and rank.state not in _NOT_MEASURED else "",
            _memory(device) if device else "",
        ]
        for rank, device in shown
    ]
    columns = [GridColumn("rank", True), GridColumn("state"), GridColumn("step", True), GridColumn("last took", True)]
    columns += [
        GridColumn("host", floor=8),
        GridColumn("device", floor=10, fills=True),
        GridColumn("busy"),
        GridColumn("memory", True),
    ]
    hidden = Counter(rank.state for rank, _ in everything) - Counter(rank.state for rank, _ in shown)
    more = ", ".join(f"{count:,} {state}" for state, count in hidden.most_common())
    return grid(columns, rows, width) + [Text(f"not shown: {more}", "dim")] * bool(more)


def in_flight_table(job: JobSummary, width: int, room: int) -> list[Text]:
    rows = [[each.name, str(each.rank_id), span(each.duration_ns)] for each in job.in_flight[: room - 1]]
    return grid(
        [GridColumn("in flight", floor=12, fills=True), GridColumn("rank", True), GridColumn("for", True)], rows, width
    )


def costs_table(noun: str, costs: list[NamedCost], sampled: bool, width: int, room: int) -> list[Text]:
    total_ns = max(1, sum(cost.time_ns for cost in costs))
    rows = [
        [cost.name, _count(cost.calls), format_duration(cost.time_ns), f"{cost.time_ns / total_ns:.1%}"]
        for cost in costs[: room - 1]
    ]
    heading = f"{noun}, {'sampled, ' if sampled else ''}last {RECENT_S} s of work"
    figures = [
        GridColumn("calls", True),
        GridColumn("self" if noun == "ops" else "time", True),
        GridColumn("share", True),
    ]
    return grid([GridColumn(heading, floor=12, fills=True), *figures], rows, width)


def step_chart(steps_ns: list[int], glyphs: Glyphs) -> Text:
    """From zero to twice the usual, so that steady steps look steady and one slow start does not flatten the rest."""
    levels = len(glyphs.levels)
    tallest = max(1, 2 * statistics.median_low(steps_ns))
    chart = "".join(glyphs.levels[min(step * levels // tallest, levels - 1)] for step in steps_ns)
    extent = f"  {format_duration(min(steps_ns))} to {format_duration(max(steps_ns))}"
    return Text.assemble((f"last {len(steps_ns)} steps  ", "bold"), (chart, "cyan"), extent)


def _step(job: JobSummary, last_ended: int | None) -> str:
    """The one that it is in, as the findings say, or a finished job's last."""
    return "" if last_ended is None else str(last_ended + (job.state != "finished"))


def _urgency(rank: RankDiagnosis) -> tuple[int, bool]:
    return ("culprit", "victim", "").index(rank.role), rank.state == "running"


def device_name(device: DeviceHealth) -> str:
    if device.runtime == "host":
        return "CPU"
    name = device.name.removeprefix("NVIDIA ").removeprefix("AMD ")
    return f"{device.ordinal}: {'simulated ' * device.simulated}{name}"


def _bar(share: float | None, glyphs: Glyphs) -> str:
    if share is None:
        return ""
    return (glyphs.full * round(share * _BAR_CELLS)).ljust(_BAR_CELLS, glyphs.empty) + f"{share:5.0%}"


def _memory(device: DeviceHealth) -> str:
    if device.used_bytes is None:
        return ""
    if not device.memory_bytes or device.runtime == "host":
        return format_bytes(device.used_bytes)
    return f"{format_bytes(device.used_bytes)}{device.used_bytes / device.memory_bytes:5.0%}"


def _count(amount: float) -> str:
    for size, suffix in ((10**9, "G"), (10**6, "M")):
        if amount >= size:
            return f"{amount / size:.2f} {suffix}"
    return f"{amount:,.0f}"
