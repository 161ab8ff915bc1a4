"""What the pages hold. test_browser.py sees to what they do."""

import html
import re
import sys

import numpy as np
import pytest

import optap
from analysis.building import Build
from optap.cli.main import optap as commands
from optap.sinks.html import page
from optap.sinks.html.report import report_page
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.status import Status
from report.made_up import HOSTILE, training
from store import sessions
from store.sessions import open_sink, ops, store
from support import sample


def run(*arguments):
    return commands.main([*map(str, arguments)], standalone_mode=False)


def sections(text):
    """The words of each section, and of the header."""
    found = re.findall(r'<(?:section id="([\w-]+)"|header)>(.*?)</(?:section|header)>', text.split("<script")[0])
    return {name or "header": " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split()) for name, body in found}


def test_a_report_has_every_section_and_marks_simulated_times(tmp_path, capsys):
    session = training(tmp_path / "run1", simulated=True).save()
    run("report", session, "--format", "html", "--steps", "1-3", "-o", tmp_path / "run1.html")
    said = sections((tmp_path / "run1.html").read_text())
    expected = "header verdict advice breakdown timeline flame-graph ops kernels ranges steps memory roofline ranks"
    assert list(said) == [*expected.split(), "devices", "integrity", "absent"]
    assert "Python. There are no stack samples." in said["absent"]
    assert said["header"].startswith("run1 simulated Only steps 1-3")
    assert "Device times are simulated, not measured." in said["header"]
    assert re.search(r"aten::mm 4096x4096 4096x4096 6 1.80 ms \S+ us bfloat16", said["ops"])
    assert "gemm aten::mm 4096x4096 4096x4096 bfloat16 6 1.80 ms" in said["kernels"]
    for message in optap.load(session, steps=[1, 2, 3]).advice()["message"]:
        assert message in said["advice"]
    assert "simulated" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.lowest
def test_a_table_has_the_headings_of_the_terminal_with_their_meanings_as_tooltips(tmp_path, capsys):
    session = training(tmp_path / "run1").load()
    run("report", session.path, "--by", "rank")
    in_terminal = re.split(r"  +", capsys.readouterr().out.splitlines()[0].strip())
    table = report_page(session.query, "run1").split('id="ranks"')[1].split("</thead>")[0]
    tooltips = {heading: html.unescape(tip) for tip, heading in re.findall(r'<button title="(.*?)">(.*?)<', table)}
    assert list(tooltips) == in_terminal
    assert tooltips["others waited for it"] == session.rank_summary().attrs["columns"]["caused_wait_ns"]


def test_an_empty_session_says_why_each_section_is_absent(tmp_path):
    open_sink(tmp_path / "session").close()
    said = sections(report_page(optap.load(tmp_path / "session").query, "empty"))
    assert list(said) == ["header", "advice", "integrity", "absent"]
    assert "Kernels. There are no kernels." in said["absent"] and "Memory. There are no memory" in said["absent"]


def test_losses_are_at_the_top_and_the_op_that_never_ended_is_named(tmp_path):
    status = Status(state="interrupted", exit_status=-9, dropped=1234, warnings=["no <CUPTI> here"])
    sink = open_sink(tmp_path / "session")
    info = SessionInfo(name="test", producers={"p": ProducerInfo(status=status)})
    sink.commit([ops(1, 1, name="stuck_op", finished=False)], info)
    sink.close()
    said = sections(report_page(optap.load(tmp_path / "session").query, "killed"))
    assert "is unfinished" in said["header"] and "1,234 records dropped" in said["header"]
    for expected in ("at least 1,234", "killed by signal 9", "stuck_op (rank 0", "no <CUPTI> here"):
        assert expected in said["integrity"]


@pytest.mark.slow
@pytest.mark.lowest
def test_a_cpu_is_not_called_idle_between_its_collectives(tmp_path):
    build = Build(tmp_path / "session")
    build.device("cpu", runtime="host")
    for at in (0, 1000):
        build.op("aten::mm", at, at + 900)
        build.kernel("gloo:all_reduce", at + 900, at + 1000, communication=True, engine="cpu")
    session = build.load()
    said = sections(report_page(session.query, "gloo"))
    assert "Device busy" not in said["header"] and "Each device's time" not in said["breakdown"]
    assert "Host Device" in said["flame-graph"] and "on the host" in session.plot.ops().layout.title.text


@pytest.mark.slow
@pytest.mark.lowest
def test_no_text_of_a_session_becomes_markup(tmp_path, monkeypatch):
    build = training(tmp_path / "session", odd_name=HOSTILE)
    build.op(HOSTILE, 0, 9, shapes=HOSTILE, dtypes=HOSTILE)
    build.op(HOSTILE, 10, 20, finished=False)
    texts = {"devices": "name vendor arch host", "ops": "file module", "kernels": "op_type group", "ranges": "name"}
    for frame, columns in texts.items():
        for row in build.rows[frame]:
            row |= dict.fromkeys(columns.split(), HOSTILE) | {"line": 1}
    status = Status(state="interrupted", command=[HOSTILE], warnings=[HOSTILE])
    monkeypatch.setattr(sessions, "FINISHED", SessionInfo(name=HOSTILE, producers={"p": ProducerInfo(status=status)}))
    session = build.load()
    for text in (report_page(session.query, HOSTILE).split('<script type="text/plain"')[0], session._repr_html_()):
        assert "&lt;img" in text and not re.search("<img|</script|<b>bold|<a href='", text)


@pytest.mark.slow
@pytest.mark.lowest
def test_a_page_that_would_be_too_large_gives_up_rows_and_says_so(tmp_path, monkeypatch):
    build, random = Build(tmp_path / "session"), np.random.default_rng(0)
    for index in range(400):
        build.op(random.bytes(2000).hex(), index * 10, index * 10 + 5)
    whole = report_page(build.load().query, "long names")
    monkeypatch.setattr(page, "MOST_BYTES", len(whole.encode()) - 1)
    cut = report_page(build.load().query, "long names")
    assert len(cut.encode()) <= page.MOST_BYTES
    assert "Shows the first 250 of 400 rows" in sections(cut)["ops"] and "Shows the first" not in sections(whole)["ops"]


@pytest.mark.slow
@pytest.mark.lowest
def test_a_page_goes_to_a_pipe_but_not_to_a_terminal(tmp_path, capsys, monkeypatch):
    session = store(tmp_path / "session", ops(1, 3))
    run("report", session, "--format", "html")
    assert capsys.readouterr().out.startswith("<!doctype html>")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with pytest.raises(optap.OptapError, match="name a file"):
        run("report", session, "--format", "html")


@pytest.mark.slow
@pytest.mark.lowest
def test_the_diff_page_has_the_verdict_and_the_gate_still_fails(tmp_path):
    a, b = training(tmp_path / "before").save(), training(tmp_path / "after", matmul_us=900).save()
    assert run("diff", a, b, "--format", "html", "--fail-above", "10", "-o", tmp_path / "diff.html") == 1
    said = sections((tmp_path / "diff.html").read_text())
    assert said["header"].startswith("before → after")
    assert "regressions above 10%" in said["header"] and "Device time +109.1% 550 us → 1.15 ms" in said["header"]
    assert "gemm kernel device slower 300 us 900 us +600 us +200%" in said["ops-and-kernels"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["kineto/h100_bert_small.json.gz", "ascend/level1"])
def test_real_traces_give_a_page_with_their_costliest_kernel(path):
    session = optap.load(sample(path))
    assert session.kernel_summary()["short_name"][0] in sections(report_page(session.query, path))["kernels"]
