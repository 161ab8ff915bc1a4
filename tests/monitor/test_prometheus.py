import dataclasses
import json
import re
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import closing, suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

import optap
from daemon.daemons import DaemonProcess
from monitor.hosts import MS, SECOND, hung_host, info_of
from optap.daemon.health import Health
from optap.monitor import metrics
from optap.monitor.families import FAMILIES
from optap.records import KERNELS, STEPS
from optap.sinks.metrics.prometheus import PrometheusExporter
from optap.transport.status import Status
from store.sessions import ops
from support import ROOT, cli, execute, need_program, wait_until

RULES = ROOT / "configs/deploy/alerts.yml"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url):
    with _DIRECT.open(url, timeout=60) as response:
        return response.read().decode()


class Scraped(PrometheusExporter):
    def __init__(self):
        self.health = Health()
        super().__init__("127.0.0.1", 0, self.health)
        self.commit = self.open_sink(None).commit

    def text(self):
        return get(f"http://127.0.0.1:{self.port}/metrics")

    def series(self, name, *labels):
        samples = [each for family in text_string_to_metric_families(self.text()) for each in family.samples]
        found = [each for each in samples if each.name == f"optap_{name}"]
        return {" ".join(each.labels[label] for label in labels): each.value for each in found}


@pytest.fixture
def exporter(monkeypatch):
    now = time.monotonic_ns()
    monkeypatch.setattr(time, "monotonic_ns", lambda: now)  # or a slow test's producers would fall silent
    with closing(Scraped()) as exporter:
        yield exporter


def kernels(*timings):
    where = {"device": 0, "stream": 0, "engine": "gpu", "communication": False, "rank_id": 0, "pid": 1}
    name = "void at::native::gemm<float>(int)"
    return KERNELS.batch(len(timings), name=name, start_ns=0, duration_ns=SECOND, timing=list(timings), **where)


def test_simulated_time_is_never_added_to_measured_time(exporter):
    exporter.commit([kernels("device", "simulated", "event"), ops(1, 4, self_ns=250 * MS)], info_of(Status()))
    assert exporter.series("kernel_seconds_total", "kernel", "simulated") == {"gemm false": 2, "gemm true": 1}
    assert exporter.series("op_self_seconds_total", "session", "op", "simulated") == {"job op false": 1}


def test_steps_make_a_histogram(exporter):
    durations = [100 * MS, 101 * MS, 1000 * SECOND]
    steps = STEPS.batch(3, step=[0, 1, 2], start_ns=0, duration_ns=durations, source="explicit", rank_id=0, pid=1)
    exporter.commit([steps], info_of(Status()))
    buckets = exporter.series("step_duration_seconds_bucket", "le")
    assert [buckets[bound] for bound in ("0.05", "0.1", "0.25", "300.0", "+Inf")] == [0, 1, 2, 2, 3]
    assert exporter.series("step_duration_seconds_sum") == {"": pytest.approx(1000.201)}


def test_a_hang_has_a_culprit_until_the_job_falls_silent_and_then_expires(exporter, monkeypatch):
    host, now = hung_host(), time.monotonic_ns()
    monkeypatch.setattr(time, "monotonic_ns", lambda: now)
    exporter.commit([], info_of(host.status()))
    exporter.commit([], info_of(Status(state="finished"), "done"))
    assert exporter.series("session_hung", "session") == {"job": 1, "done": 0}
    since = exporter.series("hang_culprit_since_seconds", "rank", "host", "state", "place")
    assert since == {"1 node1 stalled in aten::mm": pytest.approx(host.now / 1e9 - 30, abs=1e-3)}
    now += metrics.ENDED_KEPT_NS
    assert exporter.series("session_state", "session", "state") == {"job silent": 1}
    now += metrics.SILENT_KEPT_NS
    assert "session=" not in exporter.text()


def test_names_and_sessions_overflow_into_one_bucket_each_and_nothing_is_lost(exporter, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_SESSIONS", 2)
    for round in range(2):
        names = [f"op{round}.{number}" for number in range(1000)]
        exporter.commit([ops(0, 1000, name=names, self_ns=list(range(1000)))], info_of(Status(), "a"))
    for name in "bcd":
        exporter.commit([ops(1, 5)], info_of(hung_host().status(), name))
    calls = exporter.series("op_calls_total", "session", "op")
    assert (calls["a (other names)"], calls["a op0.999"], calls["(other sessions) op"]) == (1800, 1, 10)
    assert (len(calls), sum(calls.values())) == (metrics.MAX_NAMES + 3, 2015)
    assert exporter.series("sessions", "state")["hung"] == 3
    exporter.commit([], info_of(Status(state="finished"), "a", 2))
    exporter.commit([], info_of(Status(), "e"))
    assert exporter.series("session_hung", "session").keys() == {"b", "e"}


def test_the_page_passes_promtool_whatever_the_names(exporter):
    name = 'a"b\\c\n} 1\n\x1b' + "x" * 1000
    host = hung_host(name=name)
    host.device(0, name=name)
    info = info_of(host.pass_time(0).status(host=name))
    info.producers["twin"] = info.producers["p"]
    exporter.health.missed_records["otlp"] = 7
    exporter.commit([ops(1, 1, name=name), kernels("device")], info)
    done = execute([need_program("promtool"), "check", "metrics"], input=exporter.text())
    assert done.returncode == 0, done.stderr
    [label] = exporter.series("op_calls_total", "op")
    assert label.startswith(r'a"b\c\n} 1\n\x1bxxx') and len(label) < 300
    assert exporter.series("sink_missed_records_total", "sink") == {"otlp": 7}


def test_a_port_that_is_taken_is_one_clear_error(exporter):
    with pytest.raises(optap.OptapError, match=r"cannot serve metrics.*in use"):
        PrometheusExporter("127.0.0.1", exporter.port, Health())


def test_the_health_the_docs_and_the_rules_agree_with_the_metrics():
    assert {f"daemon_{field.name}" for field in dataclasses.fields(Health)} - FAMILIES.keys() == {
        "daemon_missed_records"
    }
    page = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in FAMILIES if not re.search(f"`{name}(_total)?`", page)] == []
    assert {name.removesuffix("_total") for name in re.findall(r"optap_(\w+)", RULES.read_text())} <= FAMILIES.keys()


def test_the_example_rules_are_valid_and_the_hang_alert_names_its_culprit(tmp_path):
    culprit = 'optap_hang_culprit_since_seconds{session="job",rank="1",host="n1",state="stalled",place="in aten::mm"}'
    description = "Rank 1 on n1: stalled in aten::mm, since 1970-01-01 00:01:00 +0000 UTC. See: optap top --session job"
    alert = {
        "exp_labels": {"session": "job", "severity": "page"},
        "exp_annotations": {"summary": "job hangs", "description": description},
    }
    series = [{"series": 'optap_session_hung{session="job"}', "values": "1x10"}, {"series": culprit, "values": "60x10"}]
    checks = [
        {"eval_time": "4m", "alertname": "OptapJobHung", "exp_alerts": []},
        {"eval_time": "6m", "alertname": "OptapJobHung", "exp_alerts": [alert]},
    ]
    tests = [{"interval": "1m", "input_series": series, "alert_rule_test": checks}]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    for arguments in (["check", "rules", RULES], ["test", "rules", tmp_path / "test.yml"]):
        done = execute([need_program("promtool"), *arguments])
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_prometheus_scrapes_what_the_daemon_stored(tmp_path):
    with DaemonProcess(tmp_path, "--metrics", "127.0.0.1:0") as daemon, (tmp_path / "prometheus.log").open("w+") as log:
        target = re.search(r"http://(\S+)/metrics", daemon.log())[1]
        scraping = {"job_name": "optap", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"rule_files": [str(RULES)], "scrape_configs": [scraping]}))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
        server = subprocess.Popen([need_program("prometheus"), *flags], cwd=tmp_path, stderr=log)
        try:
            assert cli("simulate", "--ranks", 2, "--steps", 3, "--broker", daemon.url, "--session", "s").returncode == 0
            listening = re.compile(r'Listening on" .*address=(127\.0\.0\.1:\d+)')
            address = wait_until(lambda: listening.search((tmp_path / "prometheus.log").read_text()), "Prometheus")[1]

            def query(expression):
                with suppress(OSError):  # until it is ready
                    answer = get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
                    return [float(each["value"][1]) for each in json.loads(answer)["data"]["result"]]

            wait_until(lambda: query('optap_session_state{session="s",state="finished"}'), "a scrape")
            stored = optap.load(daemon.store / "s").kernels
            assert query('sum(optap_kernel_calls_total{simulated="true"})') == [len(stored)]
            assert query("sum(optap_kernel_seconds_total)") == [pytest.approx(stored["duration_ns"].sum() / 1e9)]
            assert query('optap_step_duration_seconds_count{simulated="true"}') == [6]
            assert query('{__name__=~"optap_.*",simulated="false"}') == []
            assert query("optap_daemon_connected") == [1]
        finally:
            server.kill()
            server.wait()
