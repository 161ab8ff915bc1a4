"""Time and memory to check a million records over 48 cores, for kernels that strain the checker in different ways."""

import json
import random
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import Figure, run, scratch

from optap.kernel import Machine

RECORDS = 1_000_000
CORES = 48
TILE = 256


def pipelined(machine, records):
    """Double-buffered and correct: mostly flags."""
    rounds = records // CORES // 12

    def kernel(core, x, y, z):
        buffers = [[core.buffer(TILE) for _ in range(3)] for _ in range(2)]
        for round in range(rounds):
            (a, b, c), flag, at = buffers[round % 2], round % 2, (core.block * rounds + round) * TILE
            if round >= 2:
                core.wait_flag("V", "MTE2", flag)
                core.wait_flag("MTE3", "V", flag)
            core.copy(a, x[at : at + TILE])
            core.copy(b, y[at : at + TILE])
            core.set_flag("MTE2", "V", flag)
            core.wait_flag("MTE2", "V", flag)
            core.vector("Add", c, a, b)
            core.set_flag("V", "MTE3", flag)
            core.wait_flag("V", "MTE3", flag)
            core.copy(z[at:], c)
            if round < rounds - 2:
                core.set_flag("V", "MTE2", flag)
                core.set_flag("MTE3", "V", flag)

    size = CORES * rounds * TILE
    machine.launch(kernel, *(machine.alloc(size, filled=filled) for filled in (True, True, False)), blocks=CORES)


def ring(machine, records):
    """Correct, with half its records flags between cores, and every core's slot reused throughout."""
    rounds = records // CORES // 6

    def kernel(core, slots):
        tile, left, right = core.buffer(TILE), (core.block - 1) % CORES, (core.block + 1) % CORES
        for _ in range(rounds):
            core.copy(tile, slots[left * TILE :][:TILE])
            core.set_core_flag(0)
            core.wait_core_flag(right, 0)
            core.copy(slots[core.block * TILE :], tile)
            core.set_core_flag(1)
            core.wait_core_flag(left, 1)

    machine.launch(kernel, machine.alloc(CORES * TILE, filled=True), blocks=CORES)


def transposing(machine, records):
    """Correct: in phases between barriers, strided column tiles are written and then read as rows."""
    rounds, width = records // CORES // 4, CORES * 16

    def kernel(core, matrices):
        tile = core.buffer(width)
        core.vector("Duplicate", tile)
        core.pipe_barrier()
        for round in range(rounds):
            matrix = matrices[round * CORES * width :]
            core.copy(matrix[core.block * 16 :], tile, length=1, bursts=CORES, dst_gap=CORES - 1)
            core.barrier()
            core.copy(tile, matrix[core.block * width :][:width])
            core.pipe_barrier()

    machine.launch(kernel, machine.alloc(rounds * CORES * width), blocks=CORES)


def correct(machine, records):
    for program in (pipelined, ring, transposing):
        program(machine, records // 3)


def conflicting(machine, records):
    """No flag at all, random addresses in 1 MB, and masks with holes: nearly every access races with hundreds."""
    pick = random.Random(0)
    masks = [pick.getrandbits(128) for _ in range(8)]

    def kernel(core, shared):
        memory = core.buffer(16 * 1024)
        tiles = [memory[at * 16 :][:TILE] for at in range(1000)]
        for _ in range(records // CORES // 3):
            a, b, at = pick.choice(tiles), pick.choice(tiles), pick.randrange(2**19 - 2 * TILE)
            core.copy(a, shared[at : at + TILE])
            core.vector("Abs", b, a, mask=pick.choice(masks), repeats=2)
            core.copy(shared[pick.randrange(2**19 - 2 * TILE) :], b, bursts=4, dst_gap=pick.randrange(3))

    machine.launch(kernel, machine.alloc(2**19, filled=True), blocks=CORES)


def huge(machine, _records):
    """Each core writes, and later reads, its own 32 bytes in every 1,536 of 64 GB, far overrunning UB."""
    bursts = 64 * 10**9 // (32 * CORES)

    def kernel(core, memory):
        own = memory[core.block * 16 :]
        core.vector("Duplicate", tile := core.buffer(128), repeats=2**32 - 1, repeat_strides=0)
        core.pipe_barrier()
        core.copy(own, tile, length=1, bursts=bursts, dst_gap=CORES - 1)
        core.barrier()
        core.copy(tile, own, length=1, bursts=bursts, src_gap=CORES - 1)

    machine.launch(kernel, machine.alloc(bursts * CORES * 16), blocks=CORES)


STRAINS = (conflicting, correct)


def record(program, records, folder):
    program(machine := Machine(), records)
    session = machine.session()
    return shutil.copytree(session.path, folder / f"{program.__name__}-{records}")


def checked(program, session):
    """Checks in a process of its own, so that its peak memory is the check's."""
    result = run([sys.executable, __file__, session]).result
    expected = {
        conflicting: {"raw_race", "war_race", "waw_race", "overwrite", "unwritten_read"},
        huge: {"out_of_bounds", "unwritten_read"},
    }
    if not result["complete"] or set(result["kinds"]) != expected.get(program, set()):
        sys.exit(f"{program.__name__} gave {result}")
    return result


def measure(rounds, records=RECORDS):
    cases = [(program, size) for size in (records, records // 10) for program in STRAINS] + [(huge, 0)]
    with scratch() as folder:
        # Recording takes longer than checking. It is over before any check is timed.
        with ProcessPoolExecutor(2) as pool:
            sessions = {case: pool.submit(record, *case, folder) for case in cases}
        results = {case: checked(case[0], session.result()) for case, session in sessions.items()}
    for program in STRAINS:
        small, large = results[program, records // 10], results[program, records]
        name, detail = f"Sanitizer, {program.__name__}", f"{large['records']:,} records over {CORES} cores"
        yield Figure(
            f"{name}: time", large["seconds"], "s", at_most=30, detail=f"{detail}, {large['cpu']:.1f} s of CPU"
        )
        yield Figure(f"{name}: peak memory", large["peak_bytes"] / 1e9, "GB", at_most=2)
        yield Figure(f"{name}: ten times the records", large["cpu"] / small["cpu"], "times the CPU time", at_most=15)
    result = results[huge, 0]
    detail = f"the interpreter included; {result['seconds']:.2f} s"
    yield Figure(
        "Sanitizer, 64 GB in 2 billion bursts: peak memory", result["peak_bytes"] / 1e9, "GB", 0.5, detail=detail
    )


def check(path):
    import optap.sanitizer.checks  # before the clock starts, since imports would flatter the ratio

    session = optap.load(path)
    began, began_cpu = time.monotonic(), time.process_time()
    findings = session.check()
    result = {"seconds": time.monotonic() - began, "cpu": time.process_time() - began_cpu}
    peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    result |= {"peak_bytes": int(peak_kib) << 10, "records": session.query.stored_rows(optap.records.MSTX)}
    print(json.dumps({**result, "kinds": list(findings["kind"]), "complete": findings.attrs["complete"]}))


if __name__ == "__main__":
    check(sys.argv[1])
