"""Simulated jobs with injected faults, and sessions of arbitrary rows."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optap
from advice.loops import MS, US, rules
from analysis.building import Build
from support import cli

pytestmark = pytest.mark.slow

FAULTS = """
extends = "transformer"
faults = [{ kind = "slow_rank", rank = 2, factor = 1.4 }, { kind = "leak", rank = 1, mib_per_step = 50 }]
"""


def test_a_slow_rank_and_a_leak(tmp_path):
    (tmp_path / "faults.toml").write_text(FAULTS)
    for name, workload in (("sound", "transformer"), ("faulty", tmp_path / "faults.toml")):
        done = cli("simulate", workload, "--ranks", 3, "-o", tmp_path / name)
        assert done.returncode == 0, done.stderr
    assert "1. Rank 2 keeps the others waiting (saves up to " in done.stderr
    sound, faulty = (optap.load(tmp_path / name) for name in ("sound", "faulty"))
    assert not {"straggler", "memory_growth"} & set(rules(sound.advice()))
    advice = faulty.advice().set_index("rule")
    lost_ns = faulty.breakdown()["span_ns"].max() - sound.breakdown()["span_ns"].max()
    assert advice.loc["straggler", "saving_ns"] == pytest.approx(lost_ns, rel=0.1)
    assert advice.loc["memory_growth", ["message", "rank_id"]].tolist() == ["Device memory grows by 50.0 MiB a step", 1]
    assert advice["simulated"].all()


def choice(*values):
    return st.sampled_from(values)


INPUTS = choice(
    (None, None),
    ("[[64, 100], [100, 50257]]", '["float16", "float16"]'),
    ("[[0, 0], [0, 0]]", '["float32", "float32"]'),
    ("[[-1, 8], [[2]]]", '["float64", "TensorList[int8]"]'),
    ("{", "["),
)
ROW = st.fixed_dictionaries(
    {
        "frame": choice("op", "call", "kernel", "transfer", "range", "step", "memory"),
        "start": st.integers(0, 50).map(lambda ms: ms * MS),
        "length": choice(0, 3 * US, 2 * MS, 40 * MS),
        "repeats": choice(1, 1, 30),
        "rank": choice(0, 0, 1),
        "variant": st.integers(0, 3),
        "inputs": INPUTS,
        "linked": st.booleans(),
    }
)
folders = itertools.count()


def add(build, row, start, links):
    times, variant, (shapes, dtypes) = (start, start + row["length"]), row["variant"], row["inputs"]
    process = {"rank_id": row["rank"], "pid": row["rank"] + 1}
    op, call = (links.get(name) if row["linked"] else None for name in ("op", "call"))
    work = {"call": call, "device": row["rank"], "bytes": [None, 0, 8, 1 << 20][variant], **process}
    match row["frame"]:
        case "op":
            name = ["aten::mm", "aten::item", "TorchDynamo Cache Lookup", f"Torch-Compiled Region: 0/{start}"][variant]
            links["op"] = build.op(name, *times, None, shapes, dtypes, finished=row["linked"], **process)
        case "call":
            name = ["cudaLaunchKernel", "cudaStreamSynchronize", "clBuildProgram", "cudaFree"][variant]
            links["call"] = build.call(name, *times, op=op, **process)
        case "kernel":
            sides = {f"{side}_shapes": shapes for side in ("input", "output")}
            sides |= {f"{side}_dtypes": dtypes for side in ("input", "output")}
            kind = {"engine": ["gpu", "ai_cpu", "ai_core", "link"][variant], "communication": variant == 3}
            build.kernel(
                "sgemm", *times, op, op_type=shapes and "MatMul", grid_x=1, block_dim=3, **kind, **sides, **work
            )
        case "transfer":
            build.transfer(
                ["host_to_device", "device_to_host"][variant % 2], *times, op, host_memory="pageable", **work
            )
        case "range":
            build.range(["enumerate(DataLoader)#", "Optimizer.step#"][variant % 2], *times, **process)
        case "step":
            build.step(start // MS, *times, **process)
        case "memory":
            build.memory(["sample", "alloc", "free"][variant % 3], start, bytes=start, address=start, **process)


@settings(max_examples=10)
@given(st.lists(ROW, max_size=14), choice("cuda", "ascend", "host", "simulator"), choice("H100", "unknown"))
def test_no_rows_make_a_saving_longer_than_the_run(tmp_path, rows, runtime, device):
    build, links = Build(tmp_path / str(next(folders))), {}
    for rank in (0, 1):
        build.device(device, device=rank, rank_id=rank, runtime=runtime, simulated=runtime == "simulator")
    for row in rows:
        for repeat in range(row["repeats"]):
            add(build, row, row["start"] + repeat * (row["length"] + 100 * US), links)
    advice = build.load().advice()
    assert advice["saving_share"].between(0, 1).all() and advice["saving_ns"].is_monotonic_decreasing
    assert (advice["saving_ns"] <= advice.attrs["examined_ns"]).all()
    assert not any("nan" in text.split() for text in advice["evidence"])
