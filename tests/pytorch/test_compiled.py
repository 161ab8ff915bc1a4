"""Inside torch.compile. One program runs three times on one cache: cold under optap, warm without, and warm again."""

import json
import sys
from pathlib import Path

import pytest

import optap
from optap.collectors.hijack.pytorch.compiled.reasons import break_reason, guard_reason
from support import execute, profile, python_script

pytestmark = pytest.mark.timeout(900)

PROGRAM = """
import json, os, sys, torch
from torch._dynamo.utils import counters

torch.set_num_threads(1)
torch._inductor.config.cpp.vec_isa_ok = False  # spares the probing of the compiler
torch._inductor.config.compile_threads = 1

@torch.compile
def model(x, weight):
    h = x.sin()  # sin
    h = h + 1  # add
    return h @ weight  # product

@torch.compile
def twin(x):
    return x.sin() + 2  # twin

def inner(x):
    x = x.neg()
    print(end="")  # print
    return x.abs()

@torch.compile(backend="eager")
def broken(x):
    x = inner(x + 1)
    if x.sum() > 0:  # branch
        x = x * 2
    return x

@torch.compile(backend="eager")
def looping(x):
    for _ in range(2):
        x = x * 2
        torch._dynamo.graph_break()  # loop
    return x

@torch.compile(backend="eager", dynamic=False)  # guarded
def guarded(x, key):
    return x + len(key)  # key

TRITON_STAND_IN = '''
import torch, types
kernel = types.SimpleNamespace(run=lambda x, stream: len(-x) * stream)
async_compile = types.SimpleNamespace(triton=lambda _: kernel)
triton_poi_fused_neg_0 = async_compile.triton("")
call = lambda _: triton_poi_fused_neg_0.run(torch.ones(1), stream=7)
'''

def step():
    x = torch.ones(4, 4, requires_grad=True)
    model(x, torch.ones(4, 4)).sum().backward()
    return x.grad.sum().item(), twin(torch.ones(4, 4)).sum().item(), broken(torch.ones(2)).sum().item()

results = [step() for _ in range(3)]
looping(torch.ones(2))
torch._dynamo.config.recompile_limit = 3
for size, key in [(2, "hunter" + "2"), (2, "other"), (3, "other"), (4, "other")]:
    guarded(torch.ones(size), key)
if not os.fork():
    twin(torch.ones(4, 4))
    os._exit(0)
os.wait()
if sys.argv[1:]:
    import optap
    launching = torch._inductor.codecache.PyCodeCache.load(TRITON_STAND_IN)
    with optap.profile(sys.argv[1]):
        step()
        assert launching.call([]) == 7
    modules = torch._inductor.codecache.PyCodeCache.modules
    assert not any(isinstance(getattr(kernel, "__self__", 0), tuple) for m in modules for kernel in vars(m).values())
hits = counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]
print(json.dumps([hits, results, counters["stats"], counters["frames"], counters["graph_break"]]))
"""


def line_of(run, marker):
    lines = Path(run.program[1]).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each run has a file of its own, with other line numbers than those in the cache."""
    cache, runs = tmp_path_factory.mktemp("inductor"), {}
    env = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    for shift, name in enumerate(["cold", "block", "warm"]):
        folder = tmp_path_factory.mktemp(name)
        program = python_script(folder, "\n" * shift + PROGRAM)
        if name == "block":
            run = execute([*program, folder / "session"], env=env, timeout=900)
            assert run.returncode == 0, run.stderr
            run.session = optap.load(folder / "session")
        else:
            run = profile(folder, program, flags=["--stacks"] * (name == "cold"), env=env, timeout=900)
        run.program, run.cache, runs[name] = program, cache, run
    return runs


@pytest.mark.slow
def test_results_counts_and_caches_are_as_without_optap(runs):
    cold, plain, warm = (json.loads(run.stdout) for run in runs.values())
    assert cold[1:] == plain[1:] == warm[1:]
    assert (cold[0], plain[0], warm[0]) == ([0, 0], [3, 2], [3, 2])
    files = [path for path in runs["cold"].cache.rglob("*") if path.is_file() and path.suffix != ".so"]
    assert files and not any(b"hijack" in path.read_bytes() for path in files)
    assert not any(run.session.integrity.warnings or run.session.integrity.invalid for run in runs.values())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "calls"), [("cold", 3), ("block", 1), ("warm", 3)])
def test_each_kernel_has_its_calls_ops_and_current_lines(runs, name, calls):
    run = runs[name]
    kernels = run.session.fusion_summary().query("name != 'triton_poi_fused_neg_0'")
    found = {
        (row.backward, *sorted(line for _, line, _, _ in json.loads(row.lines))): (json.loads(row.ops), row.calls)
        for row in kernels.itertuples()
    }
    assert found == {
        (False, line_of(run, "sin"), line_of(run, "add")): (["add", "sin"], calls),
        (False, line_of(run, "twin")): (["add", "sin"], calls + (name != "block")),  # and once in the child
        (True, line_of(run, "sin")): (["cos", "mul"], calls),
    }
    assert set(kernels["file"]) == {run.program[1]}
    assert {"cpp_fused_add_sin_0", "cpp_fused_add_sin_0 (2)"} < set(kernels["name"])

    ops = run.session.ops.set_index("id")
    called = ops[ops["name"].isin(kernels["name"])]
    parents = ops.loc[called["parent"]]
    assert parents["name"].str.match("CompiledFunction|Torch-Compiled Region").all()
    in_children = ops.groupby("parent")["duration_ns"].sum()[parents.index]
    assert (parents["self_ns"] == parents["duration_ns"] - in_children).all()
    assert set(called["phase"][called["name"].str.contains("cos")]) == {"backward"}
    assert set(called["line"].dropna()) == (set(kernels["line"]) if name == "cold" else set())


@pytest.mark.slow
def test_a_launch_through_a_kernels_run_method_is_an_op(runs):
    session = runs["block"].session
    [launch] = session.ops.query("name == 'triton_poi_fused_neg_0'")["id"]
    assert session.ops["name"][session.ops["parent"] == launch].tolist() == ["aten::neg"]
    assert session.fusion_summary().set_index("name").loc["triton_poi_fused_neg_0", "ops"] == '["neg"]'


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cold", "block"])
def test_breaks_and_recompilations_have_their_lines_and_reasons(runs, name):
    run = runs[name]
    rows = run.session.compile_summary().query("kind not in ['compile', 'backward']")
    mismatch = "tensor x size mismatch at index 0. expected {}, actual {}".format
    assert {(row.kind, row.function, row.line, row.reason) for row in rows.itertuples()} == {
        ("graph_break", "inner", line_of(run, "print"), "Failed to trace builtin operator: print"),
        ("graph_break", "broken", line_of(run, "branch"), "Data-dependent branching"),
        ("fallback", "looping", line_of(run, "loop"), "Call to `torch._dynamo.graph_break()`; graph break in loop"),
        ("recompile", "guarded", line_of(run, "key"), "key == ***"),
        ("recompile", "guarded", line_of(run, "guarded"), mismatch(2, 3)),
        ("recompile_limit", "guarded", line_of(run, "guarded"), mismatch(3, 4)),
    }
    assert set(rows["file"]) == {run.program[1]} and set(rows["times"]) == {1}
    breaks = rows.query("kind == 'graph_break'")
    assert set(breaks["calls"]) == {3 if name == "cold" else 1} and (breaks["lost_ns"] > 0).all()
    compilations = run.session.compilations
    assert set(compilations["earlier"]) == {name == "block"} and "hunter2" not in compilations.to_csv()
    assert (
        compilations["duration_ns"].sum()
        >= run.session.ops.query("name == 'torch.compile: compiling'")["duration_ns"].sum() * 0.9
    )


@pytest.mark.slow
def test_the_lines_of_a_kernel_are_those_that_inductor_scheduled(tmp_path):
    program = [sys.executable, Path(__file__).with_name("compares_fusion.py")]
    done = execute(program, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}, timeout=900)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert len(kernels) > 10
    for kernel in kernels:
        # Inductor counts what made a view's memory among its origins, though a sum over the view does none of that.
        assert kernel["inferred"] == kernel["true"] or ("_sum_" in kernel["kernel"] and kernel["inferred"]), kernel
        assert {*kernel["inferred"]} <= {*kernel["true"]} >= {*kernel["listed"]} != set(), kernel


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("0/0: step == 3   # x + step  # train.py:7 in f", "step == 3"),
        ("0/0: 2 <= x.size()[0] <= 64  # (user code shown is first use)", "2 <= x.size()[0] <= 64"),
        ("0/0: x.size()[0] == y.size()[1]", "x.size()[0] == y.size()[1]"),
        ("0/0: shape == (2, -3.5e-07)", "shape == (2, -3.5e-07)"),
        ("0/0: dtype == torch.float32", "dtype == torch.float32"),
        ("0/0: mask is None", "mask is None"),
        ("0/0: self._modules['head'].p == 0.1", "self.head.p == 0.1"),
        ("0/0: GLOBAL_STATE changed: grad_mode ", "GLOBAL_STATE changed: grad_mode"),
        ("1/0: tensor 'L['x']' dtype mismatch. expected Float", "tensor x dtype mismatch. expected Float"),
        ("0/0: tensor 'd['secret']' rank mismatch. expected 1", "tensor d[***] rank mismatch. expected 1"),
        ('0/0: key == "it\'s # secret"  # f(key)', "key == ***"),
        ("0/0: key == b'secret\\' secret'", "key == ***"),
        ("0/0: key == \"G['secret']\"", "key == ***"),
        ("0/0: config == Config(password=secret)", "config == ***"),
        ("0/0: account == 4111111111111111", "account == ***"),
        ("0/0: KeyError on cache['secret']", "KeyError on cache[***]"),
        ("0/0: ___check_obj_id(G['hook'], 140335), type=<Hook secret>", "hook is another object"),
        ("0/0: ___check_type_id(x, 94000000000), type=<class 'int'>", "x has another type"),
    ],
)
def test_a_guard_keeps_only_plain_values(message, reason):
    assert guard_reason(message) == reason


def test_a_break_keeps_no_value():
    assert break_reason("Unsupported call\n  Explanation: No method `append` of 'secret'") == "Unsupported call: append"
    assert (
        break_reason("call_function BuiltinVariable(print) [ConstantVariable(secret)]")
        == "call_function BuiltinVariable"
    )
