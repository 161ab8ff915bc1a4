"""optap run"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from optap.cli.options import make_plan, recording_options
from optap.errors import OptapError
from optap.sinks.terminal.messages import say

if TYPE_CHECKING:
    from optap.plugins import Options
    from optap.recording.plan import Outcome, Plan


@click.command(context_settings={"allow_interspersed_args": False})
@recording_options
@click.option("--no-shapes", is_flag=True, help="Leave out shapes, dtypes and collectives' details, which costs less.")
@click.option("--stacks", is_flag=True, help="Give each op the Python file, line and module that called it.")
@click.option(
    "--sample-rate",
    type=float,
    default=100,
    metavar="HZ",
    help="Python stack samples a second: 100 unless given, 0 for none.",
)
@click.option(
    "--budget", metavar="PERCENT", help="Slow the program by at most PERCENT, such as 2%, by recording only some steps."
)
@click.option("--paused", is_flag=True, help="Record only when `optap capture` asks, at almost no cost until then.")
@click.option("--duty", metavar="N/M", help="Like --paused, and also record for N seconds in every M.")
@click.option("--simulate", metavar="DEVICE", help="Run with no accelerator, on a simulated DEVICE.")
@click.option("--no-compute", is_flag=True, help="With --simulate: give the device's tensors shapes and no data.")
@click.option(
    "--ranks", type=click.IntRange(1), metavar="N", help="With --simulate: let one process stand for a job of N ranks."
)
@click.option("--sanitize", is_flag=True, help="Also check for memory, race and sync faults, as `optap check` does.")
@click.option("--checks", metavar="NAMES", help="Like --sanitize, with only these checks: see `optap check --help`.")
@click.option("--full-command", is_flag=True, help="Store the whole command line, secrets and all.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    output: Path | None,
    broker: str | None,
    drain_timeout: float,
    no_shapes: bool,
    stacks: bool,
    sample_rate: float,
    budget: str | None,
    paused: bool,
    duty: str | None,
    simulate: str | None,
    no_compute: bool,
    ranks: int | None,
    sanitize: bool,
    checks: str | None,
    full_command: bool,
    command: tuple[str],
) -> None:
    """Profile COMMAND and its child processes.

    Prints the costliest ops and a verdict on stderr, and exits as the program did.

    \b
    optap run -o run1 -- python train.py
    optap run -- torchrun --nproc-per-node 2 train.py
    """
    from optap import plugins
    from optap.plugins import discovery
    from optap.recording.budget import parse_budget
    from optap.recording.duty import Duty
    from optap.recording.launch import Program, check_command, exit_like
    from optap.recording.recorder import Display, Recorder

    if simulate is None and (no_compute or ranks):
        raise OptapError("--no-compute and --ranks need a device: add --simulate DEVICE")
    if budget is not None:
        _check_beside_budget(paused=paused, duty=duty, simulate=simulate, sanitize=sanitize, checks=checks)
    plan = make_plan(list(command), output, broker, drain_timeout)
    plan.full_command, plan.has_budget = full_command, budget is not None
    check_command(plan.command)
    options = plugins.Options(
        shapes=not no_shapes,
        stacks=stacks,
        sample_rate=sample_rate,
        paused=paused or duty is not None,
        duty=None if duty is None else Duty.parse(duty),
        budget=None if budget is None else parse_budget(budget),
        simulate=simulate,
        no_compute=no_compute,
        ranks=ranks,
        sanitize=sanitize or checks is not None,
        checks=None if checks is None else checks.split(","),
        parent=os.getpid(),
    )
    collectors = discovery.collectors()
    if simulate is not None:
        from optap.collectors.hijack.collector import HijackCollector
        from optap.collectors.simulator.programs.collector import SimulatingCollector

        collectors = [SimulatingCollector if kind is HijackCollector else kind for kind in collectors]
    recorder = Recorder(plan, collectors, options, Display(say, _preload, partial(_show, plan, options)))
    try:
        program = Program(plan.command, recorder.environment)
    except OptapError:
        recorder.cancel()
        raise
    recorder.begin()
    status = program.wait(on_continue=recorder.wake)
    recorder.finish(status, program.has_late_signal)
    exit_like(status)


def _check_beside_budget(**given: str | bool | None) -> None:
    for name, value in given.items():
        if value not in (None, False):
            reason = "chooses when to record too" if name in ("paused", "duty") else "needs every record"
            raise OptapError(f"--budget does not go with --{name}, which {reason}")


def _preload() -> None:
    import pyarrow.acero  # noqa: F401  # which Arrow would load at its first grouping

    import optap.sinks.terminal.memory
    import optap.sinks.terminal.outcome
    import optap.sinks.terminal.outcome_tables  # noqa: F401


def _show(plan: Plan, options: Options, outcome: Outcome) -> None:
    from optap.sinks.terminal.outcome import show_outcome

    show_outcome(plan, outcome)
    if options.sanitize:
        from optap.sinks.terminal.verdict import check_after_run

        check_after_run(outcome.consumer.directory if outcome.consumer else None, options.checks)
