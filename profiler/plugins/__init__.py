"""What a collector, an importer and a sink must do, and how they are found. Provisional: see docs/plugins.md."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from optap.errors import OptapError, OptapWarning, describe
from optap.util.text import valid

if TYPE_CHECKING:
    from optap.recording.duty import Duty
    from optap.records import Batch
    from optap.store.metadata import SessionInfo
    from optap.transport.health import Process


@dataclass(frozen=True)
class Options:
    """What the user asked to have recorded."""

    shapes: bool = True
    stacks: bool = False
    paused: bool = False  # record only for captures, and for the duty cycle if there is one
    duty: Duty | None = None
    simulate: str | None = None  # the device to put in place of the real ones
    sanitize: bool = False
    checks: Sequence[str] | None = None  # what to sanitize for; None is everything
    parent: int | None = None  # the process whose descendants are recorded; None is the collector's own


@dataclass
class Harvest:
    """What a collector has found since it was last asked."""

    batches: list[Batch] = field(default_factory=list)
    stuck: list[Batch] = field(default_factory=list)  # all ops, calls and ranges that have been open for long
    processes: list[Process] = field(default_factory=list)  # those just looked at; each end is told once
    paused: bool = False
    switched_ns: int = 0  # when `paused` last changed; zero if the source cannot pause
    more: bool = False  # ask again at once
    dropped: int = 0
    invalid: int = 0
    unrecorded: int = 0  # processes that ran PyTorch or a device runtime unseen; `warnings` names them
    warnings: list[str] = field(default_factory=list)  # shown, and kept in the session
    notices: list[str] = field(default_factory=list)  # only shown
    checks: tuple[str, ...] = ()  # the sanitizer's checks that the records are kept for
    interrupted: bool = False  # a process died in the middle of its work
    world_size: int = 0  # how many ranks the job has, recorded or not; zero if unknown
    silence: str | None = None  # why it found nothing; a warning, unless another source found something


class Source(Protocol):
    def collect(self, final: bool) -> Harvest:
        """Called on a worker thread many times a second. After `final`, called until `more` is false."""


@runtime_checkable
class Pausable(Protocol):
    """A source that `optap capture` can switch on."""

    can_pause: bool

    def record_for(self, seconds: float) -> None:
        """Zero pauses it again. Called on another thread than `collect`."""

    def is_at_rest(self) -> bool:
        """Whether it is paused and expects no more records. It is then collected only once a second."""


class Collector(Source, Protocol):
    """Records a program. Registered under ``optap.collectors``. A subclass needs only `collect`."""

    def __init__(self, options: Options) -> None:
        pass

    def prepare(self, environment: MutableMapping[str, str]) -> None:
        """Edits the environment that the program is about to get."""

    @staticmethod
    def attach(options: Options) -> AbstractContextManager[object]:
        """Records the calling process, which was already running when it got that environment."""
        return nullcontext()

    def close(self) -> None:
        """May be called twice."""


class Importer(Protocol):
    """Reads other tools' files. Registered under ``optap.importers``."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises OptapError unless it can read them."""

    @staticmethod
    def recognizes(paths: Sequence[Path]) -> bool: ...

    def harvests(self) -> Iterator[Harvest]: ...


class Sink(Protocol):
    """Receives a session. Registered under ``optap.sinks``, and built with the session's directory."""

    def commit(self, batches: list[Batch], info: SessionInfo) -> None:
        """Takes all of the batches, or raises and takes none."""

    def close(self) -> None: ...


FAILURES = (Exception, SystemExit)  # of another package's code


def collectors() -> list[type[Collector]]:
    from optap.plugins.guard import guarded

    entries = enumerate(_entries("optap.collectors").items())
    return [entry.load() if _is_ours(entry) else guarded(name, entry, place) for place, (name, entry) in entries]


def importer(paths: Sequence[Path]) -> Importer:
    """Ours is asked last. It takes whatever is left, and says why it cannot read that."""
    for name, entry in reversed(_entries("optap.importers").items()):
        try:
            candidate: type[Importer] = entry.load()
            is_chosen = candidate.recognizes(paths)
        except FAILURES as error:
            warnings.warn(f"the {name} importer failed and is passed over: {blame(error)}", OptapWarning, 1)
            continue
        if is_chosen:
            return candidate(paths)
    raise OptapError(f"no importer reads {paths[0]}")


def sinks() -> dict[str, Callable[[Path], Sink]]:
    """Each is imported when it is opened, so that a broken package fails as a broken sink does."""
    return {name: functools.partial(_open_sink, entry) for name, entry in _entries("optap.sinks").items()}


def of_other_packages() -> dict[str, EntryPoint]:
    """By titles such as "toy collector"."""
    entries = (
        (kind, *named) for kind in ("collector", "sink", "importer") for named in _entries(f"optap.{kind}s").items()
    )
    return {f"{name} {kind}": entry for kind, name, entry in entries if not _is_ours(entry)}


def blame(error: BaseException) -> str:
    """A plugin's error, with the last line that ran of the package which optap called."""
    import traceback

    culprit = place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == culprit or not (culprit or package == "optap" or package in sys.stdlib_module_names):
            culprit, place = package, f" ({type(error).__name__} at {frame.f_code.co_filename}:{line})"
    return valid(describe(error) + place)


def _open_sink(entry: EntryPoint, directory: Path) -> Sink:
    sink: Sink = entry.load()(directory)
    return sink


@functools.cache
def _installed() -> Any:
    """Read once: it opens a file for every package in the environment."""
    installed = entry_points()
    if not any(map(_is_ours, installed.select(group="optap.collectors"))):
        raise OptapError("optap's entry points were not found: install it with pip")
    return installed


def _entries(group: str) -> dict[str, EntryPoint]:
    """Ours come first, so that no other package can take the name of one."""
    found: dict[str, EntryPoint] = {}
    for entry in sorted(_installed().select(group=group), key=_is_ours, reverse=True):
        found[f"{entry.module}.{entry.name}" if entry.name in found else entry.name] = entry
    return found


def _is_ours(entry: EntryPoint) -> bool:
    return entry.module.startswith("optap.")
