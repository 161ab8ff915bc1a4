"""Planted leaks and failed allocations, under default settings."""

import pytest

import optap
from analysis.building import rows
from support import profile, python_script

pytestmark = pytest.mark.slow

KIB, MIB, STEPS = 1 << 10, 1 << 20, 60
LEAKY = f"""
import contextlib, numpy, torch, installed
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))  # model
optimizer, kept, total = torch.optim.Adam(model.parameters()), [], 0
scratch = [torch.empty(256) for _ in range(5000)]  # more at once than will ever leak
del scratch
for step in range({STEPS}):
    x = torch.randn(128, 256)
    hidden = model[:2](x)  # large
    loss = model[2](hidden).square().mean()  # loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # state
    kept += [hidden.detach(), loss]
    temporaries = [row * 2 for row in x[:40]]
    kept += [row.clone() for row in x[:20]]  # small
    kept.append(torch.from_numpy(numpy.ones(4096, "f4")))  # borrowed
    kept.append(installed.make(8192))  # library
    total = total + torch.ones(16384, requires_grad=True).sum()  # graph
    if step % 10 == 0:
        kept.append(torch.empty(1 << 18))  # rare

with torch.profiler.profile(profile_memory=True, with_stack=True) as peer:
    ballast = torch.ones(1 << 23)  # ballast
    for _ in range(2):
        with contextlib.suppress(RuntimeError):
            ballast[:, None] * ballast  # failure
peer.export_chrome_trace("trace.json")
"""


def line(mark):
    return next(number for number, text in enumerate(LEAKY.splitlines(), 1) if text.endswith(f"# {mark}"))


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaks")
    (packages := folder / "site-packages").mkdir()
    (packages / "installed.py").write_text("import torch\ndef make(count):\n    return torch.zeros(count)\n")
    return profile(folder, python_script(folder, LEAKY), env={"PYTHONPATH": packages}, cwd=folder)


@pytest.mark.lowest
def test_each_leak_has_its_line_and_size_and_nothing_else_grows(done):
    lines = done.session.memory_lines()
    growing = lines[lines["step_growth_bytes"].notna()]
    assert dict(rows(growing, "line", "step_growth_bytes")) == {
        line("large"): 128 * KIB,
        line("rare"): pytest.approx(MIB / 10, rel=0.05),
        line("graph"): 64 * KIB,
        line("library"): 32 * KIB,
        line("small"): 20 * KIB,
        line("borrowed"): 16 * KIB,
        line("loss"): 4,
    }
    held = dict(rows(lines, "line", "bytes"))
    assert held[line("small")] == pytest.approx(STEPS * 20 * KIB, rel=0.05)
    assert held[line("state")] == pytest.approx(2 * held[line("model")], rel=0.01)
    assert growing["file"].str.endswith("program.py").all()
    assert rows(lines.dropna(subset="library_file"), "line", "library_line") == [(line("library"), 3)]


@pytest.mark.lowest
def test_advice_and_the_verdict_name_the_largest(done):
    finding = done.session.advice().set_index("rule").loc["memory_growth"]
    assert finding["line"] == line("large") and "128 KiB in 1 tensor from" in finding["evidence"]
    leak, failure = done.session.explain().attrs["verdict"].partition("\nMemory")[2].splitlines()[:2]
    assert finding["message"] in leak and leak.endswith(f"program.py:{line('large')}")
    assert f"program.py:{line('failure')} asked for 256 TiB" in failure
    assert f"program.py:{line('large')}" in done.stderr.partition("memory grows")[2]


@pytest.mark.lowest
def test_holders_at_the_peak_have_lines_whatever_their_size(done):
    assert not done.session.memory_holders().duplicated(["name", "device", "pid", "allocator"]).any()
    holders = done.session.memory_holders(by_line=True).query("allocator == 'pytorch'").groupby("line")["bytes"].sum()
    assert holders[line("large")] == STEPS * 128 * KIB
    assert holders[line("small")] == pytest.approx(STEPS * 20 * KIB, rel=0.05)


@pytest.mark.lowest
def test_a_failure_that_the_program_survives(done):
    failures, holders = done.session.out_of_memory(), done.session.out_of_memory_holders()
    assert rows(failures, "name", "line", "bytes", "failures") == [("aten::mul", line("failure"), 4 << 46, 2)]
    assert rows(holders, "line", "bytes")[:2] == [(line("ballast"), 32 * MIB), (line("large"), STEPS * 128 * KIB)]
    assert holders["bytes"].sum() == failures["allocated_bytes"][0]
    ending = done.stderr.partition("optap: out of memory on CPU: ")[2]
    assert ending.startswith(f"aten::mul at program.py:{line('failure')} asked for 256 TiB")
    assert "went on" in ending and f"32.0 MiB in 1 block, allocated at program.py:{line('ballast')}" in ending


@pytest.mark.lowest
def test_the_same_failure_in_an_imported_trace(done):
    imported = optap.load(done.session.path.with_name("trace.json"))
    assert rows(imported.out_of_memory(), "name", "bytes", "allocated_bytes", "failures") == [
        ("aten::mul", 4 << 46, 32 * MIB, 2)
    ]
    assert imported.out_of_memory()["file"][0].endswith("program.py")
    assert rows(imported.out_of_memory_holders(), "bytes", "blocks") == [(32 * MIB, 1)]
    assert imported.memory_summary()["peak_bytes"].max() == 32 * MIB
    assert rows(imported.memory_lines(), "bytes") == [(32 * MIB,)]


def test_a_killed_process_leaves_its_holders(tmp_path):
    source = """import os, torch
kept = [torch.empty(1 << 20) for _ in range(100)]
last = torch.empty(1 << 25)
os.kill(os.getpid(), 9)
"""
    done = profile(tmp_path, python_script(tmp_path, source), status=-9, cwd=tmp_path)
    assert rows(done.session.memory_lines(), "line", "bytes") == [(2, 400 * MIB), (3, 128 * MIB)]
    assert "held 528 MiB of CPU tensors" in done.stderr and "100 blocks, allocated at program.py:2" in done.stderr


def test_a_limit_on_the_address_space(tmp_path):
    source = """import resource, torch
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
kept = [torch.empty(1 << 24) for _ in range(100)]
"""
    session = profile(tmp_path, python_script(tmp_path, source), status=1).session
    [(asked, in_use, at)] = rows(session.out_of_memory(), "bytes", "allocated_bytes", "line")
    assert (asked, at) == (64 * MIB, 4) and 512 * MIB <= in_use <= 1024 * MIB
    assert rows(session.out_of_memory_holders(), "line", "bytes") == [(4, in_use)]


def test_without_pythons_headers_lines_are_unknown_and_nothing_warns(tmp_path):
    source = """import sysconfig
usual = sysconfig.get_path
sysconfig.get_path = lambda name, *more, **named: "/none" if "include" in name else usual(name, *more, **named)
import torch
kept = torch.empty(1 << 20)
"""
    session = profile(tmp_path, python_script(tmp_path, source)).session
    assert rows(session.memory_lines(), "file", "bytes") == [(None, 4 * MIB)]
    assert len(session.ops) and session.integrity.warnings == []
