"""A file that asks for more than any real trace is refused in one line that names it and the limit."""

import gzip
import json

import pytest

import optap
from importers import vendor_files
from importers.test_nsys import KERNEL, export, nvtx, work
from importers.vendor_files import KERNEL_DETAILS, task
from kineto.traces import call, kernel, op, write
from optap.collectors.importers import limits
from optap.collectors.importers.parsing import trace_events
from optap.store.manifest import read_manifest
from support import assert_one_clear_line, cli

pytestmark = [pytest.mark.slow, pytest.mark.lowest]

LONG = "x" * 100_000
ALLOC = json.dumps({"kind": "alloc", "address": 512, "bytes": 64})


def refusal(path):
    message = vendor_files.refusal(path)
    assert message.startswith(str(path)) and len(message) < len(str(path)) + 250
    return message


def pytorch(folder, names):
    return write(folder / "trace.json", [op(name, at, 1) for at, name in enumerate(names)])


def ascend(folder, names):
    events = [op(name, str(at), 1, {"Fwd thread id": 0}) for at, name in enumerate(["first", *names])]
    return vendor_files.write(folder / "trace_view.json", json.dumps(events))


def table(folder, names):
    return vendor_files.write(folder / "k.csv", KERNEL_DETAILS, *(task(name, at) for at, name in enumerate(names)))


def nsys(folder, names):
    return export(folder / "r.sqlite", NVTX_EVENTS=[nvtx(f"{name}, seq = 1", 1, 2) for name in names])


@pytest.mark.parametrize("trace", [pytorch, ascend, nsys])
class TestNames:
    def test_a_long_one_is_kept_whole(self, trace, tmp_path):
        assert LONG * 10 in optap.load(trace(tmp_path, [LONG * 10])).ops["name"].tolist()

    def test_a_huge_one(self, trace, tmp_path):
        assert "than the limit of 1,048,576" in refusal(trace(tmp_path, [LONG * 11]))

    def test_too_many(self, trace, tmp_path, monkeypatch):
        monkeypatch.setattr(limits, "MAX_DISTINCT", 10)
        assert "more distinct" in refusal(trace(tmp_path, map(str, range(11))))


def test_one_long_name_on_very_many_rows(tmp_path):
    path = export(
        tmp_path / "r.sqlite", StringIds=[{"id": 0, "value": LONG}], **{KERNEL: [work(demangledName=0)] * 2000}
    )
    assert "more text than the limit of 128 MiB plus 16 KiB a record" in refusal(path)


@pytest.mark.parametrize("trace", [pytorch, ascend, table])
def test_a_small_file_of_long_names_is_read_only_once_gunzipped(trace, tmp_path):
    plain, packed = trace(tmp_path, (f"{n}{LONG}" for n in range(200))), tmp_path / "packed.gz"
    packed.write_bytes(gzip.compress(plain.read_bytes()))
    assert "larger in all than the limit of 16 MiB plus 10 times its size: gunzip" in refusal(packed)
    session = optap.load(plain)
    assert (session.kernels if trace is table else session.ops)["name"].str.endswith(LONG).sum() == 200


def test_long_names_in_many_stacks(tmp_path):
    events = [op(f"{LONG}{depth}", depth, 10_000 - 2 * depth) for depth in range(20)]
    for number in range(100, 200):
        events += [op(f"op{number}", number * 10, 5), call(number * 10 + 1, number), kernel("k", number * 10, number)]
    assert "stacks of ops are larger in all than the limit" in refusal(write(tmp_path / "trace.json", events))


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ('{"deviceProperties": [], "traceEvents": [', json.dumps(op(LONG, 1, 1)) + ","),
        (f"{KERNEL_DETAILS}\n", task() + " " * 100_000 + "\n"),
        ("", ALLOC + " " * 100_000 + "\n"),
    ],
    ids=["json", "csv", "jsonl"],
)
def test_a_compression_bomb(head, line, tmp_path):
    bomb = tmp_path / "bomb.gz"
    bomb.write_bytes(gzip.compress(head.encode()) + gzip.compress(line.encode() * 100) * 200)  # 2 GB
    done = cli("import", bomb, "-o", tmp_path / "session")
    assert_one_clear_line(done, f"{bomb}: it unpacks to more than the limit of 400 times its size")
    assert not (tmp_path / "session").exists()


@pytest.mark.parametrize("first", [f"{KERNEL_DETAILS}\n{task()}", ALLOC])
def test_endless_blank_lines(first, tmp_path):
    assert "more blank lines in a row" in refusal(vendor_files.write(tmp_path / "file", first, "\n" * 100_000))


def test_a_row_that_runs_over_endless_lines(tmp_path):
    path = vendor_files.write(tmp_path / "kernel_details.csv", KERNEL_DETAILS, f'"{LONG}\n",' * 30)
    assert "is longer than the limit of 2,097,152 characters" in refusal(path)


def test_an_event_of_countless_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_events, "MAX_CONTAINERS", 1000)
    path = write(tmp_path / "trace.json", [op("op", 1, 1, {"dtype": [[]] * 1000})])
    assert "more lists and objects than the limit" in refusal(path)


def test_too_many_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DEVICES", 10)
    path = export(tmp_path / "r.sqlite", **{KERNEL: [work(deviceId=number) for number in range(11)]})
    assert "more devices than the limit of 10" in refusal(path)


def test_too_many_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRACKS", 10)
    path = export(tmp_path / "r.sqlite", **{KERNEL: [work(streamId=number) for number in range(11)]})
    assert "more distinct streams than the limit of 10" in refusal(path)


def test_long_names_are_stored_before_they_fill_memory(tmp_path):
    session = optap.load(table(tmp_path, (f"{n}{LONG}" for n in range(400))))
    assert [part.rows < 400 for part in read_manifest(session.path).parts["kernels"]] == [True, True]
    assert session.kernels["name"].nunique() == 400
