"""Requests of `generate`, and the steps that servers label."""

import pytest

import optap
from analysis.building import Build, rows
from optap.analysis.requests import describe_serving
from optap.frameworks.serving import LabelledRange, LabelledSteps, step_label
from support import sample


def add_request(build, steps, edges, tid=1, new_tokens=2):
    for at, step in enumerate(steps):
        sizes = {"batch_size": 2, "prompt_tokens": 0 if at else 14, "new_tokens": new_tokens}
        build.step(step, *edges[at : at + 2], source="decoding", stage="decode" if at else "prefill", tid=tid, **sizes)


def test_requests_that_overlap_have_their_own_latencies(tmp_path):
    build = Build(tmp_path / "session")
    add_request(build, [0, 2, 4], [0, 100, 110, 140])
    add_request(build, [1, 3], [5, 105, 135], tid=2, new_tokens=6)
    add_request(build, [5], [500, 570])
    columns = ("request", "prompt_tokens", "new_tokens", "first_token_ns", "between_tokens_ns", "longest_gap_ns")
    whole = [(0, 7, 3, 100, 20, 30), (1, 7, 6, 100, 10, 30), (2, 7, 1, 70, None, None)]
    assert rows(build.load().request_summary(), *columns) == whole
    assert rows(build.load(steps=3).request_summary(), *columns) == whole[1:2]
    assert describe_serving(build.load().query) == [
        "3 requests: first token after 100 ns, 15 ns (at most 20 ns) between tokens"
    ]


def test_a_token_is_out_when_the_device_has_made_it(tmp_path):
    build = Build(tmp_path / "session")
    add_request(build, [0, 1], [0, 10, 120])
    build.kernel("prefill", 5, 100, build.op("aten::mm", 1, 2))
    assert rows(build.load().request_summary(), "first_token_ns", "between_tokens_ns") == [(100, 20)]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("execute_context_2(900)_generation_30(30)", ("mixed", 32, 900, 30)),
        ("execute_context_0(0)_generation_0(0)", None),
        ("execute_context_0_generation_4", ("decode", 4, None, None)),
        ("step[EXTEND bs=2 toks=512]", ("prefill", 2, 512, 0)),
        ("step[DECODE bs=32 g_sqsq=32 g_sk=900]", ("decode", 32, 0, 32)),
        ("step[mixed bs=5 ext=300 dec=4]", ("mixed", 5, 300, 4)),
        ("step[MIXED bs=5]", ("mixed", 5, None, None)),
        ("step[TARGET_VERIFY bs=8]", ("decode", 8, 0, None)),
        ("step[DRAFT_EXTEND_V2 bs=8]", None),
        ("step[IDLE bs=0]", None),
        ("step[3]", None),
    ],
)
def test_labels(name, label):
    assert step_label(name) == label


def test_a_labelled_step_lasts_until_the_next_unless_the_server_may_have_waited():
    prefill, decode = step_label("step[EXTEND bs=1 toks=9]"), step_label("step[DECODE bs=1]")
    ranges = [(0, 10, prefill), (20, 10, decode), (22, 5, decode), (90, 10, prefill), (2 * 10**9, 10, decode)]
    steps = LabelledSteps().follow([LabelledRange(*it) for it in ranges], final=True)
    assert (steps["step"], steps["duration_ns"]) == ([0, 1, 2, 3], [20, 10, 10, 10])


@pytest.mark.parametrize(
    ("trace", "step"), [("vllm_decode_graph", ("decode", 32, 0, 32)), ("b200_eager", ("prefill", 1, 888, 0))]
)
def test_real_traces_of_vllm(trace, step):
    steps = optap.load(sample(f"kineto/{trace}.json.gz")).step_summary()
    assert rows(steps, "stage", "batch_size", "prompt_tokens", "new_tokens") == [step]
    assert steps["kernels"].all()
