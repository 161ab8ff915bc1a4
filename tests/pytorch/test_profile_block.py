import asyncio
import gc
import os
import sys

import pytest

import optap
from support import execute, profile, python_script, wait_until


def count(session, name):
    return int((session.ops["name"] == name).sum())


async def test_blocks_record_only_themselves_inside_a_running_event_loop(tmp_path):
    import torch

    x, environment = torch.ones(3), dict(os.environ)
    with optap.profile() as first:
        with pytest.raises(optap.OptapError, match="after its"):
            first.op_summary()
        for _ in range(4):
            with optap.range("forward \udcff\0"):
                torch.sinh(x)
                await asyncio.sleep(0)
            optap.step()
    torch.sinh(x)
    with pytest.raises(ZeroDivisionError), optap.profile(tmp_path, shapes=False) as second:
        torch.cosh(x)
        _ = 1 / 0

    assert first.ops[["name", "input_shapes"]].values.tolist() == [["aten::sinh", "[[3]]"]] * 4
    assert list(first.ranges["name"]) == ["forward \\xff\0"] * 4
    assert list(first.steps["step"]) == [0, 1, 2, 3]
    assert list(second.ops["name"]) == list(optap.load(tmp_path).ops["name"]) == ["aten::cosh"]
    assert second.ops["input_shapes"].isna().all()
    assert first.integrity.finished and second.integrity.finished
    assert dict(os.environ) == environment

    temporary = first.path
    del first
    gc.collect()
    assert not temporary.exists()


def test_a_used_output_folder_is_refused_before_the_block_runs(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(optap.OptapError, match="is not empty"), optap.profile(tmp_path):
        pytest.fail("the block ran")


@pytest.mark.slow
def test_under_optap_run_a_block_joins_that_session(tmp_path):
    source = """
        import optap, torch
        x = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([x])
        torch.sinh(x)
        with optap.profile() as block:
            for _ in range(3):
                torch.cosh(x)
                optimizer.step(); optimizer.step()
                optap.step()
        torch.sinh(x)
        print(list(block.ops["name"]), len(block.steps))
    """
    done = profile(tmp_path, python_script(tmp_path, source))
    assert done.stdout == f"{['aten::cosh'] * 3} 3\n"
    assert (count(done.session, "aten::sinh"), count(done.session, "aten::cosh")) == (2, 3)
    assert done.session.steps[["step", "source"]].values.tolist() == [[step, "explicit"] for step in range(3)]


@pytest.mark.slow
def test_a_block_sees_a_late_import_and_its_children_and_outlives_a_crash(tmp_path):
    source = f"""
        import os, optap
        with optap.profile({str(tmp_path / "session")!r}):
            import torch
            torch.sinh(torch.ones(1))
            if os.fork() == 0:
                torch.cosh(torch.ones(1))
                os._exit(0)
            os.wait()
            os.kill(os.getpid(), 9)
    """
    assert execute(python_script(tmp_path, source)).returncode == -9
    wait_until(lambda: '"interrupted"' in (tmp_path / "session/session.json").read_text(), "the session to close")
    session = optap.load(tmp_path / "session")
    assert (count(session, "aten::sinh"), count(session, "aten::cosh"), session.ops["pid"].nunique()) == (1, 1, 2)
    assert not session.integrity.finished


def test_markers_do_nothing_and_load_nothing_outside_a_session():
    source = "import optap, sys\nwith optap.range('x'): optap.step()\nprint({'numpy', 'pandas'} & set(sys.modules))"
    assert execute([sys.executable, "-c", source]).stdout == "set()\n"


@pytest.mark.slow
def test_markers_leave_a_compiled_graph_whole_and_time_a_coroutine_to_its_end(tmp_path):
    source = """
        import asyncio, optap, torch

        @torch.compile(fullgraph=True, backend="eager")
        def compiled(x):
            with optap.range("compiled away"):
                x = x.sin()
            optap.step()
            return x

        @optap.range("coroutine")
        async def coroutine():
            await asyncio.sleep(0)
            with optap.range("inside"):
                compiled(torch.ones(1))

        asyncio.run(coroutine())
    """
    ranges = profile(tmp_path, python_script(tmp_path, source)).session.ranges
    outer, inner = ranges.query("name in ['coroutine', 'inside', 'compiled away']").itertuples()
    assert (outer.name, inner.name) == ("coroutine", "inside") and outer.duration_ns > inner.duration_ns
    [compiling] = ranges.query("name == 'torch.compile: compiling'").itertuples()
    assert compiling.finished and 0 < compiling.start_ns - inner.start_ns < inner.duration_ns - compiling.duration_ns


@pytest.mark.slow
def test_a_block_says_what_it_missed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('chatty')")
    source = """
        import gc, multiprocessing, optap, psutil, signal, sys
        sys.argv.append("x" * 200_000)
        with optap.profile():
            with optap.profile() as inner, optap.range("kept"):
                pass
        gc.collect()
        print(list(inner.ranges["name"]))
        multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True).start()
        with optap.profile():
            [child.kill() for child in psutil.Process().children() if "optap.recording.helper" in child.cmdline()]
    """
    done = execute(python_script(tmp_path, source), env={"PYTHONPATH": tmp_path})
    assert (done.returncode, done.stdout) == (0, "chatty\n['kept']\n"), done.stderr
    assert "the session is unfinished" in done.stderr and "1 child process started before" in done.stderr
