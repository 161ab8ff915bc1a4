"""A session's report: which sections it has, and what is in each."""

from __future__ import annotations

from optap.charts import bars
from optap.charts.activity import activity
from optap.charts.flame import flame
from optap.charts.memory import memory
from optap.charts.roofline import roofline
from optap.charts.steps import STEPS_WORTH_A_CHART, steps
from optap.charts.subject import Subject
from optap.charts.timeline import MOST_EVENTS, timeline
from optap.session import Session
from optap.sinks.html import overview
from optap.sinks.html.listings import Listings
from optap.sinks.html.page import MOST_ROWS, Makers, Section, page

_ZOOMING = "Drag across a stretch to zoom in, and double-click to zoom out."


def report_page(session: Session, name: str, most_rows: int | None = None) -> str:
    subject = Subject(session.query)
    sections = [Section("Advice").add({"": lambda: overview.advice(session)}), *_times(subject), *_rest(subject)]
    sections.append(Section("Integrity").add({"": lambda: overview.integrity(session, subject)}))
    return page(f"{name} · optap", overview.header(subject, name), sections, most_rows or MOST_ROWS)


def _times(subject: Subject) -> list[Section]:
    tables = Listings(subject)
    breakdown = Section("Breakdown").add({"Each device's time": lambda: bars.breakdown(subject)})
    on_device = {"Device time by op": lambda: bars.ops(subject, "device")}
    if not subject.ops_launch_work:
        on_device = {"Device time by type of kernel": lambda: bars.kernels(subject)}
    breakdown.add({**on_device, "Host time by op": lambda: bars.ops(subject, "host")})

    events = Section("Timeline", _ZOOMING, "Highlight events")
    if subject.extent.events > MOST_EVENTS:
        events.add({"The whole run": lambda: activity(subject)})
    events.add({"": lambda: timeline(subject)})

    flames = Section(
        "Flame graph", "Callers are above what they called. Click a box to zoom in on it.", "Highlight names"
    )
    clocks = {"Device": lambda: flame(subject, "device"), "Host": lambda: flame(subject, "host")}
    flames.add(dict(reversed(clocks.items())) if subject.on_cpu else clocks, as_tabs=True)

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


def _rest(subject: Subject) -> list[Section]:
    tables = Listings(subject)
    pools: Makers = {
        "Over time": lambda: memory(subject),
        "Peaks": tables.peaks,
        "Holders at the peak": tables.holders,
    }
    step_times: Makers = {"Chart": lambda: steps(subject), "Table": tables.steps}
    if 0 < subject.steps["step"].nunique() < STEPS_WORTH_A_CHART:
        del step_times["Chart"]
    ranks = Section("Ranks").add({"": lambda: bars.ranks(subject)})
    if ranks.groups:
        ranks.add({"By rank": tables.ranks, "By collective": tables.collectives}, as_tabs=True)
    return [
        Section("Steps").add(step_times, as_tabs=True),
        Section("Memory").add(pools, as_tabs=True),
        Section("Roofline").add({"Chart": lambda: roofline(subject), "Table": tables.rates}, as_tabs=True),
        ranks,
        Section("Devices").add({"": tables.devices}),
    ]
