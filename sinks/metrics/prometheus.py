"""Serves a daemon's metrics for Prometheus to scrape."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server

from optap.daemon.health import Health, health_points
from optap.errors import OptapError, describe
from optap.monitor.families import STEP_BOUNDS_S, Distribution, by_family
from optap.monitor.hangs import HANG_AFTER_S
from optap.monitor.metrics import SessionMetrics


class PrometheusExporter:
    def __init__(self, host: str, port: int, health: Health, hang_after_s: float = HANG_AFTER_S) -> None:
        self._metrics, self._health = SessionMetrics(hang_after_s), health
        self.open_sink = self._metrics.open_sink
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, OverflowError, UnicodeError) as error:
            raise OptapError(f"cannot serve metrics on {host}:{port}: {describe(error)}") from None
        self.port: int = self._server.server_port

    def collect(self) -> Iterator[Metric]:
        for name, family, points in by_family([*self._metrics.points(), *health_points(self._health, 0)]):
            metric = Metric(name, family.description, family.kind)
            for _, labels, value, _ in points:
                if isinstance(value, Distribution):
                    bounds = [*map(str, STEP_BOUNDS_S), "+Inf"]
                    for bound, count in zip(bounds, itertools.accumulate(value.counts), strict=True):
                        metric.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
                    metric.add_sample(f"{name}_count", labels, sum(value.counts))
                    metric.add_sample(f"{name}_sum", labels, value.total)
                else:
                    metric.add_sample(f"{name}_total" if family.kind == "counter" else name, labels, value)
            yield metric

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
