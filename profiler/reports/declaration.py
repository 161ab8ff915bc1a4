"""What a report declares, and how its frame and its table for people follow from that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from optap.analysis.sampling import scaling_note
from optap.hardware.device_names import device_names, product_name
from optap.query.frames import tidy
from optap.query.query import Query
from optap.records import DEVICES, Frame
from optap.reports.about import ABOUT, ONLY_IN_HTML
from optap.reports.columns import DEVICE, ReportColumn, ReportTable
from optap.reports.data import TIMED_FRAMES, ReportData

_DEVICES_NAMED = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class TableLayout:
    columns: Sequence[ReportColumn]  # those of the frame, in its order
    derived: Sequence[ReportColumn] = ()  # only in tables: `prepare` adds them
    # A table's columns, the most important first. `name?` is left out if blank, and `name*` if equal in all rows.
    shown: str
    bars: str = ""  # in HTML, these cells show their size
    prepare: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows  # a column that it drops is not shown
    misleading_on_cpu: Sequence[str] = ()  # there they cover only collectives, and would pass for all the work

    def column(self, name: str) -> ReportColumn:
        return {column.name: column for column in (*self.columns, *self.derived)}[name]

    def described(self, rows: pd.DataFrame, *queries: Query) -> pd.DataFrame:
        """The frame as users get it, with the meaning of each column in `attrs`."""
        rows.attrs["columns"] = {column.name: column.meaning for column in self.columns if column.name in rows}
        return finished(rows, *queries)

    def table(self, rows: pd.DataFrame, data: ReportData | None = None) -> ReportTable:
        if data and data.on_cpu:
            rows = rows.assign(**dict.fromkeys(self.misleading_on_cpu, 0))
        rows, columns = self.prepare(rows), []
        for word in self.shown.split():
            column = self.column(word.rstrip("?*"))
            values = rows.get(column.name)
            if values is None or (word.endswith("?") and column.is_blank(values)):
                continue
            if not word.endswith("*") or values.nunique(dropna=False) > 1:
                columns.append(column)
        if data and DEVICE in columns:
            names = device_names(data.devices.to_dict("records"))
            rows = rows.assign(device=[names.get(device, "unknown") for device in rows["device"]])
        return ReportTable(rows, columns, self.bars.split())


@dataclass(frozen=True, kw_only=True, eq=False)
class Report(TableLayout):
    name: str  # for --by
    title: str
    method: str | None  # of Session. Without one, the report is only in the HTML page
    analysis: Callable[..., Any]  # takes a Query, and the method's options
    part: Callable[[Any], pd.DataFrame] = lambda rows: rows  # for an analysis that serves several reports
    needs: str  # completes "there are no"
    remarks: Callable[[pd.DataFrame, ReportData], Iterable[str]] = lambda _rows, _data: ()
    lists_ranks: bool = False  # so the command says which ranks the session lacks
    rows_shown: int = 2000  # in a terminal, unless --top says otherwise
    section: str | None = None  # of the HTML page, where it is a tab
    inputs: Mapping[Frame, Sequence[str]] = field(default_factory=dict)  # with no value in these, HTML skips it
    excerpt_of: Sequence[Frame] = TIMED_FRAMES  # with too many rows in these, HTML analyzes an excerpt

    def run(self, query: Query, **options: Any) -> pd.DataFrame:
        return self.described(self.part(self.analysis(query, **options)), query)

    def notes(self, rows: pd.DataFrame, data: ReportData) -> Iterator[str]:
        """What a reader of the table would otherwise misread or miss."""
        if self.section == "Memory" and data.query.info.budgets:
            yield "under a budget, only the levels of devices and of the heap are recorded, and not who holds them"
        if rows.empty:
            yield f"there are no {self.needs}"
            return
        if DEVICE in self.columns and rows["device"].nunique() <= _DEVICES_NAMED:
            names = device_names(devices := data.devices.to_dict("records"))
            for row in devices:
                if (rows["device"] == row["device"]).any() and (row["runtime"] != "host" or row["name"] != "cpu"):
                    yield f"{names[row['device']]}: {product_name(row)}"
        yield from filter(None, [scaling_note(rows)])
        yield from self.remarks(rows, data)

    @property
    def about(self) -> str:
        return (ABOUT if self.method else ONLY_IN_HTML)[self.name]

    @property
    def docstring(self) -> str:
        return "\n".join([self.about, "", *(f"{column.name}: {column.meaning}" for column in self.columns)])


def finished(rows: pd.DataFrame, *queries: Query) -> pd.DataFrame:
    """Drops unused categories, and says in `attrs` whether any of the times are simulated, or the run sampled."""
    for name in rows.select_dtypes("category"):
        rows[name] = tidy(rows[name])
    rows.attrs["simulated"] = any(True in query.values(DEVICES, "simulated") for query in queries)
    rows.attrs["sampled"] = any(query.info.budgets for query in queries)
    return rows
