"""Every frame, with what each column means. After a change, run docs/generate_tables.py to update docs/frames.md."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

# Collectors may import these from here, with the frames that they fill.
from optap.schema import FRAMES as FRAMES
from optap.schema import MAX_ID as MAX_ID
from optap.schema import MAX_TIME as MAX_TIME
from optap.schema import Batch as Batch
from optap.schema import Column as Column
from optap.schema import Frame as Frame
from optap.schema import OwnTrack, declare, flags, ids, ints, texts
from optap.util.arrays import ARROW_TYPES as ARROW_TYPES
from optap.util.arrays import Flags as Flags
from optap.util.arrays import Integers as Integers
from optap.util.arrays import Type as Type
from optap.util.arrays import int_array as int_array
from optap.util.arrays import text_array as text_array

_START = ints("start_ns", "When it began", climbs=True)
_TIMES = [*_START, *ints("duration_ns", "How long it took")]
_PROCESS = ints("rank_id pid", "Its process")
_THREAD = [*_PROCESS, *ints("tid", "Its thread")]
_DEVICE = ints("device", "Its row in `devices`", refers_to="device")
_FINISHED = flags("finished", "False if it never ended")
_ID = ids("id", "Unique among the session's ops and runtime calls")
_PLACE = [*_TIMES, *_DEVICE, *ints("stream", "-1 where it is unknown")]
_CONTEXT = ints("context?", "The runtime's number for the context. A `stream` is unique only within one")
_TIMING = texts(
    "timing", "`device`: measured on it. `event`: between two events. `enqueue`: only the host's call. `simulated`"
)
_LAUNCH = [
    *ids("op?", "The innermost op that launched it. Rows with no op are normal"),
    *texts("op_name?", "That op's name. In a [graph replay](#graph-replays), that of the op that captured it"),
    *texts("op_stack?", "JSON: the names of all ops around the launch, outermost first"),
    *ids("call?", "The runtime call that launched it"),
]
_OF_CAPTURE = "With `--stacks`: that op's `module`, `module_classes`, `file` and `line`"
_GRAPH = [
    *ints("graph? graph_node?", "In a graph replay: the runtime's numbers for the executable graph and the node"),
    *ids("capture_op?", "The op that put the node into its graph"),
    *texts("capture_module? capture_module_classes? capture_file?", _OF_CAPTURE),
    *ints("capture_line?", _OF_CAPTURE),
]
_OF_TASK = [
    *ints("id", "Unique in this frame, and the same however the session is loaded"),
    *ints("step?", "The step in which it was launched"),
    *texts("phase", "The [phase](#phases) of its launch or, in a graph replay, of its capture"),
]

DEVICES = declare(
    "devices",
    "An accelerator has a row for each process that uses it, and `uuid` tells which rows are the same hardware. "
    "The CPU has one row per rank.",
    *ints("device", "The number that other frames refer to", refers_to="device"),
    *ints("ordinal", "The program's own number for it. Tables, pages and timelines show this one, as in `GPU 0`"),
    *texts("host", "Where it was seen"),
    *texts("vendor name arch family db_id", "See [device identity](commands.md#optap-devices)"),
    *flags("simulated", "True when no hardware was behind it"),
    *texts("runtime", "`host`, `cuda`, `hip`, `ascend`, `opencl`, `other` or `simulator`"),
    *texts("uuid?", "As the runtime reports them"),
    *ints("cores? memory_bytes?", "As the runtime reports them"),
    *ints("allowed_cores?", "Of a CPU: the cores in the affinity mask of the rank's first process"),
    *ints("quota_millicores?", "Of a CPU: the limit of that process's cgroup, in thousandths of a core"),
    *ints("stands_for?", "Under `--simulate` with `--ranks`: the number of ranks that its process stands for"),
    *_PROCESS,
    packet_kind="device_summary",
)

_CALLER = "With `--stacks`: the Python line and the path of the `nn.Module` that called it"
OPS = declare(
    "ops",
    "One row per call of a framework's operator.",
    *_ID,
    *ids("parent?", "The op around it on the same thread. Ranges are never parents"),
    *texts("name", "As the framework names it"),
    *_TIMES,
    *ints("self_ns", "The duration less that of its child ops"),
    *texts("input_shapes?", "JSON, an item per input: `[[2, 3], []]`. A list of tensors is a list of shapes"),
    *texts(
        "input_dtypes?",
        "JSON, an item per input: a dtype such as `bfloat16`, or `Scalar`, `ScalarList`, `TensorList[float32]`, "
        "a [special tensor](pytorch.md#ops) such as `Meta[float32]`, or empty",
    ),
    *texts(
        "input_values?", "JSON, for convolutions and attention only: each integer, boolean or list of them, else null"
    ),
    *ints("autograd_sequence?", "Shared by a forward op and its backward op", climbs=True),
    *texts("file?", _CALLER),
    *ints("line?", _CALLER),
    *texts("module?", _CALLER),
    *texts(
        "module_classes?",
        "The classes of that module and those around it, outermost first: `GPT.ModuleList.Block.Linear`",
    ),
    *flags(
        "repeated?",
        "Inside another op of its name, and so no call of its own. Where the files have a null, reading fills it in",
    ),
    *flags(
        "after_python?",
        "An outermost op after a pause of 1 ms or more in which its thread kept running, and did not sleep or wait. "
        "Null in imported traces",
    ),
    *_FINISHED,
    *_THREAD,
    derived=[*ints("step?", "The step in which it started"), *texts("phase", "Its [phase](#phases)")],
)

RUNTIME_CALLS = declare(
    "runtime_calls",
    "One row per call into a device's runtime or driver.",
    *_ID,
    *texts("name", "The function called"),
    *_TIMES,
    *ids("op?", "The innermost op around it"),
    *ints("status?", "The runtime's own result code"),
    *_FINISHED,
    *_THREAD,
)

_OF_OP = "Those of the op that launched it or, in a graph replay, captured it"
KERNELS = declare(
    "kernels",
    "One row per device task, collectives included.",
    *texts("name", "As the runtime names it"),
    *texts("op_type?", "The vendor's or the simulator's class of operator"),
    *_PLACE,
    *_LAUNCH,
    *texts("engine", "`gpu`, `cpu`, `ai_core`, `ai_vector`, `mixed`, `ai_cpu`, `dsa`, `link` or `unknown`"),
    *_TIMING,
    *flags(
        "communication",
        "True for [collectives and expert exchanges](analyses.md#what-counts-as-communication), and for gloo's work",
    ),
    *texts("group?", "Of a collective: see [PyTorch](pytorch.md#collectives)"),
    *ints("sequence? bytes?", "Of a collective: see [PyTorch](pytorch.md#collectives)"),
    *ints("grid_x? grid_y? grid_z?", "In blocks"),
    *ints("block_x? block_y? block_z?", "In threads"),
    *ints("block_dim? mix_block_dim?", "Ascend's core counts"),
    *texts(
        "input_shapes? input_dtypes? output_shapes? output_dtypes?",
        "JSON, where an imported file gives them per kernel",
    ),
    *texts(
        "counters?", "JSON: an imported file's hardware counters. `Session.kernels` spreads them into float columns"
    ),
    *texts(
        "distribution? random_dtype?",
        "Of a `dsa` task: `bitmask`, `uniform`, `normal` or `truncated_normal`, and the type of its parameters",
    ),
    *ints(
        "seed? random_count?", "Of a `dsa` task, and null when passed by address. A seed from 2^63 up reads as negative"
    ),
    *ints(
        "registers? shared_memory_bytes?", "Registers for each thread; static and dynamic shared memory for each block"
    ),
    *_CONTEXT,
    *_GRAPH,
    *_PROCESS,
    derived=[
        *_OF_TASK,
        *texts("file?", _OF_OP),
        *ints("line?", _OF_OP),
        *texts("module?", _OF_OP),
        *texts("short_name", "The name without namespaces, template arguments and parameters"),
    ],
)

TRANSFERS = declare(
    "transfers",
    "One row per copy or fill that a device ran.",
    *texts(
        "direction",
        "`host_to_device`, `device_to_host`, `device_to_device`, `peer_to_peer`, `host_to_host`, `fill` or `unknown`",
    ),
    *ints("bytes?", "How much was copied or filled"),
    *texts(
        "host_memory?",
        "`pageable` or `pinned`, for a copy to or from the host, where CUDA or an imported file says which",
    ),
    *_PLACE,
    *_LAUNCH,
    *_TIMING,
    *ints(
        "source_device? destination_device?",
        "The two ends of a `peer_to_peer` copy. `device` is the one whose stream ran it",
        refers_to="device",
    ),
    *_CONTEXT,
    *_GRAPH,
    *_PROCESS,
    derived=_OF_TASK,
)

_WAITS = "The stream that waits. Where the host waits, `stream` is null and the others say where it asked"
_AWAITED = "What is waited for. The kind `device` has no stream. All are null for an event whose recording was not seen"
SYNCS = declare(
    "syncs",
    "What waited for what: a row for each call that makes the host or a stream wait, from CUDA, OpenCL and "
    "imported PyTorch and Nsight Systems traces. The wait ends with the work that the awaited stream had been given "
    "when `awaited_call` began or, in the kinds `device` and `stream`, when `call` began. The times are the host's, "
    "so a `stream_wait` is short, however long its stream then waits. A query does not wait and has no row. Nor has "
    "a blocking copy, which waits for its own transfer.",
    *texts(
        "kind",
        "The host waits for a whole `device`, a `stream` or an `event`. "
        "In `stream_wait`, a stream's later work waits for an event",
    ),
    *_TIMES,
    *ints("device", _WAITS, refers_to="device"),
    *ints("context? stream?", _WAITS),
    *ints("awaited_device?", _AWAITED, refers_to="device"),
    *ints("awaited_context? awaited_stream?", _AWAITED),
    *ids("awaited_call?", "The runtime call that recorded the event or, in OpenCL, enqueued its command"),
    *ids("op? call?", "The op around the runtime call that waits, and that call"),
    *_PROCESS,
    track=OwnTrack("waits", category="sync", label="kind"),
)

OVERHEADS = declare(
    "overheads",
    "Time that a runtime, or its profiling interface, says that it spent on the host for itself.",
    *texts("name", "The vendor's, such as `Lazy Function Loading` or `Command Buffer Full`"),
    *texts(
        "cause",
        "`compile`: compiling or loading kernels. `launch`: a launch waited for room in a full queue. "
        "`profiler`: the cost of recording. Or `other`",
    ),
    *_TIMES,
    *ids("op? call?", "The op around the runtime call that it held up, and that call"),
    *_PROCESS,
    track=OwnTrack("overheads", category="overhead", label="name"),
)

_ALLOCATED_AT = "The innermost frame in the program's own code at the allocation, [where known](pytorch.md#memory)"
_ALLOCATED_IN = "Inside that, the innermost frame in an installed package other than PyTorch"
_ALLOCATING_LINE = [
    *texts("file?", _ALLOCATED_AT),
    *ints("line?", _ALLOCATED_AT),
    *texts("function?", _ALLOCATED_AT),
    *texts("library_file?", _ALLOCATED_IN),
    *ints("library_line?", _ALLOCATED_IN),
]
_MOMENT = [*_START, *ints("duration_ns", "Always 0"), *_DEVICE]
MEMORY = declare(
    "memory",
    "Allocations, frees and samples. A memory event in an imported PyTorch trace gives two rows: one for the block, "
    "and a sample of the allocator's totals.",
    *texts("event", "`alloc` or `free` in a runtime, or `sample` of an allocator"),
    *ints("address?", "Null in a sample"),
    *ints("bytes?", "The block's size. In a sample, all that is allocated"),
    *ints("reserved_bytes?", "In a sample, all that the allocator holds"),
    *texts(
        "allocator?",
        "[`pytorch` or `malloc`](pytorch.md#memory), or else the kind of memory, such as `device` or `pinned`",
    ),
    *_MOMENT,
    *ids("op?", "The innermost op around it"),
    *_ALLOCATING_LINE,
    *_PROCESS,
)

MEMORY_HOLDINGS = declare(
    "memory_holdings",
    "Counts of the tensor memory in use on a device, by the line that allocated it. The rows of one count share a "
    "`start_ns`, and its last row has all the memory whose line is unknown.",
    *texts(
        "moment",
        "`step`: between steps. `interval`: a second after the last count. `rise`: at a peak 6% above the last such. "
        "`failure`: an allocation failed",
    ),
    *ints("bytes", "What is in use"),
    *ints("small_bytes?", "The part of it in blocks under 64 KiB"),
    *ints("least_bytes?", "The least that was in use at any time since the last count"),
    *ints("blocks?", "The number of blocks in use"),
    *_ALLOCATING_LINE,
    *_MOMENT,
    *_PROCESS,
)

FAILED_ALLOCATIONS = declare(
    "failed_allocations",
    "One row per out-of-memory error of PyTorch's allocators, whether or not the program caught it.",
    *ints("bytes?", "The size that was asked for"),
    *ints("allocated_bytes? reserved_bytes?", "What was in use then, and all that the allocator held"),
    *ids("op?", "The innermost op around it"),
    *texts("op_stack?", "JSON: the names of all ops around it, outermost first. Null in imported traces"),
    *_ALLOCATING_LINE,
    *_MOMENT,
    *_PROCESS,
)

_ADDRESS = "Where the call takes the address to be: `device`, `host` or `any`. For an OpenCL `object` it is the handle"
_LINE = "The program's line. With no line, `file` is a module and an offset"
MEMORY_CALLS = declare(
    "memory_calls",
    "The evidence for the host-memory checks, recorded only with `--sanitize`. One call can give several rows.",
    *texts(
        "action",
        "`allocate`, `retain`, `free`, `read`, `write` or `use`. `adopt`: unchecked memory appears here. "
        "`pass`: a word of a launch's arguments. `bind`, `launch`: an OpenCL kernel's arguments are set, or used. "
        "`return` ends a call, and `exit` a process",
    ),
    *texts("name runtime", "Of the call"),
    *texts("space", _ADDRESS),
    *ints("address", _ADDRESS),
    *ints(
        "offset bytes?",
        "The offset is in an object. For `bind` it is the argument's index, and for `launch` their number",
    ),
    *ints("owner?", "A sub-buffer's parent, or the kernel"),
    *ints("status?", "For `return`"),
    *texts("file?", _LINE),
    *ints("line?", _LINE),
    *texts("library?", "The module or Python file that called the runtime itself"),
    *_START,
    *ints("process", "Tells apart processes that have the same `pid`"),
    *_THREAD,
)

RANGES = declare(
    "ranges",
    "From `record_function`, `optap.range`, NVTX and mstx. They may overlap without nesting.",
    *texts("name", "As the program named it"),
    *_TIMES,
    *_FINISHED,
    *_THREAD,
)

SERVING_SOURCES = ("decoding", "label")  # between such steps, a server waits for requests
STEPS = declare(
    "steps",
    "One row per step and process. Validation and the wait between requests lie between steps, and the steps of "
    "different threads may overlap.",
    *ints("step", "Counts from 0 in each process of a live run", climbs=True),
    *_TIMES,
    *texts(
        "source",
        "What ended it: `optimizer`, `decoding`, `label`, `loader` or `explicit` (see [PyTorch](pytorch.md#steps)), "
        "`profiler` in an imported trace, or `simulated`",
    ),
    *_PROCESS,
    *ints("tid?", "For `decoding`, the thread. Its rows belong only to its own steps"),
    *texts("stage?", "In [serving](serving.md): `prefill` reads prompts, `decode` adds tokens, `mixed` does both"),
    *ints("batch_size?", "How many requests or prompts it served"),
    *ints("prompt_tokens? new_tokens?", "Over its whole batch: the tokens of prompts that it read, and those decoded"),
    *flags("recorded?", "Under [a budget](budget.md), whether its ops and kernels were recorded. Otherwise null"),
)

WINDOWS = declare(
    "windows",
    "When a job under `--paused`, `--duty` or `--budget` was recording: a row per window and rank. Otherwise empty.",
    *_START,
    *ints("duration_ns", "A window that is still open lasts until the latest record"),
    *ints("rank_id pid", "The rank, and its first process"),
)

_OWN_LINE = "The innermost frame in the program's own code. Null if the stack has none"
_LIBRARY_LINE = "The innermost frame of all, where that is in a library"
SAMPLES = declare(
    "samples",
    "Stack samples of every Python thread. Equal samples of a thread that follow each other share a row.",
    *_START,
    *ints("duration_ns", "The time that these samples stand for"),
    *ints("lead_ns?", "From the start to the first of them. The last is as far from the end as the next row's first"),
    *ints("sample_count", "How many samples"),
    *texts(
        "state",
        "`running`: on a core, or ready for one. `gil`: waiting for the GIL. `blocked`: waiting for anything else",
    ),
    *flags("holds_gil", "A thread that runs without it is in native code"),
    *texts("blocked_in?", "`sleep`, `lock`, `file`, `pipe`, `socket`, `poll`, `child`, or the system call's name"),
    *texts("file?", _OWN_LINE),
    *ints("line?", _OWN_LINE),
    *texts("function?", _OWN_LINE),
    *texts("library_file?", _LIBRARY_LINE),
    *ints("library_line?", _LIBRARY_LINE),
    *texts("library_function?", _LIBRARY_LINE),
    *texts("python_stack", "JSON: `[file, line, function]` for each frame, outermost first"),
    *_THREAD,
    track=OwnTrack("samples", category="sample", label="state"),
    divisible=("sample_count",),
)

OFF_CPU = declare(
    "off_cpu",
    "When a thread of a Python process was on no core, by the kernel's scheduler.",
    *texts("state", "`preempted`: it was ready, and waited for a core. `blocked`: it slept, or waited for something"),
    *_TIMES,
    *ints("off_cpu_ns", "How much of the duration was spent so. Less than all of it where a row sums several waits"),
    *ints("profiler_percent?", "Of a wait for a core, [an estimate](scheduler.md#optaps-own-part) of optap's own part"),
    *texts(
        "source",
        "`switch`: context-switch records. `schedstat`: the kernel's totals, read at intervals. "
        "`simulated`: a predicted wait for a loader",
    ),
    *_THREAD,
    track=OwnTrack("time off the CPU", category="off_cpu", label="state"),
    divisible=("off_cpu_ns",),
)

GARBAGE_COLLECTIONS = declare(
    "garbage_collections",
    "One row per run of Python's garbage collector, which stops every Python thread of its process.",
    *ints("generation", "The oldest that was examined"),
    *ints("collected", "How many objects were freed"),
    *_TIMES,
    *_THREAD,
    track=OwnTrack("garbage collections", category="gc", label="generation"),
)

METRICS = declare(
    "metrics",
    "[Readings](device-metrics.md) of each process and GPU of the program, about once a second, in a pause too. "
    "A null is unknown, or belongs to the other kind of row.",
    *ints("start_ns", "When it was read", climbs=True),
    *ints("device?", "A GPU's row in `devices`. Null in a reading of a process", refers_to="device"),
    *ints("utilization_percent?", "How much of the driver's last sampling period had some kernel running"),
    *ints("used_bytes?", "The GPU's memory in use, by any program"),
    *ints("power_watts? power_limit_watts?", "The card's draw, and the limit in force"),
    *ints("clock_mhz? max_clock_mhz? memory_clock_mhz?", "The clock of its cores, their highest, and its memory's"),
    *ints("temperature_celsius?", "Of its chip"),
    *texts("throttle_reasons?", "[What holds its clock down](device-metrics.md#throttling), with commas. May be empty"),
    *texts("process?", "The kernel's short name for the process"),
    *ints("interval_ns?", "Since the process's reading before, or its start"),
    *ints("cpu_ns? cpu_percent?", "Its threads' time on cores in that interval. 100 is one core"),
    *ints("resident_bytes?", "Its memory in RAM. Pages that processes share count for each"),
    *ints("read_bytes? written_bytes?", "By `read`, `write` and their kin in that interval, pipes and caches included"),
    *ints("disk_read_bytes? disk_written_bytes?", "From and for block devices in that interval, mapped files included"),
    *_PROCESS,
)

_REGION = "As in the op `Torch-Compiled Region: 3/1`: the function's number, and its version"
_CAUSE = "The innermost line of the program's own that caused it. Null for `backward`"
_IN_LIBRARY = "The line inside that one, where it is in a library"
COMPILATIONS = declare(
    "compilations",
    "What [`torch.compile`](compile.md) did with each function. It is recorded in a pause too.",
    *texts(
        "kind",
        "`compile`, `recompile`, `backward`, `graph_break`, or one after which the function runs eagerly: "
        "`fallback` or `recompile_limit`",
    ),
    *texts("region", _REGION),
    *texts("compiled_function? compiled_file?", "The function that was being compiled. Null for `backward`"),
    *texts("reason?", "Why the graph broke, or the guard that failed. Values that could be secrets are `***`"),
    *texts("file?", _CAUSE),
    *ints("line?", _CAUSE),
    *texts("function?", _CAUSE),
    *texts("library_file?", _IN_LIBRARY),
    *ints("library_line?", _IN_LIBRARY),
    *texts("library_function?", _IN_LIBRARY),
    *flags("earlier", "From before a `profile` block, and placed at its start"),
    *_START,
    *ints("duration_ns", "The time spent compiling. 0 for a graph break, and for an earlier row"),
    *_PROCESS,
)

_MAIN_LINE = "The line that has most of its ops"
GENERATED_KERNELS = declare(
    "generated_kernels",
    "One row per kernel that [`torch.compile`](compile.md) generated or loaded from its cache. Its calls are `ops`.",
    *texts("name", "Of its op. Where a process has used the name for another graph, a number follows: `(2)`"),
    *texts("region?", f"{_REGION}. Null if it is from before a `profile` block"),
    *flags("backward", "Whether its graph is a backward pass"),
    *texts("ops?", "JSON: the ops that it fuses, as the program called them"),
    *texts("file?", _MAIN_LINE),
    *ints("line?", _MAIN_LINE),
    *texts("function?", _MAIN_LINE),
    *texts("lines?", "JSON: `[file, line, function, ops]` for each of its lines. These ops are the decomposed ones"),
    *texts("code_file", "The generated Python file that holds its source"),
    *_PROCESS,
)

_KERNEL, _SITE = "Null on the host. `launch` counts from 1 in each process", "Where it was reported"
_VECTOR, _COPY, _COLLECTIVE = "A vector op's pattern", "A copy's pattern", "A collective's pattern"
_MASK = "A vector op's mask, taken from the core's registers if the report said so"
_ACCESS, _SIGNAL = "Of an allocation, host write, scalar access or signal", "Of a flag, barrier or signal"
_WRITTEN, _READ = "The tensor written", "The tensors read"
MSTX = declare(
    "mstx",
    "What kernels reported to the [sanitizer](sanitizer.md), in the order reported. A column is null in the kinds that "
    "lack it; [Kernel records](kernel-records.md#kinds) says which those are, and gives the units. An unsigned number "
    "of 2^63 or more, such as a full mask, is stored as the negative number with the same bits.",
    *texts("kind", "What was reported"),
    *flags(
        "error",
        "True for a report that could not be read. "
        "Then `name` says why, `value` is its interface id and `bytes` its length",
    ),
    *texts("kernel?", _KERNEL),
    *ints("launch?", _KERNEL),
    *_DEVICE,
    *ints("block?", _KERNEL),
    *texts("file?", _SITE),
    *ints("line? pc", _SITE),
    *texts("name?", "Of the instruction, kernel or allocation"),
    *texts("dst_space?", _WRITTEN),
    *texts("src_space? src1_space?", _READ),
    *texts("mask_mode?", _MASK),
    *(
        column
        for side, tensor in (("dst", _WRITTEN), ("src", _READ), ("src1", _READ))
        for column in ints(f"{side}_address? {side}_size? {side}_bits?", tensor)
        + ints(f"{side}_block_stride? {side}_repeat_stride?", _VECTOR)
    ),
    *ints("block_count? repeats?", _VECTOR),
    *ints("mask0? mask1?", _MASK),
    *ints("burst_length? bursts? left_pad? right_pad? dst_gap?", _COPY),
    *ints("dst_stride? dst_type_bytes?", _COLLECTIVE),
    *ints("src_gap?", _COPY),
    *ints("src_stride? src_type_bytes?", _COLLECTIVE),
    *texts("collective?", _COLLECTIVE),
    *texts("space?", _ACCESS),
    *texts("on_pipe? to_pipe? comparison?", _SIGNAL),
    *ints("ranks?", _COLLECTIVE),
    *ints("address? bytes?", _ACCESS),
    *ints("flag? peer? value?", _SIGNAL),
    *ints("cores? cube_cores? devices? group?", "Of a launch or barrier"),
    *flags("polls? merges? drains? vector_only?", _SIGNAL),
    *_START,
    *_PROCESS,
)


def timings_in(table: pa.Table) -> set[str]:
    """Where the device times in these rows, or on these devices, come from."""
    if "timing" in table.column_names:
        return set(table["timing"].unique().to_pylist())
    return {"simulated"} if "simulated" in table.column_names and any(table["simulated"].to_pylist()) else set()


def step_priorities(sources: pa.Array | pa.ChunkedArray) -> Integers:
    """Only a process's steps of the highest priority count: its own, the optimizer's, tokens, and last batches."""
    names = np.asarray(sources.cast(pa.string()))
    return np.select([names == "explicit", np.isin(names, SERVING_SOURCES), names == "loader"], [3, 1, 0], 2)
