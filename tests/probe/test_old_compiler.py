"""The probes are built on the user's machine, and CANN supports machines with GCC 7.3."""

import pytest

from optap.collectors.hijack.python.sampler import build_sampler
from optap.collectors.hijack.pytorch import stacks
from optap.collectors.hijack.taps import all_taps
from optap.collectors.hijack.watcher.carrying import build_watcher
from optap.collectors.probe.compiler import CORE_VARIABLE, build_core
from optap.collectors.simulator.ascend.runtime import replace_runtime
from optap.plugins import Options
from support import ROOT, missing, profile

pytestmark = pytest.mark.slow


@pytest.fixture
def old_gcc(monkeypatch, tmp_path):
    compiler = next((ROOT / "build/gcc-7.3/bin").glob("*-gcc"), None) or missing("no build/gcc-7.3: see .ci/run")
    monkeypatch.setenv("CC", f"{compiler} -Werror=implicit-function-declaration")
    monkeypatch.setenv("OPTAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OPTAP_WERROR")  # it warns of what later compilers know to be right
    return compiler


def test_every_c_probe_builds_with_gcc_7_3_and_records(old_gcc, monkeypatch, tmp_path):
    core = build_core()
    monkeypatch.setenv(CORE_VARIABLE, str(core))
    for tap in all_taps():
        tap.prepare({}, core, Options())
    replace_runtime({}, "Ascend910B3")
    build_watcher()
    stacks.build_frames()
    build_sampler()
    built = {library.name.split("-")[1]: library for library in (tmp_path / "cache").rglob("liboptap-*.so")}
    assert built.keys() >= {"core", "watcher", "ascend", "cuda", "hip", "opencl", "pytorch", "frames", "sampler"}
    assert all(b") 7.3.0" in library.read_bytes() for library in built.values())

    line = f"{old_gcc} -std=gnu11 -pthread {ROOT}/tests/ascend/random_tasks.c -I$CPATH -L$LIBRARY_PATH"
    line += " -lascendcl -lruntime -Wl,--allow-shlib-undefined && ./a.out"
    done = profile(tmp_path, ["sh", "-c", line], flags=["--simulate", "Ascend910B3"], cwd=tmp_path)
    assert set(done.session.kernels["engine"]) == {"dsa"}
