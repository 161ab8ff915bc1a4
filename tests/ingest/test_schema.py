"""A frame that is only declared, floats, and the ids of kernels."""

import json
import math

import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import optap
from optap.ingest.consumer import Consumer
from optap.records import FRAMES, KERNELS, Batch, Column, Frame
from optap.schema import declare, floats, ints
from optap.store.manifest import create_session
from optap.transport.codec import decode_column, encode_column
from optap.transport.packets import encode_packet
from store.sessions import FINISHED, open_sink, ops
from support import execute, python_script

# In a process of its own, since a declaration is for good.
POWER = """
    import json, math, pathlib
    from optap.schema import OwnTrack, declare, floats, ids, ints, texts
    from optap.records import DEVICES, OPS, STEPS

    POWER = declare(
        "power",
        "What each device drew.",
        *texts("rail", "Where it was measured"),
        *ints("start_ns duration_ns rank_id pid", "As in any frame"),
        *ints("device", "As in any frame", refers_to="device"),
        *ids("op? call?", "What asked for it"),
        *floats("watts", "The mean over the duration"),
        track=OwnTrack("power", category="power", label="rail"),
    )

    import asyncio
    import optap
    from optap.cli.main import optap as command
    from optap.ingest.consumer import Consumer
    from optap.plugins import Harvest
    from optap.plugins.vetting import vetted
    from optap.recording.packer import Packer
    from optap.store.manifest import create_session
    from optap.transport.status import Status
    from optap.util.text import count_rows

    folder = pathlib.Path("run")
    create_session(folder, "s")
    consumer = Consumer("s", folder, print)
    for rank in (0, 1):
        own = {"rank_id": rank, "pid": 7}
        named = dict.fromkeys(("host", "vendor", "name", "arch", "family", "db_id", "runtime"), "x")
        drawn = {"start_ns": [150, 160, 170, -1], "op": [1, None, None, None], "watts": [0.1, None, math.inf, 2.0]}
        harvest = vetted(Harvest([
            DEVICES.batch(1, device=0, ordinal=0, simulated=False, **named, **own),
            STEPS.batch(2, step=[0, 1], start_ns=[0, 100], duration_ns=100, source="explicit", **own),
            OPS.batch(1, id=1, name="op", start_ns=10, duration_ns=5, self_ns=5, finished=True, tid=7, **own),
            POWER.batch(4, rail="core", duration_ns=5, device=0, **drawn, **own),
        ]), 1)
        packer = Packer("s", f"p{rank}", Status(state="finished", invalid=harvest.invalid))
        for packet in [*packer.pack(harvest.batches), packer.pack_status()]:
            consumer.accept(packet.payload)
    consumer.close()
    for format, output in (("csv", "rows"), ("perfetto", "run.json")):
        command(["export", "run", "--format", format, "-o", output], standalone_mode=False)

    async def watched():
        return sum([len(update.rows) async for update in optap.watch(folder, frames="power")])

    s = optap.load(folder)
    joined = "SELECT p.rank_id, watts FROM power p JOIN ops o ON p.op = o.id JOIN devices d USING (device)"
    print(json.dumps({
        "dtype": str(s.power["watts"].dtype),
        "watts": list(map(str, s.narrow(ranks=1).power["watts"])),
        "by step": [len(s.narrow(steps=step).power) for step in (0, 1)],
        "sql": s.sql(f"{joined} WHERE o.rank_id = p.rank_id AND d.rank_id = p.rank_id ORDER BY 1").values.tolist(),
        "imported": list(map(str, optap.load("run.json", ranks=1).power["watts"])),
        "watched": asyncio.run(watched()),
        "invalid": s.integrity.invalid,
        "counted": count_rows(consumer.totals.rows),
        "help": optap.Session.power.__doc__,
    }))
"""


def kernels(first, count):
    """Later rows start earlier, so that the order stored is not the order shown."""
    numbers = np.arange(first, first + count)
    kind = {"engine": "gpu", "timing": "device", "communication": False, "name": "k", "duration_ns": 1}
    return KERNELS.batch(count, start_ns=1000 - numbers, rank_id=numbers % 2, pid=1, device=0, stream=numbers, **kind)


@pytest.mark.slow
@pytest.mark.lowest
def test_a_declaration_takes_a_frame_from_its_producer_to_every_reader(tmp_path):
    done = execute(python_script(tmp_path, POWER), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "dtype": "float64",
        "watts": ["0.1", "nan", "inf"],
        "by step": [2, 4],
        "sql": [[0, 0.1], [1, 0.1]],
        "imported": ["0.1", "nan", "nan"],
        "watched": 6,
        "invalid": 2,
        "counted": "2 ops, 4 steps, 6 power records",
        "help": "What each device drew.",
    }
    for rows in (pd.read_csv(tmp_path / "rows/power.csv"), pd.read_parquet(tmp_path / "run/power")):
        np.testing.assert_array_equal(rows["watts"], [0.1, math.nan, math.inf] * 2)
    assert len(optap.load(tmp_path / "run").ops) == 2  # as an optap without the frame


@pytest.mark.parametrize(
    "values", [[0.1, -1e308, 5e-324, -0.0, math.inf, -math.inf, math.nan, None], [2.5] * 3, [None, -2.5], [1.0, 1.5]]
)
def test_floats_cross_the_wire_bit_for_bit(values):
    column, sent = Column("x", "float", True), pa.array([9.0, *values], pa.float64())[1:]
    received = decode_column(column, encode_column(column, sent), len(sent))
    assert received.type == pa.float64() and received.view(pa.int64()).equals(sent.view(pa.int64()))


def test_a_consumer_names_the_float_columns_and_frames_that_it_does_not_know(tmp_path):
    frame, table = ops(1, 2)
    newer = Frame("ops", "ops", (*frame.columns, *floats("joules", "")))
    power = Frame("power", "power", (*floats("watts", ""),))
    batches = [Batch(newer, table.append_column("joules", pa.array([0.5, 1.5]))), power.batch(3, watts=0.5)]
    create_session(tmp_path, "s")
    consumer = Consumer("s", tmp_path, lambda _: None)
    for sequence, batch in enumerate(batches, 1):
        consumer.accept(payload := encode_packet("s", "p", sequence, batch))
    consumer.close()
    assert msgpack.unpackb(payload)["columns"]["watts"]["type"] == "float"
    session = optap.load(tmp_path)
    assert (len(session.ops), session.integrity.dropped, consumer.info.rejected_packets) == (2, 3, 0)
    assert "column ops.joules" in consumer.info.warnings[0] and "frame power" in consumer.info.warnings[1]


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [("ops", "rank_id pid", "twice"), ("new", "rank_id pid pid", "twice"), ("new", "pid", "needs the columns rank_id")],
)
def test_a_wrong_declaration_is_refused(name, columns, message):
    before = dict(FRAMES)
    with pytest.raises(ValueError, match=message):
        declare(name, "", *ints(columns, ""))
    assert before == FRAMES


@pytest.mark.slow
@pytest.mark.lowest
def test_a_kernel_keeps_its_id_through_growth_merging_and_filters(tmp_path):
    sink = open_sink(tmp_path)
    for commit in range(40):
        sink.commit([kernels(commit * 5, 5)], FINISHED)
        if sink._merge:
            sink._merge.result.result()
        if commit == 3:
            early = optap.load(tmp_path).kernels
    sink.close()
    assert len(list((tmp_path / "kernels").iterdir())) < 40
    whole = optap.load(tmp_path)
    some = whole.narrow(ranks=1, time=(0, 50e-9))
    for rows, count in ((early, 20), (whole.kernels, 200), (some.kernels, 25), (some.sql("FROM kernels"), 25)):
        assert len(rows) == count and list(rows["id"]) == list(rows["stream"])
    assert list(some.sql("SELECT id FROM kernels WHERE id > 195")["id"]) == [197, 199]
    assert list(whole.sql("SELECT id FROM kernels ORDER BY id")["id"]) == list(range(200))
