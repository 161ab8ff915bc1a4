import json

import pytest

import optap
from analysis.building import rows
from optap.frameworks.costs import Cost
from optap.frameworks.kernel_costs import kernel_cost
from optap.frameworks.ops import op_cost
from support import profile, python_script

F32, F16 = "float32", "float16"
MATRICES = {"shapes": [[4, 8], [8, 2]], "dtypes": [F32, F32]}


def cost(name, shapes, dtypes, values=None):
    return op_cost(f"aten::{name}", json.dumps(shapes), json.dumps(dtypes), values and json.dumps(values))


@pytest.mark.parametrize(
    ("name", "shapes", "dtypes", "expected"),
    [
        ("addmm", [[2], [4, 8], [8, 2], []], [F16] * 3 + ["Scalar"], ("matmul", F16, 128, 2 * (2 + 32 + 16 + 8))),
        ("matmul", [[5, 1, 4, 8], [3, 8, 2]], [F32] * 2, ("matmul", F32, 15 * 128, 4 * (160 + 48 + 120))),
        ("linear", [[3, 4, 8], [2, 8], []], [F32, F32, ""], ("matmul", F32, 3 * 128, 4 * (96 + 16 + 24))),
        ("dot", [[8], [8]], [F32] * 2, ("matmul", F32, 16, 68)),
        ("add", [[4, 1], [8], [], [4, 8]], [F32, F32, "Scalar", F32], ("elementwise", F32, 32, 4 * (4 + 8 + 32))),
        ("mul_", [[8], []], [F16, "float64"], ("elementwise", F16, 8, 16 + 8 + 16)),
        ("eq", [[8], []], ["int64", "Scalar"], ("elementwise", "int64", 8, 64 + 8)),
        ("copy_", [[8], [8], []], [F16, F32, "Scalar"], ("elementwise", F16, 0, 48)),
        ("_foreach_add_", [[[2], [3]]] * 2, ["TensorList[float32]"] * 2, ("elementwise", F32, 5, 60)),
        ("mm", [[4, 8], [9, 2]], [F32] * 2, None),
        ("mm", [[-1, 8], [8, 2]], [F32] * 2, None),
        ("mm", [[2**40, 2**40], [2**40, 2]], [F32] * 2, None),
        ("mm", [[[4]], [8, 2]], [F32] * 2, None),
        ("mm", [], [], None),
        ("convolution", [[1, 3, 8, 8], [4, 3, 3, 3]], [F32] * 2, None),
        ("view", [[8]], [F32], None),
    ],
)
def test_formulas(name, shapes, dtypes, expected):
    assert cost(name, shapes, dtypes) == (expected and Cost(*expected))


def test_a_causal_mask_leaves_a_triangle():
    def flops(name, shape, values):
        return cost(name, [shape] * 3, [F16] * 3, values).flops

    assert flops("_scaled_dot_product_flash_attention", [2, 3, 10, 8], [None] * 4 + [True]) == 6 * 55 * 32
    assert flops("_flash_attention_forward", [2, 10, 3, 8], [None] * 8 + [True]) == 6 * 55 * 32
    assert flops("_flash_attention_forward", [2, 10, 3, 8], None) == 6 * 100 * 32


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "flops"),
    [
        ("MatMulV2", [[32, 96], [40, 96], [40]], [32, 40], 2 * 32 * 40 * 96),
        ("MatMulV3", [[32, 40], [32, 96]], [40, 96], 2 * 32 * 40 * 96),
        ("MatMul", [[6, 2, 16, 16], [3, 6, 16, 16]], [3, 2, 16, 16], 2 * 32 * 48 * 96),
        ("BatchMatMul", [[5, 32, 8], [5, 8, 4]], [5, 32, 4], 2 * 5 * 32 * 4 * 8),
        ("Conv2D", [[2, 2, 9, 9, 8], [18, 4, 16, 8]], [2, 8, 7, 7, 8], 2 * 2 * 49 * 64 * 16 * 9),
        ("Conv2DBackpropFilter", [[2, 2, 9, 9, 8], [4], [2, 8, 7, 7, 8]], [18, 4, 16, 8], 2 * 2 * 49 * 64 * 16 * 9),
        ("ReluGrad", [[4, 8], [4, 8]], [4, 8], 32),
    ],
)
def test_kernels_that_state_their_own_shapes(op_type, inputs, output, flops):
    assert kernel_cost(op_type, *map(json.dumps, (inputs, [F16] * len(inputs), [output], [F16]))).flops == flops


def test_neither_a_wrapper_nor_a_helper_is_counted_twice(build):
    mm = build.op("aten::mm", 10, 50, build.op("aten::matmul", 0, 60, **MATRICES), **MATRICES)
    own = {"input_shapes": "[[8]]", "output_shapes": "[[8]]", "input_dtypes": '["int8"]', "output_dtypes": '["int8"]'}
    build.kernel("gemm", 100, 160, mm, op_type="Relu", **own)
    build.kernel("fill", 90, 94, build.op("aten::zero_", 12, 14, mm, shapes=[[4, 2]], dtypes=[F32]))
    build.kernel("fused", 300, 332, build.op("aten::matmul", 200, 260, **MATRICES))
    build.kernel("Relu3", 400, 404, op_type="Relu", **own)
    build.op("aten::mm", 500, 628, **MATRICES)
    assert rows(build.load().flop_summary(), "name", "on_device", "time_ns", "flops", "tflop_per_s", "gb_per_s") == [
        ("aten::mm", True, 64, 128, 0.002, 3.5),
        ("aten::matmul", True, 32, 128, 0.004, 7.0),
        ("Relu", True, 4, 8, 0.002, 4.0),
        ("aten::mm", False, 128, 128, 0.001, 1.75),
    ]


def test_malformed_shapes_are_counted(build):
    for at, shapes in enumerate(["[[4, 8], [8", '{"a": 1}', '[["4"]]', "[" * 5000, MATRICES["shapes"]]):
        build.op("aten::mm", 10 * at, 10 * at + 5, shapes=shapes, dtypes=[F32, F32])
    with pytest.warns(optap.OptapWarning, match="left out 4 ops with malformed shapes"):
        assert list(build.load().flop_summary()["calls"]) == [1]


@pytest.mark.slow
def test_flops_agree_with_pytorchs_counter(tmp_path):
    program = """
        import json, torch, optap
        from torch.nn import functional as F
        from torch.utils import flop_counter

        def rand(*shape):
            return torch.rand(*shape, requires_grad=True)

        cases = [
            lambda: F.linear(rand(3, 5, 8), rand(6, 8), rand(6)).sum().backward(),
            lambda: (rand(2, 1, 4, 8) @ rand(3, 8, 5)).sum().backward(),
            lambda: torch.baddbmm(rand(2, 4, 5), rand(2, 4, 8), rand(2, 8, 5)).sum().backward(),
            lambda: F.conv2d(rand(2, 4, 11, 9), rand(6, 4, 3, 2), rand(6), (2, 1), 1, (1, 2)).sum().backward(),
            lambda: F.conv1d(torch.rand(2, 4, 11), rand(6, 4, 3), stride=3).sum().backward(),
            lambda: F.conv_transpose2d(rand(2, 4, 5, 5), rand(4, 3, 3, 3), None, 2, 1, 1).sum().backward(),
            # Forward only: PyTorch's count for the weight's gradient ignores groups.
            lambda: F.conv3d(rand(1, 4, 5, 5, 5), rand(6, 2, 3, 3, 3), groups=2),
            lambda: F.scaled_dot_product_attention(*(rand(2, 3, length, 8) for length in (7, 5, 5))).sum().backward(),
        ]
        for case in cases:
            case()
            optap.step()

        aten = torch.ops.aten
        on_cpu = {
            aten._scaled_dot_product_flash_attention_for_cpu:
                lambda *shapes, **_: flop_counter.sdpa_flop_count(*shapes[:3]),
            aten._scaled_dot_product_flash_attention_for_cpu_backward:
                lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(*shapes[:4]),
        }
        for case in cases:
            with flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
                case()
            print(counter.get_total_flops())
    """
    done = profile(tmp_path, python_script(tmp_path, program), env={"OMP_NUM_THREADS": 1})
    expected = [int(line) for line in done.stdout.split()]
    assert len(expected) == 8 and all(expected)
    summaries = [optap.load(done.session.path, steps=step).flop_summary() for step in range(8)]
    assert [summary.query("kind != 'elementwise'")["flops"].sum() for summary in summaries] == expected
