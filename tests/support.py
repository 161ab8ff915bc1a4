"""Helpers for tests that run optap as a user would."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import fork_server
import optap

ROOT = Path(__file__).parent.parent
OPTAP = [str(Path(sys.executable).with_name("optap"))]
TIMEOUT_S = 240


def missing(reason):
    """A laptop may lack a system program or the samples. CI has them all, so there an absence is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or missing(f"{name} is not installed")


def sample(relative, folder="samples"):
    """A real trace from ../shared, read in place."""
    path = ROOT.parent / "shared" / folder / relative
    return path if path.exists() else missing(f"../shared/{folder}/{relative} is absent")


def wait_until(condition, what):
    """Polls for a state that has no event to wait on, and returns the condition's value."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def environment(extra=None):
    return {**os.environ, **{name: str(value) for name, value in (extra or {}).items()}}


def execute(command, *, env=None, **options):
    options = {"capture_output": True, "text": True, "errors": "surrogateescape", "timeout": TIMEOUT_S, **options}
    return subprocess.run([*map(str, command)], env=environment(env), **options)


def cli(*arguments, fresh=False, env=None, cwd=".", check=False, **options):
    """In a fork that has optap imported, unless `fresh` or an option asks for the installed command from its start."""
    command = [*OPTAP, *map(str, arguments)]
    if fresh or options or not fork_server.can_run(environment(env)):
        return execute(command, env=env, cwd=cwd, check=check, **options)
    done = fork_server.run(command, environment(env), cwd, TIMEOUT_S)
    assert not (check and done.returncode), done.stderr
    return done


def profile(folder, command, *, flags=(), status=0, **options):
    """Runs `command` under `optap run`. Returns the finished process, with the loaded session as .session."""
    output = Path(folder) / "session"
    done = cli("run", "-o", output, *flags, "--", *command, **options)
    assert done.returncode == status, done.stderr
    assert "recording stopped" not in done.stderr
    done.session = optap.load(output)
    return done


def python_script(folder, source, name="program.py", *, quick_exit=True):
    """Writes a script and returns the command that runs it.

    As it imports PyTorch and on its way out, Python searches all of it for garbage: a third of a short script's time.
    `quick_exit` spares it that, in a first line that was blank, so that the others keep their numbers.
    """
    path, source = Path(folder) / name, textwrap.dedent(source)
    if quick_exit and "torch" in source and source.startswith("\n"):
        source = "import atexit, gc; gc.set_threshold(700, 10, 1000); atexit.register(gc.freeze)" + source
    path.write_text(source)
    return [sys.executable, str(path)]


def compile_native(output, *sources_and_flags):
    is_cpp = any(str(word).endswith(".cpp") for word in sources_and_flags)
    compiler = need_program("c++" if is_cpp else "cc")
    done = execute([compiler, "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", output, *sources_and_flags])
    assert done.returncode == 0, done.stderr
    return output


def in_a_mount_namespace(script):
    unshare = [need_program("unshare"), "--map-root-user", "--mount"]
    if execute([*unshare, "true"]).returncode:
        pytest.skip("this system allows no mount namespace for a small file system")
    return execute([*unshare, "sh", "-ec", script])


def assert_one_clear_line(done, *fragments):
    assert done.returncode == 2, done.stderr
    assert done.stderr.startswith("optap: ") and done.stderr.count("\n") == 1, done.stderr
    for fragment in fragments:
        assert fragment in done.stderr
