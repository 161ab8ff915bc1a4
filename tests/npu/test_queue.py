"""Ops keep their kernels through torch_npu's task queue: with many threads, a long backlog, pauses and a late start."""

import json
import textwrap
from collections import Counter

import pytest

from capture.pausing import record_paused
from npu.real_wheel import CHIP, record, with_aten_ops, with_wheel
from optap.collectors.simulator.ascend.runtime import replace_runtime
from support import ROOT, compile_native, execute, python_script

pytestmark = pytest.mark.slow

# After hold(), the queue's thread stays inside a kernel until release().
GATE = """
import ctypes, os, torch
x, gate = torch.ones(1 << 16, device="npu"), ctypes.CDLL(os.environ["GATE"])
x.neg_().mul_(2).div_(2).sqrt_()
torch.npu.synchronize()
ctypes.CDLL("libruntime.so").optapSimDefineKernel(b"Neg", gate.stop_at_gate)
release = gate.release

def hold():
    x.neg_()
    gate.await_arrival()
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    library = tmp_path_factory.mktemp("gate") / "gate.so"
    return compile_native(
        library, "-shared", "-fPIC", f"-I{ROOT}/collectors/simulator/ascend", ROOT / "tests/npu/gate.c"
    )


@pytest.mark.parametrize("setting", [{}, {"TASK_QUEUE_ENABLE": 2}, {"PER_STREAM_QUEUE": 1}], ids=str)
def test_threads_that_run_the_same_op_on_their_own_streams(tmp_path, setting):
    """Names and order cannot tell these apart, and they go round the queue's 4,096 slots."""
    source = """
        import threading
        torch.npu.init()
        together = threading.Barrier(4)
        def work(size):
            with torch.npu.stream(torch.npu.Stream()):
                host, x = torch.ones(size).pin_memory(), torch.empty(size, device="npu")
                together.wait()
                for _ in range(1000):
                    x.copy_(host, non_blocking=True).mul_(2)
                assert x.sum().item() == 2 * size
        threads = [threading.Thread(target=work, args=(size,)) for size in (1, 2, 3, 4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """
    recording = record(tmp_path, source, **setting)
    assert "Error" not in recording.done.stderr
    kernels, transfers, ops = map(recording.frame, ("kernels", "transfers", "ops"))
    copies = with_aten_ops(transfers[transfers["direction"] == "host_to_device"], ops)
    assert (copies["shape"].str[0] * 4 == copies["bytes"]).all() and copies["op"].nunique() == 4000
    products = with_aten_ops(kernels[kernels["name"] == "InplaceMuls"], ops)
    assert set(products["aten"]) == {"aten::mul_"} and products["op"].nunique() == 4000

    def owners(tasks):
        return Counter(zip(tasks["stream"], tasks["tid"], tasks["shape"].str[0], strict=True))

    assert owners(products) == owners(copies) and list(owners(products).values()) == [1000] * 4


def test_a_backlog_across_the_edges_of_a_window(tmp_path, gate):
    source = """
        hold()
        for _ in range(3): x.div_(2)
        switch(True)
        for _ in range(5): x.mul_(2)
        release()
        hold()
        for _ in range(7): x.mul_(2)
        switch(False)
        for _ in range(9): x.sqrt_()
        release()
        torch.npu.synchronize()
    """
    recording, _ = record_paused(tmp_path, GATE + textwrap.dedent(source), with_wheel(GATE=gate), simulate=CHIP)
    assert Counter(recording.rows("kernels", "name", "op_stack")) == {
        ("InplaceDivs", '["aclnnInplaceDivs"]'): 3,  # their ops came before the window
        ("InplaceMuls", '["aten::mul_", "aclnnInplaceMuls"]'): 12,
        ("Neg", '["aten::neg_", "aclnnNeg"]'): 1,
    }
    assert set(recording.rows("kernels", "call")) <= set(recording.rows("runtime_calls", "id"))


def test_profile_blocks_that_begin_and_end_with_a_backlog(tmp_path, gate):
    source = """
        import json, optap
        for _ in range(2):
            hold()
            for _ in range(3): x.div_(2)
            with optap.profile() as session:
                for _ in range(200): x.mul_(1.5)
                release()
            kernels = session.kernels
            print(json.dumps(kernels[kernels["op"].notna()]["op_stack"].astype(str).value_counts().to_dict()))
            assert len(kernels) == 203
    """
    environment = with_wheel(GATE=gate)
    replace_runtime(environment, CHIP)
    done = execute(python_script(tmp_path, GATE + textwrap.dedent(source)), env=environment)
    assert done.returncode == 0, done.stderr
    assert [*map(json.loads, done.stdout.splitlines())] == [{'["aten::mul_", "aclnnInplaceMuls"]': 200}] * 2
