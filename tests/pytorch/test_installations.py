"""PyTorch as others than pip lay it out."""

from pathlib import Path

import pytest

from optap.collectors.hijack.pytorch.loader import find_headers
from optap.collectors.probe.compiler import BuildError
from support import ROOT, missing, profile, python_script

CONDA_PYTHON = ROOT / "build/conda-torch/bin/python"


@pytest.mark.slow
def test_conda_forges_build_has_ops_without_being_activated(tmp_path):
    if not CONDA_PYTHON.exists():
        missing("conda-forge's PyTorch is not installed: run `make vendor-files`")
    source = """
        import torch
        model = torch.nn.Linear(8, 4)
        for _ in range(3):
            model(torch.ones(2, 8)).sum().backward()
    """
    _, script = python_script(tmp_path, source)
    done = profile(tmp_path, [CONDA_PYTHON, script], env={"CONDA_PREFIX": tmp_path})
    ops = done.session.ops
    assert list(ops[ops.name == "aten::linear"].input_shapes) == ["[[2, 8], [4, 8], [4]]"] * 3
    assert (ops.name == "AddmmBackward0").sum() == 3
    assert "session is incomplete" not in done.stderr


def install(prefix, package, libraries, headers):
    root = prefix / package
    for file in (prefix / libraries / "libtorch_cpu.so.2", prefix / headers / "ATen/record_function.h"):
        file.parent.mkdir(parents=True)
        file.touch()
    (root / "lib").mkdir(parents=True, exist_ok=True)
    (root / "lib/libtorch_cpu.so").symlink_to(prefix / libraries / "libtorch_cpu.so.2")
    return root


@pytest.mark.parametrize(
    ("package", "libraries", "headers"),
    [
        ("site/torch", "site/torch/lib", "site/torch/include"),
        ("lib/python3.12/site-packages/torch", "lib", "include"),
        ("lib/python3/dist-packages/torch", "lib/x86_64-linux-gnu", "include"),
        ("lib64/python3.12/site-packages/torch", "lib64", "include"),
    ],
)
def test_headers_are_found_beside_the_libraries(tmp_path, package, libraries, headers):
    assert find_headers(install(tmp_path, package, libraries, headers)) == tmp_path / headers


def test_a_wheel_without_headers_does_not_get_those_of_another_pytorch(tmp_path):
    package = Path("lib/python3.12/site-packages/torch")
    with pytest.raises(BuildError, match="headers are not in"):
        find_headers(install(tmp_path, package, package / "lib", "include"))
