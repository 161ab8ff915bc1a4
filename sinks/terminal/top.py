"""Puts the jobs on the terminal: once, or again and again until the user quits."""

from __future__ import annotations

import io
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pandas as pd
from rich.console import Console
from rich.text import Text

from optap.monitor.job_sources import JobSource
from optap.sinks.files.tables import write_json
from optap.sinks.terminal.messages import say
from optap.sinks.terminal.page import console_for
from optap.sinks.terminal.top_screen import Screen

_REFRESH_S, _NEWS_CHECK_S = 0.25, 0.05
_DRAWING_SHARE = 0.2  # of the time, at most
_PIPE_WIDTH = 100
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_MOVES = {b"k": -1, b"\x1b[A": -1, b"\x1bOA": -1, b"j": 1, b"\x1b[B": 1, b"\x1bOB": 1, b"\t": 1}


def print_once(source: JobSource, format: str, listen_s: float) -> None:
    time.sleep(listen_s)
    jobs = source.summaries()
    if format == "json":
        write_json(pd.DataFrame([job.as_row() for job in jobs], dtype=object), sys.stdout)
    elif jobs:
        console = console_for(sys.stdout or io.StringIO(), _PIPE_WIDTH)
        console.print(Text("\n").join(Screen(console.width, console.encoding).printed(jobs)), soft_wrap=True)
    else:
        say("no job is reporting")
    say(*source.remarks())


def follow(source: JobSource, title: str) -> None:
    console = Console(force_terminal=True)
    jobs = source.summaries()  # any error comes before the screen is taken
    chosen: str | None = None  # until the user picks one, a job that hangs is shown
    with suppress(KeyboardInterrupt), _taken(console) as keyboard:
        while True:
            began = time.monotonic()
            sessions = [job.session for job in jobs]
            urgent = min(range(len(jobs)), key=lambda at: (not jobs[at].diagnosis.hung, jobs[at].is_over), default=0)
            index = sessions.index(chosen) if chosen in sessions else urgent
            width, height = console.size
            _paint(console, Screen(width, console.encoding).live(title, jobs, index, source.remarks(), height))
            drawing_s = time.monotonic() - began
            for key in _wait(source, keyboard, drawing_s / _DRAWING_SHARE):
                if key in (b"q", b"Q"):
                    return
                if key in _MOVES and jobs:
                    index = (index + _MOVES[key]) % len(jobs)
                    chosen = sessions[index]
            jobs = source.summaries()


def _paint(console: Console, lines: list[Text]) -> None:
    """Overwrites the screen without clearing it first, which would flicker."""
    with console.capture() as captured:
        console.print(Text("\n").join(lines), soft_wrap=True, end="")
    rows = captured.get().split("\n")
    rows += [""] * (console.height - len(rows))
    console.file.write("".join(f"\x1b[{number};1H\x1b[K{row}" for number, row in enumerate(rows, 1)))
    console.file.flush()


def _wait(source: JobSource, keyboard: int | None, least_s: float) -> list[bytes]:
    """Until it is time to draw again. Returns the keys that were pressed."""
    deadline, keys = time.monotonic() + _REFRESH_S, _keys(keyboard, least_s)
    while not keys and not source.has_news() and (left_s := deadline - time.monotonic()) > 0:
        keys = _keys(keyboard, min(left_s, _NEWS_CHECK_S))
    return keys


def _keys(keyboard: int | None, timeout_s: float) -> list[bytes]:
    if not select.select([] if keyboard is None else [keyboard], [], [], timeout_s)[0] or keyboard is None:
        return []
    return _KEY.findall(os.read(keyboard, 256) or b"q")  # nothing to read means that the terminal is gone


@contextmanager
def _taken(console: Console) -> Iterator[int | None]:
    """Takes the screen and the keyboard, and gives them back at any end and for the length of a Ctrl-Z."""
    keyboard = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() else None
    modes = termios.tcgetattr(keyboard) if keyboard is not None else []

    def take() -> None:
        if keyboard is not None:
            tty.setcbreak(keyboard)
        console.set_alt_screen(True)
        console.show_cursor(False)

    def give_back() -> None:
        with suppress(OSError, termios.error):
            console.show_cursor(True)
            console.set_alt_screen(False)
            if keyboard is not None:
                termios.tcsetattr(keyboard, termios.TCSADRAIN, modes)

    def suspend(*_: object) -> None:
        give_back()
        os.kill(os.getpid(), signal.SIGSTOP)
        take()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGTSTP, suspend)
    try:
        take()
        yield keyboard
    finally:
        give_back()
