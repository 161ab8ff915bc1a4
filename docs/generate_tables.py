"""Rewrites the docs' tables of frames and reports from their declarations: python docs/generate_tables.py"""

import re
import textwrap
from pathlib import Path

from optap.records import FRAMES
from optap.reports.catalog import DECLARED, REPORTS
from optap.reports.comparison import DIFF

DOCS = Path(__file__).parent


def table(headings, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])


def index():
    rows = [(f"[`{it.name}`](report-columns.md#{it.name})", f"`{it.method}`", it.about) for it in REPORTS.values()]
    return table(["`--by`", "Method", "Gives"], rows)


def html_tables():
    rows = [(it.section, it.title, it.about) for it in DECLARED if it.section]
    return table(["Section", "Tab", "Shows"], rows)


def columns_of(layout):
    shown = {word.rstrip("?*") for word in layout.shown.split()}

    def row(column, name):
        unit = "" if column.unit in ("id", "name", "text", "flag", "count") else column.unit
        return name, column.heading * (column.name in shown), unit, column.meaning

    rows = [*(row(it, f"`{it.name}`") for it in layout.columns), *(row(it, "") for it in layout.derived)]
    return table(["Column", "Heading", "Unit", "Meaning"], rows)


def columns():
    parts = [f"## {it.name}\n\n`{it.method}`. {it.about}\n\n{columns_of(it)}" for it in REPORTS.values()]
    return "\n\n".join([*parts, f"## diff\n\n`diff(other)`, and `optap diff`.\n\n{columns_of(DIFF)}"])


def frames():
    def section(frame):
        names = {}  # by meaning
        for column in frame.columns + frame.derived:
            meaning = f"[Derived](#derived-columns). {column.meaning}" if column in frame.derived else column.meaning
            names.setdefault(meaning, []).append(f"`{column.name}`{'?' * column.nullable}")
        rows = table(["Column", "Meaning"], [(", ".join(each), meaning) for meaning, each in names.items()])
        return f"## {frame.name}\n\n{textwrap.fill(frame.about, 120, break_on_hyphens=False)}\n\n{rows}"

    return "\n\n".join(map(section, FRAMES.values()))


BLOCKS = {"frames.md": frames, "analyses.md": index, "report.md": html_tables, "report-columns.md": columns}


def generated(page):
    """The page as it should be."""
    before, _, after = re.split(r"(?m)(?<=^<!-- generated -->\n)((?s:.*))(?=^<!-- end -->)", (DOCS / page).read_text())
    return f"{before}{BLOCKS[page]()}\n{after}"


if __name__ == "__main__":
    for page in BLOCKS:
        (DOCS / page).write_text(generated(page))
