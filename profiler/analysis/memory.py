"""Memory in use over time, its peak, and the ops and lines that held it then.

A pool is one allocator of one process on one device. Pools are never added up: a framework's allocator
hands out the blocks that it took from the runtime's.

A level depends on all that came before, so the time slices of a session are followed in order, not merged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
import pandas as pd

from optap.analysis.holdings import LINE, has_line, small_blocks_at
from optap.analysis.op_tree import OpTree
from optap.analysis.summaries import UNATTRIBUTED
from optap.analysis.windows import Windows
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.columns import MISSING, optional, read, to_frame
from optap.query.filters import LATEST
from optap.query.grouping import (
    Groups,
    distinct,
    first_known,
    locate,
    locate_rows,
    matches,
    pick,
    pick_text,
    rank_rows,
    ratio,
    stack,
    sum_by,
)
from optap.query.limits import heaviest
from optap.query.query import Query
from optap.query.rows import Scannable, having
from optap.query.totals import OTHER_NAMES
from optap.records import MEMORY
from optap.util.arrays import Flags, Integers

EARLIER = "(before the first sample)"
SMALL_OR_EARLIER = "(small or earlier blocks)"

_COLUMNS = ["event", "address", "bytes", "reserved_bytes", "allocator", "start_ns", "op", "device", "rank_id", "pid"]
_ALLOCATOR = ["device", "pid", "allocator"]
_POOL = [*_ALLOCATOR, "sampled"]
_LARGE_BLOCK_BYTES = 64 << 10  # the PyTorch probe names no smaller block
_MOST_CALLERS = 16  # each costs a pass over the ops


def memory_timeline(query: Query) -> pd.DataFrame:
    return stack(*memory_timeline_by_slice(query))


def memory_timeline_by_slice(query: Query) -> Iterator[pd.DataFrame]:
    return map(_timeline, _followed(query))


def _timeline(events: pd.DataFrame) -> pd.DataFrame:
    shown = events.loc[events["shown"], ["start_ns", *_POOL, "level", "reserved_bytes", "op"]].reset_index(drop=True)
    return shown[["start_ns", *_POOL]].assign(
        bytes=shown["level"], reserved_bytes=optional(shown["reserved_bytes"]), op=optional(shown["op"])
    )


def memory_summary(query: Query) -> pd.DataFrame:
    return summary_and_holders(query)[0]


def summary_and_holders(
    query: Query, with_timeline: Callable[[pd.DataFrame], object] | None = None
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The peaks, their holders by op, and those by op and line. `with_timeline` gets each slice's on the way."""
    peaks, holders = _peaks_and_holders(query, None, with_timeline)
    by_op = _summed(peaks, holders.assign(has_blocks=holders["blocks"].fillna(0).astype(np.int64)), ["name"])
    top = by_op.drop_duplicates("peak")
    summary = peaks[_POOL].assign(
        peak_bytes=peaks["level"],
        peak_at_ns=peaks["start_ns"],
        last_bytes=peaks["last_bytes"],
        peak_reserved_bytes=optional(peaks["reserved_bytes"]),
        top_holder=pick_text(top["name"], locate(top["peak"], peaks.index)),
        peak_op=peaks["peak_op"],
    )
    lines = {name: optional(holders[name]) for name in ("line", "library_line")}
    return summary, by_op.drop(columns="peak"), holders.assign(**lines).drop(columns="peak")


def blocks_held_at(query: Query, moment_ns: int) -> pd.DataFrame:
    """The holders of PyTorch's pools at their last event up to that moment."""
    holders = _peaks_and_holders(query, moment_ns)[1]
    return holders[holders["allocator"] == "pytorch"].assign(blocks=lambda rows: rows["blocks"].fillna(0).astype(int))


def _followed(query: Query, *more_columns: str) -> Iterator[pd.DataFrame]:
    """Each time slice's events with their levels, after the earlier ones that still hold memory."""
    # What was allocated before the chosen steps is still held during them.
    whole_run, windows = query.at_any_time(), Windows(query)
    pools = whole_run.map_partitions([MEMORY], _pools_in, distinct)
    followed, sampled = (pools.loc[pools["sampled"] == kind, _ALLOCATOR] for kind in (False, True))
    earlier: list[pd.DataFrame] = []
    for time_slice in whole_run.time_slices([MEMORY], weight=8):
        own = read(time_slice.own, MEMORY, *_COLUMNS, *more_columns)
        own = own.assign(sampled=own["event"] == "sample", window=windows.number(own, own["start_ns"]))
        events = _with_levels(stack(*earlier, own.take(np.lexsort((own["sampled"], own["start_ns"])))))
        events["has_blocks"] = locate_rows(followed, events) >= 0
        # Where an allocator is both followed and sampled, only the samples include what came before the recording.
        gives_level = events["sampled"] == (locate_rows(sampled, events) >= 0)
        events["shown"] = time_slice.owns(events["start_ns"]) & query.during(events) & gives_level
        yield events
        if time_slice.end == LATEST:
            break
        in_last_window = events["window"] == windows.number(events, np.full(len(events), time_slice.end))
        blocks = events[in_last_window & (events["event"] == "alloc") & (events["freed_at"] >= len(events))]
        rises = _lasting_rises(events[~events["has_blocks"]])
        earlier = [blocks[own.columns], rises.assign(bytes=rises["level"])[own.columns]]


def _pools_in(rows: Scannable) -> pd.DataFrame:
    columns = ["event", "bytes", *_ALLOCATOR]
    batches = map(to_frame, chain([MEMORY.schema.empty_table().select(columns)], rows.scan(MEMORY, columns)))
    pools = (it.assign(sampled=it["event"] == "sample").loc[_sets_level(it), _POOL] for it in batches)
    return distinct(*map(distinct, pools))


def _sets_level(events: pd.DataFrame) -> Flags:
    """A free does too, but only once its block is found."""
    return np.array((events["event"] == "alloc") | ((events["event"] == "sample") & (events["bytes"] != MISSING)))


def _peaks_and_holders(
    query: Query, until_ns: int | None, with_timeline: Callable[[pd.DataFrame], object] | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """With `until_ns`, each pool's last event up to then takes the place of its peak."""
    peaks: list[pd.DataFrame] = []  # a row for each pool so far
    held: list[pd.DataFrame] = []  # at those peaks
    for events in _followed(query, *LINE):
        if with_timeline:
            with_timeline(_timeline(events))
        shown = events.loc[
            events["shown"] & (events["start_ns"] <= (until_ns or LATEST)),
            [*_POOL, "level", "start_ns", "reserved_bytes", "window", "op", "has_blocks", *LINE],
        ]
        highest = _highest(stack(*peaks, shown.assign(last_bytes=shown["level"], position=shown.index)), bool(until_ns))
        risen = highest[highest["position"] != MISSING]
        highest.loc[risen.index, "op"] = _first_near(risen, shown)
        unchanged = (rows[locate_rows(risen[_ALLOCATOR], rows) < 0] for rows in held)
        peaks, held = [highest.assign(position=MISSING)], [stack(*unchanged, _held_at(risen, events))]
    # Named together, in one search of the ops.
    named = with_ops(query.at_any_time(), stack(held[0], peaks[0].assign(bytes=peaks[0]["level"])[held[0].columns]))
    holders = _by_holder(query.at_any_time(), peaks[0], named[: len(held[0])])
    return peaks[0].assign(peak_op=named["name"].array[len(held[0]) :]), holders


def _highest(levels: pd.DataFrame, takes_last: bool) -> pd.DataFrame:
    """Each pool's first row at its highest level, with its last level and the most that it reserved."""
    pools, order = Groups(levels, _POOL), np.arange(len(levels))
    peaks = levels.take(pools.max(order) if takes_last else pools.last_by(levels["level"], -order)).reset_index(
        drop=True
    )
    last_bytes = pick(levels["last_bytes"], pools.max(order))
    return peaks.assign(last_bytes=last_bytes, reserved_bytes=pools.max(levels["reserved_bytes"]))


def _first_near(peaks: pd.DataFrame, levels: pd.DataFrame) -> Integers:
    """The op that first came within 0.1% of each peak. A scalar on top of a large temporary did not make it."""
    peak = locate_rows(peaks[_POOL], levels)
    near = np.flatnonzero((peak >= 0) & (levels["level"] >= 0.999 * pick(peaks["level"], peak)))
    return pick(levels["op"], pick(near, np.unique(peak[near], return_index=True)[1]))


def _held_at(peaks: pd.DataFrame, events: pd.DataFrame) -> pd.DataFrame:
    peak = locate_rows(peaks[_ALLOCATOR], events)
    position = pick(peaks["position"], peak)
    so_far = events.index <= position
    # A block from an earlier window may have been freed in the pause.
    same_window = events["window"] == pick(peaks["window"], peak)
    blocks = events[so_far & same_window & (events["event"] == "alloc") & (events["freed_at"] > position)]
    rises = _lasting_rises(events[so_far & ~events["has_blocks"]])
    held = stack(blocks, rises.loc[rises["pool"].duplicated()])
    return held.loc[held["bytes"] > 0, [*_ALLOCATOR, "op", "bytes", "has_blocks", *LINE]]


def _by_holder(query: Query, peaks: pd.DataFrame, held: pd.DataFrame) -> pd.DataFrame:
    held = held.assign(peak=locate_rows(peaks[_ALLOCATOR], held))
    names_small_blocks = sum_by(held["peak"], held["bytes"] < _LARGE_BLOCK_BYTES, len(peaks)) > 0
    rest_names = pd.Categorical(np.where(peaks["has_blocks"] & ~names_small_blocks, SMALL_OR_EARLIER, EARLIER))
    rest = peaks.assign(peak=peaks.index, name=rest_names, has_blocks=False)
    rest["bytes"] = rest["level"] - sum_by(held["peak"], held["bytes"], len(peaks))
    small = _small_blocks(query, rest)
    rest["bytes"] -= sum_by(small["peak"], small["bytes"], len(peaks))
    rest = _without_lines(rest, np.ones(len(rest), np.bool_))
    columns = ["peak", "name", "bytes", "has_blocks", *LINE]
    held = stack(held[columns], small[columns], rest.loc[rest["bytes"] > 0, columns])
    return _summed(peaks, held, ["name", *LINE])


def _summed(peaks: pd.DataFrame, held: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    groups = Groups(held, ["peak", *keys])
    pools = peaks.take(groups.keys["peak"].to_numpy()).reset_index(drop=True)
    held_bytes, block_counts = groups.sum(held["bytes"]), groups.sum(held["has_blocks"])
    holders = groups.keys.join(pools[_POOL]).assign(
        bytes=held_bytes, share=ratio(held_bytes, pools["level"]), blocks=optional(block_counts, block_counts > 0)
    )
    return holders.sort_values(["peak", "bytes"], ascending=[True, False], ignore_index=True)


def _small_blocks(query: Query, rest: pd.DataFrame) -> pd.DataFrame:
    """The lines of as much of each peak's unnamed rest as the probe's counts account for."""
    own = rest[rest["allocator"] == "pytorch"]
    small = small_blocks_at(query, own).sort_values("bytes", ascending=False, kind="stable", ignore_index=True)
    small["peak"] = pick(own["peak"], small["moment"])
    room = pick(rest["bytes"], small["peak"]) - (small["bytes"].groupby(small["peak"]).cumsum() - small["bytes"])
    small = small.assign(bytes=np.minimum(small["bytes"], room), has_blocks=False).take(np.flatnonzero(room > 0))
    return small.assign(name=pd.Categorical([SMALL_OR_EARLIER]).repeat(len(small)))


def with_ops(query: Query, held: pd.DataFrame) -> pd.DataFrame:
    """Adds the `name` of each row's op, and that op's line if the row has none.

    Reads only these ops, and the callers of those that allocate for another.
    """
    held = held.reset_index(drop=True)
    wanted = np.unique(held["op"])
    for _ in range(_MOST_CALLERS):
        tree = OpTree(having(query, "id", wanted), "file", "line")
        names = tree.ops["name"]
        for_caller = matches(names, matcher(Role.ALLOCATION))
        if not len(further := np.setdiff1d(tree.ops["parent"][for_caller], np.r_[wanted, MISSING])):
            break
        wanted = np.r_[wanted, further]
    ops = tree.locate(held["op"])
    callers, outermost = (pick(tree.nearest(chosen), ops) for chosen in (~for_caller, tree.parents < 0))
    holders = heaviest(pick_text(names, np.where(callers >= 0, callers, outermost)), held["bytes"], "holders")
    lined = np.where(has_line(held), -1, ops)
    held = held.assign(
        name=first_known(holders, default=UNATTRIBUTED),
        file=first_known(held["file"], pick_text(tree.ops["file"], lined)),
        line=np.where(lined >= 0, pick(tree.ops["line"], lined), held["line"]),
    )
    return _without_lines(held, np.asarray(held["name"] == OTHER_NAMES))


def _without_lines(rows: pd.DataFrame, chosen: Flags) -> pd.DataFrame:
    return rows.assign(**{name: rows[name].mask(chosen, MISSING if name.endswith("line") else None) for name in LINE})


def _with_levels(events: pd.DataFrame) -> pd.DataFrame:
    """Adds `pool`, its `level` after each event, and where each block is freed. Drops frees of unseen blocks."""
    is_alloc, is_free = ((events["event"] == name).to_numpy() for name in ("alloc", "free"))
    addressed = np.flatnonzero((is_alloc | is_free) & (events["address"] != MISSING))
    # PyTorch's first block in a segment has the address that the runtime gave that segment.
    keys = [events["device"], events["pid"], events["address"], events["window"], events["allocator"] == "pytorch"]
    places = rank_rows([key.to_numpy()[addressed] for key in keys])
    order = np.argsort(places, kind="stable")
    earlier, later = addressed[order[:-1]], addressed[order[1:]]
    follows_alloc = (places[order[:-1]] == places[order[1:]]) & is_alloc[earlier]
    paired = follows_alloc & is_free[later]
    allocs, frees = earlier[paired], later[paired]
    open_blocks = is_alloc.copy()
    open_blocks[allocs] = False
    by_size = _paired_by_size(events, open_blocks, is_free & (events["address"] == MISSING).to_numpy())
    allocs, frees = np.r_[allocs, by_size[0]], np.r_[frees, by_size[1]]
    # A free need not say how large its block was, or from which allocator.
    described_by = np.arange(len(events))
    described_by[frees] = allocs
    sizes = np.maximum(events["bytes"].to_numpy(), 0)[described_by]
    kept = _sets_level(events)
    kept[frees] = True
    freed_at = np.full(len(events), len(events))
    freed_at[allocs] = (np.cumsum(kept) - 1)[frees]
    # A block whose address was given out again lost its free, and must not be paired with a later one.
    addresses = events["address"].to_numpy().copy()
    addresses[earlier[follows_alloc & ~paired]] = MISSING
    events = events.assign(
        address=addresses,
        allocator=pick_text(events["allocator"], described_by),
        change=np.where(is_free, -sizes, sizes * is_alloc),
        freed_at=freed_at,
    )[kept].reset_index(drop=True)
    pools = Groups(events, _POOL).codes
    held = events["change"].groupby([pools, events["window"].to_numpy()]).cumsum()
    levels = np.where(events["sampled"], events["bytes"], held)
    return events.assign(pool=pools, level=levels)


def _paired_by_size(events: pd.DataFrame, is_alloc: Flags, is_free: Flags) -> tuple[Integers, Integers]:
    """The blocks and their frees, where a free has no address: it ends the latest open block of its size."""
    rows = np.flatnonzero((is_alloc | is_free) & (events["bytes"] != MISSING) & is_free.any())
    stacks = Groups(events.take(rows), [*_ALLOCATOR, "bytes", "window"]).codes
    pushes = is_alloc[rows]
    # A block and its free are neighbours among the events at one height of their stack.
    heights = pd.Series(np.where(pushes, 1, -1)).groupby(stacks).cumsum().to_numpy() + ~pushes
    order = np.lexsort((heights, stacks))
    earlier, later = order[:-1], order[1:]
    paired = pushes[earlier] & (stacks[earlier] == stacks[later]) & (heights[earlier] == heights[later])
    return rows[earlier[paired]], rows[later[paired]]


def _lasting_rises(samples: pd.DataFrame) -> pd.DataFrame:
    """Samples name no blocks, so each holds the part of its rise that was not given back by the last.

    Gives each pool's first sample and those that hold something, with `level` cut to the lowest since.
    """
    backwards = samples[::-1]
    floor = backwards["level"].groupby(backwards["pool"]).cummin()[::-1]
    growth = floor - floor.groupby(samples["pool"]).shift(fill_value=0)
    return samples.assign(level=floor, bytes=growth)[(growth > 0) | ~samples["pool"].duplicated()]
