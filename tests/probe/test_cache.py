"""The cache of built probes never stops a run."""

import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from optap.collectors.probe import cache
from optap.collectors.probe.compiler import build_library
from support import in_a_mount_namespace

BUILD = (
    "import pathlib, sys; from optap.collectors.probe.compiler import build_library;"
    "print(build_library('tiny', [pathlib.Path(sys.argv[1])]))"
)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "usual"))
    (tmp_path / "tiny.c").write_text("int tiny;\n")
    return tmp_path / "tiny.c"


def use_compiler(monkeypatch, folder, before):
    (folder / "cc").write_text(f'#!/bin/sh\necho >> {folder}/builds\n{before}\nexec cc "$@"\n')
    (folder / "cc").chmod(0o755)
    monkeypatch.setenv("CC", str(folder / "cc"))


def test_of_many_that_start_together_one_builds(source, tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, "")
    with ThreadPoolExecutor(8) as pool:
        [library] = set(pool.map(lambda _: build_library("tiny", [source]), range(8)))
    assert library.exists() and (tmp_path / "builds").read_text() == "\n"


def test_a_suspended_builder_holds_up_no_other(source, tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, '[ -z "$SUSPEND" ] || kill -STOP 0')
    monkeypatch.setattr(cache, "_STALLED_AFTER_S", 0.2)
    options = {"env": {**os.environ, "SUSPEND": "1"}, "start_new_session": True, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BUILD, source], text=True, **options) as first:
        os.waitpid(first.pid, os.WUNTRACED)
        library = build_library("tiny", [source])
        os.killpg(first.pid, signal.SIGCONT)
        assert first.communicate()[0] == f"{library}\n"


@pytest.mark.parametrize("name", ["my cache", "my:cache", "$ORIGIN"])
def test_a_folder_that_the_loader_cannot_name_is_passed_over(source, tmp_path, monkeypatch, name):
    monkeypatch.setenv("OPTAP_CACHE", str(tmp_path / name))
    assert build_library("tiny", [source]).parent == tmp_path / "usual/optap"


def test_a_noexec_folder_is_passed_over(source, tmp_path):
    (tmp_path / "cache").mkdir()
    build = shlex.join([sys.executable, "-c", BUILD, str(source)])
    done = in_a_mount_namespace(f"mount -t tmpfs -o noexec none {tmp_path}/cache; {build}")
    assert done.stdout.startswith(f"{tmp_path}/usual/optap/liboptap-tiny"), done.stderr
