"""Pushes a daemon's metrics, and a span for each step, to an OpenTelemetry receiver."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from optap.daemon.health import Health, health_points
from optap.errors import OptapError, describe
from optap.monitor.families import Point, StepSpan
from optap.monitor.hangs import HANG_AFTER_S
from optap.monitor.metrics import SessionMetrics
from optap.records import STEPS, Batch
from optap.store.metadata import SessionInfo
from optap.util.text import plural, printable

if TYPE_CHECKING:
    from optap.sinks.metrics.otlp_client import Delivery

MAX_WAITING_SPANS = 10_000

_LAST_EXPORT_S = 5
_REPEAT_AFTER_S = 600


class OtlpExporter:
    """Sends on a thread of its own, so `commit` never waits for the network."""

    def __init__(
        self,
        endpoint: str,
        health: Health,
        say: Callable[[str], None],
        interval_s: float = 10,
        hang_after_s: float = HANG_AFTER_S,
    ) -> None:
        self._endpoint = _checked(endpoint)
        try:
            from optap.sinks.metrics.otlp_client import Client
        except ImportError:
            raise OptapError("OTLP needs OpenTelemetry's packages: pip install 'optap[otlp]'") from None
        self._client = Client(self._endpoint)
        self._metrics, self._health, self._say = SessionMetrics(hang_after_s), health, say
        self._started_ns = time.time_ns()
        self._lock = threading.Lock()
        self._steps: list[StepSpan] = []
        self._dropped_spans = 0
        self._trouble: str | None = None
        self._quiet_until: dict[tuple[str, bool], float] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(interval_s,), name="optap-otlp", daemon=True)
        self._thread.start()

    def open_sink(self, _directory: Path) -> _SessionSink:
        return _SessionSink(self.commit)

    def commit(self, batches: list[Batch], info: SessionInfo) -> None:
        self._metrics.commit(batches, info)
        for table in (table for frame, table in batches if frame is STEPS):
            with self._lock:
                kept = table.select(StepSpan._fields[1:])[: MAX_WAITING_SPANS - len(self._steps)]
                self._steps += [StepSpan(info.name, **row) for row in kept.to_pylist()]
                self._dropped_spans += len(table) - len(kept)

    def close(self) -> None:
        """Sends what is left, but does not wait long for a receiver that is away."""
        self._closing.set()
        self._thread.join(_LAST_EXPORT_S)

    def _run(self, interval_s: float) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(interval_s)
            try:
                trouble = None if self._export() else "it is unreachable or refuses the data"
            except Exception as error:  # someone else's code, and the next round may go well
                trouble = describe(error)
            if trouble and not self._trouble:
                self._say(f"cannot export to {self._endpoint}: {trouble}")
            elif self._trouble and not trouble:
                self._say(f"exporting to {self._endpoint} again")
            self._trouble = trouble

    def _export(self) -> bool:
        with self._lock:
            steps, self._steps = self._steps, []
        of_spans = self._client.send_steps(steps)
        with self._lock:
            self._dropped_spans += of_spans.lost
        dropped = Point.of("otlp_dropped_spans", self._dropped_spans, self._started_ns)
        points = [*self._metrics.points(), *health_points(self._health, self._started_ns), dropped]
        of_points = self._client.send_metrics(points)
        self._say_if_partial("span", of_spans)
        self._say_if_partial("data point", of_points)
        return not (of_spans.failed or of_points.failed)

    def _say_if_partial(self, noun: str, delivery: Delivery) -> None:
        """A receiver that rejects something is likely to do so in every round, so that is said only now and then."""
        now, key = time.monotonic(), (noun, bool(delivery.lost))
        if delivery.failed or not (delivery.lost or delivery.remark) or now < self._quiet_until.get(key, now):
            return
        self._quiet_until[key] = now + _REPEAT_AFTER_S
        verdict = f"rejected {plural(delivery.lost, noun)}" if delivery.lost else f"took every {noun}, but warns"
        self._say(f"{self._endpoint} {verdict}: {printable(delivery.remark[:300]) or 'it gives no reason'}")


class _SessionSink:
    def __init__(self, commit: Callable[[list[Batch], SessionInfo], None]) -> None:
        self._commit = commit

    def commit(self, batches: list[Batch], info: SessionInfo) -> None:
        self._commit(batches, info)

    def close(self) -> None:
        """The exporter outlives each session."""


def _checked(endpoint: str) -> str:
    """The library would take an empty endpoint for its default one."""
    try:
        parts = urlsplit(endpoint)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if is_valid and parts.username is not None:
        raise OptapError("credentials in the OTLP endpoint would show in logs: set OTEL_EXPORTER_OTLP_HEADERS")
    if not is_valid or parts.query or parts.fragment:
        raise OptapError("the OTLP endpoint must be a base URL, such as http://HOST:4318")
    return endpoint.rstrip("/").removesuffix("/v1/metrics").removesuffix("/v1/traces")
