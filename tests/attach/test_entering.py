"""Getting into each Python and out again, and not getting into one that hangs."""

import signal
import sys
from pathlib import Path

import pytest

import optap
from attach.attaching import attach, attached, is_entered, running, wait_for_threads
from optap.collectors.hijack.attach import invitation
from optap.collectors.hijack.attach.interpreter import Interpreter, startup_offsets
from sampling.sampled import every_python, python_of
from support import execute, need_program, wait_until

# It never lets go of the GIL by itself, and ends when it is sent SIGUSR1.
SPINS = """
    import gc, os, signal, sys
    def state():
        own = [name for name in (*sys.modules, *sys.path_importer_cache) if "_optap" in name or "collectors" in name]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return dict(os.environ), sys.path[:], sys.meta_path[:], gc.callbacks[:], set(globals()), own, mask
    def main():
        ended = []
        signal.signal(signal.SIGUSR1, lambda *_: ended.append(True))
        before, had_threading = state(), "threading" in sys.modules
        print("ready", flush=True)
        while not ended: cycle = []; cycle.append(cycle)
        print(state() == before, "threading" not in sys.modules or had_threading or sys.version_info >= (3, 13))
    main()
"""
HANGS = """
    import os, sys, threading, time
    lock = threading.Lock(); lock.acquire()
    def wait_for_lock(): lock.acquire()
    def wait_for_line(): return sys.stdin.readline()
    threading.Thread(target=wait_for_lock, daemon=True).start()
    events = []
    sys.addaudithook(lambda event, details: event == "open" and "boot.py" in str(details) and events.append(event))
    print("ready", flush=True)
    is_expected = wait_for_line() == "wait\\n"
    while is_expected and not events or len(os.listdir("/proc/self/task")) > 2: time.sleep(0.01)
    print(events)
"""
JOINS = """
    import sys, threading, time
    def work():
        while not ended: time.sleep(0.005)
    ended = []
    worker = threading.Thread(target=work); worker.start()
    threading.Thread(target=lambda: ended.append(sys.stdin.readline())).start()
    print("ready", flush=True)
    worker.join()
    print(len(ended))
"""


@every_python
def test_the_offsets_are_those_in_the_headers(tmp_path, version):
    minor = int(version[2:].rstrip("t"))
    queue, finalizing = invitation.QUEUES[minor], "offsetof(_PyRuntimeState, _finalizing)"
    places = {"pending.calls": queue.calls, "pending.calls[1]": queue.calls + queue.call_size}
    places |= {"pending.first": queue.first, f"pending.{'next' if minor >= 13 else 'last'}": queue.first + 4}
    if minor >= 13:
        places["pending.npending"] = queue.pending
        claims = {"offsetof(PyThreadState, eval_breaker)": invitation.THREAD_BREAKER, "_PY_CALLS_TO_DO_BIT": 4}
        claims |= {"offsetof(_Py_DebugOffsets, runtime_state.finalizing)": 32}
        claims["offsetof(_PyRuntimeState, initialized)"] = f"{finalizing} - 8"
    else:
        places |= {"pending.calls_to_do": queue.pending, "eval_breaker": queue.breaker}
        ends = ("offsetof(_PyRuntimeState, initialized)", finalizing)
        claims = dict(zip(ends, startup_offsets(minor, None), strict=True))
    claims |= {f"offsetof(PyInterpreterState, ceval.{place})": offset for place, offset in places.items()}
    headers = ["Python.h", "stddef.h", "pycore_runtime.h", "pycore_interp.h", "pycore_ceval.h"]
    lines = [f"#include <{header}>" for header in headers]
    lines += [f'_Static_assert({claim} == {value}, "{claim}");' for claim, value in claims.items()]
    (tmp_path / "claims.c").write_text("\n".join([*lines, ""]))
    folder = python_of(version).parents[1] / f"include/python{version}"
    flags = ["-fsyntax-only", "-DPy_BUILD_CORE", f"-I{folder}", f"-I{folder}/internal"]
    done = execute([need_program("cc"), *flags, tmp_path / "claims.c"])
    assert done.returncode == 0, done.stderr


@every_python
def test_a_busy_python_is_recorded_and_left_as_it_was(tmp_path, version):
    with running(tmp_path, SPINS, python_of(version), env={"PYTHONDEVMODE": 1}) as program:
        session = attach(tmp_path, program.pid).session
        assert set(session.samples["tid"]) == {program.pid} and "main" in set(session.samples["function"])
        assert len(session.garbage_collections) and not session.integrity.warnings
        wait_for_threads(program.pid, 1)
        program.send_signal(signal.SIGUSR1)
        assert program.communicate() == ("True True\n", "")


@every_python
def test_a_withdrawn_invitation_does_nothing_when_the_program_wakes(tmp_path, version):
    with running(tmp_path, HANGS, python_of(version)) as program:
        wait_until(lambda: _is_asleep(program.pid), "it to hang")
        for _ in range(40 if not version.startswith("3.14") else 2):  # more than the queue holds
            request = invitation.Invitation(Interpreter.find(program.pid))
            request.send()
            request.send()
            request.withdraw()
        assert program.communicate("\n") == ("[]\n", "")


@every_python
def test_an_invitation_that_a_killed_optap_left_does_no_harm(tmp_path, version):
    with running(tmp_path, HANGS, python_of(version)) as program:
        wait_until(lambda: _is_asleep(program.pid), "it to hang")
        invitation.Invitation(Interpreter.find(program.pid)).send()
        output, errors = program.communicate("wait\n")
        assert ("open" in output, errors, program.returncode) == (True, "", 0)


def test_the_program_is_sound_if_optap_dies_after_any_write(tmp_path):
    """Its own pending calls must still run, once each."""
    source = """
        import ctypes, sys
        calls = []
        call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: calls.append(0) or 0)
        print("ready", flush=True)
        for number, _ in enumerate(sys.stdin, 1):
            ctypes.pythonapi.Py_AddPendingCall(call, None)
            while len(calls) < number: pass
            print(len(calls) - number, flush=True)
    """
    with running(tmp_path, source) as program:
        for allowed in [*range(8)] * 2:
            python = Interpreter.find(program.pid)
            writes = [python.memory.write] * allowed
            python.memory.write = lambda *arguments, writes=writes: writes and writes.pop()(*arguments)
            invitation.Invitation(python).send()
            print(file=program.stdin, flush=True)
            assert program.stdout.readline() == "0\n"
        assert program.communicate() == ("", "")


@pytest.mark.slow
def test_a_hung_program_gives_its_stacks(tmp_path):
    with running(tmp_path, HANGS) as program:
        done = attach(tmp_path, program.pid)
        assert "from outside" in done.stderr and "could not be entered" in done.stderr
        assert "program.py:4 in wait_for_lock" in done.stderr and "program.py:5 in wait_for_line" in done.stderr
        assert set(done.session.samples["function"]) == {"wait_for_lock", "wait_for_line"}
        assert program.communicate("\n") == ("[]\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.9", "3.11", "3.12", "3.13", "3.14"])
def test_a_main_thread_in_a_join_does_not_keep_optap_out(tmp_path, version):
    with running(tmp_path, JOINS, python_of(version)) as program, attached(tmp_path, program.pid) as attachment:
        wait_until(lambda: is_entered(program.pid), "optap to get in")
        attachment.kill()
        wait_for_threads(program.pid, 3)
        assert not is_entered(program.pid)
        assert program.communicate("\n") == ("1\n", "")


@pytest.mark.slow
def test_a_python_that_has_remote_debugging_disabled_is_only_sampled(tmp_path):
    with running(tmp_path, SPINS, python_of("3.14"), env={"PYTHON_DISABLE_REMOTE_DEBUG": 1}) as program:
        done = attach(tmp_path, program.pid)
        assert "remote debugging disabled" in done.stderr
        assert len(done.session.samples) and not len(done.session.garbage_collections)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["ctrl-c", "the program's"])
def test_an_early_end_gives_a_finished_session(tmp_path, ending):
    with running(tmp_path, SPINS, sys.executable) as program, attached(tmp_path, program.pid) as attachment:
        wait_until(lambda: len(optap.load(tmp_path / "session").garbage_collections), "records")
        attachment.send_signal(signal.SIGINT) if ending == "ctrl-c" else program.send_signal(signal.SIGUSR1)
        said = attachment.stderr.read()
        assert attachment.wait() == 0 and ("the program ended after" in said) == (ending != "ctrl-c"), said
        assert optap.load(tmp_path / "session").integrity.finished
        program.send_signal(signal.SIGUSR1)
        assert (program.communicate()[1], program.returncode) == ("", 0)


def _is_asleep(pid):
    return all(") S " in file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/stat"))
