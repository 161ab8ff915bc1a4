import pytest

from capture.pausing import run_paused

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = """
        import threading, torch, optap
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        def train(steps):
            for _ in range(steps):
                weight.sinh().sum().backward()
                optimizer.step()

        library = torch.library.Library("demo", "DEF")
        library.define("switching(Tensor x, bool on) -> Tensor")
        library.impl("switching", lambda x, on: (x.asin(), switch(on), x.acos())[-1], "CPU")

        # How many callbacks PyTorch would run for an op.
        def observed():
            aten = ctypes.CDLL(os.path.join(torch.__path__[0], "lib/libtorch_cpu.so"))
            ask = aten._ZN2at16getStepCallbacksENS_11RecordScopeE
            class Callbacks(ctypes.Structure):
                _fields_ = [("first", ctypes.c_void_p), ("count", ctypes.c_uint32), ("rest", ctypes.c_char * 512)]
            ask.restype = Callbacks
            return ask(0).count

        def spin():
            while spinning:
                torch.ones(2).tanh()
                time.sleep(0.001)
        spinning, spinner = True, threading.Thread(target=spin, daemon=True)
        asked = torch.multiprocessing.Event()
        if os.fork() == 0:
            torch.ones(1).atan()
            asked.wait(); wait_for(True)
            torch.ones(1).erf()
            os._exit(0)

        spinner.start()
        x = torch.zeros(1)
        print(observed())
        train(3)
        with optap.range("begun in a pause"):
            torch.ops.demo.switching(x, True)
        print(observed())
        asked.set(); os.wait()
        train(3)
        with optap.range("ended in a pause"):
            torch.ops.demo.switching(x, False)
        until(lambda: not observed())
        train(4)
        switch(True)
        train(2)
        spinning = False
        spinner.join()
    """
    return run_paused(tmp_path_factory.mktemp("paused"), source)


def test_pytorch_has_no_callback_for_ops_while_paused(run):
    assert run[1] == ["0", "1"]


def test_only_whole_steps_are_kept_under_their_true_numbers(run):
    session, _ = run
    assert list(session.steps["step"]) == [4, 5, 11]
    assert (session.ops["name"] == "aten::sinh").sum() == 5
    assert session.step_summary()["ops"].all()


def test_an_op_that_spans_the_edge_of_a_window(run):
    ops, ranges = run[0].ops.set_index("name"), run[0].ranges
    [closing] = ops.loc[["demo::switching"], "id"]
    assert ops.loc[["aten::asin"], "parent"].tolist() == [closing]
    assert ops.loc[["aten::acos"], "parent"].isna().tolist() == [True]
    assert ranges.query("name.str.endswith('pause')")[["name", "finished"]].values.tolist() == [
        ["ended in a pause", True]
    ]


def test_a_process_forked_in_a_pause_follows(run):
    ops = run[0].ops
    assert list(ops[ops["name"].isin(["aten::atan", "aten::erf"])]["name"]) == ["aten::erf"]


def test_the_session_notes_its_windows(run):
    session, _ = run
    first, second = session.windows.itertuples()
    starts = session.ops.query("name == 'aten::sinh'")["start_ns"]
    for window, count in ((first, 3), (second, 2)):
        assert starts.between(window.start_ns, window.start_ns + window.duration_ns).sum() == count
    assert not session.integrity.warnings


def test_collectives_match_when_the_ranks_windows_begin_at_different_ones(tmp_path):
    source = """
        import torch, torch.distributed as dist, optap
        def rank_main(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[0]}.store", rank=rank, world_size=2)
            early = [dist.all_reduce(torch.ones(1), async_op=True)] if rank else []
            if rank:
                switch(True)
            wait_for(True)
            (early or [dist.all_reduce(torch.ones(1), async_op=True)])[0].wait()
            for _ in range(3):
                optap.step()
                dist.all_reduce(torch.ones(2))
            dist.destroy_process_group()
        torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
    """
    session, _ = run_paused(tmp_path, source, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert session.kernels["sequence"].isna().all()
    assert session.rank_summary()[["collectives", "matched"]].values.tolist() == [[4, 2], [3, 2]]
    assert sorted(session.windows["rank_id"]) == [0, 1]
