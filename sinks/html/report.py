"""A session's report: which sections it has, and what is in each."""

from __future__ import annotations

from optap.charts import bars
from optap.charts.activity import activity
from optap.charts.flame import flame
from optap.charts.memory import memory
from optap.charts.roofline import roofline
from optap.charts.steps import STEPS_WORTH_A_CHART, steps
from optap.charts.timeline import MOST_EVENTS, timeline
from optap.reports.data import ReportData
from optap.session import Session
from optap.sinks.html import overview
from optap.sinks.html.listings import Listings
from optap.sinks.html.page import MOST_ROWS, Makers, Section, page

_ZOOMING = "Drag across the chart to zoom in, and double-click to zoom out."


def report_page(session: Session, name: str, most_rows: int | None = None) -> str:
    data = ReportData(session.query)
    sections = [Section("Advice").add({"": lambda: overview.advice(session)}), *_times(data), *_rest(data)]
    sections.append(Section("Integrity").add({"": lambda: overview.integrity(session, data)}))
    return page(f"{name} · optap", overview.header(data, name), sections, most_rows or MOST_ROWS)


def _times(data: ReportData) -> list[Section]:
    tables = Listings(data)
    breakdown = Section("Breakdown").add({"Each device's time": lambda: bars.breakdown(data)})
    on_device = {"Device time by op": lambda: bars.ops(data, "device")}
    if not data.ops_launch_work:
        on_device = {"Device time by type of kernel": lambda: bars.kernels(data)}
    breakdown.add({**on_device, "Host time by op": lambda: bars.ops(data, "host")})

    events = Section("Timeline", _ZOOMING, "Highlight events")
    if data.extent.events > MOST_EVENTS:
        events.add({"The whole run": lambda: activity(data)})
    events.add({"": lambda: timeline(data)})

    flames = Section(
        "Flame graph", "Callers are above what they called. Click a box to zoom in on it.", "Highlight names"
    )
    clocks = {"Device": lambda: flame(data, "device"), "Host": lambda: flame(data, "host")}
    flames.add(dict(reversed(clocks.items())) if data.on_cpu else clocks, as_tabs=True)

    ops = {"By name": tables.ops, "By shape": tables.shapes, "By line": tables.lines, "By module": tables.modules}
    kernels = {"By name": tables.kernels, "By type": tables.kernel_types, "By shape": tables.kernel_shapes}
    kernels |= {"Launches": tables.launches, "Runtime calls": tables.calls, "Transfers": tables.transfers}
    return [
        breakdown,
        events,
        flames,
        Section("Ops", search="Search ops").add(ops, as_tabs=True),
        Section("Kernels", search="Search kernels").add(kernels, as_tabs=True),
        Section("Ranges", search="Search ranges").add({"": tables.ranges}),
    ]


def _rest(data: ReportData) -> list[Section]:
    tables = Listings(data)
    pools: Makers = {
        "Over time": lambda: memory(data),
        "Peaks": tables.peaks,
        "Holders at the peak": tables.holders,
    }
    step_times: Makers = {"Chart": lambda: steps(data), "Table": tables.steps}
    if 0 < data.steps["step"].nunique() < STEPS_WORTH_A_CHART:
        del step_times["Chart"]
    ranks = Section("Ranks").add({"": lambda: bars.ranks(data)})
    if ranks.groups:
        ranks.add({"By rank": tables.ranks, "By collective": tables.collectives}, as_tabs=True)
    return [
        Section("Steps").add(step_times, as_tabs=True),
        Section("Memory").add(pools, as_tabs=True),
        Section("Roofline").add({"Chart": lambda: roofline(data), "Table": tables.rates}, as_tabs=True),
        ranks,
        Section("Devices").add({"": tables.devices}),
    ]
