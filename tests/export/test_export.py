import csv
import gzip
import itertools
import json
import random
from decimal import Decimal

import pandas as pd
import pytest
from click.testing import CliRunner

import optap
from analysis.building import EPOCH, Build
from kineto.traces import annotation, call, kernel, op, rows, write
from optap.cli.commands.export import export as command
from optap.errors import OptapError
from optap.query import partitions
from optap.records import FRAMES
from optap.sinks.perfetto import timeline
from simulator.simulating import simulate
from support import assert_one_clear_line, cli, profile, sample

ODD_NAME = '=a"\\\n\x1b漢'


def export(*arguments):
    done = CliRunner().invoke(command, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output


def events_of(path):
    return json.loads(path.read_bytes(), parse_float=Decimal)["traceEvents"]


def assert_same_frames(left, right):
    for name in FRAMES:
        ordered = [getattr(session, name) for session in (left, right)]
        if name in ("kernels", "transfers"):  # an import is another session, which numbers them anew
            ordered = [frame.drop(columns="id") for frame in ordered]
        ordered = [frame.sort_values(list(frame.columns), ignore_index=True) for frame in ordered]
        pd.testing.assert_frame_equal(*ordered, check_exact=True, obj=name)


def assert_nested(slices):
    """Perfetto drops a slice that crosses another on its track."""
    for a, b in itertools.permutations(slices, 2):
        crosses = a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]
        assert not (crosses and (a["pid"], a["tid"]) == (b["pid"], b["tid"])), (a, b)


@pytest.fixture
def traces(tmp_path):
    """Two ranks with one pid. Step 1's kernels run during step 2."""
    events = [
        *(annotation(f"ProfilerStep#{step}", 100 * step, 100) for step in (1, 2)),
        annotation("across steps", 150, 100),
        op(ODD_NAME, 110, 10.001, {"Input Dims": [[2, 3]]}),
        op("second", 210, 10, {"finished": False}),
        call(111, 1, "cudaGraphLaunch"),
        call(211, 2),
        call(230, 3, "cudaStreamSynchronize"),
        kernel("late", 205, 1, dur=5),
        kernel("overlapping", 208, 1, dur=5),
        kernel("Memcpy HtoD", 220, 2, {"bytes": 8}, "gpu_memcpy"),
        kernel("orphan", 240, 9),
    ]
    (tmp_path / "traces").mkdir()
    for rank in (0, 1):
        write(tmp_path / f"traces/{rank}.json", events, rank, baseTimeNanoseconds=1_767_189_312_000_000_001 + rank)
    return tmp_path / "traces"


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("steps", [None, 1])
def test_ranks_come_back_as_the_same_frames(traces, tmp_path, monkeypatch, steps):
    monkeypatch.setattr(timeline, "_BATCH_ROWS", 3)
    export(traces, "-o", tmp_path / "t.json.gz", *(["--steps", steps] if steps else []))
    assert gzip.decompress((tmp_path / "t.json.gz").read_bytes()).startswith(b"{")
    back = optap.load(tmp_path / "t.json.gz")
    assert_same_frames(back, optap.load(traces, steps=steps))
    assert set(back.kernels["name"]) == {"late", "overlapping", *([] if steps else ["orphan"])}


def test_a_real_trace_comes_back(tmp_path):
    export(sample("kineto/h100_bert_small.json.gz"), "-o", tmp_path / "t.json")
    assert_same_frames(optap.load(tmp_path / "t.json"), optap.load(sample("kineto/h100_bert_small.json.gz")))


@pytest.mark.slow
@pytest.mark.lowest
def test_a_simulated_session_comes_back(tmp_path):
    session = simulate(tmp_path, "cnn", ranks=2, steps=1)
    export(session.path, "-o", tmp_path / "t.json")
    assert_same_frames(back := optap.load(tmp_path / "t.json"), session)
    assert set(back.kernels["rank_id"]) == {0, 1} and "(simulated)" in (tmp_path / "t.json").read_text()


@pytest.mark.slow
@pytest.mark.lowest
def test_a_killed_run_comes_back_unfinished(tmp_path, emit):
    live = profile(tmp_path, ["sh", "-c", f"{emit} devices; kill -9 $$"], status=-9).session
    export(live.path, "-o", tmp_path / "t.json")
    assert_same_frames(back := optap.load(tmp_path / "t.json"), live)
    assert not back.integrity.finished and len(back.kernels) and len(back.memory)


def test_samples_are_a_flame_chart_beside_their_thread_and_come_back(tmp_path):
    build, main = Build(tmp_path / "session"), ("train.py", 9, ODD_NAME + "],[")
    build.op("aten::mm", 0, 500)
    build.sample(0, 1000, main, ("train.py", 2, "load"), state="blocked", blocked_in="file")
    build.sample(1000, 2000, main, ("train.py", 3, "load"))
    build.sample(2000, 3000, main)
    build.sample(5000, 6000, main)
    own = {"start_ns": EPOCH, "duration_ns": 400}
    build.rows["garbage_collections"].append({"generation": 2, "collected": 5, **own})
    build.rows["off_cpu"].append({"state": "blocked", "off_cpu_ns": 400, "source": "switch", **own})
    export(build.save(), "-o", tmp_path / "t.json")
    assert_same_frames(optap.load(tmp_path / "t.json"), build.load())
    events = events_of(tmp_path / "t.json")
    assert sorted((e["ts"], e["dur"]) for e in events if e.get("cat") == "python") == [(0, 2), (0, 3), (5, 1)]
    assert {"generation 2", "blocked", "load (train.py)"} < {event["name"] for event in events}
    assert [e["args"]["sort_index"] for e in events if e["name"] == "thread_sort_index"] == [1] * 6
    assert_nested([event for event in events if event["ph"] == "X"])


def test_an_empty_session(tmp_path):
    export(write(tmp_path / "empty.json", []), "-o", tmp_path / "t.json")
    assert events_of(tmp_path / "t.json") == [] and optap.load(tmp_path / "t.json").ops.empty


def test_what_a_viewer_needs(traces, tmp_path):
    export(traces, "-o", tmp_path / "t.json")
    events = events_of(tmp_path / "t.json")
    slices = [event for event in events if event["ph"] == "X"]
    assert min(event["ts"] for event in slices) == 0
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert named == {(event["pid"], event["tid"]) for event in slices} and len({pid for pid, _ in named}) == 4
    assert_nested(slices)
    at = {(event["pid"], event["tid"], event["ts"]): event["name"] for event in slices}
    ends = [(e["ph"], e["id"], at[e["pid"], e["tid"], e["ts"]]) for e in events if e["ph"] in "sf"]
    starts = {id: name for phase, id, name in ends if phase == "s"}
    flows = [("cudaGraphLaunch", "late"), ("cudaGraphLaunch", "overlapping"), ("cudaLaunchKernel", "Memcpy HtoD")]
    assert sorted((starts[id], name) for phase, id, name in ends if phase == "f") == sorted(flows * 2)
    assert {e["args"]["memory bandwidth (GB/s)"] for e in slices if e["cat"] == "gpu_memcpy"} == {Decimal("0.04")}
    assert len(starts) == 4 and sum(event["name"] == "ProfilerStep#1" for event in slices) == 2


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("partition_rows", [1000, 5])
def test_slices_that_cross_get_tracks_apart_whatever_their_frame_or_partition(tmp_path, monkeypatch, partition_rows):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", partition_rows)
    monkeypatch.setattr(timeline, "_BATCH_ROWS", 3)
    build, chance = Build(tmp_path / "session"), random.Random(0)
    for add in (build.kernel, build.transfer, build.op, build.call, build.range) * 20:
        add("fill", start := chance.randrange(200), start + chance.choice([0, 3, 10, 50]))
    for start in range(0, 200, 20):
        build.call("nested", start, start + 5, tid=2, op=build.op("nested", start, start + 20, tid=2))
    export(build.save(), "-o", tmp_path / "t.json")
    assert_nested(slices := [event for event in events_of(tmp_path / "t.json") if event["ph"] == "X"])
    recorded = [event for event in slices if event["cat"] != "critical_path"]
    assert len(recorded) == 120 and {event["tid"] for event in slices if event["name"] == "nested"} == {2}


@pytest.mark.slow
@pytest.mark.lowest
def test_a_file_per_rank_lines_up_and_joins_again(traces, tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    for rank in (0, 1):
        export(traces, "--ranks", rank, "-o", folder / f"{rank}.json")
        assert f'"distributedInfo": {{"rank": {rank}}}' in (folder / f"{rank}.json").read_text()
    assert min(event["ts"] for event in events_of(folder / "1.json") if event["ph"] == "X") == Decimal("0.001")
    back, columns = optap.load(folder), ("name", "start_ns", "rank_id", "device", "op_name")
    assert rows(back.kernels, *columns) == rows(optap.load(traces).kernels, *columns) and back.ops["id"].is_unique


def test_an_edited_timeline_is_refused_by_line(traces, tmp_path):
    export(traces, "-o", path := tmp_path / "t.json")
    lines = path.read_text().split("\n")
    line = next(index for index, text in enumerate(lines) if '"orphan"' in text)
    lines[line] = lines[line].replace('"stream":7', '"stream":"seven"')
    path.write_text("\n".join(lines))
    with pytest.raises(OptapError, match=f"line {line + 1}: not as optap exported it"):
        optap.load(path)


def test_csv_has_a_file_per_frame(traces, tmp_path):
    export(traces, "--format", "csv", "--steps", "1,7-9", "-o", tmp_path / "rows")
    session = optap.load(traces, steps=1)
    for name in FRAMES:
        table, frame = pd.read_csv(tmp_path / f"rows/{name}.csv"), getattr(session, name)
        assert list(table.columns) == list(frame.columns) and len(table) == len(frame)
    with (tmp_path / "rows/ops.csv").open(newline="", encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["name"], first["parent"], first["input_shapes"]) == ("'=a\"\\\n\\x1b漢", "", "[[2, 3]]")
    assert int(first["start_ns"]) == 1_767_189_312_000_110_001


def test_every_csv_of_a_simulation_says_so(tmp_path):
    simulate(tmp_path, "cnn", steps=1)
    export(tmp_path / "session", "--format", "csv", "-o", tmp_path / "rows")
    for name in ("devices", "ops", "runtime_calls", "kernels", "transfers", "memory", "ranges", "steps"):
        assert set(pd.read_csv(tmp_path / f"rows/{name}.csv")["simulated"]) == {True}, name


@pytest.mark.parametrize("format", ["perfetto", "csv"])
def test_nothing_is_overwritten_or_left_behind(traces, tmp_path, format):
    before = (traces / "0.json").read_bytes()
    for taken in (traces, traces / "0.json"):
        with pytest.raises(OptapError, match=r"already exists|is a file of the input"):
            export(traces, "--format", format, "-o", taken)
    with pytest.raises(OptapError, match="its steps run from 1 to 2"):
        export(traces, "--format", format, "--steps", 5, "-o", tmp_path / "out")
    assert (traces / "0.json").read_bytes() == before and not (tmp_path / "out").exists()


def test_a_bad_list_of_steps(tmp_path):
    assert_one_clear_line(cli("export", tmp_path, "--steps", "5-3", "-o", tmp_path / "t.json"), "'5-3' is not")
