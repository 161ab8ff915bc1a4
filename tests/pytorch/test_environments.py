import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import ROOT, execute, profile, python_script


@pytest.mark.slow
def test_a_virtualenv_with_no_optap_and_its_own_sitecustomize_and_profiler(tmp_path):
    venv.create(tmp_path / "env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (packages / "torch.pth").write_text(str(Path(find_spec("torch").origin).parent.parent))
    (packages / "sitecustomize.py").write_text("print('customized'); mine = True")
    (tmp_path / "profiler.py").write_text("mine = True")
    source = """
        import importlib.util, sys, profiler, sitecustomize
        assert importlib.util.find_spec("optap") is None and importlib.util.find_spec("torch")
        import torch
        torch.sinh(torch.ones(1))
        print(profiler.mine, sitecustomize.mine, sys.path, type(torch.__loader__), vars(torch.__loader__))
    """
    command = [tmp_path / "env/bin/python", python_script(tmp_path, source)[1]]
    bare = execute(command, env={"PYTHONPATH": "/users/own"})
    done = profile(tmp_path, command, env={"PYTHONPATH": "/users/own"})
    assert bare.stdout.startswith("customized\nTrue True")
    assert done.stdout == bare.stdout
    assert "aten::sinh" in set(done.session.ops["name"])


@pytest.mark.slow
def test_training_gives_the_same_results(tmp_path):
    command = [sys.executable, ROOT / "examples/train_transformer.py", "--steps", 5]
    done = profile(tmp_path, command, env={"OMP_NUM_THREADS": 1})
    assert done.stdout == execute(command, env={"OMP_NUM_THREADS": 1}).stdout
    assert len(done.session.steps) == 5


@pytest.mark.slow
def test_without_a_cpp_compiler_the_program_runs_and_optap_says_so_once(tmp_path):
    program = [sys.executable, "-c", "import torch; print(int(torch.ones(2).sum()))"]
    twice = ["sh", "-c", '"$@"; "$@"', "sh", *program]
    done = profile(tmp_path, twice, env={"CXX": "no-such-compiler"})  # no build by it is cached
    assert done.stdout == "2\n2\n"
    cause, stored, count = (line for line in done.stderr.splitlines() if line.startswith("optap: "))
    assert cause.endswith("ops are not recorded: the C++ compiler 'no-such-compiler', named by CXX, was not found")
    assert " stack records" in stored
    assert count == "optap: the session is incomplete: 2 processes went unrecorded"
