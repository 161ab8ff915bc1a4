"""Every Python announces itself and times its collections, and cannot tell."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from interpose.hooked import Recording, prepared, record, record_unharmed
from optap.collectors.hijack.collector import HijackCollector
from optap.plugins import Options
from support import compile_native, execute, missing, python_script, wait_until

# TEST_PYTHONS names further interpreters to try. Debian's has no libpython.
PYTHONS = [sys.executable, "/usr/bin/python3", *filter(None, os.environ.get("TEST_PYTHONS", "").split(":"))]

INQUISITIVE = """
    import sys
    print(sorted(sys.modules))
    import gc, os, signal
    print(gc.callbacks, os.listdir("/proc/self/fd"), len(os.listdir("/proc/self/task")))
    print(signal.pthread_sigmask(0, []), [signal.getsignal(number) for number in signal.valid_signals()])
    gc.disable()

    class Failing:
        def __call__(self, phase, details): raise ValueError(phase, sorted(details))
        def __repr__(self): return "failing"
    gc.callbacks += [Failing(), lambda phase, _: print(phase, len(gc.callbacks))]
    gc.collect()
    gc.callbacks.clear()

    def deepest(kept):
        try:
            deepest([kept])
        except RecursionError:
            kept += [{1: []}, {2: []}]
    gc.set_threshold(1)
    gc.enable()
    deepest([])
    gc.set_threshold(700)

    for name in ("_interpreters", "_xxsubinterpreters"):
        try:
            interpreters = __import__(name)
        except ImportError:
            continue
        other = interpreters.create()
        interpreters.run_string(other, "import gc; gc.collect(); assert not gc.callbacks")
        interpreters.destroy(other)

    class Last:
        def __del__(self, write=os.write): write(1, b"finalized")
    cycle = Last()
    cycle.itself = cycle
"""

COLLECTING = """
    import gc, json, os, threading, time

    def collect(generation, cycles):
        gc.collect()
        for _ in range(cycles):
            cycle = []
            cycle.append(cycle)
        del cycle
        began = time.time_ns()
        collected = gc.collect(generation)
        facts = [began, time.time_ns(), generation, collected, os.getpid(), threading.get_native_id()]
        print(json.dumps(facts), flush=True)

    gc.disable()
    gc.callbacks.clear()
    collect(2, 10)
    if os.fork() == 0:
        collect(2, 30)
        os._exit(0)
    os.wait()
    threading.Thread(target=collect, args=(0, 20)).start()
"""


@pytest.fixture(params=PYTHONS)
def python(request):
    return request.param if Path(request.param).exists() else missing(f"there is no {request.param}")


def test_a_program_cannot_tell(python, tmp_path):
    recording = record_unharmed([python, "-I", "-X", "dev", python_script(tmp_path, INQUISITIVE)[1]])
    assert recording.stdout.count("finalized") == 1
    assert recording.rows("garbage_collections") and (recording.warnings, recording.dropped) == ([], 0)


def test_each_collection_has_one_exact_row(python, tmp_path):
    recording = record(["env", "-i", "RANK=3", python, python_script(tmp_path, COLLECTING)[1]])
    rows, expected = recording.frame("garbage_collections"), list(map(json.loads, recording.stdout.splitlines()))
    slack_ns = 2000  # in reading two clocks
    assert [collected for *_, collected, _, _ in expected] == [10, 30, 20]
    for began, ended, *facts in expected:
        inside = rows[
            (rows["start_ns"] >= began - slack_ns) & (rows["start_ns"] + rows["duration_ns"] <= ended + slack_ns)
        ]
        assert inside[["generation", "collected", "pid", "tid"]].to_numpy().tolist() == [facts]
    assert set(rows["rank_id"]) == {3}


def test_a_process_hands_over_its_memory_and_is_let_go_at_exec():
    source = "import ctypes, os, sys; print(ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, '_PyRuntime')))"
    source += "; input(); os.execvp('cat', ['cat'])"
    with closing(HijackCollector(Options())) as collector:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-uc", source], env=prepared(collector), bufsize=0, **pipes) as program:
            address = int(program.stdout.readline())
            [process] = wait_until(collector._pythons.live, "the announcement")
            assert (process.pid, process.version, process.runtime_address) == (
                program.pid,
                sys.version_info[:3],
                address,
            )
            assert len(os.pread(process.memory, 64, address)) == 64
            assert not collector._folder.inbox.has_heard_from(program.pid)
            program.stdin.write(b"\n")
            wait_until(lambda: not collector._pythons.live(), "the exec")


def test_processes_that_have_ended_leave_no_descriptor_open():
    source = "import gc, os\nfor _ in range(100): os.fork() or (gc.collect(0), os._exit(0)); os.wait()"
    with closing(HijackCollector(Options())) as collector:
        environment, recording = prepared(collector), Recording(collector).collect()
        before = len(list(Path("/proc/self/fd").iterdir()))
        execute([sys.executable, "-Sc", source], env=environment)
        assert len(set(recording.collect(final=True).rows("garbage_collections", "pid"))) == 101
        assert len(list(Path("/proc/self/fd").iterdir())) <= before


def test_collections_that_find_no_room_are_counted():
    source = "import gc; gc.disable(); gc.collect(); [gc.collect(0) for _ in range(5000)]"
    made = len(record([sys.executable, "-Sc", source]).rows("garbage_collections"))
    recording = record(["sh", "-c", 'ulimit -f 2; exec "$@"', "sh", sys.executable, "-Sc", source])
    assert recording.dropped and len(recording.rows("garbage_collections")) + recording.dropped == made


def test_a_pause_has_no_rows():
    source = "import gc, sys\nfor _ in sys.stdin: gc.collect(); print()"
    with closing(HijackCollector(Options(paused=True))) as collector:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-uc", source], env=prepared(collector), bufsize=0, **pipes) as program:
            recording = Recording(collector)

            def has_both():
                program.stdin.write(b"\n")
                program.stdout.readline()
                return recording.collect().rows("garbage_collections") and recording.rows("off_cpu")

            assert not has_both()
            collector.record_for(600)
            wait_until(has_both, "rows")
            collector.record_for(0)
            has_both()
        [window] = recording.collect(final=True).rows("windows")
    for frame in ("garbage_collections", "off_cpu"):
        assert all(
            0 <= start - window["start_ns"] < window["duration_ns"] for start in recording.rows(frame, "start_ns")
        )


@pytest.mark.slow
def test_a_block_is_recorded_and_leaves_no_callback(tmp_path):
    source = """
        import gc, optap, os, warnings
        warnings.simplefilter("ignore")
        gc.disable()
        for disturb in (int, gc.callbacks.clear):
            with optap.profile() as session:
                gc.collect(1)
                disturb()
            rows, said = session.garbage_collections, session.integrity.warnings
            print(rows["generation"].tolist(), set(rows["pid"]) == {os.getpid()}, gc.callbacks, len(said))
    """
    done = execute(python_script(tmp_path, source))
    assert (done.stdout, done.stderr) == ("[1] True [] 0\n[1] True [] 1\n", "")


@pytest.mark.slow
def test_an_embedded_python_is_recorded_each_time_that_it_starts(tmp_path):
    import sysconfig

    library = Path(sysconfig.get_config_var("LIBDIR")) / sysconfig.get_config_var("INSTSONAME")
    if ".so" not in library.name or not library.exists():
        pytest.skip("this Python has no shared library")
    (tmp_path / "embeds.c").write_text("""
        #include <dlfcn.h>
        int main(int count, char **words) {
            void *python = dlopen(words[count - 1], RTLD_NOW);
            for (int i = 0; i < 2; i++) {
                ((void (*)(void))dlsym(python, "Py_Initialize"))();
                ((int (*)(const char *))dlsym(python, "PyRun_SimpleString"))(words[1]);
                ((void (*)(void))dlsym(python, "Py_Finalize"))();
            }
        }
    """)
    program = compile_native(tmp_path / "embeds", tmp_path / "embeds.c", "-ldl")
    source = "import gc\ngc.collect(); gc.disable()\nfor _ in range(777): a = []; a += [a]\n"
    source += "del a; gc.collect(); print(gc.callbacks)"
    recording = record_unharmed([program, source, library], env={"PYTHONHOME": sys.base_prefix})
    assert recording.rows("garbage_collections", "collected").count(777) == 2
