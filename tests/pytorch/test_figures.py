"""Calls, FLOPs and memory, in programs whose right figures are known."""

import json
import subprocess
import warnings

import pytest

import optap
from optap.errors import OptapWarning
from support import profile, python_script

pytestmark = pytest.mark.slow

PROGRAM = """
    import warnings
    import torch
    import torch.nn.functional as F
    from torch._subclasses import FakeTensorMode
    from torch.profiler import record_function as case
    from torch.utils._python_dispatch import TorchDispatchMode
    warnings.simplefilter("ignore")

    class PassingOn(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            return op(*arguments, **(keywords or {}))

    a, batch, wide = torch.ones(8, 8), torch.ones(50, 8, 8), torch.ones(8, 32)
    with case("autocast"), torch.autocast("cpu"):
        for _ in range(10):
            F.linear(a, a)
    with case("autocast mm"), torch.autocast("cpu"):
        torch.mm(a, a)
    with case("mode"), PassingOn(), PassingOn():
        for _ in range(10):
            torch.mm(a, a)

    coo, csr, meta = torch.eye(8).to_sparse(), torch.eye(8).to_sparse_csr(), torch.empty(8192, 8192, device="meta")
    nested, jagged = (torch.nested.nested_tensor([a, a[:3]], layout=it) for it in (torch.strided, torch.jagged))
    with case("coo"): torch.mm(coo, wide)
    with case("sparse.mm"): torch.sparse.mm(coo, wide)
    with case("csr"): csr @ wide
    with case("csr weight"): F.linear(wide.T, csr)
    with case("both sparse"): torch.mm(coo, coo)
    with case("vmap"): torch.vmap(torch.mm)(batch, batch)
    with case("vmap twice"): torch.vmap(torch.vmap(torch.mm))(batch.view(5, 10, 8, 8), batch.view(5, 10, 8, 8))
    with case("vmap of grad"): torch.vmap(torch.func.grad(lambda x: (x @ a).sum()))(batch)
    with case("grad"): torch.func.grad(lambda x: (x @ x).sum())(a)
    with case("grad of linear"): torch.func.grad(lambda x: F.linear(a, x, a[0]).sum())(a)
    with case("grad of vmap"): torch.func.grad(lambda x: torch.vmap(torch.mm)(x, batch).sum())(batch)
    with case("jvp"): torch.func.jvp(lambda x: x @ x, (a,), (a,))
    with case("nested"): F.linear(nested, a)
    with case("jagged"): F.linear(jagged, a)
    with case("meta"): (meta @ meta).relu().softmax(1), torch.randn(4096, 4096, device="meta"), a.to("meta")
    with FakeTensorMode():
        fake = torch.empty(8192, 8192)
        with case("fake"): fake @ fake + torch.ones(8192)
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    return profile(folder, python_script(folder, PROGRAM), flags=["--simulate", "H100", "--stacks"]).session


@pytest.mark.parametrize(("case", "op"), [("autocast", "aten::linear"), ("mode", "aten::mm")])
def test_an_op_inside_itself_counts_once(session, case, op):
    part = optap.load(session.path, ranges=case)
    calls = part.ops.query("name == @op and parent.isna()")
    for table in (part.op_summary(), part.op_summary(by_shape=True)):
        assert table.query("name == @op")[["calls", "total_ns", "device_ns"]].values.tolist() == [
            [10, calls["duration_ns"].sum(), part.kernels["duration_ns"].sum()]
        ]
        assert table["self_ns"].sum() == part.ops["self_ns"].sum()
    assert part.line_summary()["ops"].sum() == part.op_summary()["calls"].sum()


@pytest.mark.parametrize(
    ("case", "flops"),
    {
        "autocast": 10 * 1024,
        "mode": 10 * 1024,
        **dict.fromkeys(["coo", "sparse.mm", "csr", "csr weight"], 2 * 8 * 32),
        **dict.fromkeys(["vmap", "vmap twice"], 50 * 1024),
        **dict.fromkeys(["vmap of grad", "grad of vmap"], 2 * 50 * 1024),
        **dict.fromkeys(["grad", "jvp"], 3 * 1024),
        "grad of linear": 2 * 1024,
        **dict.fromkeys(["nested", "jagged"], 2 * 11 * 8 * 8),
        **dict.fromkeys(["meta", "fake"], 0),
    }.items(),
)
def test_products_have_their_true_flops(session, case, flops):
    with warnings.catch_warnings(action="error"):
        summary = optap.load(session.path, ranges=case).flop_summary()
    assert summary.query("kind != 'elementwise'")["flops"].sum() == flops


def test_autocast_is_costed_in_the_dtype_that_ran(session):
    part = optap.load(session.path, ranges="autocast mm")
    summary = part.flop_summary()
    assert part.kernels.query("op_name == 'aten::mm'")["input_dtypes"].str.contains("bfloat16").tolist() == [True]
    assert summary.query("kind == 'matmul'")[["dtype", "calls"]].values.tolist() == [["bfloat16", 1]]


def test_unknown_work_is_named(session):
    with pytest.warns(OptapWarning, match="1 call of aten::mm.*unknown"):
        summary = optap.load(session.path, ranges="both sparse").flop_summary()
    assert set(summary["kind"]) <= {"elementwise"}


@pytest.mark.parametrize("case", ["meta", "fake"])
def test_tensors_without_data_get_no_simulated_kernel(session, case):
    part = optap.load(session.path, ranges=case)
    assert len(part.ops) and part.kernels.empty and part.flop_summary().empty


MEMORY = """
    import os, threading, torch
    MIB = 1 << 18  # float32 elements

    weights, small = torch.ones(8 * MIB), [torch.ones(25) for _ in range(10)]
    x = weights.sin()
    x = x.cos()
    with torch.profiler.profile(profile_memory=True) as peer:
        x.repeat(32).sum()
    sizes = [event.nbytes() for event in peer.profiler.kineto_results.events() if abs(event.nbytes()) > MIB]
    assert sizes == [256 << 20, -256 << 20], sizes

    def churn():
        for size in range(1, 2000):
            torch.empty(size * 20)
    threads = [threading.Thread(target=churn) for _ in range(4)]
    [thread.start() for thread in threads]; [thread.join() for thread in threads]
    if not (child := os.fork()):
        del x
        torch.empty(MIB)
        os._exit(0)
    os.waitpid(child, 0)
    del x
    print(os.getpid(), child)
"""


def test_the_peak_of_tensor_memory_is_exact_without_steps_and_beside_torch_profiler(tmp_path):
    done = profile(tmp_path, python_script(tmp_path, MEMORY))
    session, (parent, child) = done.session, map(int, done.stdout.split())
    pools = session.memory_summary().set_index(["pid", "allocator"])
    tensors = pools.loc[parent, "pytorch"]
    assert 0 <= tensors["peak_bytes"] - ((8 + 8 + 256 << 20) + 1000) < 1000  # and a sum, or some indices
    assert tensors["top_holder"] == tensors["peak_op"] == "aten::repeat"
    heap = pools.loc[parent, "malloc"]
    assert heap["peak_bytes"] > 272 << 20 and heap["last_bytes"] < heap["peak_bytes"] - (200 << 20)
    assert pools.loc[child, "pytorch"][["peak_bytes", "peak_op"]].tolist() == [1 << 20, "aten::empty"]
    holders = session.memory_holders().query("pid == @parent and allocator == 'pytorch'").set_index("name")["bytes"]
    assert (holders["aten::repeat"], holders["aten::cos"], holders["aten::ones"]) == (256 << 20, 8 << 20, 8 << 20)
    assert set(holders.index[3:]) == {"(small or earlier blocks)"}


SHARED_MEMORY = """
    import torch
    for strategy in ("file_descriptor", "file_system"):
        torch.multiprocessing.set_sharing_strategy(strategy)
        shared = [torch.ones(1 << 20).share_memory_() for _ in range(3)]
        del shared
"""


def test_shared_tensors_count_until_they_are_freed(tmp_path):
    session = profile(tmp_path, python_script(tmp_path, SHARED_MEMORY)).session
    [(peak, last)] = session.memory_summary().query("allocator == 'pytorch'")[["peak_bytes", "last_bytes"]].values
    assert 0 <= peak - (16 << 20) < 1000 and last < 1000  # the third is copied, and so held twice


BORROWED_MEMORY = """
    import json, mmap, os, weakref, numpy as np, torch
    MIB = 1 << 20
    def array(): return np.zeros(8 * MIB, np.uint8)

    def from_numpy():
        for _ in range(3):
            owner = weakref.ref(whole := array())
            tensor = torch.from_numpy(whole)
            del whole
            assert owner() is not None and not tensor.any()
            del tensor
            assert owner() is None
    def as_tensor(): torch.as_tensor(array())
    def frombuffer(): torch.frombuffer(mmap.mmap(-1, 8 * MIB), dtype=torch.uint8)
    def from_dlpack(): torch.from_dlpack(array())
    def overlapping():
        whole = array()
        [torch.from_numpy(part) for part in (whole[: 5 * MIB], whole[3 * MIB :], whole, whole, whole[9:99], whole[:0])]
    def borrowed_back():
        own = torch.empty(8 * MIB, dtype=torch.uint8)
        [torch.from_numpy(own.numpy()[5:]), torch.from_dlpack(own[MIB:])]
    def beside_torch_profiler():
        with torch.profiler.profile(profile_memory=True) as peer:
            torch.from_numpy(array())
        assert [event.name for event in peer.events()] == ["aten::lift_fresh"]
    def workers_batches():
        list(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=lambda _: torch.ones(MIB // 2)))

    inherited, pids = torch.from_numpy(array()), {}
    for name in CASES:
        if not (pid := os.fork()):
            del inherited
            globals()[name]()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0, name
        pids[name] = pid
    print(json.dumps(pids))
"""


def test_memory_that_pytorch_did_not_allocate_counts_once_while_a_tensor_holds_it(tmp_path):
    makers = {
        **dict.fromkeys(["from_numpy", "as_tensor", "overlapping", "beside_torch_profiler"], "aten::lift_fresh"),
        **dict.fromkeys(["frombuffer", "from_dlpack", "workers_batches"], "(unattributed)"),
        "borrowed_back": "aten::empty",
    }
    done = profile(tmp_path, python_script(tmp_path, BORROWED_MEMORY.replace("CASES", str([*makers]))))
    pools = done.session.memory_summary().query("allocator == 'pytorch'").set_index("pid")
    for case, pid in json.loads(done.stdout).items():
        peak, last, maker = pools.loc[pid, ["peak_bytes", "last_bytes", "peak_op"]]
        assert 0 <= peak - (8 << 20) < 1000 and 0 <= last < 1000 and maker == makers[case], case


EARLIER_TENSORS = """
    import numpy as np, optap, torch
    layer = torch.nn.Linear(1024, 1024, bias=False)
    layer(torch.ones(1024)).sum().backward()
    others = [torch.from_numpy(np.ones(1 << 20, np.float32)), torch.ones(1 << 20).share_memory_()]
    no_more = [layer.weight[1:], others[0][1:], others[1][1:], torch.ones(9, device="meta"), torch.ones(0).to_sparse()]
    for _ in range(2):
        with optap.profile() as session:
            torch.empty(1 << 20)
            others = no_more = None
        print(*session.memory_summary().query("allocator == 'pytorch'")["peak_bytes"] // 2**20)
"""


def test_a_profile_block_counts_the_tensors_from_before_it(tmp_path):
    script = python_script(tmp_path, EARLIER_TENSORS)
    assert subprocess.run(script, capture_output=True, text=True, check=True).stdout.split() == ["20", "12"]


GRAD = """
    import torch
    from torch.func import grad
    grad(lambda x: grad(lambda y: (y @ y).sum())(x).sum())(torch.ones(13, 13))
    grad(lambda w: torch.conv2d(torch.ones(1, 1, 8, 8), w, stride=2).sum())(torch.ones(1, 1, 2, 2))
"""


@pytest.mark.filterwarnings("error")
def test_work_under_grad_is_counted_once_without_stacks(tmp_path):
    summary = profile(tmp_path, python_script(tmp_path, GRAD)).session.flop_summary()
    flops = summary.groupby("kind", observed=True)["flops"].sum()
    assert (flops["matmul"], flops["convolution"]) == (5 * 2 * 13**3, 2 * 2 * 16 * 4)
