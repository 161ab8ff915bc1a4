import subprocess
import sys

import optap

# The steps of `optap run`, with the program sure to have ended before the pipeline starts.
SHORT_RUN = """
import os, subprocess, sys
from contextlib import ExitStack
from pathlib import Path

import optap.cli.commands.run
from optap.cli.options import _running_totals
from optap.plugins import Options, discovery
from optap.recording.background import prepare_session
from optap.recording.plan import Ending, Plan

def loaded():
    print(sorted({"numpy", "pyarrow", "pandas", "amqtt", "aiomqtt"} & set(sys.modules)))

plan, environment = Plan(["python"], Path(sys.argv[1]), make_totals=_running_totals), dict(os.environ)
with ExitStack() as stack:
    collectors = prepare_session(stack, plan, discovery.collectors(), Options(sample_rate=0), environment)
    loaded()
    subprocess.run([sys.executable, "-c", "import gc; gc.collect()"], env=environment, check=True)
    from optap.recording.direct import store_directly
    from optap.sinks.terminal.outcome import show_outcome

    (ending := Ending()).reach(0)
    show_outcome(plan, store_directly(plan, collectors, ending, print))
loaded()
"""


def test_a_program_starts_before_numpy_loads_and_an_empty_one_needs_neither_pandas_nor_the_bus(tmp_path):
    done = subprocess.run([sys.executable, "-c", SHORT_RUN, tmp_path / "run"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert (lines[0], lines[-1]) == ("[]", "['numpy', 'pyarrow']")
    session = optap.load(tmp_path / "run")
    assert session.integrity.finished and 2 in set(session.garbage_collections["generation"])
