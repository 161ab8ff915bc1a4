"""What a graph break costs, on built timelines of steps that each take 1 ms."""

import json

import pytest

from advice.loops import MS, US
from analysis.building import EPOCH, Build

PLACE = {"file": "model.py", "line": 12, "function": "forward", "compiled_file": "model.py"}


def note(build, kind, region, start=0, duration=0, **columns):
    times = {"start_ns": EPOCH + start, "duration_ns": duration, "earlier": False}
    build.rows["compilations"].append(
        {"kind": kind, "region": region, "compiled_function": "forward", **PLACE, **times, **columns}
    )


def broken(build, at, pause_ns):
    """Two kernels of 100 us. Between them are 10 us of leaving, `pause_ns`, and 40 us of entering."""
    resumed = at + 120 * US + pause_ns
    outer = build.op("Torch-Compiled Region: 0/0", at, resumed + 155 * US)
    build.op("cpp_fused_sin_0", at + 10 * US, at + 110 * US, outer)
    build.op("TorchDynamo Cache Lookup", resumed, resumed + 20 * US, outer)
    inner = build.op("Torch-Compiled Region: 1/0", resumed + 25 * US, resumed + 150 * US, outer)
    build.op("cpp_fused_mul_0", resumed + 40 * US, resumed + 140 * US, inner)


def session_of(tmp_path, fill, step_ns=MS):
    build = Build(tmp_path / "session")
    build.device("cpu", runtime="host")
    build.rows["generated_kernels"].append({"name": "cpp_fused_sin_0", "backward": False, "code_file": "c.py"})
    for step in range(5):
        build.step(step, step * step_ns, (step + 1) * step_ns)
        fill(build, step * step_ns)
    return build


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(("pause_ns", "leaving_ns"), [(0, 10 * US), (3 * MS, 250 * US)])
def test_a_break_claims_the_way_between_its_graphs_and_not_a_slow_call(tmp_path, pause_ns, leaving_ns):
    build = session_of(tmp_path, lambda build, at: broken(build, at, pause_ns), MS + pause_ns)
    note(build, "graph_break", "0/0", reason="Data-dependent branching")
    session = build.load()
    lost_ns = leaving_ns + 40 * US + 5 * US + 100 * US  # entering, returning, and a pass over the data
    finding = session.advice().set_index("rule").loc["graph_break"]
    assert finding[["saving_ns", "file", "line"]].tolist() == [4 * lost_ns, "model.py", 12]
    explained = session.explain().query("cause == 'compile'")
    assert (explained["time_ns"].sum(), {*explained["line"]}) == (4 * lost_ns, {12})
    assert "torch.where" in finding["remedy"]
    assert session.compile_summary()[["calls", "lost_ns"]].to_numpy().tolist() == [[5, 5 * lost_ns]]


def test_a_break_is_explained_after_compilations_that_have_no_line(tmp_path):
    build = session_of(tmp_path, lambda build, at: broken(build, at, 0))
    for _ in range(3):
        note(build, "backward", "0/0", file=None, line=None)
    note(build, "graph_break", "0/0")
    assert set(build.load().explain().query("cause == 'compile'")["line"]) == {12}


def test_regions_inside_each_other_cost_nothing_without_a_break(tmp_path):
    build = session_of(tmp_path, lambda build, at: broken(build, at, 0))
    note(build, "compile", "0/0")
    assert "graph_break" not in set(build.load().advice()["rule"])


@pytest.mark.parametrize(
    ("function", "pairs"), [("forward", 49), ("Net.torch_dynamo_resume_in_forward_at_9", 49), ("elsewhere", 0)]
)
def test_an_eager_function_claims_the_ops_that_were_sampled_in_it(tmp_path, function, pairs):
    def fill(build, at):
        for op in range(10):
            build.op("aten::add", at + op * 100 * US, at + op * 100 * US + 81 * US)
        sample = {
            "sample_count": 1,
            "state": "running",
            "holds_gil": True,
            "python_stack": json.dumps([["model.py", 11, function]]),
        }
        build.rows["samples"].append({"start_ns": EPOCH + at, "duration_ns": MS, **sample})

    build = session_of(tmp_path, fill)
    note(build, "fallback", "0/0", reason="graph break in loop")
    assert build.load().compile_summary()["lost_ns"].tolist() == [pairs * 100 * US]


def test_a_filter_keeps_what_was_compiled_or_ran_in_its_steps(tmp_path):
    build = session_of(tmp_path, lambda build, at: build.op(f"Torch-Compiled Region: 0/{at // MS % 3}", at, at + US))
    for version in range(3):
        note(build, "recompile", f"0/{version}", version * MS, 400 * US, reason=f"version {version}")
    rows = build.load(steps=[2, 3]).compile_summary()
    assert rows[["reason", "compile_ns"]].to_numpy().tolist() == [["version 2", 400 * US], ["version 0", 0]]


def test_recompilation_names_the_function_line_and_guard(tmp_path):
    build = session_of(tmp_path, lambda build, at: build.op("aten::mm", at + 500 * US, at + MS))
    for version in (1, 2, 3):
        note(build, "recompile", f"0/{version}", version * MS, 400 * US, reason=f"step == {version}")
    finding = build.load().advice().set_index("rule").loc["recompilation"]
    assert finding[["saving_ns", "file", "line"]].tolist() == [1200 * US, "model.py", 12]
    assert finding["message"].endswith("forward") and "step == 3" in finding["evidence"]
