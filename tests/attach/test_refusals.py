"""What `optap attach` says where it cannot go."""

import os
import subprocess
import threading

import pytest

from attach.attaching import attach, attached, running
from optap.collectors.hijack.attach import access
from support import OPTAP, assert_one_clear_line, cli, execute, need_program

BUSY = """
    import os, time
    print(os.getpid(), flush=True)
    while True: time.sleep(0.01)
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")


def test_no_such_process_a_thread_no_python_and_no_time(tmp_path):
    def refuse(pid, *flags):
        return cli("attach", pid, "-o", tmp_path / "session", *flags)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat:
        assert_one_clear_line(refuse(cat.pid), f"process {cat.pid} (cat) is not CPython")
        assert_one_clear_line(refuse(cat.pid, "--seconds", "nan"), "--seconds must be more than 0")
    assert_one_clear_line(refuse(cat.pid), f"there is no process {cat.pid}")
    said = []
    thread = threading.Thread(target=lambda: said.append(refuse(threading.get_native_id())))
    thread.start()
    thread.join()
    assert_one_clear_line(said[0], f"attach to its process, {os.getpid()}")
    assert not (tmp_path / "session").exists()


@pytest.mark.parametrize(
    ("scope", "own_user", "its_user", "capabilities", "remedy"),
    [
        (1, 1000, 1000, "0", "sudo sysctl kernel.yama.ptrace_scope=0"),
        (3, 0, 0, "80000", "only a reboot"),
        (0, 1000, 0, "0", "belongs to root"),
        (1, 0, 0, "0", "--cap-add SYS_PTRACE"),
        (0, 0, 0, "80000", "AppArmor"),
    ],
)
def test_each_prohibition_has_its_remedy(tmp_path, monkeypatch, scope, own_user, its_user, capabilities, remedy):
    (tmp_path / "scope").write_text(f"{scope}\n")
    monkeypatch.setattr(access, "YAMA", tmp_path / "scope")
    monkeypatch.setattr(access, "status", lambda _, field: [capabilities] if field == "CapEff" else [its_user] * 4)
    monkeypatch.setattr(os, "geteuid", lambda: own_user)
    assert remedy in access.why_forbidden(1)


@pytest.mark.slow
@as_root
def test_a_missing_capability_and_another_namespace(tmp_path):
    with running(tmp_path, BUSY) as program:
        without = [need_program("setpriv"), "--bounding-set", "-sys_ptrace"]
        done = execute([*without, *OPTAP, "attach", program.pid, "-o", tmp_path / "session"])
        assert_one_clear_line(done, "--cap-add SYS_PTRACE")
    if execute([need_program("unshare"), "--net", "true"]).returncode:
        pytest.skip("this system allows no network namespace")
    with running(tmp_path, BUSY, prefix=["unshare", "--net"]) as program:
        assert_one_clear_line(cli("attach", program.pid, "-o", tmp_path / "session"), f"nsenter -a -t {program.pid}")


@pytest.mark.slow
@as_root
def test_root_records_another_users_program_or_says_what_it_cannot_read(tmp_path):
    with running(tmp_path, "\n    import os; os.setgroups([]); os.setgid(65534); os.setuid(65534)" + BUSY) as program:
        done = attach(tmp_path, program.pid, 1.5)
        assert len(done.session.samples) and program.poll() is None
        assert "optap: recording process" in done.stderr or "its user cannot read" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_program_is_recorded_by_one_optap_at_a_time(tmp_path):
    with running(tmp_path, BUSY) as program, attached(tmp_path, program.pid):
        assert_one_clear_line(cli("attach", program.pid, "-o", tmp_path / "second"), "by another `optap attach`")
    source = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
    with running(tmp_path, source, prefix=[*OPTAP, "run", "-o", tmp_path / "run", "--"]) as program:
        assert_one_clear_line(cli("attach", int(program.first_line), "-o", tmp_path / "second"), "by `optap run`")
        program.communicate()
