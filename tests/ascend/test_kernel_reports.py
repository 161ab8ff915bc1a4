"""C kernels that report to the sanitizer from the simulated runtime."""

import pytest

from ascend.ascend_programs import HEADERS, HERE
from ascend.simulated import run_simulated
from optap.sanitizer.interfaces import BY_KIND
from support import ROOT, compile_native, need_program, profile

SOURCE = HERE / "reporting_kernel.c"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return run_simulated(tmp_path_factory.mktemp("reports"), SOURCE, sanitize=True)


def test_reports_carry_their_place(recording):
    source = SOURCE.read_text().split("\n")
    reports = [row for row in recording.rows("mstx") if row["line"] and not row["error"]]
    assert {(row["kernel"], row["file"], row["block"]) for row in reports} == {("reports", str(SOURCE), 1)}
    assert all(f"_{row['kind'].upper()}," in source[row["line"] - 1] for row in reports)
    assert len({row["pc"] for row in reports}) == len({row["line"] for row in reports}) == 18
    assert all(0 < row["pc"] < 1 << 20 for row in reports)
    ordinals = dict(recording.rows("devices", "device", "ordinal"))
    assert {ordinals[device] for device in recording.rows("mstx", "device")} == {3}


def test_the_structs_are_read_as_they_were_written(recording):
    def of(kind, *columns):
        return [row[1:] for row in recording.rows("mstx", "kind", *columns) if row[0] == kind]

    [(base, size)] = of("alloc", "address", "bytes")
    assert of("host_write", "address", "bytes") == [(base, size)]  # by the kernel that reports nothing
    assert of("kernel_begin", "name", "cores") == [("reports", 2)]
    assert of("hcclv", "src_address", "dst_address", "dst_size") == [(base, base + 256, 8), (base + 32, base + 288, 16)]
    assert of("data_copy_pad", "dst_space", "burst_length", "src_gap", "left_pad") == [("UB", 50, 14, 2)]
    assert of("vec_unary_op", "name", "mask_mode", "mask0") == [("Abs", "count", 0xFF)]
    assert of("wait_cross_sync", "on_pipe", "flag") == [("MTE2", 3)]
    assert of("signal_wait", "comparison") == [("LT",)]
    assert of("store", "space") == [("UB",)]  # the other is fused
    assert recording.rows("mstx", "kind")[-2:] == ["kernel_end", "free"]


def test_bad_reports_are_error_records(recording):
    assert [value for error, value in recording.rows("mstx", "error", "value") if error] == [77, *[4001] * 3, 3, 3]


def test_nothing_is_reported_without_sanitize(tmp_path):
    recording = run_simulated(tmp_path, SOURCE)
    assert recording.rows("kernels", "name") == ["silent", "reports"] and not recording.rows("mstx")


def test_the_header_is_valid_cpp_and_has_the_recorders_ids(tmp_path):
    header = (HEADERS / "optap_mstx.h").read_text()
    names = {f"{prefix}_{kind.upper()}": each.id for kind, each in BY_KIND.items() for prefix in ("MSTX", "OPTAP")}
    claims = [f"static_assert({name} == {id});" for name, id in names.items() if f"    {name}" in header]
    assert len(claims) == 24
    (source := tmp_path / "ids.cpp").write_text(
        "\n".join(["#include <optap_mstx.h>", "#include <optap_dsa.h>", *claims])
    )
    compile_native(tmp_path / "ids.o", "-c", "-std=c++17", f"-I{HEADERS}", source)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "-DFIXED"])
def test_the_example_races_until_it_is_fixed(tmp_path, flags):
    source = ROOT / "examples/sanitizer/add_in_c.c"
    command = ["sh", "-c", f"{need_program('cc')} -Wall -Werror {flags} {source} -lascendcl -lruntime -o app && ./app"]
    done = profile(tmp_path, command, flags=["--simulate", "Ascend910B3", "--sanitize"], cwd=tmp_path)
    fault, cause = (source.read_text().partition(mark)[0].count("\n") + 1 for mark in ("/* fault", "/* cause"))
    found = done.session.check()[["kind", "kernel", "line", "other_line", "repeats"]].to_numpy().tolist()
    assert found == ([] if flags else [["raw_race", "add", fault, cause, 8]])
