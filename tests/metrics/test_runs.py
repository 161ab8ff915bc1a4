"""Whole runs, above stand-ins for CUDA and NVML."""

import json
import subprocess
import sys

import pandas as pd
import pytest

import optap
from cuda.nvidia import build_stand_in, program
from metrics.nvml import build_nvml
from optap.monitor.metrics import SessionMetrics
from optap.records import METRICS, Batch
from optap.store.manifest import read_manifest
from support import OPTAP, cli, environment, profile, wait_until

pytestmark = pytest.mark.slow

LOOP = """
import select
driver.cuInit(0); driver.create_context(1)
while not select.select([0], [], [], 0.02)[0]:
    launch("gemm")
"""


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    build_nvml(folder := tmp_path_factory.mktemp("nvidia"))
    return build_stand_in(folder)


def start(folder, stand_ins, state, *flags):
    (folder / "state").write_text(state)
    command = [*OPTAP, "run", "-o", folder / "session", *flags, "--", *program(folder, LOOP)]
    env = environment({**stand_ins, "NVML_STATE": folder / "state"})
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def info_with_readings(folder, of_gpu=True):
    def ready():
        if (folder / "session/session.json").exists():
            info = read_manifest(folder / "session").session
            healths = [producer.status.health for producer in info.producers.values()]
            return any(it.processes and any(gpu.reading or not of_gpu for gpu in it.devices) for it in healths) and info
        return None

    return wait_until(ready, "readings in a status")


def test_a_hot_gpu_shows_in_every_view(tmp_path, stand_ins):
    folder = tmp_path / "session"
    with start(tmp_path, stand_ins, "hot") as run:
        info = info_with_readings(tmp_path)
        screen = cli("top", folder, "--once", check=True).stdout
        said = run.communicate("")[1]
    assert all(it in screen for it in ("thermal", "97%", "1188/1980 MHz", "613/700 W", "91 C", "resident"))
    assert "GPU 1 was throttled by heat (91 C)" in " ".join(said.split()) and "fell 40%" in " ".join(said.split())

    session = optap.load(folder)
    rows, kernels = session.metrics, session.kernels
    assert not session.integrity.warnings and set(rows["device"].dropna()) == set(kernels["device"])
    assert set(rows["pid"]) == set(kernels["pid"]) and set(rows["rank_id"]) == {0}
    assert rows["start_ns"].between(kernels["start_ns"].min(), kernels["start_ns"].max()).any()

    exporter = SessionMetrics()
    exporter.commit([Batch(METRICS, session.query.table(METRICS))], info)
    points = {(it.family, it.labels.get("reason")): it.value for it in exporter.points()}
    assert (points["gpu_throttled", "thermal"], points["gpu_throttled", "power_cap"]) == (1, 0)
    assert (points["gpu_clock_hertz", None], points["gpu_utilization_ratio", None]) == (1188e6, 0.97)
    assert points["rank_cpu_seconds", None] == pytest.approx(rows["cpu_ns"].sum() / 1e9)
    assert points["rank_resident_bytes", None] > 1 << 20

    cli("export", folder, "-o", trace := tmp_path / "trace.json", check=True)
    counters = {it["name"]: it["args"] for it in json.loads(trace.read_text())["traceEvents"] if it["ph"] == "C"}
    assert (counters["clock"], counters["throttled"]) == ({"MHz": 1188}, {"flag": 1}) and "CPU" in counters
    pd.testing.assert_frame_equal(optap.load(trace).metrics, rows, check_categorical=False)
    assert {"GPU clock", "CPU"} <= {it.text for it in session.plot.metrics().layout.annotations}


def test_a_run_that_never_records_has_readings(tmp_path, stand_ins):
    with start(tmp_path, stand_ins, "idle", "--paused") as run:
        info_with_readings(tmp_path)
        run.communicate("")
    session = optap.load(tmp_path / "session")
    assert session.kernels.empty and set(session.metrics["throttle_reasons"].dropna()) == {"idle"}
    assert session.metrics["resident_bytes"].notna().any()
    cli("report", tmp_path / "session", "--format", "html", "-o", page := tmp_path / "page.html", check=True)
    assert 'id="metrics"' in page.read_text()


def test_readings_go_on_under_a_budget(tmp_path, stand_ins):
    with start(tmp_path, stand_ins, "hot", "--budget", "2%") as run:
        info_with_readings(tmp_path)
        run.communicate("")
    session = optap.load(tmp_path / "session")
    assert set(session.metrics["clock_mhz"].dropna()) == {1188} and session.metrics["cpu_ns"].notna().any()


def test_a_run_ends_while_nvml_hangs(tmp_path, stand_ins):
    with start(tmp_path, stand_ins, "hung") as run:
        info_with_readings(tmp_path, of_gpu=False)
        wait_until(lambda: len(optap.load(tmp_path / "session").kernels) > 20, "kernels")
        run.communicate("")
    session = optap.load(tmp_path / "session")
    assert session.integrity.finished and len(session.metrics) and session.metrics["device"].isna().all()


def test_a_simulated_run_has_no_readings(tmp_path, stand_ins):
    command = [sys.executable, "-c", "import time; time.sleep(1)"]
    assert profile(tmp_path, command, flags=["--simulate", "h100"], env=stand_ins).session.metrics.empty
