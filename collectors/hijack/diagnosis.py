"""What `optap doctor` says of a device runtime, from a trial program run under the probes.

Such a program prints a line with a verdict, and then a detail for the user:

    absent   the runtime is not here
    failed   it is here, and does not work
    idle     it answered host calls, but no kernel could be launched; the detail says why
    ran      a kernel was launched and waited for
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

from optap.collectors.hijack.tap import Diagnosis
from optap.collectors.hijack.trial import run_trial

_VERDICT = re.compile(r"^(absent|failed|idle|ran) (.*)", re.MULTILINE)
_ABOUT_USERS_PROGRAMS = re.compile("no kernel launch|nothing was recorded")  # and so no finding of a trial


def diagnose_by_trial(runtime: str, folder: Path, *arguments: str, if_broken: str, if_unseen: str) -> Diagnosis:
    """Runs the trial_program.py in `folder`. The runtime works only if that leaves a kernel with a device's time."""
    trial = run_trial([sys.executable, "-I", str(folder / "trial_program.py"), *arguments])
    verdicts = _VERDICT.findall(trial.output)  # a driver may print too
    if trial.status != 0 or not verdicts:
        ending = "hung" if trial.status is None else f"ended with status {trial.status}"
        return Diagnosis(True, None, f"a trial of {runtime} {ending}; {if_broken}")
    verdict, detail = verdicts[-1]
    if verdict in ("absent", "failed"):
        return Diagnosis(verdict == "failed", None, detail)
    warnings = [warning for warning in trial.warnings if not _ABOUT_USERS_PROGRAMS.search(warning)]
    if trial.timed_kernels:
        return Diagnosis(True, True, "; ".join([detail, *(warning for warning in warnings if runtime in warning)]))
    if not (trial.rows["runtime_calls"] or trial.rows["kernels"]):
        return Diagnosis(True, False, "; ".join([f"a trial of {runtime} was not recorded", *warnings, if_unseen]))
    if verdict == "idle":
        return Diagnosis(True, None, f"host calls are hooked, but no kernel was tried: {detail}")
    return Diagnosis(True, False, "; ".join([f"a kernel ran and got no device time: {detail}", *warnings]))
