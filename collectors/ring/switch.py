"""Pauses and resumes the probes, for captures and for a duty cycle."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from pathlib import Path

from optap.collectors.ring.folder import RingFolder
from optap.recording.duty import Duty

_LONGEST_WAIT_NS = 10**9  # the wall clock may be set meanwhile
_AFTERMATH_NS = 2 * 10**9  # in which a window's ops end and its kernels are reported


class Switch:
    """It has a thread of its own, so that a window closes on time however busy or stuck the pipeline is."""

    def __init__(self, folder: RingFolder, core: Path, duty: Duty | None, on_switch: Callable[[], None]) -> None:
        self._folder, self._core, self._duty = folder, ctypes.CDLL(str(core)), duty
        self._on_switch, self._changed = on_switch, threading.Condition()
        self._capture_until_ns = 0
        self._closed_windows: list[tuple[int, int]] = []
        self._paused, self._stopped = True, False
        folder.control.switches = 1
        folder.control.closed_ns = folder.control.opened_ns = folder.created_ns
        self._update()
        threading.Thread(target=self._keep_time, name="optap-switch", daemon=True).start()

    def record_for(self, seconds: float) -> None:
        """Zero ends a capture. Anything else only ever lengthens one, since it may be someone else's."""
        with self._changed:
            until_ns = time.monotonic_ns() + int(seconds * 1e9)
            self._capture_until_ns = max(self._capture_until_ns, until_ns) if seconds else 0
            self._update()
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._update()
            self._changed.notify()

    def is_at_rest(self) -> bool:
        return time.monotonic_ns() - int(self._folder.control.closed_ns) > _AFTERMATH_NS

    def take_news(self) -> tuple[bool, int, list[tuple[int, int]]]:
        """Whether it is paused, since when, and the start and end of each window that has closed since last asked."""
        with self._changed:
            windows, self._closed_windows = self._closed_windows, []
            return self._paused, self._latest_window()[self._paused], windows

    def _latest_window(self) -> tuple[int, int]:
        control, offset_ns = self._folder.control, self._folder.epoch_offset_ns
        return control.opened_ns + offset_ns, control.closed_ns + offset_ns

    def _keep_time(self) -> None:
        with self._changed:
            while not self._stopped:
                self._changed.wait(min(self._update(), _LONGEST_WAIT_NS) / 1e9)

    def _update(self) -> int:
        """Returns the nanoseconds until something may change."""
        on_duty, duty_ns = self._duty.phase(time.time_ns()) if self._duty else (False, _LONGEST_WAIT_NS)
        capture_ns = self._capture_until_ns - time.monotonic_ns()
        paused = self._stopped or not (on_duty or capture_ns > 0)
        if paused != self._paused:
            self._paused = paused
            self._core.optap_switch(ctypes.byref(self._folder.control), ctypes.c_bool(not paused))
            self._on_switch()
            if paused:
                self._closed_windows.append(self._latest_window())
        return capture_ns if capture_ns > 0 else duty_ns
