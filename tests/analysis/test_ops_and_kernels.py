import pytest

from analysis.building import rows
from optap.frameworks.kernel_names import short_name, short_names

SMALL, LARGE = "[[2, 2]]", "[[8, 8]]"


def test_shapes_split_an_ops_host_and_device_time(build):
    outer = build.op("linear", 0, 100, shapes=SMALL)
    again = build.op("linear", 10, 90, outer, shapes=SMALL)
    build.kernel("gemm", 50, 57, build.op("mm", 20, 50, again, shapes=SMALL))
    large = build.op("mm", 200, 700, shapes=LARGE)
    build.kernel("gemm", 300, 400, large)
    build.transfer("fill", 290, 293, large)
    build.op("mm", 800, 900, shapes=LARGE, finished=False)
    build.kernel("MatMul7", 1000, 1020, op_type="MatMul", input_shapes=LARGE)
    build.kernel("stray", 1100, 1101)
    summary = build.load().op_summary(by_shape=True)
    assert rows(summary, "name", "input_shapes", "calls", "total_ns", "self_ns", "device_ns", "self_device_ns") == [
        ("mm", LARGE, 1, 500, 500, 103, 103),
        ("linear", SMALL, 1, 100, 70, 7, 0),
        ("mm", SMALL, 1, 30, 30, 7, 7),
        ("MatMul", LARGE, 1, 0, 0, 20, 20),
        ("(unattributed)", None, 0, 0, 0, 1, 1),
    ]


def test_ops_that_are_each_others_parents_do_not_hang(build):
    first = build.op("a", 0, 10)
    second = build.op("b", 2, 4, first)
    build.kernel("k", 5, 8, second)
    build.rows["ops"][0]["parent"] = second
    assert build.load().op_summary(by_shape=True)["self_device_ns"].sum() == 3


def test_kernels_group_by_type_or_else_by_short_name(build):
    build.kernel("MatMul1", 0, 10, op_type="MatMul")
    build.kernel("MatMul2", 10, 30, op_type="MatMul")
    build.kernel("void scan<int>(int*)", 30, 32)
    build.kernel("void scan<long>(long*)", 40, 43)
    session = build.load()
    assert rows(session.kernel_summary(by_type=True), "name", "calls", "total_ns") == [
        ("MatMul", 2, 30),
        ("scan", 2, 5),
    ]
    assert rows(session.kernel_summary(), "name", "short_name")[2] == ("void scan<long>(long*)", "scan [long]")


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long)",
            "ncclKernel_AllReduce_RING_LL_Sum_float",
        ),
        ("void at::native::(anonymous namespace)::norm_kernel<c10::Half, float>(int, float)", "norm_kernel"),
        ("std::enable_if<(((8)>(0)))&&vllm::exists<int>, void>::type vllm::rms<float, 8>(float*)", "rms"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::AddFunctor<float> >(int)",
            "elementwise<AddFunctor>",
        ),
        (
            "void elementwise_kernel<128, gpu_kernel_impl<at::copy_kernel(int)::{lambda()#3}> >(int)",
            "elementwise<copy_kernel>",
        ),
        ("void cutlass::Kernel2<cutlass_80_gemm_tn>(cutlass_80_gemm_tn::Params)", "cutlass_80_gemm_tn"),
        ("void cut::off<float, at::Arr", "off"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_UserArgs_MT256x192x64_MI16x16x1_SN", "Cijk_Alik_Bljk_BBS_MT256x192x64"),
        ("_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdINS_4OnceEEEEvv", "Rmsnorm2dFwd"),
        ("sm90_xmma_gemm_f32f32_tn_n_tilesize64x64x8_stage3_cublas", "sm90_gemm_f32f32_tn_n_64x64x8"),
        ("_Z6vecAddPfS_S_i", "vecAdd"),
        ("add(float*) [clone .kd]", "add"),
        ("fillBuffer.kd", "fillBuffer"),
        *((name, name) for name in ["gloo:all_reduce", "Memcpy HtoD (Pinned -> Device)", "a < b", "", "_Z99x", "((("]),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_alike_names_are_told_apart():
    names = ["void k<float, 32>(int)", "void k<float, 64>(int)", "void k<half, 32>(int)", "void other<int>(int)"]
    assert list(short_names(names).values()) == ["k [float 32]", "k [float 64]", "k [half]", "other"]
