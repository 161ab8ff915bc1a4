"""One program that does many things, profiled once."""

import json
from collections import Counter

import pytest

import optap
from support import ROOT, profile, python_script

PROGRAM = f"""
    import collections, json, os, sys, threading, time, warnings
    import torch
    from torch.profiler import record_function
    sys.path.insert(0, {str(ROOT / "examples")!r})
    from train_transformer import Reverser
    warnings.simplefilter("ignore")
    facts = dict(pid=os.getpid(), began_ns=time.time_ns())

    model, tokens = Reverser(), torch.randint(32, (4, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    with record_function("compared"), torch.profiler.profile() as peer:
        for _ in range(3):
            with record_function("forward"):
                loss = model(tokens).sum()
            loss.backward()
            optimizer.step()
    facts["peer"] = collections.Counter(event.name() for event in peer.profiler.kineto_results.events())

    a, b = torch.ones(2, 3), torch.ones(3, 5, dtype=torch.bfloat16)
    with record_function("shapes"):
        torch.cat([a, a[:1]]); torch.clamp(b, min=1); torch.linalg.vector_norm(torch.ones(7, dtype=torch.float64))
        for stride in (1, 2):
            torch.conv2d(torch.ones(1, 2, 8, 8), torch.ones(4, 1, 3, 3), None, stride, 1, 1, 2)
    with record_function("odd tensors"):
        torch.nested.nested_tensor([a, a[:1]]) * 2
        a.to_sparse().to_dense()
        torch.empty(4, device="meta") + 1
        torch._foreach_neg([torch.ones(1, 1, 1, 1, 1, 1, 1, 1)] * 4000)

    first, second = record_function("first"), record_function("second")
    first.__enter__(); second.__enter__(); first.__exit__(None, None, None); second.__exit__(None, None, None)

    def work(op):
        facts[op] = threading.get_native_id()
        for _ in range(100):
            getattr(torch, op)(a)
    threads = [threading.Thread(target=work, args=[op]) for op in ("sinh", "cosh")]
    [thread.start() for thread in threads]; [thread.join() for thread in threads]

    try:
        torch.mv(a, torch.ones(9))
    except RuntimeError:
        torch.atan(a)
    print(json.dumps(dict(facts, ended_ns=time.time_ns())))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    done = profile(folder, python_script(folder, PROGRAM))
    done.facts = json.loads(done.stdout)
    return done


def within(session, frame, name):
    [scope] = session.ranges.query("name == @name").itertuples()
    return frame[(frame["start_ns"] > scope.start_ns) & (frame["start_ns"] < scope.start_ns + scope.duration_ns)]


def test_counts_equal_torch_profilers_raw_events(run):
    session = run.session
    main_thread = session.ops.query("tid == pid")  # torch.profiler does not see OpenMP's threads
    names = [name for frame in (main_thread, session.ranges) for name in within(session, frame, "compared")["name"]]
    assert len(names) > 5000
    assert Counter(names) == run.facts["peer"]


def test_self_times_add_up_to_the_top_level_ops(run):
    ops = run.session.ops
    assert ops["self_ns"].sum() == ops[ops["parent"].isna()]["duration_ns"].sum()
    assert run.session.op_summary()["self_ns"].sum() == ops["self_ns"].sum()


def test_children_lie_within_their_parents_on_the_epoch_clock(run):
    ops = run.session.ops.assign(end_ns=lambda ops: ops["start_ns"] + ops["duration_ns"])
    pairs = ops.merge(ops, left_on="parent", right_on="id", suffixes=("", "_parent"))
    assert len(pairs) == ops["parent"].count()
    assert pairs.eval("start_ns >= start_ns_parent and end_ns <= end_ns_parent and tid == tid_parent").all()
    assert run.facts["began_ns"] - 10**7 < ops.query("name == 'aten::randint'")["start_ns"].min()
    assert ops["end_ns"].max() < run.facts["ended_ns"] + 10**7


def test_shapes_and_dtypes(run):
    ops = within(run.session, run.session.ops, "shapes")
    inputs = {op.name: (json.loads(op.input_shapes), json.loads(op.input_dtypes)) for op in ops.itertuples()}
    assert inputs["aten::cat"] == ([[[2, 3], [1, 3]], []], ["TensorList[float32]", "Scalar"])
    assert inputs["aten::clamp"] == ([[3, 5], [], []], ["bfloat16", "Scalar", ""])
    assert inputs["aten::linalg_vector_norm"][1][0] == "float64"
    assert [json.loads(values) for values in ops.query("name == 'aten::convolution'")["input_values"]] == [
        [None, None, None, [stride] * 2, [1, 1], [1, 1], False, [0, 0], 2] for stride in (1, 2)
    ]
    assert ops.query("name == 'aten::clamp'")["input_values"].isna().all()


def test_special_tensors_still_give_valid_json(run):
    ops = within(run.session, run.session.ops, "odd tensors").drop_duplicates(["input_shapes", "input_dtypes"])
    assert "aten::_foreach_neg" in set(within(run.session, run.session.ops, "odd tensors")["name"])
    assert all(len(json.loads(op.input_shapes)) == len(json.loads(op.input_dtypes)) for op in ops.itertuples())
    assert (run.session.integrity.dropped, run.session.integrity.warnings) == (0, [])


def test_backward_ops_carry_their_forward_ops_sequence_number(run):
    ops = run.session.ops
    backward = set(ops.query("name == 'AddmmBackward0'")["autograd_sequence"])
    assert backward and backward <= set(ops.query("name == 'aten::addmm'")["autograd_sequence"])


def test_ranges_may_overlap_without_nesting(run):
    first, second = run.session.ranges.query("name in ['first', 'second']").itertuples()
    assert first.start_ns < second.start_ns < first.start_ns + first.duration_ns < second.start_ns + second.duration_ns


def test_every_thread_is_recorded_under_its_own_id(run):
    for op in ("sinh", "cosh"):
        rows = run.session.ops.query(f"name == 'aten::{op}'")
        assert Counter(zip(rows["pid"], rows["tid"], strict=True)) == {(run.facts["pid"], run.facts[op]): 100}


def test_an_op_that_raises_ends_and_adopts_nothing(run):
    assert run.session.ops.query("name == 'aten::mv'")["finished"].tolist() == [True]
    assert run.session.ops.query("name == 'aten::atan'")["parent"].isna().tolist() == [True]


def test_the_optimizer_ends_steps(run):
    steps = run.session.steps
    assert list(steps["step"]) == [0, 1, 2]
    assert list(steps["start_ns"][1:]) == list((steps["start_ns"] + steps["duration_ns"])[:-1])
    assert list(optap.load(run.session.path, steps=1).ranges.query("name == 'forward'")["finished"]) == [True]
    heap = run.session.memory.query("allocator == 'malloc'")
    assert len(heap) and (heap["bytes"] <= heap["reserved_bytes"]).all()


def test_the_table_printed_at_exit_matches_the_stored_session(run):
    top = run.session.op_summary().iloc[0]
    first_row = run.stderr.split("─\n")[1].split("\n")[0]
    assert first_row.startswith(top["name"]) and f" {top['calls']:,} " in first_row
    assert f"{len(run.session.ops):,} ops" in run.stderr


def test_the_probe_times_itself(run):
    (producer,) = run.session.query.info.producers.values()
    (rank,) = producer.status.health.ranks
    assert 0 < rank.callbacks_ns <= 2000
