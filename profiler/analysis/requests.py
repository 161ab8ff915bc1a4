"""How long each call of `generate` took to its first token, and between the others."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.steps import step_of_tasks
from optap.query.columns import MISSING, optional, read, read_tasks
from optap.query.filters import PROCESS, THREAD
from optap.query.grouping import Groups, locate_rows, matches, pick
from optap.query.intervals import bounds
from optap.query.query import Query
from optap.query.steps import read_steps
from optap.records import STEPS
from optap.util.arrays import Integers
from optap.util.text import format_duration, plural


def request_summary(query: Query) -> pd.DataFrame:
    """The whole of each request that has a step among those chosen."""
    steps = _decoding_steps(query.at_any_time())
    chosen = locate_rows(read(query, STEPS, "step", *PROCESS), steps) >= 0
    steps = steps[steps["sequence"].isin(steps["sequence"][chosen])]
    requests = Groups(steps, ["sequence"])
    starts, out = steps["start_ns"].to_numpy(), _tokens_out_ns(query, steps)
    first = steps.take(requests.last_by(-starts)).reset_index(drop=True)
    start_ns, first_out_ns, last_out_ns = requests.min(starts), requests.min(out), requests.max(out)

    # A step can give several tokens, as with an assistant model. In a session that lacks the counts, it gave one.
    tokens = np.where(steps["new_tokens"] > 0, steps["new_tokens"] // steps["batch_size"].clip(lower=1), 1)
    is_later = np.diff(requests.codes, prepend=-1) == 0
    later_tokens = requests.sum(tokens * is_later)
    gaps = pd.Series(np.diff(out, prepend=0)[is_later]).groupby(requests.codes[is_later])

    def gap_ns(quantile: float) -> pd.arrays.IntegerArray:
        gap = gaps.quantile(quantile, interpolation="higher")
        return optional(gap.reindex(range(len(requests)), fill_value=MISSING))

    summary = first[["request", *THREAD, "step", "start_ns"]].assign(
        batch_size=optional(first["batch_size"]),
        prompt_tokens=optional(first["prompt_tokens"] // first["batch_size"].clip(lower=1)),
        new_tokens=requests.sum(tokens),
        duration_ns=last_out_ns - start_ns,
        first_token_ns=optional(first_out_ns - start_ns, matches(first["stage"], "prefill".__eq__)),
        between_tokens_ns=optional((last_out_ns - first_out_ns) // np.maximum(later_tokens, 1), later_tokens > 0),
        gap_p99_ns=gap_ns(0.99),
        longest_gap_ns=gap_ns(1),
    )
    return summary.sort_values(["start_ns", *THREAD], ignore_index=True)


def describe_requests(requests: pd.DataFrame) -> str:
    """Such as "3 requests: first token after 80 ms (at most 95 ms), 20 ms between tokens"."""
    first, between = requests["first_token_ns"].dropna(), requests["between_tokens_ns"].dropna()
    parts = [f"first token after {_typical(first)}"] * len(first[:1])
    parts += [f"{_typical(between)} between tokens"] * len(between[:1])
    return f"{plural(len(requests), 'request')}: {', '.join(parts) or 'not recorded whole'}"


def describe_serving(query: Query) -> list[str]:
    """A line on the requests or, where a server only labels its steps, on each stage. None for other programs."""
    steps = read(query, STEPS, "source", "stage", "duration_ns", "batch_size", *PROCESS)
    if (steps["source"] == "decoding").any():
        return [describe_requests(request_summary(query))]
    steps = steps[Groups(steps, PROCESS).codes == 0]  # the ranks of a server take the same steps
    parts = [
        f"{plural(len(own), f'{stage} step')} of {_typical(own['duration_ns'])}"
        + f" with a batch of {own['batch_size'].median():,.0f}" * bool(own["batch_size"].min() > 0)
        for stage, own in steps.groupby("stage", observed=True)
    ]
    return ["; ".join(parts)] if parts else []


def _typical(times: pd.Series[int]) -> str:
    median, longest = (format_duration(int(time)) for time in ((times.median(), times.max()) if len(times) else (0, 0)))
    return median if median == longest else f"{median} (at most {longest})"


def _decoding_steps(query: Query) -> pd.DataFrame:
    """By thread and time, with a `sequence` for each request, and its number in its process."""
    sizes = ["stage", "batch_size", "prompt_tokens", "new_tokens"]
    steps = read(query, STEPS, "step", "source", "start_ns", "duration_ns", *THREAD, *sizes)
    steps = steps[steps["source"] == "decoding"].sort_values([*THREAD, "start_ns"], ignore_index=True)
    starts, ends = bounds(steps)
    begins = (starts != np.roll(ends, 1)) | (np.diff(Groups(steps, THREAD).codes, prepend=-1) != 0)
    sequences = np.cumsum(begins) - 1
    numbers = steps[begins].groupby(PROCESS)["start_ns"].rank(method="first").to_numpy(np.int64) - 1
    return steps.assign(sequence=sequences, request=numbers[sequences])


def _tokens_out_ns(query: Query, steps: pd.DataFrame) -> Integers:
    """The host ends a step when it has queued the work, and the token exists once the device has done it."""
    ends = bounds(steps)[1]
    if len(steps):
        done = query.at_any_time().in_steps(steps["step"].unique().tolist()).map_steps(_device_done)
        ends = np.maximum(ends, pick(done["done_ns"], locate_rows(done[["step", *PROCESS]], steps)))
    return pd.Series(ends).groupby(steps["sequence"].to_numpy()).cummax().to_numpy(np.int64)


def _device_done(query: Query) -> pd.DataFrame:
    steps = read_steps(query)
    tasks = read_tasks(query, "start_ns", "duration_ns", "op", "call", *PROCESS)
    done_ns = np.zeros(len(steps) + 1, np.int64)
    np.maximum.at(done_ns, step_of_tasks(query, steps, tasks), bounds(tasks)[1])
    return steps.assign(done_ns=done_ns[:-1])
