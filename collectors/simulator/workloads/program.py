"""One step of a workload on one device, as the ops, runtime calls, device tasks and allocations that make it up."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optap.collectors.simulator.model.costing import CostModel, Kernel
from optap.collectors.simulator.model.coverage import ModelCoverage
from optap.collectors.simulator.model.launchers import would_launch
from optap.collectors.simulator.model.op_work import is_modelled
from optap.collectors.simulator.model.work import collective_kind
from optap.collectors.simulator.workloads.files import Sizes, Workload, WorkloadOp
from optap.errors import OptapError
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, values_matter
from optap.frameworks.tensors import OpArguments, dtype_bytes, total_bytes
from optap.hardware.catalog import DeviceModel

_MOST_OPS = 100_000
_COLLECTIVE_STREAM = 1
_BLOCK_BYTES = 512


class StepTask(NamedTuple):
    kernel: Kernel
    stream: int
    op: int


class Call(NamedTuple):
    """It launches a task, or records or waits for an event on a stream, or else waits for the device."""

    verb: str
    op: int
    stream: int = 0
    task: int = -1


class Op(NamedTuple):
    """One with no name only groups calls that are made outside any op."""

    name: str | None
    calls: range
    inputs: tuple[str | None, str | None, str | None] = (None, None, None)


class Allocation(NamedTuple):
    op: int
    freed_by: int
    bytes: int


class Range(NamedTuple):
    name: str
    first: int
    last: int


@dataclass
class StepProgram:
    """Its items refer to each other by position."""

    device: DeviceModel
    resident_bytes: int
    ops: list[Op] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    tasks: list[StepTask] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    ranges: list[Range] = field(default_factory=list)
    coverage: ModelCoverage = field(default_factory=lambda: ModelCoverage("the launches"))

    @property
    def records(self) -> int:
        return len(self.ops) + len(self.calls) + len(self.tasks) + 2 * len(self.allocations) + len(self.ranges) + 1


def compile_step(workload: Workload, device: DeviceModel, ranks: int) -> StepProgram:
    return _Compiler(workload, device, ranks).program


def _refuse_mistake(op: str, shapes: str) -> None:
    """For an op that could not be costed, unless it simply has no cost model."""
    if "::" not in op and is_modelled(f"aten::{op}"):
        raise OptapError(f"no op is named {op}: did you mean aten::{op}?")
    if is_modelled(op):
        form = 'give all its `args` in PyTorch\'s order, with each tensor as text, such as "8, 16"'
        raise OptapError(f"{op} cannot take the shapes {shapes[:200]}: {form}")
    if has_role(op, Role.BUILT_IN) and not would_launch(op):
        raise OptapError(f"{op} has no kernel of its own: name the op that it calls, such as aten::addmm for a linear")


class _Compiler:
    def __init__(self, workload: Workload, device: DeviceModel, ranks: int) -> None:
        self._model, self._ranks = CostModel(device), ranks
        self._dtype = workload.dtype or ("bfloat16" if "bfloat16" in device.tflops else "float16")
        self._size = Sizes({"ranks": ranks, **workload.sizes})
        self._outputs: list[tuple[int, int, bool]] = []
        self.program = program = StepProgram(device, self._size(workload.resident_bytes))
        if sum(self._size(block.repeat) * max(1, len(block.ops)) for block in workload.step) > _MOST_OPS:
            raise OptapError(f"a step may have at most {_MOST_OPS:,} ops")
        for block in workload.step:
            first = len(program.ops)
            entries = [(entry, self._inputs(entry)) for entry in block.ops]
            for entry, inputs in entries * self._size(block.repeat):
                self._add(entry, inputs)
            if block.range and len(program.ops) > first:
                if program.ranges and (program.ranges[-1].name, program.ranges[-1].last) == (block.range, first - 1):
                    first = program.ranges.pop().first
                program.ranges.append(Range(block.range, first, len(program.ops) - 1))
        self._add_op(None, [("DeviceSynchronize", 0, None)])
        end = len(program.ops) - 1
        # An output that is not kept lives until the next one has been made from it.
        for (op, size, keep), (reader, *_) in zip(self._outputs, [*self._outputs[1:], (end,)], strict=False):
            program.allocations.append(Allocation(op, end if keep else reader, -(-size // _BLOCK_BYTES) * _BLOCK_BYTES))

    def _add(self, entry: WorkloadOp, inputs: tuple[str, str, str | None]) -> None:
        stream, coverage = entry.stream or 0, self.program.coverage
        if entry.wait is not None:
            if any(task.stream == entry.wait for task in reversed(self.program.tasks)):
                self._add_op(None, [("EventRecord", entry.wait, None), ("StreamWaitEvent", stream, None)])
        elif entry.copy:
            copy = self._model.of_transfer(entry.copy, self._bytes(entry, inputs))
            blocks = [("StreamSynchronize", stream, None)] if entry.copy == "device_to_host" else []
            self._add_op("aten::copy_", [("MemcpyAsync", stream, copy), *blocks], inputs)
        elif entry.op and has_role(entry.op, Role.COLLECTIVE_CALL) and (kind := collective_kind(entry.op)):
            if self._ranks > 1:
                kernel = self._model.of_collective(kind, self._bytes(entry, inputs), self._ranks)
                stream = _COLLECTIVE_STREAM if entry.stream is None else entry.stream
                waits = [("EventRecord", 0, None), ("StreamWaitEvent", stream, None)] if stream else []
                self._add_op(entry.op, [*waits, ("LaunchKernel", stream, kernel)], inputs)
                coverage.modelled += 1
        elif entry.op:
            kernels = self._model.of_op(entry.op, *inputs)
            if kernels is None and not has_role(entry.op, Role.NO_DATA):
                _refuse_mistake(entry.op, inputs[0])
                coverage.add_unmodelled([(entry.op, 1)])
            coverage.modelled += bool(kernels)
            if size := sum(kernel.allocates for kernel in kernels or ()):
                self._outputs.append((len(self.program.ops), size, entry.keep))
            self._add_op(entry.op, [("LaunchKernel", stream, kernel) for kernel in kernels or ()], inputs)

    def _add_op(
        self,
        name: str | None,
        calls: list[tuple[str, int, Kernel | None]],
        inputs: tuple[str | None, str | None, str | None] = (None, None, None),
    ) -> None:
        program = self.program
        op, first = len(program.ops), len(program.calls)
        for verb, stream, kernel in calls:
            program.calls.append(Call(verb, op, stream, len(program.tasks) if kernel else -1))
            if kernel:
                program.tasks.append(StepTask(kernel, stream, op))
        program.ops.append(Op(name, range(first, len(program.calls)), inputs))

    @staticmethod
    def _bytes(entry: WorkloadOp, inputs: tuple[str, str, str | None]) -> int:
        size = total_bytes(OpArguments(*inputs).tensors())
        if size >= 2**62 or not (size or "barrier" in (entry.op or "")):
            raise OptapError(f"{entry.op or 'a copy'} needs a tensor of a possible size in `args`")
        return size

    def _inputs(self, entry: WorkloadOp) -> tuple[str, str, str | None]:
        """As the PyTorch probe spells them."""
        spelled = [self._argument(argument) for argument in entry.args]
        shapes, dtypes, values = ([each[part] for each in spelled] for part in range(3))
        return json.dumps(shapes), json.dumps(dtypes), json.dumps(values) if values_matter(entry.op or "") else None

    def _argument(self, argument: Any) -> tuple[Any, str, Any]:
        if isinstance(argument, list):
            return [], "ScalarList", [item if isinstance(item, bool) else self._size(item) for item in argument]
        if not isinstance(argument, str):
            return [], "Scalar", None if isinstance(argument, float) else argument
        if not argument.strip():
            return [], "", None
        dtype, _, axes = argument.rpartition(":")
        dtype = dtype.strip() or self._dtype
        if not dtype_bytes(dtype):
            raise OptapError(f"{dtype[:80]!r} is not a dtype, such as float32, bfloat16 or int64")
        shapes = [[self._size(axis) for axis in part.split(",") if axis.strip()] for part in axes.split(";")]
        if len(shapes) == 1:
            return shapes[0], dtype, None
        return [shape for shape in shapes if shape], f"TensorList[{dtype}]", None
