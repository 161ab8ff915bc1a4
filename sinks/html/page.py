"""Puts sections into one file that needs no network, and keeps it under a size that can be mailed."""

from __future__ import annotations

import base64
import gzip
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import msgspec
from plotly.offline import get_plotlyjs

from optap.analysis.caveats import warnings_noted
from optap.charts.chart import Chart
from optap.charts.markup import Content, Markup, clipped, join, tag
from optap.charts.style import NothingToShow
from optap.reports.columns import ReportTable
from optap.sinks.html.tables import table_markup
from optap.util.text import sentence

MOST_BYTES = 9_500_000
MOST_ROWS = 1000

_NOTE_CHARACTERS = 500
_FILLED_BY_SCRIPT = ("base", "x", "y", "text", "hovertext")

Panel = Chart | ReportTable | Markup
Makers = dict[str, Callable[[], Panel]]
Panels = Mapping[str, Panel]  # by title, which may be empty


@dataclass
class Section:
    """What it could not show, and what the analyses warned of, end up in `absent` and `notes`."""

    title: str
    hint: str = ""
    search: str = ""  # the placeholder of its search box, if it has one
    groups: list[tuple[Panels, bool]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.title.lower().replace(" ", "-")

    def add(self, makers: Mapping[str, Callable[[], Panel]], *, as_tabs: bool = False) -> Section:
        """Panels side by side, or one at a time."""
        panels = {}
        for title, make in makers.items():
            try:
                with warnings_noted() as warned:
                    panels[title] = make()
                self.notes += map(sentence, warned)
            except NothingToShow as reason:
                self.absent.append(str(reason))
        if panels:
            self.groups.append((panels, as_tabs))
        return self


def tile(name: str, value: str, detail: str = "", tone: str = "") -> Markup:
    parts = tag("dt", name), tag("dd", value, class_="value"), tag("dd", detail)
    return tag("div", parts, class_=f"tile {tone}".strip())


def banner(sentences: Sequence[str]) -> Markup | None:
    lines = [tag("p", clipped(text, _NOTE_CHARACTERS)) for text in sentences]
    return tag("div", lines, class_="banner") if lines else None


def page(title: str, header: Content, sections: Sequence[Section], most_rows: int = MOST_ROWS) -> str:
    """While it is too large, tables lose half their rows and the timeline its finest level."""
    for cuts in range(max(most_rows, MOST_ROWS).bit_length()):
        text = _Writer(max(1, most_rows >> cuts), cuts).page(title, header, sections)
        if len(text.encode()) <= MOST_BYTES:
            break
    return text


class _Writer:
    def __init__(self, most_rows: int, levels_dropped: int) -> None:
        self._most_rows, self._levels_dropped = most_rows, levels_dropped
        self._charts: list[dict[str, Any]] = []

    def page(self, title: str, header: Content, sections: Sequence[Section]) -> str:
        shown = [section for section in sections if section.groups]
        absent = [tag("li", tag("b", it.title, ". "), it.absent[0]) for it in sections if not it.groups and it.absent]
        links = (tag("a", section.title, href=f"#{section.id}") for section in shown)
        body = join(
            tag("nav", tag("div", tag("a", "optap", href="#", class_="brand"), links)),
            tag(
                "main",
                tag("header", header),
                tag("noscript", banner(["Charts, sorting and all but the first rows of tables need JavaScript."])),
                map(self._section, shown),
                tag("section", tag("h2", "Not in this report"), tag("ul", absent), id="absent") if absent else None,
                tag("footer", f"Made by optap {version('optap')}. This file needs no network."),
            ),
        )
        # In base 64, no name can end the element that holds it.
        data = base64.b64encode(gzip.compress(msgspec.json.encode(self._charts), 6, mtime=0)).decode()
        # Tables come first, so that they work while the browser is still reading plotly.
        scripts = [_asset("tables.js"), get_plotlyjs(), _asset("slices.js") + _asset("charts.js")]
        hashes = (f"'sha256-{base64.b64encode(hashlib.sha256(it.encode()).digest()).decode()}'" for it in scripts)
        policy = f"default-src 'none'; script-src {' '.join(hashes)}; style-src 'unsafe-inline'; img-src data: blob:"
        head = join(
            tag("meta", charset="utf-8"),
            tag("meta", http_equiv="Content-Security-Policy", content=policy),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", title),
            Markup('<link rel="icon" href="data:,">'),
            tag("style", Markup(_asset("page.css"))),
        )
        code = [tag("script", data, type="text/plain", id="charts"), *(tag("script", Markup(it)) for it in scripts)]
        return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body, code), lang='en')}\n"

    def _section(self, section: Section) -> Markup:
        search = section.search and tag("input", type="search", placeholder=section.search, aria_label=section.search)
        heading = tag("div", tag("h2", section.title), search, class_="heading")
        hint = section.hint and tag("p", section.hint, class_="hint")
        groups = [self._tabs(panels) if as_tabs else self._row(panels) for panels, as_tabs in section.groups]
        return tag("section", heading, hint, groups, _notes(section.notes), id=section.id)

    def _row(self, panels: Panels) -> Markup:
        cards = (tag("div", title and tag("h3", title), self._panel(it), class_="card") for title, it in panels.items())
        return tag("div", cards, class_="row")

    def _tabs(self, panels: Panels) -> Markup:
        tabs = (tag("button", title, role="tab", aria_selected=str(at == 0).lower()) for at, title in enumerate(panels))
        bodies = (tag("div", self._panel(it), role="tabpanel", hidden=at > 0) for at, it in enumerate(panels.values()))
        return tag("div", tag("div", tabs, role="tablist"), bodies, class_="card")

    def _panel(self, panel: Panel) -> Markup:
        if isinstance(panel, Chart):
            return self._chart(panel)
        if isinstance(panel, ReportTable):
            cut = [f"Shows the first {self._most_rows:,} of {len(panel.rows):,} rows. --format csv gives all."]
            return join(
                table_markup(panel, self._most_rows), _notes([*cut * (len(panel.rows) > self._most_rows), *panel.notes])
            )
        return panel

    def _chart(self, chart: Chart) -> Markup:
        spec, notes = msgspec.json.decode(chart.figure.to_json()), list(chart.notes)
        if chart.slices:
            levels = max(1, len(chart.slices.levels) - self._levels_dropped)
            spec["slices"] = chart.slices.packed(levels)
            spec["data"][0] |= {column: [] for column in _FILLED_BY_SCRIPT}
            if levels < len(chart.slices.levels):
                notes.append("To keep this file small, the shortest events stay merged at any zoom.")
        self._charts.append(spec)
        style = f"height:{chart.figure.layout.height}px"
        box = tag("div", class_="chart wide" if chart.slices else "chart", style=style)
        return join(tag("div", box, class_="scrolls"), _notes(notes))


def _notes(notes: Sequence[str]) -> Markup | None:
    text = " ".join(clipped(note, _NOTE_CHARACTERS) for note in dict.fromkeys(notes))
    return tag("p", text, class_="note") if text else None


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
