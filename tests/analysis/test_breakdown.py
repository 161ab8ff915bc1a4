import numpy as np
import pytest

import optap
from analysis.building import rows
from optap.query.intervals import Intervals
from optap.records import KERNELS


def test_breakdown_takes_unions_per_device(build):
    build.kernel("a", 0, 101)
    build.kernel("b", 50, 80, stream=1)
    build.kernel("nccl", 90, 200, communication=True)
    build.transfer("host_to_device", 190, 230)
    build.kernel("c", 300, 310)
    build.transfer("host_to_device", 400, 403)
    build.kernel("d", 5, 12, device=1)
    assert rows(build.load().breakdown()) == [(0, 403, 160, 111, 110, 11), (1, 7, 0, 7, 0, 0)]
    assert rows(build.load(devices=1).breakdown(), "device") == [(1,)]


def test_an_empty_breakdown_keeps_its_columns(build):
    columns = ["device", "span_ns", "idle_ns", "compute_ns", "communication_ns", "overlap_ns"]
    assert build.load().breakdown().dtypes.to_dict() == dict.fromkeys(columns, np.int64)


@pytest.mark.parametrize("seed", range(5))
def test_intervals_agree_with_sets_of_moments(seed):
    random = np.random.default_rng(seed)
    sets, moments = [], []
    for _ in range(2):
        starts = random.integers(0, 500, 40)
        ends = starts + random.integers(0, 20, 40)
        sets.append(Intervals.union(starts, ends))
        moments.append({moment for start, end in zip(starts, ends, strict=True) for moment in range(start, end)})
    assert sets[0].total_ns == len(moments[0])
    assert sets[0].overlap_ns(sets[1]) == len(moments[0] & moments[1])


def test_counters_become_float_columns(build):
    for start, counters in enumerate(['{"mac_ratio": 0.5, "size": 3}', None, '{"name": 1, "mac_ratio": null}', "{"]):
        build.kernel("k", start, start + 1, counters=counters)
    with pytest.warns(optap.OptapWarning, match="malformed counters of 1 kernel"):
        added = build.load().kernels.drop(columns=KERNELS.full_schema.names)
    assert added.dtypes.to_dict() == dict.fromkeys(["mac_ratio", "counter_size", "counter_name"], np.float64)
    assert rows(added, "mac_ratio", "counter_size", "counter_name") == [
        (0.5, 3.0, None),
        (None, None, None),
        (None, None, 1.0),
        (None, None, None),
    ]


def test_kernels_without_counters_gain_no_columns(build):
    build.kernel("k", 0, 1)
    assert list(build.load().kernels.columns) == KERNELS.full_schema.names
