import gzip
import json

import pytest

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.parsing import trace_events
from optap.collectors.importers.parsing.trace_events import NO_TIME, Event, TraceEvents
from optap.errors import OptapError

NAMES = ["plain", 'a"}, {"b', "back\\", "é漢😀", "]}", '"traceEvents": [']
EVENTS = [{"name": name, "ts": -1.5e-7, "args": {"list": [{"a": True}, {"b": None}]}} for name in NAMES]
TRACE = {"before": {"traceEvents": [{}, {}]}, "traceEvents": EVENTS, "after": [{"a": 1}, {"b": 2}], "last": 7}


@pytest.fixture(params=[50, 1 << 20])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_events, "_READ_BYTES", request.param)

    def read(content):
        path = tmp_path / "trace.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        context = ImportContext()
        trace = TraceEvents(path, context, Event)
        trace.names, trace.times, trace.context = [], [], context
        for chunk in trace:
            trace.names += [event.name for event in chunk.events]
            trace.times += chunk.starts(chunk.events).tolist()
        return trace

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("document", [TRACE, EVENTS])
def test_layouts_and_encodings(read, document, encoding):
    for indent in (None, 2):
        content = json.dumps(document, indent=indent, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
        for trace in (read(content), read(gzip.compress(content))):
            assert trace.names == NAMES and not trace.context.warnings
            assert list(trace.metadata) == (["before", "after", "last"] if document is TRACE else [])


def test_every_cut_yields_the_whole_events(read):
    content = json.dumps(TRACE, ensure_ascii=False).encode()
    spelled = [json.dumps(event, ensure_ascii=False).encode() for event in EVENTS]
    for size in range(content.index(spelled[0]), len(content)):
        trace = read(content[:size] + b"\0" * (size % 2))
        assert trace.names == [name for name, event in zip(NAMES, spelled, strict=True) if event in content[:size]]
        assert trace.context.truncated and len(trace.context.warnings) == 1
    assert "after" in trace.metadata and "last" not in trace.metadata


@pytest.mark.parametrize(
    "times",
    [
        {"0.2": 200, "4458676522690.655": 4458676522690655, "-1.001": -1001, "4.9999999": 5000, "2e3": 2_000_000},
        {"1704161511420306.491": 1704161511420306491, '"1704161511420306.001\\t"': 1704161511420306001, '"1.5"': 1500},
        {"1704161511420306.491": 1704161511420306491, "inf": NO_TIME},
        {"1665536373729077": 1665536373729077000, "18446744073709551": NO_TIME},
        {"null": NO_TIME, "1e300": NO_TIME, '"1e999999999"': NO_TIME, "nan": NO_TIME, "1" * 30: NO_TIME, "3": 3000},
        {"1e999": NO_TIME, "1" * 5000: NO_TIME, "nan": NO_TIME, '"2\\t"': 2000, "8796093022208.001": 8796093022208001},
    ],
)
def test_times_are_exact(read, times):
    assert read("[" + ",".join(f'{{"ts": {time}}}' for time in times) + "]").times == list(times.values())


def test_flaws_that_profilers_write(read):
    trace = read(
        b'{"traceEvents": [{"name": "a\xff\x01\n", "x": -inf}, {"name": "C:\\Users\\ud800: nan,]", "x": , "y": 1},\n],'
        b'"traceName": "C:\\Users"}'
    )
    assert trace.names == ["a\\xff\x01\n", "C:\\Users\\ud800: nan,]"] and not trace.context.warnings


QUOTED = ['prompt "hello"', '5" disk', '"]}', 'a", "b', '{"name": "b", "c": ["d"]}', '"', "plain"]


@pytest.mark.parametrize("gap", [" ", "\n  "], ids=["old layout", "a member to a line"])
def test_bare_quotes_in_names(read, gap):
    events = [f'{{"ph": "X",{gap}"cat": "cpu_op",{gap}"name": "{name}",{gap}"pid": 1,{gap}"ts": 2}}' for name in QUOTED]
    trace = read('{\n "note": "5" disk",\n "traceEvents": [' + ",\n".join(events) + '],"traceName": "a"b.json" }')
    assert trace.names == QUOTED and not trace.context.warnings
    assert [json.loads(bytes(value)) for value in trace.metadata.values()] == ['5" disk', 'a"b.json']


@pytest.mark.parametrize(
    ("flawed", "cause"),
    [
        ('{"name": "a"b"}', "invalid JSON"),
        ('{"name": "a"} {"name": "b"}', "comma|invalid JSON"),
        ('{"name": 3}', '"name" of an event is wrong'),
        ('{"ts": "1,5"}', '"ts" is "1,5", not a number'),
        ('{"ts": true}', '"ts" is "true", not a number'),
        ('{"args": ' + "[" * 100_000, "nested deeper than the limit"),
        ('{"name": "' + "x" * (3 << 20) + '"}', "larger than the limit of 1 MiB"),
    ],
    ids=["quote", "comma", "type", "time", "flag", "depth", "size"],
)
def test_errors_name_file_line_and_cause(read, monkeypatch, flawed, cause):
    monkeypatch.setattr(trace_events, "MAX_EVENT_BYTES", 1 << 20)
    with pytest.raises(OptapError, match=rf"trace.json, line 42: .*({cause})"):
        read('{"traceEvents": [\n' + '{"name": "fine"},\n' * 40 + flawed + ',\n{"name": "fine"}]}')


@pytest.mark.parametrize("content", ["", '{"a": 1', '{"a": 1}', "[{}][{}]", '{"traceEvents": []}{"traceEvents": []}'])
def test_what_is_not_one_trace_is_refused(read, content):
    with pytest.raises(OptapError, match=r"trace\.json"):
        read(content)
