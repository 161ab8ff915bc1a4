"""torch_npu's real caching allocator, above the simulated runtime."""

import pytest

from analysis.building import rows
from npu.real_wheel import CHIP, with_wheel
from support import profile, python_script

pytestmark = pytest.mark.slow

LEAKY = """import torch
model, x = torch.nn.Linear(256, 256).npu(), torch.ones(512, 256, device="npu")
optimizer, kept = torch.optim.AdamW(model.parameters()), []
for _ in range(20):
    optimizer.zero_grad()
    y = model(x)
    y.sum().backward()
    optimizer.step()
    kept += [y.detach(), model.weight.grad]
torch.empty(1 << 38, device="npu")
"""


def test_a_leak_in_forward_and_on_autograds_thread_and_then_a_failure(tmp_path):
    program = python_script(tmp_path, LEAKY)
    done = profile(tmp_path, program, flags=["--simulate", CHIP], env=with_wheel(), status=1, cwd=tmp_path)
    lines = done.session.memory_lines().dropna(subset="step_growth_bytes")
    assert rows(lines, "line", "step_growth_bytes") == [
        (6, pytest.approx(512 << 10, rel=0.01)),
        (7, pytest.approx(256 << 10, rel=0.01)),
    ]
    [(line, asked, in_use)] = rows(done.session.out_of_memory(), "line", "bytes", "allocated_bytes")
    holders = done.session.out_of_memory_holders()
    assert (line, asked) == (10, pytest.approx(1 << 40)) and holders["bytes"].sum() == in_use
    assert rows(holders, "line", "blocks")[0] == (6, 20)
    assert "Device memory grows by 768 KiB a step" in list(done.session.advice()["message"])
    assert "out of memory on NPU 0: aten::empty at program.py:10 asked for 1.00 TiB" in done.stderr
