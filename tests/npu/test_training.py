"""A real `model.npu()` training loop under `optap run --simulate`."""

import json
import shutil

import pytest

from npu.real_wheel import CHIP, record, wheel_folder, with_aten_ops, with_wheel
from support import profile, python_script

pytestmark = pytest.mark.slow

STEPS = 10
TRAINING = f"""
import copy, json, torch
from torch import nn

torch.manual_seed(0)
layers = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Flatten(), nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 4)
model, tokens, labels = nn.Sequential(*layers), torch.randint(20, (8, 4)), torch.randint(4, (8,))

def train(model, move):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range({STEPS}):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(move(tokens)), move(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses

print(json.dumps(train(copy.deepcopy(model).npu(), lambda batch: batch.pin_memory().npu(non_blocking=True))))
"""


def assert_every_task_has_its_op(kernels, transfers, ops):
    kernels, transfers = with_aten_ops(kernels, ops), with_aten_ops(transfers, ops)
    assert (kernels["op_name"].astype(str) == "aclnn" + kernels["name"].astype(str)).all()
    assert sorted(ops["id"][ops["name"].astype(str).str.startswith("aclnn")]) == sorted(kernels["op"])

    forward, backward = kernels[kernels["name"] == "Addmm"], kernels[kernels["name"] == "Mm"]
    assert forward.sort_values("start_ns")["shape"].tolist() == [[32], [4]] * STEPS
    assert (set(forward["aten"]), set(backward["aten"]), len(backward)) == ({"aten::addmm"}, {"aten::mm"}, 4 * STEPS)
    assert set(forward["tid"]).isdisjoint(backward["tid"])  # autograd has a thread for the device

    batches = transfers[transfers["op_name"] == "acl_memcpy_host_to_device"].sort_values("start_ns")
    assert list(zip(batches["shape"], batches["bytes"], strict=True)) == [([8, 4], 256), ([8], 64)] * STEPS


def test_it_learns_as_the_cpu_does_and_every_kernel_has_its_op(tmp_path):
    program = python_script(tmp_path, TRAINING + "print(json.dumps(train(model, lambda batch: batch)))")
    done = profile(tmp_path, program, flags=["--simulate", CHIP], env=with_wheel())
    on_npu, on_cpu = map(json.loads, done.stdout.splitlines())
    assert on_npu == pytest.approx(on_cpu, abs=1e-4) and on_npu[-1] < on_npu[0] / 2

    session = done.session
    assert_every_task_has_its_op(session.kernels, session.transfers, session.ops)
    assert set(session.kernels["timing"]) == {"simulated"} and session.kernels["device"].nunique() == 1
    launches = session.runtime_calls.set_index("id").loc[session.kernels["call"]]
    assert launches["op"].tolist() == session.kernels["op"].tolist()
    assert set(launches["tid"]).isdisjoint(session.ops["tid"])  # so the queue was in use


@pytest.mark.parametrize(
    "setting", [{"TASK_QUEUE_ENABLE": 0}, {"TASK_QUEUE_ENABLE": 2}, {"ASCEND_LAUNCH_BLOCKING": 1}], ids=str
)
def test_the_queues_other_modes(tmp_path, setting):
    recording = record(tmp_path, TRAINING, **setting)
    assert_every_task_has_its_op(*map(recording.frame, ("kernels", "transfers", "ops")))


ALLOCATING = """
    kept = torch.ones(1000, device="npu")
    for _ in range(3):
        torch.ones(1 << 20, device="npu").sum().item()
    print(torch.npu.max_memory_allocated(), torch.npu.memory_allocated(), torch.npu.memory_reserved())
    kept.add_(1)
"""


def assert_memory_has_the_allocators_own_peak(recording):
    peak, level, reserved = map(int, recording.done.stdout.split())
    memory = recording.frame("memory").sort_values("start_ns")
    samples = memory[(memory["allocator"] == "pytorch") & memory["device"].isin(recording.rows("kernels", "device"))]
    assert (samples["bytes"].max(), samples["reserved_bytes"].max()) == (peak, reserved) and peak > 4 << 20 > level


def test_memory_when_torch_npu_is_imported_by_name(tmp_path):
    recording = record(tmp_path, "import torch_npu", ALLOCATING, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert_memory_has_the_allocators_own_peak(recording)
    assert all("aten::" in stack for stack in recording.rows("kernels", "op_stack"))


def test_a_release_with_an_allocator_of_its_own_and_a_queue_that_cannot_be_hooked(tmp_path):
    """The same wheel, with one header that seems to be an older release's, and another a later one's."""
    wheel = shutil.copytree(wheel_folder(), tmp_path / "wheel")
    headers = wheel / "torch_npu/include/torch_npu/csrc/core/npu"
    (queue := headers / "NPUQueue.h").write_text(queue.read_text().replace("read_idx", "renamed"))
    allocator = headers / "NPUCachingAllocator.h"
    allocator.write_text(allocator.read_text().replace("public c10::DeviceAllocator", "public ::c10::DeviceAllocator"))
    source = ALLOCATING + '    assert "liboptap-npu-allocator" in open("/proc/self/maps").read()'
    recording = record(tmp_path, source, may_warn="task queue have no PyTorch op", PYTHONPATH=wheel)
    assert_memory_has_the_allocators_own_peak(recording)
    assert len(recording.warnings) == 1 and ("ReduceSum", "aclnnReduceSum") in recording.rows(
        "kernels", "name", "op_name"
    )
