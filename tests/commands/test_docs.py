import re
import runpy

import pytest

from optap.cli.main import optap as commands
from optap.records import FRAMES
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLES = runpy.run_path(ROOT / "docs/generate_tables.py")


@pytest.mark.parametrize("frame", FRAMES.values(), ids=list(FRAMES))
def test_the_frames_page_lists_every_column_and_which_can_be_null(frame):
    section = (ROOT / "docs/frames.md").read_text().split(f"\n## {frame.name}\n")[1].split("\n## ")[0]
    first_cells = " ".join(line.split("|")[1] for line in section.splitlines() if line.startswith("| `"))
    listed = {name: bool(mark) for name, mark in re.findall(r"`(\w+)`(\??)", first_cells)}
    assert listed == {column.name: column.nullable for column in frame.full_schema}


def test_the_commands_page_names_every_command_and_flag():
    page = (ROOT / "docs/commands.md").read_text()
    for name in commands.list_commands(None):
        command = commands.get_command(None, name)
        assert f"optap {name}" in page
        for option in (parameter for parameter in command.params if parameter.opts[0].startswith("-")):
            assert any(spelling in page for spelling in option.opts), option.opts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/README.md").read_text()))
    assert linked == {page.name for page in PAGES} - {"README.md"}


def test_the_source_files_that_pages_name_exist():
    folders = "benchmarks|cli|collectors|configs|docs|examples|profiler|sinks|tests"
    named = {path for page in PAGES for path in re.findall(rf"[` ]((?:{folders})/[\w./*-]*[\w*])", page.read_text())}
    assert named and not [path for path in named if not any(ROOT.glob(path))]


@pytest.mark.parametrize("page", TABLES["BLOCKS"])
def test_the_tables_of_reports_are_those_that_are_declared(page):
    assert (ROOT / "docs" / page).read_text() == TABLES["generated"](page), "run: python docs/generate_tables.py"
