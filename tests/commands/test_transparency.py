"""The program's streams, terminal, exit status and signals are as without optap."""

import ctypes
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

import optap
from commands.running import running
from support import OPTAP, execute, profile, python_script

COUNT_SIGNALS = """
    import os, signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print("ready", os.isatty(0), os.isatty(1), flush=True)
    while (number := signal.sigwait({signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})) != signal.SIGUSR1:
        print(number.name, flush=True)
"""


def test_streams_arguments_and_exit_status_pass_through(tmp_path):
    command = ["sh", "-c", 'cat; printf "%s|" "$@"; echo oops >&2; exit 42', "sh", "-o", "--help", "", "\udcff"]
    done = profile(tmp_path, command, status=42, input="from stdin\n")
    assert done.stdout == "from stdin\n-o|--help||\udcff|"
    assert "oops\n" in done.stderr
    assert done.session.integrity.finished


def test_the_program_inherits_what_it_would_have(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    # Signal masks and dispositions, open descriptors, the scheduler, and variables that optap sets for itself.
    probe = "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; grep -s policy /proc/self/sched; env | grep -E '^(LC_|OPENBLAS_NUM|ARROW)'; true"  # noqa: E501
    shell = ["sh", "-c", 'trap "" HUP; exec 7</dev/null; exec env -u LC_ALL -u LC_CTYPE LANG=C "$@"', "sh"]
    bare = execute([*shell, "sh", "-c", probe])
    profiled = execute([*shell, *OPTAP, "run", "-o", tmp_path, "sh", "-c", probe])
    assert "7" in bare.stdout.split()
    assert profiled.stdout == bare.stdout


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
def test_optap_dies_of_the_signal_that_killed_the_program(tmp_path, number):
    done = profile(tmp_path, ["sh", "-c", f"ulimit -c 0; kill -{number.value} $$"], status=-number, fresh=True)
    assert not done.session.integrity.finished


@pytest.mark.slow
def test_a_signal_arrives_once_whether_sent_to_optap_or_to_its_group(tmp_path):
    with running("-o", tmp_path / "session", *python_script(tmp_path, COUNT_SIGNALS)) as run:
        run.expect("ready False False")
        for send, number in ((os.kill, signal.SIGTERM), (os.kill, signal.SIGINT), (os.killpg, signal.SIGTERM)):
            send(run.pid, number)
            run.expect(number.name)
        os.kill(run.pid, signal.SIGUSR1)  # relayed after any second SIGTERM would have been
        assert run.finish()[0] == ""
    assert run.returncode == 0


ECHO_SIGNALS = """
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print("ready", flush=True)
    while (info := signal.sigwaitinfo(signal.valid_signals())).si_signo != signal.SIGRTMAX:
        print(info.si_signo, info.si_status, flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_that_can_be_caught_arrives_once(tmp_path, send):
    with running("-o", tmp_path / "session", *python_script(tmp_path, ECHO_SIGNALS)) as run:
        run.expect("ready")
        for number in sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGRTMAX}):
            send(run.pid, number)
            run.expect(f"{int(number)} 0")
        os.killpg(run.pid, signal.SIGRTMAX)
        assert (run.finish()[0], run.returncode) == ("", 0)
    assert optap.load(tmp_path / "session").integrity.finished


@pytest.mark.slow
def test_a_signal_to_all_that_match_the_command_arrives_once(tmp_path):
    command = python_script(tmp_path, COUNT_SIGNALS)
    with running("-o", tmp_path / "session", *command) as run:
        run.expect("ready False False")
        optap_itself = psutil.Process(run.pid)
        for process in [*optap_itself.children(), optap_itself]:
            if command[1] in " ".join(process.cmdline()):
                process.terminate()
        run.expect("SIGTERM")
        os.kill(run.pid, signal.SIGINT)
        run.expect("SIGINT")
        os.kill(run.pid, signal.SIGUSR1)
        assert run.finish()[0] == ""


@pytest.mark.slow
def test_real_time_signals_keep_their_number_and_values(tmp_path):
    with running("-o", tmp_path / "session", *python_script(tmp_path, ECHO_SIGNALS)) as run:
        run.expect("ready")
        for value in range(1, 6):
            ctypes.CDLL(None).sigqueue(run.pid, signal.SIGRTMIN, ctypes.c_long(value))
        os.kill(run.pid, signal.SIGRTMAX)
        assert run.finish()[0] == "".join(f"{int(signal.SIGRTMIN)} {value}\n" for value in range(1, 6))


@pytest.mark.slow
def test_a_signal_to_the_group_reaches_a_program_that_leads_one_of_its_own(tmp_path):
    with running("-o", tmp_path / "session", "timeout", "200", *python_script(tmp_path, COUNT_SIGNALS)) as run:
        run.expect("ready False False")
        os.killpg(run.pid, signal.SIGTERM)
        run.expect("SIGTERM")
        os.kill(psutil.Process(run.pid).children(recursive=True)[-1].pid, signal.SIGUSR1)
        run.finish()


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_optap_stops_and_continues_with_the_program(tmp_path, send):
    command = [*OPTAP, "run", "-o", tmp_path, "sh", "-c", "echo ready; read line; exit 4"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, process_group=0, **pipes) as run:
        assert run.stdout.readline() == b"ready\n"
        send(run.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(run.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert psutil.STATUS_STOPPED in [child.status() for child in psutil.Process(run.pid).children()]
        send(run.pid, signal.SIGCONT)
        run.communicate(b"\n")
    assert run.returncode == 4


@pytest.mark.slow
@pytest.mark.parametrize("script", ['"$@"; true', "trap '' PIPE XFSZ INT; \"$@\"; true", "trap '' PIPE; exec \"$@\""])
def test_signals_that_are_ignored_stay_ignored(tmp_path, script):
    shell, show = ["bash", "-c", script, "bash"], ["grep", "SigIgn", "/proc/self/status"]
    assert execute([*shell, *OPTAP, "run", "-o", tmp_path, *show]).stdout == execute([*shell, *show]).stdout != ""


@pytest.mark.slow
def test_the_command_works_through_a_link_and_goes_by_its_name(tmp_path):
    (tmp_path / "link").symlink_to(*OPTAP)
    show = ["sh", "-c", "cat /proc/$PPID/comm; env | grep IGNORED_SIGNALS"]
    assert execute(["./link", "run", "-o", "session", *show], cwd=tmp_path).stdout == "optap\n"


@pytest.mark.slow
def test_ctrl_c_on_a_terminal_arrives_once(tmp_path):
    command = [*OPTAP, "run", "-o", str(tmp_path / "session"), *python_script(tmp_path, COUNT_SIGNALS)]
    terminal, program_side = pty.openpty()
    opens_terminal = [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(program_side), os.O_RDWR, 0)]
    opens_terminal += [(os.POSIX_SPAWN_DUP2, 0, descriptor) for descriptor in (1, 2)]
    pid = os.posix_spawn(command[0], command, os.environ, file_actions=opens_terminal, setsid=True)
    screen = b""

    def read_until(text):
        nonlocal screen
        while text not in screen:
            screen += os.read(terminal, 4096)

    read_until(b"ready True True")
    os.write(terminal, b"\x03")
    read_until(b"SIGINT")
    os.kill(pid, signal.SIGUSR1)
    read_until(b"optap: ")
    assert os.waitpid(pid, 0)[1] == 0
    assert screen.count(b"SIGINT") == 1
    os.close(terminal)
    os.close(program_side)


@pytest.mark.slow
def test_a_closed_stderr_does_not_change_the_exit_status(tmp_path, emit):
    done = execute(["sh", "-c", 'exec "$@" 2>&-', "sh", *OPTAP, "run", "-o", tmp_path, emit, "ops=3"])
    assert (done.returncode, done.stdout, len(optap.load(tmp_path).ops)) == (0, "", 3)


@pytest.mark.slow
def test_the_exit_status_survives_an_ignored_sigchld(tmp_path):
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    source = "import signal, sys; sys.exit(7 if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN else 1)"
    assert profile(tmp_path, [sys.executable, "-c", source], status=7, preexec_fn=ignore).session.integrity.finished


@pytest.mark.slow
def test_a_reader_sees_the_end_when_the_program_closes_its_stdout(tmp_path):
    with running("-o", tmp_path, "sh", "-c", "echo last; exec >&-; read line") as run:
        assert run.stdout.read() == "last\n"
        run.proceed()
        assert run.wait() == 0


@pytest.mark.slow
def test_a_storm_of_signals_leaves_the_exit_status_alone(tmp_path):
    with running("-o", tmp_path, "sh", "-c", 'trap "" TERM INT USR1; echo ready; read line; exit 5') as run:
        run.expect("ready")
        for number in [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1] * 3000:
            os.killpg(run.pid, number)
        run.finish()
    assert run.returncode == 5
