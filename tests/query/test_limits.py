"""Past the limit on names, the costliest keep their exact figures, and the totals stay what they were."""

import os
import resource
import sys

import pytest
from pandas.testing import assert_frame_equal

import optap
from analysis.building import Build, rows
from optap.query import limits, partitions
from optap.query.totals import OTHER_NAMES
from optap.reports.catalog import REPORTS
from optap.sinks.html.report import report_page
from support import assert_one_clear_line, cli, execute

pytestmark = [pytest.mark.slow, pytest.mark.lowest]

NAMES, KEPT = 30, 5


def requests(build, numbers):
    """The higher its number, the more a request costs in every way."""
    build.device()
    for number in numbers:
        at, cost = number * 10_000, 100 + 10 * number
        source = {"file": f"file{number}.py", "line": 1, "module": f"module{number}"}
        op = build.op(f"op{number}", at, at + cost, shapes=[[number]], **source)
        call = build.call(f"call{number}", at, at + cost // 2, op=op)
        build.kernel(f"kernel{number}", at + 500, at + 500 + cost, op, call=call)
        build.range(f"range{number}", at, at + cost)
        build.memory("alloc", at, address=number, bytes=cost, op=op)
    return build


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    return requests(Build(tmp_path_factory.mktemp("limits") / "session"), range(NAMES)).load()


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(limits, "MOST_KEYS", KEPT)


@pytest.mark.parametrize(
    ("by", "sums"),
    {
        "op": "calls total_ns self_ns device_ns self_device_ns",
        "shape": "calls total_ns self_ns device_ns self_device_ns",
        "line": "ops self_ns self_device_ns",
        "module": "ops total_ns device_ns",
        "kernel": "calls total_ns",
        "type": "calls total_ns",
        "call": "calls total_ns",
        "range": "calls total_ns kernels device_ns",
        "launch": "calls launch_ns device_ns",
        "memory-holder": "bytes blocks",
        "peak-line": "bytes blocks",
    }.items(),
)
def test_the_rest_share_a_row(session, by, sums, monkeypatch):
    whole = REPORTS[by].run(session.query)
    monkeypatch.setattr(limits, "MOST_KEYS", KEPT)
    with pytest.warns(optap.OptapWarning, match=f"than the limit, so only the {KEPT} "):
        summary = REPORTS[by].run(session.query)
        monkeypatch.setattr(partitions, "PARTITION_ROWS", 7)
        assert_frame_equal(REPORTS[by].run(session.query), summary)
    is_rest = summary[{"line": "file", "module": "module"}.get(by, "name")] == OTHER_NAMES
    assert rows(summary[~is_rest]) == rows(whole.head(KEPT))
    assert rows(summary[is_rest], *sums.split()) == [tuple(whole[sums.split()][KEPT:].sum())]
    assert OTHER_NAMES in (table := REPORTS[by].table(summary)).rows[table.columns[0].name].tolist()


def test_long_names_reach_the_limit_sooner(session, monkeypatch):
    monkeypatch.setattr(limits, "MOST_KEY_BYTES", 2 * len("kernel29"))
    with pytest.warns(optap.OptapWarning, match="only the 2 costliest"):
        assert set(session.kernel_summary()["name"]) == {"kernel29", "kernel28", OTHER_NAMES}


def test_a_name_counts_by_all_its_calls(build, few):
    for number in range(NAMES):
        build.kernel(f"once{number}", 0, 10)
        build.kernel("often", 0, 1)
    with pytest.warns(optap.OptapWarning):
        assert ("often", NAMES) in rows(build.load().kernel_summary(), "name", "total_ns")


@pytest.mark.filterwarnings("error")
def test_names_that_share_a_row_anyway_count_once(build, few):
    for number in range(NAMES):
        build.range(f"aten::mm, seq = {number}", number, number + 1)
        build.kernel(f"void gemm<{number}>(int)", number, number + 1)
        build.op(f"custom{number}", 100, 200, shapes=[[number]], dtypes=["float32"])
    build.op("aten::mm", 300, 301, shapes=[[2, 2], [2, 2]], dtypes=["float32"] * 2)
    session = build.load()
    assert rows(session.range_summary(), "name", "calls") == [("aten::mm", NAMES)]
    assert rows(session.kernel_summary(by_type=True), "name", "calls") == [("gemm", NAMES)]
    assert rows(session.flop_summary(), "name", "flops") == [("aten::mm", 16)]


def test_an_op_with_too_many_shapes_keeps_its_name(build, few):
    for size in range(1, NAMES + 1):
        build.op("aten::mm", size * 100, size * 101, shapes=[[size, 1], [1, 1]], dtypes=["float32"] * 2)
    with pytest.warns(optap.OptapWarning, match="more shapes than the limit"):
        shapes, flops = build.load().op_summary(by_shape=True), build.load().flop_summary()
    assert rows(shapes.head(1), "name", "input_shapes", "calls") == [("aten::mm", None, NAMES - KEPT)]
    assert list(flops["flops"]) == [2 * size for size in range(NAMES, NAMES - KEPT, -1)]


def test_a_diff_keeps_the_same_names_on_both_sides(session, tmp_path, few):
    longer = requests(Build(tmp_path / "longer"), [*range(NAMES), 99]).load()
    with pytest.warns(optap.OptapWarning):
        kernels = session.diff(longer).query("kind == 'kernel'")
    assert len(kernels) == KEPT + 1
    assert rows(kernels[kernels["change"] != "same"], "name", "change") == [("kernel99", "new")]


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
def test_the_page_says_that_names_were_put_together(session, few):
    page = report_page(session.query, "run")
    assert OTHER_NAMES in page and f"There are more range names than the limit, so only the {KEPT} " in page


def test_a_table_is_cut_and_its_csv_is_not(build):
    for number in range(2003):
        build.kernel(f"kernel{number}", 0, 1)
    assert cli("report", build.save()).stdout.endswith("and 3 more rows\n")
    assert cli("report", build.save(), "--format", "csv").stdout.count("\n") == 1 + 2003


def test_a_report_fits_a_small_address_space(session):
    def confine():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # each core's threads have stacks
        resource.setrlimit(resource.RLIMIT_AS, (800 << 20, 800 << 20))

    done = cli("report", session.path, "--by", "range", preexec_fn=confine)
    assert done.returncode == 0 and "range29" in done.stdout, done.stderr


@pytest.mark.parametrize("greed", ["bytearray(1 << 40)", "numpy.ones(1 << 40)", "pyarrow.allocate_buffer(1 << 40)"])
def test_running_out_of_memory_ends_in_one_line(session, greed):
    """It happens while a part is read, which must not pass for damage."""
    program = (
        "import numpy, pyarrow.parquet, optap.cli.main\n"
        f"pyarrow.parquet.ParquetFile.read_row_group = lambda *_, **__: {greed}\n"
        "optap.cli.main.main()"
    )
    done = execute(
        [sys.executable, "-c", program, "report", session.path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 36, 1 << 36)),
    )
    assert_one_clear_line(done, "out of memory")
