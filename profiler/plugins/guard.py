"""Keeps another package's collector from harming the program, the recording, or the other collectors' records."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import EntryPoint

from optap.errors import OptapWarning
from optap.plugins import FAILURES, Collector, Harvest, Options, blame


def guarded(name: str, entry: EntryPoint, place: int) -> type[Collector]:
    """`place` counts from 1, and sets the collector's ids apart from the others'."""

    class Guarded(Collector):
        """Is switched off, with a warning, when it raises."""

        def __init__(self, options: Options) -> None:
            self._inner: Collector | None = None
            self._warnings: list[str] = []
            with self._guard():
                self._inner = entry.load()(options)

        def prepare(self, environment: MutableMapping[str, str]) -> None:
            with self._guard():
                if (inner := self._inner) is not None:
                    inner.prepare(draft := dict(environment))  # so that one which fails halfway leaves no trace
                    edited = dict(_variable(*each) for each in draft.items() if environment.get(each[0]) != each[1])
                    for removed in environment.keys() - draft.keys():
                        del environment[removed]
                    environment.update(edited)

        @staticmethod
        @contextmanager
        def attach(options: Options) -> Iterator[None]:
            attach, stack = Collector.attach, ExitStack()
            with suppress(*FAILURES):  # the recording process has met the same failure, and tells of it
                attach = entry.load().attach
            with _warning_instead(f"the {name} collector could not attach"):
                stack.enter_context(attach(options))
            try:
                yield
            finally:  # it is not shown the program's exception, which it could swallow
                with _warning_instead(f"the {name} collector could not detach"):
                    stack.close()

        def collect(self, final: bool) -> Harvest:
            from optap.plugins.vetting import vetted  # brings in Arrow, which the program's start must not wait for

            with self._guard():
                if (inner := self._inner) is not None:
                    return vetted(inner.collect(final), place)
            told, self._warnings = self._warnings, []
            return Harvest(warnings=told)

        def close(self) -> None:
            inner, self._inner = self._inner, None
            with suppress(*FAILURES):  # its records are all in
                if inner is not None:
                    inner.close()

        @contextmanager
        def _guard(self) -> Iterator[None]:
            try:
                yield
            except FAILURES as error:
                self._warnings.append(f"the {name} collector failed and is switched off: {blame(error)}")
                self.close()

    return Guarded


def _variable(name: str, value: str | os.PathLike[str]) -> tuple[str, str]:
    """What exec would refuse would keep the program from starting."""
    if not isinstance(value, str | bytes | os.PathLike) or "=" in name or "\0" in name + os.fsdecode(value):
        raise ValueError(f"an environment cannot have {name!r} set to {value!r}")
    return name, os.fsdecode(value)


@contextmanager
def _warning_instead(what: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        warnings.warn(f"{what}: {blame(error)}", OptapWarning, stacklevel=1)
