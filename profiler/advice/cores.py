"""The rule for kernels whose blocks leave some of the cores idle."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optap.advice.findings import Finding, kernel_label, listed, took
from optap.advice.timeline import ProcessTimeline
from optap.query.columns import MISSING
from optap.query.grouping import first_known
from optap.util.arrays import Integers
from optap.util.text import plural

_FIXED_COST_NS = 10_000  # of a kernel, which more cores would not shorten
_MOST_ASCEND_CORES = {"ai_core": 36, "mixed": 36, "ai_vector": 72}


def idle_cores(timeline: ProcessTimeline) -> Iterator[Finding]:
    if not timeline.on_device:
        return
    kernels = timeline.kernels
    grid = kernels[["grid_x", "grid_y", "grid_z"]].to_numpy().astype(float).clip(1).prod(axis=1)
    on_gpu = ((kernels["engine"] == "gpu") & (kernels["grid_x"] > 0)).to_numpy()
    blocks, cores = np.where(on_gpu, grid, kernels["block_dim"]), _cores(timeline)
    known = (blocks > 0) & (cores > 0)
    blocks, cores = np.where(known, blocks, 1), np.where(known, cores, 1)
    # Ascend runs blocks in waves of one to a core. A GPU's core runs several at once, so only too few are sure to hurt.
    used = np.where(on_gpu, np.minimum(blocks / cores, 1), blocks / (np.ceil(blocks / cores) * cores))
    lost_ns = (kernels["duration_ns"].to_numpy() - _FIXED_COST_NS) * (1 - used)
    chosen = (used <= np.where(on_gpu, 0.5, 0.75)) & (lost_ns > 0)
    # Half, since a kernel that is bound by memory gains less from more cores.
    rows = kernels.assign(blocks=blocks, cores=cores, gain_ns=lost_ns / 2)[chosen]
    if rows.empty:
        return
    rows["kind"] = first_known(rows["op_type"], rows["name"])
    totals = rows.groupby(["kind", "blocks", "cores"], observed=True)[["gain_ns", "duration_ns"]].sum()
    top = totals.nlargest(3, "gain_ns").reset_index()
    examples = [
        f"{kernel_label(row['kind'])} ({plural(int(row['blocks']), 'block')} on {row['cores']} cores, "
        f"{took(row['duration_ns'])})"
        for row in top[top["gain_ns"] >= top["gain_ns"].iloc[0] / 5].to_dict("records")
    ]
    yield Finding(
        "idle_cores",
        "Kernels have too few blocks to fill the device" if on_gpu.any() else "Block dims leave cores idle",
        f"{plural(len(rows), 'kernel')} left cores unused for {took(rows['duration_ns'].sum())}, "
        f"mostly in {listed(examples)}.",
        "In a kernel of your own, split the work into "
        f"{'at least as many blocks as there are cores' if on_gpu.any() else 'a multiple of the number of cores'}. "
        "For a library's, give it more to split: a larger batch, or several calls batched into one.",
        timeline.faster(rows, rows["gain_ns"]),
        source=timeline.source(rows["op"], rows["gain_ns"]),
    )


def _cores(timeline: ProcessTimeline) -> Integers:
    """How many cores of its own kind each kernel could have had, or 0 where that is unknown."""
    kernels, model = timeline.kernels, timeline.model
    reported = MISSING if timeline.device is None else int(timeline.device["cores"])
    main = reported if reported > 0 else model.cores if model else 0
    cores = np.where(kernels["engine"] == "gpu", main, 0)
    for engine, most in _MOST_ASCEND_CORES.items():
        own = (kernels["engine"] == engine).to_numpy()
        count = main if engine != "ai_vector" else (model.vector_cores or main) if model else 0
        # Ascend's files do not name the chip, but its libraries' large kernels take one block for each core.
        blocks = kernels["block_dim"].to_numpy()[own]
        cores[own] = count or blocks[blocks <= most].max(initial=0)
    return cores
