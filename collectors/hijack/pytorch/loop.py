"""Tells the probe what the program's optimizers and data loaders do, from which the collector works out its steps."""

from __future__ import annotations

import atexit
import ctypes
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, ModuleType
from typing import Any

from .loop_shape import StepCalls, calls_next
from .patching import Undo, load_core, wrap

# enum optap_loop_event
_OPTIMIZER_GONE, _FETCH, _LOADER_EXHAUSTED, _LOADER_GONE = range(18, 22)
REQUEST, TOKEN, _OPTIMIZER_MADE, _FETCH_BY_CALL, _ONE_LOOP, PROMPT = range(22, 28)

probe: ctypes.CDLL | None = None  # while it is on
step_hook_code: CodeType | None = None


def follow_loop(torch: ModuleType, library: str) -> Undo:
    global probe
    probe = ctypes.PyDLL(library)  # its calls are shorter than giving up the GIL
    probe.optap_torch_note_loop.argtypes = [ctypes.c_int, ctypes.c_uint64]
    probe.optap_torch_note_stepped.argtypes = [ctypes.c_uint64]
    probe.optap_torch_describe_region.argtypes = [ctypes.c_char_p, ctypes.c_uint64, ctypes.c_bool]
    probe.optap_torch_begin_compiling.restype = ctypes.c_void_p
    probe.optap_torch_end_compiling.argtypes = [ctypes.c_void_p]
    probe.optap_torch_begin_fetch.restype = ctypes.c_void_p
    probe.optap_torch_wrap_kernel.restype = ctypes.py_object
    undo = ExitStack()
    undo.callback(globals().update, probe=None)
    undo.callback(_follow_optimizers(probe, torch.compiler.is_dynamo_compiling))
    undo.callback(_follow_loaders(probe, torch.compiler.is_dynamo_compiling))
    return undo.close


class _Watched:
    """The ids of live objects. An id is soon another object's, so each one's end is reported."""

    def __init__(self, when_gone: Callable[[int], None]) -> None:
        self.references: dict[int, weakref.ref[Any]] = {}
        self._when_gone = when_gone
        self._is_finalizing = sys.is_finalizing  # by then this module's globals may be None

    def add(self, tracked: object) -> None:
        if (key := id(tracked)) not in self.references:
            self.references[key] = weakref.ref(tracked, lambda _: self._remove(key))

    def _remove(self, key: int) -> None:
        self.references.pop(key, None)
        if not self._is_finalizing():
            self._when_gone(key)


def _follow_optimizers(probe: ctypes.CDLL, is_traced: Callable[[], bool]) -> Undo:
    global step_hook_code
    module, note_stepped = sys.modules["torch.optim.optimizer"], probe.optap_torch_note_stepped
    knows_all = "torch._dynamo" not in sys.modules  # which making an optimizer imports

    def count() -> None:
        """A step with one optimizer can be stored at once. With several, only the next shows that it was complete."""
        probe.optap_torch_note_alone(knows_all and len(optimizers.references) == 1)

    def note_gone(key: int = 0) -> None:
        probe.optap_torch_note_loop(_OPTIMIZER_GONE, key)
        calls.forget(key)
        count()

    def note_made(patch: Callable[[Any], None], optimizer: Any) -> None:
        if not is_traced():
            optimizers.add(optimizer)
            probe.optap_torch_note_loop(_OPTIMIZER_MADE, id(optimizer))
            count()
        patch(optimizer)

    def after_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if not is_traced():  # torch.compile cannot trace a foreign call: see compiled/compiling.py
            # The hook's own caller has a loop over the hooks.
            if len(optimizers.references) > 1 and calls.are_in_one_loop(id(optimizer), sys._getframe(1).f_back):
                probe.optap_torch_note_loop(_ONE_LOOP, 0)
            note_stepped(id(optimizer))

    optimizers, calls, undo = _Watched(note_gone), StepCalls(), ExitStack()
    step_hook_code = after_step.__code__
    count()
    undo.callback(optimizers.references.clear)
    undo.callback(note_gone)
    undo.callback(atexit.unregister, atexit.register(note_gone))
    undo.callback(wrap(module.Optimizer, "_patch_step_function", note_made))
    _wait_for_hooks(module)
    undo.callback(module.register_optimizer_step_post_hook(after_step).remove)
    undo.callback(_wait_for_hooks, module)
    return undo.close


def _wait_for_hooks(module: ModuleType) -> None:
    """A thread that is between two step hooks would fail if their number changed. Its iterator is a third reference."""
    for _ in range(1000):
        if len(module._global_optimizer_post_hooks) < 2 or sys.getrefcount(module._global_optimizer_post_hooks) <= 2:
            return
        time.sleep(0.001)


def _follow_loaders(probe: ctypes.CDLL, is_traced: Callable[[], bool]) -> Undo:
    note, note_batch = probe.optap_torch_note_loop, probe.optap_torch_note_batch
    core = load_core()
    has_budget = core.optap_has_budget()
    iterators = _Watched(lambda key: note(_LOADER_GONE, key))

    def note_fetch(fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if is_traced():
            return fetch(iterator)
        iterators.add(iterator)
        note(_FETCH_BY_CALL if calls_next(sys._getframe(1).f_back) else _FETCH, id(iterator))
        scope = has_budget and probe.optap_torch_begin_fetch(getattr(iterator, "_profile_name", "").encode())
        try:
            return fetch(iterator)
        except StopIteration:
            note_batch()
            note(_LOADER_EXHAUSTED, id(iterator))
            raise
        finally:
            note_batch()
            if scope:
                core.optap_end(scope)

    undo = ExitStack()
    undo.callback(iterators.references.clear)
    # One that is still held at exit has long been out of use.
    undo.callback(atexit.unregister, atexit.register(iterators.references.clear))
    undo.callback(wrap(sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter, "__next__", note_fetch))
    return undo.close
