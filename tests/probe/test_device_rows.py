import pytest

import optap
from support import profile


@pytest.fixture(scope="module")
def run(tmp_path_factory, emit):
    return profile(tmp_path_factory.mktemp("devices"), [emit, "devices"], env={"MIOPEN_DEBUG_ENFORCE_DEVICE": "gfx908"})


def test_each_device_has_one_summary_resolved_in_the_programs_environment(run):
    cpu, gpu = run.session.devices.to_dict("records")
    assert (cpu["runtime"], cpu["family"]) == ("host", "cpu")
    assert (gpu["ordinal"], gpu["name"], gpu["arch"], gpu["db_id"]) == (3, "Stand-in", "gfx908", "gfx908_xnack")
    assert set(run.session.kernels["device"]) == {gpu["device"]}


def test_device_time_goes_to_the_launching_op_and_those_around_it(run):
    summary = run.session.op_summary().set_index("name")
    assert summary["self_device_ns"].to_dict() == {"outer": 2000, "inner": 460, "(unattributed)": 5}
    assert summary["device_ns"].to_dict() == {"outer": 2460, "inner": 460, "(unattributed)": 5}
    launched = run.session.kernels.merge(run.session.ops, left_on="op", right_on="id")
    assert set(zip(launched["name_x"], launched["name_y"], strict=True)) == {("direct", "outer"), ("nested", "inner")}


def test_impossible_times_are_counted_and_left_out(run):
    assert run.session.integrity.invalid == 3
    assert set(run.session.kernel_summary()["name"]) == {"direct", "nested", "ncclDevKernel_AllReduce"}
    assert "3 records with impossible times" in run.stderr


def test_communication_is_recognized_by_name(run):
    assert list(run.session.kernels.query("communication")["name"]) == ["ncclDevKernel_AllReduce"]


def test_a_step_owns_the_kernels_it_launched_however_late_they_run(run):
    second = optap.load(run.session.path, steps=1)
    assert list(second.steps["step"]) == [1]
    assert list(second.ops["name"]) == ["outer", "inner"]
    assert sorted(second.kernels["op"]) == sorted(second.ops["id"])


@pytest.mark.slow
def test_many_short_lived_processes_each_get_a_ring(tmp_path, emit):
    ops = profile(tmp_path, [emit, "ops=1", "churn=100"]).session.ops
    assert (len(ops), ops["pid"].nunique(), ops["id"].nunique()) == (101, 101, 101)
