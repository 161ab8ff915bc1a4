"""The analyses on real traces, beside other tools' summaries of them."""

import functools

import pandas as pd
import pytest

import optap
from optap.analysis.gate import regressions
from support import sample

BERTS = ["h100_bert_small", "mi300_bert_small"]
# TraceLens keeps microseconds in float64, which at these traces' clock readings moves each time by up to 0.25 ns.
ROUNDING_NS = 1


@functools.cache
def load(name):
    return optap.load(sample(name))


@pytest.mark.parametrize("name", BERTS)
def test_op_device_times_agree_with_tracelens(name):
    theirs = pd.read_csv(sample(f"kineto/{name}.ops_summary.csv"), index_col="name")
    session = load(f"kineto/{name}.json.gz")
    for summary in (session.op_summary(), session.op_summary(by_shape=True)):
        ours = summary.query("self_device_ns > 0").groupby("name", observed=True)["self_device_ns"].sum()
        expected = theirs["total_direct_kernel_time_sum"] * 1000
        assert ours.to_dict() == pytest.approx(expected.to_dict(), abs=ROUNDING_NS)


@pytest.mark.parametrize("name", BERTS)
def test_the_breakdown_agrees_with_tracelens(name):
    theirs = pd.read_csv(sample(f"kineto/{name}.gpu_timeline.csv"), index_col="type")["time ms"] * 1e6
    [ours] = load(f"kineto/{name}.json.gz").breakdown().itertuples()
    expected = theirs[["total_time", "idle_time", "computation_time", "total_comm_time"]].tolist()
    assert [ours.span_ns, ours.idle_ns, ours.compute_ns, ours.communication_ns] == pytest.approx(
        expected, abs=ROUNDING_NS
    )


def test_kernel_types_and_steps_agree_with_huaweis_summaries():
    session = load("ascend/level1/kernel_details.csv")
    theirs = pd.read_csv(sample("ascend/level1/op_statistic.csv")).groupby("OP Type")[["Count", "Total Time(us)"]].sum()
    ours = session.kernel_summary(by_type=True).astype({"name": str}).set_index("name").loc[theirs.index]
    assert list(ours["calls"]) == list(theirs["Count"])
    # Huawei adds up before rounding each kernel to a nanosecond.
    assert ((ours["total_ns"] - 1000 * theirs["Total Time(us)"]).abs().round() <= ours["calls"]).all()
    [step] = session.step_summary().itertuples()
    times = pd.read_csv(sample("ascend/level1/step_trace_time.csv"))[["Computing", "Communication", "Overlapped"]]
    assert [step.compute_ns, step.communication_ns, step.overlap_ns] == pytest.approx(
        list(times.iloc[0] * 1000), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.lowest
def test_the_parts_of_a_real_job_add_up():
    session = load("kineto/two_ranks")
    idle = session.idle_summary()
    assert list(idle[["host_ns", "sync_ns", "other_ns"]].sum(axis=1)) == list(session.breakdown()["idle_ns"])
    ranks = session.rank_summary()
    assert list(ranks["matched"]) == [10, 10] and list(ranks["wait_ns"]) == list(ranks["caused_wait_ns"])[::-1]
    by_name, by_shape = session.op_summary(), session.op_summary(by_shape=True)
    for column in ("calls", "total_ns", "self_ns", "self_device_ns"):
        assert by_shape[column].sum() == by_name[column].sum()


@pytest.mark.slow
@pytest.mark.lowest
def test_one_model_on_two_vendors_has_the_same_flops_and_a_slower_attention():
    h100, mi300 = (load(f"kineto/{name}.json.gz") for name in BERTS)
    flops = [session.flop_summary().groupby("kind", observed=True)["flops"].sum() for session in (h100, mi300)]
    # Four layers of 8 heads over 141 tokens, 64 deep.
    assert flops[0]["attention"] == flops[1]["attention"] == 4 * 8 * 141 * 141 * 64 * 4
    assert flops[0]["matmul"] == flops[1]["matmul"]
    with pytest.warns(optap.OptapWarning) as caught:
        changes = h100.diff(mi300)
    assert "H100" in str(caught[0].message) and "MI300X" in str(caught[0].message)
    assert regressions(changes, 100).nlargest(1, "delta_ns")["name"].item() == "aten::_flash_attention_forward"
