import json

import pandas as pd
import pytest

from optap.errors import OptapError
from optap.hardware.catalog import catalog, find_device, match_device
from support import cli


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTAP_DEVICES", str(path := tmp_path / "devices.toml"))
    return path


def test_every_stated_figure_names_a_source():
    models = catalog()
    assert {"V100", "A100", "H100", "H200", "B200", "MI210", "MI300X"} <= set(models)
    for model in models.values():
        assert {"cores", "memory_gib", "memory_gb_per_s", "tflops"} <= set(model.sources), model.name
        assert not [source for source in model.sources.values() if source.endswith("devices.toml")], model.name


@pytest.mark.parametrize(
    ("name", "dtype", "tflops"),
    [
        ("Ascend910B2", "bfloat16", 353.9),
        ("Ascend910B3", "float16", 294.9),
        ("Ascend910_9362", "float16", 245.8),
        ("H200", "float8_e4m3fn", 1979),
        ("A100", "float8_e5m2", 312),
        ("V100", "bfloat16", 15.7),
        ("V100", "tf32", 15.7),
        ("H100", "int64", 67),
    ],
)
def test_peak_rates(name, dtype, tflops):
    assert find_device(name).peak_tflops(dtype) == pytest.approx(tflops, abs=0.05)


@pytest.mark.parametrize(
    ("reported", "memory_bytes", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 85018279936, "H100"),
        ("NVIDIA A100-PG509-200", 42297524224, "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", pd.NA, "A100"),
        ("AMD Instinct MI300X VF", None, "MI300X"),
        ("Ascend910B3", None, "Ascend910B3"),
        ("NVIDIA H100 PCIe", None, "H100-PCIe"),
        ("NVIDIA H100 NVL", None, None),
        ("NVIDIA H800", None, "H800"),
        ("NVIDIA H800 PCIe", None, None),
        ("NVIDIA GH200 480GB", None, "GH200"),
        ("NVIDIA GH200 144G HBM3e", None, "GH200-144GB"),
        ("NVIDIA A100 80GB PCIe", 79 << 30, "A100-PCIe"),
        ("NVIDIA A100-PCIE-40GB", 39 << 30, "A100-PCIe-40GB"),
        ("NVIDIA A100-PCIE-40GB", None, "A100-PCIe-40GB"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 5 << 30, None),
        ("NVIDIA RTX A1000", None, None),
        ("Tesla V100-SXM2-16GB", None, "V100-16GB"),
        ("Tesla V100-PCIE-32GB", 31 << 30, "V100-PCIe"),
        ("Tesla V100S-PCIE-32GB", None, None),
        ("Tesla T4", None, "T4"),
        ("NVIDIA T400", None, None),
        ("NVIDIA A10", None, "A10"),
        ("NVIDIA A10G", None, "A10G"),
        ("NVIDIA L4", None, "L4"),
        ("NVIDIA L40", None, None),
        ("NVIDIA L40S", None, "L40S"),
        ("NVIDIA GeForce RTX 3090", None, "RTX3090"),
        ("NVIDIA GeForce RTX 3090 Ti", None, "RTX3090Ti"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None, "RTX4090-Laptop"),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", None, None),
        ("AMD Instinct MI355X", None, "MI355X"),
        ("unknown", None, None),
    ],
)
def test_a_reported_name_finds_its_entry(reported, memory_bytes, name):
    assert getattr(match_device(reported, memory_bytes), "name", None) == name


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("H10O", "H100"),
        ("mi300", "MI300X"),
        ("910b3", "Ascend910B3"),
        ("Ascend950", "one of Ascend950DT"),
        ("910B", "one of Ascend910B1, Ascend910B2"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(typed, meant):
    with pytest.raises(OptapError, match=f"did you mean {meant}"):
        find_device(typed)


def test_a_users_file_adds_devices_and_corrects_shipped_ones(own_file):
    own_file.write_text(
        '[Slow]\nlike = "h100"\nmemory_gb_per_s = 2000\ntflops.bfloat16 = 756\nsources.brochure = ["tflops"]\n'
        "[v100]\nmemory_gib = 16\n"
    )
    slow = find_device("slow")
    assert (slow.cores, slow.memory_gb_per_s, slow.tflops["bfloat16"], slow.tflops["int8"]) == (132, 2000, 756, 1979)
    assert (slow.sources["tflops"], slow.sources["memory_gb_per_s"]) == ("brochure", str(own_file))
    assert (find_device("V100").memory_gib, find_device("V100").cores, find_device("H100").cores) == (16, 80, 132)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[X]\ncores = 1", "missing required field `memory_gib`"),
        ('[X]\nlike = "H10O"', "did you mean H100"),
        ('[X]\nlike = "H100"\ncoers = 3', "unknown field `coers`"),
        ("[H100]\nmemory_gb_per_s = 0", "memory_gb_per_s"),
        ("[H100]\nmemory_gb_per_s = nan", "memory_gb_per_s"),
        ("[H100]\ntflops.half = 3", "'half'"),
        ('[H100]\nproducts = "("', "not a regular expression"),
        ("[Ascend910B3]\nclock_mhz = 900", "only together"),
        ("X = 3", r"\[X\]"),
        ("[X", "cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(own_file, text, complaint):
    own_file.write_text(text)
    with pytest.raises(OptapError, match=f"{complaint}") as raised:
        catalog()
    assert str(own_file) in str(raised.value)


def test_the_command_shows_figures_with_their_sources():
    [row] = json.loads(cli("devices", "mi300x", "--format", "json").stdout)
    assert (row["arch"], row["bfloat16_tflops"], row["memory_gb_per_s"]) == ("gfx942", 1307.4, 5300)
    assert "ROCm" in row["tflops_source"] and "fitted" in row["launch_ns_source"]
