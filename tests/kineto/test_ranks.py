"""Ranks that are merged, copied, missing or no ranks at all, and what their devices are called."""

import gzip

import pytest

import optap
from kineto.traces import call, kernel, op, rows, write
from optap.sinks.html.report import report_page
from support import cli, profile, python_script


def work(rank, correlation=1, name="work", device=0):
    launched = kernel(name, 20, correlation, {"device": device}, dur=100 * (rank + 1))
    return [op("aten::relu", 10, 8), call(11, correlation), launched]


def relabelled(events, label):
    return [{**event, "pid": label.format(event["pid"])} for event in events]


def compute_by_rank(session):
    with_ranks = session.kernels.merge(session.ops, left_on="op", right_on="id", suffixes=("", "_op"))
    assert (with_ranks["rank_id"] == with_ranks["rank_id_op"]).all() and len(with_ranks) == len(session.kernels)
    return rows(session.breakdown().merge(session.devices, on="device"), "rank_id", "compute_ns")


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    ("labels", "ranks"),
    [
        (["[TP00] {}", "[TP01] {}"], [0, 1]),
        (["[TP00-DP00-EP00] {}", "[TP03-DP01-EP03] {}"], [0, 3]),
        (["[TP01-PP00] {}", "[TP01-PP01] {}"], [1, 3]),
        (["[TP00-DP00] {}", "[TP00-DP01] {}"], [0, 1]),
        (["{}_rank2", "{}_rank10"], [2, 10]),
    ],
)
def test_labelled_ranks_in_one_file(tmp_path, labels, ranks):
    events = [*relabelled(work(0), labels[0]), *relabelled(work(1), labels[1])]
    session = optap.load(write(tmp_path / "all.json", events, rank=0))
    assert compute_by_rank(session) == [(ranks[0], 100_000), (ranks[1], 200_000)] and not session.integrity.warnings


@pytest.mark.parametrize("named_by", ["args", "title", None])
def test_ranks_whose_pids_were_moved_apart(tmp_path, named_by):
    events = []
    for place, rank in enumerate([4, 6]):
        for event in work(place, correlation=1 + place):
            added = {"rank": rank, "pid_raw": event["pid"]} if named_by == "args" else {}
            events.append({**event, "pid": event["pid"] + 1000 * rank, "args": event.get("args", {}) | added})
            if named_by == "title":
                events.append({**events[-1], "ph": "M", "name": "process_name", "args": {"name": f"RANK {rank} - x"}})
    session = optap.load(write(tmp_path / "all.json", events))
    assert compute_by_rank(session) == list(zip([4, 6] if named_by else [0, 1], [100_000, 200_000], strict=True))
    assert len(session.integrity.warnings) == (not named_by)


@pytest.mark.parametrize("merged", ["merged-run.json", "all.json"])
def test_a_merged_copy_adds_only_the_ranks_that_have_no_file(tmp_path, merged):
    write(tmp_path / merged, [each for rank in range(3) for each in relabelled(work(rank), f"[TP0{rank}] {{}}")], 0)
    write(tmp_path / "run-TP-0.json", work(0), 0)
    write(tmp_path / "run-TP-1.json", work(1))
    assert compute_by_rank(optap.load(tmp_path)) == [(0, 100_000), (1, 200_000), (2, 300_000)]


@pytest.mark.parametrize(("name", "rank"), [("rank0_77.async_llm.pt.trace.json", 0), ("api.json", None)])
def test_a_front_ends_trace_is_no_ranks(tmp_path, name, rank):
    write(tmp_path / name, [op("aten::empty", 10, 5, pid=77)])
    write(tmp_path / "worker.json", work(0), rank)
    session = optap.load(tmp_path)
    (warning,) = session.integrity.warnings
    assert rows(session.ops, "name") == [("aten::relu",)] and name in warning
    assert len(optap.load(tmp_path / name).ops) == 1


@pytest.mark.parametrize(
    "content", [b"", gzip.compress(b"", mtime=0), b"\0" * 99, b'{"schemaVersion": 1,', b'{"deviceProperties": [']
)
def test_a_rank_file_without_events_is_named(tmp_path, content):
    write(tmp_path / "rank-0.json", work(0), 0)
    (tmp_path / "rank-1.json.gz").write_bytes(content)
    (tmp_path / "done.txt").touch()
    (warning,) = optap.load(tmp_path).integrity.warnings
    assert "rank-1.json.gz" in warning


@pytest.fixture
def some_ranks(tmp_path):
    for rank in (0, 2):
        events = work(rank, name="ncclKernel_AllReduce", device=rank)
        write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 128})
    return tmp_path


@pytest.mark.slow
@pytest.mark.lowest
def test_missing_ranks_are_named_wherever_ranks_are_compared(some_ranks, tmp_path_factory):
    missing = "2 of 128 ranks: ranks 1, 3-127 are missing"
    exported = tmp_path_factory.mktemp("export") / "timeline.json"
    assert cli("export", some_ranks, "-o", exported).returncode == 0
    for session in (optap.load(some_ranks), optap.load(exported)):
        for compare in (session.rank_summary, session.collective_summary):
            with pytest.warns(optap.OptapWarning, match=missing):
                compare()
    advice = session.advice()
    (evidence,) = advice.loc[advice["rule"] == "straggler", "evidence"]
    assert missing in evidence and missing in advice.attrs["scope"]
    assert report_page(session.query, "run").count(missing) >= 3  # the finding, the scope and the ranks' section


@pytest.mark.parametrize("by", ["device", "idle"])
def test_reports_that_list_devices_name_the_missing_ranks(some_ranks, by):
    assert "ranks 1, 3-127 are missing" in cli("report", some_ranks, "--by", by).stderr


@pytest.mark.slow
@pytest.mark.lowest
def test_a_diff_says_when_the_ranks_differ(some_ranks):
    with pytest.warns(optap.OptapWarning, match="the ranks differ: 0, 2 against 0$"):
        optap.load(some_ranks).diff(optap.load(some_ranks / "0.json"))


@pytest.mark.slow
@pytest.mark.lowest
def test_devices_have_the_programs_numbers(some_ranks):
    done = cli("report", some_ranks, "--by", "device")
    assert [line.strip()[:14] for line in done.stdout.splitlines()[2:]] == ["GPU 0 (rank 0)", "GPU 2 (rank 2)"]
    done = cli("report", some_ranks, "--by", "kernel", "--devices", "gpu2", "--format", "csv")
    assert done.stdout.splitlines()[1].startswith("ncclKernel_AllReduce,1,300000,")
    page = report_page(optap.load(some_ranks).query, "run")
    assert "GPU 2" in page and "device 3" not in page


@pytest.mark.slow
@pytest.mark.lowest
def test_a_live_run_knows_its_jobs_size(tmp_path):
    program = python_script(tmp_path, "import optap\nfor _ in range(3):\n    optap.step()")
    session = profile(tmp_path, program, env={"RANK": 1, "WORLD_SIZE": 4}).session
    with pytest.warns(optap.OptapWarning, match="1 of 4 ranks: ranks 0, 2-3 are missing"):
        session.rank_summary()
