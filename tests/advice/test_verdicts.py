"""Advice on real traces. Each verdict was checked against the trace's own rows."""

import functools

import pandas as pd
import pytest

import optap
from advice.loops import rules
from support import sample

VERDICTS = {
    # It is in float32 too, but the host is the limit.
    "kineto/a100_nccl.json.gz": ["launch_bound", "host_stall", "host_stall", "small_copies", "small_copies"],
    "kineto/v100_training.json.gz": ["float32_matmul"],
    "kineto/b200_eager.json.gz": ["launch_bound", "host_stall"],
    "kineto/h100_bert_small.json.gz": ["launch_bound"],
    "kineto/mi300_bert_small.json.gz": ["launch_bound"],
    "kineto/two_ranks": ["exposed_communication", "host_stall", "straggler", "host_stall"],
    "kineto/mi210_gpu_only.json.gz": [],
    "kineto/vllm_decode_graph.json.gz": [],
    "kineto/torch_compile_triton.json.gz": [],
    "kineto/cpu_only.json.gz": [],
    "kineto/old_categories.json.gz": [],
    "nsys/h100_2gpu.sqlite": ["exposed_copies"],
    "rocprof/v1_results.csv": [],
    "rocprof/v3_6.2_kernel_trace.csv": [],
    "rocprof/v3_6.2_memory_copy_trace.csv": [],
    "rocprof/llamacpp_decode_kernel_trace.csv": ["host_stall"],
    "rocprof/llamacpp_decode_hip_api_trace.csv": [],
    "ascend/ai_cpu": ["exposed_communication", "launch_bound", "ai_cpu_fallback"],
    "ascend/level0": ["exposed_communication", "launch_bound"],
    "ascend/level1": ["exposed_communication", "launch_bound"],
    "ascend/op_summary.csv": ["host_stall", "ai_cpu_fallback"],
    "ascend/timeline": ["recompilation", "launch_bound", "data_wait", "ai_cpu_fallback"],
}

pytestmark = pytest.mark.slow


@functools.cache
def examine(name):
    session = optap.load(sample(name))
    return session, session.advice()


def finding(name, rule):
    return examine(name)[1].set_index("rule").loc[rule]


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(name):
    advice = examine(name)[1]
    assert rules(advice) == VERDICTS[name]
    assert (advice["saving_ns"] > 0).all() and advice["saving_ns"].sum() <= advice.attrs["examined_ns"]
    assert not advice["simulated"].any()


def test_exposed_communication_is_huaweis_own_figure():
    theirs_us = pd.read_csv(sample("ascend/level1/step_trace_time.csv"))["Communication(Not Overlapped)"].sum()
    assert finding("ascend/level1", "exposed_communication")["saving_ns"] == pytest.approx(theirs_us * 1000, rel=1e-4)


def test_host_findings_stay_within_the_devices_idle_time():
    session, advice = examine("kineto/a100_nccl.json.gz")
    assert advice["saving_ns"].sum() == pytest.approx(session.idle_summary()["host_ns"].sum(), rel=0.02)
    # Flattening takes up pauses of 94 ms, and the gradients are 327 of the 804 small copies.
    for remedy, least_ms, most_ms in (("broadcast_buffers=False", 85, 94), ("gradient_as_bucket_view", 15, 18)):
        (saving_ns,) = advice.loc[advice["remedy"].str.contains(remedy), "saving_ns"]
        assert least_ms <= saving_ns / 1e6 <= most_ms


def test_no_dtype_is_blamed_for_the_cast_of_dropouts_seed():
    cast = finding("ascend/ai_cpu", "ai_cpu_fallback")
    assert cast["message"] == "Cast falls back to the AI CPU" and cast["evidence"].startswith("7 tasks took 785 us")


def test_an_all_to_all_is_not_taken_for_ddps_gradients():
    remedy = finding("kineto/two_ranks", "exposed_communication")["remedy"]
    assert "async_op=True" in remedy and "no_sync" not in remedy


def test_a_v100_is_not_told_to_use_what_it_lacks():
    remedy = finding("kineto/v100_training.json.gz", "float32_matmul")["remedy"]
    assert "float16" in remedy and "bfloat16" not in remedy and "TF32" not in remedy


def test_pageable_and_pinned_copies_are_told_apart():
    transfers = examine("nsys/h100_2gpu.sqlite")[0].transfers
    assert transfers["host_memory"].value_counts().to_dict() == {"pinned": 450, "pageable": 4}
    assert set(examine("kineto/two_ranks")[0].transfers["host_memory"].dropna()) == {"pageable", "pinned"}
