"""The package that docs/plugins.md shows, installed beside optap."""

import json
import re
import sys

import pytest

from support import ROOT, execute, profile, python_script

PROGRAM = """
    import os, time, optap
    with optap.range("work"), open(os.environ.get("TOY_LOG", os.devnull), "a") as log:
        for duration in (100, 250):
            print("toy_gemm", time.time_ns(), duration, file=log)
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    source, installed = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for name, text in re.findall(r"```\w+\n# ([\w.]+).*?\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL):
        with (source / name).open("a") as file:
            file.write(text)
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", installed]
    execute([sys.executable, "-m", "pip", *install, source], check=True)
    return installed


@pytest.mark.slow
@pytest.mark.lowest
def test_its_kernels_are_stored_on_a_device_of_their_own_and_reach_its_sink(package, tmp_path):
    session = profile(tmp_path, python_script(tmp_path, PROGRAM), env={"PYTHONPATH": package}).session
    kernels = session.kernels.merge(session.devices, on="device", suffixes=("", "_of_device"))
    assert kernels[["name", "duration_ns", "vendor"]].values.tolist() == [
        ["toy_gemm", 100, "toy"],
        ["toy_gemm", 250, "toy"],
    ]
    assert session.devices["device"].is_unique and len(session.devices) == 2
    counts = json.loads((session.path / "counts.json").read_text())
    assert counts.items() >= {"devices": 2, "kernels": 2, "ranges": 1}.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sabotage",
    [
        "raise ImportError('broken')",
        "def broken(*_): raise ValueError('broken')\nToyCollector.collect = CountSink.commit = broken",
    ],
    ids=["on import", "at work"],
)
def test_a_broken_one_is_switched_off_and_the_rest_is_recorded(package, tmp_path, sabotage):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/optap_toy.py").write_text(f"{(package / 'optap_toy.py').read_text()}\n{sabotage}\n")
    done = profile(tmp_path, python_script(tmp_path, PROGRAM), env={"PYTHONPATH": f"{tmp_path / 'first'}:{package}"})
    assert list(done.session.ranges["name"]) == ["work"] and done.session.integrity.finished
    for plugin in ("toy collector", "counts sink"):
        assert re.search(rf"the {plugin} failed and is switched off: broken \(\w+ at .*optap_toy.py:\d+\)", done.stderr)


@pytest.mark.slow
def test_a_program_that_only_it_records_is_not_called_silent_and_a_failure_to_close_is_told(package, tmp_path):
    (tmp_path / "optap_toy.py").write_text(f"{(package / 'optap_toy.py').read_text()}\ndel CountSink.close\n")
    command = ["sh", "-c", 'echo toy_gemm 1000 5 >> "$TOY_LOG"']
    session = profile(tmp_path, command, env={"PYTHONPATH": f"{tmp_path}:{package}"}).session
    assert list(session.kernels["name"]) == ["toy_gemm"]
    assert session.integrity.warnings == [
        "the counts sink failed as it closed: 'CountSink' object has no attribute 'close'"
    ]
