"""optap run"""

from __future__ import annotations

from contextlib import ExitStack, closing
from pathlib import Path

import click

from optap.cli.messages import say
from optap.cli.options import make_plan, recording_options
from optap.errors import OptapError


@click.command(context_settings={"allow_interspersed_args": False})
@recording_options
@click.option("--no-shapes", is_flag=True, help="Leave out shapes, dtypes and collectives' details, which costs less.")
@click.option("--stacks", is_flag=True, help="Give each op the Python file, line and module that called it.")
@click.option("--paused", is_flag=True, help="Record only when `optap capture` asks, at almost no cost until then.")
@click.option("--duty", metavar="N/M", help="Like --paused, and also record for N seconds in every M.")
@click.option("--simulate", metavar="DEVICE", help="Run on the CPU, and add the kernels that DEVICE would run.")
@click.option("--sanitize", is_flag=True, help="Also check for memory, race and sync faults, as `optap check` does.")
@click.option("--checks", metavar="NAMES", help="Like --sanitize, with only these checks: see `optap check --help`.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    output: Path | None,
    broker: str | None,
    drain_timeout: float,
    no_shapes: bool,
    stacks: bool,
    paused: bool,
    duty: str | None,
    simulate: str | None,
    sanitize: bool,
    checks: str | None,
    command: tuple[str],
) -> None:
    """Profile COMMAND and its child processes.

    Prints the op table on stderr, and exits as the program did.

    \b
    optap run -o run1 -- python train.py
    optap run -- torchrun --nproc-per-node 2 train.py
    """
    from optap import plugins
    from optap.cli.background import BackgroundRecording
    from optap.cli.program import Program, check_command, exit_like, inherited_environment
    from optap.duty import Duty
    from optap.pipeline.plan import SESSION_VARIABLE
    from optap.store.manifest import MANIFEST, create_session

    plan = make_plan(list(command), output, broker, drain_timeout)
    check_command(plan.command)
    options = plugins.Options(
        shapes=not no_shapes,
        stacks=stacks,
        paused=paused or duty is not None,
        duty=None if duty is None else Duty.parse(duty),
        simulate=simulate,
        sanitize=sanitize or checks is not None,
        checks=None if checks is None else checks.split(","),
    )
    with ExitStack() as stack:
        collectors = [stack.enter_context(closing(collector(options))) for collector in plugins.collectors()]
        environment = inherited_environment()
        environment[SESSION_VARIABLE] = str(plan.directory.absolute()) if plan.directory else ""
        for collector in collectors:
            collector.prepare(environment)
        if plan.directory:
            create_session(plan.directory, plan.session)
        try:
            program = Program(plan.command, environment)
        except OptapError:
            if plan.directory:
                (plan.directory / MANIFEST).unlink()  # so that the corrected command can use the folder
            raise
        recording = BackgroundRecording(plan, collectors, say)
        recording.preload("optap.cli.outcome_tables")
        program.on_late_signal = recording.ending.hurry
        status = program.wait()
        outcome = recording.finish(status, interrupted=status < 0)
    if outcome:
        from optap.cli.outcome import show_outcome

        try:
            show_outcome(plan, outcome)
            if options.sanitize:
                from optap.cli.findings import check_after_run

                check_after_run(plan.directory, checks)
        except OptapError as error:  # the exit status is the program's, whatever became of the session
            say(str(error))
    exit_like(status)
