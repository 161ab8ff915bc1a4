"""The CUDA programs of the hardware check. Each prints one line of JSON."""

import collections
import contextlib
import ctypes
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, record_function

BLOCKS = 20


def torch_profiler():
    return torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], record_shapes=True)


def training_step(width, layers, batch, length):
    layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.1, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.randn(batch, length, width).pin_memory()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(data.cuda(non_blocking=True)).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def gpt2_sized():
    return training_step(768, 12, 8, 1024)


def tiny():
    a = torch.ones(4, device="cuda")

    def block():
        for _ in range(1000):
            torch.add(a, a)

    return block


def mixed():
    """Eager training, a Triton kernel, a graph, and copies each way."""
    step = training_step(768, 4, 8, 512)
    x = torch.randn(2048, 2048, device="cuda")
    compiled = torch.compile(lambda x: (x.sin() * 2).cos().sum(0))
    graph = torch.cuda.CUDAGraph()
    torch.tanh(x)
    with torch.cuda.graph(graph):
        torch.tanh(x).mul_(2)

    def block():
        step()
        compiled(x)
        graph.replay()
        with torch.cuda.nvtx.range("copies"):
            x.clone().cpu()

    return block


def device_events(profile):
    totals = collections.defaultdict(lambda: [0, 0])
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            totals[event.name()][0] += 1
            totals[event.name()][1] += event.duration_ns()
    return totals


def warmed_up(workload):
    torch.manual_seed(0)
    block = workload()
    for _ in range(5):
        block()
    torch.cuda.synchronize()
    return block


def repeat(block, times):
    """Returns nanoseconds per block."""
    with record_function("measured"):
        began = time.perf_counter()
        for _ in range(times):
            block()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / times * 1e9


def plain():
    repeat(warmed_up(mixed), BLOCKS)
    return {"reserved": torch.cuda.memory_reserved()}


def peer():
    block = warmed_up(mixed)
    with torch_profiler() as profile:
        repeat(block, BLOCKS)
    return {"device_events": device_events(profile), "device": torch.cuda.get_device_name(), "torch": torch.__version__}


def in_a_block():
    import optap

    block = warmed_up(mixed)
    with optap.profile() as session:
        repeat(block, BLOCKS)
    with torch_profiler() as afterwards:
        repeat(block, BLOCKS)
    return {"kernels": len(session.kernels), "device_events": device_events(afterwards)}


def after_a_cpu_profile():
    block = warmed_up(mixed)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU]):
        torch.ones(1)
    with torch_profiler() as profile:
        repeat(block, BLOCKS)
    return {"device_events": device_events(profile)}


def exported(profile):
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        return json.loads(Path(file.name).read_text())["traceEvents"]


def with_the_monitor():
    block = warmed_up(tiny)
    config = torch.profiler._ExperimentalConfig(custom_profiler_config=json.dumps({"backend": "cupti_monitor"}))
    with torch.profiler.profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], experimental_config=config
    ) as profile:
        repeat(block, 1)
    return {"kernels": sum(event.get("cat") == "kernel" for event in exported(profile))}


def waits(trace=None):
    """Each kind of sync once, and with two GPUs a peer copy. Writes torch.profiler's view of that to `trace`."""
    x, side, event = torch.randn(2048, 2048, device="cuda"), torch.cuda.Stream(), torch.cuda.Event()
    config = torch.profiler._ExperimentalConfig(enable_cuda_sync_events=True)
    profiler = torch.profiler.profile(experimental_config=config) if trace else contextlib.nullcontext()
    with profiler, record_function("measured"):
        y = x @ x
        event.record()
        side.wait_event(event)
        with torch.cuda.stream(side):
            y.softmax(0)
        event.query()
        event.synchronize()
        side.synchronize()
        torch.cuda.synchronize()
    if trace:
        profiler.export_chrome_trace(trace)
    elif torch.cuda.device_count() > 1:
        x.to("cuda:1")
        torch.cuda.synchronize()
    return {"has_peers": torch.cuda.device_count() > 1 and torch.cuda.can_device_access_peer(0, 1)}


def replays(count, session=None):
    """Replays two kernels `count` times. With a paused `session`, it first goes on replaying through three windows."""
    model, x = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid()), torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        model(x)

    def part():
        for _ in range(int(count) // 10):
            graph.replay()
        torch.cuda.synchronize()

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    for _ in range(3 if session else 0):
        command = [sys.executable, "-m", "optap.cli", "capture", session, "--seconds", "1"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as capture:
            while capture.poll() is None:
                part()
        time.sleep(2.5)  # the longest that CUPTI stays on after a window
    sizes = [part() or resident_bytes() for _ in range(10)]
    return {"growth": sizes[-1] - sizes[4]}


def cupti():
    """The API version of the CUPTI that this PyTorch has loaded."""
    version = ctypes.c_uint32()
    torch.cuda.init()
    ctypes.CDLL(torch._C.__file__).cuptiGetVersion(ctypes.byref(version))
    has_monitor = version.value >= 130300 and all(map(importlib.util.find_spec, ("torch.profiler._cupti", "cupti")))
    return {"version": version.value, "has_monitor": has_monitor}


def collectives():
    """Two ranks on one GPU, which NCCL allows if it takes them for two hosts."""
    import torch.distributed as dist

    os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl")
    for size in (1000, 2000):
        dist.all_reduce(torch.ones(size, device="cuda"))
    torch.cuda.synchronize()
    dist.destroy_process_group()
    return {}


def abrupt():
    repeat(warmed_up(tiny), 50)
    print(json.dumps({"launched": 55_001}), flush=True)
    os._exit(0)


def timing(recorder=contextlib.nullcontext):
    blocks = {"tiny": warmed_up(tiny), "gpt2_sized": warmed_up(gpt2_sized)}
    with recorder():
        figures = {name: statistics.median(repeat(block, 20) for _ in range(5)) for name, block in blocks.items()}
        if recorder is torch_profiler:
            print(json.dumps(figures), flush=True)
            os._exit(0)  # rather than wait while it sorts its events
    return figures


def host_faults():
    """Returns each kind of fault that it makes, with its line."""
    torch.zeros(1 << 20, device="cuda").sum().item()  # leaves memory in PyTorch's pool, which is no leak
    [path] = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcudart" in line}
    runtime, driver, size = ctypes.CDLL(path), ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
    block, kept, host = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(8192)
    faults = []

    def fault(kind, _status):
        faults.append([kind, sys._getframe(1).f_lineno])

    runtime.cudaMalloc(ctypes.byref(block), size(4096))
    fault("leak", driver.cuMemAlloc_v2(ctypes.byref(kept), size(4096)))
    runtime.cudaMemcpy(block, host, size(4096), 1)
    fault("copy_out_of_bounds", runtime.cudaMemcpy(block, host, size(4097), 1))
    fault("copy_out_of_bounds", driver.cuMemsetD32_v2(block, 0, size(1025)))
    fault("invalid_free", runtime.cudaFree(ctypes.c_void_p(block.value + 256)))
    runtime.cudaFree(block)
    fault("use_after_free", runtime.cudaMemset(block, 0, size(16)))
    fault("double_free", runtime.cudaFree(block))
    runtime.cudaGetLastError()
    return {"faults": faults}


def steady_load():
    """Keeps the last GPU busy, and asks nvidia-smi about it meanwhile."""
    device = torch.cuda.device_count() - 1
    square, until = torch.randn(8192, 8192, device=device), time.monotonic() + 8
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    while time.monotonic() < until:
        (square @ square).sum().item()
    fields = "--query-gpu=memory.used,enforced.power.limit,clocks.max.sm,temperature.gpu"
    said = subprocess.check_output(["nvidia-smi", "-i", uuid, fields, "--format=csv,noheader,nounits"], text=True)
    return {"smi": [float(word) for word in said.split(",")]}


def timing_with_peer():
    timing(torch_profiler)


if __name__ == "__main__":
    sys.stdout.write(
        json.dumps(globals()[sys.argv[1]](*sys.argv[2:])) + "\n"
    )  # in one piece, since ranks share the pipe
