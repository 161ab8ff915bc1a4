"""What `run` and `simulate` print at the end. It comes from running totals and the last rows, at a constant cost."""

from __future__ import annotations

import shlex

from optap.cli.caveats import say_integrity, say_losses, say_timings
from optap.cli.messages import say
from optap.pipeline.plan import Plan
from optap.pipeline.recording import Outcome
from optap.text import count_rows, plural


def show_outcome(plan: Plan, outcome: Outcome) -> None:
    consumer, totals = outcome.consumer, outcome.totals
    if has_work := any(totals.rows[name] for name in ("ops", "kernels", "transfers")):
        from optap.cli import outcome_tables

        outcome_tables.show_totals(totals)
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
    if not consumer.info.finished:
        from optap.session import load

        say_integrity(load(plan.directory))
        return
    say_losses(consumer.info.dropped, consumer.info.invalid)
    if has_work and not outcome.status.checks:  # the sanitizer distorts the times, and has findings of its own
        outcome_tables.show_advice(plan.directory)
