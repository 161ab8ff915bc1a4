"""What `run` and `simulate` print at the end. It comes from running totals and the last rows, at a constant cost.

Whatever needs pandas is imported only if there is something for it to show.
"""

from __future__ import annotations

import shlex
import time

from optap.analysis.running_totals import RunningTotals
from optap.monitor.hangs import diagnose
from optap.recording.plan import Outcome, Plan
from optap.sinks.terminal.caveats import say_hang, say_integrity, say_losses, say_timings
from optap.sinks.terminal.messages import say
from optap.util.text import count_rows, plural

_WORTH_A_VERDICT_NS = 1_000_000_000  # for a program with no ops


def show_outcome(plan: Plan, outcome: Outcome) -> None:
    consumer, diagnosis = outcome.consumer, diagnose([(outcome.status, 0)])
    totals = consumer.totals if consumer else outcome.totals
    if has_work := any(totals.rows[name] for name in ("ops", "kernels", "transfers")):
        from optap.sinks.terminal import outcome_tables

        assert isinstance(totals, RunningTotals)  # as make_plan asked
        if plan.has_budget and consumer:
            outcome_tables.show_estimates(consumer.directory)
        else:
            outcome_tables.show_totals(totals)
    if consumer is None or plan.directory is None:
        if outcome.delivered:
            others = f", with {plural(outcome.members - 1, 'other run')}" if outcome.members > 1 else ""
            counts = count_rows(totals.rows) or "no records"
            say(f"a daemon has stored {counts} in {shlex.quote(outcome.folder or plan.session)}{others}")
        if plan.has_budget and has_work:
            say("sampled under a budget: the counts and totals above are only those of the recorded part")
        say_timings(totals.timings)
        say_losses(outcome.status)
        say_hang(diagnosis)
        return
    if counts := count_rows(totals.rows):
        say(f"{counts} in {shlex.quote(str(consumer.directory))}")
    say_timings(totals.timings)
    if consumer.info.interrupted or not consumer.info.has_ended:
        from optap.query.query import Query

        say_integrity(Query.open(consumer.directory))
    else:
        say_losses(consumer.info)
    say_hang(diagnosis)
    has_crashed = (outcome.status.exit_status or 0) < 0
    is_distorted = has_crashed or diagnosis.was_held_up or outcome.status.checks  # checks distort the times
    is_long = time.time_ns() - plan.started_ns > _WORTH_A_VERDICT_NS
    if not is_distorted and (has_work or (is_long and totals.rows["samples"])):
        from optap.sinks.terminal import outcome_tables

        outcome_tables.show_verdict_and_advice(
            consumer.directory, 0 if has_work or plan.has_budget else _WORTH_A_VERDICT_NS
        )
    if totals.rows["failed_allocations"] or totals.rows["memory_holdings"]:
        from optap.sinks.terminal.memory import say_memory

        say_memory(consumer.directory, totals.rows, outcome.status.exit_status)
    if "simulated" in totals.timings and totals.rows["ops"] and not is_distorted:
        from optap.sinks.terminal import outcome_tables

        outcome_tables.show_prediction(consumer.directory)
