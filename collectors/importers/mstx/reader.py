"""Hands each line of a file to the recorder, as the report of one process."""

from __future__ import annotations

import difflib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.limits import check_blank_lines
from optap.collectors.importers.mstx.host_calls import HostCalls
from optap.collectors.importers.mstx.structs import pack, whole_number
from optap.errors import OptapError
from optap.hardware.identity import resolve
from optap.records import DEVICES, Batch
from optap.sanitizer import interfaces as mstx
from optap.sanitizer.interfaces import Site
from optap.sanitizer.recorder import ReportRecorder
from optap.util import text

_LONGEST_LINE = 1 << 20
_BATCH_ROWS, _BATCH_CHARACTERS = 1 << 15, 16 << 20
_MOST_DEVICES = 4096
_DEFAULT_CHIP = "Ascend910B2"
_OPEN = 1  # a device runs one launch at a time
_FIRST_IMPLIED_GROUP = 1 << 31  # far from the numbers that a file would give


class MstxReader:
    def __init__(self, path: Path, rank: int, context: ImportContext) -> None:
        self._path, self._rank, self._context = path, rank, context
        self._own_name = text.valid(str(path.absolute()))
        self._recorder, self._host_calls = ReportRecorder(), HostCalls()
        self._devices: dict[int, int] = {}
        self._summaries: list[Batch] = []
        self._blocks: dict[int, int] = {}  # of each device's open launch
        self._groups: dict[int, int] = {}  # of each open launch that named none
        self._members: list[set[int]] = []  # the devices of each such group

    def read(self) -> Iterator[Batch]:
        decode, last_filled, characters = msgspec.json.Decoder().decode, 0, 0
        with self._context.open(self._path) as stream:
            lines = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "backslashreplace")
            for number, line in enumerate(iter(lambda: lines.readline(_LONGEST_LINE), ""), 1):
                try:
                    if len(line) == _LONGEST_LINE:
                        raise ValueError(f"a line may have at most {_LONGEST_LINE:,} characters")
                    if line.lstrip().startswith("["):
                        raise ValueError("give one object on each line, not a JSON array")
                    if not line.isspace():
                        self._take(decode(line), last_filled := number)
                    check_blank_lines(number - last_filled)
                except (ValueError, RecursionError, msgspec.MsgspecError) as error:
                    cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
                    raise OptapError(f"{self._path}, line {number}: {cause}") from None
                characters += len(line)
                if len(self._recorder) >= _BATCH_ROWS or characters > _BATCH_CHARACTERS:
                    characters = 0
                    yield from self._batches()
        if not self._devices:
            raise OptapError(f"{self._path} holds no kernel records")
        for device in [] if self._context.truncated else list(self._blocks):
            self._end_launch(device)
        yield from self._batches()

    def _batches(self) -> Iterator[Batch]:
        summaries, self._summaries = self._summaries, []
        yield from summaries
        yield from self._host_calls.take(self._rank)
        yield self._recorder.take(self._rank)

    def _take(self, fields: Any, number: int) -> None:
        if not isinstance(fields, dict) or not isinstance(kind := fields.pop("kind", None), str):
            raise ValueError('each line must be an object with a "kind"')
        if None in fields.values():
            fields = {name: value for name, value in fields.items() if value is not None}
        ordinal = _number(fields, "device", 24)
        if kind == "device":
            self._declare(ordinal, fields)
            return
        if ordinal not in self._devices:
            self._declare(ordinal, {})
        file, line = fields.pop("file", None), _number(fields, "line", 32)
        if file is None and not line:
            file, line = self._own_name, number
        elif not isinstance(file, str | None):
            raise ValueError("file must be text")
        site = Site(self._devices[ordinal], _OPEN, _number(fields, "block", 32), file, line, _number(fields, "pc", 64))
        if kind == "raw":
            self._report(site, *_raw(fields))
        elif interface := mstx.BY_KIND.get(kind):
            if interface is mstx.KERNEL_BEGIN and "group" not in fields:
                self._begin_beside_others(site, fields)
            else:
                self._report(site, interface.id, interface.size, pack(interface, fields))
        else:
            close = difflib.get_close_matches(kind[:60].lower(), [*mstx.BY_KIND, "device", "raw"], 1)
            raise ValueError(
                f"no kind of record is named {kind[:60]!r}{f': did you mean {close[0]}?' if close else ''}"
            )

    def _begin_beside_others(self, site: Site, fields: dict[str, Any]) -> None:
        """Launches that are open at once on different devices run together, or their races would go unseen."""
        joinable = (group for group in self._groups.values() if site.device not in self._members[group])
        if (group := min(joinable, default=len(self._members))) == len(self._members):
            self._members.append(set())
        begin = pack(mstx.KERNEL_BEGIN, fields | {"group": _FIRST_IMPLIED_GROUP + group})
        self._report(site, mstx.KERNEL_BEGIN.id, len(begin), begin)
        self._members[group].add(site.device)
        self._groups[site.device] = group

    def _report(self, site: Site, interface_id: int, length: int, buffer: bytes | None) -> None:
        interface = mstx.BY_ID.get(interface_id)
        is_whole = interface and buffer and length == len(buffer) == interface.size
        if interface in mstx.FROM_THE_HOST and buffer and is_whole:
            self._host_calls.add(site, interface, buffer)
        elif interface is mstx.KERNEL_BEGIN and buffer and is_whole:
            self._end_launch(site.device)
            self._blocks[site.device] = interface.unpack(buffer)["cores"]
        elif interface and interface is not mstx.KERNEL_BEGIN and interface not in mstx.FROM_THE_HOST:
            if site.device not in self._blocks:
                raise ValueError(f"{interface.kind} is outside any kernel: put a kernel_begin for its device before it")
            if interface is mstx.KERNEL_END:
                del self._blocks[site.device]
                self._groups.pop(site.device, None)
            elif site.block >= (blocks := self._blocks[site.device]):
                raise ValueError(f"there is no block {site.block} in a launch on {text.plural(blocks, 'core')}")
        self._recorder.report(site, interface_id, length, buffer)

    def _end_launch(self, device: int) -> None:
        self._groups.pop(device, None)
        if self._blocks.pop(device, None) is not None:
            self._recorder.report(Site(device, _OPEN), mstx.KERNEL_END.id, 0, None)

    def _declare(self, ordinal: int, fields: dict[str, Any]) -> None:
        name = fields.pop("name", _DEFAULT_CHIP)
        if fields or not isinstance(name, str) or (identity := resolve(name)).family == name:
            raise ValueError(f"a device has only its number and the name of an Ascend chip, such as {_DEFAULT_CHIP}")
        if ordinal in self._devices:
            raise ValueError(f"device {ordinal} must be named once, before its other records")
        if len(self._devices) == _MOST_DEVICES:
            raise ValueError(f"a file may have at most {_MOST_DEVICES:,} devices")
        self._devices[ordinal] = device = self._context.new_device()
        place = {"host": "", "runtime": "ascend", "simulated": False, "rank_id": self._rank, "pid": 0}
        self._summaries.append(DEVICES.batch(1, device=device, ordinal=ordinal, **place, **identity.columns))


def _number(fields: dict[str, Any], name: str, bits: int) -> int:
    given = fields.pop(name, 0)
    if (number := given if type(given) is int else whole_number(given)) is None or number >> bits:
        raise ValueError(f"{name} must be a whole number from 0 to {2**bits - 1}, not {repr(given)[:60]}")
    return number


def _raw(fields: dict[str, Any]) -> tuple[int, int, bytes | None]:
    if "id" not in fields or fields.keys() - {"id", "hex", "length"}:
        raise ValueError("raw needs an id, and may also have hex and length")
    try:
        buffer = bytes.fromhex(fields["hex"]) if "hex" in fields else None
    except (TypeError, ValueError):
        raise ValueError("hex must be text with two hexadecimal digits for each byte") from None
    fields.setdefault("length", len(buffer or b""))
    return _number(fields, "id", 32), _number(fields, "length", 32), buffer
