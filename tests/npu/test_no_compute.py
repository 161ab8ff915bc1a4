"""A real torch_npu script with operators that the simulated library lacks, as one rank of many."""

import pytest

from npu.real_wheel import CHIP, with_wheel
from support import profile, python_script

pytestmark = pytest.mark.slow

TRAINING = """
    import torch, torch_npu
    from torch import distributed, nn
    from torch.nn import functional

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.mixed, self.head = nn.Conv2d(3, 1024, 16, 16), nn.Linear(1024, 3072), nn.Linear(2048, 9)

        def forward(self, images):
            tokens = self.patches(images).flatten(2).transpose(1, 2)
            parts = (part.unflatten(-1, (16, 64)).transpose(1, 2) for part in self.mixed(tokens).chunk(3, -1))
            attended = functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)
            return self.head(torch.cat([functional.dropout(attended), tokens], -1).mean(1))

    distributed.init_process_group("hccl")
    model = nn.parallel.DistributedDataParallel(Model().npu(), device_ids=[0])
    optimizer, images = torch.optim.AdamW(model.parameters()), torch.randn(4096, 3, 224, 224, device="npu")
    ballast = torch.ones(64 << 30, dtype=torch.uint8, device="npu")
    for _ in range(3):
        with torch.autocast("npu", torch.bfloat16):
            loss = model(images).sum()
        loss.backward()
        optimizer.step()
        loss.item()
    torch.save(model.state_dict(), "weights.pt")
"""


def test_it_is_predicted_without_being_computed(tmp_path):
    (tmp_path / "weights.pt").write_text("trained")
    flags = ["--simulate", CHIP, "--no-compute", "--ranks", "16"]
    done = profile(tmp_path, python_script(tmp_path, TRAINING), flags=flags, env=with_wheel(), cwd=tmp_path)
    assert (tmp_path / "weights.pt").read_text() == "trained"
    assert "placeholders" in done.stderr and "predicted step" in done.stderr
    session = done.session
    assert session.integrity.warnings == []

    kernels = session.kernels.query("step == 2")
    engines = dict(zip(kernels["name"], kernels["engine"], strict=True))
    assert {engines[name] for name in ("Convolution", "FlashAttentionScore", "FlashAttentionScoreGrad")} == {"ai_core"}
    assert {"Cat", "DropoutDoMask", "hccl_all_reduce"} <= engines.keys()
    rows = session.prediction()
    assert list(rows["rank_id"]) == list(range(16)) and not rows["fits"].any()
    assert rows["step_ns"][0] == pytest.approx(kernels["duration_ns"].sum(), rel=0.25)
