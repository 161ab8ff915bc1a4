"""Rules about what the device runs. Each case that fires has a twin that must not."""

import json

import pytest

from advice.loops import MS, US, Loop, only, rules, run
from optap.advice.growth import memory_growth

ASCEND = {"device": "Ascend910B3", "runtime": "ascend", "vendor": "huawei", "family": "910B"}
CPU = {"device": "cpu", "runtime": "host"}
MIB = 1 << 20

pytestmark = pytest.mark.slow


def matmul(m, k, n, dtype):
    return [[m, k], [k, n]], [dtype, dtype]


def on_cores(engine, blocks):
    return {"engine": engine, "block_dim": blocks}


def on_ai_cpu(loop, op_type, *dtypes, engine="ai_cpu"):
    inputs = {"input_shapes": json.dumps([[8, 8]] * len(dtypes)), "input_dtypes": json.dumps(dtypes)}
    loop.launch(1 * MS, "aten::work", engine=engine, op_type=op_type, **inputs)


def test_ai_cpu_fallback_blames_a_dtype_only_if_it_is_the_cause(tmp_path):
    cases = [
        ("Mul", ["float32", "float64"], "float64", "Use float32 in place of float64"),
        ("Mul", ["int16", "int16"], "int16", "Use int32 in place of int16"),
        ("Cast", ["int8"], "int8", "Use int32 in place of int8"),
        ("Trace", ["int32"], "int32", "Use float32, float16 or bfloat16 in place of int32"),
        ("Add", ["int16", "int16"], None, "Replace it"),
        ("IndexPut", ["float32", "int64"], None, "torch.where"),
    ]
    advice = run(tmp_path, lambda loop: [on_ai_cpu(loop, it[0], *it[1]) for it in cases], **ASCEND).advice
    assert rules(advice) == ["ai_cpu_fallback"] * len(cases) and (advice["saving_ns"] == 5 * MS).all()
    remedies = dict(zip(advice["message"], advice["remedy"], strict=True))
    for op_type, _, blamed, remedy in cases:
        assert remedy in remedies[f"{op_type} falls back to the AI CPU" + (f" because of {blamed}" if blamed else "")]


def test_a_kernel_without_dtypes_takes_its_ops_but_not_a_python_numbers(tmp_path):
    def step(loop):
        for kind, shapes in (("Mul", [[8], [8]]), ("Add", [[8], []])):
            kernel, inputs = f"aclnn{kind}_{kind}AiCpu_{kind}", (shapes, ["float32", "float64"])
            loop.launch(1 * MS, f"aten::{kind.lower()}", kernel=kernel, engine="ai_cpu", inputs=inputs)

    messages = set(run(tmp_path, step, **ASCEND).advice["message"])
    assert messages == {"Mul falls back to the AI CPU because of float64", "Add falls back to the AI CPU"}


def test_no_fallback_on_the_ai_cores_or_for_a_collective(tmp_path):
    def step(loop):
        on_ai_cpu(loop, "Mul", "float64", engine="ai_vector")
        loop.launch(10 * US, kernel="allreduceAicpuKernel", engine="ai_cpu", communication=True)

    assert rules(run(tmp_path, step, **ASCEND).advice) == []


@pytest.mark.parametrize(
    ("device", "launches", "saving_ns"),
    [
        # The second has a second wave of five blocks on 20 cores.
        (ASCEND, [on_cores("ai_vector", 10), on_cores("ai_core", 25)], 5 * (375 * US + 187_500)),
        (ASCEND, [on_cores("ai_vector", 40), on_cores("ai_core", 60), on_cores("dsa", 1)], 0),
        ({}, [{"grid_x": 11, "grid_y": 3}], 5 * 375 * US),
        ({}, [{"grid_x": 11, "grid_y": 13}, {}], 0),
        ({"device": "unknown"}, [{"grid_x": 1}], 0),
    ],
)
def test_blocks_against_cores(tmp_path, device, launches, saving_ns):
    advice = run(tmp_path, lambda loop: [loop.launch(1010 * US, **it) for it in launches], **device).advice
    assert rules(advice) == ["idle_cores"] * bool(saving_ns) and advice["saving_ns"].sum() == saving_ns


def test_the_dtype_of_a_product_by_its_op_or_its_kernels_name(tmp_path):
    launches = [
        {"inputs": matmul(4096, 4096, 4096, "float32")},
        {"kernel": "ampere_sgemm_128x64_nn"},
        {"kernel": "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x128_32x3_nn_align4>(P)"},
        {"inputs": matmul(4096, 4096, 4096, "float64")},
        {"kernel": "volta_dgemm_64x64_nn"},
        {"kernel": "cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1"},
    ]
    advice = run(tmp_path, lambda loop: [loop.launch(3 * MS, **it) for it in launches]).advice
    kernels = {row.rule: int(row.evidence.split()[0]) for row in advice.itertuples()}
    assert kernels == {"float32_matmul": 15, "float64_matmul": 10, "unaligned_shapes": 5}


def test_16_bit_products_and_float64_outside_products_are_left_alone(tmp_path):
    def step(loop):
        loop.launch(3 * MS, inputs=matmul(4096, 16384, 16384, "bfloat16"))
        loop.launch(3 * MS, kernel="turing_fp16_s1688gemm_fp16_128x128_ldg8_f2f_tn")
        loop.launch(3 * MS, kernel="sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64")
        loop.launch(3 * MS, "aten::add", inputs=([[16384, 16384]] * 2, ["float64"] * 2))
        loop.launch(20 * US, inputs=matmul(3, 3, 3, "float64"))

    assert rules(run(tmp_path, step).advice) == []


@pytest.mark.parametrize(("dtype", "found"), [("float64", ["float64_matmul"]), ("float32", [])])
def test_on_the_cpu_only_float64_is_too_wide(tmp_path, dtype, found):
    shapes, dtypes = matmul(512, 512, 512, dtype)
    loop = run(tmp_path, lambda loop: loop.op("aten::mm", 4 * MS, shapes=shapes, dtypes=dtypes), **CPU)
    assert rules(loop.advice) == found


def test_a_faster_kernel_saves_nothing_while_the_host_is_the_limit(tmp_path):
    def step(loop, waits):
        loop.launch(3 * MS, inputs=matmul(4096, 4096, 4096, "float32"))
        if waits:
            loop.sync(None)
        loop.python(8 * MS)

    for waits in (True, False):
        advice = run(tmp_path, lambda loop, waits=waits: step(loop, waits), 20).advice
        assert ("float32_matmul" in rules(advice)) == waits


@pytest.mark.parametrize(
    ("device", "columns", "ns", "padded"),
    [({}, 50257, 3 * MS, 50304), ({}, 50304, 3 * MS, None), ({}, 50257, 1 * MS, None), (ASCEND, 50304, 8 * MS, 50432)],
)
def test_a_vocabulary_that_is_unaligned_and_slow(tmp_path, device, columns, ns, padded):
    advice = run(tmp_path, lambda loop: loop.launch(ns, inputs=matmul(8192, 768, columns, "bfloat16")), **device).advice
    assert rules(advice) == ["unaligned_shapes"] * bool(padded)
    assert all(remedy.startswith(f"Pad {columns} to {padded}") for remedy in advice["remedy"])


@pytest.mark.parametrize(("ns", "found"), [(2 * MS, True), (100 * US, False)])
def test_an_add_against_the_memory_roofline(tmp_path, ns, found):
    inputs = [[4096, 4096]] * 2, ["float32"] * 2  # 201 MB, which takes an H100 60 us
    advice = run(tmp_path, lambda loop: loop.launch(ns, "aten::add", inputs=inputs)).advice
    assert rules(advice) == ["under_roofline"] * found
    assert all("100.7 GB/s, 3.0% of the H100's roofline" in evidence for evidence in advice["evidence"])


@pytest.mark.parametrize(("ns", "found"), [(100 * MS, ["under_roofline"]), (3 * MS, [])])
def test_a_cpu_is_judged_by_its_own_best_rate(tmp_path, ns, found):
    def step(loop):
        for dtype, duration in (("float32", 2 * MS), ("bfloat16", ns)):
            shapes, dtypes = matmul(512, 512, 512, dtype)
            loop.op("aten::mm", duration, shapes=shapes, dtypes=dtypes)

    advice = run(tmp_path, step, **CPU).advice
    assert rules(advice) == found and all("no fast bfloat16" in remedy for remedy in advice["remedy"])


@pytest.mark.parametrize(("copies", "found"), [(50, ["small_copies"]), (1, [])])
def test_small_copies(tmp_path, copies, found):
    def step(loop):
        for _ in range(copies):
            loop.copy("host_to_device", 2 * US, bytes=400 // copies, host_memory="pinned", host_ns=30 * US)
        loop.launch(1 * MS)

    assert rules(run(tmp_path, step).advice) == found


@pytest.mark.parametrize(("host_memory", "found"), [("pageable", ["pageable_copies"]), ("pinned", []), (None, [])])
def test_pageable_copies(tmp_path, host_memory, found):
    def step(loop):
        loop.copy("host_to_device", 900 * US, bytes=8 * MIB, host_memory=host_memory)
        loop.launch(19 * MS)

    assert rules(run(tmp_path, step).advice) == found


@pytest.mark.parametrize("overlapped", [False, True])
def test_large_copies_and_collectives_matter_only_when_nothing_hides_them(tmp_path, overlapped):
    def step(loop):
        began = loop.device_ns
        loop.copy("host_to_device", 4 * MS, bytes=100 * MIB, host_memory="pinned")
        loop.launch(3 * MS, kernel="ncclDevKernel_AllReduce", communication=True)
        if overlapped:
            loop.build.kernel("beside", began, loop.device_ns, loop.op("aten::mm", 10 * US), stream=1)
        loop.launch(10 * MS)

    advice = run(tmp_path, step).advice
    expected = {} if overlapped else {"exposed_copies": 20 * MS, "exposed_communication": 15 * MS}
    assert dict(zip(advice["rule"], advice["saving_ns"], strict=True)) == expected


def ranks_that_meet(build, compute_ns, loading_ns=lambda _rank: 0):
    loops = [Loop(build, rank=rank) for rank in range(3)]
    for step in range(6):
        for rank, loop in enumerate(loops):
            loop.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", loading_ns(rank))
            loop.launch(compute_ns(rank, step))
        end_ns = max(loop.device_ns for loop in loops) + 100 * US
        for loop in loops:
            loop.launch(end_ns - loop.device_ns, kernel="nccl", communication=True, group="0", sequence=step)
            loop.sync(None)
            loop.step()
    return build.load().advice()


def test_a_slow_rank_is_charged_once_however_many_wait(build):
    finding = only(ranks_that_meet(build, lambda rank, _step: (15 if rank == 2 else 10) * MS), "straggler")
    assert finding[["message", "saving_ns", "rank_id"]].tolist() == ["Rank 2 keeps the others waiting", 30 * MS, 2]
    assert "50% more than theirs" in finding["evidence"]


@pytest.mark.parametrize(("busy_ns", "savings"), [(0, [30 * MS]), (4 * MS, [6 * MS])])
def test_on_the_cpu_a_wait_that_ops_cover_costs_nothing(build, busy_ns, savings):
    early, late = (Loop(build, rank=rank, **CPU) for rank in range(2))
    for step in range(6):
        for loop, before_ns, beside_ns in ((early, 10 * MS, busy_ns), (late, 15 * MS, 0)):
            end_ns = loop.host_ns + 15 * MS + 1
            loop.op("aten::mm", before_ns)
            where = {"group": "0", "sequence": step, "device": loop.process["rank_id"], **loop.process}
            build.kernel("gloo:all_reduce", loop.host_ns, end_ns, communication=True, **where)
            loop.op("aten::mm", beside_ns)
            loop.python(end_ns - loop.host_ns)
            loop.step()
    advice = build.load().advice()
    assert advice["saving_ns"].tolist() == pytest.approx(savings, rel=0.001) and rules(advice) == ["straggler"]


@pytest.mark.parametrize(
    ("sequences", "source", "found"), [(1, "decoding", True), (64, "decoding", False), (1, "explicit", False)]
)
def test_decoding_few_sequences_is_bound_by_reading_the_weights(tmp_path, sequences, source, found):
    def step(loop):
        shapes, dtypes = matmul(sequences, 4096, 4096, "float32")
        loop.op("aten::mm", 4 * MS, shapes=shapes, dtypes=dtypes)
        loop.build.memory("sample", loop.host_ns - 1, bytes=loop.host_ns * 2 * found, allocator="malloc")

    advice = run(tmp_path, step, 10, source, **CPU).advice
    assert rules(advice) == ["weight_bound"] * found  # and the growing cache is no leak
    if found:
        assert advice["saving_share"][0] == pytest.approx(0.5, abs=0.01) and "64.0 MiB a step" in advice["evidence"][0]


def test_even_ranks(build):
    assert rules(ranks_that_meet(build, lambda _rank, _step: 10 * MS)) == []


def test_ranks_that_are_late_in_turn(build):
    advice = ranks_that_meet(build, lambda rank, step: (15 if rank == step % 3 else 10) * MS)
    assert "late at different times" in only(advice, "straggler")["message"]


def test_a_straggler_and_its_cause_say_that_they_overlap(build):
    advice = ranks_that_meet(build, lambda _rank, _step: 10 * MS, loading_ns=lambda rank: 5 * MS * (rank == 1))
    found = {row.rule: (row.rank_id, row.overlaps) for row in advice.itertuples()}
    assert found == {"straggler": (1, "data_wait"), "data_wait": (1, "straggler")}


def test_savings_are_not_added_over_ranks(build):
    finding = only(ranks_that_meet(build, lambda _rank, _step: 10 * MS, loading_ns=lambda _rank: 5 * MS), "data_wait")
    assert finding["saving_ns"] == 30 * MS and "Every rank examined" in finding["evidence"]


@pytest.mark.parametrize(
    ("level", "grows"),
    [
        (lambda step: 1000 + 10 * step, True),
        (lambda step: 1000 + 10 * step + 15 * (step % 2), True),
        (lambda _step: 1000, False),
        (lambda step: 1000 + 100 * min(step, 12), False),  # a cache that fills
        (lambda step: 1000 + 500 * (step > 20), False),
        (lambda step: 1000 + 200 * (step % 5), False),
    ],
)
def test_memory_that_grows_to_the_end(build, level, grows):
    loop = Loop(build, memory_bytes=80 << 30)
    for step in range(33):
        for mib in (level(step) + 5000, level(step)):
            loop.python(1 * MS)
            build.memory("sample", loop.host_ns - 1, bytes=mib * MIB, allocator="pytorch")
        loop.step()
    messages = [finding.message for finding, _, _ in memory_growth(build.load().query)]
    assert messages == ["Device memory grows by 10.0 MiB a step"] * grows


@pytest.mark.parametrize("frees", [False, True])
def test_blocks_that_are_never_freed(tmp_path, frees):
    def step(loop):
        address = loop.host_ns
        loop.build.memory("alloc", loop.host_ns + 1, bytes=8 * MIB, address=address, allocator="device")
        loop.launch(1 * MS)
        if frees:
            loop.build.memory("free", loop.host_ns - 1, address=address)

    advice = run(tmp_path, step, 10).advice
    assert rules(advice) == ["memory_growth"] * (not frees) and not advice["saving_ns"].any()
