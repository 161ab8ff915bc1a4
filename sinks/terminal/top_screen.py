"""Lays out `optap top`: the jobs, and below them as much of one job as there is room for."""

from __future__ import annotations

import shlex
import textwrap
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rich.text import Text

from optap.monitor.jobs import JobSummary
from optap.monitor.wording import span
from optap.sinks.terminal import top_metrics
from optap.sinks.terminal import top_panels as panels
from optap.sinks.terminal.grid import line, side_by_side
from optap.sinks.terminal.table import shorten
from optap.util.text import encodable, printable

_WIDE = 120
_PRINTED_COSTS, _PRINTED_RANKS = 10, 64


class _Panel(NamedTuple):
    draw: Callable[[int], list[Text]]  # in so many lines at most
    least: int
    most: int
    lines_per_turn: int = 1  # the lines it takes in its turn when there are some to spare


class Screen:
    def __init__(self, width: int, encoding: str) -> None:
        self._width, self._encoding = width, encoding
        self._glyphs = panels.BLOCKS if encoding.startswith("utf") else panels.ASCII

    def live(self, source: str, jobs: Sequence[JobSummary], chosen: int, remarks: list[str], height: int) -> list[Text]:
        keys = f"{time.strftime('%H:%M:%S')}  {'up, down: job  ' * (len(jobs) > 1)}q: quit"
        title = line(f"optap top  {source}", self._width - len(keys) - 2, "bold")
        lines = side_by_side([title], [Text(keys, "dim")], self._width - len(keys))
        lines += [line(remark, self._width, "yellow") for remark in remarks]
        if not jobs:
            hint = f"No job has been heard yet. Start one with: optap run --broker {source} -- COMMAND"
            return self._finished([*lines, Text(), *map(Text, textwrap.wrap(printable(hint), max(1, self._width)))])
        lines += panels.jobs_table(jobs, chosen if len(jobs) > 1 else None, self._width, max(3, height // 5 + 1))
        lines += self._job(jobs[chosen], height - len(lines))
        return self._finished(lines[:height])

    def printed(self, jobs: Sequence[JobSummary]) -> list[Text]:
        lines = panels.jobs_table(jobs, None, self._width, len(jobs) + 1)
        for job in jobs:
            lines += [Text(), *self._job(job, None)]
        return self._finished(lines)

    def _job(self, job: JobSummary, room: int | None) -> list[Text]:
        wanted = self._panels(job, _PRINTED_COSTS if room is None else room, _PRINTED_RANKS if room is None else room)
        sizes = [panel.most for panel in wanted] if room is None else _share_out(wanted, room - 1)
        drawn = [panel.draw(size)[:size] for panel, size in zip(wanted, sizes, strict=True) if size]
        gaps = len(drawn) if room is None else min(len(drawn), room - sum(map(len, drawn)))
        lines = [self._rule(job)]
        for index, panel in enumerate(drawn):
            lines += [Text()] * (0 < index < gaps) + panel
        return lines

    def _panels(self, job: JobSummary, most_costs: int, most_ranks: int) -> list[_Panel]:
        width, found = self._width, []
        if notes := self._notes(job):
            found.append(_Panel(lambda _room: notes, min(len(notes), 7), len(notes), 8))
        if ranks := len(panels.rank_rows(job)):
            chart = [panels.step_chart(job.steps_ns, self._glyphs)] if len(job.steps_ns) > 1 else []

            def draw_ranks(room: int) -> list[Text]:
                return panels.ranks_table(job, self._glyphs, width, room - len(chart)) + chart

            found.append(_Panel(draw_ranks, 1 + min(ranks, 3) + len(chart), 1 + min(ranks, most_ranks) + len(chart), 3))
        if gpus := len(top_metrics.gpu_rows(job)):
            draw_gpus = partial(top_metrics.gpus_table, job, width)
            found.append(_Panel(draw_gpus, 1 + min(gpus, 2), 1 + min(gpus, most_ranks), 2))
        if job.in_flight:
            found.append(_Panel(partial(panels.in_flight_table, job, width), 2, 1 + min(len(job.in_flight), 5)))
        found += self._costs(job, most_costs)
        if processes := len(top_metrics.process_rows(job)):
            found.append(_Panel(partial(top_metrics.processes_table, job, width), 2, 1 + min(processes, most_ranks)))
        return found

    def _costs(self, job: JobSummary, most_costs: int) -> list[_Panel]:
        width, found = self._width, []
        costs = {noun: rows for noun, rows in (("ops", job.ops), ("kernels", job.kernels)) if rows}
        if len(costs) == 2 and width >= _WIDE:
            most = 1 + min(most_costs, max(map(len, costs.values())))
            return [_Panel(partial(self._both_costs, job), 2, most, 2)]
        for noun, rows in costs.items():
            draw = partial(panels.costs_table, noun, rows, job.sampled, width)
            found.append(_Panel(draw, 2, 1 + min(most_costs, len(rows))))
        return found

    def _both_costs(self, job: JobSummary, room: int) -> list[Text]:
        half = self._width // 2
        ops = panels.costs_table("ops", job.ops, job.sampled, half - 2, room)
        kernels = panels.costs_table("kernels", job.kernels, job.sampled, self._width - half - 2, room)
        return side_by_side(ops, kernels, half + 2)

    def _notes(self, job: JobSummary) -> list[Text]:
        lines = []
        for index, finding in enumerate(job.findings):
            style = "" if index else "bold red" if job.diagnosis.hung else panels.STATE_STYLES.get(job.state, "")
            if finding.startswith(" "):  # of a stack, where a path's end says most
                lines.append(Text(shorten(f"  {printable(finding)}", max(12, self._width))))
                continue
            wrapped = textwrap.TextWrapper(
                max(12, self._width), "  " * bool(index), "    ", max_lines=3, placeholder=".."
            )
            lines += [Text(part, style) for part in wrapped.wrap(printable(finding))]
        if job.state == "paused":
            figures = "figures are as of the last window" if job.diagnosis.ranks else "nothing is recorded yet"
            lines.append(line(f"paused: {figures}; record with `optap capture`", self._width, "dim"))
        return lines + [line(warning, self._width, "yellow") for warning in job.warnings]

    def _rule(self, job: JobSummary) -> Text:
        hosts = job.hosts[0] if len(job.hosts) == 1 else f"{len(job.hosts)} hosts" * bool(job.hosts)
        ending = f"exit status {job.exit_status}" if job.exit_status is not None else ""
        facts = ["simulated times" * job.simulated, hosts[:32], span(job.running_ns) * bool(job.hosts), ending]
        right = line(", ".join(filter(None, facts)) or "no status yet", self._width * 2 // 3)
        words = [word.rpartition("/")[2] for word in job.command[:1]] + job.command[1:]
        left = line(shlex.join(words) or job.session, self._width - right.cell_len - 9, "bold")
        stroke = self._glyphs.rule
        middle = stroke * (self._width - left.cell_len - right.cell_len - 8)
        return Text.assemble((stroke * 2, "dim"), " ", left, " ", (middle, "dim"), " ", right, " ", (stroke * 2, "dim"))

    def _finished(self, lines: list[Text]) -> list[Text]:
        for each in lines:
            each.plain = encodable(each.plain, self._encoding)
            each.truncate(self._width, overflow="crop")
        return lines


def _share_out(wanted: list[_Panel], room: int) -> list[int]:
    """Earlier panels get their least first. Then comes a blank line between panels, and the rest goes in turns."""
    sizes = []
    for panel in wanted:
        sizes.append(panel.least if panel.least <= room else 0)
        room -= sizes[-1]
    gaps = sum(map(bool, sizes)) - 1
    room -= gaps
    while room > 0 and (growing := [index for index, size in enumerate(sizes) if 0 < size < wanted[index].most]):
        for index in growing:
            taken = min(room, wanted[index].lines_per_turn, wanted[index].most - sizes[index])
            sizes[index] += taken
            room -= taken
    return sizes
