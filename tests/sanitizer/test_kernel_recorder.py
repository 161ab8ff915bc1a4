"""The structs here are packed from the vendor's offsets, not from optap's own declarations."""

import struct

import pytest

from optap.sanitizer import interfaces as mstx
from optap.sanitizer.interfaces import Site
from optap.sanitizer.recorder import ReportRecorder

SITE = Site(device=0, launch=5, block=2, file="k.cpp", line=7, pc=2**63 + 8)
SIZES = {
    0: 24,
    1: 24,
    2: 96,
    3: 96,
    4: 24,
    5: 12,
    6: 12,
    7: 16,
    8: 24,
    9: 40,
    3000: 184,
    3001: 224,
    4001: 144,
    4002: 152,
}


def laid_out(size, *fields):
    buffer = bytearray(size)
    for offset, code, *values in fields:
        struct.pack_into(f"<{code}", buffer, offset, *values)
    return bytes(buffer)


def tensor(offset, space, address, size, bits):
    return offset, "i4xQQB", space, address, size, bits


def unary(mode, use_mask):
    return 3000, laid_out(184, tensor(0, 6, 0, 8, 16), (64, "B7xQQI?", mode, 3, 4, 0, use_mask))


def recorded(*reports, checks=None):
    """A report is an id, a buffer, and then maybe a site and a claimed length."""
    recorder = ReportRecorder()
    recorder.checks = checks or recorder.checks
    recorder.report(SITE, 0x10000, 256, laid_out(256, (0, "III1s", 4, 0, 0, b"k")))
    for id, buffer, *rest in reports:
        recorder.report(rest[0] if rest else SITE, id, rest[1] if rest[1:] else len(buffer or b""), buffer)
    rows = recorder.take().table.to_pylist()[1:]
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def test_structs_have_the_vendors_sizes():
    assert {id: interface.size for id, interface in mstx.BY_ID.items() if id < 0x10000 and interface.size} == SIZES


def numbered(names, first=1):
    return {name: number for number, name in enumerate(names.split(), first)}


TENSORS = [tensor(0, 6, 64, 100, 16), tensor(32, 1, 4096, 200, 32)]
DST = {"dst_space": "UB", "dst_address": 64, "dst_size": 100, "dst_bits": 16}
BOTH = {**DST, "src_space": "GM", "src_address": 4096, "src_size": 200, "src_bits": 32}
CROSS_SYNC = [(0, "Q", 9), (8, "H", 3), (12, "I", 5), (16, "??", True, False)]
CROSS_SYNC_ROW = {"address": 9, "flag": 3, "on_pipe": "MTE3", "polls": True, "merges": False}
MASK = {"mask_mode": "count", "mask0": 11, "mask1": -1}


@pytest.mark.parametrize(
    ("id", "kind", "fields", "row"),
    [
        (0, "set_cross_sync", CROSS_SYNC, CROSS_SYNC_ROW),
        (1, "wait_cross_sync", CROSS_SYNC, CROSS_SYNC_ROW),
        (
            2,
            "hccl",
            [(0, "10Q", *range(1, 11)), (80, "Iii", 11, 12, 2)],
            numbered("src_address dst_address src_size dst_size src_stride dst_stride src_repeat_stride")
            | numbered("dst_repeat_stride src_type_bytes dst_type_bytes repeats ranks", 8)
            | {"collective": "ReduceScatter"},
        ),
        (4, "cross_core_barrier", [(0, "I", 48), (17, "?", True)], {"cores": 48, "vector_only": False, "drains": True}),
        (5, "cross_core_set_flag", [(0, "ii?", 1, -1, True)], {"flag": 1, "peer": -1, "drains": True}),
        (6, "cross_core_wait_flag", [(0, "ii?", 1, 3, False)], {"flag": 1, "peer": 3, "drains": False}),
        (7, "signal_set", [(0, "Qq", 8, -5)], {"address": 8, "value": -5}),
        (8, "signal_wait", [(0, "Qqi", 8, 5, 3)], {"address": 8, "value": 5, "comparison": "GE"}),
        (
            9,
            "cross_npu_barrier",
            [(0, "I", 2), (16, "I", 4), (32, "??", True, False)],
            {"devices": 2, "cores": 4, "vector_only": True, "drains": False},
        ),
        (
            3000,
            "vec_unary_op",
            [*TENSORS, (64, "B7xQqI?", 1, 11, -1, 0, True), (96, "6I3s", *range(1, 7), b"Abs")],
            numbered("block_count dst_block_stride src_block_stride repeats dst_repeat_stride src_repeat_stride")
            | {**BOTH, **MASK, "name": "Abs"},
        ),
        (
            3001,
            "vec_binary_op",
            [
                *TENSORS,
                tensor(64, -1, 7, 8, 9),
                (96, "B7xQqI?", 1, 11, -1, 0, True),
                (128, "8I3s", *range(1, 9), b"Add"),
            ],
            numbered("block_count dst_block_stride src_block_stride src1_block_stride repeats dst_repeat_stride")
            | numbered("src_repeat_stride src1_repeat_stride", 7)
            | numbered("src1_address src1_size src1_bits", 7)
            | {**BOTH, **MASK, "src1_space": "invalid", "name": "Add"},
        ),
        (
            4001,
            "data_copy",
            [*TENSORS, (64, "4I6s", 1, 2, 3, 4, b"C\xff\0old")],
            numbered("burst_length bursts src_gap dst_gap") | BOTH | {"name": r"C\xff"},
        ),
        (
            4002,
            "data_copy_pad",
            [*TENSORS, (64, "6I1s", *range(1, 7), b"P")],
            numbered("burst_length bursts src_gap dst_gap left_pad right_pad") | BOTH | {"name": "P"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_struct_becomes_a_row_with_its_place(id, kind, fields, row):
    place = {"kernel": "k", "launch": 1, "device": 0, "block": 2, "file": "k.cpp", "line": 7, "pc": 8 - 2**63}
    common = {"kind": kind, "error": False, "start_ns": 0, "rank_id": 0, "pid": 0, **place}
    assert recorded((id, laid_out(SIZES[id], *fields))) == [common | row]


def test_hcclv_becomes_a_row_for_each_rank():
    call = laid_out(96, (0, "QQ", 1000, 5000), (64, "QQIi", 2, 4, 3, 2))
    arrays = struct.pack("<8Q", 10, 20, 30, 2**63, 0, 10, 1, 31)
    rows = recorded((3, call + arrays, SITE, 96))
    columns = ("peer", "src_address", "src_size", "dst_address", "dst_size", "repeats")
    assert [[row[name] for name in columns] for row in rows] == [
        [0, 1000, 20, 5004, 120, 3],
        [1, 1020, 40, 5124, -1, 3],
    ]


def test_masks_come_from_the_cores_own_registers_when_the_report_says_so():
    registers = [(0x10013, struct.pack("<QQ", 300, 9)), (0x10014, struct.pack("<I", 1))]
    elsewhere = (*unary(0xFF, False), SITE._replace(block=3))
    reports = [(1000, None), *registers, (1001, None), unary(0, True), unary(0xFF, True), unary(0, False), elsewhere]
    assert [(row["mask_mode"], row["mask0"], row["mask1"]) for row in recorded(*reports)] == [
        ("normal", 3, 4),
        ("count", 3, 4),
        ("normal", 300, 9),
        ("normal", -1, -1),
    ]


def test_fuse_scopes_nest_within_a_block_and_never_go_below_zero():
    start, end = (1000, None), (1001, None)

    def signal(value, site=SITE):
        return 7, struct.pack("<Qq", 0, value), site

    inside = [signal(2), (77, b"x"), signal(3, SITE._replace(block=0))]
    reports = [end, signal(1), start, start, end, *inside, end, signal(4), start, (0x10001, None)]
    assert [row.get("value", row["kind"]) for row in recorded(*reports)] == [1, 3, 4, "kernel_end"]


@pytest.mark.parametrize(("checks", "kept"), [(["memory", "host-memory"], 0), (["race"], 2), (["sync"], 2)])
def test_cross_syncs_are_kept_only_for_the_checks_that_use_them(checks, kept):
    rows = recorded((0, bytes(24)), (1, bytes(24)), (5, bytes(12)), checks=checks)
    assert len(rows) == kept + 1 and rows[-1]["kind"] == "cross_core_set_flag"


@pytest.mark.parametrize(
    ("report", "why"),
    [
        ((4003, bytes(8)), "unknown interface id 4003"),
        ((4001, None, SITE, 144), "data_copy with a null buffer"),
        ((4001, bytes(152)), "data_copy of 152 bytes, not 144"),
        ((3, laid_out(96, (84, "i", 2))), "hcclv with a null array"),
        ((3, laid_out(96, (84, "i", 2**31 - 1))), "hcclv with 2147483647 ranks"),
        ((7, bytes(16), SITE._replace(launch=6)), "signal_set outside any kernel"),
    ],
)
def test_a_report_that_cannot_be_read_is_flagged_at_its_line(report, why):
    (row,) = recorded(report)
    assert (row["error"], row["name"], row["value"], row["file"], row["line"]) == (True, why, report[0], "k.cpp", 7)
