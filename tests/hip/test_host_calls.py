"""The hooks on stand-ins for HIP. Where a test takes an installation, rows must agree with and without the SDK."""

import pytest

from hip.rocm import SCALE

TIMINGS = {"old": "enqueue", "wheel": "device", "whole": "device"}
everywhere = pytest.mark.parametrize("installation", TIMINGS)


def ordinals(recording, frame):
    by_number = {row["device"]: row["ordinal"] for row in recording.rows("devices") if row["runtime"] == "hip"}
    return [by_number.get(device, "host") for device in recording.rows(frame, "device")]


@everywhere
def test_every_form_of_launch_is_one_kernel_tied_to_its_call(run, installation):
    source = """
        stub, function = register(), made_by(hip.hipModuleGetFunction, None, b"triton_add")
        for name in "hipLaunchKernel hipLaunchKernel_spt hipExtLaunchKernel hipLaunchCooperativeKernel".split():
            launch(stub, using=hip[name])
        config = Config(Dim3(2, 1, 1), Dim3(64, 1, 1))
        hip.hipLaunchKernelExC(byref(config), stub, None)
        hip.hipConfigureCall(config.grid, config.block, c_size_t(0), None)
        hip.hipLaunchByPtr(stub)
        hip.hipDrvLaunchKernelEx(byref(config), function, None, None)
        rest = [1, 1, 64, 1, 1, *[None] * 7]
        hip.hipModuleLaunchKernel(function, 2, *rest)
        hip.hipModuleLaunchCooperativeKernel(function, 2, *rest)
        hip.hipExtModuleLaunchKernel(function, 100, *rest)
        mangled = "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j"
        hip[mangled](function, 128, *rest)
    """
    recording = run(installation, source)
    calls = dict(recording.rows("runtime_calls", "id", "name"))
    by_stub = "LaunchKernel LaunchKernel_spt ExtLaunchKernel LaunchCooperativeKernel LaunchKernelExC LaunchByPtr"
    by_function = "DrvLaunchKernelEx ModuleLaunchKernel ModuleLaunchCooperativeKernel" + " ExtModuleLaunchKernel" * 2
    assert [(calls[call], name) for call, name in recording.rows("kernels", "call", "name")] == [
        *((f"hip{call}", SCALE) for call in by_stub.split()),
        *((f"hip{call}", "triton_add") for call in by_function.split()),
    ]
    assert len(calls) == 12
    shapes = recording.rows("kernels", "grid_x", "grid_y", "block_x", "engine", "timing")
    assert set(shapes) == {(2, 1, 64, "gpu", TIMINGS[installation])}
    assert (recording.warnings, recording.dropped, recording.invalid) == ([], 0, 0)


@everywhere
def test_a_failed_call_has_its_status_leaves_its_error_and_does_no_work(run, installation):
    source = """
        print(launch(register(), threads=0), hip.hipPeekAtLastError())
        print(hip.hipLaunchKernelExC(None, None, None), hip.hipMemcpy(None, None, c_size_t(64), 1))
        print(hip.hipSetDevice(7), hip.hipMalloc(byref(c_void_p()), c_size_t(2**62)), hip.hipPeekAtLastError())
    """
    recording = run(installation, source)
    assert recording.rows("runtime_calls", "status") == [9, 1, 1, 101, 2]
    assert recording.rows("kernels") == recording.rows("transfers") == recording.rows("memory") == []


@everywhere
def test_work_goes_to_the_device_of_its_stream_or_else_of_its_thread(run, installation):
    source = """
        import threading
        class Launch(Structure):
            _fields_ = [("stub", c_void_p), ("grid", Dim3), ("block", Dim3), ("rest", c_size_t * 2), ("on", c_void_p)]
        stub, first = register(), made_by(hip.hipStreamCreate)
        hip.hipSetDevice(1)
        second = made_by(hip.hipStreamCreate)
        for stream in (None, first, second):
            launch(stub, stream)
        launch(stub, using=hip.hipLaunchKernel_spt)
        thread = threading.Thread(target=lambda: launch(stub, using=hip.hipLaunchKernel_spt))
        thread.start()
        thread.join()
        both = [Launch(stub, Dim3(1, 1, 1), Dim3(1, 1, 1), on=stream) for stream in (first, second)]
        hip.hipExtLaunchMultiKernelMultiDevice((Launch * 2)(*both), 2, 0)
    """
    recording = run(installation, source)
    starts, streams = recording.rows("kernels", "start_ns"), recording.rows("kernels", "stream")
    _, devices, streams = zip(*sorted(zip(starts, ordinals(recording, "kernels"), streams, strict=True)), strict=True)
    assert (devices, streams[:6]) == ((1, 0, 1, 1, 0, 0, 1), (0, 1, 2, 3, 4, 1))


@pytest.mark.parametrize(("installation", "uuid"), [("old", None), ("wheel", "GPU-0123456789abcde0")])
def test_a_device_is_summarised_once_from_either_layout_of_its_properties(run, installation, uuid):
    recording = run(installation, "for device in (0, 1, 0): hip.hipSetDevice(device)")
    first, second = (row for row in recording.rows("devices") if row["runtime"] == "hip")
    assert (first["vendor"], first["name"], first["arch"], first["uuid"]) == ("amd", "Stand-in GPU", "gfx90a", uuid)
    assert (first["cores"], first["memory_bytes"], first["simulated"]) == (104, 64 << 30, False)
    assert (second["ordinal"], second["arch"], second["cores"]) == (1, "gfx942", 105)
    assert "gfx942" in second["name"]  # it has no marketing name


def test_miopens_override_comes_from_the_profiled_process(run):
    recording = run("old", "import os; os.environ['MIOPEN_DEVICE_ARCH'] = 'gfx908'; hip.hipSetDevice(0)")
    assert "gfx908" in recording.rows("devices", "arch")


def test_a_function_from_hipgetprocaddress_is_hooked(run):
    source = """
        address = c_void_p()
        hip.hipGetProcAddress(b"hipLaunchKernel", byref(address), 600, c_uint64(0), None)
        launch(register(), using=CFUNCTYPE(c_int)(address.value))
    """
    assert run("wheel", source).rows("kernels", "name") == [SCALE]


@pytest.mark.parametrize(
    ("installation", "replay"), [("old", ["(graph)"]), ("wheel", [SCALE, "second"]), ("whole", [SCALE, "second"])]
)
def test_captured_launches_count_only_when_the_graph_runs(run, installation, replay):
    source = """
        first, second, stream = register(), register("second", 0x2000), made_by(hip.hipStreamCreate)
        hip.hipStreamBeginCapture(stream, 0)
        launch(first, stream)
        launch(second, stream)
        hip.hipStreamEndCapture(stream, byref(graph := c_void_p()))
        for _ in range(2):
            print(hip.hipGraphLaunch(graph, None), hip.hipPeekAtLastError())
    """
    recording = run(installation, source)
    assert recording.rows("kernels", "name") == replay * 2
    calls = dict(recording.rows("runtime_calls", "id", "name"))
    assert {calls[call] for call in recording.rows("kernels", "call")} == {"hipGraphLaunch"}


def test_transfers_have_their_direction_and_size(run):
    source = """
        at, size = c_void_p(0x5000), c_size_t
        for kind in (0, 1, 2, 3, 4, 1024):
            hip.hipMemcpy(at, at, size(100), kind)
        hip.hipMemcpy(at, at, size(0), 1)
        hip.hipMemcpyWithStream(at, at, size(5), 1, made_by(hip.hipStreamCreate))
        hip.hipMemcpyDtoH(at, at, size(6))
        hip.hipMemcpy2DAsync(at, size(64), at, size(64), size(7), size(3), 2, None)
        hip.hipMemcpyPeer(at, 1, at, 0, size(2**33))
        hip.hipMemsetAsync(at, 0, size(9), None)
        hip.hipMemsetD32(at, 0, size(10))
    """
    recording = run("old", source)
    kinds = ["host_to_host", "host_to_device", "device_to_host", "device_to_device", "unknown", "device_to_device"]
    assert recording.rows("transfers", "direction", "bytes", "stream") == [
        *((kind, 100, 0) for kind in kinds),
        ("host_to_device", 5, 1),
        ("device_to_host", 6, 0),
        ("device_to_host", 21, 0),
        ("peer_to_peer", 2**33, 0),
        ("fill", 9, 0),
        ("fill", 40, 0),
    ]
    assert set(recording.rows("transfers", "timing")) == {"enqueue"}


def test_a_free_has_the_size_and_device_of_its_allocation(run):
    source = """
        size = c_size_t
        blocks = [made_by(hip.hipMalloc, size(10)), made_by(hip.hipMallocManaged, size(20), 1)]
        hip.hipSetDevice(1)
        blocks += [made_by(hip.hipMallocPitch, byref(size()), size(100), size(3))]
        pinned = made_by(hip.hipHostMalloc, size(40), 0)
        assert hip.hipFreeAsync(blocks[0], c_void_p(1)) != 0
        for block in [*blocks, None]:
            hip.hipFree(block)
        hip.hipHostFree(pinned)
        hip.hipMemMap(c_void_p(0x7000), size(50), size(0), None, size(0))
        hip.hipMemUnmap(c_void_p(0x7000), size(50))
    """
    recording = run("old", source)
    blocks = [(10, "device"), (20, "managed"), (768, "device"), (40, "pinned")]
    assert recording.rows("memory", "event", "bytes", "allocator") == [
        *(("alloc", *block) for block in blocks),
        *(("free", *block) for block in blocks),
        ("alloc", 50, "mapped"),
        ("free", 50, "mapped"),
    ]
    assert ordinals(recording, "memory") == [0, 0, 1, "host"] * 2 + [1, 1]


def test_sizes_stay_right_through_thousands_of_allocations_on_several_threads(run):
    source = """
        import random
        from concurrent.futures import ThreadPoolExecutor
        def churn(seed):
            blocks = [made_by(hip.hipMalloc, c_size_t(size)) for size in range(1, 1001)]
            random.Random(seed).shuffle(blocks)
            for block in blocks:
                hip.hipFree(block)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(churn, range(6)))
    """
    live, rows = {}, run("old", source).rows("memory", "start_ns", "event", "address", "bytes")
    for _, event, address, size in sorted(rows):
        if event == "alloc":
            assert live.setdefault(address, size) == size
        else:
            assert live.pop(address) == size
    assert (len(rows), live) == (12000, {})
