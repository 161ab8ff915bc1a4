"""From records to words, through the producer's real HealthTracker. The NCCL records are stand-ins."""

import pytest

from monitor.hosts import MS, SECOND, Host, hung_host, verdict
from optap.monitor.wording import clock
from optap.records import OPS, RANGES, RUNTIME_CALLS


def roles(diagnosis):
    return [(rank.state, rank.role) for rank in diagnosis.ranks]


def test_a_hang_names_the_rank_the_op_the_time_and_where_the_others_wait():
    host = hung_host(ranks=range(6), culprit=2, name="aten::nonzero")
    diagnosis, lines = verdict(host.status())
    since = clock(host.now - 30 * SECOND)
    assert diagnosis.state == "hung"
    assert lines == [
        "hang: ranks 0-1, 3-5 wait for rank 2",
        f"rank 2 (node1, pid 102): stalled for 30 s, since {since}, in aten::nonzero, in step 3",
        f"ranks 0-1, 3-5 (node1): waiting for 30 s, since {since}, in gloo:all_reduce, in step 3",
    ]


def test_a_delay_is_nothing_then_slow_then_a_hang_and_then_is_over():
    host = Host().train()
    host.enter(0, "gloo:all_reduce", RANGES)
    assert [verdict(host.pass_time(s).status())[0].state for s in (1.5, 2, 7)] == ["running", "slow", "hung"]
    assert "outside any op, after aten::mm" in verdict(host.status())[1][1]
    host.leave(0)
    assert verdict(host.train(1).status())[1] == []


def test_a_job_whose_steps_are_long_is_given_three_of_them():
    host = Host().train(took=60 * SECOND)
    host.enter(0, "gloo:all_reduce", RANGES)
    assert [verdict(host.pass_time(s).status())[0].state for s in (80, 90, 20)] == ["running", "slow", "hung"]


@pytest.mark.slow
@pytest.mark.parametrize("frame", [OPS, RANGES])
def test_a_long_compilation_is_no_hang_but_an_endless_one_is(frame):
    host = Host(ranks=(0,)).train()
    host.enter(0, "torch.compile: compiling", frame)
    assert [verdict(host.pass_time(s).status())[0].state for s in (600, 3001)] == ["running", "hung"]


def test_waiting_for_a_rank_that_compiles_is_no_hang():
    diagnosis, lines = verdict(hung_host(name="torch.compile: compiling").status())
    assert (diagnosis.state, lines[0]) == ("slow", "no hang so far: rank 0 waits for rank 1")
    assert "at work in torch.compile: compiling" in lines[1]


def test_waiting_for_a_rank_that_is_at_work_is_no_hang():
    host = Host().train()
    host.enter(1, "gloo:barrier", RANGES)
    for _ in range(60):
        host.op(0, "aten::conv2d")
        host.pass_time(1)
    diagnosis, lines = verdict(host.status())
    assert (diagnosis.state, lines[0]) == ("slow", "no hang so far: rank 1 waits for rank 0")
    assert "at work after aten::conv2d" in lines[1]


@pytest.mark.parametrize("coalesced", [False, True])
def test_with_nccl_the_victim_is_the_one_whose_kernel_has_not_come_back(coalesced):
    host = Host().train()
    for rank in host.ranks:
        op = host.op(rank, "c10d::allreduce_")
        host.kernel(rank, "ncclDevKernel_AllReduce", took=MS // 2, op=None if coalesced else op)
    host.pass_time(0.1)
    host.op(0, "c10d::allreduce_")
    for rank in host.ranks:  # both hosts look the same
        host.enter(rank, "aten::item")
        host.enter(rank, "cudaStreamSynchronize", RUNTIME_CALLS)
    for _ in range(20):
        host.call(0, "cudaEventQuery")
        host.call(1, "cudaEventQuery")
        host.pass_time(1)
    diagnosis, lines = verdict(host.status())
    assert roles(diagnosis) == [("waiting", "victim"), ("stalled", "culprit")]
    assert "in c10d::allreduce_ (its host is in aten::item > cudaStreamSynchronize)" in lines[2]


def test_ranks_in_different_collectives_have_no_culprit_and_the_odd_one_comes_first():
    host = Host(ranks=range(4)).train()
    for rank in host.ranks:
        host.enter(rank, "gloo:broadcast" if rank == 3 else "gloo:all_reduce", RANGES)
    diagnosis, lines = verdict(host.pass_time(20).status())
    assert diagnosis.with_role("culprit") == []
    assert lines[0] == "hang: all ranks wait, in different collectives"
    assert lines[1].startswith("rank 3 ") and "gloo:broadcast" in lines[1]


def test_a_stall_in_the_data_loader_is_not_hidden_by_its_workers_or_their_exits():
    host = Host(ranks=[0]).train()
    host.enter(0, "epoch", RANGES)
    host.enter(0, "enumerate(DataLoader)", RANGES)
    for worker in range(500, 520):
        host.op(0, "aten::stack", pid=worker)
        host.pass_time(1).end(0, pid=worker)
    diagnosis, lines = verdict(host.status())
    assert (diagnosis.ranks[0].health.pid, lines[0]) == (100, "hang: rank 0 stopped advancing")
    assert "outside any op within enumerate(DataLoader)" in lines[1]


def test_a_receive_that_outlives_steps_is_not_a_wait():
    host = Host().train()
    host.enter(0, "gloo:recv", RANGES)
    assert verdict(host.train(100).status())[0].state == "running"


def test_a_server_without_requests_is_idle_until_another_rank_waits_for_it():
    host = Host()
    host.op(0)
    host.op(1)
    assert verdict(host.pass_time(100).status())[0].state == "idle"
    host.enter(0, "gloo:broadcast", RANGES)
    assert roles(verdict(host.pass_time(20).status())[0]) == [("waiting", "victim"), ("stalled", "culprit")]


def test_a_pause_is_no_hang_and_does_not_count_afterwards():
    host = Host().train()
    host.paused = True
    assert verdict(host.pass_time(100).status())[0].state == "paused"
    host.paused = False
    assert [verdict(host.pass_time(s).status())[0].state for s in (1, 10)] == ["running", "hung"]


def test_a_silent_host_is_told_from_a_stalled_rank():
    heard, silent = Host("a", [0]).train(), Host("b", [1]).train()
    diagnosis, lines = verdict(heard.status(), (silent.status(), 20))
    assert (diagnosis.state, lines[0]) == ("silent", "nothing heard from rank 1")
    heard.enter(0, "gloo:all_reduce", RANGES)
    diagnosis, lines = verdict(heard.pass_time(20).status(), (silent.status(), 20))
    assert (diagnosis.state, roles(diagnosis)) == ("hung", [("waiting", "victim"), ("silent", "culprit")])
    assert lines[1].startswith("rank 1 (b, pid 101): no status for 20 s")


def test_when_every_host_is_silent_their_last_words_still_count():
    diagnosis, lines = verdict((hung_host().status(), 7200))
    assert (diagnosis.state, diagnosis.hung) == ("silent", True)
    assert lines[0] == "nothing heard for 2 h 0 min; until then, hang: rank 0 waited for rank 1"
    diagnosis, lines = verdict((Host().train().status(), 60))
    assert not diagnosis.hung
    assert lines[1] == "ranks 0-1 (node1): at work after aten::mm, in step 3"


def test_the_rank_that_died_first_is_the_culprit():
    host = Host().train()
    host.enter(1, "aten::copy_")
    host.end(1)
    assert verdict(host.status())[0].state == "failing"
    host.train(0).pass_time(1).end(0)
    diagnosis, lines = verdict(host.status(state="interrupted"))
    assert (diagnosis.hung, roles(diagnosis)) == (False, [("died", ""), ("died", "culprit")])
    assert lines[0] == "rank 1 died first" and "in aten::copy_" in lines[1]


def test_waiting_for_a_rank_that_has_exited_is_a_hang():
    host = Host().train()
    host.end(1, "exited")
    assert verdict(host.status())[1] == []
    host.enter(0, "gloo:all_reduce", RANGES)
    diagnosis, _ = verdict(host.pass_time(20).status())
    assert (diagnosis.state, roles(diagnosis)) == ("hung", [("waiting", "victim"), ("exited", "culprit")])


@pytest.mark.parametrize("times_out", [False, True])
def test_a_hang_is_still_known_after_the_job_was_ended(times_out):
    host = hung_host()
    if times_out:
        host.leave(0)
        host.kernel(0, "gloo:all_reduce", took=30 * SECOND)
    host.end(0, "exited" if times_out else "died")
    host.pass_time(1).end(1)
    diagnosis, lines = verdict(host.pass_time(3).status(state="interrupted", exit_status=1))
    assert (diagnosis.state, lines[0]) == ("interrupted", "hang: rank 0 waited for rank 1")
    assert "stalled for 31 s" in lines[1] and "in aten::mm" in lines[1]


def test_a_job_that_ends_well_has_no_findings_however_its_processes_left():
    host = Host().train().pass_time(60)
    host.end(0)
    host.end(1, "exited")
    diagnosis, lines = verdict(host.status(state="finished", exit_status=0))
    assert (diagnosis.state, lines) == ("finished", [])


def test_a_restart_replaces_the_process_or_the_producer_that_died():
    host = Host(ranks=[0]).train()
    host.end(0)
    before = host.status(state="interrupted")
    host.op(0, "c10d::broadcast_", pid=200)
    assert [(rank.state, rank.health.pid) for rank in verdict(host.pass_time(0).status())[0].ranks] == [
        ("running", 200)
    ]
    again = Host(ranks=[0]).train().status(started_ns=host.now + SECOND)
    assert roles(verdict(before, again)[0]) == [("running", "")]


def test_a_process_that_learns_its_rank_leaves_no_rank_0_behind():
    host = Host(ranks=[5])
    host.op(0, pid=105)
    host.pass_time(1).see(105, 5)
    assert [rank.rank_id for rank in host.train().status().health.ranks] == [5]
