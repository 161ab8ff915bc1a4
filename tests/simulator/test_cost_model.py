import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optap.collectors.simulator.model import op_work
from optap.collectors.simulator.model.costing import CostModel
from optap.hardware.catalog import catalog, find_device
from optap.util.user_files import read_toml
from simulator.simulating import inputs
from support import ROOT

H100 = find_device("H100")


def kernels(device, name, *shapes, tf32=False, **options):
    device = find_device(device) if isinstance(device, str) else device
    return CostModel(device, tf32=tf32).of_op(name, *inputs(*shapes, **options))


def ns(*arguments, **options):
    [kernel] = kernels(*arguments, **options)
    return kernel.duration_ns


@pytest.mark.parametrize("device", catalog().values(), ids=list(catalog()))
def test_no_device_beats_its_own_roofline(device):
    side = 4096
    assert (
        ns(device, "aten::mm", [side, side], [side, side], dtype="float16") > 2 * side**3 / device.matrix_tflops / 1e3
    )
    assert ns(device, "aten::neg", [1 << 28], dtype="float16") > (1 << 30) / device.memory_gb_per_s


def test_each_regime_follows_its_own_figure():
    def ratio(change, *op):
        return ns(msgspec.structs.replace(H100, **change), *op) / ns(H100, *op)

    large, streaming, tiny = ("aten::mm", [8192] * 2, [8192] * 2), ("aten::relu", [1 << 28]), ("aten::relu", [8])
    half_rate, half_bandwidth = {"tflops": {**H100.tflops, "bfloat16": 989 / 2}}, {"memory_gb_per_s": 3350 / 2}
    assert [round(ratio(half_rate, *op), 1) for op in (large, streaming, tiny)] == [2, 1, 1]
    assert [round(ratio(half_bandwidth, *op), 1) for op in (large, streaming, tiny)] == [1, 2, 1]
    assert ns(H100, *tiny) == H100.launch_ns


def test_small_odd_and_wide_products_are_less_efficient():
    def tflops(side, **options):
        return 2 * side**3 / ns(H100, "aten::mm", [side, side], [side, side], **options) / 1e3

    assert tflops(256) < tflops(1024) < tflops(8192) and 700 < tflops(8192) < 800
    assert tflops(4097) < tflops(4096) / 2
    assert tflops(4096, dtype="float32") < 67 < tflops(4096, dtype="float32", tf32=True)


def test_a_collective_across_hosts_is_held_to_the_network():
    def gb_per_s(kind, ranks, hosts=None, device=H100):
        return (1 << 32) / CostModel(device).of_collective(kind, 1 << 32, ranks, hosts).duration_ns / 0.8

    assert gb_per_s("all_reduce", 8) == pytest.approx(450 / (2 * 7 / 8), rel=0.01)
    assert gb_per_s("all_reduce", 16) == pytest.approx(8 * 50 / (2 * 15 / 16), rel=0.01)
    assert gb_per_s("all_reduce", 2, hosts=2) == gb_per_s("all_reduce", 2, device=find_device("GH200"))
    assert gb_per_s("all_reduce", 2, hosts=2) == pytest.approx(50, rel=0.01)
    assert gb_per_s("all_to_all", 16) == pytest.approx(2 * 50, rel=0.01)


def test_float32_attention_uses_the_matrix_units_where_they_take_tf32():
    def tflops(device):
        qkv = [[8, 16, 4096, 64]] * 3
        duration_ns = ns(device, "aten::_scaled_dot_product_efficient_attention", *qkv, dtype="float32")
        return 4 * 8 * 16 * 4096**2 * 64 / duration_ns / 1e3

    assert 50 < tflops("H100") < 67 and tflops("A100") > 19.5 and tflops("V100") < 15.7


def test_an_op_that_states_whether_it_may_use_tf32_overrides_the_default():
    model, settings = CostModel(H100), [None] * 3 + [[1], [1], [1], False, [0], 1]
    product = ("aten::mm", *inputs([4096] * 2, [4096] * 2, dtype="float32"))
    layer = ("aten::convolution", *inputs([64, 256, 56, 56], [256, 256, 3, 3], dtype="float32", values=settings))
    for op, default in ((product, "float32"), (layer, "tf32")):
        assert [model.of_op(*op, tf32)[0].precision for tf32 in (None, True, False)] == [default, "tf32", "float32"]


def test_a_recurrent_network_pays_for_each_time_step():
    def lstm(length, batch):
        return ns(H100, "aten::_cudnn_rnn", [length, batch, 64], None, None, [4 * 64 * 130], [1, batch, 64])

    assert lstm(512, 1) > 50 * lstm(1, 512)


def test_grouped_products_cost_as_their_parts_in_a_batch():
    grouped = ns(H100, "aten::_grouped_mm", [8 * 512, 1024], [8, 1024, 2048], [8])
    assert grouped == ns(H100, "aten::bmm", [8, 512, 1024], [8, 1024, 2048])


def test_a_generated_kernel_costs_its_traffic_unless_it_multiplies_matrices():
    fused = ns(H100, "triton_poi_fused_add_mul_3", *[[1 << 28]] * 3)
    assert fused == pytest.approx(ns(H100, "aten::add", *[[1 << 28]] * 2), rel=0.1)
    assert kernels(H100, "triton_tem_fused_mm_0", *[[64, 64]] * 3) is None


@pytest.mark.parametrize(
    "name",
    [
        "_amp_update_scale_",
        "_amp_foreach_non_finite_check_and_unscale_",
        "_fused_adamw_",
        "_fused_sgd_",
        "_chunk_cat",
        "split_with_sizes_copy",
        "_ctc_loss",
        "_ctc_loss_backward",
        "batch_norm_gather_stats_with_counts",
        "_foreach_lerp_",
        "_foreach_norm",
        "native_dropout",
        "native_dropout_backward",
        "_thnn_fused_lstm_cell",
        "_thnn_fused_gru_cell",
    ],
)
def test_what_training_on_a_gpu_dispatches_has_a_cost(name):
    on_lists = "foreach" in name or name.endswith(("adamw_", "sgd_", "cat"))
    shape, dtype = ([[64, 64], [8]], "TensorList[float32]") if on_lists else ([64, 64], "float32")
    assert ns(H100, f"aten::{name}", shape, shape, dtype=dtype) >= H100.launch_ns


def test_a_causal_mask_nearly_halves_attention():
    def attention(causal):
        qkv = [[8, 16, 8192, 128]] * 3
        return ns(H100, "aten::_scaled_dot_product_flash_attention", *qkv, values=[None] * 4 + [causal])

    assert 0.5 < attention(True) / attention(False) < 0.55


def test_an_ascend_task_skips_what_a_square_mask_of_flags_hides():
    def attention(mask_dtype):
        shapes, dtypes = [[4096, 2, 512]] * 3 + [[2048, 2048]], ["bfloat16"] * 3 + [mask_dtype]
        tensors = json.dumps(shapes), json.dumps(dtypes), *inputs(shapes[0])[:2]
        return CostModel(find_device("Ascend910B3")).of_task("", "FlashAttentionScore", "mixed", *tensors).duration_ns

    assert 0.5 < attention("bool") / attention("bfloat16") < 0.6


def test_an_ascend_optimizer_that_lists_no_outputs_still_writes_its_state():
    device, size = find_device("Ascend910B3"), 1 << 26
    state = inputs(*[[size]] * 4, dtype="float32")[:2]
    kernel = CostModel(device).of_task("", "ApplyAdamWV2", "ai_vector", *state, None, None)
    moved = kernel.duration_ns * device.memory_gb_per_s * device.memory_efficiency
    assert moved == pytest.approx(7 * 4 * size, rel=0.05)


def test_only_a_bfloat16_batch_norm_is_held_back_by_few_channels():
    def slowdown(dtype):
        few, many = ([32, channels, 1 << 20 >> channels.bit_length(), 2] for channels in (8, 512))
        return ns(H100, "aten::native_batch_norm", few, dtype=dtype) / ns(
            H100, "aten::native_batch_norm", many, dtype=dtype
        )

    assert slowdown("float16") == 1 and slowdown("bfloat16") > 10


def test_a_lookup_costs_its_rows_and_not_its_table():
    small, large = (ns(H100, "aten::index_select", [rows, 512], None, [64]) for rows in (100, 10**7))
    assert small == large


@pytest.mark.parametrize(
    ("device", "dtype", "engine", "output"),
    [
        ("Ascend910B3", "bfloat16", "ai_core", "bfloat16"),
        ("Ascend910_9391", "bfloat16", "ai_core", "bfloat16"),
        *((chip, "bfloat16", "ai_cpu", "bfloat16") for chip in ("Ascend310P3", "Ascend910B", "Ascend950PR_9599")),
        *(
            (chip, dtype, "ai_core", dtype)
            for chip in ("Ascend310P3", "Ascend910B3")
            for dtype in ("float32", "float16")
        ),
        ("Ascend910B3", "float64", "ai_cpu", "float64"),
        *(("Ascend910B3", dtype, "ai_cpu", "int64") for dtype in ("int32", "uint8", "bool")),
    ],
)
def test_trace_is_placed_by_family_and_dtype(device, dtype, engine, output):
    [kernel] = kernels(device, "aten::trace", [64, 64], dtype=dtype)
    assert (kernel.engine, kernel.output_shapes, json.loads(kernel.output_dtypes)) == (engine, "[[1]]", [output])
    assert (kernel.duration_ns > 50_000) == (engine == "ai_cpu")


def test_ops_without_a_rule_stay_on_the_cores_whatever_their_dtype():
    assert [kernel.engine for kernel in kernels("Ascend910B3", "aten::mul", [8], [8], dtype="int16")] == ["ai_vector"]
    assert [kernel.engine for kernel in kernels("H100", "aten::trace", [8, 8], dtype="int32")] == ["gpu"]


@pytest.mark.parametrize(
    ("op", "distribution"), [("bernoulli_", "bitmask"), ("uniform_", "uniform"), ("normal_", "normal")]
)
def test_random_ops_use_the_dsa_where_there_is_one(op, distribution):
    for chip in ("Ascend910B1", "Ascend910_9372"):
        [kernel] = kernels(chip, f"aten::{op}", [100, 7])
        assert (kernel.engine, kernel.distribution, kernel.random_count) == ("dsa", distribution, 700)
        assert (kernel.random_dtype, kernel.seed) == ("bfloat16", None)
    for chip in ("Ascend910A", "Ascend310P3", "Ascend950DT_9571", "H100"):
        assert "dsa" not in [kernel.engine for kernel in kernels(chip, f"aten::{op}", [100, 7])]


def test_fused_dropout_draws_its_mask_on_the_dsa():
    assert [kernel.engine for kernel in kernels("Ascend910B3", "aten::native_dropout", [64])] == ["dsa", "ai_vector"]
    assert [kernel.engine for kernel in kernels("Ascend910B3", "aten::uniform_", [64], dtype="float64")] == [
        "ai_vector"
    ]


def test_what_cannot_be_costed_differs_from_what_needs_no_kernel():
    assert kernels(H100, "aten::relu", [0, 4]) == ()
    assert kernels(H100, "aten::_linalg_svd", [4, 4]) is None
    assert kernels(H100, "aten::mm", [4, 4], [5, 4]) is None
    assert CostModel(H100).of_op("aten::mm", "[[4", "[]", None) is None


_OPS = [name if "::" in name else f"aten::{name}" for name in op_work._FORMULAS]
_OPS += [
    f"aten::{name}" for name in ("addmm", "bmm", "mv", "convolution", "convolution_backward", "_foreach_add_", "add")
]
_SHAPES = st.lists(st.sampled_from([0, 1, 3, 64, -1, 2**40]), max_size=4)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(st.none() | _SHAPES | st.lists(_SHAPES, max_size=2), max_size=4),
    st.sampled_from(["float32", "bool", "TensorList[int64]", "nonsense"]),
    st.lists(st.sampled_from([None, True, 0, 1, [1], [0, 1, 1]]), max_size=12),
)
def test_no_inputs_break_a_formula(shapes, dtype, values):
    model, texts = CostModel(find_device("Ascend910B3")), inputs(*shapes, dtype=dtype, values=values or None)
    for name in [*_OPS, "aten::_scaled_dot_product_flash_attention"]:
        assert all(kernel.duration_ns > 0 for kernel in model.of_op(name, *texts) or ())
    for op_type in (
        "MatMul",
        "Conv2D",
        "Conv2DBackpropFilter",
        "FlashAttentionScore",
        "GatherV2",
        "DSAGenBitMask",
        "Add",
    ):
        kernel = model.of_task("task", op_type, "ai_core", *texts[:2], *texts[:2])
        assert kernel is None or kernel.duration_ns > 0


@pytest.mark.slow
def test_ops_listed_as_composite_have_no_kernel_in_pytorch():
    torch = pytest.importorskip("torch")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    composite = set(read_toml(ROOT / "configs/wrappers.toml")["composite"].split())
    checked = 0
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.removeprefix("aten::").partition(".")
        if base in composite:
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            is_view = op.is_view or torch.Tag.inplace_view in op.tags
            assert is_view or has_kernel(name, "CompositeImplicitAutograd") or torch.Tag.generated in op.tags, name
            checked += 1
    assert checked > 400
