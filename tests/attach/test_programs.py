"""PyTorch, children and devices, and a small run of benchmarks/attach.py."""

import signal
import sys

import pytest

import optap
from attach.attaching import attach, attached, is_entered, running, wait_for_threads
from cuda.nvidia import build_stand_in
from sampling.sampled import python_of
from support import ROOT, execute, wait_until

pytestmark = pytest.mark.slow


def test_attaches_in_a_row_and_kills_change_nothing():
    done = execute([sys.executable, ROOT / "benchmarks/attach.py", "--attaches", 2, "--kills", 3])
    counts = [line for line in done.stdout.splitlines() if "longest" not in line]  # a test is not timed
    assert len(counts) == 6 and all("met:" in line for line in counts), done.stdout + done.stderr


def test_a_training_loop_has_whole_steps_and_its_workers(tmp_path):
    source = """
        import torch
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 1 << 20
            def __getitem__(self, _): return torch.ones(8).cos()
        torch.set_num_threads(1)
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for number, batch in enumerate(torch.utils.data.DataLoader(Rows(), num_workers=1)):
            optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
            if number == 2: print("ready", flush=True)
            __import__("time").sleep(0.01)
    """
    with running(tmp_path, source) as program:
        done = attach(tmp_path, program.pid, 2, flags=["--stacks"])
    session = done.session
    ops, steps = session.ops.query("pid == @program.pid"), session.steps
    assert len(steps) > 3 and ops[ops["step"].isin(steps["step"])].groupby("step").size().nunique() == 1
    assert set(ops.query("name == 'aten::linear'")["line"]) == {10}
    assert "aten::cos" in set(session.ops.query("pid != @program.pid")["name"])
    assert "DataLoader worker: batch" in set(session.ranges["name"])
    assert "\nStep " in done.stderr and "made before optap attached" in done.stderr
    assert session.integrity.finished and not session.integrity.dropped


def test_children_old_forked_and_new_are_entered_and_left(tmp_path):
    source = """
        import os, subprocess, sys, time
        def start():
            idle = "import os, time\\nparent = os.getppid()\\nwhile os.getppid() == parent: time.sleep(0.01)"
            return subprocess.Popen([sys.executable, "-c", idle])
        def wait_for(name):
            while not os.path.exists(name) and parent in (os.getpid(), os.getppid()): time.sleep(0.01)
        parent, old = os.getpid(), start()
        print(old.pid, flush=True)
        wait_for("go")
        if not (fork := os.fork()): wait_for("never"); os._exit(0)
        new = start()
        print(fork, new.pid, flush=True)
        wait_for("never")
    """
    with running(tmp_path, source, python_of("3.12"), cwd=tmp_path) as program:
        with attached(tmp_path, program.pid) as attachment:
            wait_until(lambda: is_entered(program.pid), "optap to get in")
            (tmp_path / "go").touch()
            pids = {program.pid, *map(int, (program.first_line + program.stdout.readline()).split())}
            wait_until(lambda: all(map(is_entered, pids)), "optap to enter the children")
            wait_until(lambda: set(optap.load(tmp_path / "session").samples["pid"]) >= pids, "their samples")
            attachment.send_signal(signal.SIGINT)
            assert attachment.wait() == 0
        for pid in pids:
            wait_for_threads(pid, 1)
        assert not any(map(is_entered, pids))
        program.kill()
        assert program.stderr.read() == ""  # Python warns of a fork where it sees a second thread


def test_cuda_is_recorded_at_each_late_start(tmp_path):
    source = """
        import ctypes, time
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        print("ready", flush=True)
        while True: driver.cuda_call(b"cudaLaunchKernel", b"late"); time.sleep(0.01)
    """
    with running(tmp_path, source, env=build_stand_in(tmp_path)) as program:
        for name in ("first", "second"):
            session = attach(tmp_path, program.pid, name=name).session
            assert set(session.kernels["name"]) == {"late"} and not session.integrity.warnings
        wait_for_threads(program.pid, 1)


def test_a_launcher_that_waits_is_no_loss_and_pytorch_may_come_late(tmp_path):
    source = """
        import subprocess, sys
        rank = '''if True:
            import os, time
            print(os.getpid(), flush=True)
            while not os.path.exists("go"): time.sleep(0.01)
            import torch
            parent = os.getppid()
            while os.getppid() == parent: torch.ones(1); time.sleep(0.01)
        '''
        subprocess.run([sys.executable, "-c", rank])
    """
    with running(tmp_path, source, cwd=tmp_path) as program, attached(tmp_path, program.pid) as attachment:
        wait_until(lambda: is_entered(int(program.first_line)), "optap to get in")
        (tmp_path / "go").touch()
        wait_until(lambda: len(optap.load(tmp_path / "session").ops), "ops")
        attachment.send_signal(signal.SIGINT)
        said = attachment.stderr.read()
    assert "could not be entered" not in said and not optap.load(tmp_path / "session").integrity.unrecorded, said
