"""The options that choose a part of a session, for the commands that read one."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from optap.sinks.terminal.messages import say

if TYPE_CHECKING:
    from optap.session import Session

_MAX_NUMBERS = 1_000_000
_SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_MOMENT = r"(?:([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+) ?(s|ms|us)?)?"


class FilterOptions(NamedTuple):
    steps: tuple[int, ...] | None
    ranks: tuple[int, ...] | None
    devices: tuple[int | str, ...] | None  # numbers of the `device` column, or names such as GPU 0
    time: tuple[float | None, float | None] | None
    ranges: tuple[str, ...] | None

    @contextmanager
    def reading(self, path: Path) -> Iterator[Session]:
        """Tells of a hang at once. After the block's own output, says what else a reader must know.

        Refuses an option that matches nothing, since an empty result would look like an answer.
        """
        from optap.monitor.hangs import diagnose_stored
        from optap.query.selection import ambiguous_device, device_numbers, require_matches
        from optap.session import load
        from optap.sinks.terminal.caveats import say_caveats, say_hang, saying_warnings

        whole, chosen = load(path), self._asdict()
        if self.devices:
            if remark := ambiguous_device(whole.query, self.devices):
                say(remark)
            chosen["devices"] = device_numbers(whole.query, self.devices)
        require_matches(whole.query, chosen)
        with saying_warnings():
            session = whole.narrow(**chosen)
        say_hang(diagnose_stored(whole.query.info))
        with saying_warnings():
            yield session
        say_caveats(session.query)


def filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command one argument, `chosen`."""

    @steps_option
    @ranks_option
    @click.option("--devices", callback=_devices, metavar="LIST", help="Only these devices, such as gpu0-3 or cpu.")
    @click.option(
        "--time", callback=_time_range, metavar="FROM-TO", help="Only this time after the first record: 1.5-2s, 300ms-."
    )
    @click.option(
        "--range",
        "ranges",
        multiple=True,
        callback=lambda _context, _option, names: names or None,
        metavar="NAME",
        help="Only what ran inside ranges of this name. May be repeated.",
    )
    @functools.wraps(command)
    def with_filter(**arguments: Any) -> Any:
        chosen = FilterOptions(*map(arguments.pop, FilterOptions._fields))
        return command(chosen=chosen, **arguments)

    return with_filter


def _numbers(_context: click.Context, _option: click.Parameter, given: str | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    numbers: list[int] = []
    for item in given.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise click.BadParameter(f"{item!r} is not a number or a range from low to high, such as 3 or 10-12")
        if len(numbers) + len(span) > _MAX_NUMBERS:
            raise click.BadParameter(f"it lists more than {_MAX_NUMBERS:,} numbers")
        numbers += span
    return tuple(numbers)


steps_option = click.option("--steps", callback=_numbers, metavar="LIST", help="Only these steps, such as 3,10-12.")
ranks_option = click.option("--ranks", callback=_numbers, metavar="LIST", help="Only these ranks.")


def _devices(context: click.Context, option: click.Parameter, given: str | None) -> tuple[int | str, ...] | None:
    if given is None:
        return None
    devices: list[int | str] = []
    for item in given.lower().split(","):
        if item.strip() == "cpu":
            devices.append("cpu")
        elif found := re.fullmatch(r"(gpu|cuda|npu|opencl|device)[ :]?(.+)", item.strip()):
            devices += (f"{found[1].replace('cuda', 'gpu')} {it}" for it in _numbers(context, option, found[2]) or ())
        else:
            devices += _numbers(context, option, item) or ()
        if len(devices) > _MAX_NUMBERS:
            raise click.BadParameter(f"it lists more than {_MAX_NUMBERS:,} numbers")
    return tuple(devices)


def _time_range(
    _context: click.Context, _option: click.Parameter, given: str | None
) -> tuple[float, float | None] | None:
    if given is None:
        return None
    if found := re.fullmatch(f"{_MOMENT}-{_MOMENT}", given.strip()):
        first, first_unit, last, last_unit = found.groups()
        start = float(first or 0) * _SECONDS_IN[first_unit or last_unit or "s"]
        end = float(last) * _SECONDS_IN[last_unit or first_unit or "s"] if last else None
        if end is not None and end <= start:
            raise click.BadParameter(f"in {given!r}, the end must come after the start")
        if first or last:
            return start, end
    raise click.BadParameter(f"{given!r} is not a time range, such as 1.5-2s or 300ms-")
