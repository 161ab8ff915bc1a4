import os
import sys
import threading
from collections import defaultdict
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

import optap
from daemon.daemons import DaemonProcess
from monitor.hosts import MS, hung_host, info_of
from optap.daemon.health import Health
from optap.records import STEPS
from optap.sinks.metrics import otlp
from optap.sinks.metrics.otlp import OtlpExporter
from optap.transport.status import Status
from store.sessions import ops
from support import cli, wait_until


class Receiver(ThreadingHTTPServer):
    """On loopback. Keeps every span, and the latest of each metric."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.metrics, self.answer = [], {}, 200
        self.replies = {}  # by path
        self.asked, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()

    def take(self, path, body):
        if path == "/v1/traces":
            [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
            self.spans += resource.scope_spans[0].spans
        elif path == "/v1/metrics":
            [resource] = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.metrics |= {metric.name: metric for metric in resource.scope_metrics[0].metrics}
        self.resource = attributes(resource.resource)

    def dropped_spans(self):
        metric = self.metrics.get("optap_otlp_dropped_spans")
        return metric and metric.sum.data_points[0].as_int


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.headers = self.headers
        server.asked.set()
        server.may_answer.wait()
        if (answer := server.answer) == 200:
            server.take(self.path, body)
        self.send_response(answer)
        self.send_header("Content-Length", str(len(reply := server.replies.get(self.path, b""))))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def attributes(message):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


@pytest.fixture(autouse=True)
def receiver(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    with Receiver() as receiver:
        # Were an exporter ever to fall back to a default, it would come here too.
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{receiver.url}/default")
        monkeypatch.setattr(otlp, "_LAST_EXPORT_S", 120)
        monkeypatch.setattr("optap.sinks.metrics.otlp_client._TIMEOUT_S", 60)
        threading.Thread(target=receiver.serve_forever, args=(0.01,)).start()
        yield receiver
        receiver.may_answer.set()
        receiver.shutdown()


def steps(count):
    numbers, ranks = [n // 2 for n in range(count)], [n % 2 for n in range(count)]
    return STEPS.batch(
        count, step=numbers, start_ns=10**18, duration_ns=40 * MS, source="explicit", rank_id=ranks, pid=7
    )


def test_metrics_and_step_spans_arrive_as_real_protobufs(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=token")
    with closing(OtlpExporter(f"{receiver.url}/", Health(packets=9), pytest.fail, 1000)) as exporter:
        sink = exporter.open_sink(None)
        sink.commit([ops(1, 4, self_ns=250 * MS), steps(4)], info_of(Status()))
        sink.close()
    assert (receiver.resource["service.name"], receiver.headers["authorization"]) == ("optap", "token")
    seconds = receiver.metrics["optap_op_self_seconds"]
    [point] = seconds.sum.data_points
    assert (seconds.unit, seconds.sum.is_monotonic, seconds.sum.aggregation_temporality) == ("s", True, 2)
    assert (point.as_double, attributes(point)) == (1, {"session": "job", "op": "op", "simulated": "false"})
    assert point.start_time_unix_nano > 0
    [histogram] = receiver.metrics["optap_step_duration_seconds"].histogram.data_points
    assert histogram.count == histogram.bucket_counts[list(histogram.explicit_bounds).index(0.05)] == 4
    assert len(histogram.bucket_counts) == len(histogram.explicit_bounds) + 1 and not histogram.HasField("min")
    assert receiver.metrics["optap_daemon_packets"].sum.data_points[0].as_int == 9
    traces = defaultdict(list)
    for span in receiver.spans:
        assert (span.name, span.start_time_unix_nano, span.end_time_unix_nano) == ("step", 10**18, 10**18 + 40 * MS)
        traces[span.trace_id].append((attributes(span)["optap.step"], attributes(span)["optap.rank"]))
    assert list(traces.values()) == [[(0, 0), (0, 1)], [(1, 0), (1, 1)]]


def test_a_hang_is_exported(receiver):
    with closing(OtlpExporter(receiver.url, Health(), pytest.fail, 1000)) as exporter:
        exporter.commit([], info_of(hung_host().status()))
    [culprit] = receiver.metrics["optap_hang_culprit_since_seconds"].gauge.data_points
    assert attributes(culprit)["rank"] == "1"


def test_a_stalled_receiver_holds_up_no_commit_and_the_spans_it_cost_are_counted(receiver, monkeypatch):
    monkeypatch.setattr(otlp, "MAX_WAITING_SPANS", 10)
    receiver.may_answer.clear()
    with closing(OtlpExporter(receiver.url, Health(), print, 0.01)) as exporter:
        wait_until(receiver.asked.is_set, "an export")
        exporter.commit([steps(24)], info_of(Status()))
        receiver.may_answer.set()
    assert (len(receiver.spans), receiver.dropped_spans()) == (10, 14)


def test_a_failing_receiver_is_reported_once_and_so_is_its_return(receiver):
    receiver.answer, said = 400, []
    with closing(OtlpExporter(receiver.url, Health(), said.append, 0.01)) as exporter:
        exporter.commit([steps(2)], info_of(Status()))
        wait_until(lambda: exporter._dropped_spans, "a failed export")
        wait_until(lambda: said, "the complaint")
        receiver.answer = 200
    assert [line.split(" http")[0] for line in said] == ["cannot export to", "exporting to"]
    assert receiver.dropped_spans() == 2


def test_what_a_receiver_rejects_in_a_partial_success_is_counted_and_said_once(receiver):
    spans = ExportTraceServiceResponse(partial_success={"rejected_spans": 3, "error_message": "too\nold"})
    points = ExportMetricsServiceResponse(partial_success={"rejected_data_points": 2})
    receiver.replies, said = {"/v1/traces": spans.SerializeToString(), "/v1/metrics": points.SerializeToString()}, []
    with closing(OtlpExporter(receiver.url, Health(), said.append, 0.01)) as exporter:
        for total in (3, 6):
            exporter.commit([steps(4)], info_of(Status()))
            wait_until(lambda total=total: receiver.dropped_spans() == total, "the count")
    assert sorted(line.removeprefix(receiver.url) for line in said) == [
        " rejected 2 data points: it gives no reason",
        " rejected 3 spans: too\\nold",
    ]


def test_a_reply_that_is_no_protobuf_is_still_a_success(receiver):
    receiver.replies = {"/v1/traces": b"OK", "/v1/metrics": b"{}"}
    with closing(OtlpExporter(receiver.url, Health(), pytest.fail, 1000)) as exporter:
        exporter.commit([steps(2)], info_of(Status()))
    assert (len(receiver.spans), receiver.dropped_spans()) == (2, 0)


@pytest.mark.parametrize(
    "form", ["", "{}", "grpc://{}", "http://", "http://{}x", "http://u:secret@{}", "http://{}?secret"]
)
def test_a_malformed_endpoint_is_refused_without_being_repeated(receiver, form):
    with pytest.raises(optap.OptapError, match="OTLP endpoint") as raised:
        OtlpExporter(form.format(f"127.0.0.1:{receiver.server_port}"), Health(), print)
    assert "secret" not in str(raised.value) and not receiver.asked.is_set()


def test_without_the_extra_it_says_what_to_install(receiver, monkeypatch):
    monkeypatch.delitem(sys.modules, "optap.sinks.metrics.otlp_client", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.metric_exporter", None)
    with pytest.raises(optap.OptapError, match=r"pip install 'optap\[otlp\]'"):
        OtlpExporter(receiver.url, Health(), print)


@pytest.mark.slow
def test_the_daemon_exports_a_simulated_job_as_simulated(receiver, tmp_path):
    with DaemonProcess(tmp_path, settings=f'[otlp]\nendpoint = "{receiver.url}"\ninterval_seconds = 0.2') as daemon:
        assert cli("simulate", "--ranks", 2, "--steps", 3, "--broker", daemon.url).returncode == 0
        wait_until(lambda: len(receiver.spans) == 6 and "optap_kernel_seconds" in receiver.metrics, "the exports")
        assert daemon.stop() == 0
    assert {attributes(span)["optap.simulated"] for span in receiver.spans} == {True}
    assert {attributes(each)["simulated"] for each in receiver.metrics["optap_kernel_seconds"].sum.data_points} == {
        "true"
    }
