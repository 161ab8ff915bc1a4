"""-o never destroys what a command reads, nor an earlier result when the command fails."""

import json
import os
import resource
import shutil

import pytest
from click.testing import CliRunner

from optap.cli.main import optap as command
from optap.errors import OptapError
from store.sessions import ops, store
from support import OPTAP, ROOT, assert_one_clear_line, cli, execute

TRACE = json.dumps(
    {"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 5, "dur": 2}]}
)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / "run", ops(0, 3))
    store(tmp_path / "other", ops(0, 3))
    (tmp_path / "traces").mkdir()
    for name in ("t.json", "traces/a.json", "far.json"):
        (tmp_path / name).write_text(TRACE)
    (tmp_path / "soft").symlink_to("t.json")
    (tmp_path / "hard").hardlink_to("t.json")
    (tmp_path / "traces/b.json").symlink_to("../far.json")
    (tmp_path / "part").hardlink_to(next(tmp_path.glob("run/ops/*")))
    (tmp_path / "manifest").symlink_to("other/session.json")
    shutil.copy(ROOT / "pyproject.toml", "mine.toml")
    return tmp_path


def invoke(line):
    return CliRunner().invoke(command, line.split())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{verb} t.json -o t.json"
            for verb in ("report", "explain", "advise", "check", "export", "import", "diff run")
        ),
        "diff t.json run --format html -o t.json",
        "report t.json --format html -o soft",
        "report soft -o t.json",
        "report t.json -o hard",
        "report t.json -o traces/../t.json",
        "report traces -o traces/a.json",
        "report traces -o far.json",
        "report run -o part",
        "report run -o manifest",
        "report run -o run/ops/000000001-000000001.parquet",
        "report run -o run/ops/new.csv",
        "export run -o run/ops/new.json",
        "export run --format csv -o run",
        "import traces -o traces",
        "sessions . -o run/session.json",
        "devices -o run/ops/000000001-000000001.parquet",
    ],
)
def test_an_input_is_never_written_to(files, line):
    before = contents(files)
    assert isinstance(invoke(line).exception, OptapError)
    assert contents(files) == before


def test_the_users_catalog_is_an_input(files):
    done = cli("devices", "-o", "mine.toml", env={"OPTAP_DEVICES": "mine.toml"})
    assert_one_clear_line(done, "mine.toml is the input")


def test_an_earlier_result_is_replaced_through_its_link_and_keeps_its_mode(files):
    earlier = files / "run/report.csv"
    earlier.touch(0o600)
    (files / "latest").symlink_to(earlier)
    assert invoke("report run --format csv -o latest").exit_code == 0
    assert earlier.read_text().startswith("name,") and earlier.stat().st_mode & 0o777 == 0o600
    assert (files / "latest").is_symlink()


@pytest.mark.slow
@pytest.mark.lowest
def test_a_write_that_fails_leaves_the_earlier_result(files):
    (files / "report.json").write_text("earlier")
    before = contents(files)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))  # noqa: E731
    done = cli(
        "report", "run", "--format=json", "-o", "report.json", preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": 1}
    )
    assert_one_clear_line(done, "File too large")
    assert contents(files) == before


@pytest.mark.slow
@pytest.mark.lowest
def test_standard_output_is_a_stream_even_when_it_is_a_file(files):
    with (files / "log").open("a") as log:
        execute([*OPTAP, "report", "run", "--format=csv", "-o", "/dev/stdout"], capture_output=False, stdout=log)
        assert os.fstat(log.fileno()).st_nlink == 1
    assert (files / "log").read_text().startswith("name,")
