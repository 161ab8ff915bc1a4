import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from optap.ingest.clocks import choose_shift, has_drifted
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport import spool_room
from optap.transport.backlog import PacketBacklog
from optap.transport.clock import ClockEstimator
from optap.transport.packets import Outgoing, as_outgoing, encode_message
from optap.transport.spool import Spool
from optap.transport.spool_file import read_spool
from optap.transport.status import Clock, Status
from optap.util import room


def packet(sequence):
    fields = {
        "kind": "k",
        "session": "s",
        "producer": "p",
        "sequence": sequence,
        "rows": 1,
        "filler": bytes(sequence % 9),
    }
    return Outgoing(sequence, encode_message(fields), 1)


class BacklogAndSpool(RuleBasedStateMachine):
    """Whatever is sent, resent, acknowledged and spilled, each packet comes out in order and is kept until stored."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "spool")
        self.spool = Spool([self.path], 500, [packet(1)])
        self.backlog = PacketBacklog(self.spool)

    def teardown(self):
        self.spool.leave()
        assert self.spooled() == [] or self.spooled()[1:] == [
            each for each in self.spooled()[1:] if each > self.backlog.stored
        ]
        self.folder.cleanup()

    def spooled(self):
        return [as_outgoing(payload).sequence for payload in read_spool(self.path)] if self.path.exists() else []

    @rule(count=st.integers(1, 6))
    def add(self, count):
        for _ in range(count):
            self.backlog.add(packet(self.backlog.last + 1))

    @precondition(lambda self: self.backlog.sent < self.backlog.last)
    @rule()
    def send(self):
        expected = packet(self.backlog.sent + 1)
        assert self.backlog.next_to_send() == expected

    @rule(back=st.integers(1, 4))
    def rewind(self, back):
        self.backlog.rewind_to(self.backlog.sent - back)

    @rule(ahead=st.integers(1, 5))
    def acknowledge(self, ahead):
        self.backlog.release_through(self.backlog.stored + ahead)

    @rule()
    def spill(self):
        self.backlog.spill()

    @invariant()
    def nothing_is_lost(self):
        backlog, spooled = self.backlog, self.spooled()
        waiting = [each for each in spooled if each > backlog.stored]
        assert waiting + [each.sequence for each in backlog.outside_spool()] == list(
            range(backlog.stored + 1, backlog.last + 1)
        )
        assert spooled == sorted(set(spooled)) and spooled[:1] == ([1] if waiting else [])
        assert (self.spool.rows, backlog.stored_rows) == (len(waiting), backlog.stored)
        assert backlog.stored < backlog.last or backlog.memory_bytes == backlog.in_flight_bytes == 0


TestBacklogAndSpool = BacklogAndSpool.TestCase
TestBacklogAndSpool.settings = settings(max_examples=40)


def test_a_spool_that_never_empties_keeps_to_its_limit_by_forgetting_what_is_stored(tmp_path):
    backlog = PacketBacklog(Spool([tmp_path / "spool"], 1000, []))
    for sequence in range(1, 200):
        backlog.add(packet(sequence))
        backlog.spill()
        backlog.release_through(sequence - 3)
        assert not backlog.has_fresh and (tmp_path / "spool").stat().st_size <= 1000


def test_a_spool_overwrites_nothing_and_says_why_it_has_no_place(tmp_path):
    (tmp_path / "taken").write_text("mine")
    spool = Spool([tmp_path / "absent/spool", tmp_path / "taken"], 1000, [])
    assert not spool.append(packet(1)) and "No such file" in spool.failure
    spool = Spool([tmp_path / "taken", tmp_path / "free"], 1000, [])
    assert spool.append(packet(1)) and (spool.path.name, (tmp_path / "taken").read_text()) == ("free", "mine")
    spool.leave()


def test_the_spools_in_a_folder_keep_to_one_share_of_its_disk(tmp_path, monkeypatch):
    def used():
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    monkeypatch.setattr(spool_room, "room_left", lambda _path, held: room.room_on(80_000, 80_000 - used(), held))
    monkeypatch.setattr(spool_room, "_LISTING_SHARE", float("inf"))
    spools = [Spool([tmp_path / f"optap-job.{rank}.spool"], 1 << 30, []) for rank in range(8)]
    for sequence in range(1, 100):
        for spool in spools:
            spool.append(packet(sequence), taken=True)
    assert 9_000 < used() <= 10_000 and all("left to the program" in spool.failure for spool in spools)
    for spool in spools:
        spool.leave()


@pytest.mark.parametrize("fallback", ["out/spool", "spool"])
def test_a_spool_that_the_program_deletes_is_written_again(tmp_path, fallback):
    (tmp_path / "out").mkdir()
    spool = Spool([tmp_path / "out/spool", tmp_path / "spool"], 1000, [])
    spool.append(packet(1))
    shutil.rmtree(tmp_path / "out")
    (tmp_path / fallback).parent.mkdir(exist_ok=True)
    spool.leave()
    assert spool.path == tmp_path / fallback and list(read_spool(spool.path)) == [packet(1).payload]


def test_the_clock_estimate_is_as_good_as_the_quickest_trips_and_follows_a_clock_that_is_set():
    estimator = ClockEstimator()
    for out, back in [(900, 40), (10, 5000), (300, 300), (70, 800), (5000, 5000), (60, 90)]:
        assert estimator.estimate() is None
        estimator.add(0, 10**6 + out, out + back)
    assert estimator.estimate() == Clock(10**6 - 15, 25)
    estimator.add(0, 100, 200)
    assert estimator.estimate() == Clock(0, 100)


def test_clocks_that_cannot_be_told_apart_share_a_shift_and_drift_is_noticed():
    info = SessionInfo(name="s")
    assert (choose_shift(Clock(90, 100), info), choose_shift(Clock(5000, 100), info)) == (0, 5000)
    info.producers["a"] = ProducerInfo(status=Status(host="a"), clock=Clock(5000, 100), shift_ns=5000)
    assert (choose_shift(Clock(5150, 100), info), choose_shift(Clock(5250, 100), info)) == (5000, 5250)
    other = ProducerInfo(status=Status(host="b"), clock=Clock(10**8, 100), shift_ns=0)
    assert has_drifted(other, info)
    info.producers["a"].clock = Clock(10**8 + 5000, 100)  # so it was the daemon's clock that moved
    assert not has_drifted(other, info)
