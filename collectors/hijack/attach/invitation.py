"""Asks another process's interpreter to run boot.py at its next safe point, between two bytecode instructions.

From Python 3.14 that is `sys.remote_exec`. Otherwise a call is written into the interpreter's own queue of pending
calls. A debugger would borrow a thread's registers to make the call, and wreck the program if it were killed before it
had put them back. Here the program runs on, and is sound after every one of the writes.
"""

from __future__ import annotations

import re
import struct
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from optap.collectors.hijack import processes
from optap.collectors.hijack.attach import ptrace
from optap.collectors.hijack.attach.access import as_its_user
from optap.collectors.hijack.attach.inside import boot
from optap.collectors.hijack.attach.interpreter import Interpreter
from optap.collectors.hijack.python.layouts import UnknownPython

# It runs in `__main__`, so it binds no name. It must not raise either.
_IN_THREAD = f"try:\n with open({boot.__file__!a},'rb') as f:exec(f.read())\nexcept:0"
_SCRIPT = f"try:__import__('_thread').start_new_thread(exec,({_IN_THREAD!a},{{}}))\nexcept RuntimeError:0\0".encode()
_OURS = 32  # so many bytes of it are the same wherever optap is installed
_OPTED_OUT = re.compile(rb"PYTHON_DISABLE_REMOTE_DEBUG=[^\0]|disable[-_]remote[-_]debug")
_CALLS_TO_DO = 4  # in a thread's eval_breaker
THREAD_BYTES, THREAD_BREAKER = 816, 24


class Queue(NamedTuple):
    """Offsets in the interpreter's state. A test checks them in each version's headers."""

    pending: int  # before 3.13, only whether there are any
    calls: int
    call_size: int
    length: int
    breaker: int | None  # from 3.13 each thread has its own

    @property
    def first(self) -> int:
        """The index of the next free place follows it."""
        return self.calls + self.call_size * self.length


QUEUES = {
    9: Queue(88, 96, 16, 32, 72),
    10: Queue(88, 96, 16, 32, 68),
    11: Queue(120, 128, 16, 32, 100),
    12: Queue(416, 424, 16, 32, 368),
    13: Queue(44, 56, 24, 300, None),
    14: Queue(44, 56, 24, 300, None),
}


class CannotEnter(Exception):
    """The message says why."""


class Invitation:
    """Its methods raise OSError once the process has ended."""

    def __init__(self, python: Interpreter) -> None:
        self._python, self._memory = python, python.memory
        self._script: int | None = None
        self._times_sent = self._run_ns = 0

    def send(self) -> None:
        """Call it again until the process answers. Raises CannotEnter."""
        python = self._python
        if not python.is_running():
            return
        self._times_sent += 1
        if python.version >= (3, 14) and self._times_sent == 1 and self._remote_exec():
            return  # only the main thread takes that, so the queue is next
        if python.version[1] in QUEUES:
            self._queue_call(QUEUES[python.version[1]])
        if python.version < (3, 12) and self._has_run():  # there, only the main thread takes pending calls
            ptrace.interrupt_lock_wait(python)

    def withdraw(self) -> None:
        """A call that is still in the queue then has an empty script."""
        with suppress(OSError, UnknownPython):
            if self._script:
                self._memory.write(self._script, b"\0")
            if self._python.version >= (3, 14) and self._times_sent:
                thread = self._python.main_thread()
                if (path := self._memory.read(thread, THREAD_BYTES).find(bytes(Path(boot.__file__)))) > 0:
                    self._memory.write(thread + path - 4, bytes(4))  # debugger_pending_call

    def _remote_exec(self) -> bool:
        """Only the same version of Python can call it."""
        pid, command = self._python.pid, self._python.command
        refusal = CannotEnter("it was started with remote debugging disabled")
        if _OPTED_OUT.search(processes.read(pid, "environ") + processes.read(pid, "cmdline")):
            raise refusal
        if command is None:
            return False
        call = f"import sys; sys.remote_exec({pid}, {boot.__file__!a})"
        done = subprocess.run([command, "-IS", "-c", call], capture_output=True, text=True, **as_its_user(pid))
        if "not enabled" in done.stderr:
            raise refusal
        return done.returncode == 0

    def _queue_call(self, queue: Queue) -> None:
        state, function = self._python.main_interpreter(), self._python.image.symbol("PyRun_SimpleString")
        self._script = script = self._script or self._find_room()
        self._memory.write(script + 1, _SCRIPT[1:])
        self._memory.write(script, _SCRIPT[:1])
        call = struct.pack("QQ", function or 0, script).ljust(queue.call_size, b"\0")
        places = self._memory.read(state + queue.calls, queue.call_size * queue.length)
        if not function or not all(0 <= index < queue.length for index in self._ends(state, queue)):
            raise CannotEnter("its build of Python is not one that optap knows")
        # Places are not cleared before 3.12, so they show whether the program has calls of its own to race with.
        if queue.breaker and any(used not in (0, function) for used in memoryview(places).cast("Q")[::2]):
            ptrace.while_stopped(self._python.pid, lambda: self._put_first(state, queue, call))
        else:
            self._put_first(state, queue, call)
        if queue.breaker:
            self._memory.write(state + queue.breaker, b"\1")
        elif self._times_sent > 1:  # a thread looks by itself whenever it takes the GIL
            breaker = self._python.main_thread() + THREAD_BREAKER
            if not (bits := self._memory.read(breaker, 1)[0]):
                self._memory.write(breaker, bytes([bits | _CALLS_TO_DO]))

    def _put_first(self, state: int, queue: Queue, call: bytes) -> None:
        """Before the head of an empty queue, since the program adds at its tail. Moving the head commits it."""
        first, free = self._ends(state, queue)
        is_empty = first == free if queue.breaker else self._memory.unpack("i", state + queue.pending) == (0,)
        if is_empty:
            place = (free - 1) % queue.length
            self._memory.write(state + queue.calls + place * queue.call_size, call)
            self._memory.write(state + queue.first, struct.pack("i", place))
        elif not queue.breaker:
            return
        self._memory.write(state + queue.pending, b"\1")

    def _ends(self, state: int, queue: Queue) -> tuple[int, ...]:
        return self._memory.unpack("ii", state + queue.first)

    def _find_room(self) -> int:
        for padding in self._python.paddings():
            if len(padding) >= len(_SCRIPT):
                found = self._memory.read(padding.start, len(_SCRIPT))
                if not any(found) or found[1:_OURS] == _SCRIPT[1:_OURS]:
                    return padding.start
        raise CannotEnter("there is no room in it for optap's request: install optap under a shorter path")

    def _has_run(self) -> bool:
        """Since it was last asked. A program that is at a standstill is not woken."""
        before, self._run_ns = self._run_ns, run_ns(self._python.pid)
        return before not in (0, self._run_ns)


def run_ns(pid: int) -> int:
    """The CPU time of its threads."""
    total = 0
    for file in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):
            total += int(file.read_bytes().split()[0])
    return total
