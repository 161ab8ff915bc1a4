import re

import click
import pytest

import optap
from analysis.building import EPOCH
from optap.cli.main import optap as commands
from optap.query.excerpts import event_stats, excerpt
from optap.query.filters import Filter
from support import cli, sample

MS = 1_000_000


@pytest.fixture
def training(build):
    """Three steps of 100 ms. Each kernel runs 60 ms after its launch."""
    build.device()
    for step in range(3):
        at = step * 100 * MS
        build.step(step, at, at + 100 * MS)
        for name, begin, end, tid in [("forward", 0, 40, 1), ("attention", 20, 30, 1), ("backward", 50, 90, 1)]:
            build.range(name, at + begin * MS, at + end * MS, tid=tid)
        build.range(f"nccl:all_reduce, seq = {step}", at + 70 * MS, at + 71 * MS, tid=2)
        build.range("load", at + 5 * MS, at + 95 * MS, tid=3)
        for name, begin, tid in [("mm", 10, 1), ("softmax", 25, 1), ("autograd::engine::x", 60, 2), ("decode", 15, 3)]:
            op = build.op(name, at + begin * MS, at + (begin + 1) * MS, tid=tid)
            build.kernel(f"{name}_kernel", at + (begin + 60) * MS, at + (begin + 61) * MS, op)
        build.kernel("unknown_launch", at + 35 * MS, at + 36 * MS)
    return build


def names(frame):
    return frame["name"].value_counts()[lambda counts: counts > 0].to_dict()


def test_time_counts_seconds_from_the_first_record_and_leaves_out_its_end(training):
    session = training.load(time=(0.110, 0.125))
    assert (session.ops["start_ns"] - EPOCH).tolist() == [110 * MS, 115 * MS]
    assert names(session.kernels) == {"mm_kernel": 1, "decode_kernel": 1}
    assert len(training.load(time=(0.2, None)).ops) == 4
    assert training.load(time=(None, 0.25)).steps["step"].tolist() == [0, 1]
    assert training.load(time=(1e30, float("inf"))).ops.empty


@pytest.mark.parametrize(
    ("chosen", "ops"),
    [
        ("forward", ["mm", "softmax"]),
        ("backward", ["autograd::engine::x"]),
        ("load", ["decode", "autograd::engine::x"]),
        (["attention", "backward"], ["softmax", "autograd::engine::x"]),
        ("absent", []),
    ],
)
@pytest.mark.filterwarnings("ignore:the session has no range named")
def test_a_range_keeps_its_own_threads_work_and_autograds(training, chosen, ops):
    session = training.load(ranges=chosen)
    assert names(session.ops) == dict.fromkeys(ops, 3)
    assert names(session.kernels) == {f"{name}_kernel": 3 for name in ops}
    assert len(session.steps) == 3


def test_a_range_goes_by_its_name_with_or_without_the_serial_number(training):
    assert len(training.load(ranges="nccl:all_reduce").ranges) == 3
    assert len(training.load(ranges="nccl:all_reduce, seq = 1").ranges) == 1


def test_filtering_an_open_session_keeps_what_meets_both_and_leaves_it_alone(training):
    session = training.load(steps=[0, 1], ranges="forward")
    assert names(session.narrow(steps=[1, 2], ranges=["attention", "backward"]).ops) == {"softmax": 1}
    assert names(session.narrow(time=(0.02, 0.12)).ops) == {"softmax": 1, "mm": 1}
    assert session.narrow(ranks=1).ops.empty
    assert len(session.ops) == 4


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("path", ["kineto/two_ranks", "nsys/h100_2gpu.sqlite"])
def test_a_range_has_the_kernels_that_the_range_summary_gives_it(path):
    session = optap.load(sample(path))
    ranges = session.range_summary().query("kernels > 0").head(5)
    assert len(ranges)
    assert [len(session.narrow(ranges=name).kernels) for name in ranges["name"]] == ranges["kernels"].tolist()


@pytest.mark.parametrize(
    "given", [{"time": 1}, {"time": (2, 1)}, {"time": ("1", 2)}, {"time": (float("nan"), 1)}, {"ranges": 3}]
)
def test_bad_arguments_are_refused_by_name(training, given):
    with pytest.raises(optap.OptapError, match=f"^{next(iter(given))} "):
        training.load(**given)


def report(build, *flags):
    commands.main(["report", str(build.save()), "--format", "csv", *flags], standalone_mode=False)


@pytest.mark.parametrize("time", ["100-200ms", "0.1-.2", "100000us-0.2s"])
def test_the_report_takes_the_same_filter(training, capsys, time):
    report(training, "--time", time, "--range", "attention", "--steps", "1-2", "--ranks", "0", "--devices", "0")
    assert [line.split(",")[:2] for line in capsys.readouterr().out.splitlines()[1:]] == [["softmax", "1"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--range fwd", "none of the ranges asked for: it has 'attention', 'backward', 'forward', 'load', 'nccl"),
        ("--time 5-", "nothing in the time asked for: it lasts 321 ms"),
        ("--devices 3", "its devices run from 0 to 0"),
        ("--time 2-1", "the end must come after the start"),
        ("--time 2", "is not a time range"),
    ],
)
def test_a_flag_that_matches_nothing_says_what_there_is(training, flags, message):
    with pytest.raises((optap.OptapError, click.BadParameter), match=re.escape(message)):
        report(training, *flags.split())


def test_an_excerpt_is_whole_steps_from_the_middle_or_else_a_time_span(training):
    query = training.load().query
    stats = event_stats(query)
    assert (stats.events, stats.first_ns, stats.last_ns) == (42, EPOCH, EPOCH + 321 * MS)
    assert excerpt(query, stats, 42) == Filter()
    assert excerpt(query, stats, 20) == Filter(steps=(1,))
    first, last = excerpt(query, stats, 6).span
    assert EPOCH + 100 * MS < first < last < EPOCH + 200 * MS


@pytest.mark.parametrize(
    ("asked", "meant"), [("fwd", "forward"), ("Backward", "backward"), ("all_red", "nccl:all_reduce")]
)
def test_a_range_that_does_not_exist_is_warned_of_with_the_nearest(training, asked, meant):
    with pytest.warns(optap.OptapWarning, match=f"no range named '{asked}': the nearest is '{meant}'") as caught:
        assert training.load().narrow(ranges=asked).ops.empty
    assert caught[0].filename == __file__
    assert f"the nearest to '{asked}' is '{meant}'" in cli("report", training.save(), "--range", asked).stderr


def test_one_unknown_range_among_several_is_warned_of_too(training):
    done = cli("report", training.save(), "--range", "forward", "--range", "bakward")
    assert (
        done.returncode == 0
        and "optap: the session has no range named 'bakward': the nearest is 'backward'" in done.stderr
    )


def test_a_session_without_ranges_says_so(build):
    build.op("mm", 0, 1)
    with pytest.warns(optap.OptapWarning, match="it has no ranges"):
        build.load(ranges="backward")
