import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import click
import pytest
from click.testing import CliRunner

from optap.cli.main import optap as commands
from support import OPTAP, assert_one_clear_line, cli, environment, execute, sample

NAMES = commands.list_commands(click.Context(commands))


@pytest.mark.parametrize("name", NAMES)
def test_each_command_has_help_with_an_example_within_80_columns(name):
    lines = CliRunner().invoke(commands, [name, "--help"], prog_name="optap").output.splitlines()
    assert any(line.startswith(f"  optap {name}") for line in lines)
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("program", ["import optap", "from optap.cli.main import optap; optap(['--help'])"])
def test_nothing_heavy_is_imported_before_it_is_needed(program):
    done = execute([sys.executable, "-X", "importtime", "-c", program], check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "optap" in imported
    assert not imported & {"asyncio", "numpy", "pandas", "pyarrow", "rich", "msgspec", "importlib.metadata"}


def test_the_reports_are_listed_without_pandas():
    done = execute([sys.executable, "-X", "importtime", "-m", "optap.cli", "report", "--help"], check=True)
    assert "memory-holder" in done.stdout and "pandas" not in done.stderr


def test_a_mistyped_command_gets_a_suggestion():
    assert_one_clear_line(cli("reprot"), "did you mean report?")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("optap re", ["report"]), ("optap report run1 --by k", ["kernel"]), ("optap run --pa", ["--paused"])],
)
def test_the_shell_is_offered_completions(typed, offered):
    env = {"_OPTAP_COMPLETE": "bash_complete", "COMP_WORDS": typed, "COMP_CWORD": len(typed.split()) - 1}
    assert [line.split(",")[1] for line in cli(env=env).stdout.splitlines()] == offered


def on_a_terminal(*arguments, env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    settings = environment({"TERM": "xterm", "COLUMNS": 80, **env})
    with subprocess.Popen([*OPTAP, *map(str, arguments)], stdin=theirs, stdout=theirs, env=settings):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while more := os.read(ours, 1 << 16):
                shown += more
    os.close(ours)
    return shown.decode()


@pytest.mark.slow
@pytest.mark.lowest
def test_a_narrow_terminal_without_colour_gets_plain_lines_that_fit():
    trace = sample("kineto/h100_bert_small.json.gz")
    assert "\x1b[" in on_a_terminal("report", trace, env={})
    shown = re.sub(r"\x1b\[[012]m", "", on_a_terminal("report", trace, env={"NO_COLOR": 1}))  # bold is no colour
    assert "aten::" in shown and "\x1b" not in shown
    assert max(map(len, shown.splitlines())) <= 80
