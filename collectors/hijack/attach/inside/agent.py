"""The thread that switches recording on in the program, and off again when optap says so or is gone.

It must not be the first to import `threading`, which would take it for the main thread. The PyTorch probe's modules
do import that, but only after PyTorch has.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from .devices import follow_cuda, follow_hooked_runtimes, load_watcher

_INTERVAL_S = 0.2
_PACKAGE = __name__.partition(".")[0]
_FORK_WARNING = r"This process .* is multi-threaded, use of fork"


class Agent:
    def __init__(self, ask: Callable[[str, str], dict[str, Any]], order: dict[str, Any]) -> None:
        self._ask, self._order, self._undo = ask, order, ExitStack()
        self._has_torch = self._has_cuda = False

    def run(self) -> None:
        self._guarded(self._start)

    def _guarded(self, start: Callable[[], object]) -> None:
        state = "left"
        try:
            with self._undo:
                _block_signals()
                start()
                while order := self._ask(self._order["home"], self._state()):
                    self._order = order
                    self._follow_new_libraries()
                    time.sleep(_INTERVAL_S)
        except BaseException as error:  # nothing may reach the program's stderr
            state = f"failed {error!r}"
        self._ask(self._order["home"], state)

    def _state(self) -> str:
        return "recording" if self._has_torch or "torch" not in sys.modules else "needs-probe"

    def _start(self) -> None:
        order, undo = self._order, self._undo
        undo.callback(_forget_modules, order["folder"])
        self._follow_forks()
        core = ctypes.CDLL(order["core"])
        watcher = load_watcher(order)
        core.optap_attach(os.fsencode(order["rings"]))
        undo.callback(core.optap_detach)
        undo.callback(follow_hooked_runtimes(order, core))
        self._follow_new_libraries()
        watcher.optap_join_python(os.fsencode(order["rings"]))
        undo.callback(watcher.optap_leave_python)

    def _follow_new_libraries(self) -> None:
        if not self._has_cuda and (stop := follow_cuda(self._order)):
            self._has_cuda = True
            self._undo.callback(stop)
        spec = getattr(sys.modules.get("torch"), "__spec__", None)
        if not self._has_torch and self._order["built"] and spec and not getattr(spec, "_initializing", False):
            self._has_torch = True
            self._follow_torch()

    def _follow_torch(self) -> None:
        from ....probe.settings import built_ahead, settings
        from ...pytorch.watcher import ImportWatcher

        settings.maps.insert(0, self._order["settings"])
        built_ahead.update(self._order["built"])
        watcher = ImportWatcher()
        self._undo.callback(watcher.uninstall)
        self._undo.callback(_wait_for_imports)
        # Counting the tensors would stop the program for as long as it takes to list all of its objects.
        watcher.install(count_tensors=False)

    def _follow_forks(self) -> None:
        """A child inherits the probes and not this thread, so it gets its own to take them out."""
        agents = [self]

        def resume() -> None:
            for agent in agents:
                _thread.start_new_thread(agent._guarded, (tuple,))

        os.register_at_fork(after_in_child=resume)  # for ever, but it holds nothing afterwards
        self._undo.callback(agents.clear)
        if sys.version_info >= (3, 12) and len(sys._current_frames()) <= 2:
            import re
            import warnings

            filters: Any = warnings.filters
            filters.insert(0, entry := ("ignore", re.compile(_FORK_WARNING), DeprecationWarning, None, 0))
            self._undo.callback(lambda: entry in filters and filters.remove(entry))


def _block_signals() -> None:
    """They are for the program's own threads. Under gevent this is none of its own, but a part of one of those."""
    if isinstance(_thread.start_new_thread, type(len)):
        signals = import_module("_signal")
        signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())


def _wait_for_imports() -> None:
    """A thread that is going through sys.meta_path would skip a finder if one were removed."""
    for _ in range(100):
        if not sys.modules["_frozen_importlib"]._module_locks:
            return
        time.sleep(0.01)


def _forget_modules(folder: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == _PACKAGE:
            del sys.modules[name]
    for path in list(sys.path_importer_cache):
        if str(path).startswith(folder):
            del sys.path_importer_cache[path]
