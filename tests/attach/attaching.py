"""Starts the programs that the tests attach to."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import optap
from support import OPTAP, cli, environment, wait_until


@contextmanager
def running(folder, source, python=sys.executable, *, prefix=(), env=None, **options):
    """Yields the process once it has printed a line."""
    script = Path(folder) / "program.py"
    script.write_text(textwrap.dedent(source))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, python, script], env=environment(env), **pipes, **options) as process:
        try:
            process.first_line = process.stdout.readline()
            assert process.first_line, process.stderr.read()
            yield process
        finally:
            process.kill()


def attach(folder, pid, seconds=0.5, name="session", flags=()):
    done = cli("attach", pid, "--seconds", seconds, "-o", Path(folder) / name, *flags)
    assert done.returncode == 0, done.stderr
    done.session = optap.load(Path(folder) / name)
    return done


@contextmanager
def attached(folder, pid, name="session"):
    """Yields optap once it has said what it does. It goes on until it is stopped."""
    command = [*OPTAP, "attach", str(pid), "--seconds", "inf", "-o", Path(folder) / name]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.first_line = next(line for line in process.stderr if "building" not in line)
            yield process
        finally:
            process.kill()


def is_entered(pid):
    return "memfd:optap-python" in Path(f"/proc/{pid}/maps").read_text()


def wait_for_threads(pid, count):
    wait_until(lambda: len(list(Path(f"/proc/{pid}/task").iterdir())) == count, "optap's thread to end")
