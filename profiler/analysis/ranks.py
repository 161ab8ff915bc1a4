"""Who waited for whom.

The members of a collective finish together, so the one that spent least time in it arrived last, and the
rest waited for the difference. Only durations are compared: the hosts' clocks need not agree.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.breakdown import TIMES, breakdown
from optap.analysis.steps import step_of_tasks
from optap.analysis.windows import Windows
from optap.frameworks.kernel_names import with_short_names
from optap.query.columns import MISSING, optional, read, warn
from optap.query.grouping import Groups, first_known, largest_first, locate, pick, ratio, sum_by
from optap.query.query import Query
from optap.query.rows import Scannable
from optap.query.steps import read_steps
from optap.records import DEVICES, KERNELS, OPS, STEPS
from optap.util.arrays import Flags, Integers
from optap.util.text import number_runs, plural

# A straggler costs each other rank at least this share of the run, and this many times what the others cause.
_STRAGGLER_SHARE = 0.05
_STRAGGLER_FACTOR = 2
_SLOWER_THAN_PEERS = 1.1
_RUNS_NAMED = 12


def missing_ranks(query: Query, present: Iterable[int]) -> str | None:
    """Names the job's ranks that are not among these. Where its size is unknown, those below the highest."""
    ranks = sorted({rank for rank in map(int, present) if rank >= 0})
    if not ranks:
        return None
    stated = query.info.world_size
    size = max(stated, ranks[-1] + 1)
    gaps = [(low + 1, high - 1) for low, high in pairwise([-1, *ranks, size]) if high - low > 1]
    if not gaps:
        return None
    listed = _listed([f"{first}-{last}" if first < last else str(first) for first, last in gaps])
    which = f"rank {listed} is" if size - len(ranks) == 1 else f"ranks {listed} are"
    return f"the figures cover {len(ranks):,} of {'' if size == stated else 'at least '}{size:,} ranks: {which} missing"


def _listed(runs: list[str]) -> str:
    return ", ".join(runs[:_RUNS_NAMED] + ["..."] * (len(runs) > _RUNS_NAMED))


def ranks_in(query: Query) -> set[int]:
    return {rank for frame in (DEVICES, STEPS) for rank in query.values(frame, "rank_id") if rank >= 0}


def rank_list(ranks: set[int]) -> str:
    """As in 0-3, 7."""
    return _listed(list(number_runs(ranks)))


def unrecorded_ranks(query: Query, present: Iterable[int]) -> str | None:
    """Ranks that only the filter leaves out do not count as missing."""
    if query.is_filtered:
        present = {*present, *query.unfiltered().values(DEVICES, "rank_id")}
    return missing_ranks(query, present)


def _noting_missing_ranks(query: Query, result: pd.DataFrame, present: Iterable[int]) -> pd.DataFrame:
    result.attrs["missing_ranks"] = missing = unrecorded_ranks(query, present) if len(result) else None
    if missing:
        warn(f"{missing}; a wait for a missing rank counts as communication")
    return result


def rank_summary(query: Query) -> pd.DataFrame:
    steps, ops = read_steps(query), query.map_partitions([OPS], _op_times, _summed_by_rank)
    devices = breakdown(query, ["rank_id", "device"])
    calls = collective_calls(query, steps)
    ranks = np.unique(np.concatenate([rows["rank_id"].unique() for rows in (steps, ops, devices)]))

    def per_rank(rows: pd.DataFrame, values: npt.ArrayLike) -> Integers:
        return sum_by(locate(ranks, rows["rank_id"]), values, len(ranks))

    stepping = Groups(steps, ["rank_id"])
    summary = pd.DataFrame({"rank_id": ranks}).assign(
        steps=per_rank(steps, 1),
        step_p50_ns=per_rank(stepping.keys, stepping.duration_stats(steps["duration_ns"])["p50_ns"]),
        op_ns=per_rank(ops, ops["self_ns"]),
        **{name: per_rank(devices, devices[name]) for name in TIMES},
        collectives=per_rank(calls, 1),
        matched=per_rank(calls, calls["matched"]),
        wait_ns=per_rank(calls, calls["wait_ns"]),
        arrived_last=per_rank(calls, calls["caused_ns"] > 0),
        caused_wait_ns=per_rank(calls, calls["caused_ns"]),
        clock_skew_ns=_clock_skews(calls).reindex(ranks, fill_value=0).to_numpy(np.int64),
    )
    summary["straggler"] = _stragglers(summary, per_rank(calls, calls["caused_each_ns"]))
    return _noting_missing_ranks(query, summary, ranks)


def _clock_skews(calls: pd.DataFrame) -> pd.Series[float]:
    """How much later than the lowest member each rank's clock usually says that a collective ended."""
    calls = calls[calls["matched"]].sort_values("rank_id", kind="stable")
    ends = calls["start_ns"] + calls["duration_ns"]
    return (ends - ends.groupby(calls["collective"]).transform("first")).groupby(calls["rank_id"]).median()


def _op_times(rows: Scannable) -> pd.DataFrame:
    ops = read(rows, OPS, "rank_id", "self_ns", "finished")
    return _summed_by_rank(ops.assign(self_ns=ops["self_ns"] * ops["finished"]))


def _summed_by_rank(*parts: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(parts).groupby("rank_id", as_index=False)[["self_ns"]].sum()


def collective_summary(query: Query) -> pd.DataFrame:
    calls = collective_calls(query, read_steps(query))
    groups = Groups(calls, ["name", "group"])
    sized = (calls["bytes"] != MISSING).to_numpy()
    blame = Groups(calls.assign(row=groups.codes), ["row", "rank_id"])
    caused_ns = blame.sum(calls["caused_ns"])
    worst = Groups(blame.keys, ["row"]).last_by(caused_ns)
    total_bytes = groups.sum(calls["bytes"] * sized)
    summary = groups.keys.assign(
        calls=groups.sum(1),
        matched=groups.sum(calls["matched"]),
        total_ns=groups.sum(calls["duration_ns"]),
        wait_ns=groups.sum(calls["wait_ns"]),
        waited_for=optional(pick(blame.keys["rank_id"], worst), caused_ns[worst] > 0),
        bytes=optional(total_bytes, groups.sum(sized) > 0),
        gb_per_s=ratio(total_bytes, groups.sum((calls["duration_ns"] - calls["wait_ns"]) * sized)),
    )
    summary = with_short_names(largest_first(summary, summary["total_ns"]))
    return _noting_missing_ranks(query, summary, query.values(DEVICES, "rank_id") | {*calls["rank_id"].unique()})


def collective_calls(query: Query, steps: pd.DataFrame) -> pd.DataFrame:
    """A row for each device's part in each collective."""
    columns = ["name", "op_type", "group", "sequence", "bytes", "start_ns", "duration_ns", "op", "call"]
    kernels = read(query, KERNELS, *columns, "device", "rank_id", "pid", "communication", only="communication")
    kernels = kernels.sort_values("start_ns", kind="stable", ignore_index=True)
    kernels["name"] = first_known(kernels["op_type"], kernels["name"])
    in_steps = pick(steps["step"], step_of_tasks(query, steps, kernels))
    if Windows(query):  # outside whole steps, each rank's window begins at another collective
        in_steps = np.where(in_steps == MISSING, MISSING - np.arange(len(kernels)), in_steps)
    kernels["collective"] = _identify(kernels, in_steps)
    parts = Groups(kernels, ["collective", "device"])  # one call may take several kernels
    calls = kernels.take(parts.last_by(kernels["duration_ns"])).reset_index(drop=True)
    starts, ends = parts.first_covered(kernels)
    durations = parts.sum(ends - starts)
    collectives = Groups(calls, ["collective"])
    members = collectives.sum(1)
    wait_ns = durations - collectives.min(durations)[collectives.codes]
    last = collectives.last_by(-durations)
    caused_ns = sum_by(last, collectives.sum(wait_ns), len(calls))
    return calls.assign(
        duration_ns=durations,
        matched=members[collectives.codes] > 1,
        wait_ns=wait_ns,
        last_rank=calls["rank_id"].to_numpy()[last][collectives.codes],
        caused_ns=caused_ns,
        caused_each_ns=caused_ns // np.maximum(members[collectives.codes] - 1, 1),
    )


def _identify(kernels: pd.DataFrame, steps: Integers) -> Integers:
    """Numbers the collectives: by group and sequence, or else by their order among those of one name in one step."""
    identities = Groups(kernels, ["group", "sequence"]).codes.copy()
    unknown = (kernels["group"].isna() | (kernels["sequence"] == MISSING)).to_numpy()
    rest = kernels.assign(step=steps)[unknown]
    series = Groups(rest, ["group", "name", "step"])
    on_device = pd.Series(series.codes).groupby([series.codes, rest["device"].to_numpy()])
    counts = on_device.transform("size").to_numpy()
    # Where one device has more than another, order cannot tell which is the odd one out.
    uneven = (series.min(counts) != series.max(counts))[series.codes]
    if uneven.any():
        warn(f"{plural(int(uneven.sum()), 'collective')} not matched: the ranks have unequal numbers of them")
    order = np.where(uneven, np.arange(len(rest)), on_device.cumcount())
    in_order = Groups(pd.DataFrame({"series": series.codes, "order": order}), ["series", "order"])
    identities[unknown] = len(kernels) + in_order.codes
    return identities


def _stragglers(ranks: pd.DataFrame, caused_each_ns: Integers) -> Flags:
    if len(ranks) < 2:
        return np.zeros(len(ranks), np.bool_)
    if ranks["matched"].any():
        by_others = (caused_each_ns.sum() - caused_each_ns) / (len(ranks) - 1)
        found = caused_each_ns > np.maximum(_STRAGGLER_FACTOR * by_others, _STRAGGLER_SHARE * ranks["span_ns"].median())
        return np.asarray(found)
    # With no waits to go by, the rank that takes clearly longer than most.
    cost = next((ranks[name] for name in ("compute_ns", "step_p50_ns") if ranks[name].all()), ranks["op_ns"])
    usual = cost.quantile(0.5, interpolation="lower")
    return np.asarray((cost > _SLOWER_THAN_PEERS * usual) & (usual > 0))
