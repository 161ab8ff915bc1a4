"""Importing PyTorch traces: speed beside HolisticTraceAnalysis, memory, and growth with size.

HolisticTraceAnalysis is installed on first use, in an environment of its own under build/. The largest trace needs
3 GB in the temporary folder.
"""

import subprocess
import sys

from common import HERE, OPTAP, Figure, alternate, run, scratch

HTA = ["HolisticTraceAnalysis==0.5.0", "pandas==2.*"]  # it fails on pandas 3
HTA_FOLDER = HERE.parent / "build/hta"
MB = 10**6
LAUNCHES_PER_STEP = 2000

# Both clocks start once the library is imported.
WITH_OPTAP = """
import json, sys, time
import optap, optap.session
began = time.perf_counter()
breakdown = optap.load(sys.argv[1]).breakdown()
print(json.dumps({
    "seconds": time.perf_counter() - began,
    "compute_us": int(breakdown["compute_ns"].sum()) / 1000,
    "peak_bytes": int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024,
}))
"""
WITH_HTA = """
import json, sys, time
from hta.trace_analysis import TraceAnalysis
began = time.perf_counter()
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
breakdown = analysis.get_temporal_breakdown(visualize=False)
print(json.dumps({"seconds": time.perf_counter() - began, "compute_us": float(breakdown["compute_time(us)"].sum())}))
"""

HEADER = """{
  "schemaVersion": 1,
  "deviceProperties": [{"id": 0, "name": "NVIDIA H100", "computeMajor": 9, "computeMinor": 0, "numSms": 132}],
  "distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 1},
  "baseTimeNanoseconds": 1767189312000000000,
  "traceEvents": ["""
FOOTER = '\n  {"name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": "", "ts": 0}\n]}\n'
HOST, DEVICE = '"pid": 4000, "tid": 4000', '"pid": 0, "tid": 7'
KERNEL_ARGS = (
    '"queued": 0, "device": 0, "context": 1, "stream": 7, "registers per thread": 40, "shared memory": 400, '
    '"blocks per SM": 4.740741, "warps per SM": 75.851852, "grid": [512, 1, 1], "block": [256, 1, 1], '
    '"est. achieved occupancy %": 75'
)


def complete(category, name, track, start_ns, duration_ns, args):
    return (
        f'\n  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", {track},\n'
        f'    "ts": {start_ns // 1000}.{start_ns % 1000:03}, "dur": {duration_ns // 1000}.{duration_ns % 1000:03},\n'
        f'    "args": {{\n      {args}\n    }}\n  }},'
    )


def flow(phase, number, track, start_ns):
    return (
        f'\n  {{\n    "ph": "{phase}", "id": {number}, {track}, "ts": {start_ns // 1000}.{start_ns % 1000:03},\n'
        '    "cat": "ac2g", "name": "ac2g"\n  },'
    )


def launch(number, start_ns):
    """Three nested ops, a call, its kernel and the flow between them: about the mix in a training trace."""
    kind, size, last_op = number % 97, 64 * (1 + number % 41), 3 * number + 3
    inputs = f'"Input type": ["float", "float", "Scalar"], "Input Dims": [[{size}, 768], [768, {kind + 1}], []]'
    for depth in range(3):
        args = f'"External id": {3 * number + depth + 1}, "Sequence number": {number}, {inputs}, "Ev Idx": {number}'
        yield complete("cpu_op", f"aten::op{kind}_{depth}", HOST, start_ns + 2011 * depth, 40_123 - 5000 * depth, args)
    links = f'"External id": {last_op}, "correlation": {number + 1}'
    name = f"void at::native::elementwise_kernel<128, {kind}, at::native::Functor<float> >(int, at::Array<char*, 3>)"
    yield complete("cuda_runtime", "cudaLaunchKernel", HOST, start_ns + 10_007, 6543, f'{links}, "cbid": 211')
    yield flow("s", number + 1, HOST, start_ns + 10_007)
    yield complete("kernel", name, DEVICE, start_ns + 20_000, 1000 * (5 + kind % 30), f"{links}, {KERNEL_ARGS}")
    yield flow("f", number + 1, DEVICE, start_ns + 20_000)


def write_trace(folder, size):
    """Alone in its folder, which is what HolisticTraceAnalysis opens."""
    folder.mkdir()
    with (folder / "trace.json").open("w") as file:
        written, step, step_ns = file.write(HEADER), 0, LAUNCHES_PER_STEP * 50_000
        while written < size:
            start_ns = 4_458_676_000_000_000 + step * step_ns
            events = [complete("user_annotation", f"ProfilerStep#{step}", HOST, start_ns, step_ns, '"Ev Idx": 0')]
            for index in range(LAUNCHES_PER_STEP):
                events += launch(step * LAUNCHES_PER_STEP + index, start_ns + index * 50_000)
            written += file.write("".join(events))
            step += 1
        file.write(FOOTER)
    return folder, step


def hta_python():
    python, ready = HTA_FOLDER / "bin/python", HTA_FOLDER / HTA[0]
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", HTA_FOLDER], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *HTA], check=True)
        ready.touch()
    return python


def with_optap(folder):
    return run([sys.executable, "-c", WITH_OPTAP, folder], whole=False).result


def with_hta(folder):
    return run([hta_python(), "-c", WITH_HTA, folder], whole=False).result


def beside_hta(folder, rounds):
    trace, _ = write_trace(folder / "compared", 50 * MB)
    compute_us = with_optap(trace)["compute_us"]

    def seconds(result):
        if result["compute_us"] != compute_us:
            sys.exit(f"the breakdowns differ: {result['compute_us']} and {compute_us} µs of compute")
        return result["seconds"]

    # A run of under a second falls wholly in a slow spell or wholly outside it.
    medians = alternate(3 * rounds, optap=lambda: seconds(with_optap(trace)), hta=lambda: seconds(with_hta(trace)))
    detail = f"{medians['optap']:.2f} s against {medians['hta']:.2f} s"
    speedup = medians["hta"] / medians["optap"]
    yield Figure("Load and breakdown of 50 MB, against HTA", speedup, "times faster", None, 5, detail, goal=10)

    (exported := folder / "exported").mkdir()
    subprocess.run([*OPTAP, "export", trace, "-o", exported / "timeline.json"], check=True)
    share = 100 * with_hta(exported)["compute_us"] / compute_us
    yield Figure("Compute time that HTA finds in the exported timeline", share, "%", at_least=100)


def growth(folder, rounds):
    (small, few), (large, many) = write_trace(folder / "small", 50 * MB), write_trace(folder / "large", 500 * MB)
    medians = alternate(rounds, small=lambda: with_optap(small)["seconds"], large=lambda: with_optap(large)["seconds"])
    ratio = medians["large"] / medians["small"] * (10 * few / many)
    detail = f"{medians['small']:.2f} s for {few} steps, {medians['large']:.2f} s for {many}"
    yield Figure("Time for ten times the events", ratio, "times", at_most=12, detail=detail)


def memory(folder, _rounds):
    result = with_optap(write_trace(folder / "huge", 2000 * MB)[0])
    detail = f"{result['seconds']:.0f} s"
    yield Figure("Peak memory for a 2 GB trace", result["peak_bytes"] / MB, "MB", at_most=1000, detail=detail)


def measure(rounds):
    for part in (beside_hta, growth, memory):
        with scratch() as folder:
            yield from part(folder, rounds)
