import json

import pytest

import optap
from support import ROOT, sample

pytestmark = [pytest.mark.slow, pytest.mark.lowest]

EXPECTED = ROOT.parent / "shared/samples/expected.json"
FIGURES = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}


# With no cases pytest would skip, so one stands in to find the samples absent.
@pytest.mark.parametrize("name", [name for name in FIGURES if name.startswith("kineto/")] or [EXPECTED.name])
def test_every_expected_figure(name):
    session = optap.load(sample(name))
    kernels, ops = session.kernels, session.op_summary()
    on_device = ops[(ops["name"] != "(unattributed)") & (ops["self_device_ns"] > 0)].nlargest(3, "self_device_ns")
    found = {
        "kernels": len(kernels),
        "kernel_ns": kernels["duration_ns"].sum(),
        "largest_kernel_total_ns": max(session.kernel_summary()["total_ns"], default=0),
        "transfers": len(session.transfers),
        "ops": len(session.ops),
        "self_device_ns": dict(zip(on_device["name"], on_device["self_device_ns"], strict=True)),
    }
    if rows := session.breakdown().to_dict("records"):
        (row,) = rows
        found["breakdown"] = {key: row[key] for key in FIGURES[name]["breakdown"]}
    assert found == FIGURES[name]
    assert session.integrity.finished and not session.integrity.warnings and not session.integrity.invalid


def test_a_folder_of_ranks():
    session = optap.load(sample("kineto/two_ranks"))
    assert session.kernels.groupby("rank_id").size().to_dict() == {0: 1154, 1: 1104}
    assert session.steps[["rank_id", "step"]].sort_values(["rank_id", "step"]).values.tolist() == [
        [rank, step] for rank in (0, 1) for step in (551, 552)
    ]
    assert session.ops["id"].is_unique and not session.ops["id"].isin(session.runtime_calls["id"]).any()
    launched = session.kernels.merge(session.ops, left_on="op", right_on="id", suffixes=("", "_op"))
    assert len(launched) > 2000 and (launched["rank_id"] == launched["rank_id_op"]).all()


@pytest.mark.parametrize(
    ("name", "identity"),
    [
        ("h100_bert_small", ["nvidia", "NVIDIA H100 80GB HBM3", "sm_90", "cuda", 0]),
        ("mi300_bert_small", ["amd", "AMD Instinct MI300X VF", "gfx942", "hip", 0]),
        ("mi210_gpu_only", ["amd", "AMD Instinct MI210", "gfx90a", "hip", 1]),
        ("vllm_decode_graph", ["amd", "gfx942", "gfx942", "hip", 2]),
        ("old_categories", ["nvidia", "unknown", "unknown", "cuda", 0]),
    ],
)
def test_one_cpu_and_the_device_that_was_used(name, identity):
    devices = optap.load(sample(f"kineto/{name}.json.gz")).devices
    assert devices["runtime"][0] == "host"
    assert devices[["vendor", "name", "arch", "runtime", "ordinal"]][1:].values.tolist() == [identity]


def test_memory_without_addresses_has_its_true_peak():
    session = optap.load(sample("../formats/kineto/v100_resnet50_2021.json.gz"))
    assert session.memory_summary()[["peak_bytes", "last_bytes"]].values.tolist()[-1] == [2_791_636_480, 0]
    assert "memory_growth" not in set(session.advice()["rule"])
