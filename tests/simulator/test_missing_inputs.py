import json

import pandas as pd
import pytest

from optap.collectors.simulator.model.library_work import LOOKUP, LOOKUP_BACKWARD
from optap.collectors.simulator.replay.missing_inputs import with_missing_inputs
from optap.frameworks.ops import op_cost


def completed(*ops):
    """Each op is its name, start, duration and tensors, as shapes or as (shape, dtype)."""
    rows = []
    for id, (name, start, duration, *tensors) in enumerate(ops):
        shapes, dtypes = zip(*(each if isinstance(each, tuple) else (each, "float32") for each in tensors), strict=True)
        rows.append((id, start, duration, 1, 1, name, json.dumps(shapes), json.dumps(dtypes), None))
    texts = ["name", "input_shapes", "input_dtypes", "input_values"]
    frame = pd.DataFrame(rows, columns=["id", "start_ns", "duration_ns", "pid", "tid", *texts])
    found = with_missing_inputs(frame.astype(dict.fromkeys(texts, "category"))).astype(object)
    return found.where(found.notna(), None).to_numpy().tolist()


@pytest.mark.parametrize(
    ("image", "weight", "output"),
    [
        ([8, 3, 224, 224], [64, 3, 7, 7], [8, 64, 112, 112]),
        ([8, 64, 56, 56], [64, 64, 3, 3], [8, 64, 28, 28]),
        ([8, 64, 7, 7], [64, 1, 3, 3], [8, 64, 7, 7]),
        ([8, 3, 224, 224], [96, 3, 11, 11], [8, 96, 54, 54]),
        ([8, 4, 6], [16, 4, 5], [8, 16, 2]),
    ],
)
def test_a_convolution_takes_its_output_from_the_op_that_receives_it(image, weight, output):
    forward, *_, backward = completed(
        ("aten::_convolution", 0, 10, image, weight),
        ("aten::contiguous", 1, 1, image),
        ("aten::add_", 11, 1, [1]),
        ("aten::relu", 20, 1, output),
        ("aten::cudnn_convolution_backward", 30, 1, image, output, weight),
    )
    flops = 2 * pd.Series(weight).prod() * pd.Series(output).prod() // output[1]
    assert op_cost(*forward).flops == flops
    assert op_cost(*backward).flops == flops * (2 if image[1] > 4 else 1)


def test_a_transposed_convolution_is_known_by_the_op_inside_it():
    image, weight = [2, 32, 8, 8], [32, 16, 4, 4]
    forward, *_ = completed(
        ("aten::_convolution", 0, 10, image, weight),
        ("aten::cudnn_convolution_transpose", 1, 5, image, weight),
        ("aten::relu", 20, 1, [2, 16, 16, 16]),
    )
    assert json.loads(forward[3])[3:] == [[2, 2], [1, 1], [1], True, [0], 1]


def test_a_convolution_whose_output_is_never_seen_stays_unknown():
    forward, _ = completed(("aten::_convolution", 0, 10, [8, 3, 9, 9], [4, 3, 3, 3]), ("aten::relu", 20, 1, [8, 5]))
    assert op_cost(*forward) is None


def test_each_lookup_is_paired_with_its_own_gradient():
    def lookup(start, indices):
        tensors = ([10**6], "float16"), ([4], "int64"), ([5], "int32"), ([indices], "int64"), ([4 * 32 + 1], "int64")
        return "fbgemm::split_embedding_codegen_lookup_sgd_function", start, 1, *tensors

    backward = "torch::autograd::CppNode<SplitLookupFunction_sgd_Op>"
    found = completed(lookup(0, 700), lookup(10, 900), (backward, 20, 1, [32, 4 * 16]), (backward, 30, 1, [32, 4 * 8]))
    assert [(name, json.loads(shapes)[0]) for name, shapes, *_ in found] == [
        (LOOKUP, [700, 8]),
        (LOOKUP, [900, 16]),
        (LOOKUP_BACKWARD, [900, 16]),
        (LOOKUP_BACKWARD, [700, 8]),
    ]
