"""optap: profile the operators and kernels of an unmodified program, as pandas frames."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False  # importing typing would be most of this module's cost
if TYPE_CHECKING:
    from optap.errors import OptapError, OptapWarning
    from optap.markers import range, step
    from optap.monitor.watch import watch
    from optap.profiling import profile
    from optap.session import Integrity, Session, load

__all__ = ["Integrity", "OptapError", "OptapWarning", "Session", "load", "profile", "range", "step", "watch"]

# Loaded on first use, so that a program which only annotates itself never imports pandas.
_HOMES = {
    "Integrity": "session",
    "OptapError": "errors",
    "OptapWarning": "errors",
    "Session": "session",
    "load": "session",
    "load_ipython_extension": "magic",
    "profile": "profiling",
    "range": "markers",
    "step": "markers",
    "watch": "monitor.watch",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("optap")
    if name not in _HOMES:
        raise AttributeError(f"module 'optap' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"optap.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
