"""What `run` and `simulate` print at the end. It comes from running totals and the last rows, at a constant cost."""

from __future__ import annotations

import shlex
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from optap.advice.advisor import AT_EXIT, advise
from optap.cli.advice_text import write_top_advice
from optap.cli.caveats import say_integrity, say_losses, say_timings
from optap.cli.messages import say
from optap.cli.tables import has_ops, ops_for_people
from optap.pipeline.plan import Plan
from optap.pipeline.recording import Outcome
from optap.session import load
from optap.sinks.terminal import write_table
from optap.text import count_rows, plural

_OPS_SHOWN, _KERNELS_SHOWN, _FINDINGS_SHOWN = 20, 10, 3


def show_outcome(plan: Plan, outcome: Outcome) -> None:
    consumer, totals = outcome.consumer, outcome.totals
    ops, kernels = totals.ops.frame(), totals.kernels.frame()
    with suppress(OSError, ValueError, AttributeError, SystemExit):  # stderr may be closed or gone
        if has_ops(ops):
            sys.stderr.write("\n")
            write_table(ops_for_people(ops), sys.stderr, limit=_OPS_SHOWN, noun="op")
        if len(kernels):
            sys.stderr.write("\n")
            write_table(kernels.rename(columns={"name": "kernel"}), sys.stderr, limit=_KERNELS_SHOWN, noun="kernel")
        if len(ops):
            sys.stderr.write("\n")
    if consumer is None or plan.directory is None:
        if outcome.delivered:
            others = f", with {plural(outcome.members - 1, 'other run')}" if outcome.members > 1 else ""
            counts = count_rows(totals.rows) or "no records"
            say(f"a daemon has stored {counts} in {shlex.quote(outcome.folder or plan.session)}{others}")
        say_timings(totals.timings)
        say_losses(outcome.status.dropped, outcome.status.invalid)
        return
    if counts := count_rows(totals.rows):
        say(f"{counts} in {shlex.quote(str(plan.directory))}")
    say_timings(totals.timings)
    if consumer.info.finished:
        say_losses(consumer.info.dropped, consumer.info.invalid)
        # The sanitizer distorts the times, and has findings of its own.
        if (len(ops) or len(kernels)) and not outcome.status.checks:
            _show_advice(plan.directory)
    else:
        say_integrity(load(plan.directory))


def _show_advice(directory: Path) -> None:
    """Says nothing if it fails, since the run itself has not: `optap advise` shows the error."""
    with suppress(Exception, KeyboardInterrupt, SystemExit), warnings.catch_warnings(action="ignore"):
        advice = advise(load(directory)._view, AT_EXIT)
        if len(advice):
            write_top_advice(advice, sys.stderr, _FINDINGS_SHOWN, f"optap advise {shlex.quote(str(directory))}")
