"""Sessions whose right answers are known by construction. Times are nanoseconds after EPOCH."""

import json
from collections import defaultdict

import optap
from optap.records import FRAMES
from optap.reports.comparison import compare
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.health import JobHealth, RankHealth
from optap.transport.status import BudgetAccount, Status
from store.sessions import FINISHED, store

EPOCH = 1_700_000_000_000_000_001  # odd and above 2^53, so a detour through float64 shows

_DEFAULTS = {
    "rank_id": 0,
    "pid": 1,
    "tid": 1,
    "device": 0,
    "stream": 0,
    "finished": True,
    "communication": False,
    "engine": "gpu",
    "timing": "device",
    "source": "explicit",
    "ordinal": 0,
    "host": "host",
    "vendor": "nvidia",
    "arch": "",
    "family": "",
    "db_id": "",
    "simulated": False,
    "runtime": "cuda",
}


class Build:
    def __init__(self, directory):
        self.directory = directory
        self.rows = defaultdict(list)
        self._ops = {}
        self._next_id = 1
        self._info = FINISHED

    def callbacks(self, took_ns):
        """The probe's own mean time for an op."""
        health = JobHealth(ranks=[RankHealth(rank_id=0, pid=1, callbacks_ns=took_ns)])
        self._info = SessionInfo(
            name="test", producers={"p": ProducerInfo(status=Status(state="finished", health=health))}
        )

    def budget(self, **account):
        status = Status(state="finished", budget=BudgetAccount(budget=0.02, **account))
        self._info = SessionInfo(name="test", producers={"p": ProducerInfo(status=status)})

    def device(self, name="H100", **columns):
        self.rows["devices"].append({"name": name, **columns})

    def op(self, name, start, end, parent=None, shapes=None, dtypes=None, values=None, **columns):
        inputs = {"input_shapes": shapes, "input_dtypes": dtypes, "input_values": values}
        texts = {key: it if it is None or isinstance(it, str) else json.dumps(it) for key, it in inputs.items()}
        row = self.add("ops", start, end, id=self._id(), name=name, parent=parent, self_ns=end - start, **texts)
        row |= columns
        if parent:
            self._ops[parent]["self_ns"] -= end - start
        self._ops[row["id"]] = row
        return row["id"]

    def call(self, name, start, end, **columns):
        return self.add("runtime_calls", start, end, id=self._id(), name=name, **columns)["id"]

    def kernel(self, name, start, end, op=None, **columns):
        self.add("kernels", start, end, name=name, **self._origin(op), **columns)

    def transfer(self, direction, start, end, op=None, **columns):
        self.add("transfers", start, end, direction=direction, **self._origin(op), **columns)

    def memory(self, event, at, **columns):
        self.add("memory", at, at, event=event, **columns)

    def failure(self, at, **columns):
        self.add("failed_allocations", at, at, **columns)

    def holding(self, moment, at, **columns):
        self.add("memory_holdings", at, at, moment=moment, **columns)

    def range(self, name, start, end, **columns):
        self.add("ranges", start, end, name=name, **columns)

    def step(self, step, start, end, **columns):
        self.add("steps", start, end, step=step, **columns)

    def sample(self, start, end, *frames, state="running", **columns):
        """Each frame is a file, a line and a function. A file under /lib/python3.11/ is a library's."""
        own = [frame for frame in frames if "/lib/" not in frame[0]]
        columns = {"sample_count": 1, "holds_gil": state == "running", **columns}
        columns |= dict(zip(("file", "line", "function"), own[-1], strict=True)) if own else {}
        columns["library_file"] = None if own[-1:] == [frames[-1]] else frames[-1][0]
        self.add("samples", start, end, python_stack=json.dumps(frames), state=state, **columns)

    def save(self):
        if not self.directory.exists():
            store(self.directory, *(_batch(FRAMES[name], rows) for name, rows in self.rows.items()), info=self._info)
        return self.directory

    def load(self, **chosen):
        return optap.load(self.save(), **chosen)

    def _id(self):
        self._next_id += 1
        return self._next_id

    def add(self, frame, start, end, **columns):
        self.rows[frame].append(row := {"start_ns": EPOCH + start, "duration_ns": end - start, **columns})
        return row

    def _origin(self, op):
        if op is None:
            return {}
        names, outer = [], op
        while outer:
            names.insert(0, self._ops[outer]["name"])
            outer = self._ops[outer]["parent"]
        return {"op": op, "op_name": names[-1], "op_stack": json.dumps(list(dict.fromkeys(names)))}


def _batch(frame, rows):
    return frame.batch(len(rows), **{it: [row.get(it, _DEFAULTS.get(it)) for row in rows] for it in frame.schema.names})


def measured_diff(before, after):
    """Of two sessions, without the causes, which take most of the time and are tested beside the advice."""
    return compare(before.query, after.query, with_causes=False)


def rows(frame, *columns):
    """Some columns as a list of tuples, with None for a missing value."""
    chosen = frame[list(columns or frame.columns)].astype(object)
    return list(chosen.where(chosen.notna(), None).itertuples(index=False, name=None))
