"""A host that launches work on a device's queue, so that a test can apply a remedy and see what it really saves."""

import tempfile
from functools import cached_property
from pathlib import Path

from analysis.building import Build

US, MS = 1_000, 1_000_000
_LAUNCH_NS, _LATENCY_NS = 4 * US, 2 * US


class Loop:
    def __init__(self, build, device="NVIDIA H100 80GB HBM3", rank=0, **columns):
        self.build, self.host_ns, self.device_ns = build, 0, 0
        self._steps, self._step_began = 0, 0
        self.process = {"rank_id": rank, "pid": rank + 1}
        self._place = {**self.process, "device": rank}
        build.device(device, **self._place, **columns)

    @property
    def length_ns(self):
        return max(self.host_ns, self.device_ns)

    @cached_property
    def advice(self):
        advice = self.build.load().advice()
        assert advice["saving_ns"].sum() <= self.length_ns
        return advice

    def python(self, ns):
        self.host_ns += ns

    def op(self, name, ns, **columns):
        self.python(ns)
        return self.build.op(name, self.host_ns - ns, self.host_ns, **self.process, **columns)

    def range(self, name, ns, **columns):
        self.python(ns)
        self.build.range(name, self.host_ns - ns, self.host_ns, **self.process, **columns)

    def launch(self, ns, op="aten::mm", *, host_ns=10 * US, kernel="work", inputs=(None, None), at=None, **columns):
        op = self.op(op, host_ns, shapes=inputs[0], dtypes=inputs[1], **(at or {}))
        self._queue(self.build.kernel, kernel, ns, op, "cudaLaunchKernel", columns)

    def copy(self, direction, ns, *, host_ns=10 * US, **columns):
        self._queue(self.build.transfer, direction, ns, self.op("aten::copy_", host_ns), "cudaMemcpyAsync", columns)

    def sync(self, op="aten::item", **columns):
        waited = max(self.device_ns - self.host_ns, 0) + _LATENCY_NS
        op = op and self.op(op, waited, **columns)
        self.python(0 if op else waited)
        self.build.call("cudaStreamSynchronize", self.host_ns - waited, self.host_ns, op=op, **self.process)

    def step(self, source="profiler"):
        self.build.step(self._steps, self._step_began, self.host_ns, source=source, **self.process)
        self._steps, self._step_began = self._steps + 1, self.host_ns

    def _queue(self, record, name, ns, op, api, columns):
        call = self.build.call(api, self.host_ns - _LAUNCH_NS, self.host_ns, op=op, **self.process)
        start = max(self.device_ns, self.host_ns + _LATENCY_NS)
        self.device_ns = start + ns
        record(name, start, self.device_ns, op, call=call, **self._place, **columns)


def run(folder, step, steps=5, source="profiler", **device):
    """Repeats `step(loop)` in a new session, and returns the loop."""
    loop = Loop(Build(Path(tempfile.mkdtemp(dir=folder)) / "session"), **device)
    for _ in range(steps):
        step(loop)
        loop.step(source)
    return loop


def rules(advice):
    return advice["rule"].tolist()


def only(advice, rule):
    """The advice's one finding, which must be of this rule."""
    assert rules(advice) == [rule]
    return advice.iloc[0]
