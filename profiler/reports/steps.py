"""Reports of steps, requests and ranges."""

from __future__ import annotations

from optap.analysis.ranges import range_summary
from optap.analysis.requests import describe_requests, request_summary
from optap.analysis.sampling import scaled
from optap.analysis.steps import step_summary
from optap.records import RANGES, STEPS
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.data import TIMED_FRAMES
from optap.reports.declaration import Report

STEP = Report(
    name="step",
    title="Time of each step",
    method="step_summary()",
    analysis=lambda query: query.with_unrecorded_steps().map_steps(step_summary),
    columns=[
        ReportColumn("step", "id", "step", "The step's number."),
        shared.RANK,
        shared.PID,
        ReportColumn("start_ns", "ns", "", "When it began."),
        ReportColumn("duration_ns", "ns", "duration", "How long it took on the host."),
        ReportColumn("ops", "count", "ops", "The ops that began in it."),
        shared.IN_OPS,
        ReportColumn("kernels", "count", "kernels", "The kernels that it launched, even if they ran later."),
        ReportColumn("busy_ns", "ns", "device busy", "Time in which one of its kernels or transfers was running."),
        shared.COMPUTE,
        shared.COMMUNICATION,
        shared.OVERLAP,
        ReportColumn("stage", "text", "stage", "In serving: `prefill`, `decode` or `mixed`."),
        ReportColumn("batch_size", "count", "batch", "The requests or prompts that it served."),
        ReportColumn("prompt_tokens", "count", "prompt tokens", "The tokens of prompts that it read."),
        ReportColumn("new_tokens", "count", "new tokens", "The tokens that it decoded."),
    ],
    prepare=lambda rows: rows if rows.duplicated(["step", "rank_id"]).any() else rows.drop(columns="pid"),
    shown="step rank_id* pid stage? duration_ns busy_ns? batch_size? prompt_tokens? new_tokens? "
    "compute_ns? communication_ns? overlap_ns? kernels? op_ns? ops?",
    bars="duration_ns",
    misleading_on_cpu=["busy_ns"],
    needs="steps",
    lists_ranks=True,
    rows_shown=200,
    section="Steps",
)

REQUEST = Report(
    name="request",
    title="Requests",
    method="request_summary()",
    analysis=lambda query: request_summary(query.with_unrecorded_steps()),
    columns=[
        ReportColumn("request", "id", "request", "Counts from 0 in each process."),
        shared.RANK,
        shared.PID,
        ReportColumn("tid", "id", "thread", "The thread that called."),
        ReportColumn("step", "id", "step", "Its first step."),
        ReportColumn("start_ns", "ns", "", "When the call began."),
        ReportColumn("batch_size", "count", "batch", "Its prompts. Beams do not count."),
        ReportColumn("prompt_tokens", "count", "prompt", "The tokens in each prompt, with padding."),
        ReportColumn("new_tokens", "count", "new tokens", "The tokens added to its longest sequence."),
        ReportColumn("duration_ns", "ns", "duration", "From the call to its last token."),
        ReportColumn("first_token_ns", "ns", "first token", "From the call to its first token."),
        ReportColumn("between_tokens_ns", "ns", "between tokens", "The mean time for each later token."),
        ReportColumn("gap_p99_ns", "ns", "p99 gap", "The 99th percentile of the waits for later tokens."),
        ReportColumn("longest_gap_ns", "ns", "longest gap", "The longest of those waits."),
    ],
    shown="request rank_id* first_token_ns between_tokens_ns batch_size? prompt_tokens? new_tokens duration_ns "
    "longest_gap_ns pid* tid* step gap_p99_ns",
    bars="first_token_ns between_tokens_ns",
    needs="calls of Transformers' generate, in a process that has no other steps. For vLLM and SGLang, try --by step",
    remarks=lambda rows, _: [describe_requests(rows)] * (len(rows) > 1),
    rows_shown=200,
    section="Steps",
    inputs={STEPS: ["tid"]},
    excerpt_of=(),
)

RANGE = Report(
    name="range",
    title="Ranges",
    method="range_summary()",
    analysis=scaled(range_summary),
    columns=[
        ReportColumn("name", "name", "range", "The range's name, without any serial number."),
        ReportColumn("calls", "count", "calls", "How many times it was opened and closed."),
        ReportColumn("total_ns", "ns", "host", "How long it was open in all."),
        shared.P50,
        shared.P99,
        ReportColumn("kernels", "count", "kernels", "The kernels launched while it was open."),
        ReportColumn("device_ns", "ns", "device", "Time of the kernels and transfers launched while it was open."),
    ],
    shown="name calls total_ns device_ns? kernels? p50_ns p99_ns",
    bars="total_ns device_ns",
    needs="ranges, which come from record_function, optap.range and NVTX",
    rows_shown=40,
    section="Ranges",
    inputs={RANGES: ["name"]},
    excerpt_of=(RANGES, *TIMED_FRAMES),
)
