"""The kernels that a device would run for an op: their engines, durations and columns."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from optap.collectors.simulator.ascend import dsa
from optap.collectors.simulator.model.op_work import op_work
from optap.collectors.simulator.model.task_work import task_work
from optap.collectors.simulator.model.timing import collective_ns, kernel_ns, transfer_ns
from optap.collectors.simulator.model.work import SIMPLE, KernelWork
from optap.frameworks.tensors import MalformedInputs, OpArguments, TensorSpec
from optap.hardware.catalog import DeviceModel
from optap.hardware.placement import Rule, find_rule
from optap.records import KERNELS, Batch
from optap.util.arrays import Integers, text_array

TENSOR_COLUMNS = ["input_shapes", "input_dtypes", "output_shapes", "output_dtypes"]

_CACHED = 1 << 14
_LONGEST_NS = 3600 * 10**9  # so that absurd shapes cannot overflow a clock
_COMBINED_CORES = ("910", "310P", "310B")  # their profiles call every core AI Core
_COLLECTIVES_LIBRARY = {"nvidia": "nccl", "amd": "rccl", "huawei": "hccl"}
_DISTRIBUTIONS = {op_type: distribution for distribution, op_type in dsa.OP_TYPES.items()}


class Kernel(NamedTuple):
    """Columns of the kernels frame, and `allocates`, `work` and `precision`."""

    name: str
    op_type: str
    engine: str
    duration_ns: int
    allocates: int = 0
    communication: bool = False
    bytes: int | None = None
    input_shapes: str | None = None
    input_dtypes: str | None = None
    output_shapes: str | None = None
    output_dtypes: str | None = None
    distribution: str | None = None
    random_dtype: str | None = None
    seed: int | None = None
    random_count: int | None = None
    work: KernelWork | None = None
    precision: str = ""


class CostModel:
    """Each method gives None for what has no cost model. `tf32` is PyTorch's allow_tf32 for matrix products."""

    def __init__(self, device: DeviceModel, *, tf32: bool = False) -> None:
        self.device, self._tf32 = device, tf32
        self._family = device.identity.family
        self.of_op = functools.lru_cache(_CACHED)(self._of_op)

    def _of_op(
        self, name: str, shapes: str | None, dtypes: str | None, values: str | None, tf32: bool | None = None
    ) -> tuple[Kernel, ...] | None:
        """`tf32` is whether this op may use it, where that is known."""
        if shapes is None or dtypes is None:
            return None
        dtypes = dtypes.replace('"TensorList"', '"TensorList[float32]"')  # PyTorch's own traces do not say
        try:
            work = op_work(name, shapes, dtypes, values)
        except MalformedInputs:
            return None
        if work is None:
            return None
        if not work.bytes:  # empty tensors need no kernel
            return ()
        base, first = name.rpartition("::")[2].strip("_"), _first_input(shapes, dtypes, work)
        if base == "native_dropout" and self.device.dsa_numbers_per_ns:  # the mask is a task of its own
            masking = work._replace(kind="elementwise", flops=SIMPLE * work.numbers)
            mask = self._place("dropout_mask", work._replace(allocates=0), find_rule("DSAGenBitMask"), first)
            kernels = [mask, self._place("dropout", masking, None, first)]
        else:
            kernels = [self._place(base, work, find_rule(name), first, tf32=tf32)]
        return tuple(kernel._replace(input_shapes=shapes, input_dtypes=dtypes) for kernel in kernels)

    def of_task(self, name: str, op_type: str, engine: str, *tensors: str | None) -> Kernel | None:
        """For a recorded Ascend task, with the shapes and dtypes of its inputs and then its outputs."""
        shapes, dtypes, output_shapes, output_dtypes = (text or "[]" for text in tensors)
        try:
            work = task_work(op_type, shapes, dtypes, output_shapes, output_dtypes)
        except MalformedInputs:
            return None
        if work is None:
            return None
        kernel = self._place(name, work, find_rule(op_type), _first_input(shapes, dtypes, work), engine)
        described: dict[str, Any] = dict(zip(TENSOR_COLUMNS, tensors, strict=True))
        return kernel._replace(name=name, op_type=op_type, **described)

    def of_fused(self, name: str, size: int, operations: int) -> Kernel:
        """For a compiler's kernel that moves `size` bytes and does so many elementwise operations."""
        work = KernelWork("fused", "float32", SIMPLE * operations, size)
        return self._place(name, work, None, TensorSpec([size], "uint8"))._replace(name=name)

    def of_transfer(self, direction: str, size: int, *, pageable: bool = False) -> Kernel:
        duration_ns = _whole_ns(transfer_ns(direction, size, self.device, pageable=pageable))
        return Kernel(direction, "transfer", "copy", duration_ns, bytes=size)

    def of_collective(self, kind: str, size: int, ranks: int, hosts: int | None = None) -> Kernel:
        name = f"{_COLLECTIVES_LIBRARY.get(self.device.vendor, 'nccl')}_{kind}"
        engine = "link" if self.device.vendor == "huawei" else "gpu"
        duration_ns = _whole_ns(collective_ns(kind, size, ranks, self.device, hosts))
        return Kernel(name, kind, engine, duration_ns, communication=True, bytes=size)

    def _place(
        self,
        name: str,
        work: KernelWork,
        rule: Rule | None,
        first: TensorSpec,
        seen_on: str | None = None,
        tf32: bool | None = None,
    ) -> Kernel:
        kernel = Kernel(f"{name}_{work.dtype}", work.kind, "gpu", 0, work.allocates)
        if self.device.vendor == "huawei":
            on_cubes = work.product is not None or self._family in _COMBINED_CORES
            usual = seen_on if seen_on == "ai_cpu" else "ai_core" if on_cubes else "ai_vector"
            kernel = kernel._replace(engine=usual)
            if rule and (engine := rule.engine(self._family, first.dtype, first.shape)):
                kernel = _by_rule(kernel, rule, engine, first, work)
        if tf32 is None:  # PyTorch allows it in cuDNN by default, as torch_npu does HF32 in convolutions
            in_cudnn = work.kind == "convolution" or work.variant == "cudnn"
            tf32 = self._tf32 or (in_cudnn and self.device.vendor != "amd")
        precision = "tf32" if tf32 and work.dtype == "float32" else work.dtype
        duration_ns = _whole_ns(kernel_ns(work, self.device, kernel.engine, precision))
        return kernel._replace(duration_ns=duration_ns, work=work, precision=precision)


def _whole_ns(duration_ns: float) -> int:
    return max(1, round(min(duration_ns, _LONGEST_NS)))


def kernel_batch(kernels: Sequence[Kernel], codes: Integers, **columns: Any) -> Batch:
    """A row for each code, which picks one of `kernels`."""
    described: dict[str, Any] = {"timing": "simulated"}
    for column in KERNELS.columns:
        if column.name in Kernel._fields and column.name not in columns:
            values = [getattr(kernel, column.name) for kernel in kernels]
            if column.type == "text":
                described[column.name] = text_array(codes, values)
            elif not column.nullable or any(value is not None for value in values):
                described[column.name] = pa.array(values, KERNELS.schema.field(column.name).type).take(codes)
    return KERNELS.batch(len(codes), **described, **columns)


def durations_of(kernels: Sequence[Kernel]) -> Integers:
    return np.array([kernel.duration_ns for kernel in kernels], np.int64)


def _first_input(shapes: str, dtypes: str, work: KernelWork) -> TensorSpec:
    try:
        return OpArguments(shapes, dtypes).tensors_at(0)[0]
    except (ValueError, TypeError, LookupError):
        return TensorSpec([work.bytes], work.dtype)


def _by_rule(kernel: Kernel, rule: Rule, engine: str, first: TensorSpec, work: KernelWork) -> Kernel:
    if engine == "dsa":
        distribution = _DISTRIBUTIONS[rule.op_type]
        if first.dtype not in dsa.DTYPES and distribution != "bitmask":  # the unit cannot draw such numbers
            return kernel
        dtype = first.dtype if first.dtype in dsa.DTYPES else "float32"  # a mask's is only that of its ratio
        # An op's seed is not recorded, so it goes by address, and is null.
        task = dsa.build(dsa.random_task(distribution, dtype, seed=None, count=work.numbers))
        columns: dict[str, Any] = dsa.describe(task.entry)
        kernel = kernel._replace(**columns)
    if output := rule.output:
        dtypes = json.dumps([output.dtype(first.dtype)])
        kernel = kernel._replace(output_shapes=json.dumps([output.shape]), output_dtypes=dtypes)
    return kernel._replace(op_type=rule.op_type, engine=engine)
