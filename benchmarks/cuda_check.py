"""The hardware check for CUDA: optap against torch.profiler on a real GPU. Exits 1 if they disagree."""

import argparse
import itertools
import shutil
import statistics
import subprocess
import sys
import traceback

import numpy as np
from common import HERE, OPTAP, Figure, run, scratch

import optap

BLOCKS = 20
REPLAYS = 200_000
failures = []


def workload(*arguments):
    return [sys.executable, HERE / "cuda_workload.py", *arguments]


def check(claim, holds, detail=""):
    print(f"{'ok    ' if holds else 'FAILED'} {claim}{detail and f': {detail}'}", flush=True)
    if not holds:
        failures.append(claim)


def launched_while_measured(session, frame):
    [measured] = session.ranges.query("name == 'measured'").itertuples()
    calls = session.runtime_calls
    inside = calls[calls["start_ns"].between(measured.start_ns, measured.start_ns + measured.duration_ns)]
    return frame.merge(inside, left_on="call", right_on="id", suffixes=("", "_call"))


def against_torch_profiler(sessions):
    peer = run(workload("peer")).result
    print(f"{peer['device']}, PyTorch {peer['torch']}")
    ours = run(workload("plain"), session=next(sessions))
    session = optap.load(ours.session)
    kernels, transfers = (launched_while_measured(session, frame) for frame in (session.kernels, session.transfers))
    theirs = {name: totals for name, totals in peer["device_events"].items() if not name.startswith("Mem")}
    counts = kernels["name"].astype(str).value_counts().to_dict()
    expected = {name: count for name, (count, _) in theirs.items()}
    check("kernel counts by name", counts == expected, f"{len(kernels)} kernels of {len(counts)} names")
    copies = sum(count for name, (count, _) in peer["device_events"].items() if name.startswith("Mem"))
    check("copy and fill counts", len(transfers) == copies, f"{len(transfers)} against {copies}")
    totals = kernels.groupby("name", observed=True)["duration_ns"].sum()
    ratio = totals.sum() / sum(total for _, total in theirs.values())
    spread = np.median([abs(totals.get(name, 0) / total - 1) for name, (_, total) in theirs.items()])
    check("kernel time within 3%", abs(ratio - 1) < 0.03, f"{ratio:.4f} of the total; median name {spread:.2%} apart")
    no_op = kernels[kernels["op"].isna()]
    check("only graph kernels have no op", set(no_op["name_call"]) == {"cudaGraphLaunch"} and len(no_op) == 2 * BLOCKS)
    check("they name the ops that captured them", set(no_op["op_name"]) == {"aten::tanh", "aten::mul_"})
    triton = kernels[kernels["name"].str.startswith("triton")]
    check(
        "Triton kernels belong to the compiled region",
        len(triton) and triton["op_stack"].str.contains("Compiled").all(),
    )
    delay = (kernels["start_ns"] - kernels["start_ns_call"]).min()
    check("no kernel starts before its launch call", delay > 0, f"the shortest delay is {delay} ns")
    check("NVTX ranges", (session.ranges["name"] == "copies").sum() == BLOCKS + 5)
    samples = session.memory[session.memory["device"].isin(kernels["device"])].query("allocator == 'pytorch'")
    check("allocator samples", len(samples) and samples["reserved_bytes"].iloc[-1] == ours.result["reserved"])
    integrity = session.integrity
    check("nothing lost", integrity.finished and not (integrity.dropped or integrity.invalid or integrity.warnings))
    print(session.devices.query("runtime == 'cuda'").iloc[0][["name", "arch", "family", "cores"]].to_dict())

    shared = run(workload("peer"), session=next(sessions), whole=False)
    seen = {name: count for name, (count, _) in shared.result["device_events"].items() if not name.startswith("Mem")}
    check("the program's own torch.profiler works under optap", seen == expected)
    integrity = optap.load(shared.session).integrity
    check("optap gives way and says so", not integrity.dropped and "torch.profiler" in "".join(integrity.warnings))

    # PyTorch 2.14 has no CUDA events after such a profile even when it runs alone.
    later = (run(workload("after_a_cpu_profile"), session=it, whole=False).result for it in (None, next(sessions)))
    alone, beside = ({name: count for name, (count, _) in it["device_events"].items()} for it in later)
    check("after a profile of the CPU, one of CUDA has what it would have alone", alone == beside)

    block = run(workload("in_a_block")).result
    check("optap.profile() after CUDA has started", block["kernels"] == len(kernels), f"{block['kernels']} kernels")
    afterwards = sum(count for name, (count, _) in block["device_events"].items() if not name.startswith("Mem"))
    check("torch.profiler works after optap.profile()", afterwards == len(kernels))


def sharing(sessions):
    cupti = run(workload("cupti")).result
    print(f"CUPTI's API version is {cupti['version']}")
    if not cupti["has_monitor"]:
        print("skipped sharing: it needs CUPTI 13.3, cupti-python and PyTorch's cupti_monitor")
        return
    done = run(workload("with_the_monitor"), session=next(sessions), whole=False)
    session = optap.load(done.session)
    kernels = launched_while_measured(session, session.kernels)
    counts = [len(kernels), done.result["kernels"]]
    check("optap and cupti_monitor both record", counts == [1000, 1000] and session.integrity.finished, counts)
    check(
        "a shared CUPTI's times are on the host's clock",
        (kernels["start_ns"] - kernels["start_ns_call"]).between(0, 10**9).all(),
    )


def waits(sessions):
    trace = next(sessions).with_suffix(".json")
    run(workload("waits", trace))
    done = run(workload("waits"), session=next(sessions))
    ours, theirs = optap.load(done.session), optap.load(trace)

    def spelled(session, frame, columns):
        rows = launched_while_measured(session, getattr(session, frame)).sort_values("start_ns")
        # A stream's id depends on how many were made before it, which a profiler can change.
        streams = launched_while_measured(session, session.kernels).sort_values("start_ns")["stream"].unique()
        order = {stream: place for place, stream in enumerate(streams)}
        for name in {"stream", "awaited_stream"} & set(columns):
            rows[name] = [order.get(stream) for stream in rows[name]]
        return rows[columns].astype(str).fillna("").values.tolist()

    for frame, columns in (
        ("syncs", ["kind", "context", "stream", "awaited_stream"]),
        ("kernels", ["name", "context", "stream", "registers", "shared_memory_bytes"]),
    ):
        found, expected = spelled(ours, frame, columns), spelled(theirs, frame, columns)
        check(f"{', '.join(columns)} of {frame} are torch.profiler's", found == expected != [], f"{found}, {expected}")
    recorders = ours.runtime_calls[ours.runtime_calls["id"].isin(ours.syncs["awaited_call"])]["name"]
    check(
        "an event's waits name the call that recorded it",
        len(recorders) and recorders.str.contains("EventRecord").all(),
    )
    loads = ours.overheads.query("cause == 'compile'")
    check("the loading of kernels is an overhead of a call", loads["call"].notna().any(), f"{len(loads)} loads")
    if not done.result["has_peers"]:
        print("skipped a peer copy: it needs two GPUs with peer access")
        return
    ends = ours.transfers.query("direction == 'peer_to_peer'")[["source_device", "destination_device"]]
    ordinals = ours.devices.set_index("device")["ordinal"]
    check("both ends of a peer copy", [list(ordinals[list(pair)]) for pair in ends.values] == [[0, 1]])


def long_replays(sessions):
    def check_launches(session, when):
        launches = session.runtime_calls.query("name == 'cudaGraphLaunch'")["id"]
        kernels = session.kernels[session.kernels["graph"].notna()]
        counts = kernels["call"].value_counts().reindex(launches, fill_value=0)
        check(
            f"each replay has its two kernels, {when}",
            len(counts) and (counts == 2).all(),
            counts.value_counts().to_dict(),
        )
        check(
            f"nothing lost, {when}",
            session.integrity.finished and not (session.integrity.dropped or session.integrity.invalid),
        )
        return kernels

    done = run(workload("replays", REPLAYS), session=next(sessions), options=["--stacks"])
    kernels = check_launches(optap.load(done.session), "in a long run")
    counts = kernels.groupby(["op_name", "capture_module"], observed=True).size()
    check("each names its op and module", list(counts) == [REPLAYS, REPLAYS], f"\n{counts.to_string()}")
    # The ring may still be growing to its 16 MiB.
    check(
        "memory stays flat",
        done.result["growth"] < 24 << 20,
        f"{done.result['growth']:,} bytes more in the second half",
    )
    output = next(sessions)
    run(workload("replays", REPLAYS, output), session=output, options=["--paused"], whole=False)
    check_launches(optap.load(output), "across pauses")


def pausing(_sessions):
    check("pausing", subprocess.run([sys.executable, HERE / "cuda_paused.py"]).returncode == 0)


def metrics(sessions):
    for options in ([], ["--paused"]):
        done = run(workload("steady_load"), session=next(sessions), options=options)
        rows = optap.load(done.session).metrics.query("utilization_percent >= 90")
        check(f"readings of a busy GPU {' '.join(options)}", len(rows) >= 3, f"{len(rows)} in 8 s")
        last = rows.iloc[-1]
        ours = [last["used_bytes"] / 2**20, *last[["power_limit_watts", "max_clock_mhz", "temperature_celsius"]]]
        agree = np.allclose(ours, done.result["smi"], rtol=0.15)
        check("they agree with nvidia-smi", agree, f"{ours} against {done.result['smi']}")
        print(last[["power_watts", "clock_mhz", "throttle_reasons"]].to_dict())


def other_programs(sessions):
    abrupt = run(workload("abrupt"), session=next(sessions), whole=False)
    session = optap.load(abrupt.session)
    stored, dropped = len(session.kernels), session.integrity.dropped
    check(
        "after _exit, stored + dropped = launched",
        stored + dropped == abrupt.result["launched"],
        f"{stored} + {dropped}",
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    two_ranks = run([sys.executable, *torchrun, *workload("collectives")[1:]], session=next(sessions))
    kernels = optap.load(two_ranks.session).kernels.query("communication")
    found = sorted(kernels[["rank_id", "group", "sequence", "bytes"]].values.tolist())
    expected = [[rank, "0", sequence, size] for rank in (0, 1) for sequence, size in enumerate((4000, 8000))]
    check("NCCL kernels carry group, sequence and bytes", found == expected, f"{len(found)} kernels")
    doctor = subprocess.run([*OPTAP, "doctor"], capture_output=True, text=True).stdout
    check("optap doctor", any(line.split()[:2] == ["CUDA", "works"] for line in doctor.splitlines()))
    if not shutil.which("nvcc"):
        print("skipped a native program: nvcc is not on PATH")
        return
    program = next(sessions)
    subprocess.run(["nvcc", "-arch=native", HERE / "cuda_program.cu", "-o", program], check=True)
    session = optap.load(run([program], session=next(sessions)).session)
    check("a static runtime's kernels", list(session.kernels["name"]) == ["scale(float*, float)"] * 100)
    check(
        "its transfers",
        session.transfers[["direction", "bytes"]].values.tolist() == [["fill", 1 << 18], ["device_to_host", 1 << 18]],
    )
    check(
        "its allocations", session.memory[["event", "bytes"]].values.tolist() == [["alloc", 1 << 18], ["free", 1 << 18]]
    )
    check("its ranges", list(session.ranges["name"]) == ["scaling"])
    launches = session.runtime_calls[session.runtime_calls["name"].str.contains("Launch")]
    check("each launch call once, with its status", list(launches["status"] != 0) == [False] * 100 + [True])


def host_memory(sessions):
    def findings(command):
        done = run(command, session=next(sessions), options=["--sanitize"])
        return done.result, optap.load(done.session).check()[["kind", "line", "file", "message"]]

    result, found = findings(workload("host_faults"))
    places = sorted(found[["kind", "line"]].fillna({"line": 0}).values.tolist())
    check("host-memory faults, each at its line", places == sorted(result["faults"]), f"\n{found.to_string()}")
    _, found = findings(workload("plain"))
    check("PyTorch has no host-memory fault", found.empty, "" if found.empty else f"\n{found.to_string()}")
    if shutil.which("nvcc"):
        source, program = HERE / "cuda_program.cu", next(sessions)
        subprocess.run(["nvcc", "-g", "-arch=native", source, "-o", program], check=True)
        _, found = findings([program, "free twice"])
        line = source.read_text().partition("for the sanitizer")[0].count("\n") + 1
        places = found[["kind", "line"]].fillna({"line": 0}).values.tolist()
        check("a double free through a static runtime", places == [["double_free", line]], f"\n{found.to_string()}")


def overhead(sessions, rounds):
    results = {"bare": [], "optap": [], "peer": []}
    for _ in range(rounds):
        results["bare"].append(run(workload("timing")).result)
        results["optap"].append(run(workload("timing"), session=next(sessions)).result)
        results["peer"].append(run(workload("timing_with_peer")).result)
    for name, per, unit in (("tiny", 1000, "a launch"), ("gpt2_sized", 1, "a step")):
        bare, ours, peer = (
            statistics.median(result[name] for result in runs) / per / 1000 for runs in results.values()
        )
        added = [f"{time - bare:+.2f} us ({time / bare - 1:+.1%})" for time in (ours, peer)]
        detail = f"{added[0]} against {added[1]} on {bare:.2f} us {unit}"
        print(Figure(f"Added time, {name}", (ours - bare) / (peer - bare), "of torch.profiler's", detail=detail))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the overhead benchmark; 0 leaves it out")
    parser.add_argument("--python", action="append", help="check under each of these, with its PyTorch and CUPTI")
    arguments = parser.parse_args()
    rounds = arguments.rounds
    if arguments.python:
        runs = [subprocess.run([python, __file__, f"--rounds={rounds}"]) for python in arguments.python]
        sys.exit(any(done.returncode for done in runs))
    with scratch() as folder:
        sessions = (folder / str(number) for number in itertools.count())
        for part in (
            against_torch_profiler,
            sharing,
            waits,
            long_replays,
            pausing,
            metrics,
            other_programs,
            host_memory,
        ):
            try:
                part(sessions)
            except (Exception, SystemExit):  # a GPU is not always at hand, so learn all that one run can show
                check(part.__name__, False, traceback.format_exc())
        if rounds:
            overhead(sessions, rounds)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
