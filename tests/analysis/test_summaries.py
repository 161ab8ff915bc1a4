import numpy as np
import pandas as pd

from optap.analysis.summaries import OpSummary
from optap.util.arrays import text_array
from store.sessions import ops


def random_ops(seed, count=20_000):
    random = np.random.default_rng(seed)
    durations = random.lognormal(9, 3, count).astype(np.int64)
    names = text_array(random.integers(0, 5, count), list(random.permutation(list("abcde"))))
    return ops(seed * count, count, name=names, duration_ns=durations, self_ns=durations // 2)


def summarize(batches, **options):
    summary = OpSummary(**options)
    for batch in batches:
        summary.add(batch)
    return summary.frame()


def test_sums_are_exact_and_percentiles_within_one_percent_in_any_order():
    batches = [random_ops(seed) for seed in range(6)]
    summary = summarize(batches)
    pd.testing.assert_frame_equal(summary, summarize(batches[::-1]))
    rows = pd.concat([batch.table.to_pandas().astype({"name": str}) for batch in batches])
    assert len(summary) == 5
    for row in summary.itertuples():
        own = rows[rows["name"] == row.name]
        assert (row.calls, row.total_ns, row.self_ns) == (len(own), own["duration_ns"].sum(), own["self_ns"].sum())
        exact = np.percentile(own["duration_ns"], [50, 99], method="inverted_cdf")
        np.testing.assert_allclose([row.p50_ns, row.p99_ns], exact, rtol=0.01)


def test_sums_beyond_a_floats_precision_stay_exact():
    [row] = summarize([ops(0, 3, duration_ns=[2**55 + 1, 0, 1])]).itertuples()
    assert (row.total_ns, row.p50_ns, row.p99_ns) == (2**55 + 2, 1, 2**55 + 1)


def test_an_op_that_never_ended_is_no_call():
    assert list(summarize([ops(0, 3, finished=[True, False, True])])["calls"]) == [2]


def test_a_live_summary_folds_endless_names_into_one_row():
    summary = summarize([ops(0, 100, name=[str(number) for number in range(100)])], max_names=10)
    assert (len(summary), summary["calls"].sum(), summary["name"][0]) == (11, 100, "(other names)")
