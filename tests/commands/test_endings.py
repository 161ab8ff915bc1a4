"""A session says how its processes ended, and lasts as long as they do."""

import os
import re
import shlex
import signal

import pytest

import optap
from commands.running import running, wait_for_ops
from optap.collectors.hijack import processes
from optap.monitor.hangs import diagnose_stored
from support import profile, python_script, wait_until

pytestmark = pytest.mark.slow


def test_a_process_left_in_the_background_is_recorded_to_its_end(tmp_path, emit):
    script = f"{emit} ops=1; exec 3<&0; (read line; {emit} ops=5) <&3 & exit 3"
    with running("-o", tmp_path, "sh", "-c", script) as run:
        assert run.wait() == 3
        meanwhile = optap.load(tmp_path)
        assert (len(meanwhile.ops), meanwhile.integrity.finished) == (1, False)
        assert "outlived the program" in meanwhile.integrity.warnings[0]
        assert "6 ops in" in run.finish()[1]
    session = optap.load(tmp_path)
    assert (len(session.ops), session.integrity.finished) == (6, True)


def test_recording_in_the_background_holds_no_pipe_and_can_be_ended(tmp_path, emit):
    os.mkfifo(tmp_path / "never")
    script = f"{emit} ops=5 wait <>never >/dev/null 2>&1 &"
    with running("-o", tmp_path / "session", "sh", "-c", script, cwd=tmp_path) as run:
        _, stderr = run.finish()
        os.kill(int(re.search(r"`kill (\d+)`", stderr)[1]), signal.SIGTERM)
        wait_until(lambda: "later work" in "".join(optap.load(tmp_path / "session").integrity.warnings), "the end")
    session = optap.load(tmp_path / "session")
    assert (len(session.ops), session.integrity.finished) == (5, False)


def test_a_bystander_left_in_the_background_holds_nothing_up(tmp_path, emit):
    with running("-o", tmp_path, "sh", "-c", f"sleep 1000 >/dev/null 2>&1 & {emit} ops=5") as run:
        assert "5 ops in" in run.finish()[1]
    integrity = optap.load(tmp_path).integrity
    assert (integrity.finished, integrity.warnings) == (True, [])


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_program_killed_under_a_wrapper_leaves_an_unfinished_session(tmp_path, emit, shell, number):
    with running("-o", tmp_path, shell, "-c", f"{emit} ops=5 wait; echo done") as run:
        wait_for_ops(tmp_path, 5)
        pid = int(optap.load(tmp_path).ops["pid"][0])
        os.kill(pid, number)
        _, stderr = run.finish()
    assert run.returncode == 0 and re.search(rf"process {pid} \(.*emit.*\) was killed by signal {number}", stderr)
    assert not optap.load(tmp_path).integrity.finished


DIE = "import optap, os; optap.step(); os.kill(0 if os.getpgrp() == os.getppid() else os.getpid(), 9)"


@pytest.mark.parametrize("script", ["timeout 200 {}; true", "({} &) | cat"], ids=["with its parent", "as an orphan"])
def test_a_kill_that_no_parent_sees_is_noticed(tmp_path, script):
    command = shlex.join(python_script(tmp_path, DIE))
    integrity = profile(tmp_path, ["bash", "-c", script.format(command)]).session.integrity
    assert not integrity.finished and "program.py) was killed by" in integrity.warnings[0]


@pytest.mark.parametrize("ending", ["os._exit(3)", "os.execv('/bin/true', ['true'])"])
def test_leaving_without_exit_handlers_is_no_kill(tmp_path, ending):
    command = shlex.join(python_script(tmp_path, f"import optap, os; optap.step(); {ending}"))
    integrity = profile(tmp_path, ["sh", "-c", f"{command}; true"]).session.integrity
    assert (integrity.finished, integrity.warnings) == (True, [])


def test_a_map_that_an_exit_cut_short_shows_no_libraries(monkeypatch):
    whole = processes.read(os.getpid(), "maps")
    assert any(name.startswith("libc.so") for name in processes.running_files(os.getpid()))
    monkeypatch.setattr(processes, "read", lambda *_: whole.partition(b"[stack]")[0])
    assert processes.running_files(os.getpid()) == set()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_ordinary_ends_of_helpers_are_no_kills(tmp_path, method):
    source = f"""
        import multiprocessing, optap, os
        def work(_):
            with optap.range("work"): pass
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                pool.map(work, range(4))
            os.system("yes | head -1")
    """
    session = profile(tmp_path, python_script(tmp_path, source)).session
    assert (len(session.ranges), session.integrity.finished, session.integrity.warnings) == (4, True, [])


def test_a_hang_is_told_after_the_launcher_has_killed_the_ranks(tmp_path):
    rank = """
        import os, signal, torch
        torch.distributed.init_process_group("gloo", "file://" + os.environ["STORE"], rank=int(os.environ["RANK"]), world_size=2)
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for step in range(100):
            weight.sum().backward()
            if step == 50 and os.environ["RANK"] == "1":
                signal.pause()
            torch.distributed.all_reduce(weight.grad)
            optimizer.step()
    """  # noqa: E501
    launcher = f"""
        import os, subprocess, sys
        command = {python_script(tmp_path, rank, "rank.py")}
        ranks = [subprocess.Popen(command, env={{**os.environ, "RANK": rank}}) for rank in "01"]
        sys.stdin.read()
        for rank in ranks:
            rank.terminate()
            rank.wait()
    """
    session = tmp_path / "session"
    with running("-o", session, *python_script(tmp_path, launcher), env={"STORE": tmp_path / "store"}) as run:
        wait_for_ops(session, 1)
        wait_until(lambda: diagnose_stored(optap.load(session).query.info).hung, "the hang")
        _, stderr = run.finish()
    assert "hang: rank 0 waited for rank 1" in stderr and "in gloo:all_reduce, in step 50" in stderr
    assert "optap advise" not in stderr
