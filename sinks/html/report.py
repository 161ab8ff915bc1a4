"""A session's report: which sections it has, and what is in each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

from optap.advice.examination import THOROUGH, Examination
from optap.charts import bars
from optap.charts.activity import activity
from optap.charts.flame import flame, python_flame
from optap.charts.memory import memory
from optap.charts.metrics import metrics
from optap.charts.roofline import rates, roofline
from optap.charts.steps import STEPS_WORTH_A_CHART, steps
from optap.charts.style import NothingToShow
from optap.charts.summary import verdict_html
from optap.charts.timeline import MOST_EVENTS, timeline
from optap.query.query import Query
from optap.reports.catalog import DECLARED
from optap.reports.columns import ReportTable
from optap.reports.data import ReportData
from optap.reports.explanation import EXPLANATION, Explained, explanation_of
from optap.reports.ops import FLOPS
from optap.sinks.html import overview
from optap.sinks.html.page import MOST_ROWS, Makers, Section, page
from optap.sinks.html.tables import report_table

_ZOOMING = "Drag across the chart to zoom in, and double-click to zoom out."
_SEARCHED = ("Ops", "Kernels", "Python", "Ranges")


def report_page(query: Query, name: str, most_rows: int | None = None) -> str:
    data = ReportData(query)
    sections = [*_examined(data), *_charts(data), *_reports(data)]
    sections.append(Section("Integrity").add({"": lambda: overview.integrity(data)}))
    return page(f"{name} · optap", overview.header(data, name), sections, most_rows or MOST_ROWS)


def _examined(data: ReportData) -> list[Section]:
    """The sections that share one examination, whose rows then make room for the others'."""
    examination = cache(lambda: Examination(data.query, THOROUGH))
    verdict, advice = _explanation(examination), Section("Advice").add({"": lambda: overview.advice(examination())})
    breakdown = Section("Breakdown")
    breakdown.add({"Each device's time": lambda: bars.breakdown(data, examination().idle_time())})
    examination.cache_clear()
    on_device = {"Device time by op": lambda: bars.ops(data, "device")}
    if not data.ops_launch_work:
        on_device = {"Device time by type of kernel": lambda: bars.kernels(data)}
    return [verdict, advice, breakdown.add({**on_device, "Host time by op": lambda: bars.ops(data, "host")})]


def _explanation(examination: Callable[[], Examination]) -> Section:
    @cache
    def explained() -> Explained:
        if (found := explanation_of(examination())).rows.empty:
            raise NothingToShow(found.rows.attrs["scope"])
        return found

    section = Section("Verdict").add({"": lambda: verdict_html(explained())})
    return section.add({"Time by cause and line": lambda: EXPLANATION.table(explained().rows)})


def _charts(data: ReportData) -> list[Section]:
    events = Section("Timeline", _ZOOMING, "Highlight events")
    if data.stats.events > MOST_EVENTS:
        events.add({"The whole run": lambda: activity(data)})
    events.add({"": lambda: timeline(data)})

    flames = Section(
        "Flame graph", "Callers are above what they called. Click a box to zoom in on it.", "Highlight names"
    )
    clocks = {"Device": lambda: flame(data, "device"), "Host": lambda: flame(data, "host")}
    clocks = dict(reversed(clocks.items())) if data.on_cpu else clocks
    flames.add({**clocks, "Python": lambda: python_flame(data)}, as_tabs=True)

    return [events, flames]


def _reports(data: ReportData) -> Iterator[Section]:
    """A section has its chart, if any, and then a tab for each report that names it."""
    has_few_steps = 0 < data.steps["step"].nunique() < STEPS_WORTH_A_CHART
    tabs: dict[str, Makers] = {title: {} for title in _SEARCHED}
    tabs["Steps"] = {} if has_few_steps else {"Chart": lambda: steps(data)}
    tabs["Memory"] = {"Over time": lambda: memory(data, with_summary=True)}
    tabs["Metrics"] = {"Over time": lambda: metrics(data)}
    tabs["Roofline"] = {"Chart": lambda: roofline(data), FLOPS.title: lambda: _rates(data)}
    tabs["Ranks"] = {}
    for report in DECLARED:
        if report.section:
            tabs.setdefault(report.section, {})[report.title] = partial(report_table, data, report)
    for title, makers in tabs.items():
        section = Section(title, search=f"Search {title.lower()}".replace("python", "Python") * (title in _SEARCHED))
        if title == "Ranks" and not section.add({"": lambda: bars.ranks(data)}).groups:
            yield section
        elif len(makers) == 1:
            yield section.add({"": makers.popitem()[1]})
        else:
            yield section.add(makers, as_tabs=True)


def _rates(data: ReportData) -> ReportTable:
    rows, _, notes = rates(data)
    return FLOPS.table(rows)._replace(notes=notes)
