"""What a kernel has to do, on whichever device it runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optap.frameworks.costs import Cost
from optap.frameworks.tensors import OpArguments, TensorSpec, total_bytes

# Vector FLOPs per element, counting a whole multiply-add for each instruction.
SIMPLE, TRANSCENDENTAL, NORMALIZING, RANDOM = 4, 40, 70, 60
MASKED_KEYS = 64  # a causal mask skips only whole blocks, so this many keys are computed in vain


class Product(NamedTuple):
    """`batch` matrix products, each of m x k by k x n."""

    batch: int
    m: int
    n: int
    k: int


class KernelWork(NamedTuple):
    kind: str
    dtype: str
    flops: int
    bytes: int  # through memory, or for a collective this rank's input
    allocates: int = 0  # the bytes of its new outputs
    product: Product | None = None  # None keeps it off the matrix units
    indexed: int = 0  # elements whose addresses a GPU works out one by one, instead of loading vectors
    phases: int = 1  # parts that wait for each other, each as long as an empty kernel at least
    most_cores: int = 0  # where it cannot be split among any number
    numbers: int = 0  # random ones
    round_trips: int = 0  # to memory, that one thread makes in turn beyond the first
    channels: int = 0  # of a convolution's input, in each group
    variant: str = ""  # the library or method, where that matters: "efficient", "cudnn" or "winograd"


Formula = Callable[[OpArguments], KernelWork]


def counted(cost: Cost, arguments: OpArguments) -> KernelWork:
    allocates = max(0, cost.bytes - total_bytes(arguments.tensors()))
    return KernelWork(cost.kind, cost.dtype, cost.flops, cost.bytes, allocates)


def streaming(
    kind: str,
    read: Sequence[TensorSpec],
    written: Sequence[TensorSpec],
    per_element: int = SIMPLE,
    *,
    in_place: bool = False,
) -> KernelWork:
    """A kernel that passes over its tensors once. The largest decides its arithmetic."""
    largest = max([*read, *written], key=lambda tensor: tensor.elements)
    allocates = 0 if in_place else total_bytes(written)
    return KernelWork(kind, largest.dtype, per_element * largest.elements, total_bytes([*read, *written]), allocates)


def passes(
    kind: str, reads: int, writes: int, per_element: int = SIMPLE, *, indexed: float = 0, phases: int = 1, at: int = 0
) -> Formula:
    """For an op that reads and writes so many tensors the size of its argument `at`."""

    def formula(arguments: OpArguments) -> KernelWork:
        tensor = arguments[at]
        work = streaming(kind, [tensor] * reads, [tensor] * writes, per_element)
        return work._replace(
            allocates=tensor.bytes * bool(writes), indexed=int(indexed * tensor.elements), phases=phases
        )

    return formula


def gathering(kind: str, source: TensorSpec, indices: Sequence[TensorSpec], elements: int) -> KernelWork:
    """Touches only the elements that the indices pick, however large their source is."""
    picked = TensorSpec([elements], source.dtype)
    return streaming(kind, [picked, *indices], [picked])._replace(indexed=elements // 2, phases=2)


def drawing(output: TensorSpec, *, in_place: bool = True) -> KernelWork:
    return streaming("random", [], [output], RANDOM, in_place=in_place)._replace(numbers=output.elements)


def settled(compute: Callable[[], KernelWork]) -> KernelWork | None:
    """None where the recorded inputs are not the ones that a formula expects."""
    try:
        work = compute()
    except (ValueError, TypeError, LookupError, ArithmeticError):
        return None
    amounts = (work.flops, work.bytes, work.allocates, work.indexed, work.numbers, *(work.product or ()))
    return work if all(0 <= amount < 2**63 for amount in amounts) else None


# What each link carries per byte of a rank's input, in a ring of n ranks.
COLLECTIVES: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_gather": lambda n: n - 1,
    "all_to_all": lambda n: (n - 1) / n,
    "barrier": lambda n: 0,
    "gather": lambda n: n - 1,
    **dict.fromkeys(("broadcast", "reduce", "scatter", "send", "recv"), lambda n: 1),
}


def collective_kind(*names: str | None) -> str | None:
    """From the first that tells, of the names of an op and its kernel."""
    letters = [re.sub("[^a-z]", "", name.lower()) for name in names if name]
    return next((kind for name in letters for kind in COLLECTIVES if kind.replace("_", "") in name), None)
