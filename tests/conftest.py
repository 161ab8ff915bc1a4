import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support import ROOT, compile_native  # noqa: E402

for variable in [name for name in os.environ if name.startswith("OPTAP_")] + ["RANK", "SLURM_PROCID", "COLUMNS"]:
    os.environ.pop(variable, None)

# Probes built for the tests stay out of the user's cache, and may not have warnings.
os.environ["OPTAP_CACHE"] = str(ROOT / "build/probes")
os.environ["OPTAP_WERROR"] = "1"
# On a busy machine the collector may be seconds behind, and only the tests of dropping want records dropped.
os.environ["OPTAP_RING_WAIT_MS"] = "60000"
# Or each import of numpy starts a thread per core, which spins for a tenth of a second.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# A background job or nohup ignores some signals, and every program that a test starts would inherit that.
# A handler that does nothing protects pytest as well, and is not inherited.
for number in signal.valid_signals():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_SETMASK, [])

# The same examples every time, however busy the machine is.
settings.register_profile(
    "steady", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("steady")

# Collecting tests and using pandas make many objects and few cycles, and Python would look for some after every 700.
gc.set_threshold(50_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return len(os.sched_getaffinity(0)) + 1  # many tests wait for a commit or a status


def pytest_collection_finish():
    gc.freeze()  # or every full collection looks through all that was imported


@pytest.fixture(scope="session")
def emit(tmp_path_factory):
    """A C program that records what its arguments say: see probe/emit.c."""
    from optap.collectors.probe.compiler import CORE_FOLDER, build_core

    program = tmp_path_factory.mktemp("emit") / "emit"
    return compile_native(program, f"-I{CORE_FOLDER}", ROOT / "tests/probe/emit.c", build_core())


@pytest.fixture
def build(tmp_path):
    from analysis.building import Build

    return Build(tmp_path / "session")


@pytest.fixture
def without_metrics(monkeypatch):
    """For exact counts of dropped records, since the number of readings depends on how long a run takes."""
    monkeypatch.setenv("OPTAP_METRICS", "0")
