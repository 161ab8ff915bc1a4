"""Gets the PyTorch probe into a program."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from optap.collectors.hijack.interpose.install import interpose
from optap.collectors.hijack.pytorch.loader import SHAPES_VARIABLE
from optap.collectors.hijack.pytorch.stacks import STACKS_VARIABLE
from optap.collectors.hijack.pytorch.watcher import ImportWatcher
from optap.collectors.hijack.tap import Diagnosis
from optap.collectors.hijack.trial import run_trial
from optap.plugins import Options

_FOLDER = Path(__file__).parent
_HOOKED = ("libtorch_cpu.so", "libtorch_python.so")


class PyTorchTap:
    name = "PyTorch"
    libraries = ("libtorch_cpu.so",)

    def prepare(self, environment: MutableMapping[str, str], core: Path, options: Options) -> None:
        boot = json.dumps(str(_FOLDER / "boot.py"), ensure_ascii=False)
        flags = [f"-DBOOT={boot}", "-ldl"]
        interpose(environment, core, "pytorch-entry", [_FOLDER / "entry.c"], libraries=_HOOKED, flags=flags)
        environment[SHAPES_VARIABLE] = str(int(options.shapes))
        environment[STACKS_VARIABLE] = str(int(options.stacks))

    @contextmanager
    def attach(self, options: Options) -> Iterator[None]:
        watcher = ImportWatcher()
        watcher.install()
        try:
            yield
        finally:
            watcher.uninstall()

    def diagnose(self) -> Diagnosis:
        if find_spec("torch") is None:
            return Diagnosis(False, None, "not in optap's own Python; a program's own PyTorch is tapped all the same")
        trial = run_trial([sys.executable, "-c", "import torch; torch.ones(1); print(torch.__version__)"])
        if trial.rows["ops"]:
            return Diagnosis(True, True, f"PyTorch {trial.output}")
        if trial.status != 0:
            return Diagnosis(True, None, "`import torch` fails in optap's own Python")
        return Diagnosis(True, False, "; ".join(trial.warnings))


TAP = PyTorchTap()
