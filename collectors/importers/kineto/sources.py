"""The file, line and module of each op, from the Python frames of a trace recorded `with_stack`."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from optap.collectors.importers.kineto.events import Gathered
from optap.collectors.importers.kineto.python_frames import FUNCTION, MODULE
from optap.collectors.importers.parsing.nesting import NONE, Nesting, Numbers, compacted, op_names_and_stacks, pick
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role
from optap.util.arrays import Flags, int_array, text_array


class Sources:
    def __init__(self, trace: Gathered, parents: Numbers) -> None:
        self._names = names = list(trace.frame_names)
        codes, threads, starts, durations = trace.frames.columns("name", "thread", "start", "duration")
        threads = np.array([trace.threads.get(thread, NONE) for thread in trace.frame_threads], np.int32)[threads]
        ops = trace.ops.columns("thread", "start", "duration")
        is_module = np.array([name.startswith(MODULE) for name in names], np.bool_)[codes]
        functions, modules = (Nesting(threads[own], starts[own], durations[own]) for own in (~is_module, is_module))
        origins = _origins(trace, parents)
        self._functions = pick(codes[~is_module], functions.enclosing(*ops))[origins]
        self._modules = modules.enclosing(*ops)[origins]
        self._module_parents, self._module_codes = modules.parents, codes[is_module]

    def columns(self, ops: slice) -> dict[str, Any]:
        used, codes = compacted(self._functions[ops])
        functions = [None if code == NONE else FUNCTION.fullmatch(self._names[code]) for code in used]
        lines = np.array([int(function["line"]) if function else 0 for function in functions], np.int64)[codes]
        _, stacks = op_names_and_stacks(self._modules[ops], self._module_parents, self._module_codes, self._names)
        calls = [[name.removeprefix(MODULE) for name in json.loads(stack)] for stack in stacks.dictionary.to_pylist()]
        modules = stacks.indices.fill_null(-1).to_numpy() + 1
        return {
            "file": text_array(codes, [function["file"] if function else None for function in functions]),
            "line": int_array(lines, lines > 0),
            "module": text_array(modules, [None, *map(_path, calls)]),
            "module_classes": text_array(modules, [None, *map(_classes, calls)]),
        }


def _path(modules: list[str]) -> str:
    """As in a live run, the outermost module's name is no part of the others'."""
    return ".".join(modules[1:] or modules)


def _classes(modules: list[str]) -> str:
    """The profiler numbers the modules of each class, as in Linear_3."""
    return ".".join(re.sub(r"_\d+$", "", name) for name in modules)


def _origins(trace: Gathered, parents: Numbers) -> Numbers:
    """For each op, itself, or the forward op that the backward op around it belongs to."""
    names, starts, sequences = trace.ops.columns("name", "start", "autograd_sequence")
    is_engine: Flags = np.array([has_role(name, Role.BACKWARD_TASK) for name in trace.names], np.bool_)[names]
    rows = np.arange(len(names))
    engine = np.where(is_engine, rows, parents)
    while (climbing := np.flatnonzero((engine != NONE) & ~is_engine[engine])).size:
        engine[climbing] = engine[engine[climbing]]
    # Ops that make no node share a number with the next that does.
    forward = np.flatnonzero((engine == NONE) & (sequences >= 0))
    forward = forward[np.lexsort((starts[forward], sequences[forward]))]
    wanted = pick(sequences, engine)
    found = pick(forward, np.searchsorted(sequences[forward], wanted, "right") - 1)
    return np.where((found != NONE) & (sequences[found] == wanted), found, rows)
