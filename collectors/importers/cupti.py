"""CUPTI's terms, which PyTorch's traces and Nsight Systems' exports share."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa

from optap.util.arrays import Flags, Integers, int_array, text_array

FUNCTION_LOADING, MODULE_LOADING = LOADING = ("Lazy Function Loading", "Runtime Triggered Module Loading")
EVENT_SYNC, STREAM_WAIT, STREAM_SYNC, CONTEXT_SYNC = SYNC_TYPES = range(1, 5)

_SYNC_KINDS = ("event", "stream_wait", "stream", "device")
_NOT_APPLICABLE = 2**32 - 1
_CAUSES = {
    "compile": "loading|compiler",
    "launch": "command buffer",
    "profiler": "flush|instrumentation|resource|buffer request|uvm",
}


def overhead_cause(name: str) -> str:
    return next((cause for cause, words in _CAUSES.items() if re.search(words, name.lower())), "other")


def is_query(call_name: str) -> bool:
    """CUPTI reports a query as a sync, though it does not wait."""
    return "Query" in call_name


def identifiers(values: Integers) -> pa.Array:
    """Of contexts, graphs and nodes, which count from one."""
    return int_array(values, (values > 0) & (values != _NOT_APPLICABLE))


def graph_columns(graphs: Integers, nodes: Integers) -> dict[str, pa.Array]:
    """Older files have only the node's id, whose upper half is its graph's."""
    return {"graph": identifiers(np.where(graphs > 0, graphs, nodes >> 32)), "graph_node": identifiers(nodes)}


def sync_columns(types: Integers, own: list[Integers], recorded: list[Integers]) -> dict[str, Any]:
    """Each list is the device, context and stream: of the sync's own record, and of where its event was recorded."""
    on_event = np.isin(types, (EVENT_SYNC, STREAM_WAIT))
    device, context, stream = (np.where(on_event, *sides) for sides in zip(recorded, own, strict=True))
    is_known = ~on_event | _is_stream(stream)
    return {
        "kind": text_array(types - EVENT_SYNC, _SYNC_KINDS),
        "device": own[0],
        "context": identifiers(own[1]),
        "stream": int_array(own[2], (types == STREAM_WAIT) & _is_stream(own[2])),
        "awaited_device": int_array(device, is_known),
        "awaited_context": identifiers(context * is_known),
        "awaited_stream": int_array(stream, (types != CONTEXT_SYNC) & _is_stream(stream)),
    }


def _is_stream(values: Integers) -> Flags:
    return np.asarray((values >= 0) & (values != _NOT_APPLICABLE))
