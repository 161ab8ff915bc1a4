"""torch.npu.mstx, with and without a profiler of Huawei's that has torch_npu pass it on."""

import pytest

from npu.real_wheel import cann_folder, record
from support import ROOT, compile_native

pytestmark = pytest.mark.slow

MARKED = """
    mstx, stream = torch.npu.mstx, torch.npu.current_stream()
    x = torch.ones(4, device="npu")
    mstx.mark("on the host")
    mstx.mark("on a stream", stream, domain="mine")
    first, second = mstx.range_start("first", stream), mstx.range_start("second, größer", domain="mine")
    x.mul_(2)
    mstx.range_end(first)
    x.neg_()
    mstx.range_end(second, domain="mine")
    mstx.range_end(second, domain="mine")
    mstx.range_push("outer")
    mstx.range_push("inner")
    x.sqrt_()
    mstx.range_pop()
    x.exp_()
    mstx.range_pop()
    mstx.range_pop()
    mstx.mstx_range("decorated")(x.log_)()
    torch.npu.synchronize()
"""
OPS_INSIDE = [
    ("on the host", []),
    ("mine:on a stream", []),
    ("first", ["aten::mul_"]),
    ("mine:second, größer", ["aten::mul_", "aten::neg_"]),
    ("outer", ["aten::exp_", "aten::sqrt_"]),
    ("inner", ["aten::sqrt_"]),
    ("decorated", ["aten::log_"]),
]


def ops_inside_ranges(recording):
    ops, ranges = recording.frame("ops"), recording.frame("ranges").sort_values("start_ns")
    ops = ops[ops["parent"].isna() & ops["name"].astype(str).str.startswith("aten::")]
    assert ranges["finished"].all()
    return [
        (each.name, sorted(ops["name"][ops["start_ns"].between(each.start_ns, each.start_ns + each.duration_ns)]))
        for each in ranges.itertuples()
    ]


def test_ranges_and_marks_arrive(tmp_path):
    assert ops_inside_ranges(record(tmp_path, MARKED)) == OPS_INSIDE


def test_they_arrive_once_when_torch_npu_passes_them_on(tmp_path):
    """It does that when LD_PRELOAD names libmspti.so, whatever is in it."""
    library = compile_native(tmp_path / "libmspti.so", "-shared", "-fPIC", ROOT / "tests/npu/stand_in_mstx.c", "-ldl")
    cann = cann_folder(tmp_path)
    (tmp_path / "lib64/libms_tools_ext.so").symlink_to(library)
    source = """
        import ctypes
        ctypes.CDLL(None).mstxMarkA(b"from C", None)
        print(ctypes.c_int.in_dll(ctypes.CDLL(None), "messages").value)
    """
    recording = record(tmp_path, MARKED, source, may_warn="msPTI", LD_PRELOAD=library, **cann)
    assert int(recording.done.stdout) == len(OPS_INSIDE) + 1
    assert ops_inside_ranges(recording) == [*OPS_INSIDE, ("from C", [])]
