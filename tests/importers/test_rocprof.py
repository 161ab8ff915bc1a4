import pandas as pd
import pytest

import optap
from importers.vendor_files import load_and_check_sample, refusal, write
from support import sample

TIMES = "Correlation_Id,Start_Timestamp,End_Timestamp"
KERNELS = f"Kind,Agent_Id,Queue_Id,Kernel_Name,Workgroup_Size_X,Grid_Size_X,{TIMES}"
CALLS = f"Domain,Function,Process_Id,Thread_Id,{TIMES}"
COPIES = f"Kind,Direction,Source_Agent_Id,Destination_Agent_Id,{TIMES}"
AGENTS = [
    "Node_Id,Logical_Node_Id,Agent_Type,Cu_Count,Name,Product_Name",
    "0,0,CPU,48,EPYC,EPYC",
    "1,1,GPU,104,gfx90a,",
    "2,2,GPU,304,gfx942,AMD Instinct MI300X",
]


@pytest.mark.parametrize("name", ["llamacpp_decode_kernel_trace", "v3_6.2_kernel_trace"])
def test_samples(name):
    session = load_and_check_sample(f"rocprof/{name}.csv")
    assert session.devices[["vendor", "name", "runtime"]].values.tolist() == [["amd", "unknown", "hip"]]


def test_v1_agrees_with_its_stats_file():
    session = load_and_check_sample("rocprof/v1_results.csv")
    theirs = pd.read_csv(sample("rocprof/v1_results.stats.csv")).iloc[:, :4].values.tolist()
    assert session.kernel_summary()[["name", "calls", "total_ns", "mean_ns"]].values.tolist() == theirs
    assert session.kernels[["grid_x", "block_x", "pid"]].values[0].tolist() == [134217728 // 256, 256, 2046349]


def test_the_samples_folder_keeps_three_runs_apart():
    session = optap.load(sample("rocprof"))
    assert (len(session.devices), len(session.kernels), len(session.runtime_calls)) == (3, 1155, 920)
    assert list(session.transfers.direction) == ["host_to_device", "device_to_host"]
    launched = session.kernels.merge(session.runtime_calls, left_on="call", right_on="id", suffixes=("", "_call"))
    traces = [pd.read_csv(sample(f"rocprof/llamacpp_decode_{kind}_trace.csv")) for kind in ("kernel", "hip_api")]
    assert len(launched) == traces[0].Correlation_Id.isin(traces[1].Correlation_Id).sum() > 0
    assert (launched.start_ns > launched.start_ns_call).all()


@pytest.mark.parametrize("agent", ["2", "Agent 2", "GPU 1"])
def test_each_process_has_its_own_agents_and_correlation_ids(agent, tmp_path):
    for pid in (11, 12):
        write(tmp_path / f"{pid}_agent_info.csv", *AGENTS)
        write(tmp_path / f"{pid}_hip_api_trace.csv", CALLS, f"HIP_RUNTIME_API,hipLaunchKernel,{pid},5,1,{pid},50")
        write(tmp_path / f"{pid}_kernel_trace.csv", KERNELS, f"KERNEL_DISPATCH,{agent},3,ncclDevKernel,64,100,1,60,90")
    session = optap.load(tmp_path)
    facts = session.devices[["pid", "ordinal", "name", "family", "cores"]].values.tolist()
    assert facts == [[pid, 1, "AMD Instinct MI300X", "CDNA3", 304] for pid in (11, 12)]
    assert (
        list(session.runtime_calls.set_index("id").pid[session.kernels.call]) == list(session.kernels.pid) == [11, 12]
    )
    assert session.kernels[["grid_x", "stream", "communication"]].values.tolist() == [[2, 3, True]] * 2


@pytest.mark.parametrize("suffix", [" (1)", "_2"])
def test_runs_with_one_prefix_are_told_apart_by_what_follows(suffix, tmp_path):
    for pid, own in ((11, ""), (12, suffix)):
        write(tmp_path / f"out_agent_info{own}.csv", *AGENTS)
        write(tmp_path / f"out_hip_api_trace{own}.csv", CALLS, f"HIP_RUNTIME_API,hipLaunchKernel,{pid},5,1,{pid},50")
        write(tmp_path / f"out_kernel_trace{own}.csv", KERNELS, f"KERNEL_DISPATCH,2,3,k,64,100,1,{50 + pid},90")
    session = optap.load(tmp_path)
    assert list(session.runtime_calls.set_index("id").pid[session.kernels.call]) == [11, 12]
    assert list(session.kernels.pid) == [11, 12] and list(session.devices.family) == ["CDNA3"] * 2
    assert "and 1 other capture state no rank" in session.integrity.warnings[0]


def test_copies_belong_to_the_gpu_and_markers_become_ranges(tmp_path):
    write(tmp_path / "7_agent_info.csv", *AGENTS)
    copies = [
        ("HOST_TO_DEVICE", 0, 1),
        ("DEVICE_TO_HOST", 1, 0),
        ("DEVICE_TO_DEVICE", 1, 1),
        ("DEVICE_TO_DEVICE", 1, 2),
    ]
    rows = [f"MEMORY_COPY,MEMORY_COPY_{way},{a},{b},0,{i + 1},9" for i, (way, a, b) in enumerate(copies)]
    write(tmp_path / "7_memory_copy_trace.csv", COPIES, *rows)
    write(tmp_path / "7_marker_api_trace.csv", CALLS, "MARKER_CORE_API,mark,7,7,1,5,5", "MARKER_CORE_API,fwd,7,8,2,6,9")
    session = optap.load(tmp_path)
    assert list(session.transfers.direction) == ["host_to_device", "device_to_host", "device_to_device", "peer_to_peer"]
    assert list(session.devices.name) == ["gfx90a"] and session.transfers.bytes.isna().all()
    assert session.ranges[["name", "tid", "duration_ns"]].values.tolist() == [["fwd", 8, 3]]
    assert session.runtime_calls.empty


def test_v2(tmp_path):
    header = "Dispatch_ID,GPU_ID,Queue_ID,PID,TID,GRD,WGR,Kernel_Name,Start_Timestamp,End_Timestamp,Correlation_ID"
    session = optap.load(write(tmp_path / "results_k.csv", header, "", '1,4,1,77,77,640,64,"f(char*, int)",5,9,0'))
    assert session.kernels[["name", "pid", "grid_x", "duration_ns"]].values.tolist() == [["f(char*, int)", 77, 10, 4]]


def test_times_that_were_not_collected_are_counted(tmp_path):
    rows = [f"KERNEL_DISPATCH,1,1,k,1,1,1,{times}" for times in ("0,0", "9,5", "5,9")]
    session = optap.load(write(tmp_path / "k.csv", KERNELS, *rows))
    assert (len(session.kernels), session.integrity.invalid) == (1, 2)


@pytest.mark.parametrize("end", ["", "80"])
def test_a_cut_inside_the_last_number_is_noticed(end, tmp_path):
    (tmp_path / "api.csv").write_text(f"{CALLS}\nHIP,hipFree,1,1,1,5000,6000\nHIP,hipFree,1,1,2,7000,{end}")
    session = optap.load(tmp_path)
    assert (session.integrity.finished, session.integrity.invalid) == (False, 0)
    assert len(session.runtime_calls) == 1 and "cut off in line 3" in session.integrity.warnings[0]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["Name,Calls,TotalDurationNs,AverageNs", "k,1,5,5"], "give the kernel_trace.csv"),
        ([f"Agent_Id,Queue_Id,Kernel_Id,{TIMES}", "1,1,16,1,5,9"], "lacks the column with the kernels' names"),
        (AGENTS, "only lists devices"),
        (["Index,KernelName,gpu-id,queue-id", "0,k,0,0"], "--timestamp on"),
        ([f"Agent_Id,Kernel_Name,Counter_Name,Counter_Value,{TIMES}", "1,k,SQ_WAVES,4,1,5,9"], "only counters"),
        ([KERNELS, "KERNEL_DISPATCH,1,1,k,1,1,1,3.42331E+14,3.42331E+14"], "line 2: Start_Timestamp '3.42331E+14' has"),
        ([KERNELS, "KERNEL_DISPATCH,1,1,k,1,1,1,1.000,2.000"], "line 2: Start_Timestamp '1.000' has thousands"),
        ([KERNELS, "KERNEL_DISPATCH,left,1,k,1,1,1,5,9"], "line 2: Agent_Id 'left' is not an agent's number"),
    ],
)
def test_refusals(lines, cause, tmp_path):
    assert cause in refusal(write(tmp_path / "t.csv", *lines))
