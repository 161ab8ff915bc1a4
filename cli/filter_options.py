"""The options that narrow a session, for the commands that read one."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from optap.errors import OptapError
from optap.sinks.terminal.messages import say

if TYPE_CHECKING:
    from optap.session import Session

_MAX_NUMBERS = 1_000_000
_NAMES_SHOWN = 8
_SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_MOMENT = r"(?:([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+) ?(s|ms|us)?)?"


class FilterOptions(NamedTuple):
    steps: tuple[int, ...] | None
    ranks: tuple[int, ...] | None
    devices: tuple[int | str, ...] | None  # numbers of the `device` column, or names such as GPU 0
    time: tuple[float | None, float | None] | None
    ranges: tuple[str, ...] | None

    def load(self, path: Path) -> Session:
        """Refuses an option that matches nothing, since an empty result would look like an answer."""
        from optap.session import load
        from optap.sinks.terminal.caveats import saying_warnings

        whole = load(path)
        chosen: dict[str, Any] = self._asdict() | {"devices": self.devices and _device_numbers(whole, self.devices)}
        for option, wanted in chosen.items():
            if wanted is not None and (known := _instead(whole, option, wanted)):
                asked = "nothing in the time" if option == "time" else f"none of the {option}"
                raise OptapError(f"the session has {asked} asked for: {known}")
        with saying_warnings():
            return whole.narrow(**chosen)


def filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command one argument, `chosen`."""

    @click.option("--steps", callback=_numbers, metavar="LIST", help="Only these steps, such as 3,10-12.")
    @click.option("--ranks", callback=_numbers, metavar="LIST", help="Only these ranks.")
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
            raise click.BadParameter(f"{item!r} is not a number or a rising range, as in 3,10-12")
        if len(numbers) + len(span) > _MAX_NUMBERS:
            raise click.BadParameter(f"it lists more than {_MAX_NUMBERS:,} numbers")
        numbers += span
    return tuple(numbers)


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


def _device_numbers(whole: Session, wanted: tuple[int | str, ...]) -> tuple[int, ...]:
    """Says what a bare number stands for, if it could be taken for the program's own."""
    from optap.hardware.device_names import device_name, device_names

    rows, asked = whole.devices.to_dict("records"), set(wanted)
    names = device_names(rows)
    for row in rows:
        if row["device"] in asked and (row["runtime"] == "host" or row["device"] != row["ordinal"]):
            meaning = f"--devices {row['device']} is {names[row['device']]}"
            say(f"{meaning}: for the program's own numbers, write gpu0 or npu0")
            break
    numbers = [it for it in wanted if isinstance(it, int)]
    numbers += [row["device"] for row in rows if device_name(row).lower() in asked]
    if not numbers:
        known = ", ".join(list(dict.fromkeys(map(device_name, rows)))[:_NAMES_SHOWN]) or "no devices"
        raise OptapError(f"the session has none of the devices asked for: it has {known}")
    return tuple(numbers)


def _time_range(
    _context: click.Context, _option: click.Parameter, given: str | None
) -> tuple[float, float | None] | None:
    if given is None:
        return None
    if found := re.fullmatch(f"{_MOMENT}-{_MOMENT}", given.strip()):
        first, first_unit, last, last_unit = found.groups()
        start = float(first or 0) * _SECONDS_IN[first_unit or last_unit or "s"]
        end = float(last) * _SECONDS_IN[last_unit or first_unit or "s"] if last else None
        if (first or last) and (end is None or start < end):
            return start, end
    raise click.BadParameter(f"{given!r} is not a rising stretch of time, as in 1.5-2s or 300ms-")


def _instead(whole: Session, option: str, wanted: Any) -> str | None:
    """What the session has, if none of it is wanted."""
    from optap.frameworks.ops import unnumbered
    from optap.query.excerpts import event_stats
    from optap.query.range_names import nearest
    from optap.records import DEVICES, RANGES, STEPS
    from optap.util.text import format_duration

    query = whole.query
    if option == "time":
        length_ns = event_stats(query).last_ns - query.origin_ns
        return f"it lasts {format_duration(length_ns)}" if wanted[0] * 1e9 > length_ns else None
    sources = {"steps": (STEPS, "step"), "ranks": (DEVICES, "rank_id"), "devices": (DEVICES, "device")}
    frame, column = sources.get(option, (RANGES, "name"))
    known = query.values(frame, column)
    names = sorted({*map(unnumbered, known)}) if frame is RANGES else []
    if {*known, *names}.intersection(wanted):
        return None
    if names:
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        listed = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN])
        return f"it has {listed}{more}; the nearest to {wanted[0][:60]!r} is {nearest(wanted[0], names)!r}"
    return f"its {option} run from {min(known)} to {max(known)}" if known else f"it has no {option}"
