import json
import os
import sys
import textwrap

import pytest

import optap
from optap.collectors.probe.compiler import CORE_VARIABLE, build_core
from support import ROOT, cli, execute, profile, python_script

pytestmark = pytest.mark.slow

MODEL = """
import collections, threading, torch
from torch import nn

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2
    @staticmethod
    def backward(context, gradient):
        return gradient.sign()  # own backward

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(8, 3)
    def forward(self, x):
        x = self.encoder(x)  # encoder
        x = x.sinh()  # sinh
        x = nn.Softplus()(Doubled.apply(x))  # made on the way
        return self.head(x)  # head
"""


def line_of(program, marker):
    with open(program[1], encoding="utf-8") as file:  # noqa: PTH123
        return next(number for number, line in enumerate(file, 1) if line.endswith(f"# {marker}\n"))


def sites(ops, name):
    chosen = ops[ops["name"] == name][["line", "module"]].astype(object)
    return set(chosen.where(chosen.notna(), None).itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    source = """
        net = Net()
        loss = net(torch.ones(2, 5, 8)).sum()
        loss.backward()
        def elsewhere():
            torch.ones(1).atan()  # thread
        thread = threading.Thread(target=elsewhere)
        thread.start(); thread.join()
        for name in "abcdef" * 3:  # each takes the address of the one before
            nn.Sequential(collections.OrderedDict({name: nn.Hardswish()}))(torch.ones(ord(name)))
    """
    program = python_script(folder, MODEL + textwrap.dedent(source), name="mödel 模型\n.py")
    return program, profile(folder, program, flags=["--stacks"]).session


def test_an_op_has_the_users_innermost_line_and_its_modules_path(run):
    program, session = run
    ops = session.ops
    assert set(ops.query("pid == tid")["file"]) == {program[1]}
    assert sites(ops, "aten::sinh") == {(line_of(program, "sinh"), "Net")}
    assert sites(ops, "aten::addmm") >= {
        (line_of(program, "encoder"), "encoder.layers.3.linear1"),
        (line_of(program, "head"), "head"),
    }
    assert sites(ops, "aten::softplus") == {(line_of(program, "made on the way"), "Net.Softplus")}
    assert sites(ops, "aten::atan") == {(line_of(program, "thread"), None)}
    assert ops.query("name == 'aten::sinh'")["input_shapes"].tolist() == ["[[2, 5, 8]]"]


def test_backward_ops_have_the_site_of_their_forward_op(run):
    program, session = run
    ops = session.ops
    for name in ("SinhBackward0", "aten::cosh", "autograd::engine::evaluate_function: SinhBackward0"):
        assert sites(ops, name) == sites(ops, "aten::sinh")
    assert sites(ops, "AddmmBackward0") == sites(ops, "aten::addmm")
    assert sites(ops, "aten::sign") == {(line_of(program, "own backward"), "Net")}


def test_a_new_module_does_not_take_the_name_of_a_freed_one(run):
    ops = run[1].ops.query("name == 'aten::hardswish'")
    assert (
        [chr(json.loads(shapes)[0][0]) for shapes in ops["input_shapes"]] == list(ops["module"]) == list("abcdef" * 3)
    )


def test_reports_by_line_and_module_account_for_every_op(run):
    program, session = run
    lines, modules = session.line_summary(), session.module_summary().set_index("module")
    assert lines["self_ns"].sum() == modules["self_ns"].sum() == session.ops["self_ns"].sum()
    inside = session.ops["module"].astype(str).str.startswith("encoder.layers.")
    assert modules.loc["encoder.layers", "total_ns"] == session.ops["self_ns"][inside].sum()
    assert f":{line_of(program, 'encoder')} " in cli("report", session.path, "--by", "line").stdout


def test_modules_roll_up_by_their_class(run):
    ops, classes = run[1].ops, run[1].module_summary(by_class=True).set_index("module_class")
    assert set(ops.query("module == 'encoder.layers.3.linear1'")["module_classes"]) == {
        "Net.TransformerEncoder.ModuleList.TransformerEncoderLayer.Linear"
    }
    assert set(ops.query("module == 'Net.Softplus'")["module_classes"]) == {"Net.Softplus"}
    counts = classes.loc[["Net", "TransformerEncoderLayer", "Linear", "Softplus"], "modules"]
    assert counts.tolist() == [1, 4, 9, 1] and classes["self_ns"].sum() == ops["self_ns"].sum()
    in_layers = ops["module"].astype(str).str.startswith("encoder.layers.")
    assert classes.loc["TransformerEncoderLayer", "total_ns"] == ops["self_ns"][in_layers].sum()


def test_a_block_has_sites_only_if_asked_and_also_without_shapes():
    import torch

    model = torch.nn.Sequential(torch.nn.Tanh())
    for stacks in (True, False):
        with optap.profile(shapes=False, stacks=stacks) as session:
            model(torch.ones(1))
        [op] = session.ops.query("name == 'aten::tanh'")[["file", "module", "input_shapes"]].astype(object).values
        assert [text for text in op if isinstance(text, str)] == [__file__, "0"] * stacks
    assert session.line_summary().empty and session.module_summary().empty


def test_compiling_is_unchanged(tmp_path):
    source = """
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        net = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend="aot_eager", fullgraph=True)
        for _ in range(3):
            loss = net(torch.ones(2, 4)).sum()  # compiled
            loss.backward()
        print(loss.item(), dict(counters["stats"]), dict(counters["frames"]), dict(counters["graph_break"]))
    """
    program = python_script(tmp_path, MODEL + textwrap.dedent(source))
    done = profile(tmp_path, program, flags=["--stacks"])
    assert done.stdout == execute(program).stdout and "'unique_graphs': 1" in done.stdout
    last = done.session.ops.query("name == 'aten::tanh'").iloc[-1]
    assert (last["file"], last["line"]) == (program[1], line_of(program, "compiled"))


@pytest.mark.parametrize("python", [sys.executable, *filter(None, os.environ.get("TEST_PYTHONS", "").split(":"))])
def test_frames_are_read_without_the_gil_on_many_threads(python):
    """TEST_PYTHONS names further interpreters to try, which need no PyTorch."""
    done = execute([python, ROOT / "tests/pytorch/reads_frames.py", ROOT], env={CORE_VARIABLE: build_core()})
    assert (done.returncode, done.stderr) == (0, "")


def test_a_torch_profiler_trace_with_stacks_fills_the_same_columns(tmp_path):
    import torch

    class Outer(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x).sinh()

    model = Outer(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    with torch.profiler.profile(with_stack=True) as profiler:
        model(torch.ones(1, 2)).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    ops, line = optap.load(tmp_path / "trace.json").ops, Outer.forward.__code__.co_firstlineno
    assert sites(ops, "aten::sinh") == sites(ops, "aten::cosh") == {(line, "Outer_0")}
    assert sites(ops, "aten::addmm") == sites(ops, "AddmmBackward0") == {(line, "Sequential_0.Linear_0")}
    assert set(ops.query("name == 'aten::addmm'")["module_classes"]) == {"Outer.Sequential.Linear"}
    assert all(file.endswith("test_stacks.py") for file in ops["file"].dropna())
