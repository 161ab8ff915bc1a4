"""The real nvidia-ml-py above a stand-in for the driver's library. Nothing here has met a GPU."""

import ctypes
import importlib
import time
from contextlib import closing

import msgspec
import pynvml
import pytest

from metrics.nvml import build_nvml
from optap.collectors.metrics import monitor, poller, vendors
from optap.collectors.metrics.gpus import Gpus
from optap.plugins import Harvest
from optap.records import DEVICES
from optap.transport.health import GpuReading, Process
from support import wait_until

HEALTHY = GpuReading(
    utilization_percent=97,
    used_bytes=40 << 30,
    power_watts=613,
    power_limit_watts=700,
    clock_mhz=1980,
    max_clock_mhz=1980,
    memory_clock_mhz=2619,
    temperature_celsius=60,
    throttle_reasons="",
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def state(library, tmp_path, monkeypatch):
    """Sets what is the matter with the GPUs."""
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("NVML_STATE", str(tmp_path / "state"))
    return (tmp_path / "state").write_text


def device(byte="ab", **columns):
    uuid = "GPU-" + "-".join(byte * count for count in (4, 2, 2, 2, 6))
    return {"device": 1, "rank_id": 0, "pid": 7, "vendor": "nvidia", "uuid": uuid, "simulated": False, **columns}


def read(*devices):
    gpus = Gpus()
    for each in devices:
        gpus.add(each)
    list(gpus.read())
    return [reading for _, reading in gpus.read()], list(gpus.troubles)


def but(**changes):
    return msgspec.structs.replace(HEALTHY, **changes)


def test_gpus_are_matched_by_uuid_and_shared_ones_have_a_row_for_each_process(state):
    assert read(device(), device("aa"), device(pid=8)) == ([HEALTHY, but(utilization_percent=55), HEALTHY], [])


def test_a_mig_instance_has_its_own_memory_and_its_cards_clock(state):
    assert read(device("dd")) == ([but(utilization_percent=None, used_bytes=5 << 30)], [])


def test_what_a_card_lacks_is_unknown(state):
    state("plain card")
    assert read(device()) == (
        [but(used_bytes=None, power_watts=None, power_limit_watts=None, throttle_reasons=None)],
        [],
    )


def test_an_old_driver_gives_the_same(state, tmp_path, monkeypatch):
    state("hot")
    hot = but(clock_mhz=1188, temperature_celsius=91, throttle_reasons="hardware_slowdown,thermal")
    assert read(device()) == ([hot], [])
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(build_nvml(tmp_path, "-DOLD_DRIVER")))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    assert read(device()) == ([hot], [])


def test_every_reason_in_the_header_has_a_name(state):
    state("every reason")
    names = "idle,clock_setting,power_cap,hardware_slowdown,sync_boost,thermal,power_brake,display"
    assert read(device())[0][0].throttle_reasons.startswith(names)


def test_a_simulated_gpu_never_gets_a_real_ones_figures(state):
    assert read(device(simulated=True), device(uuid=None), device(vendor="unknown")) == ([], [])


def test_no_driver_and_no_library_are_not_worth_a_word(state, monkeypatch):
    state("no driver")
    assert read(device()) == ([], [])
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", lambda _name: ctypes.CDLL("libabsent.so"))
    assert read(device()) == ([], [])


@pytest.mark.parametrize(("matter", "byte", "error"), [("lost", "ab", "GPU is lost"), ("", "ee", "Not Found")])
def test_a_gpu_that_cannot_be_read_is_named_once(state, matter, byte, error):
    state(matter)
    assert read(device(byte)) == ([], [f"metrics of {device(byte)['uuid']} are missing: {error}"])


def test_another_vendor_is_one_file(tmp_path, monkeypatch):
    source = (
        "from optap.transport.health import GpuReading\nopen_gpu = lambda uuid: lambda: GpuReading(clock_mhz=int(uuid))"
    )
    (tmp_path / "acme.py").write_text(source)
    monkeypatch.setattr(vendors, "__path__", [*vendors.__path__, str(tmp_path)])
    importlib.invalidate_caches()
    readings, [trouble] = read(device(vendor="acme", uuid="900"), device(vendor="acme", uuid="-1"))
    assert readings == [GpuReading(clock_mhz=900)] and "clock_mhz" in trouble


class Watched(monitor.Monitor):
    close = monitor.Monitor.stop

    def round(self, final=False, **news):
        self.collect(harvest := Harvest(**news), {}, final=final)
        return harvest


def test_a_hung_driver_holds_up_nothing_and_its_last_figures_expire(state, monkeypatch):
    monkeypatch.setattr(poller, "INTERVAL_S", 0.02)
    monkeypatch.setattr(poller, "_FIRST_INTERVAL_S", 0.02)
    monkeypatch.setattr(poller, "_SHARE_OF_A_CORE", 1)
    names = dict.fromkeys(("host", "name", "arch", "family", "db_id"), "")
    began_ns = time.monotonic_ns()
    with closing(Watched(list, 10**18, 0)) as watched:
        watched.round(batches=[DEVICES.batch(1, **device(), **names, runtime="cuda", ordinal=0)])
        assert wait_until(lambda: watched.round().gpu_readings, "a reading") == {1: HEALTHY}
        state("hung")
        wait_until(lambda: not watched.round().gpu_readings, "it to expire")
        monkeypatch.setattr(monitor, "_HUNG_AFTER_S", 0.2)
        [warning] = wait_until(lambda: watched.round().warnings, "the warning")
        assert "the driver has not answered" in warning and not watched.round().warnings
        state("")
        wait_until(lambda: watched.round().gpu_readings, "it to answer again")
        watched.round(processes=[Process(7, 0, "exited")])
        wait_until(lambda: not watched.round().gpu_readings, "it to go with its process")
        [(_, rows)] = watched.round(final=True).batches
    assert all(began_ns < at - 10**18 < time.monotonic_ns() for at in rows["start_ns"].to_pylist())
    assert set(rows["clock_mhz"].to_pylist()) == {1980} and rows["cpu_percent"].null_count == len(rows)
