"""CSV as people keep it gives the same rows as a clean file, or a message with file, line and cause."""

import csv
import gzip
import io

import pandas as pd
import pytest

import optap
from importers.vendor_files import EPOCH_US, KERNEL_DETAILS, refusal, task, write
from optap.collectors.importers.parsing import tables
from support import assert_one_clear_line, cli

CLEAN = (
    f"{KERNEL_DETAILS},Input Shapes,aic_mac_ratio\n"
    f'{task("Conv1", 0, "0.2")},"""32,1000;;32""",0.5\n'
    f"{task('Conv2', 11, '1234.567')},N/A,N/A\n"
)


def resaved(separator=",", cell=lambda text: text, row=lambda cells: cells, **options):
    text = io.StringIO()
    rows = (row([cell(value) for value in cells]) for cells in csv.reader(io.StringIO(CLEAN)))
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


HEADER, BODY = CLEAN.split("\n", 1)
VARIANTS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": resaved("\t"),
    "semicolons and decimal commas": resaved(";", lambda text: text.replace(".", ",")),
    "quoted decimal commas": resaved(",", lambda text: text.replace(".", ",")),
    "all quoted": resaved(quoting=csv.QUOTE_ALL),
    "column order": resaved(row=lambda cells: cells[::-1]),
    "empty last column": resaved(row=lambda cells: [*cells, ""]),
    "header case": f"{HEADER.upper()}\n{BODY}",
    "micro sign": CLEAN.replace("(us)", " (\N{MICRO SIGN}s)"),
    "titles as words": CLEAN.replace("_mac_", " Mac "),
    "title rows": f'sep=,\nRun "7, of May\n\n{CLEAN}',
    "blank rows": f"{HEADER}\n\n  \n{BODY},,,,\n\n",
    "header repeated": f"{CLEAN}{HEADER}\n",
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return optap.load(write(tmp_path_factory.mktemp("clean") / "tasks.csv", CLEAN)).kernels


def test_times_are_exact(clean):
    assert list(clean.start_ns) == [EPOCH_US * 1000 + 212, EPOCH_US * 1000 + 11212]
    assert list(clean.duration_ns) == [200, 1234567]


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("variant", VARIANTS)
def test_same_rows_however_the_file_was_saved(variant, clean, tmp_path):
    content = VARIANTS[variant]
    (tmp_path / "any name").write_bytes(content if isinstance(content, bytes) else content.encode())
    session = optap.load(tmp_path / "any name")
    pd.testing.assert_frame_equal(session.kernels, clean)
    assert session.integrity.finished and not session.integrity.warnings


def test_odd_bytes_in_names_stay_distinct(tmp_path):
    rows = [task(name, index) for index, name in enumerate(["a\xff", "a\xfe", "b\x1b[0m\0c", '"d\ne"'])]
    (tmp_path / "t.csv").write_bytes("\n".join([KERNEL_DETAILS, *rows]).encode("latin-1"))
    assert list(optap.load(tmp_path / "t.csv").kernels.name) == ["a\\xff", "a\\xfe", "b\x1b[0m\0c", "d\ne"]


@pytest.mark.parametrize("tail", ["1,2,Add3,Add,AI_CORE,17364", '1,2,"Add'])
def test_a_cut_file_keeps_its_whole_rows(tail, tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN + tail)
    session = optap.load(tmp_path / "t.csv")
    assert list(session.kernels.name) == ["Conv1", "Conv2"]
    assert not session.integrity.finished and "cut off in line 4" in session.integrity.warnings[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,2,B,Add,AI_CORE,1.73641E+15,1,8", "Start Time(us) '1.73641E+15' has lost its last digits"),
        ("1,2,B,Add,AI_CORE,N/A,1,8", "Start Time(us) 'N/A' is not a number"),
        (task(duration_us="nan"), "Duration(us) 'nan' is not a number"),
        (task(duration_us="1e99"), "Duration(us) '1e99' is out of range"),
        (task(duration_us="79.089.520"), "has thousands separators"),
        (task(duration_us='"1,234"'), "may have a decimal comma or thousands separators"),
        (task(name=""), "Name is empty"),
        (task(step="1.5"), "Step Id '1.5' is not a whole number"),
        (task(duration_us="1,5"), "the header has 8 columns and this row has 9"),
        ("1,2,B", "the header has 8 columns and this row has 3"),
        (task(name='"B'), "a quotation mark is never closed"),
        pytest.param(task(name="x" * 200_000), "field larger than", id="long cell"),
        pytest.param("," * (2 << 20), "longer than 1,048,576 characters", id="long line"),
    ],
)
def test_a_bad_row_is_named(row, cause, tmp_path):
    message = refusal(write(tmp_path / "t.csv", "A title", KERNEL_DETAILS, task(), row, task()))
    assert message.startswith(f"{tmp_path / 't.csv'}, line 4: ") and cause in message


def test_times_cut_to_fifteen_digits_are_refused_but_round_ones_are_not(tmp_path):
    def starting_at(starts):
        return write(tmp_path / "t.csv", KERNEL_DETAILS, *(f"1,2,A,Add,AI_CORE,{start},1,8" for start in starts))

    for decimals in ("", ".000"):
        assert "line 2" in refusal(starting_at(f"{(EPOCH_US + 137 * index) // 10}0{decimals}" for index in range(8)))
    assert len(optap.load(starting_at(17 * 10**14 + 10 * index for index in range(8))).kernels) == 8


def test_a_missing_column_is_named(tmp_path):
    assert "Start Time(us)" in refusal(write(tmp_path / "t.csv", KERNEL_DETAILS.replace("Start", "Wait"), task()))


def test_a_column_given_twice_is_refused(tmp_path):
    path = write(tmp_path / "t.csv", f"{KERNEL_DETAILS},DURATION (US)", f"{task()},7")
    assert "more than one column Duration(us)" in refusal(path)


def test_rows_and_line_numbers_carry_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_CHARACTERS", 500)
    rows = [task(offset_us=10 * index, step=index // 25) for index in range(50)]
    session = optap.load(write(tmp_path / "t.csv", KERNEL_DETAILS, *rows))
    assert len(session.kernels) == 50 and len(session.devices) == 1
    assert list(session.steps.duration_ns) == [241_500, 241_500]
    assert "line 52" in refusal(write(tmp_path / "t.csv", KERNEL_DETAILS, *rows, task(duration_us="?")))


def test_the_command_prints_one_line(tmp_path):
    path = write(tmp_path / "t.csv", KERNEL_DETAILS, task(duration_us="\x1b[2J"))
    done = cli("report", path)
    assert_one_clear_line(done, "t.csv, line 2", "is not a number")
    assert "\x1b" not in done.stderr
