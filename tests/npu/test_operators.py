"""The simulated operator library, as torch_npu calls it."""

import sys

import pytest

from npu.real_wheel import CHIP, cann_folder, with_wheel
from optap.collectors.simulator.ascend.runtime import replace_runtime
from support import ROOT, compile_native, execute

pytestmark = pytest.mark.slow


def simulated(*arguments, chip=CHIP, **more):
    environment = with_wheel(**more)
    replace_runtime(environment, chip)
    return execute([sys.executable, *arguments], env=environment)


@pytest.mark.parametrize("chip", [CHIP, "Ascend950PR_9599"])
def test_results_and_gradients_are_the_cpus(chip):
    done = simulated(ROOT / "tests/npu/compares_operators.py", chip=chip)
    assert done.stdout.endswith("all agree\n"), done.stdout[-20:] + done.stderr


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("x.cumsum(0)", "optap's simulated runtime: it has no operator Cumsum"),
        ("torch.nn.functional.embedding(torch.tensor([4]).npu(), x)", "aclnnEmbedding: an index is out of range"),
    ],
)
def test_what_cannot_be_computed_is_an_error_that_names_it(statement, error):
    done = simulated("-c", f"import torch; x = torch.ones(4, 4).npu(); print({statement}.cpu())")
    assert done.returncode == 1 and not done.stdout and error in done.stderr, done.stderr


def test_it_replaces_the_operators_of_an_installed_cann(tmp_path):
    cann = cann_folder(tmp_path)
    source = tmp_path / "needs_a_device.c"
    source.write_text("int aclnnInplaceOne(void) { return 1; } int aclnnInplaceOneGetWorkspaceSize(void) { return 1; }")
    compile_native(tmp_path / "lib64/libopapi_math.so", "-shared", "-fPIC", source)
    done = simulated("-c", "import torch; print(torch.ones(4, device='npu').sum().item())", **cann)
    assert done.stdout == "4.0\n", done.stderr
