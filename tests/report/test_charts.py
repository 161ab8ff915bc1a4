import html

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest

import optap
from analysis.building import Build
from optap.charts import memory, slices, steps, summary, timeline
from optap.charts.plots import Plots
from optap.charts.style import Unit
from optap.query import partitions
from optap.records import MEMORY
from optap.reports import data
from report.made_up import HOSTILE, US, many_ops, training
from store.sessions import store

CHARTS = [name for name in vars(Plots) if not name.startswith("_") and name != "diff"]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    return training(tmp_path_factory.mktemp("charts") / "session").load()


def subtitle(figure):
    return html.unescape(figure.layout.title.subtitle.text.replace("<br>", " "))


def boxes(figure):
    """Name, lane, start and length of each bar."""
    bars = figure.data[0]
    names = [text.removeprefix("<b>").split("</b>")[0] for text in bars.hovertext]
    return sorted(
        zip(names, bars.y.tolist(), [round(it, 6) for it in bars.base], bars.x.round(6).tolist(), strict=True)
    )


def test_op_bars_are_self_times(session):
    assert session.plot.ops().data[0].x == (2400 * US, 1600 * US, 400 * US)
    bars, names = session.plot.ops("host").data
    assert dict(zip(map(str.strip, names.text), bars.x, strict=True)) == {
        "aten::mm": 480 * US,
        "aten::linear": 320 * US,
        "scatter": 160 * US,
    }


def test_the_breakdown_adds_up_to_each_devices_span(session):
    parts = {bars.name: bars.x for bars in session.plot.breakdown().data}
    assert parts["compute"] == (1.4, 1.4)
    assert parts["exposed communication"] == (1.2, 0.4)
    assert np.sum(list(parts.values()), axis=0) == pytest.approx(session.breakdown()["span_ns"] / 1e6)


def test_the_flame_graph_puts_callees_under_their_callers(session):
    assert boxes(session.plot.flame("host")) == [
        ("all host time in ops", 0, 0, 960),
        ("aten::linear", 1, 0, 800),
        ("aten::mm", 2, 0, 480),
        ("scatter", 1, 800, 160),
    ]
    on_device = boxes(session.plot.flame())
    assert {("all device time", 0, 0, 4.4), ("gemm", 3, 0, 2.4), ("nccl_all_reduce", 1, 2.4, 1.6)} < set(on_device)


def test_the_timeline_has_a_lane_for_each_depth_and_stream(session):
    figure = session.narrow(steps=1, ranks=0).plot.timeline()
    streams = (f"H100 80GB HBM3 · stream {n}" for n in (0, 1))
    assert figure.layout.yaxis.ticktext == ("critical path", "steps", "ranges", "ops", *streams)
    assert sum(length for _, lane, _, length in boxes(figure) if lane == 0) == pytest.approx(2)
    assert [(name, lane - 1, *times) for name, lane, *times in boxes(figure) if lane] == [
        ("aten::linear", 2, 2, 0.1),
        ("aten::mm", 3, 2.01, 0.06),
        ("forward scatter", 1, 2, 0.2),
        ("gemm", 4, 2.1, 0.3),
        ("nccl_all_reduce", 5, 3.2, 0.3),
        ("scatter", 2, 2.12, 0.02),
        ("scatter", 4, 3.1, 0.05),
        ("step 1", 0, 2, 2),
    ]


def test_every_level_of_a_timeline_accounts_for_all_events_and_keeps_the_long_ones():
    random = np.random.default_rng(0)
    durations = random.integers(1, 1000, 30_000)
    durations[12_345] = 3_000_000
    starts = np.cumsum(durations + random.integers(0, 100, len(durations))) - durations
    rows = pd.DataFrame({"lane": np.arange(len(starts)) % 3, "start_ns": starts, "duration_ns": durations, "label": 0})
    levels = slices.Slices.of(rows, [slices.Label("op", "", "#000000")], Unit("ns", 1)).levels
    assert len(levels) > 1 and len(levels[0]) <= slices.MOST_DRAWN and len(levels[-1]) == len(rows)
    for level in levels:
        assert (level["events"].sum(), level["busy_ns"].sum()) == (len(rows), durations.sum())
        assert level.query("duration_ns == 3_000_000")["events"].tolist() == [1]


def test_the_roofline_has_the_catalogs_peaks(session):
    figure = session.plot.roofline()
    points, roof = figure.data
    assert points.y == pytest.approx([2 * 4096**3 / 300e-6 / 1e12])
    assert points.x == pytest.approx([4096 / 3])
    assert max(roof.y) == pytest.approx(989, abs=1)
    assert "46% of its roof" in points.hovertext[0]


def test_ranks_show_who_waited_for_whom(session):
    waited, caused = session.plot.ranks().data
    assert (waited.y, caused.y) == ((800, 0), (0, 800))
    assert waited.x == ("rank 0", "rank 1<br>straggler")


def test_a_diff_shows_the_change(session, tmp_path):
    figure = session.plot.diff(training(tmp_path / "after", matmul_us=900).load())
    assert figure.layout.yaxis.ticktext == ("+600 us · slower",)


def test_a_long_run_is_aggregated_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_EVENTS", 200)
    monkeypatch.setattr(data, "MOST_ROWS_HELD", 400)
    monkeypatch.setattr(steps, "_MOST_POINTS", 5)
    plot = many_ops(tmp_path / "session", 1000).load().plot
    assert "Shows steps 4-5 only, of a run of 1,000 events" in subtitle(plot.timeline())
    assert len(plot.timeline().data[0].x) == 204
    assert "From steps 3-6 only" in subtitle(plot.flame())
    assert "median of 2 steps" in subtitle(plot.steps())
    assert plot.activity().data[0].z.mean() == pytest.approx(0.6, abs=0.01)


@pytest.mark.slow
@pytest.mark.lowest
def test_a_timeline_of_very_many_threads_shows_the_busiest(tmp_path):
    build = Build(tmp_path / "session")
    for tid in range(1, 601):
        build.op("op", 0, tid, tid=tid)
    chart = timeline.timeline(data.ReportData(build.load().query))
    assert "Left out: the 88 threads or streams with least time in them." in chart.notes
    assert set(chart.slices.levels[-1]["duration_ns"]) == set(range(538, 601))  # and the critical path


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("partition_rows", [10**6, 100])
def test_thinning_the_memory_chart_keeps_a_brief_peak(tmp_path, monkeypatch, partition_rows):
    monkeypatch.setattr(memory, "_SLICES", 10)
    monkeypatch.setattr(partitions, "PARTITION_ROWS", partition_rows)
    build = Build(tmp_path / "session")
    for index in range(500):
        build.memory("sample", index * US, bytes=(99 if index == 123 else 5) << 20)
    figure = build.load().plot.memory()
    assert figure.data[0].y.max() == 99 and len(figure.data[0].y) < 40
    assert "lowest, highest and last" in subtitle(figure)
    monkeypatch.setattr(memory, "_DENSE_RECORDS", 100)
    band, highest = build.load().plot.memory().data
    assert (band.y.min(), band.y.max(), sorted(highest.y)[-2:]) == (5, 99, [5, 99])


@pytest.mark.slow
@pytest.mark.lowest
def test_blocks_followed_slice_by_slice_give_the_same_levels(tmp_path, monkeypatch):
    def batch(event, at, addresses, sizes=None):
        times = {"start_ns": at + np.arange(len(addresses)), "duration_ns": 0}
        return MEMORY.batch(
            len(addresses), event=event, address=addresses, bytes=sizes, **times, device=0, rank_id=0, pid=1
        )

    batches = [batch("alloc", 0, [1, 2], [100, 20]), batch("free", 10_000, [1, 9]), batch("alloc", 20_000, [1], [3])]
    path = store(tmp_path / "session", *batches, batch("free", 30_000, [2, 1]))
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 1)
    assert optap.load(path).plot.memory().data[0].y.tolist() == [100, 120, 20, 23, 3, 0]
    assert optap.load(path, time=(15e-6, None)).plot.memory().data[0].y.tolist() == [23, 3, 0]


def test_pauses_are_shaded(tmp_path):
    build = many_ops(tmp_path / "session", 1000)
    for start_us, end_us in ((0, 2000), (7000, 10_000)):
        build.add("windows", start_us * US, end_us * US)
    figure = build.load().plot.timeline()
    assert [(shape.x0, shape.x1) for shape in figure.layout.shapes if shape.type == "rect"] == [(2, 7)]
    assert "paused" in subtitle(figure)


@pytest.mark.parametrize("chart", CHARTS)
def test_with_nothing_to_draw_a_figure_says_why(session, chart):
    figure = getattr(session.narrow(ranks=5).plot, chart)()
    assert isinstance(figure, go.Figure) and not figure.data
    assert subtitle(figure).startswith(("There ", "No "))


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    build = training(tmp_path_factory.mktemp("hostile") / "session", odd_name=HOSTILE, simulated=True)
    build.add("metrics", 1000, 1000, device=None, process=HOSTILE, cpu_percent=5, cpu_ns=5, interval_ns=100)
    return build.load()


@pytest.mark.parametrize("chart", CHARTS)
def test_figures_mark_simulated_times_and_hold_no_markup_from_names(hostile, chart):
    figure = getattr(hostile.plot, chart)()
    assert figure.data and "simulated" in subtitle(figure)
    assert not [text for text in ("<img", "</script", "<a ", "$x", "} $") if text in repr(figure.to_dict())]


def test_an_unknown_clock_is_refused(session):
    with pytest.raises(optap.OptapError, match="clock is 'host' or 'device', not 'gpu'"):
        session.plot.flame("gpu")


def test_a_session_displays_as_a_summary_in_which_names_stay_text(hostile):
    shown = hostile.narrow(steps=[1, 2])._repr_html_()
    for expected in ("steps 1-2", "simulated NVIDIA H100", "2 steps, median 2.00 ms", "12 kernels", "1.20 ms · 55%"):
        assert expected in shown
    assert "<img" not in shown and "&lt;/script&gt;&lt;img" in shown


def test_displaying_a_huge_session_reads_none_of_its_events(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "MOST_ROWS_READ", 10)
    session = training(tmp_path / "session").load(ranges="forward scatter")
    for frame in ("ops", "kernels", "memory", "ranges", "steps"):
        for part in (session.path / frame).iterdir():
            part.write_bytes(b"not to be read")
    assert "24 ops, 24 kernels" in session._repr_html_()
