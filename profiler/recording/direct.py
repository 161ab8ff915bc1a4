"""Stores the records of a program that ended before the bus was up, which then would only add to the wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing

from optap.ingest.consumer import Consumer
from optap.plugins import Source
from optap.recording.plan import Ending, Outcome, Plan, describe_failure
from optap.recording.producer import Producer


def store_directly(plan: Plan, sources: Sequence[Source], ending: Ending, warn: Callable[[str], None]) -> Outcome:
    assert plan.directory
    producer, totals = Producer(plan, sources, ending, warn), plan.make_totals() if plan.make_totals else None
    with closing(Consumer(plan.session, plan.directory, warn, totals=totals)) as consumer:
        try:
            while not producer.done:
                for packet in producer.next_packets():
                    consumer.accept_directly(packet.payload)
        except Exception as error:
            consumer.info.warnings.append(describe_failure(error))
            raise
        return Outcome(producer.status, consumer.totals, consumer)
