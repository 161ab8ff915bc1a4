import ast
import re

import pytest

from optap.frameworks.framework import Role
from optap.frameworks.ops import compiled_version, has_role, phase_of, step_number
from optap.frameworks.pytorch import PYTORCH
from support import ROOT

PYTORCH_NAMES = re.compile(
    r"aten::|autograd::|Optimizer\.|DataLoader|c10d|ProfilerStep|Backward\d|DistributedDataParallel|Torch-Compiled"
    r"|TorchDynamo|CompiledFunction|torch\.compile:|record_param_comms|gloo:|copy_bucket|_local_scalar"
)
PROSE = re.compile(r"\b[A-Za-z]+,? [a-z]+,? [a-z]+\b|\b(the|a) ")


def test_only_the_framework_module_knows_pytorchs_names():
    """Docstrings and messages may mention them."""
    files = [file for folder in ("profiler", "sinks", "cli") for file in (ROOT / folder).rglob("*.py")]
    found = [
        f"{file.relative_to(ROOT)}:{node.lineno}"
        for file in files
        if "frameworks" not in file.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if PYTORCH_NAMES.search(node.value) and not PROSE.search(node.value)
    ]
    assert len(files) > 100 and not found


def test_pytorch_has_a_name_for_every_role():
    assert set(PYTORCH.roles) == set(Role)


@pytest.mark.parametrize(
    ("role", "yes", "no"),
    [
        (Role.IN_PLACE, "aten::_foreach_add_", "aten::__and__"),
        (Role.IN_PLACE, "aten::sub_", "aten::detach_"),
        (Role.LAYER, "aten::scaled_dot_product_attention", "aten::linalg_vector_norm"),
        (Role.LAYER, "aten::conv_transpose2d", "aten::convolution_backward"),
        (Role.OPERATOR, "vllm::moe_forward", "c10d::allreduce_"),
        (Role.COPY, "aten::to", "aten::topk"),
        (Role.STEP, "ProfilerStep#3", "ProfilerStepper"),
        (Role.BACKWARD, "AddBackward0", "aten::add"),
    ],
)
def test_roles(role, yes, no):
    assert has_role(yes, role) and not has_role(no, role)


def test_what_names_tell():
    names = ["Optimizer.zero_grad#SGD.zero_grad", "torch.distributed.ddp.reducer::copy_bucket_to_grad", "aten::mm"]
    assert [*map(phase_of, names)] == ["optimizer", "backward", None]
    assert (step_number("ProfilerStep#0"), step_number("ProfilerStep")) == (0, None)
    assert (compiled_version("Torch-Compiled Region: 3/12"), compiled_version("aten::mm")) == ((12, "3"), None)
