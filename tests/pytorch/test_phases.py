"""Each program gives its phases ops that it uses nowhere else."""

import pytest

from support import profile, python_script

PRELUDE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

class Data(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return torch.ones(2, 2, dtype=torch.float64).asinh()

model = nn.Sequential(nn.Flatten(), nn.Linear(4, 4), nn.Softplus(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
x = torch.ones(2, 4)
"""
TRAINING = {"flatten": "forward", "linear": "forward", "softplus_backward": "backward", "ones_like": "backward"}
CASES = {
    "a loader, clipping, logging and validation": (
        """
for workers in (0, 1):
    for batch in DataLoader(Data(), 2, num_workers=workers):
        optimizer.zero_grad(set_to_none=False)
        loss = model(batch.to(torch.float32)).cosh().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        loss.detach().erf().item()
    with torch.no_grad():
        for batch in DataLoader(Data(), 2):
            model(batch.float()).atan()
""",
        TRAINING
        | {"asinh": "data", "cosh": "forward", "linalg_vector_norm": "optimizer", "erf": "other", "atan": "forward"},
    ),
    "accumulation, with zero_grad before backward": (
        """
for _ in range(3):
    for batch in range(2):
        loss = model(x).cosh().sum()
        if not batch:
            optimizer.zero_grad()
        loss.backward()
    optimizer.step()
    loss.detach().erf().item()
""",
        TRAINING | {"cosh": "forward", "erf": "other", "uniform_": "other"},
    ),
    "a closure": (
        """
def closure():
    optimizer.zero_grad()
    loss = model(x).cosh().sum()
    loss.backward()
    return loss
for _ in range(3):
    optimizer.step(closure)
""",
        TRAINING | {"cosh": "forward", "mul_": "optimizer"},
    ),
    "updates by hand": (
        """
for _ in range(3):
    model(x).sum().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad.erf()
""",
        TRAINING | {"erf": "other", "sub_": "other"},
    ),
    "a checkpoint": (
        """
for reentrant in (True, False):
    checkpoint(lambda x: model(x).cosh(), x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    optimizer.step()
""",
        {"softplus": "forward backward", "sinh": "backward", "mul_": "optimizer"},
    ),
    "inference": (
        """
with torch.inference_mode():
    for _ in range(3):
        model(x).argmax().item()
""",
        {"flatten": "forward", "linear": "forward", "argmax": "forward", "uniform_": "other"},
    ),
    "DDP": (
        """
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
wrapped = nn.parallel.DistributedDataParallel(model)
for _ in range(3):
    wrapped(x).sum().backward()
    optimizer.step()
""",
        TRAINING | {"c10d::allreduce_": "backward", "torch.distributed.ddp.reducer::copy_bucket_to_grad": "backward"},
    ),
    "compiled": (
        """
compiled, step = torch.compile(model, backend="aot_eager"), torch.compile(optimizer.step, backend="aot_eager")
for _ in range(4):
    compiled(x).cosh().sum().backward()
    step()
""",
        {
            "CompiledFunction": "forward",
            "cosh": "forward",
            "CompiledFunctionBackward": "backward",
            "copy_": "optimizer",
        },
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_phases_of_real_programs(tmp_path, case):
    source, expected = CASES[case]
    ops = profile(tmp_path, python_script(tmp_path, PRELUDE + source)).session.ops
    if case == "compiled":
        ops = ops[ops["step"] > 1]
        ops = ops[(ops["name"] != "aten::copy_") | ~ops["parent"].isin(ops.query("name == 'aten::addmm'")["id"])]
    found = {name: set(ops.loc[ops["name"].isin([name, f"aten::{name}"]), "phase"]) for name in expected}
    assert found == {name: set(phases.split()) for name, phases in expected.items()}
