"""Builds the `optap` command from cli/launcher.c, which says why. The rest of the build is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel

from distutils.command.build_scripts import build_scripts  # isort: skip - setuptools provides it


class BuildCommand(build_scripts):
    def run(self) -> None:
        command = Path(self.build_dir, "optap")
        command.parent.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        if sys.platform == "linux":
            for linking in (["-static"], []):  # static, it also runs where glibc is older
                with suppress(OSError, subprocess.CalledProcessError):
                    subprocess.run([*compiler, "-Os", "-s", *linking, "-o", command, *self.scripts], check=True)
                    return
        # Such a machine cannot build the probes either, and only reads sessions.
        command.write_text("#!python\nfrom optap.cli.main import main\n\nmain()\n")
        command.chmod(0o755)


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", self.plat_name.replace("-", "_").replace(".", "_")


setup(scripts=["cli/launcher.c"], cmdclass={"build_scripts": BuildCommand, "bdist_wheel": PlatformWheel})
