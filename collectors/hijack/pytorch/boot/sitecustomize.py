"""Found through PYTHONPATH at the start of every Python under `optap run`.

It arranges for the probe to start when torch is imported, then steps aside for the program's own
sitecustomize. The program's environment need not have optap installed. Types are in comments because
any Python that the program starts reads this file, however old.
"""

import os
import sys


def _watch_for_torch(boot):  # type: (str) -> None
    from importlib import import_module
    from importlib.machinery import ModuleSpec
    from importlib.util import module_from_spec

    # A private name for optap's collectors folder, which adds nothing to sys.path.
    spec = ModuleSpec("_optap_collectors", None, is_package=True)
    spec.submodule_search_locations = [boot.rsplit(os.sep, 3)[0]]
    sys.modules[spec.name] = module_from_spec(spec)
    import_module(spec.name + ".hijack.pytorch.watcher").ImportWatcher().install()


def _main():  # type: () -> None
    boot = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != boot]
    if sys.version_info >= (3, 9) and os.environ.get("OPTAP_RINGS"):
        _watch_for_torch(boot)
    this = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _main()
