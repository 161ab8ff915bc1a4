import json

import pytest
from click.testing import CliRunner

import optap
from optap.cli.commands.fit import fit as command
from optap.collectors.simulator.model.costing import CostModel
from optap.collectors.simulator.replay.fitting import Measurements, changed, fit
from optap.errors import OptapError
from optap.hardware.catalog import find_device, match_device
from optap.hardware.own_catalog import save_device
from simulator.simulating import inputs

H100 = find_device("H100")
SLOW = changed(H100, {"launch_ns": 5000, "memory_efficiency": 0.5, "matrix_efficiency": 0.4})
OPS = [("aten::relu", [64]), ("aten::relu", [1 << 28]), ("aten::mm", [8192, 8192], [8192, 8192])] * 3


def write_trace(path, product="NVIDIA H100 80GB HBM3", ops=OPS, cores=132):
    """As PyTorch would have recorded it on the SLOW device."""
    events = []
    for id, (name, *shapes) in enumerate(ops, 1):
        [kernel] = CostModel(SLOW).of_op(name, *inputs(*shapes))
        host, ids = {"ph": "X", "pid": 1, "tid": 1}, {"External id": id, "correlation": id}
        described = {"External id": id, "Input Dims": shapes, "Input type": ["c10::BFloat16"] * len(shapes)}
        on_device = {"ph": "X", "pid": 0, "tid": 7, "args": ids | {"device": 0, "stream": 7}}
        events += [
            host | {"cat": "cpu_op", "name": name, "ts": id * 10**4, "dur": 20, "args": described},
            host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": id * 10**4 + 5, "dur": 5, "args": ids},
            on_device | {"cat": "kernel", "name": "k", "ts": id * 10**4 + 20, "dur": kernel.duration_ns / 1e3},
        ]
    device = {"id": 0, "name": product, "totalGlobalMem": 80 << 30, "computeMajor": 9, "computeMinor": 0}
    document = {"schemaVersion": 1, "deviceProperties": [device | {"numSms": cores}], "traceEvents": events}
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTAP_DEVICES", str(path := tmp_path / "new" / "devices.toml"))
    return path


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return write_trace(tmp_path_factory.mktemp("fit") / "trace.json")


def run(*arguments):
    return CliRunner().invoke(command, [*map(str, arguments)], catch_exceptions=False).stdout


def test_a_fit_finds_the_figures_that_made_the_times_and_refuses_the_others(trace):
    sessions = [(Measurements(optap.load(trace).query, H100), H100)]
    found = fit(sessions)
    assert found.figures == pytest.approx(
        {"launch_ns": 5000, "memory_efficiency": 0.5, "matrix_efficiency": 0.4}, rel=0.1
    )
    with pytest.raises(OptapError, match="cannot determine attention_efficiency: that needs at least 3 launches"):
        fit(sessions, ["launch_ns", "attention_efficiency"])


def test_times_that_no_working_device_would_give_are_refused(trace):
    quick = changed(H100, {"launch_ns": 100})
    with pytest.raises(OptapError, match="launch_ns would change more than 10-fold"):
        fit([(Measurements(optap.load(trace).query, quick), quick)], ["launch_ns"])


def test_the_command_reports_the_error_and_corrects_the_device(trace, own_file):
    before, after = next(line for line in run(trace).splitlines() if "of the total" in line).split()[-2:]
    assert int(before[:-1]) < -40 and abs(int(after[:-1])) <= 2
    device = find_device("H100")
    assert (device.launch_ns, device.sources["launch_ns"]) == (pytest.approx(5000, rel=0.1), "fitted to trace.json")
    assert device.attention_efficiency == H100.attention_efficiency


def test_a_device_that_the_catalog_lacks_is_added_and_then_recognized(tmp_path, own_file):
    trace = write_trace(tmp_path / "other.json", "NVIDIA X1 (new)", cores=66)
    with pytest.raises(OptapError, match="give the most similar device"):
        run(trace)
    run(trace, "--device", "h100")
    added = match_device("NVIDIA X1 (new)")
    assert (added.name, added.cores, added.matrix_tflops) == ("X1new", 66, 989 / 2)
    assert added.matrix_efficiency == pytest.approx(0.8, rel=0.1) and find_device("H100") == H100


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--device", "A100"], "would spoil the A100"),
        (["--name", "a100"], "already has a A100"),
        (["--name", "a b"], "cannot name a device"),
        (["--name", "defaults"], "cannot name a device"),
        (["--figure", "cores"], "cannot be fitted"),
    ],
)
def test_a_refused_fit_writes_nothing(trace, own_file, options, complaint):
    with pytest.raises(OptapError, match=complaint):
        run(trace, *options)
    assert not own_file.exists()


def test_another_products_times_do_not_reach_a_device_that_is_named(trace, tmp_path, own_file):
    with pytest.raises(OptapError, match="fit one kind at a time"):
        run(trace, write_trace(tmp_path / "other.json", "Tesla T4"), "--device", "H100")


def test_too_few_launches_determine_nothing(tmp_path, own_file):
    with pytest.raises(OptapError, match="cannot determine any figure"):
        run(write_trace(tmp_path / "short.json", ops=OPS[:3]))


@pytest.mark.parametrize(
    "table",
    [
        '[h100]  # mine\ncores = 100\nlaunch_ns = 1\nsources.guess = ["cores", "launch_ns"]\n',
        '[h100]  # mine\ncores = 100\nlaunch_ns = 1\n[h100.sources]\nguess = ["cores", "launch_ns"]\n',
        'h100 = { cores = 100, sources = { guess = ["cores"] } }  # mine\n',
    ],
)
def test_saving_keeps_what_the_file_had(tmp_path, own_file, table):
    other = '\n# the lab\'s\n[Lab]\nlike = "A100"\n'
    (real := tmp_path / "real.toml").write_text(table + other)
    real.chmod(0o640)
    own_file.parent.mkdir()
    own_file.symlink_to(real)
    save_device(own_file, "H100", {"first": {"launch_ns": 7, "matrix_launch_ns": 8}})
    save_device(own_file, "H100", {"second": {"launch_ns": 9}})
    device, text = find_device("H100"), real.read_text()
    figures = [(getattr(device, key), device.sources[key]) for key in ("cores", "launch_ns", "matrix_launch_ns")]
    assert figures == [(100, "guess"), (9, "second"), (8, "first")]
    assert "# mine" in text and text.endswith(other[1:]) and real.stat().st_mode & 0o777 == 0o640


def test_a_change_that_would_break_the_file_is_not_saved(tmp_path):
    (path := tmp_path / "devices.toml").write_text("# mine\n")
    with pytest.raises(OptapError, match="launch_ns"):
        save_device(path, "H100", {"guess": {"launch_ns": -1}})
    assert [each.read_text() for each in tmp_path.iterdir()] == ["# mine\n"]
