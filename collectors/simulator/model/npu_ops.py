"""torch_npu's fused ops, spelled as the PyTorch ops that do the same work."""

from __future__ import annotations

import json
import re

from optap.frameworks.tensors import OpArguments

_ATTENTION = re.compile(r"npu::npu_fusion_attention(_grad)?(_v3)?$")
_CAUSAL_MODES = (2, 3)  # of `sparse_mode`

Spelled = tuple[str, str, str, str | None]  # a name, shapes, dtypes and values


def as_aten(op: Spelled) -> Spelled:
    """Any other op, or one whose inputs do not tell, stays as it is."""
    name, shapes, dtypes, values = op
    try:
        if found := _ATTENTION.match(name):
            return _attention(OpArguments(shapes, dtypes, values), backward=bool(found[1]), is_v3=bool(found[2]))
        if name == "aten::native_dropout_backward" and '"uint8"' in dtypes:  # its mask is packed into bits
            gradient = OpArguments(shapes, dtypes)[0]
            return name, json.dumps([gradient.shape] * 2 + [[]]), json.dumps([gradient.dtype, "bool", "Scalar"]), None
    except (ValueError, TypeError, LookupError, ArithmeticError):
        pass
    return op


def _attention(arguments: OpArguments, *, backward: bool, is_v3: bool) -> Spelled:
    """The layout's name is not recorded, but the number of heads shows it. The batch is taken to come first."""
    heads, shapes = arguments.values[3 + backward], [list(arguments[at].shape) for at in range(3)]
    if len(shapes[0]) == 3:
        if shapes[0][1] == heads:
            raise ValueError("sequences of several lengths are packed together")
        depth = shapes[0][2] // heads
        shapes = [[batch, length, width // depth, depth] for batch, length, width in shapes]
    if len(arguments[0].shape) == 3 or shapes[0][1] != heads:
        shapes = [[batch, count, length, depth] for batch, length, count, depth in shapes]
    is_causal = arguments.values[24 - is_v3 if backward else 16] in _CAUSAL_MODES
    shapes, others = shapes[:backward] + shapes, 8 if backward else 2
    return (
        "aten::_scaled_dot_product_flash_attention" + "_backward" * backward,
        json.dumps(shapes + [[]] * others),
        json.dumps([arguments[0].dtype] * len(shapes) + ["Scalar"] * others),
        json.dumps([None] * (len(shapes) + others - 1) + [is_causal]),
    )
