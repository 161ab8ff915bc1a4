"""optap attach"""

from __future__ import annotations

import os
import signal
from contextlib import ExitStack, closing
from pathlib import Path

import click

from optap.cli.options import make_plan, recording_options
from optap.errors import OptapError
from optap.sinks.terminal.messages import say


@click.command()
@click.argument("pid", type=click.IntRange(1))
@click.option("--seconds", type=float, default=10, metavar="N", help="How long: 10 unless given, inf for no limit.")
@recording_options
@click.option("--no-shapes", is_flag=True, help="Leave out shapes, dtypes and collectives' details, which costs less.")
@click.option("--stacks", is_flag=True, help="Give each op the Python file, line and module that called it.")
def attach(
    pid: int,
    seconds: float,
    output: Path | None,
    broker: str | None,
    drain_timeout: float,
    no_shapes: bool,
    stacks: bool,
) -> None:
    """Record the running Python program PID and its children, and leave it as it was.

    Ctrl-C ends the recording early. A program that hangs is sampled from outside, and its stacks are printed.

    \b
    optap attach 4242 --seconds 5 -o run1
    """
    from optap.collectors.hijack.attach.attachment import Attachment
    from optap.collectors.hijack.attach.collector import AttachingCollector
    from optap.collectors.hijack.collector import HijackCollector
    from optap.plugins import Options, discovery
    from optap.recording.background import BackgroundRecording, prepare_session
    from optap.store.manifest import MANIFEST

    if not seconds > 0:
        raise OptapError(f"--seconds must be more than 0, not {seconds:g}")
    with ExitStack() as stack:
        attachment = stack.enter_context(closing(Attachment(pid)))
        plan = make_plan(list(attachment.root.command), output, broker, drain_timeout)
        kinds = [AttachingCollector if kind is HijackCollector else kind for kind in discovery.collectors()]
        options, settings = Options(shapes=not no_shapes, stacks=stacks, parent=pid), dict(os.environ)
        collectors = prepare_session(stack, plan, kinds, options, settings)
        try:
            attachment.build(next(it for it in collectors if isinstance(it, AttachingCollector)), settings, say)
        except (KeyboardInterrupt, OptapError):
            if plan.directory:
                (plan.directory / MANIFEST).unlink()  # so that the next attempt can use the folder
            raise
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _frame: signals.append(number))
        recording = BackgroundRecording(plan, collectors, say)
        try:
            recording.ending.ready.wait()
            attachment.record(seconds, lambda: bool(signals or recording.failure))
        finally:
            remaining = attachment.leave()
            signal.signal(signal.SIGINT, lambda _number, _frame: recording.ending.hurry())
            outcome = recording.finish()
    if outcome is None:
        raise SystemExit(1)  # the pipeline has said why
    signal.signal(signal.SIGINT, signal.default_int_handler)

    from optap.sinks.terminal.outcome import show_outcome
    from optap.sinks.terminal.standstill import say_stacks

    show_outcome(plan, outcome)
    if outcome.consumer and remaining:
        unentered = {it.pid for it in remaining if not it.state}
        say_stacks(outcome.consumer.directory, {it.pid: it.name for it in remaining}, unentered)
