"""Builds native libraries on first use, and keeps them in the user's cache.

Also runs inside the profiled program's Python, so it needs only the standard library of 3.9.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from . import cache
from .settings import built_ahead

CORE_FOLDER = Path(__file__).parent
CORE_VARIABLE = "OPTAP_PROBE_CORE"  # optap.markers spells it too, since neither may import the other
CARRIED_VARIABLE = "OPTAP_CARRIED"  # see hijack/watcher/settings.c

# nodelete: a runtime may unload its tools while their threads and exit handlers remain.
_FLAGS = ["-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-pthread", "-Wl,-z,nodelete"]
_WARNINGS_AS_ERRORS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
_COMPILERS = {"C": ("CC", "cc", "gcc", "clang"), "C++": ("CXX", "c++", "g++", "clang++")}
_TIMEOUT_S = 600


class BuildError(Exception):
    """The message is one line and names the cause."""


def build_core(before_compiling: Callable[[], object] = lambda: None) -> Path:
    return build_library("core", sorted(CORE_FOLDER.glob("*.c")), ["-ldl"], before_compiling=before_compiling)


def build_library(
    name: str,
    sources: Sequence[Path],
    flags: Sequence[str] = (),
    *,
    depends_on: str = "",
    before_compiling: Callable[[], object] = lambda: None,
) -> Path:
    """Compiles unless the cache has a build of these sources, their neighbouring headers, flags and `depends_on`."""
    if built_ahead:
        found = built_ahead.get(name, f"`optap attach` does not build the {name} probe: use `optap run`")
        if not found.startswith("/"):  # it is the reason why there is none
            raise BuildError(found)
        return Path(found)
    language = "C++" if any(source.suffix == ".cpp" for source in sources) else "C"
    arguments = [*_FLAGS, *(["-std=gnu11"] if language == "C" else []), *flags]
    if os.environ.get("OPTAP_WERROR"):
        arguments += _WARNINGS_AS_ERRORS
    folders = {CORE_FOLDER, CORE_FOLDER.parent / "hijack", *(source.parent for source in sources)}
    files = [*sources, *sorted(header for folder in folders for header in folder.glob("*.h*"))]
    chosen_compiler = os.environ.get(_COMPILERS[language][0], "")
    # The cache may sit in a home directory that different machines share.
    key = hashlib.sha256(repr((arguments, depends_on, chosen_compiler, os.uname().machine, _libc_version())).encode())
    for file in files:
        key.update(file.read_bytes())
    try:
        library = _place_for(f"liboptap-{name}-{key.hexdigest()[:16]}.so")
        if library.exists():
            return library
        with cache.turn_to_build(library):
            if not library.exists():
                command = [*_find_compiler(language), f"-I{CORE_FOLDER}", *map(str, sources), *arguments]
                before_compiling()
                _compile(command, library)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"the compiler could not run: {error}") from None
    return library


def _place_for(name: str) -> Path:
    for folder in cache.folders():
        if os.access(folder / name, os.R_OK) or os.access(folder, os.W_OK):
            return folder / name
    raise BuildError(
        f"there is no folder for the probes: set {cache.CACHE_VARIABLE} to one that can be written, is not mounted "
        "noexec, and has no space, colon or $ in its path"
    )


def _libc_version() -> str | None:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        return None


def _find_compiler(language: str) -> list[str]:
    variable, *names = _COMPILERS[language]
    if chosen := shlex.split(os.environ.get(variable, "")):
        if shutil.which(chosen[0]):
            return chosen
        raise BuildError(f"the {language} compiler {chosen[0]!r}, named by {variable}, was not found")
    for name in names:
        if shutil.which(name):
            return [name]
    raise BuildError(f"no {language} compiler was found: install {names[1]}, or set {variable}")


def _compile(command: list[str], library: Path) -> None:
    draft, log = library.with_suffix(f".{secrets.token_hex(4)}.draft"), library.with_suffix(".log")
    # The compiler is no part of the program, and must not be hooked like one.
    environment = {name: value for name, value in os.environ.items() if name not in ("LD_PRELOAD", "LD_AUDIT")}
    environment = {"PATH": os.defpath, **environment, "OPTAP_RINGS": "", CARRIED_VARIABLE: ""}
    result = subprocess.run(
        [*command, "-o", str(draft)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        timeout=_TIMEOUT_S,
    )
    if result.returncode or not draft.exists():
        log.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + result.stdout)
        lines = result.stdout.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        raise BuildError(f"the compiler failed ({cause[:200]}); its output is in {log}")
    with draft.open("rb") as built:
        os.fsync(built.fileno())
    draft.chmod(0o755)  # the folder decides who may read it
    draft.replace(library)
