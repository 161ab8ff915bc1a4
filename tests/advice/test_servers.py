"""A server's wait for its next request is no fault. The same pause in a request, or in training, is one."""

import pytest

from advice.loops import MS, Loop, only, rules
from support import profile, python_script

CPU = {"device": "cpu", "runtime": "host"}

SERVER = """
    import queue, threading, torch
    torch.set_num_threads(1)
    model, requests = torch.nn.Linear(256, 256), queue.Queue()
    for _ in range(10):
        threading.Timer(0.05, requests.put, [torch.ones(256, 256)]).start()
        with torch.no_grad():
            model(requests.get())
"""


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("in_one_range", [False, True])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_the_wait_for_a_request_is_no_finding(build, on_cpu, in_one_range):
    loop = Loop(build, **CPU if on_cpu else {})
    for _ in range(10):
        loop.python(300 * MS)
        if on_cpu:
            loop.op("aten::mm", 10 * MS)
        else:
            loop.launch(10 * MS)
            loop.sync()
    if in_one_range:
        build.range("serve", 0, loop.host_ns, **loop.process)
    assert rules(loop.advice) == []
    assert loop.advice.attrs["examined_ns"] == pytest.approx(100 * MS, rel=0.01)
    assert "waiting for requests" in loop.advice.attrs["scope"]


def test_a_stall_in_a_requests_range_is_found_without_the_waits(build):
    loop = Loop(build, **CPU)
    for number in range(10):
        loop.python(300 * MS)
        build.range(f"request {number}", loop.host_ns, loop.host_ns + 40 * MS, **loop.process)
        loop.op("aten::mm", 10 * MS)
        loop.python(20 * MS)
        loop.op("aten::add", 10 * MS)
    assert only(loop.advice, "host_stall")["saving_ns"] == 200 * MS


def test_a_stall_in_a_requests_op_is_found_without_the_waits(build):
    loop = Loop(build)
    for _ in range(10):
        loop.python(300 * MS)
        loop.op("aten::sort", 20 * MS)
        loop.launch(10 * MS)
    assert only(loop.advice, "host_stall")["saving_ns"] == pytest.approx(180 * MS, rel=0.01)


def test_a_stall_in_training_without_steps_is_found(build):
    loop = Loop(build, **CPU)
    for _ in range(10):
        loop.python(300 * MS)
        loop.op("aten::mm", 10 * MS)
        loop.op("autograd::engine::evaluate_function: MmBackward0", 10 * MS)
    assert only(loop.advice, "host_stall")["saving_ns"] == 2700 * MS


@pytest.mark.slow
def test_a_real_loop_on_a_queue(tmp_path):
    session = profile(tmp_path, python_script(tmp_path, SERVER)).session
    assert session.steps.empty and "host_stall" not in rules(session.advice())


def pausing(build, lengths_ms):
    now = 0
    for length in lengths_ms:
        build.op("aten::mm", now := now + length * MS, now := now + 10 * MS, after_python=True)
    return build.load().advice()


def test_steady_python_between_calls_is_a_finding(build):
    Loop(build, **CPU)
    assert only(pausing(build, [30, 40] * 5), "host_stall")["saving_ns"] == 320 * MS


def test_a_server_that_polls_is_not(build):
    Loop(build, **CPU)
    assert rules(pausing(build, [30, 5, 400, 90, 12, 250, 60, 700, 20, 150])) == []


@pytest.mark.slow
def test_the_op_after_real_python_is_marked(tmp_path):
    program = SERVER.replace("threading.Timer(0.05, requests.put, [torch.ones(256, 256)]).start()", "sum(range(10**6))")
    session = profile(tmp_path, python_script(tmp_path, program.replace("requests.get()", "torch.ones(256)"))).session
    marked = session.ops.query("after_python")
    assert (marked["name"] == "aten::ones").sum() >= 8 and marked["parent"].isna().all()
