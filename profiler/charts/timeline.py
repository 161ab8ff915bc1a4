"""Every event of a run, or of a part of it, in a lane for its thread or stream."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.charts.chart import Chart, shade_pauses
from optap.charts.metrics import add_panels, readings
from optap.charts.slices import COMMUNICATION, CRITICAL, LANE_PIXELS, NEUTRAL, Label, Slices, colour_of
from optap.charts.style import GRID, NothingToShow, labelled_rows, new_figure, plain, time_unit
from optap.frameworks.kernel_names import short_name
from optap.query.columns import MISSING, read, read_tasks
from optap.query.excerpts import event_stats, excerpt
from optap.query.filters import PROCESS, THREAD, Filter
from optap.query.grouping import Groups
from optap.query.intervals import bounds
from optap.query.query import Query
from optap.records import OPS, RANGES, RUNTIME_CALLS, STEPS
from optap.reports.data import ReportData, describe, listed
from optap.reports.path import path_marks
from optap.util.arrays import Integers
from optap.util.text import compact_shapes, format_bytes, plural

MOST_EVENTS = 150_000

_MOST_RANKS, _MOST_LANES, _DEEPEST = 8, 64, 8
_MOST_TRACKS = 512
_SECOND = 10**9  # readings this far beyond the ends take the lines to the edges
_TIMES = ["start_ns", "duration_ns"]


class _Track(NamedTuple):
    rank: int
    name: str
    rows: pd.DataFrame  # start_ns, duration_ns, label, depth
    on_host: bool

    def lanes(self, deepest: int) -> int:
        return min(int(self.rows["depth"].max()) + 1, deepest)


def timeline(data: ReportData) -> Chart:
    query, notes = _small_enough(data)
    labels: list[Label] = []
    tracks = [
        *_path_track(query, labels),
        *_host_tracks(query, labels, notes),
        *_device_tracks(data, query, labels, notes),
    ]
    tracks.sort(key=lambda track: track.rank)
    if not tracks:
        raise NothingToShow("There are no events.")
    tracks, deepest = _fitted(tracks, notes)
    first_lanes = np.cumsum([0, *(track.lanes(deepest) for track in tracks)]).tolist()
    placed = []
    for track, first_lane in zip(tracks, first_lanes, strict=False):
        # A nested op is within its parent's bar, but tasks that overlap are not within each other's.
        shown = track.rows[track.rows["depth"] < deepest] if track.on_host else track.rows
        placed.append(shown.assign(lane=first_lane + shown["depth"].clip(upper=deepest - 1)))
    rows = pd.concat(placed)
    if hidden := sum(len(track.rows) for track in tracks) - len(rows):
        notes.append(f"Left out: {plural(hidden, 'event')} nested more than {deepest} deep.")

    origin_ns = data.query.origin_ns
    rows["start_ns"] -= origin_ns
    first_ns, last_ns = rows["start_ns"].min(), max(bounds(rows)[1].max(), rows["start_ns"].min() + 1)
    slices = Slices.of(rows[["lane", *_TIMES, "label"]], labels, time_unit(last_ns))
    ranks = {track.rank for track in tracks}
    names = [plain(f"rank {track.rank} · " * (len(ranks) > 1) + track.name, 44) for track in tracks]
    ends = [first_ns / slices.unit.size, last_ns / slices.unit.size]
    figure = new_figure(
        [slices.trace()],
        LANE_PIXELS * first_lanes[-1] + 60,
        xaxis={**slices.unit.axis, "range": ends, "minallowed": ends[0], "maxallowed": ends[1], "side": "top"},
        margin={"t": 48},
        yaxis=labelled_rows(names, first_lanes[:-1], first_lanes[-1]),
        shapes=[_rule(lane) for lane in first_lanes[1:-1]],
    )
    around = query.at_any_time().within(Filter(span=(origin_ns + first_ns - _SECOND, origin_ns + last_ns + _SECOND)))
    if (counters := readings(around))["start_ns"].between(origin_ns + first_ns, origin_ns + last_ns).any():
        notes += add_panels(figure, data, counters, slices.unit, LANE_PIXELS * first_lanes[-1])
    notes += shade_pauses(figure, data, slices.unit, (origin_ns + first_ns, origin_ns + last_ns))
    if len(slices.levels) > 1:
        notes.append("Events too short to see are merged into paler bars.")
    return Chart(figure, notes, slices)


def _rule(lane: int) -> dict[str, Any]:
    y = lane - 0.5
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": {"color": GRID, "width": 1}}


def _small_enough(data: ReportData) -> tuple[Query, list[str]]:
    query, stats, notes = data.query, data.stats, []
    ranks = sorted(data.devices["rank_id"].unique().tolist())
    if len(ranks) > _MOST_RANKS:
        shown = tuple(ranks[:_MOST_RANKS])
        query = query.within(Filter(ranks=shown))
        stats = event_stats(query)
        notes.append(f"Shows ranks {listed(shown)} of {len(ranks):,}. Narrow by rank to see others.")
    if (row_filter := excerpt(query, stats, MOST_EVENTS)) != Filter():
        query = query.within(row_filter)
        shown_part, events = describe(row_filter, data.query), plural(stats.events, "event")
        notes.append(f"Shows {shown_part} only, of a run of {events}. Narrow by step or time to see another part.")
    return query, notes


def _fitted(tracks: list[_Track], notes: list[str]) -> tuple[list[_Track], int]:
    """Nesting gives way first, and then the tracks with least time in them."""
    for deepest in range(_DEEPEST, 0, -1):
        if sum(track.lanes(deepest) for track in tracks) <= _MOST_LANES:
            return tracks, deepest
    busiest = np.argsort([-track.rows["duration_ns"].sum() for track in tracks], kind="stable")[:_MOST_LANES]
    notes.append(f"Shows the {_MOST_LANES} busiest of {len(tracks):,} tracks.")
    return [tracks[position] for position in sorted(busiest)], 1


def _path_track(query: Query, labels: list[Label]) -> Iterator[_Track]:
    """Each bar names the track below in which the path runs then."""
    if len(rows := path_marks(query)):
        rows["label"] = _labelled(labels, rows, ["name"], lambda name: Label(name, "on the critical path", CRITICAL))
        yield _Track(int(rows["rank_id"].iloc[0]), "critical path", rows[[*_TIMES, "label"]].assign(depth=0), False)


def _host_tracks(query: Query, labels: list[Label], notes: list[str]) -> Iterator[_Track]:
    steps = read(query, STEPS, "step", *_TIMES, *PROCESS).assign(tid=MISSING)
    steps["label"] = _labelled(labels, steps, ["step"], lambda step: Label(f"step {step}", "", NEUTRAL))
    kinds = {"steps": steps}
    for kind, frame in (("ranges", RANGES), ("ops", OPS), ("calls", RUNTIME_CALLS)):
        keys = ["name", "finished", *(["input_shapes"] if frame is OPS else [])]
        rows = kinds[kind] = read(query, frame, *keys, *_TIMES, *THREAD)
        rows["label"] = _labelled(labels, rows, keys, _host_label)
    events = pd.concat(
        rows[[*THREAD, *_TIMES, "label"]].assign(kind=order) for order, rows in enumerate(kinds.values())
    )
    threads = events[events["tid"] != MISSING].groupby("rank_id")["tid"].nunique()
    for (rank, pid, tid, order), rows in _groups(events, [*THREAD, "kind"], notes):
        name = list(kinds)[order]
        if tid == MISSING:
            name += f" · pid {pid}" * (steps["pid"][steps["rank_id"] == rank].nunique() > 1)
        elif threads[rank] > 1:
            name += f" · thread {tid}"
        yield _Track(rank, name, _nested(rows), on_host=True)


def _host_label(name: str, finished: bool, shapes: object = None) -> Label:
    details = [compact_shapes(shapes), None if finished else "never ended"]
    return Label(name, ", ".join(filter(None, details)), colour_of(name))


def _device_tracks(data: ReportData, query: Query, labels: list[Label], notes: list[str]) -> Iterator[_Track]:
    keys = ["name", "op_name", "bytes", "communication"]
    tasks = read_tasks(query, *keys, *_TIMES, "device", "context", "stream", "rank_id")
    tasks["label"] = _labelled(labels, tasks, [*keys, "is_kernel"], _task_label)
    contexts = tasks.groupby("device")["context"].nunique()
    for (rank, device, context, stream), rows in _groups(tasks, ["rank_id", "device", "context", "stream"], notes):
        name = data.device_label(device, with_rank=False) + f" · context {context}" * bool(contexts[device] > 1)
        yield _Track(rank, name + f" · stream {stream}" * bool(stream >= 0), _nested(rows), on_host=False)


def _task_label(name: str, op_name: object, size: int, communication: bool, is_kernel: bool) -> Label:
    details = [
        format_bytes(size) if size >= 0 else None,
        f"launched by {op_name}" if isinstance(op_name, str) else None,
    ]
    name = short_name(name) if is_kernel else name.replace("_", " ")
    colour = COMMUNICATION if communication else colour_of(name) if is_kernel else NEUTRAL
    return Label(name, ", ".join(filter(None, details)), colour)


def _labelled(labels: list[Label], rows: pd.DataFrame, keys: list[str], label: Any) -> Integers:
    """Adds a label for each distinct key, and returns each row's position among all labels."""
    groups, before = Groups(rows, keys), len(labels)
    labels += [label(*key) for key in groups.keys.itertuples(index=False)]
    return before + groups.codes


def _groups(rows: pd.DataFrame, keys: list[str], notes: list[str]) -> Iterator[tuple[Any, pd.DataFrame]]:
    """A track takes milliseconds to lay out, so those that stand no chance of being shown go first."""
    tracks = Groups(rows, keys)
    if len(tracks) > _MOST_TRACKS:
        notes.append(f"Left out: the {len(tracks) - _MOST_TRACKS:,} threads or streams with least time in them.")
        rows = rows[np.isin(tracks.codes, np.argsort(-tracks.sum(rows["duration_ns"]), kind="stable")[:_MOST_TRACKS])]
    return iter(rows.groupby(keys))


def _nested(rows: pd.DataFrame) -> pd.DataFrame:
    """Puts each event in the first lane that is free at its start."""
    rows = rows[[*_TIMES, "label"]].sort_values(_TIMES, ascending=[True, False])
    busy_until, depths = [-(2**63)] * _DEEPEST, []
    for start, end in zip(*(edges.tolist() for edges in bounds(rows)), strict=True):
        depth = 0
        while depth < _DEEPEST and busy_until[depth] > start:
            depth += 1
        if depth < _DEEPEST:
            busy_until[depth] = end
        depths.append(depth)
    return rows.assign(depth=depths)
