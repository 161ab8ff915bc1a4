"""What optap needs to know of a framework. Each has a module that fills in one `Framework`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from optap.frameworks.costs import Cost

Phase = Literal["data", "forward", "backward", "optimizer", "other"]


class Role(Enum):
    """What an op or a range is for. A name can have several roles, or none."""

    # Operators
    OPERATOR = auto()  # works on tensors, whichever library defines it
    BUILT_IN = auto()  # one of the framework's own operators
    LAYER = auto()  # the work of a model's layer, and so a sign of a forward pass
    LINEAR = auto()  # the matrix product of a linear layer
    MAY_MULTIPLY = auto()  # may run a matrix product, whether or not it has a cost formula
    CPU_PRODUCT = auto()  # a product or convolution that runs on the CPU as one op
    WRAPPER = auto()  # usually leaves its work to another op that has a cost formula
    SPARSE = auto()  # is called only on sparse tensors
    IN_PLACE = auto()
    ELEMENTWISE = auto()
    TRANSCENDENTAL = auto()  # an elementwise op or generated kernel that computes more than it moves
    NO_DATA = auto()  # a view or an allocation, which reads and writes nothing
    ALLOCATION = auto()  # allocates for whichever op called it
    ELEMENT = auto()  # picks one element or row
    COPY = auto()
    ITEM = auto()  # reads a tensor's value into Python
    ITEM_COPY = auto()  # the op inside that which launches the copy
    TO_ARRAY = auto()  # the last op of `numpy` and `tolist`
    CONDITION = auto()  # an `if` on a tensor
    DATA_DEPENDENT = auto()  # the size of its result depends on the data

    # The training loop
    STEP = auto()  # the range of one step, in the framework's own profiler
    ANNOTATION = auto()  # one of the framework's ranges, for file formats that do not tell ranges from ops
    FETCH = auto()  # the program asks its data loader for a batch
    FETCH_FROM_WORKERS = auto()
    WORKER_BATCH = auto()  # a loader's worker process makes a batch
    BACKWARD = auto()
    BACKWARD_TASK = auto()  # the outermost op of each node of the backward pass
    FIRST_GRADIENT = auto()  # makes the gradient of the loss, with which a backward pass starts
    OPTIMIZER_STEP = auto()

    # Several ranks
    COLLECTIVE = auto()  # any op or range of the communication library
    COLLECTIVE_CALL = auto()  # the op that starts one collective
    DATA_PARALLEL = auto()  # the wrapper that keeps the ranks' copies of a model equal
    BUFFER_PACKING = auto()  # packs tensors into one message, or unpacks them
    GRADIENT_COPY = auto()  # copies a gradient back out of its bucket

    # The compiler
    COMPILING = auto()
    GENERATED_FILE = auto()  # the path of a Python file that it wrote
    CACHE_LOOKUP = auto()  # looks for a compiled version that fits the arguments
    COMPILED = auto()  # runs compiled code
    GENERATED = auto()  # a kernel that the compiler wrote, or the op that calls one


@dataclass(frozen=True, eq=False)
class Framework:
    """Its tables hold regular expressions, which are matched from the start of a name."""

    roles: Mapping[Role, str]
    phases: Mapping[Phase, str]  # of the ops and ranges whose name alone tells the phase of all inside them
    step_number: re.Pattern[str]  # its one group is the number
    compiled_version: re.Pattern[str]  # its groups are the function and the version
    compiled_region: re.Pattern[str]  # its one group is both of those, as the frames have them
    serial_number: re.Pattern[str]  # the part of a name that differs with each call
    backward_prefix: str  # comes before a node's name in that of its BACKWARD_TASK
    cost: Callable[[str, str, str, str | None], Cost | None]  # from a name, shapes, dtypes and values
    has_formula: Callable[[str], bool]
    is_product: Callable[[str], bool]
    values_matter: Callable[[str], bool]
