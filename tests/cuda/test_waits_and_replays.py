"""Syncs, overheads, contexts and graph replays, on the stand-ins."""

import pytest

import optap
from cuda.nvidia import program
from importers.test_waits_and_graphs import ordinals, values
from support import execute, profile

pytestmark = pytest.mark.slow

WAITS = """
    import threading
    driver.new_stream.restype = ctypes.c_uint64
    def api(name, *words, status=0):
        driver.cuda_call_with(name.encode(), (ctypes.c_uint64 * 3)(*words), status)
    driver.cuInit(0)
    a, b, event = driver.new_stream(20), driver.new_stream(24), 0x1000
    api("cudaEventSynchronize", event)  # never recorded
    api("cudaEventRecord", event, a); api("cudaStreamWaitEvent", b, event)
    def on_the_other_gpu():
        driver.use_context(2)
        api("cuEventRecordWithFlags", event, 0)
        api("cudaStreamSynchronize", a)
    thread = threading.Thread(target=on_the_other_gpu); thread.start(); thread.join()
    api("cudaStreamWaitEvent", 0, event); api("cudaEventQuery", event); api("cudaEventSynchronize", event)
    api("cudaStreamSynchronize_ptsz", 0); api("cudaStreamSynchronize", 2); api("cudaStreamSynchronize_ptsz", 1)
    api("cudaStreamSynchronize", 0xdead, status=400)
    api("cudaEventDestroy", event); api("cudaEventSynchronize", event)
    with capture():
        api("cudaEventRecord", event, a); api("cudaStreamWaitEvent", b, event)
    call("cudaDeviceSynchronize")
    launch("first use", "full queue"); call("cudaMemcpyPeer")
    driver.use_context(3); launch("in a second context")
"""

REPLAYS = """
    import optap, torch
    library = torch.library.Library("demo", "DEF")
    def define(name, work):
        library.define(f"{name}(Tensor x) -> ()"); library.impl(name, lambda x: work() or None, "CPU")
    define("matmul", lambda: launch("gemm", "epilogue"))
    define("fetch", lambda: call("cudaMemcpy"))
    define("region", lambda: call("cudaGraphLaunch"))
    class Layer(torch.nn.Module):
        def forward(self, x):
            torch.ops.demo.matmul(x); torch.ops.demo.fetch(x)
    model = torch.nn.ModuleDict({"layer": Layer()})
    driver.cuInit(0)
    with capture():
        model["layer"](torch.ones(1)); launch("outside ops")
    optap.step()
    for number in range(800):  # so that the names of the capture have expired in the ring
        with optap.range(f"{number:060000}"): pass
    call("cudaGraphLaunch"); optap.step()
    torch.ops.demo.region(torch.ones(1)); optap.step()
"""


@pytest.fixture(scope="module")
def waits(tmp_path_factory, stand_in):
    folder = tmp_path_factory.mktemp("waits")
    return profile(folder, program(folder, WAITS), env=stand_in).session


def test_each_wait_says_what_it_waited_for(waits):
    first, second, _ = waits.runtime_calls[waits.runtime_calls["name"].str.contains("EventRecord")]["id"]
    assert values(waits.syncs, "kind", "stream", "awaited_context", "awaited_stream", "awaited_call") == [
        ["event", None, None, None, None],
        ["stream_wait", 24, 1, 20, first],
        ["stream", None, 1, 20, None],
        ["stream_wait", 7, 2, 7, second],
        ["event", None, 2, 7, second],
        ["stream", None, 1, 13, None],
        ["stream", None, 1, 13, None],
        ["stream", None, 1, 7, None],
        ["event", None, None, None, None],
        ["device", None, 1, None, None],
    ]
    assert ordinals(waits, waits.syncs, "device", "awaited_device")[:4] == [[1, None], [1, 1], [1, 1], [1, 0]]
    calls = waits.runtime_calls.set_index("id").loc[waits.syncs["call"]]
    assert values(waits.syncs, "start_ns", "duration_ns") == values(calls, "start_ns", "duration_ns")


def test_overheads_name_the_call_that_they_held_up(waits):
    first, second, _ = waits.kernels["call"]
    assert values(waits.overheads, "name", "cause", "duration_ns", "call") == [
        ["Lazy Function Loading", "compile", 40, first],
        ["Command Buffer Full", "launch", 40, second],
    ]
    assert waits.integrity.finished and not (waits.integrity.dropped or waits.integrity.warnings)


def test_buffers_for_the_probes_own_flushes_are_no_overhead(tmp_path, stand_in):
    session = profile(tmp_path, program(tmp_path, "driver.cuInit(0); launch('new buffer')"), env=stand_in).session
    assert values(session.overheads, "name", "call") == [["Activity Buffer Request", *session.kernels["call"]]]


@pytest.mark.parametrize(("before", "inside"), [("begin()", "pass"), ("pass", "begin()")])
def test_a_block_that_ends_during_a_capture_leaves_it_valid(tmp_path, stand_in, before, inside):
    source = f"""
        import optap
        begin = lambda: call("cudaStreamBeginCapture")
        driver.cuInit(0); {before}
        with optap.profile():
            {inside}; launch("captured")
        print(call("cudaStreamEndCapture"))
    """
    done = execute(program(tmp_path, source), env=stand_in)
    assert done.stdout == "0\n", done.stderr


def test_contexts_resources_and_both_ends_of_a_peer_copy(waits):
    facts = values(waits.kernels, "context", "stream", "registers", "shared_memory_bytes", "graph", "capture_op")
    assert facts == [[context, 7, 40, 1072, None, None] for context in (1, 1, 3)]
    assert ordinals(waits, waits.transfers, "device", "source_device", "destination_device") == [[1, 1, 0]]
    assert set(waits.devices.query("runtime == 'cuda'")["name"]) == {"Stand-in GPU"}


@pytest.fixture(scope="module")
def replays(tmp_path_factory, stand_in):
    folder = tmp_path_factory.mktemp("replays")
    return profile(folder, program(folder, REPLAYS), env=stand_in, flags=["--stacks"]).session


def test_a_replayed_task_names_the_op_and_module_that_captured_it(replays):
    [matmul] = replays.ops.query("name == 'demo::matmul'").itertuples()
    captured = [matmul.id, matmul.module, matmul.line]
    assert "Layer" in matmul.module
    assert values(replays.kernels, "name", "op_stack", "capture_op", "capture_module", "capture_line") == [
        ["gemm", '["demo::matmul"]', *captured],
        ["epilogue", '["demo::matmul"]', *captured],
        ["outside ops", None, None, None, None],
        ["gemm", '["demo::region", "demo::matmul"]', *captured],
        ["epilogue", '["demo::region", "demo::matmul"]', *captured],
        ["outside ops", '["demo::region"]', None, None, None],
    ]
    assert values(replays.kernels[:2], "graph", "graph_node") == [[2, 2 << 32], [2, 2 << 32 | 1]]
    assert values(replays.transfers, "op_name", "graph_node") == [["demo::fetch", 2 << 32 | 2]] * 2


def test_its_time_counts_for_that_op_in_the_step_of_the_replay(replays):
    columns = ["calls", "self_device_ns", "device_ns"]
    by_op = replays.op_summary().set_index("name")[columns]
    assert by_op.loc[["demo::matmul", "demo::region"]].values.tolist() == [[1, 6000, 6000], [1, 1500, 4510]]
    assert optap.load(replays.path, steps=0).kernels.empty
    last = optap.load(replays.path, steps=2)
    assert list(last.op_summary().set_index("name").loc["demo::matmul", columns]) == [0, 3000, 3000]
    by_module, by_line = last.module_summary(), last.line_summary()
    assert values(by_module.dropna(subset="module"), "self_device_ns", "top_op") == [[3010, "demo::matmul"]]
    assert sorted(by_line["self_device_ns"]) == [1500, 3010]


@pytest.mark.filterwarnings("error::optap.OptapWarning")
def test_a_replayed_kernel_has_the_source_and_class_of_its_capture(replays):
    [matmul] = replays.ops.query("name == 'demo::matmul'").itertuples()
    captured = replays.kernels.dropna(subset="capture_op")
    assert values(captured, "module", "file", "line") == [[matmul.module, matmul.file, matmul.line]] * 4
    by_class = replays.narrow(steps=2).module_summary(by_class=True).dropna(subset="module_class")
    assert values(by_class, "module_class", "self_device_ns") == [["Layer", 3010]]
