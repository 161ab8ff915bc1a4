import json
import os
import shlex
import subprocess
import tempfile
import time
from contextlib import closing

import pytest

from monitor.hosts import Host, hung_host, info_of
from optap.monitor.job_sources import FolderJobs
from optap.monitor.jobs import LiveJob
from optap.records import KERNELS, MEMORY, OPS
from optap.sinks.terminal.top_screen import Screen
from store.sessions import open_sink, ops
from support import OPTAP, assert_one_clear_line, cli, execute, need_program, wait_until

HOSTILE = "\x1b]0;owned\x07[red]x[/]\r\n\u202e:smile: 名前"


def summary(session="job", ranks=64, name="aten::mm"):
    host = hung_host(range(ranks), culprit=ranks - 1, name=name)
    for rank in host.ranks:
        host.device(rank, name=name)
        host.record(MEMORY, rank, 0, event="sample", bytes=60 << 30, device=rank)
    job = LiveJob(session)
    job.hear("p", host.pass_time(0).status(host=name, command=[name], warnings=[name]), time.monotonic_ns())
    rows = ops(1, 40, name=[f"{name}{number}" for number in range(40)]).table
    job.costs[OPS].add(rows, 0)
    job.costs[KERNELS].add(rows, 0)
    return job.summary(10)


def drawn(jobs, width=80, height=24, chosen=0, encoding="utf-8"):
    return [line.plain for line in Screen(width, encoding).live("local", jobs, chosen, [], height)]


def test_at_80_by_24_every_panel_shows_and_the_culprit_leads_the_ranks():
    lines = drawn([summary()])
    for start in ("session", "hang: ranks 0-62 wait for rank 63", "last 3 steps", "in flight", "ops, ", "kernels, "):
        assert any(line.startswith(start) for line in lines), start
    culprit = lines[next(at for at, line in enumerate(lines) if line.startswith("rank  state")) + 1]
    assert culprit.split()[:2] == ["63", "stalled"] and culprit.endswith("60.0 GiB  75%")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_hostile_names_stay_text_and_fit_a_screen_of_any_size(encoding):
    jobs = [summary(f"job{number}", 4, HOSTILE) for number in range(9)]
    for width, height in ((1, 1), (9, 5), (40, 12), (80, 24), (200, 60)):
        lines = Screen(width, encoding).live(HOSTILE, jobs, 8, [HOSTILE], height)
        assert len(lines) <= height
        for line in lines:
            assert line.cell_len <= width and line.plain.isprintable()
            line.plain.encode(encoding)
    assert any(r"\x1b]0;owned\x07[red]x[/]\r\n\u202e:smile:" in line.plain for line in lines)


def test_the_chosen_job_stays_in_sight_and_hidden_trouble_is_counted():
    lines = drawn([summary(f"job{number}", 2) for number in range(10)], chosen=9)
    assert any(line.startswith("> job9") for line in lines)
    assert "  and 7 more jobs, 7 in trouble" in lines


def test_a_paused_job_says_that_its_figures_are_old():
    job = LiveJob("job")
    job.hear("p", Host().train().status(paused=True), time.monotonic_ns())
    assert "paused: figures are as of the last window; record with `optap capture`" in drawn([job.summary(10)])


def test_a_folder_has_news_from_a_commit_until_it_is_read(tmp_path):
    with closing(open_sink(tmp_path / "run")) as sink:
        source = FolderJobs(tmp_path / "run", 10)
        assert not source.has_news()
        sink.commit([], info_of(Host().status(), "test"))
        assert source.has_news()
        source.summaries()
        assert not source.has_news()


@pytest.fixture
def folder(tmp_path):
    sink = open_sink(tmp_path / "run")
    sink.commit([ops(1, 3, name=HOSTILE)], info_of(hung_host().status(state="interrupted", exit_status=-9), "test"))
    sink.close()
    return tmp_path / "run"


def test_a_pipe_gets_one_plain_view_and_json_a_row_for_each_job(folder):
    printed = cli("top", folder).stdout
    assert "hang: rank 0 waited for rank 1" in printed and "exit status -9" in printed and "\x1b" not in printed
    [row] = json.loads(cli("top", folder, "--format", "json").stdout)
    assert (row["session"], row["state"], row["hung"], row["exit_status"]) == ("test", "interrupted", True, -9)
    assert row["ops"] == [{"name": HOSTILE, "calls": 3, "time_ns": 150}]
    assert [(rank["role"], rank["place"]) for rank in row["ranks"]] == [
        ("victim", "in gloo:all_reduce"),
        ("culprit", "in aten::mm"),
    ]


def test_the_report_names_the_hang(folder):
    assert "optap: hang: rank 0 waited for rank 1\n" in cli("report", folder).stderr


def test_without_a_daemon_it_says_what_to_do(tmp_path):
    assert_one_clear_line(cli("top"), str(tmp_path), "optap daemon")
    assert_one_clear_line(cli("top", tmp_path, "--session", "x"), "either")


@pytest.mark.slow
@pytest.mark.parametrize("colour", [True, False])
def test_in_a_terminal_it_follows_the_session_and_gives_the_screen_back(tmp_path, colour):
    sink, host = open_sink(tmp_path / "run"), Host().train()
    sink.commit([], info_of(host.status(state="finished"), "test"))
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        server = [need_program("tmux"), "-u", "-f", os.devnull, "-S", f"{sockets}/tmux"]

        def screen(*flags):
            return execute([*server, "capture-pane", "-p", *flags]).stdout

        top = shlex.join(["env", "NO_COLOR=" + "1" * (not colour), *OPTAP, "top", str(tmp_path / "run")])
        script = f'before=$(stty -g); {top}; echo "left with $?"; [ $before = $(stty -g) ] && echo same modes; cat'
        subprocess.run([*server, "new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", script], check=True)
        try:
            wait_until(lambda: "finished" in screen(), "the first view")
            sink.commit([ops(1, 1, name=HOSTILE)], info_of(hung_host().status(state="interrupted"), "test", 2))
            wait_until(lambda: r"\x1b]0;owned" in screen() and "hang: " in screen(), "the next view")
            assert ("\x1b[31m" in screen("-e")) == colour
            assert "owned" not in execute([*server, "display-message", "-p", "#{pane_title}"]).stdout
            execute([*server, "send-keys", "q"])
            wait_until(lambda: "same modes" in screen(), "the end")
            assert "left with 0" in screen() and "hang: " not in screen()
        finally:
            execute([*server, "kill-server"])
            sink.close()
