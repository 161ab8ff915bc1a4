"""What reports make of the vendors' tables: engines, exchanges, damage and missing ranks."""

import pytest

import optap
from importers.vendor_files import EPOCH_US, KERNEL_DETAILS, task, write
from optap.sinks.html.report import report_page
from support import cli


@pytest.mark.slow
@pytest.mark.lowest
def test_ai_cpu_tasks_are_named_in_tables_and_advice(tmp_path):
    tasks = [task("Add1", 0), task("Add7", 10, "40", "AI_CPU"), task("Add9", 60, "30", "AI_CPU")]
    path = write(tmp_path / "kernel_details.csv", KERNEL_DETAILS, *tasks)
    session = optap.load(path)
    assert list(session.kernel_summary()["engine"]) == ["ai_cpu", "ai_cpu", "ai_core"]
    assert list(session.kernel_summary(by_type=True)["engine"]) == ["ai_core, ai_cpu"]
    assert "Add7 (40.0 us) and Add9 (30.0 us)" in session.advice()["evidence"][0]
    assert cli("report", path, "--by", "kernel").stdout.splitlines()[2].split()[:2] == ["Add7", "ai_cpu"]
    assert ">ai_core, ai_cpu<" in report_page(session.query, "run")


def test_an_expert_exchange_is_known_by_its_op_type(tmp_path):
    exchange = f"1,2,node_7,MoeDistributeDispatchV2,MIX_AIV,{EPOCH_US + 5},300,48"
    session = optap.load(write(tmp_path / "kernel_details.csv", KERNEL_DETAILS, task(), exchange))
    assert session.breakdown()[["compute_ns", "communication_ns"]].values.tolist() == [[1500, 300_000]]


def test_an_overrun_and_a_zeroed_start_in_rocprofs_table(tmp_path):
    starts = [10**11 + 1000 * at for at in range(20)]
    lines = [f"1,k,{start},{start + (10**9 if start == starts[3] else 900)}" for start in starts]
    header = "Agent_Id,Kernel_Name,Start_Timestamp,End_Timestamp"
    session = optap.load(write(tmp_path / "7_kernel_trace.csv", header, *lines, f"1,k,0,{starts[-1]}"))
    assert list(session.kernels["duration_ns"]) == [900] * 19 and session.integrity.invalid == 2


def test_an_ascend_jobs_size_tells_which_ranks_are_missing(tmp_path):
    for rank in (0, 1):
        root = tmp_path / f"worker{rank}_ascend_pt"
        write(root / "ASCEND_PROFILER_OUTPUT/kernel_details.csv", KERNEL_DETAILS, task())
        write(root / f"profiler_info_{rank}.json", "{}")
        write(root / "profiler_metadata.json", '{"parallel_group_info": {"g": {"global_ranks": [0, 1, 2, 3]}}}')
    with pytest.warns(optap.OptapWarning, match="2 of 4 ranks: ranks 2-3 are missing"):
        optap.load(tmp_path).rank_summary()
