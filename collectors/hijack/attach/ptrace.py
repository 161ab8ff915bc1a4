"""Stops a process's main thread for some microseconds. If optap dies meanwhile, the kernel lets the thread go on."""

from __future__ import annotations

import ctypes
import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from optap.collectors.hijack import processes
from optap.collectors.hijack.attach.interpreter import Interpreter, mappings

_PEEK_USER, _POKE_USER, _SEIZE, _INTERRUPT = 3, 6, 0x4206, 0x4207
_RESULT = 80  # rax, among x86-64's registers
_FUTEX = 202
_WILL_RESTART = (-512, -516)  # ERESTARTSYS and ERESTART_RESTARTBLOCK
_CALLER_WITHIN_WORDS = 32
_PATIENCE_S = 0.1


def while_stopped(pid: int, act: Callable[[], object]) -> None:
    """Does nothing if the thread does not stop at once, or has a debugger."""

    def trace() -> None:
        if _ptrace(_SEIZE, pid) or _ptrace(_INTERRUPT, pid):
            return
        deadline = time.monotonic() + _PATIENCE_S
        with suppress(OSError):
            # Taking the news of the stop would swallow a signal that arrived just then.
            while not os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.0002)
            act()

    # The tracer is a thread. Its end lets the other go in any state, as PTRACE_DETACH would not.
    tracer = threading.Thread(target=trace, name="optap-tracer")
    tracer.start()
    tracer.join()


def interrupt_lock_wait(python: Interpreter) -> None:
    """If the main thread waits for a Python lock, as in a join, ends that wait as a signal would.

    Python then runs its pending calls, and waits again for the time that is left.
    """

    def interrupt() -> None:
        is_waiting = _ptrace(_PEEK_USER, pid, _RESULT) in _WILL_RESTART
        if is_waiting and processes.read(pid, "syscall") == call:
            _ptrace(_POKE_USER, pid, _RESULT, -errno.EINTR)

    pid, call = python.pid, processes.read(python.pid, "syscall")
    if os.uname().machine == "x86_64" and _waits_for_python_lock(python, call.split()):
        while_stopped(pid, interrupt)


def _waits_for_python_lock(python: Interpreter, call: list[bytes]) -> bool:
    """Another library's wait might not be ready for an interruption, so the C library's caller must be Python."""
    if call[0] != b"%d" % _FUTEX:
        return False
    others = [it for it in mappings(python.pid) if it.is_code and not it.name.startswith(("libc.", "libc-", "libpthr"))]
    stack = python.memory.unpack(f"{_CALLER_WITHIN_WORDS}Q", int(call[-2], 16))
    caller = next((word for word in stack if any(word in file.addresses for file in others)), 0)
    return caller in python.image.addresses


def _ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> int:
    call = ctypes.PyDLL(None).ptrace  # it keeps the GIL, which could take long to get back
    call.restype, call.argtypes = ctypes.c_long, [ctypes.c_long] * 4
    return int(call(request, pid, address, data))
