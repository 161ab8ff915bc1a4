"""Random sessions with ties, empty and late tasks, lost launchers and frees, and rows stored out of order."""

import random

from analysis.building import Build
from optap.store.manifest import read_manifest, write_manifest

STEP_NS, STEPS = 100, 4

_OPS = ["aten::linear", "aten::mm", "aten::add", "aten::empty", "aten::clone", "block", "autograd::engine::run"]
_CALLS = ["cudaLaunchKernel", "cudaLaunchKernel", "cudaStreamSynchronize"]


def awkward(directory, seed, *, paused=False):
    """Rank 0 has a second process, which has no steps."""
    build, chance = Build(directory), random.Random(seed)
    for rank, pid, threads in ((0, 10, 2), (0, 11, 1), (1, 10, 1)):
        process = {"rank_id": rank, "pid": pid}
        if pid == 10:
            build.device(device=rank, **process)
            for step in range(STEPS):
                build.step(step, step * STEP_NS, (step + 1) * STEP_NS - chance.choice([0, 20]), **process)
            for start, end in [(0, 120), (180 + rank, 260), (300, 400)] * paused:
                build.add("windows", start, end, **process)
        for tid in range(threads):
            _fill(build, chance, 0, STEPS * STEP_NS, None, 3, {**process, "tid": tid})
            for _ in range(chance.choice([0, 5, 5])):
                start, name = chance.randrange(400), chance.choice(["forward", "forward, seq = 3", "load"])
                columns = {"tid": tid + chance.choice([0, 0, 7]), "finished": chance.random() < 0.9}
                build.range(name, start, start + chance.randrange(200), **columns, **process)
        for _ in range(3):
            _task(build, chance, chance.randrange(400), process)
        build.rows["kernels"][-1].update(op=99_999, op_name="dropped", call=chance.choice([None, 99_998]))
    for rows in build.rows.values():
        cut = chance.randrange(len(rows))
        rows[:] = rows[cut:] + rows[:cut]
    manifest = read_manifest(build.save())
    manifest.session.unwritten = 1  # the lost launchers
    write_manifest(directory, manifest)
    return build


def _fill(build, chance, begin, end, parent, depth, thread):
    process = {"rank_id": thread["rank_id"], "pid": thread["pid"]}
    edges = sorted(chance.randint(begin, end) for _ in range(2 * chance.randint(1, depth)))
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        size = chance.choice([2, 4])
        inputs = {"shapes": [[size, size]] * 2, "dtypes": ["float32"] * 2}
        source = {"file": "net.py", "line": chance.randrange(3), "module": chance.choice([None, "a", "a.b"])}
        ended = chance.random() < 0.95
        op = build.op(chance.choice(_OPS), start, stop, parent, finished=ended, **inputs, **source, **thread)
        if depth > 1:
            _fill(build, chance, start, stop, op, depth - 1, thread)
        at = chance.randint(start, stop)
        call = build.call(chance.choice(_CALLS), at, chance.randint(at, stop), op=op, **thread)
        for _ in range(chance.randrange(3)):
            _task(build, chance, at, process, op, call=chance.choice([call, call, None]))
        _memory(build, chance, at, op=op, device=process["rank_id"], **process)


def _task(build, chance, launched, process, op=None, **columns):
    start = (launched + chance.choice([-3, 0, 5, 40, 150])) // 5 * 5
    end, columns = start + chance.choice([0, 2, 5, 30]), {"device": process["rank_id"], **process, **columns}
    if op and chance.random() < 0.2:
        build.transfer("host_to_device", start, end, op, bytes=chance.randrange(100), **columns)
        return
    if chance.random() < 0.3:
        tensors = {"input_shapes": "[[8]]", "input_dtypes": '["float32"]'}
        columns |= {"op_type": "Relu", "output_shapes": "[[8]]", "output_dtypes": '["float32"]', **tensors}
    build.kernel(chance.choice(["gemm", "relu"]), start, end, op, communication=chance.random() < 0.3, **columns)


def _memory(build, chance, at, **columns):
    for event in chance.choices(["alloc", "free", "sample"], k=3):
        if event == "sample":
            allocator, size = chance.choice(["sampled", "both"]), chance.choice([None, 5, at // 8, at // 4])
            build.memory(event, at, bytes=size, reserved_bytes=chance.randrange(99), allocator=allocator, **columns)
        elif event == "alloc":
            block = {"bytes": chance.randrange(9), "allocator": chance.choice([None, "both"])}
            build.memory(event, at, address=chance.randrange(3), **block, **columns)
        else:
            build.memory(event, at, address=chance.randrange(3), **columns)
