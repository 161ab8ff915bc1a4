"""Runs inside/build.py for each Python and PyTorch that the processes have."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from optap.collectors.hijack.attach.access import as_its_user, user_of
from optap.collectors.hijack.attach.inside.boot import PACKAGE
from optap.collectors.hijack.attach.interpreter import Interpreter, mappings
from optap.collectors.probe.cache import CACHE_VARIABLE
from optap.collectors.probe.compiler import CORE_VARIABLE
from optap.errors import describe

FOLDER = Path(__file__).parents[2]

_MAIN = f"""
import sys
sys.modules[{PACKAGE!r}] = package = type(sys)({PACKAGE!r})
package.__path__ = [{str(FOLDER)!a}]
from {PACKAGE}.hijack.attach.inside.build import main
main(sys.argv[1])
"""


class Builds:
    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = {name: settings[name] for name in (CORE_VARIABLE, CACHE_VARIABLE)}
        self._builds: dict[object, subprocess.Popen[str] | dict[str, str]] = {}

    def probes_for(self, python: Interpreter) -> dict[str, str] | None:
        """Empty if it has no PyTorch, and None while they are being built."""
        files = (Path(file.path) for file in mappings(python.pid) if "/torch/_C." in file.path)
        if (extension := next(files, None)) is None:
            return {}
        key = python.command, extension.parent, user_of(python.pid)
        build = self._builds[key] = self._builds.get(key) or self._start(python, extension.parent)
        if isinstance(build, dict):
            return build
        if build.poll() is None:
            return None
        output, errors = build.communicate()
        failure = {"pytorch": f"building its probe failed: {errors.strip().rpartition(chr(10))[2]}"}
        built = self._builds[key] = json.loads(output) if build.returncode == 0 else failure
        if python.command is None:
            built["frames"] = "no `python` command goes with the library that it embeds"
        return built

    def _start(self, python: Interpreter, torch: Path) -> subprocess.Popen[str] | dict[str, str]:
        """It goes on if optap is interrupted, so that the next attempt finds the probes built."""
        options = as_its_user(python.pid)
        options["env"] = {
            "PATH": os.environ.get("PATH", os.defpath),
            **options.get("env", os.environ),
            **self._settings,
        }
        command = [python.command or sys.executable, "-IS", "-c", _MAIN, torch]
        try:
            pipe = subprocess.PIPE
            return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True, **options)
        except OSError as error:
            return {"pytorch": f"its Python cannot be run: {describe(error)}"}
