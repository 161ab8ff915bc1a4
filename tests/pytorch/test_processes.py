import json
import signal
import sys
from collections import Counter

import pytest

from support import execute, profile, python_script

pytestmark = pytest.mark.slow


def test_loader_workers_and_exec(tmp_path):
    program = python_script(
        tmp_path,
        """
        import json, os, sys, threading, torch

        class Work(torch.utils.data.Dataset):
            def __init__(self, op):
                self.op = op
            def __len__(self):
                return 2
            def __getitem__(self, index):
                for _ in range(100):
                    getattr(torch, self.op)(torch.ones(1))
                return json.dumps([f"aten::{self.op}", os.getpid(), threading.get_native_id()])

        if __name__ == "__main__":
            if sys.argv[1:]:
                print(Work("asin")[0])
                sys.exit()
            print(Work("sinh")[0])  # a name the forked workers must define again for themselves
            for method, op in (("fork", "sinh"), ("fork", "cosh"), ("spawn", "tanh")):
                loader = torch.utils.data.DataLoader(Work(op), None, num_workers=2, multiprocessing_context=method)
                with torch.profiler.record_function("open across the fork"):
                    print(*loader, sep="\\n", flush=True)
            os.execv(sys.executable, [sys.executable, __file__, "again"])
        """,
    )
    done = profile(tmp_path, program)
    expected = {tuple(json.loads(line)): 100 for line in done.stdout.splitlines()}
    ops = done.session.ops
    counted = ops[ops["name"].isin({name for name, _, _ in expected})]
    assert len(expected) == 8
    assert Counter(zip(counted["name"], counted["pid"], counted["tid"], strict=True)) == expected
    assert ops["id"].is_unique
    assert len(done.session.ranges.query("name == 'open across the fork'")) == 3
    batches = done.session.ranges.query("name == 'DataLoader worker: batch'")
    assert len(batches) == batches["pid"].nunique() == 6 and batches["finished"].all()
    assert len(done.session.devices) == 1
    assert done.session.integrity.finished and not done.session.integrity.dropped


def test_a_workers_error_keeps_its_type_and_traceback(tmp_path):
    source = """
        import dataclasses, torch

        @dataclasses.dataclass(frozen=True)
        class BadBatch(Exception):
            why: str

        def refuse(batch):
            raise BadBatch("empty")

        try:
            list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=refuse))
        except BadBatch as error:
            print(error)
    """
    program = python_script(tmp_path, source)
    bare = execute(program).stdout
    assert "in fetch" in bare and profile(tmp_path, program).stdout == bare


KILLED_INSIDE_AN_OP = """
    import os, signal, torch
    library = torch.library.Library("demo", "DEF")
    library.define("fatal(Tensor x) -> Tensor")
    library.impl("fatal", lambda x: os.kill(os.getpid(), signal.SIGKILL), "CPU")
    x = torch.ones(3)
    for _ in range(1000):
        torch.sinh(x)
    with torch.profiler.record_function("last words"):
        torch.ops.demo.fatal(x)
"""


@pytest.mark.parametrize("through_a_shell", [False, True])
def test_sigkill_leaves_every_finished_op_and_names_the_open_one(tmp_path, through_a_shell):
    program = python_script(tmp_path, KILLED_INSIDE_AN_OP)
    if through_a_shell:
        done = profile(tmp_path, ["sh", "-c", '"$@" || true', "sh", *program])
    else:
        done = profile(tmp_path, program, status=-signal.SIGKILL)
    session = done.session
    assert session.ops.query("name == 'aten::sinh'")["finished"].tolist() == [True] * 1000
    assert not session.integrity.finished
    assert session.integrity.open_ops[["name", "input_shapes", "finished"]].values.tolist() == [
        ["demo::fatal", "[[3]]", False]
    ]
    assert session.ranges[["name", "finished"]].values.tolist() == [["last words", False]]
    assert "never ended: demo::fatal" in done.stderr


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_a_program_that_exits_at_once_loses_nothing(tmp_path, ending):
    source = f"import os, torch; x = torch.ones(1); [torch.sinh(x) for _ in range(50)]; {ending}"
    session = profile(tmp_path, [sys.executable, "-c", source], flags=["--no-shapes"], env={"SLURM_PROCID": 5}).session
    assert (session.ops["name"] == "aten::sinh").sum() == 50
    assert session.integrity.finished
    assert session.ops["input_shapes"].isna().all()
    assert set(session.ops["rank_id"]) == {5}


def test_an_optimizer_that_outlives_the_modules_goes_quietly(tmp_path):
    source = """
        import ctypes, sys, torch
        torch.kept = torch.optim.SGD([torch.zeros(1)], lr=1)
        leaked = [sys.modules.copy(), sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))  # as a C extension might
    """
    assert "Exception ignored" not in profile(tmp_path, python_script(tmp_path, source, quick_exit=False)).stderr


@pytest.mark.parametrize(
    ("variables", "rank"),
    [({"OMPI_COMM_WORLD_RANK": 3, "SLURM_PROCID": 0}, 3), ({"PMI_RANK": 4}, 4), ({"RANK": "x", "SLURM_PROCID": 2}, 2)],
)
def test_the_rank_comes_from_the_innermost_launcher(tmp_path, emit, variables, rank):
    assert list(profile(tmp_path, [emit, "ops=1"], env=variables).session.ops["rank_id"]) == [rank]


def test_torchrun_ranks_and_their_collectives(tmp_path):
    _, script = python_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        side = dist.new_group([0, 1])
        dist.all_reduce(torch.ones(256))
        dist.broadcast(torch.ones(10, dtype=torch.int64), 0, group=side)
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(3), 1 - dist.get_rank())
        pending = [dist.all_reduce(torch.ones(size), async_op=True) for size in (1, 2, 3)]
        [work.wait() for work in pending]
        dist.all_gather([torch.ones(5), torch.ones(5)], torch.ones(5))
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    session = profile(tmp_path, [*launcher, *loopback, script], env={"GLOO_SOCKET_IFNAME": "lo"}).session
    assert sorted(session.devices["rank_id"]) == [0, 1]
    for rank, tasks in session.kernels.groupby("rank_id"):
        assert tasks["communication"].all() and set(tasks["engine"]) == {"cpu"}
        assert set(tasks["op"]) <= set(session.ops.query(f"rank_id == {rank}")["id"])
        collectives = tasks.dropna(subset="sequence").sort_values(["group", "sequence"])
        assert collectives[["group", "sequence", "name", "bytes"]].values.tolist() == [
            ["0", 0, "gloo:all_reduce", 1024],
            ["0", 1, "gloo:all_reduce", 4],
            ["0", 2, "gloo:all_reduce", 8],
            ["0", 3, "gloo:all_reduce", 12],
            ["0", 4, "gloo:all_gather", 20],
            ["0", 5, "gloo:barrier", 0],
            ["1", 0, "gloo:broadcast", 80],
        ]
        assert tasks[tasks["sequence"].isna()][["name", "bytes"]].values.tolist() == [
            [["gloo:send", "gloo:recv"][rank], 12]
        ]
    assert session.kernels["rank_id"].nunique() == 2


def test_spawned_ranks_are_told_apart_and_a_worker_ended_at_exit_is_no_crash(tmp_path):
    source = """
        import sys, time, torch, torch.distributed as dist
        library = torch.library.Library("demo", "DEF")
        library.define("prefetch(Tensor x) -> ()")

        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                library.impl("prefetch", lambda x: (prefetching.set(), time.sleep(200)) and None, "CPU")
                yield 1
                torch.ops.demo.prefetch(torch.ones(1))

        def rank_main(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[0]}.store", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
            prefetching = torch.multiprocessing.Event()
            batches = iter(torch.utils.data.DataLoader(Endless(), num_workers=1, persistent_workers=True))
            next(batches)
            prefetching.wait()
    """
    session = profile(tmp_path, python_script(tmp_path, source), env={"GLOO_SOCKET_IFNAME": "lo"}).session
    assert sorted(session.kernels["rank_id"]) == [0, 1] and session.kernels["device"].nunique() == 2
    assert list(session.integrity.open_ops["name"]) == ["demo::prefetch"]
    assert session.integrity.finished
