"""Points and steps as OTLP over HTTP. The only file that needs the `otlp` extra."""

from __future__ import annotations

import hashlib
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

import requests
from google.protobuf.message import DecodeError
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.metrics import export as data
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags

from optap.monitor.families import STEP_BOUNDS_S, Distribution, Family, Point, StepSpan, by_family

_TIMEOUT_S = 5
_SPANS_PER_REQUEST, _POINTS_PER_REQUEST = 2000, 4000
_CUMULATIVE = data.AggregationTemporality.CUMULATIVE
_SCOPE = InstrumentationScope("optap")


@dataclass
class Delivery:
    lost: int = 0  # spans or points
    failed: bool = False  # a request got no good answer
    remark: str = ""  # the receiver's own, on what it took only in part


class _Answers:
    """The exporters call any 2xx a success, and never read its `partial_success`."""

    def __init__(self) -> None:
        self.session, self._body = requests.Session(), b""
        self.session.hooks["response"].append(self._keep)

    def _keep(self, response: requests.Response, **_: object) -> None:
        self._body = response.content

    def add_to(self, delivery: Delivery, sent: int, *, spans: bool) -> None:
        with suppress(DecodeError):  # as from a proxy that answers "OK"
            if spans:
                of_spans = ExportTraceServiceResponse.FromString(self._body).partial_success
                rejected, remark = of_spans.rejected_spans, of_spans.error_message
            else:
                of_points = ExportMetricsServiceResponse.FromString(self._body).partial_success
                rejected, remark = of_points.rejected_data_points, of_points.error_message
            delivery.lost += min(max(rejected, 0), sent)
            delivery.remark = remark or delivery.remark


class Client:
    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # it would log every retry
        self._to_metrics, self._to_spans = _Answers(), _Answers()
        self._metrics = OTLPMetricExporter(
            f"{endpoint}/v1/metrics", timeout=_TIMEOUT_S, session=self._to_metrics.session
        )
        self._spans = OTLPSpanExporter(f"{endpoint}/v1/traces", timeout=_TIMEOUT_S, session=self._to_spans.session)
        self._resource = Resource.create({"service.name": "optap"}).merge(OTELResourceDetector().detect())

    def send_steps(self, steps: list[StepSpan]) -> Delivery:
        delivery = Delivery()
        for sent in range(0, len(steps), _SPANS_PER_REQUEST):
            spans = [self._span(step) for step in steps[sent : sent + _SPANS_PER_REQUEST]]
            if self._spans.export(spans) is not SpanExportResult.SUCCESS:
                return Delivery(delivery.lost + len(steps) - sent, failed=True)
            self._to_spans.add_to(delivery, len(spans), spans=True)
        return delivery

    def send_metrics(self, points: list[Point]) -> Delivery:
        delivery, now_ns = Delivery(), time.time_ns()
        for sent in range(0, len(points), _POINTS_PER_REQUEST):
            some = points[sent : sent + _POINTS_PER_REQUEST]
            metrics = [_metric(*found, now_ns) for found in by_family(some)]
            request = data.ResourceMetrics(self._resource, [data.ScopeMetrics(_SCOPE, metrics, "")], "")
            if self._metrics.export(data.MetricsData([request])) is not data.MetricExportResult.SUCCESS:
                return Delivery(delivery.lost + len(points) - sent, failed=True)
            self._to_metrics.add_to(delivery, len(some), spans=False)
        return delivery

    def _span(self, step: StepSpan) -> ReadableSpan:
        # One trace for a step on all of its ranks, which shows a straggler at a glance.
        trace = int.from_bytes(hashlib.blake2b(f"{step.session}/{step.step}".encode(), digest_size=16).digest())
        return ReadableSpan(
            "step",
            SpanContext(trace, secrets.randbits(64) or 1, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED)),
            resource=self._resource,
            attributes={
                "optap.session": step.session,
                "optap.step": step.step,
                "optap.rank": step.rank_id,
                "optap.simulated": step.source == "simulated",
                "process.pid": step.pid,
            },
            start_time=step.start_ns,
            end_time=step.start_ns + step.duration_ns,
            instrumentation_scope=_SCOPE,
        )


def _metric(name: str, family: Family, points: list[Point], now_ns: int) -> data.Metric:
    unit = "s" if name.endswith("_seconds") else "By" if name.endswith("_bytes") else ""
    numbers, histograms = [], []
    for _, labels, value, since_ns in points:
        if isinstance(value, Distribution):
            totals = sum(value.counts), value.total, value.counts, STEP_BOUNDS_S
            # The extremes are not kept, and the protocol lets them be left out.
            histograms.append(data.HistogramDataPoint(labels, since_ns, now_ns, *totals, None, None))
        else:
            numbers.append(data.NumberDataPoint(labels, since_ns, now_ns, min(value, 2**63 - 1)))
    shapes: dict[str, data.DataT] = {
        "counter": data.Sum(numbers, _CUMULATIVE, is_monotonic=True),
        "gauge": data.Gauge(numbers),
        "histogram": data.Histogram(histograms, _CUMULATIVE),
    }
    return data.Metric(name, family.description, unit, shapes[family.kind])
