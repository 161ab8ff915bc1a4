import itertools
import json
import os
import sys

import pytest

from sampling.sampled import HERE, every_python, line_of, python_of, sampled
from support import execute, need_program, python_script, wait_until

SCENES = HERE / "scenes.py"
BLOCKED = {
    **{kind: kind for kind in ("sleep", "lock", "pipe", "socket", "poll", "child")},
    **dict.fromkeys(("unicode", "deep", "method", "coroutine"), "sleep"),
    "queue": "lock",
    "main": "pipe",
}


def at(marker):
    return {"file": str(SCENES), "line": line_of(SCENES, marker)}


def check_scenes(command, *, has_gil=True, has_qualified_names=True):
    with sampled([*command, SCENES]) as run:
        pid = int(run.program.stdout.readline())
        rows = {name: run.wait_for(**at(name), state="blocked", blocked_in=kind) for name, kind in BLOCKED.items()}
        run.wait_for(**at("native"), state="running", holds_gil=False)
        run.wait_for(**at("generator"), state="running", holds_gil=has_gil)
        if has_gil:
            run.wait_for(**at("generator"), state="gil", holds_gil=False, blocked_in=None)
        run.finish()
    assert (run.warnings, run.dropped) == ([], 0)
    assert {row["pid"] for row in run.rows} == {pid} == {rows["main"]["tid"]}
    assert len({row["tid"] for row in rows.values()}) == len(rows)
    assert not any(row["holds_gil"] for row in rows.values())
    assert "secret value" not in json.dumps(run.rows)

    assert rows["main"]["python_stack"] == [[str(SCENES), at("main")["line"], "<module>"]]
    assert rows["unicode"]["function"] == "größe_模"
    assert rows["method"]["function"] == "Thing." * has_qualified_names + "__post_init__"
    assert [file for file, *_ in rows["method"]["python_stack"][-3:]] == [str(SCENES), "<string>", str(SCENES)]
    assert [str(SCENES), at("event loop")["line"], "awaits"] in rows["coroutine"]["python_stack"]
    assert rows["queue"]["library_file"].endswith("/threading.py") and rows["sleep"]["library_file"] is None
    deep = [function for *_, function in rows["deep"]["python_stack"]]
    assert deep[0].endswith("_bootstrap") and deep[63:] == ["deep", "(frames left out)", *["deep"] * 192]
    for row in run.having(**at("generator")):
        assert row["python_stack"][0][2].endswith("_bootstrap") and row["python_stack"][-3][1] == at("consumer")["line"]

    by_thread = sorted(run.rows, key=lambda row: (row["tid"], row["start_ns"]))
    for one, other in itertools.pairwise(by_thread):
        if one["tid"] == other["tid"]:
            end_ns = one["start_ns"] + one["duration_ns"]
            assert end_ns == other["start_ns"] if one["tid"] == rows["lock"]["tid"] else end_ns <= other["start_ns"]


def test_each_thread_has_its_line_and_what_it_waits_for():
    check_scenes([sys.executable])


@every_python
def test_every_version_is_read(version):
    check_scenes([python_of(version)], has_gil=version != "3.14t", has_qualified_names=version not in ("3.9", "3.10"))


@pytest.mark.slow
def test_a_static_python_is_read():
    python = "/usr/bin/python3" if os.access("/usr/bin/python3", os.X_OK) else need_program("python3")
    is_new = execute([python, "-c", "import sys; sys.exit(sys.version_info >= (3, 11))"]).returncode
    check_scenes([python], has_qualified_names=is_new)


@pytest.mark.slow
def test_threads_in_a_pid_namespace_have_the_numbers_that_they_know():
    unshare = [need_program("unshare"), "--map-root-user", "--pid", "--fork", "--kill-child"]
    if execute([*unshare, "true"]).returncode:
        pytest.skip("this system allows no pid namespace")
    check_scenes([*unshare, sys.executable])


@every_python
def test_code_at_the_address_of_freed_code_is_not_taken_for_it(tmp_path, version):
    source = """
        import json, time
        spans = []
        for number in range(1000, 1060):
            text = "\\n" * (number % 7) + f"def f{number}():\\n  sleep(0.01)\\nf{number}()"
            names, began_ns = {"sleep": time.sleep}, time.time_ns()
            exec(compile(text, f"/made/{number}.py", "exec"), names)
            names.clear()
            spans.append((began_ns, time.time_ns()))
        print(json.dumps(spans))
    """
    with sampled([python_of(version), python_script(tmp_path, source)[1]], sample_rate=500) as run:
        spans = json.loads(run.finish())
    rows = [row for row in run.having(blocked_in="sleep") if row["function"].startswith("f1")]
    assert len({row["function"] for row in rows}) > 10
    for row in rows:
        number = int(row["function"][1:])
        assert (row["file"], row["line"]) == (f"/made/{number}.py", number % 7 + 2)
        began_ns, ended_ns = spans[number - 1000]
        assert row["start_ns"] < ended_ns + 10**6 and began_ns - 10**6 < row["start_ns"] + row["duration_ns"]


@every_python
def test_stacks_that_change_while_they_are_read_keep_their_outer_end(tmp_path, version):
    source = """
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        while True:
            fibonacci(12)
    """
    with sampled([python_of(version), python_script(tmp_path, source)[1]], sample_rate=2000) as run:
        wait_until(lambda: run.collect() or len(run.having(function="fibonacci")) > 200, "enough samples")
    roots = [row["python_stack"][0][2] for row in run.having(function="fibonacci")]
    assert roots.count("<module>") >= 0.98 * len(roots)


@pytest.mark.slow
def test_a_caller_that_is_overwritten_while_it_is_read_does_not_end_the_stack(tmp_path):
    source = """
        import logging
        logging.basicConfig(filename="/dev/null")
        while True:
            logging.warning("step %d", 1)
    """
    with sampled([python_of("3.11"), python_script(tmp_path, source)[1]], sample_rate=1000) as run:
        wait_until(lambda: run.collect() or len(run.rows) > 600, "enough samples")
    in_logging = [row for row in run.rows if "logging" in (row["library_file"] or "")]
    assert sum(row["file"] is None for row in in_logging) <= len(in_logging) // 100


@pytest.mark.slow
def test_hundreds_of_threads_are_all_followed(tmp_path):
    source = """
        import sys, threading, time
        for _ in range(400):
            threading.Thread(target=lambda: time.sleep(3600), daemon=True).start()
        sys.stdin.read()
    """
    with sampled(python_script(tmp_path, source)) as run:
        wait_until(lambda: run.collect() or len({row["tid"] for row in run.having(blocked_in="sleep")}) == 400, "all")


@pytest.mark.slow
def test_the_gil_is_told_from_a_lock_where_system_calls_may_not_be_read(tmp_path):
    """As under Yama. Here optap lacks the right to trace, and the program makes itself undumpable."""
    source = f"""
        import sys
        from sampling.sampled import line_of, sampled
        hidden = "import ctypes, runpy; ctypes.CDLL(None).prctl(4, 0); runpy.run_path({str(SCENES)!r})"
        with sampled([sys.executable, "-c", hidden]) as run:
            run.wait_for(line=line_of({str(SCENES)!r}, "generator"), state="gil")
            run.wait_for(line=line_of({str(SCENES)!r}, "generator"), state="running", holds_gil=True)
            run.wait_for(line=line_of({str(SCENES)!r}, "lock"), state="blocked", blocked_in=None)
    """
    powerless = [need_program("setpriv"), "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    done = execute([*powerless, *python_script(tmp_path, source)], env={"PYTHONPATH": HERE.parent})
    assert done.returncode == 0, done.stderr
