"""A data loader's workers: how long each batch takes them, and that they may be ended in the middle of one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .patching import Undo, begin_range, load_core, wrap

_BATCH_RANGE = b"DataLoader worker: batch"


def note_loader_workers() -> Undo:
    """A worker's first act is to install the signal handler that ends it when its program exits."""
    core, undo = load_core(), ExitStack()

    def fetch_in_range(fetch: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        scope = begin_range(core, _BATCH_RANGE)
        try:
            return fetch(*arguments, **keywords)
        finally:
            core.optap_end(scope)

    def note_worker() -> None:
        core.optap_note_worker()
        fetchers = sys.modules.get("torch.utils.data._utils.fetch")
        for kind in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
            undo.callback(wrap(getattr(fetchers, kind, None), "fetch", fetch_in_range))

    def note_then_install(install: Callable[[], None]) -> None:
        note_worker()
        install()

    signals = sys.modules.get("torch.utils.data._utils.signal_handling")
    undo.callback(wrap(signals, "_set_worker_signal_handlers", note_then_install))
    if getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None):  # it is one already
        note_worker()
    return undo.close
