"""Sorts files into captures. A profiler's folder lists each kernel in up to four files, and only one may count."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from optap.collectors.importers.ascend.memory import memory_ordinals, memory_samples
from optap.collectors.importers.ascend.tasks import TaskReader
from optap.collectors.importers.ascend.timeline import Timeline
from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.parsing.runs import Run, assign_ranks
from optap.collectors.importers.parsing.tables import Table
from optap.errors import OptapError
from optap.records import Batch

_FRAMEWORK_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_DEVICE_FOLDER = re.compile(r"device_([0-9]{1,9})")
_RANK_FILE = re.compile(r"profiler_info_([0-9]{1,9})\.json")
_EXPORT_TIME = re.compile(r"_\d{14,}")
# What is left of a loose file's name without these tells one capture from another.
_VENDORS_WORDS = re.compile(
    r"kernel_details|trace_view|memory_record|op_statistic|api_statistic|step_trace_time|operator_details"
    r"|(op_summary|msprof)(_slice|_\d+)*|\.(csv|json|gz)"
)


class _Group(msgspec.Struct):
    global_ranks: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]] = []


class _Metadata(msgspec.Struct):
    parallel_group_info: dict[str, _Group] = {}


@dataclass
class Capture:
    root: Path
    rank: int = 0
    tables: list[Table] = field(default_factory=list)
    timelines: list[Path] = field(default_factory=list)


def captures(tables: Sequence[Table], timelines: Sequence[Path], context: ImportContext) -> list[Capture]:
    found: dict[tuple[Path, str], Capture] = {}
    files: list[Table | Path] = [*tables, *timelines]
    for file in files:
        root, label = _place(file.path if isinstance(file, Table) else file)
        capture = found.setdefault((root, label), Capture(root))
        if isinstance(file, Table):
            capture.tables.append(file)
        else:
            capture.timelines.append(file)
    ranks = assign_ranks([root / label for root, label in found], [_stated_rank(root) for root, _ in found], context)
    for capture, rank in zip(found.values(), ranks, strict=True):
        capture.rank = rank
        context.world_size = max(context.world_size, _stated_world_size(capture.root))
    return [found[key] for key in sorted(found)]


def read_capture(capture: Capture, context: ImportContext) -> Iterator[Batch]:
    """Kernels come from the tables, which have shapes and counters. The timeline adds the host's side and copies."""
    run = Run(context, "ascend", capture.rank)
    tasks = [table for table in capture.tables if table.kind == "tasks"]
    tasks = [table for table in tasks if _is_framework_output(table.path)] or tasks
    timeline = Timeline(run, _fullest(capture.timelines))
    yield from timeline.host_rows()

    memory = [table for table in capture.tables if table.kind == "memory"]
    # Only some files number the device, and the rows of the others must land on the same one.
    known = _folder_ordinals(capture.root) or timeline.ordinals or memory_ordinals(memory)
    ordinal = min(known) if len(known) == 1 else 0
    reader = TaskReader(run, timeline, several_files=len(tasks) > 1)
    for table in tasks:
        own_folder = _DEVICE_FOLDER.fullmatch(table.path.absolute().parent.parent.name)
        yield from reader.read(table, int(own_folder[1]) if own_folder else ordinal)
    if not timeline.has_steps:
        yield from reader.steps()
    if len(reader.ordinals) == 1:
        (ordinal,) = reader.ordinals
    yield from timeline.device_rows(ordinal, with_kernels=not reader.ordinals)
    for table in memory:
        try:
            yield from memory_samples(table, run, timeline.pid, ordinal if len(known) < 2 else None)
        except OptapError as error:
            if not (tasks or capture.timelines):
                raise
            context.warn(f"memory samples are left out: {error}")


def _place(path: Path) -> tuple[Path, str]:
    folder = path.absolute().parent
    if folder.name == _FRAMEWORK_OUTPUT:
        return folder.parent, ""
    if folder.name in ("summary", "timeline") and re.fullmatch(r"device_\d+|host", folder.parent.name):
        folder = folder.parent.parent
    elif folder.name == "mindstudio_profiler_output":
        folder = folder.parent
    elif not folder.name.startswith("PROF_"):
        return folder, "_".join(re.findall(r"[^\W_]+", _VENDORS_WORDS.sub("", path.name.lower())))
    outer = folder.parent
    is_framework = outer.name.endswith(("_ascend_pt", "_ascend_ms")) or (outer / _FRAMEWORK_OUTPUT).is_dir()
    return outer if is_framework else folder, ""


def _is_framework_output(path: Path) -> bool:
    return path.absolute().parent.name == _FRAMEWORK_OUTPUT


def _fullest(timelines: list[Path]) -> list[Path]:
    """The framework's timeline includes msprof's, and that includes the smaller ones. Each export repeats the last."""
    for prefix in ("trace_view", "msprof"):
        if chosen := [path for path in timelines if re.match(prefix + r"(?!_tx)", path.name.lower())]:
            timelines = chosen
            break
    newest = {(path.parent, _EXPORT_TIME.sub("", path.name.removesuffix(".gz"))): path for path in sorted(timelines)}
    return list(newest.values())


def _stated_rank(root: Path) -> int | None:
    ranks = [int(name[1]) for path in root.glob("*.json") if (name := _RANK_FILE.fullmatch(path.name))]
    return ranks[0] if len(ranks) == 1 else None


def _stated_world_size(root: Path) -> int:
    """From the process groups that torch_npu lists, one of which has every rank. Zero if it does not."""
    try:
        groups = msgspec.json.decode((root / "profiler_metadata.json").read_bytes(), type=_Metadata).parallel_group_info
    except (OSError, msgspec.DecodeError, RecursionError):
        return 0
    return 1 + max((rank for group in groups.values() for rank in group.global_ranks), default=-1)


def _folder_ordinals(root: Path) -> set[int]:
    folders = [*root.glob("device_*"), *root.glob("PROF_*/device_*")]
    return {int(name[1]) for folder in folders if (name := _DEVICE_FOLDER.fullmatch(folder.name))}
