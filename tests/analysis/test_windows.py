"""A pause is not idle time, and nothing is carried across one."""

import pandas as pd
import pytest
from click.testing import CliRunner

import optap
from analysis.building import EPOCH, Build, rows
from optap.cli.commands.export import export
from optap.store.manifest import read_manifest, write_manifest


@pytest.fixture
def paused(tmp_path):
    """Two windows. The device runs so far behind that the first one's last kernel starts after the second opens."""
    build = Build(tmp_path / "paused")
    build.device()
    for start, end in ((0, 100), (1000, 1100)):
        build.add("windows", start, end)
    for launched, start, end in (
        (10, 20, 30),
        (20, 50, 1010),
        (30, 1015, 1020),
        (1050, 1500, 1510),
        (1060, 1517, 1520),
    ):
        build.kernel("work", start, end, call=build.call("cudaLaunchKernel", launched, launched + 1))
    return build


def assert_pause_left_out(session):
    assert rows(session.breakdown(), "span_ns", "idle_ns", "compute_ns") == [(1020, 32, 988)]
    assert rows(session.idle_summary(), "idle_ns", "gaps", "longest_gap_ns") == [(32, 3, 20)]
    assert rows(session.rank_summary(), "span_ns", "idle_ns") == [(1020, 32)]


def test_device_work_belongs_to_the_window_that_launched_it(paused):
    assert_pause_left_out(paused.load())
    assert rows(paused.load().windows, "start_ns", "duration_ns") == [(EPOCH, 100), (EPOCH + 1000, 100)]


def test_a_window_that_is_still_open_counts(paused, tmp_path):
    paused.rows["windows"].pop()
    manifest = read_manifest(paused.save())
    [producer] = manifest.session.producers.values()
    producer.status.switched_ns, producer.status.collected_until_ns = EPOCH + 1000, EPOCH + 1070
    producer.devices = {0: 0}
    write_manifest(paused.directory, manifest)
    assert_pause_left_out(paused.load())
    assert list(paused.load().windows["duration_ns"]) == [100, 70]
    assert list(paused.load().sql("FROM windows")["duration_ns"]) == [100, 70]
    done = CliRunner().invoke(export, [str(paused.directory), "--format", "csv", "-o", str(tmp_path / "rows")])
    assert done.exit_code == 0, done.output
    assert list(pd.read_csv(tmp_path / "rows" / "windows.csv")["duration_ns"]) == [100, 70]


def test_a_timeline_keeps_the_windows(paused, tmp_path):
    done = CliRunner().invoke(export, [str(paused.save()), "--format", "perfetto", "-o", str(tmp_path / "trace.json")])
    assert done.exit_code == 0, done.output
    again = optap.load(tmp_path / "trace.json")
    pd.testing.assert_frame_equal(again.windows, paused.load().windows)
    assert_pause_left_out(again)


def test_blocks_that_may_have_been_freed_in_a_pause_are_not_held(paused):
    paused.memory("alloc", 10, address=1, bytes=100)
    paused.memory("free", 1010, address=2, bytes=7)
    paused.memory("alloc", 1020, address=3, bytes=150)
    paused.memory("free", 1030, address=1, bytes=60)
    session = paused.load()
    assert list(session.memory_timeline()["bytes"]) == [100, 150]
    assert rows(session.memory_holders(), "bytes", "blocks") == [(150, 1)]


def test_device_time_by_line_and_module(tmp_path):
    build = Build(tmp_path / "sources")
    build.device()
    linear = build.op("aten::linear", 0, 10, file="net.py", line=7, module="blocks.0.up")
    product = build.op("aten::addmm", 2, 8, linear, file="net.py", line=7, module="blocks.0.up")
    build.kernel("gemm", 20, 120, product)
    build.op("aten::add", 10, 13, file="net.py", line=9, module="blocks.0")
    build.op("aten::empty", 13, 14)
    session = build.load()
    assert rows(session.line_summary()) == [
        ("net.py", 7, 2, 10, 100, "aten::addmm"),
        ("net.py", 9, 1, 3, 0, "aten::add"),
        (None, None, 1, 1, 0, "aten::empty"),
    ]
    assert rows(session.module_summary(), "module", "self_ns", "total_ns", "device_ns", "top_op") == [
        ("blocks", 0, 13, 100, None),
        ("blocks.0", 3, 13, 100, "aten::add"),
        ("blocks.0.up", 10, 10, 100, "aten::addmm"),
        (None, 1, 1, 0, "aten::empty"),
    ]
