"""Reports of stack samples, and filters on them."""

import pytest

from analysis.building import EPOCH, Build, rows
from optap.analysis import samples
from optap.query import partitions
from optap.reports.catalog import run_default
from optap.sinks.html.report import report_page

LIB = "/usr/lib/python3.11"
MAIN, JOIN = ("app.py", 9, "main"), ("app.py", 10, "main")
FIB, WAIT = ("app.py", 2, "fib"), (f"{LIB}/threading.py", 327, "wait")
FORK = (f"{LIB}/multiprocessing/process.py", 314, "BaseProcess._bootstrap")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    build = Build(tmp_path_factory.mktemp("samples") / "session")
    build.sample(0, 400, MAIN, FIB, FIB, sample_count=40)
    build.sample(400, 500, MAIN, (f"{LIB}/json/decoder.py", 353, "raw_decode"), state="gil", sample_count=10)
    build.sample(500, 800, JOIN, WAIT, state="blocked", blocked_in="lock", sample_count=30)
    build.sample(0, 800, ("app.py", 20, "download"), state="blocked", blocked_in="socket", tid=2)
    build.sample(0, 800, WAIT, state="blocked", blocked_in="lock", tid=3)
    build.sample(0, 800, MAIN, FORK, WAIT, state="blocked", blocked_in="lock", pid=5, tid=5)
    for step, edges in enumerate([(0, 100), (100, 300), (300, 450)]):
        build.step(step, *edges)
    build.range("inner", 350, 420)
    return build


@pytest.mark.parametrize("partition_rows", [1 << 21, 64])
def test_lines_have_the_libraries_that_they_call_and_no_idle_threads(build, partition_rows, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", partition_rows)
    report, lines = run_default(build.load().query)
    assert report.name == "python-line"
    assert rows(lines, "line", "self_ns", "total_ns", "gil_ns", "blocked_in", "library_function") == [
        (2, 400, 400, 0, None, None),
        (10, 300, 300, 0, "lock", "wait (threading.py)"),
        (20, 300, 300, 0, "socket", None),  # only while the main thread waited for threads
        (9, 100, 500, 100, None, "raw_decode (json/decoder.py)"),
    ]


def test_functions_and_threads(build):
    functions = rows(build.load().function_summary(), "function", "self_ns", "total_ns")
    assert functions == [
        ("fib", 400, 400),
        ("wait", 300, 300),
        ("download", 300, 300),
        ("raw_decode", 100, 100),
        ("main", 0, 800),
    ]
    threads = rows(build.load().thread_summary(), "tid", "active_ns", "idle_ns")
    assert threads == [(1, 800, 0), (2, 300, 500), (3, 0, 800), (5, 0, 800)]


@pytest.mark.parametrize(
    ("chosen", "pieces"),
    [
        ({"steps": [0, 2]}, [(0, 100, 10), (300, 100, 10), (400, 50, 5)]),
        ({"time": (150e-9, 200e-9)}, [(150, 50, 5)]),
        ({"ranges": "inner", "time": (0, 410e-9)}, [(350, 50, 5), (400, 10, 1)]),
        ({"steps": 7}, []),
    ],
)
def test_a_filter_cuts_a_row_at_its_edges(build, chosen, pieces):
    session = build.load(**chosen)
    main = session.samples.query("tid == 1")
    assert rows(main.assign(start_ns=main["start_ns"] - EPOCH), "start_ns", "duration_ns", "sample_count") == pieces
    assert session.function_summary()["self_ns"].sum() == sum(duration_ns for _, duration_ns, _ in pieces)


@pytest.mark.slow
@pytest.mark.lowest
def test_the_flame_graph_keeps_all_the_time_when_there_are_too_many_chains(build, monkeypatch):
    monkeypatch.setattr(samples, "_MOST_CHAINS", 3)
    chains = samples.call_chains(build.load().query)
    assert sum(samples._fewer_chains(chains).values()) == 1100
    assert "fib (app.py)" in str(build.load().plot.flame().data)
    assert "Python by line" in report_page(build.load().query, "app")
