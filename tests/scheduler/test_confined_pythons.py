"""Announcing itself costs a Python neither its life, nor its choice of tracer, nor its privacy."""

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from interpose.hooked import Recording, prepared, record
from optap.collectors.hijack.collector import HijackCollector
from optap.plugins import Options
from support import compile_native, execute, python_script, wait_until

FILTER = """
    import ctypes, os, struct, subprocess, sys
    socket = {"x86_64": 41, "aarch64": 198}[os.uname().machine] if sys.argv[1:] else 9999
    load, jump_if_equal, leave, kill, allow = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, socket), (leave, 0, 0, kill), (leave, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
"""
STARTS_CHILDREN = """
    os.fork() or os._exit(0)
    print(os.wait()[1])
    print(subprocess.call([sys.executable, "-Sc", "import os; os.kill(os.getpid(), 15)"]))
    print(subprocess.call([sys.executable, "-Sc", "import sys; sys.stdin.read()"]))
"""


def test_a_filter_that_kills_for_sockets_kills_nothing_and_is_named(tmp_path):
    with closing(HijackCollector(Options())) as collector:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [*python_script(tmp_path, FILTER + STARTS_CHILDREN), "forbid sockets"]
        with subprocess.Popen(command, env=prepared(collector), **pipes) as program:
            recording = Recording(collector)
            wait_until(lambda: recording.collect().warnings or program.poll() is not None, "a warning")
            assert program.communicate()[0].split() == [b"0", b"-15", b"0"]
        [warning] = recording.collect(final=True).warnings
    assert "seccomp" in warning and set(recording.rows("garbage_collections", "pid")) == {program.pid}


@pytest.mark.slow
def test_a_filter_that_optap_has_too_hides_nothing(tmp_path):
    source = """
    import gc, optap
    with optap.profile() as session:
        gc.collect()
        os.fork() or (gc.collect(), os._exit(0))
        os.wait()
        subprocess.call([sys.executable, "-Sc", ""])
    print(session.garbage_collections["pid"].nunique())
    """
    done = execute(python_script(tmp_path, FILTER + source))
    assert (done.stdout, done.stderr) == ("3\n", "")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can listen as another user")
@pytest.mark.parametrize(("user", "descriptors"), [(0, 2), (65534, 0)])
def test_memory_goes_to_no_other_user(user, descriptors):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with listener, closing(HijackCollector(Options())) as collector, tempfile.TemporaryDirectory() as folder:
        listener.bind(f"{folder}/socket")
        os.seteuid(user)
        try:
            listener.listen()
        finally:
            os.seteuid(0)
        execute([sys.executable, "-Sc", ""], env={**prepared(collector), "OPTAP_RINGS": f"{folder}/control"})
        listener.setblocking(False)
        with listener.accept()[0] as line:
            files = socket.recv_fds(line, 8192, 2)[1]
    for file in files:
        os.close(file)
    assert len(files) == descriptors


@pytest.mark.slow
@pytest.mark.parametrize(("name", "said"), [("solver", ""), ("python3", "tracer named\n")])
def test_a_program_that_embeds_python_keeps_its_tracer(tmp_path, name, said):
    library = Path(sysconfig.get_config_var("LIBDIR")) / sysconfig.get_config_var("INSTSONAME")
    if ".so" not in library.name or not library.exists():
        pytest.skip("this Python has no shared library")
    (tmp_path / "embeds.c").write_text("""
        #include <dlfcn.h>
        #include <stdio.h>
        int prctl(int option, ...) { return option == 0x59616d61 ? puts("tracer named") : -1; }
        int main(int count, char **words) {
            ((void (*)(void))dlsym(dlopen(words[count - 1], RTLD_NOW), "Py_Initialize"))();
        }
    """)
    program = compile_native(tmp_path / name, tmp_path / "embeds.c", "-ldl", "-rdynamic")
    recording = record([program, library], env={"PYTHONHOME": sys.base_prefix})
    assert recording.stdout == said and recording.rows("garbage_collections")
