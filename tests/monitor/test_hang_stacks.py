"""From stack samples to the words of a hang, through the producer's real HealthTracker."""

import asyncio
import itertools
import warnings

import pytest

import optap
from monitor.hosts import Host, bus, packet, verdict
from optap.errors import OptapWarning
from optap.monitor.watch import HangWarnings
from optap.transport.health import MAX_FRAMES, MAX_STACKS, JobHealth, RankHealth, ThreadStack
from optap.transport.packets import decode_from_producer, encode_packet
from support import TIMEOUT_S

LIB, TORCH = "/usr/lib/python3.11", "/usr/lib/python3.11/site-packages/torch"
MAIN = ("train.py", 9, "main")
WAIT = (f"{LIB}/threading.py", 327, "Condition.wait")
FORK = (f"{LIB}/multiprocessing/process.py", 314, "BaseProcess._bootstrap")
ALL_REDUCE = (f"{TORCH}/distributed/distributed_c10d.py", 3252, "all_reduce")
HEARTBEAT = (100, 7, "sleep", ("train.py", 30, "beat"))
DEADLOCK = [(100, 100, "lock", MAIN), (100, 8, "lock", ("train.py", 20, "save"))]


def stack_lines(lines):
    return [line.strip() for line in lines if line.startswith(" ")]


def test_a_job_that_advances_sends_no_stacks():
    assert Host(ranks=[0]).stand(0, 5, *DEADLOCK).train().status().health.ranks[0].stacks == []


def test_a_wait_for_a_loader_shows_the_worker_that_is_stuck_and_not_those_that_are_idle():
    loader = (f"{TORCH}/utils/data/dataloader.py", 700, "_BaseDataLoaderIter.__next__")
    idle = [(pid, pid, "poll", MAIN, FORK, (f"{LIB}/selectors.py", 415, "select")) for pid in (201, 202)]
    stuck = (203, 203, "socket", MAIN, FORK, ("data.py", 5, "__getitem__"), (f"{LIB}/socket.py", 706, "readinto"))
    host = (
        Host(ranks=[0])
        .train()
        .stand(0, 20, (100, 100, "lock", MAIN, loader, WAIT), (100, 7, "lock", WAIT), *idle, stuck)
    )
    assert stack_lines(verdict(host.status())[1]) == [
        "main thread, waiting for a lock:",
        "train.py:9 in main",
        "torch/utils/data/dataloader.py:700 in _BaseDataLoaderIter.__next__",
        "threading.py:327 in Condition.wait",
        "worker 203, waiting for a socket:",
        "data.py:5 in __getitem__",
        "socket.py:706 in readinto",
    ]


def test_ranks_with_no_ops_as_after_a_pause_are_told_apart_and_grouped_by_their_stacks():
    host = Host(ranks=range(4))
    for _ in range(20):
        host.pass_time(1)
        host.sample(0, 99, 99, "poll", MAIN, (f"{LIB}/multiprocessing/process.py", 149, "join"))  # the launcher
        for rank, line in enumerate([9, 9, 12, None]):
            frames = [("train.py", line, "main"), ALL_REDUCE] if line else [MAIN, WAIT]
            host.sample(rank, 100 + rank, 100 + rank, "lock", *frames)
    lines = verdict(host.pass_time(0).status())[1]
    assert lines[0] == "hang: ranks 0-2 wait for rank 3"
    assert [line.split(" (")[0] for line in lines[1:] if line[0] != " "] == ["rank 3", "rank 2", "ranks 0-1"]
    for rank in host.ranks:
        host.end(rank)
    host.stand(0, 5, (99, 99, None, MAIN))
    assert verdict(host.status(state="interrupted"))[1][0] == "hang: ranks 0-2 waited for rank 3"


def test_a_deadlock_is_a_hang_despite_a_heartbeat_and_is_still_known_after_ctrl_c():
    host = Host(ranks=[0])
    for _ in range(5):
        host.stand(0, 3, *DEADLOCK, HEARTBEAT).stand(0, 1, *DEADLOCK, (100, 7, None, ("train.py", 31, "beat")))
    diagnosis, lines = verdict(host.status())
    assert diagnosis.state == "hung" and {"train.py:9 in main", "train.py:20 in save"} < {*stack_lines(lines)}
    host.stand(0, 1, (100, 100, None, (f"{LIB}/threading.py", 1, "_shutdown")))
    diagnosis, after = verdict(host.status(state="finished", exit_status=-2))
    assert diagnosis.hung and stack_lines(after) == stack_lines(lines)
    with pytest.warns(OptapWarning, match="train.py:20 in save") as warned:
        hangs = HangWarnings()
        hangs.check("job", diagnosis)
        hangs.check("job", diagnosis)
    assert len(warned) == 1


def test_a_deadlock_is_still_known_long_after_its_process_was_killed():
    host = Host(ranks=[0]).stand(0, 20, *DEADLOCK)
    for _ in range(10):
        host.status()
        host.pass_time(1)
    diagnosis, lines = verdict(host.status(state="interrupted"))
    assert diagnosis.hung and "train.py:20 in save" in stack_lines(lines)


@pytest.mark.parametrize(
    ("threads", "state"),
    [
        ([(100, 100, "sleep", MAIN)], "idle"),
        ([(100, 100, "lock", MAIN), (100, 8, "lock", MAIN, WAIT)], "idle"),  # for a device, beside a prefetcher
        ([(100, 100, "lock", MAIN, WAIT), (100, 8, "poll", MAIN)], "idle"),  # a server
        ([*DEADLOCK, (100, 9, None, ("train.py", 40, "work"))], "running"),  # it holds the lock
        ([(100, 100, "lock", MAIN, WAIT), (201, 201, None, MAIN, FORK, ("train.py", 40, "work"))], "running"),
        ([(100, 100, "lock", MAIN, WAIT)], "hung"),  # nobody is left to fill its queue
    ],
)
def test_a_program_with_no_ops_hangs_only_if_nothing_can_wake_it(threads, state):
    assert verdict(Host(ranks=[0]).stand(0, 20, *threads).status())[0].state == state


def test_a_capture_that_finds_nothing_is_not_a_start():
    assert verdict(Host().status(switched_ns=1))[0].state == "idle"


def test_watch_warns_of_a_hang_on_a_broker():
    status = Host(ranks=[0]).stand(0, 20, *DEADLOCK).status()

    async def watch_until_warned():
        async with bus() as (address, client):
            update = asyncio.ensure_future(anext(optap.watch(str(address))))
            for sequence in itertools.count(1):  # until the listener has subscribed
                await client.publish(*packet(sequence, status))
                if (await asyncio.wait([update], timeout=0.05))[0]:
                    update.result()

    with warnings.catch_warnings(action="error", category=OptapWarning), pytest.raises(OptapWarning, match="in save"):
        asyncio.run(asyncio.wait_for(watch_until_warned(), TIMEOUT_S))


def test_the_stacks_of_a_large_job_do_not_crowd_out_its_health():
    frames = tuple((f"/{'folder/' * 30}train.py", line, "main") for line in range(MAX_FRAMES))
    stacks = [ThreadStack(kind="main", state="blocked", frames=frames)] * MAX_STACKS
    status = Host(ranks=[0]).train().status()
    status.health = JobHealth(ranks=[RankHealth(rank_id=rank, stacks=stacks) for rank in range(128)])
    ranks = decode_from_producer(encode_packet("job", "host", 1, status)).content.health.ranks
    assert [rank.stacks[0].frames[-1] for rank in ranks] == [frames[-1]] * 128
