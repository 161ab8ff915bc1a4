"""Huawei's real torch_npu wheel, above the simulated runtime. No device is involved."""

import json
import textwrap
from contextlib import closing

from interpose.hooked import Recording, prepared
from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.simulator.ascend.runtime import replace_runtime
from optap.plugins import Options
from support import ROOT, environment, execute, missing, python_script

CHIP = "Ascend910B3"


def wheel_folder():
    folder = ROOT / "build/torch-npu"
    return folder if (folder / ".done").exists() else missing("torch_npu is not installed: run `make vendor-files`")


def with_wheel(**more):
    return {"PYTHONPATH": wheel_folder(), **more}


def cann_folder(folder):
    """Lays it out as an installed CANN with no libraries, and returns the variables that name it."""
    for part in ("lib64", "compiler", "opp", "runtime"):
        (folder / part).mkdir()
    return {"ASCEND_HOME_PATH": folder, "ASCEND_OPP_PATH": folder / "opp", "LD_LIBRARY_PATH": f"{folder}/lib64"}


def record(folder, *sources, may_warn=None, **env):
    """Without the bus. Returns the Recording, with the finished process as .done."""
    program = python_script(folder, "import torch\n" + "".join(map(textwrap.dedent, sources)))
    replace_runtime(simulated := environment(with_wheel(**env)), CHIP)
    with closing(HijackCollector(Options(simulate=CHIP))) as collector:
        done = execute(program, env=prepared(collector, simulated))
        recording = Recording(collector).collect(final=True)
    assert done.returncode == 0, done.stderr
    warnings = [warning for warning in recording.warnings if not may_warn or may_warn not in warning]
    assert (recording.dropped, recording.invalid, warnings) == (0, 0, [])
    recording.done = done
    return recording


def with_aten_ops(tasks, ops):
    """Adds the name, thread and first shape of the innermost aten op above each kernel or transfer."""
    by_id = ops.set_index("id").to_dict("index")

    def describe(op):
        while op in by_id and not by_id[op]["name"].startswith("aten::"):
            op = by_id[op]["parent"]
        found = by_id[op]
        return found["name"], found["tid"], json.loads(found["input_shapes"])[0]

    names, threads, shapes = zip(*map(describe, tasks["op"]), strict=True)
    return tasks.assign(aten=names, tid=threads, shape=shapes)
