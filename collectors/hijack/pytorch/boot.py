"""Run by entry.c in the middle of `import torch`. The program's environment need not have optap installed."""

import ctypes
import os
import sys


def _adopt_settings() -> None:
    """Python copied its environment at the start, before the watcher put back what a parent had dropped."""
    restore = ctypes.CDLL(None).optap_restore_settings
    restore.restype = ctypes.c_char_p
    for setting in restore().split(b"\x1f"):
        if setting.startswith(b"DOPTAP_"):
            os.environb.setdefault(*setting[1:].split(b"=", 1))


def _watch_imports() -> None:
    from importlib import import_module
    from importlib.machinery import ModuleSpec
    from importlib.util import module_from_spec

    if sys.version_info < (3, 9):  # noqa: UP036 - the program's Python
        raise RuntimeError("this Python is older than 3.9")
    # A private name for optap's collectors folder, which adds nothing to sys.path.
    spec = ModuleSpec("_optap_collectors", None, is_package=True)
    spec.submodule_search_locations = [__file__.rsplit(os.sep, 3)[0]]
    sys.modules[spec.name] = module_from_spec(spec)
    import_module(f"{spec.name}.hijack.pytorch.watcher").ImportWatcher().install()


def _main() -> None:
    if any(getattr(finder, "belongs_to_optap", False) for finder in sys.meta_path):  # optap.profile() has put one there
        return
    try:
        _adopt_settings()
        _watch_imports()
    except Exception as error:
        message = f"PyTorch ops are not recorded: {error}".encode(errors="backslashreplace")
        ctypes.CDLL(os.environ["OPTAP_PROBE_CORE"]).optap_warn_unrecorded(b"%s", message)


if __name__ == "__optap_boot__":
    from contextlib import suppress

    with suppress(Exception):
        _main()
