"""What each op and kernel of one run costs, with a lower and an upper bound for a repeat of the run.

A variant is the calls of one name, shape and grid. Calls are compared only within a variant.
"""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import pandas as pd

from optap.analysis.idle import read_syncs
from optap.analysis.op_tree import OpTree
from optap.analysis.summaries import UNATTRIBUTED
from optap.frameworks.kernel_names import without_serials
from optap.query.columns import read_tasks, warn
from optap.query.grouping import Groups, first_known, matches, pick, ratio, stack, sum_by
from optap.query.query import Query
from optap.util.arrays import Integers

KEYS = ["kind", "clock", "name"]
AMOUNTS = ["calls", "time", "low", "high", "variance"]

_ORDER = ["rank_id", "start_ns"]
_HASHES = 2**32
_FEW_CALLS = 5
# On a device's own clock calls vary little, so the mean is the measure.
_DEVICE_DRIFT = 0.02
_LONE_CALL_ERROR = 0.03
_DEVICE_RESOLUTION_NS = 1000
# On a host, interference adds time to any share of the calls, so the fastest are the ones to trust.
_FASTEST, _TYPICAL = 0.05, 0.5
_HOST_DRIFT = 1.1
_HEAVY_DISTURBANCE = 3
_FEW_CALLS_FACTOR = 2
_PREEMPTION_NS = 20_000_000


Calls = dict[tuple[str, str], pd.DataFrame]


def read_calls(query: Query, shared_ops: Container[str] | None = None) -> Calls:
    """Each call's time, by kind and clock. An op that is not among `shared_ops` is charged to a caller that is."""
    tree = OpTree(query, "input_shapes", *_ORDER, "pid", "self_ns", "finished")
    ops = tree.ops
    owners = tree.calls()
    if shared_ops is not None:
        shared = tree.nearest(matches(ops["name"], shared_ops.__contains__))
        owners = owners[np.where(shared >= 0, shared, np.arange(len(tree)))]
    op_variants = _hashes(ops[["input_shapes"]])

    variant_keys = ["name", "input_shapes", "grid_x", "grid_y", "grid_z", "bytes"]
    origin = ["op", "op_name", "op_type"]
    tasks = read_tasks(query, *variant_keys, *origin, *_ORDER, "duration_ns", "communication", "engine", "timing")
    for column in ("name", "op_name", "op_type"):
        tasks[column] = first_known(without_serials(tasks[column]).where(tasks["communication"]), tasks[column])
    launchers = pick(owners, tree.locate(tasks["op"]))
    tasks["op_variant"] = pick(op_variants, launchers)
    tasks["variant"] = _hashes(tasks[[*variant_keys, "op_variant"]])
    # A collective's time includes waiting for other hosts.
    on_host = tasks["communication"] | (tasks["engine"] == "cpu") | (tasks["timing"] == "enqueue")
    tasks["noisy"] = on_host & (tasks["timing"] != "simulated")

    # Time blocked in a sync is the device's, and grows when the host gets faster.
    syncs = read_syncs(query, "op", "duration_ns")
    blocked_ns = sum_by(tree.locate(syncs["op"]), syncs["duration_ns"], len(tree))
    host_ns = sum_by(owners, np.maximum(ops["self_ns"] - blocked_ns, 0) * ops["finished"], len(tree))
    device_ns = sum_by(launchers, tasks["duration_ns"], len(tree))
    each_op = ops[["name", *_ORDER, "pid"]].assign(variant=op_variants)
    on_device = each_op.assign(duration_ns=device_ns, noisy=sum_by(launchers, tasks["noisy"], len(tree)) > 0)
    loose = tasks[launchers < 0]
    loose = loose.assign(name=first_known(loose["op_name"], loose["op_type"], default=UNATTRIBUTED))
    columns = ["name", *_ORDER, "variant", "duration_ns", "noisy"]
    return {
        ("op", "host"): each_op.assign(duration_ns=host_ns, noisy=True)[ops["finished"] & (owners == ops.index)],
        ("op", "device"): stack(on_device.loc[device_ns > 0, columns], loose[columns]),
        ("kernel", "device"): tasks[columns],
    }


def estimate(calls: Calls) -> pd.DataFrame:
    """A row per KEYS, with AMOUNTS, and `inputs`: a number that is equal where the shapes are."""
    return pd.concat([_by_name(rows, clock).assign(kind=kind, clock=clock) for (kind, clock), rows in calls.items()])


def paired_variance(before: Calls, after: Calls, steps: int) -> pd.DataFrame:
    """The variance of the change in each time per step on a device, for names with as many calls in both runs.

    Calls of one variant may still differ in size. Pairing each with the same call of the other run removes that.
    """
    results: list[pd.DataFrame] = []
    for kind in ("op", "kernel"):
        a, b = (side[kind, "device"].query("not noisy").sort_values(_ORDER) for side in (before, after))
        calls = stack(a, b).assign(is_after=np.arange(len(a) + len(b)) >= len(a))
        names = Groups(calls, ["name"])
        order = np.argsort(names.codes, kind="stable")
        count, is_after = names.sum(calls["is_after"]), calls["is_after"].to_numpy()
        even = (names.sum(~is_after) == count) & (count >= _FEW_CALLS)
        order = order[even[names.codes[order]]]
        first, second = order[~is_after[order]], order[is_after[order]]
        durations, codes = calls["duration_ns"].to_numpy(), names.codes[first]
        scale = np.nan_to_num(ratio(names.sum(durations * is_after), names.sum(durations * ~is_after)))
        squares = np.bincount(codes, (durations[second] - scale[codes] * durations[first]) ** 2, len(names))
        variance = squares * count / np.maximum(count - 1, 1) / steps**2
        results.append(names.keys.astype(str).assign(kind=kind, clock="device", paired_variance=variance)[even])
    return pd.concat(results)


def _hashes(rows: pd.DataFrame) -> Integers:
    """Unlike a group's number, a hash names the same variant in another run."""
    return pd.util.hash_pandas_object(rows, index=False).to_numpy().astype(np.int64)


def _by_name(calls: pd.DataFrame, clock: str) -> pd.DataFrame:
    variants = Groups(calls, ["name", "variant", "noisy"])
    durations = calls["duration_ns"].groupby(variants.codes)
    count, total = variants.sum(1), variants.sum(calls["duration_ns"])
    noisy, few = variants.keys["noisy"].to_numpy(), count < _FEW_CALLS

    deviation = np.maximum(durations.std().fillna(0).to_numpy(), few * _LONE_CALL_ERROR * total / count)
    typical = count * durations.quantile(_TYPICAL, interpolation="lower").to_numpy()
    fastest = count * durations.quantile(_FASTEST, interpolation="lower").to_numpy()
    # Where the typical call is far above the fastest, some ops will have had no undisturbed call at all.
    disturbance = typical[noisy].sum() / max(1, fastest[noisy].sum())
    if disturbance > _HEAVY_DISTURBANCE:
        warn(
            "host or collective times vary severalfold within a run, so only very large changes in them can be detected"
        )
        fastest = fastest / disturbance
    slack = np.where(few, _FEW_CALLS_FACTOR, _HOST_DRIFT + _FEW_CALLS_FACTOR / count)
    names = Groups(variants.keys, ["name"])

    def add_up(values: np.ndarray) -> np.ndarray:
        return np.bincount(names.codes, values, len(names))

    steady_ns = names.sum(total * ~noisy)
    error = _DEVICE_DRIFT * steady_ns + (steady_ns > 0) * _DEVICE_RESOLUTION_NS
    # Among a few calls, even the fastest may have been preempted.
    rare_low = np.maximum(add_up(noisy * few * fastest / slack) - _PREEMPTION_NS, 0)
    return pd.DataFrame(
        {
            "name": names.keys["name"].astype(str),
            "calls": names.sum(count),
            "inputs": names.sum(variants.keys["variant"] % _HASHES),
            "time": names.sum(total) if clock == "device" else steady_ns + names.sum(noisy * typical),
            "low": np.maximum(steady_ns - error, 0) + add_up(noisy * ~few * fastest / slack) + rare_low,
            "high": steady_ns + error + add_up(noisy * typical * slack),
            "variance": add_up(~noisy * count * deviation**2),  # of the sum, on top of low and high
        }
    )
