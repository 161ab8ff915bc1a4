"""The summaries of awkward sessions, against their definitions worked out a row and a nanosecond at a time."""

from collections import Counter, defaultdict

import pytest

from analysis.awkward import awkward
from analysis.building import rows

pytestmark = pytest.mark.filterwarnings("ignore::optap.OptapWarning")

SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]


class Plain:
    """The rows as they were built, each task with its `launch` and the moment at which it was asked for."""

    def __init__(self, build):
        self.session, self.rows = build.load(), build.rows
        self.by_id = {row["id"]: row for row in self.rows["ops"] + self.rows["runtime_calls"]}
        self.tasks = self.rows["kernels"] + self.rows["transfers"]
        for task in self.tasks:
            task["launch"] = self.by_id.get(task.get("call")) or self.by_id.get(task.get("op"))
            task["asked_ns"] = (task["launch"] or task)["start_ns"]

    def outermost_by_name(self, op):
        """Among the op and those around it."""
        found = {}
        while op:
            found[op["name"]], op = op, self.by_id.get(op["parent"])
        return found

    def window(self, row, moment):
        starts = sorted(it["start_ns"] for it in self.rows["windows"] if it["rank_id"] == row["rank_id"])
        return sum(start <= moment for start in starts[1:])

    def on_device(self, device):
        """Its tasks, and the moments at which its work is known."""
        tasks, by_window = [task for task in self.tasks if task["device"] == device], defaultdict(list)
        for task in tasks:
            by_window[self.window(task, task["asked_ns"])] += [task["start_ns"], end(task)]
        return tasks, {moment for edges in by_window.values() for moment in range(min(edges), max(edges))}


def end(row):
    return row["start_ns"] + row["duration_ns"]


def moments(some):
    return {moment for row in some for moment in range(row["start_ns"], end(row))}


def thread(row):
    return row["rank_id"], row["pid"], row["tid"]


def device_times(tasks):
    compute = moments(task for task in tasks if task.get("communication") is False)
    communication = moments(task for task in tasks if task.get("communication"))
    return len(compute), len(communication), len(compute & communication)


@pytest.fixture(scope="module", params=SEEDS)
def plain(request, tmp_path_factory):
    return Plain(awkward(tmp_path_factory.mktemp("awkward") / "session", request.param, paused=request.param % 2))


def test_breakdown(plain):
    devices = [(device, *plain.on_device(device)) for device in (0, 1)]
    expected = [(device, len(span), len(span - moments(own)), *device_times(own)) for device, own, span in devices]
    assert rows(plain.session.breakdown()) == expected


def test_idle(plain):
    syncs = [call for call in plain.rows["runtime_calls"] if call["name"].endswith("Synchronize")]
    for device, *found in rows(plain.session.idle_summary(), "device", "host_ns", "sync_ns", "other_ns"):
        (tasks, span), causes = plain.on_device(device), Counter()
        for moment in span - moments(tasks):
            later = [task for task in tasks if task["start_ns"] > moment]
            launch = min(later, key=lambda it: (it["start_ns"], end(it["launch"]) if it["launch"] else 0))["launch"]
            if launch is None or end(launch) <= moment:
                causes["other"] += 1
            else:
                own = [call for call in syncs if thread(call) == thread(launch)]
                causes["sync" if moment in moments(own) else "host"] += 1
        assert found == [causes["host"], causes["sync"], causes["other"]]


def test_steps(plain):
    expected = []
    for step in sorted(plain.rows["steps"], key=lambda step: (step["step"], step["rank_id"])):
        rank, during = step["rank_id"], moments([step])
        ops = [op for op in plain.rows["ops"] if op["rank_id"] == rank and op["start_ns"] in during and op["finished"]]
        tasks = [task for task in plain.tasks if task["rank_id"] == rank and task["asked_ns"] in during]
        calls = [op for op in ops if plain.outermost_by_name(op)[op["name"]] is op]
        expected.append((len(calls), sum(op["self_ns"] for op in ops), len(moments(tasks)), *device_times(tasks)))
    columns = ["ops", "op_ns", "busy_ns", "compute_ns", "communication_ns", "overlap_ns"]
    assert rows(plain.session.step_summary(), *columns) == expected


def test_ranges(plain):
    ranges = [row for row in plain.rows["ranges"] if row["finished"]]
    tasks = [task for task in plain.tasks if task["launch"]]
    annotated, launching = set(map(thread, ranges)), {thread(task["launch"]) for task in tasks}
    device_ns = Counter({row["name"].split(",")[0]: 0 for row in ranges})
    for task in tasks:
        own = thread(task["launch"])
        for_others = "autograd" in task.get("op_stack", "") or own not in annotated
        owners = {other for other in launching if other[:2] == own[:2]} if for_others else {own}
        around = [row for row in ranges if thread(row) in owners and task["asked_ns"] in moments([row])]
        device_ns.update({row["name"].split(",")[0]: task["duration_ns"] for row in around})
    assert dict(rows(plain.session.range_summary(), "name", "device_ns")) == device_ns


def test_launches(plain):
    delays = defaultdict(list)
    for kernel in plain.rows["kernels"]:
        if kernel.get("call") in plain.by_id:
            delays[kernel["name"]].append(max(0, kernel["start_ns"] - kernel["asked_ns"]))
    found = rows(plain.session.launch_summary(), "name", "calls", "delay_min_ns", "delay_max_ns")
    assert set(found) == {(name, len(own), min(own), max(own)) for name, own in delays.items()}


def test_device_time_by_shape(plain):
    device_ns = Counter()
    for task in plain.tasks:
        calls = plain.outermost_by_name(plain.by_id.get(task.get("op")))
        chain = {(name, op["input_shapes"]) for name, op in calls.items()}
        loose = task.get("op_name") or task.get("op_type") or "(unattributed)", task.get("input_shapes")
        device_ns.update(dict.fromkeys(chain or [loose], task["duration_ns"]))
    found = rows(plain.session.op_summary(by_shape=True), "name", "input_shapes", "device_ns")
    assert {(name, shapes): ns for name, shapes, ns in found if ns} == +device_ns


def test_memory(plain):
    blocks, held, levels = {}, Counter(), defaultdict(list)
    for event in sorted(plain.rows["memory"], key=lambda event: event["start_ns"]):
        process = plain.window(event, event["start_ns"]), event["device"], event["pid"]
        if event["event"] == "sample":
            if event["bytes"] is not None:
                levels[*process[1:], event["allocator"], True].append(event["bytes"])
        elif block := event if event["event"] == "alloc" else blocks.get((process, event["address"])):
            blocks[process, event["address"]] = event if block is event else None
            held[process, block["allocator"]] += block["bytes"] if block is event else -block["bytes"]
            levels[*process[1:], block["allocator"], False].append(held[process, block["allocator"]])
    shown = {pool: own for pool, own in levels.items() if pool[3] or (*pool[:3], True) not in levels}
    found = rows(plain.session.memory_summary(), "device", "pid", "allocator", "sampled", "peak_bytes", "last_bytes")
    assert set(found) == {(*pool, max(own), own[-1]) for pool, own in shown.items()}
