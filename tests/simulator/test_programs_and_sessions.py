"""Programs on the CPU with a simulated device beside them, and recorded sessions on another device."""

import sys

import numpy as np
import pyarrow as pa
import pytest

import optap
from optap.collectors.simulator.replay.retarget import own_device, retarget
from optap.errors import OptapError
from optap.hardware.catalog import find_device
from optap.records import FRAMES, Batch
from simulator.simulating import keep, simulate
from store.sessions import store
from support import assert_one_clear_line, cli, profile, python_script, sample


def recosted(folder, session, device):
    return keep(folder, retarget(session.query, find_device(device)))


PROGRAM = """
    import torch
    from torch import nn

    torch.set_num_threads(1)
    for dtype in (torch.bfloat16, torch.int32):
        torch.trace(torch.ones(8, 8, dtype=dtype))
    torch.linalg.svdvals(torch.ones(8, 8))

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(3, 8, 8).cos()

    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout()]
    model = nn.Sequential(*layers, nn.Linear(36, 16), nn.TransformerEncoderLayer(16, 2, 16, dropout=0))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(Images(), 2, num_workers=1):
        nn.functional.cross_entropy(model(batch), torch.zeros(2, dtype=torch.long)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
"""


@pytest.mark.slow
def test_a_real_program_gets_a_kernel_for_each_launch(tmp_path):
    done = profile(tmp_path, python_script(tmp_path, PROGRAM), flags=["--simulate", "Ascend310P3"])
    session = done.session
    kernels, ops = session.kernels, session.ops.set_index("id")
    assert set(kernels["timing"]) == {"simulated"} and kernels["op"].is_unique
    assert list(session.devices.query("simulated")["name"]) == ["Ascend310P3"]
    assert list(kernels["op_name"]) == list(ops.loc[kernels["op"], "name"])
    launches = kernels["op_name"].value_counts()
    assert launches["aten::convolution"] == launches["aten::convolution_backward"] == 2
    assert launches["aten::addmm"] == (ops["name"] == "aten::addmm").sum()
    assert not {"aten::linear", "aten::view", "aten::empty", "aten::clamp_min", "aten::cos"} & set(launches.index)
    [warning] = session.integrity.warnings
    assert warning in done.stderr and warning.count("aten::") == 1 and "aten::_linalg_svd" in warning

    traces = kernels.query("op_name == 'aten::trace'")
    assert list(traces["engine"]) == ["ai_cpu"] * 2 and list(traces["output_dtypes"]) == ['["bfloat16"]', '["int64"]']
    other = recosted(tmp_path / "other", session, "Ascend910B3")
    assert list(other.kernels.query("op_name == 'aten::trace'")["engine"]) == ["ai_core", "ai_cpu"]
    assert set(other.kernels.query("op_name == 'aten::bernoulli_'")["engine"]) == {"dsa"}
    assert sorted(other.kernels["op"]) == sorted(kernels["op"])

    # The ops alone, as a plain `optap run` would have stored them, give the same kernels afterwards.
    plain = optap.load(
        store(
            tmp_path / "plain", *(Batch(FRAMES[name], session.query.table(FRAMES[name])) for name in ("ops", "steps"))
        )
    )
    later = recosted(tmp_path / "later", plain, "Ascend310P3").kernels
    columns = ["op", "name", "duration_ns", "op_stack"]
    assert later.sort_values("op")[columns].values.tolist() == kernels.sort_values("op")[columns].values.tolist()


@pytest.mark.slow
def test_gloos_collectives_become_the_devices(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1 << 20))
            dist.broadcast(torch.ones(4), 0)
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    command = [*python_script(tmp_path, source), tmp_path / "rendezvous"]
    session = profile(tmp_path, command, flags=["--simulate", "H100"]).session
    assert set(session.kernels["timing"]) == {"simulated"}
    rows = session.kernels.query("communication").sort_values(["sequence", "rank_id"])
    assert rows[["name", "rank_id", "bytes"]].values.tolist() == [
        [name, rank, size] for name, size in (("nccl_all_reduce", 4 << 20), ("nccl_broadcast", 16)) for rank in (0, 1)
    ]
    assert rows["duration_ns"].iloc[0] > (4 << 20) / 450 and session.integrity.warnings == []


def test_simulating_needs_shapes(tmp_path):
    done = cli("run", "--simulate", "H100", "--no-shapes", "--", sys.executable, "-c", "print(1)", cwd=tmp_path)
    assert_one_clear_line(done, "--no-shapes")
    for trace in ("kineto/mi210_gpu_only.json.gz", "ascend/level0"):
        with pytest.raises(OptapError, match="with shapes"):
            retarget(optap.load(sample(trace)).query, find_device("H100"))


@pytest.mark.slow
@pytest.mark.lowest
def test_a_workload_costs_the_same_when_run_on_a_device_or_moved_to_it(tmp_path):
    moved = recosted(tmp_path / "moved", simulate(tmp_path / "a", "cnn", ranks=2, steps=2), "Ascend910B3")
    direct = simulate(tmp_path / "b", "cnn", ranks=2, steps=2, device="Ascend910B3")
    totals = [each.kernels.query("not communication").groupby("name")["duration_ns"].sum() for each in (moved, direct)]
    assert totals[0].to_dict() == pytest.approx(totals[1].to_dict(), rel=0.05)
    assert set(moved.devices["name"]) == {"Ascend910B3"} and len(moved.transfers) == len(direct.transfers)


def test_a_session_that_would_not_fit_says_so(tmp_path):
    session = simulate(tmp_path, 'extends = "cnn"\nresident_bytes = 40_000_000_000', steps=1)
    assert "the V100 would run out of memory" in recosted(tmp_path / "moved", session, "V100").integrity.warnings[0]


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("trace", ["kineto/h100_bert_small.json.gz", "ascend/level1"])
def test_measured_durations_play_no_part(tmp_path, trace):
    session, batches = optap.load(sample(trace)), []
    for frame in FRAMES.values():
        if len(table := session.query.table(frame)):
            if "duration_ns" in table.column_names and frame.name != "steps":
                at = table.column_names.index("duration_ns")
                table = table.set_column(at, table.field(at), pa.array(np.full(len(table), 77)))
            batches.append(Batch(frame, table.unify_dictionaries()))
    blind = optap.load(store(tmp_path / "blind", *batches))
    one, other = (recosted(tmp_path / name, each, "A100").kernels for name, each in (("a", session), ("b", blind)))
    assert sorted(one["duration_ns"]) == sorted(other["duration_ns"]) and len(one) > 50


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    ("trace", "device", "key"),
    [
        ("kineto/h100_bert_small.json.gz", None, "op_name"),
        ("kineto/mi300_bert_small.json.gz", None, "op_name"),
        ("ascend/level1", "Ascend910B2", "op_type"),
        ("ascend/ai_cpu", "Ascend910B1", "op_type"),
    ],
)
def test_a_real_trace_on_its_own_device_comes_out_near_what_was_measured(tmp_path, trace, device, key):
    session = optap.load(sample(trace))
    again = recosted(tmp_path / "s", session, device or own_device(session.query).name)
    measured, predicted = (
        each.kernels.astype({key: str}).groupby(key)["duration_ns"].sum() for each in (session, again)
    )
    measured = measured[predicted.index]
    assert predicted.sum() == pytest.approx(measured.sum(), rel=0.25)
    assert set(predicted.nlargest(3).index) == set(measured.nlargest(3).index)


@pytest.mark.slow
def test_the_command_recosts_a_trace_and_a_later_report_says_what_is_missing(tmp_path):
    trace = sample("kineto/b200_eager.json.gz")
    done = cli("simulate", trace, "--device", "MI300X", "-o", tmp_path / "s", check=True)
    session = optap.load(tmp_path / "s")
    assert "vllm::moe_forward 52.1%" in done.stderr and "vllm::moe_forward 52.1%" in session.integrity.warnings[-1]
    assert len(session.ops) == 4809 and list(session.devices.query("simulated")["name"]) == ["MI300X"]
    assert session.kernels["op"].isin(session.ops["id"]).all() and set(session.transfers["timing"]) == {"simulated"}
