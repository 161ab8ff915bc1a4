"""A thread whose records are made as the recorder would make them, so that the right explanation is known."""

import math

from analysis.building import Build

US, MS = 1_000, 1_000_000


class Thread:
    """Sampled every millisecond, in the middle of it. Each method says what the thread does next."""

    def __init__(self, build, pid=1, tid=None, rank=0, *, sampled=True, switches=True):
        self.build, self.now, self._sampled, self._switches = build, 0, sampled, switches
        self.process = {"rank_id": rank, "pid": pid}
        self.place = {**self.process, "tid": tid or pid}
        self._steps, self._step_began = 0, 0

    def python(self, ns, line, function="main", **columns):
        self._spend(ns, line, function, "running", holds_gil=True, **columns)

    def op(self, name, ns, line=50, **columns):
        self._spend(ns, line, "main", "running", library_file="torch.py", library_line=1, library_function="call")
        return self.build.op(name, self.now - ns, self.now, **self.place, **columns)

    def blocked(self, ns, line, reason):
        self._spend(ns, line, "main", "blocked", blocked_in=reason)
        self.off_cpu("blocked", self.now - ns, self.now)

    def wants_gil(self, ns, line):
        self._spend(ns, line, "main", "gil")
        self.off_cpu("blocked", self.now - ns, self.now)

    def collect(self, ns, line):
        self.python(ns, line)
        self.build.add("garbage_collections", self.now - ns, self.now, generation=2, collected=0, **self.place)

    def off_cpu(self, state, start, end, ns=None, **columns):
        if self._switches:
            columns |= {"off_cpu_ns": ns or end - start, "source": "switch", **self.place}
            self.build.add("off_cpu", start, end, state=state, **columns)

    def range(self, name, start):
        self.build.range(name, start, self.now, **self.place)

    def step(self):
        self.build.step(self._steps, self._step_began, self.now, source="profiler", **self.process, tid=None)
        self._steps, self._step_began = self._steps + 1, self.now

    def _spend(self, ns, line, function, state, holds_gil=False, **columns):
        first, after = (math.ceil(moment / MS - 0.5) for moment in (self.now, self.now + ns))
        self.now += ns
        if self._sampled and after > first:
            columns = {
                "file": "train.py",
                "line": line,
                "function": function,
                "python_stack": "[]",
                **self.place,
                **columns,
            }
            self.build.add(
                "samples",
                first * MS,
                after * MS,
                sample_count=after - first,
                state=state,
                holds_gil=holds_gil,
                **columns,
            )


def on_cpu(folder, ranks=1):
    build = Build(folder / "session")
    for rank in range(ranks):
        build.device("cpu", device=rank, runtime="host", rank_id=rank, pid=rank + 1)
    return build


def times(rows, *keys):
    """In milliseconds, after checking that the rows add up."""
    assert rows["time_ns"].sum() == rows.attrs["examined_ns"] and abs(rows["share"].sum() - 1) < 1e-9
    keyed = rows[list(keys)].astype(object).where(rows[list(keys)].notna(), None)
    sums = {}
    for key, ns in zip(keyed.itertuples(index=False, name=None), rows["time_ns"], strict=True):
        key = key if len(keys) > 1 else key[0]
        sums[key] = sums.get(key, 0) + ns
    return {key: ns / MS for key, ns in sums.items()}
