"""Predicts the step of real traces on their own devices, and prints it against the measured one.

As in `optap run --simulate`, constants replace the host's time in ops and calls, and every wait is worked out anew. The
kernels take their measured times, and then the cost model's. The constants were drawn from the first three traces.
"""

import tempfile
from contextlib import suppress
from pathlib import Path

from common import Figure
from simulator_fit import SAMPLES

import optap
from optap.analysis.step_times import timed_steps
from optap.collectors.simulator.replay.retarget import own_device, retarget
from optap.collectors.simulator.timeline.clock import with_columns
from optap.collectors.simulator.timeline.timeline import Timeline
from optap.collectors.simulator.timeline.window import Window
from optap.errors import OptapError
from optap.ingest.importing import store_harvests
from optap.plugins import Harvest
from optap.query.filters import LATEST
from optap.records import DEVICES, FRAMES, KERNELS, TRANSFERS, Batch
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.status import Status
from optap.util.arrays import map_texts
from optap.util.text import format_duration

TRACES = ("h100_bert_small", "mi300_bert_small", "v100_training", "a100_nccl", "b200_eager")


def with_measured_tasks(query, device):
    window = Window(Batch(frame, query.table(frame)) for frame in FRAMES.values())
    for frame in (KERNELS, TRANSFERS):
        window[frame] = with_columns(window[frame], timing=map_texts(window[frame]["timing"], lambda _: "simulated"))
    timeline = Timeline(device, is_emulated=True)
    timeline.add(window, LATEST)
    return [Harvest([window.take(DEVICES), *timeline.advance(final=True), *timeline.retime(window, final=True)])]


def with_modelled_tasks(query, device):
    return retarget(query, device, models_host=True)


def step_ns(query):
    return timed_steps(query)["time_ns"].median()


def stored_step_ns(harvests):
    with tempfile.TemporaryDirectory() as scratch:
        create_session(folder := Path(scratch) / "session", "predicted")
        store_harvests(harvests, folder, SessionInfo(name="predicted", producers={"p": ProducerInfo(status=Status())}))
        return step_ns(optap.load(folder).query)


def measure(_rounds):
    for name in TRACES:
        if not (path := SAMPLES / f"kineto/{name}.json.gz").exists():
            print(f"skipped, since it is absent: {path}")
            continue
        query = optap.load(path).query
        for tasks, predict in (("measured", with_measured_tasks), ("modelled", with_modelled_tasks)):
            with suppress(OptapError):  # it has no shapes
                error = 100 * (stored_step_ns(predict(query, own_device(query))) / step_ns(query) - 1)
                detail = f"{error:+.0f}% of {format_duration(step_ns(query))}"
                yield Figure(f"Predicted step of {name}, {tasks} kernels", abs(error), "% off", None, detail=detail)


if __name__ == "__main__":
    for figure in measure(1):
        print(figure, flush=True)
