import pytest

from optap.sanitizer.order import clocks
from optap.sanitizer.order.ordering import IN_FLIGHT
from sanitizer.kernel_records import GM, begin, copy, verdict_of

WRITE, READ = copy(("GM", GM), ("UB", 0)), copy(("UB", 0), ("GM", GM))
MAILBOX = {"address": 8, "on_pipe": "MTE3"}


def flag(kind, source, target, **more):
    return {"kind": f"{kind}_flag", "on_pipe": source, "to_pipe": target, **more}


def core_flag(kind, **more):
    return {"kind": f"cross_core_{kind}_flag", "drains": True, **more}


def barrier(**more):
    return {"kind": "cross_core_barrier", "drains": True, **more}


def signal(value):
    return {"kind": "signal_set", "address": 8, "value": value}


def signal_wait(comparison, value):
    return {"kind": "signal_wait", "address": 8, "comparison": comparison, "value": value}


def launch(*blocks, **more):
    """Block b's records are at lines 100 b + 1 and on."""
    numbered = ((block, *each) for block, records in enumerate(blocks) for each in enumerate(records, 1))
    placed = [{"block": block, "line": 100 * block + line, **record} for block, line, record in numbered]
    return [begin(len(blocks), **more), *(record | {"device": more.get("device", 0)} for record in placed)]


def faults(folder, records, checks="race,sync"):
    return [(f.kind, f.at.line, f.other.line) for f in verdict_of(folder, records, checks).findings]


def test_a_wait_with_no_set_is_unpaired_and_a_deadlock(tmp_path):
    verdict = verdict_of(tmp_path, launch([flag("set", "MTE2", "V"), flag("wait", "MTE2", "V", flag=1)]), "sync")
    assert [(finding.kind, finding.at.line, finding.message) for finding in verdict.findings] == [
        ("deadlock", 2, "V of block 0 waits for flag 1 from MTE2 to V, and no set is left"),
        ("unpaired_flag", 1, "flag 0 from MTE2 to V has 1 set and 0 waits"),
        ("unpaired_flag", 2, "flag 1 from MTE2 to V has 0 sets and 1 wait"),
    ]


def test_two_pipes_that_wait_for_each_other_are_both_named(tmp_path):
    waits, sets = ([flag(kind, "V", "MTE2"), flag(kind, "MTE2", "V")] for kind in ("wait", "set"))
    first, second = verdict_of(tmp_path, launch([*waits, *sets, barrier(), WRITE, WRITE]), "race,sync").findings
    assert [(each.at.line, each.other.line) for each in (first, second)] == [(1, 3), (2, 4)]
    assert first.message == (
        "MTE2 of block 0 waits for flag 0 from V to MTE2, "
        "but V of block 0, which sets it, is held up by the wait for flag 0 from MTE2 to V at line 2"
    )


def test_a_barrier_names_the_blocks_that_never_reach_it(tmp_path):
    (finding, _) = verdict_of(tmp_path, launch([barrier()], [READ], [signal_wait("EQ", 1)]), "deadlock").findings
    assert finding.message == (
        "S of block 0 waits at a barrier that 1 of 3 cores reach; block 1 has finished; "
        "block 2 waits for the signal at 0x8 to be EQ 1 at line 201"
    )


def test_a_flag_is_redundant_across_barriers_but_not_across_work(tmp_path):
    set_flag, between = flag("set", "MTE2", "V"), {"kind": "pipe_barrier", "on_pipe": "MTE2"}
    found = faults(tmp_path, launch([set_flag, between, WRITE, set_flag, READ, set_flag]), "flags")
    assert [fault for fault in found if fault[0] == "redundant_flag"] == [("redundant_flag", 4, 1)]


@pytest.mark.parametrize(("drains", "expected"), [(True, []), (False, [("raw_race", 102, 1)])])
def test_a_barrier_orders_other_pipes_only_if_it_drains_them(tmp_path, drains, expected):
    assert faults(tmp_path, launch([WRITE, barrier(drains=drains)], [barrier(), READ])) == expected


def test_a_barrier_of_some_cores_leaves_the_others_out(tmp_path):
    records = launch([WRITE, barrier(cores=2)], [barrier(cores=2), READ], [signal(0), READ])
    assert faults(tmp_path, records) == [("raw_race", 202, 1)]


def test_a_cores_flag_is_replaced_only_by_a_set_that_surely_came_first(tmp_path):
    sets, waits = [core_flag("set")] * 2, [core_flag("wait", peer=0)] * 2
    assert faults(tmp_path, launch(sets, waits)) == []
    assert faults(tmp_path, launch([*sets, barrier()], [barrier(), *waits])) == [("deadlock", 103, None)]


def test_a_signal_wait_learns_only_from_the_first_set_that_could_release_it(tmp_path):
    sender = [signal(1), WRITE, {"kind": "pipe_barrier", "on_pipe": "ALL"}, signal(2)]
    assert faults(tmp_path, launch(sender, [signal_wait("GE", 1), READ])) == [("raw_race", 102, 2)]
    assert faults(tmp_path, launch(sender, [signal_wait("GT", 1), READ])) == []
    assert faults(tmp_path, launch([*sender, barrier()], [barrier(), signal_wait("EQ", 1)])) == [
        ("deadlock", 102, None)
    ]


def test_a_signal_keeps_its_last_value_for_later_launches(tmp_path):
    later = launch([signal_wait("EQ", 2), signal_wait("NE", 1), signal_wait("LT", 2)])
    assert faults(tmp_path, [*launch([signal(1), signal(2)]), *later]) == [("deadlock", 3, None)]


def test_polls_are_merged_and_pass_when_no_set_is_left(tmp_path):
    tell = {"kind": "set_cross_sync", **MAILBOX}
    poll = {"kind": "wait_cross_sync", **MAILBOX, "on_pipe": "MTE2", "polls": True}
    assert faults(tmp_path, launch([poll, poll, poll, READ], [WRITE, tell])) == []
    assert faults(tmp_path, launch([poll, signal(1)], [signal_wait("EQ", 1)])) == []
    assert faults(tmp_path, launch([poll, poll, READ], [tell, WRITE, tell]), "race") == [("raw_race", 3, 102)]


def test_merging_sets_count_as_one_and_hide_the_accesses_between(tmp_path):
    merging, wait = {"kind": "set_cross_sync", **MAILBOX, "merges": True}, {"kind": "wait_cross_sync", **MAILBOX}
    assert faults(tmp_path, launch([merging, WRITE, merging], [READ, wait])) == []
    assert faults(tmp_path, launch([merging, merging, WRITE], [READ, wait])) == [("war_race", 3, 101)]


def test_only_the_launches_of_one_group_run_together(tmp_path):
    meet = {"kind": "cross_npu_barrier", "devices": 2, "drains": True}

    def on_two_devices(first, second, groups):
        return faults(tmp_path, [*launch(first, group=groups[0]), *launch(second, group=groups[1], device=1)])

    assert on_two_devices([WRITE], [READ], (0, 0)) == []
    assert on_two_devices([WRITE], [READ], (3, 3)) == [("raw_race", 1, 1)]
    assert on_two_devices([WRITE, meet], [meet, READ], (3, 3)) == []
    assert on_two_devices([WRITE, meet], [READ], (3, 4)) == [("deadlock", 2, None)]


@pytest.mark.parametrize(
    ("chip", "apart", "races"), [("910B2", IN_FLIGHT, 1), ("910B2", IN_FLIGHT + 1, 0), ("950PR_9599", 1, 0)]
)
def test_one_pipes_instructions_race_while_both_may_be_in_flight(tmp_path, chip, apart, races):
    fills = [{"kind": "vec_fill", "dst_address": 256 * (number % apart)} for number in range(apart + 1)]
    assert len(faults(tmp_path, [{"kind": "device", "name": f"Ascend{chip}"}, *launch(fills)])) == races


def test_clocks_that_would_not_fit_in_memory_end_the_check_with_the_line(tmp_path, monkeypatch):
    monkeypatch.setattr(clocks, "_MOST_SHARED_TICKS", 1000)
    chain = [[core_flag("wait", peer=block - 1)] * (block > 0) + [core_flag("set")] for block in range(100)]
    verdict = verdict_of(tmp_path, [record | {"file": "k.c"} for record in launch(*chain)], "race")
    assert verdict.status == 2 and "the race check gave up at k.c:1101: 100 cores wait" in verdict.gaps[0]


def test_a_replay_that_gave_up_is_not_tried_again_for_each_check(tmp_path, monkeypatch):
    replays, begin = [], clocks.Clocks.__init__
    monkeypatch.setattr(clocks, "_MOST_SHARED_TICKS", 0)
    monkeypatch.setattr(clocks.Clocks, "__init__", lambda *arguments: replays.append(begin(*arguments)))
    verdict = verdict_of(tmp_path, launch([core_flag("set")], [core_flag("wait", peer=0)]), "memory,race,sync")
    assert (len(replays), len(verdict.gaps)) == (1, 3)


def test_a_barrier_of_all_may_give_their_number_and_may_leave_out_the_cube_cores(tmp_path):
    assert not verdict_of(tmp_path, [begin(2), barrier(), barrier(block=1, cores=2)]).findings
    vector_blocks = [barrier(block=1, vector_only=True), barrier(block=2, vector_only=True, cores=2)]
    everyone = [barrier(block=block) for block in range(3)]
    assert not verdict_of(tmp_path, [begin(3, cube_cores=1), *vector_blocks, *everyone]).findings
    (finding,) = verdict_of(tmp_path, [begin(3, cube_cores=1), vector_blocks[0]]).findings
    assert finding.message.endswith("a barrier that 1 of 2 cores reach; block 2 has done nothing")


def test_a_barrier_of_devices_says_when_the_others_are_not_in_its_group(tmp_path):
    (finding,) = verdict_of(tmp_path, [begin(), {"kind": "cross_npu_barrier", "devices": 2}]).findings
    assert finding.message.endswith("1 of 2 cores reach; its group of launches is on only 1 device")


def test_a_files_launches_run_together_while_both_are_open(tmp_path):
    def races(*records):
        return [finding.kind for finding in verdict_of(tmp_path, records, "race").findings]

    store, load = ({"kind": kind, "space": "GM", "address": GM, "bytes": 4} for kind in ("store", "load"))
    second = [begin(device=1), load | {"device": 1}]
    assert races(begin(), store, *second) == ["raw_race"]
    assert races(begin(), begin(device=1), begin(), store, *second) == ["raw_race"]
    assert races(begin(), store, {"kind": "kernel_end"}, *second) == []
    assert races(begin(), store, begin(device=1), begin(), *second) == []
    assert races(begin(group=0), store, *second) == []
