"""The records in a ring, as probe/records.h lays them out."""

from enum import IntEnum

import numpy as np

from optap.collectors.ring.shared import PAYLOAD_BYTES


class Kind(IntEnum):
    CONTINUATION = 1
    TEXT = 2
    DEVICE_SUMMARY = 3
    OP = 4
    RANGE = 5
    CALL = 6
    STEP = 7
    KERNEL = 8
    TRANSFER = 9
    MEMORY = 10
    MSTX = 11
    MEMORY_CALL = 12
    SYNC = 13
    OVERHEAD = 14
    CAPTURE = 15
    ROW = 16
    HOLDING = 17
    FAILURE = 18


RUNTIMES = ("host", "cuda", "hip", "ascend", "opencl", "other")
ENGINES = ("unknown", "gpu", "cpu", "ai_core", "ai_vector", "mixed", "ai_cpu", "dsa", "link")
TIMINGS = ("device", "event", "enqueue", "simulated")
HOST_MEMORIES = (None, "pageable", "pinned")
DIRECTIONS = ("unknown", "host_to_host", "host_to_device", "device_to_host", "device_to_device", "peer_to_peer", "fill")
SYNC_KINDS = ("device", "stream", "event", "stream_wait")
CAUSES = ("other", "compile", "launch", "profiler")
MEMORY_EVENTS = ("alloc", "free", "sample")
MOMENTS = ("interval", "step", "rise", "failure")
ACTIONS = ("allocate", "adopt", "retain", "free", "read", "write", "use", "pass", "bind", "launch", "return", "exit")
SPACES = ("any", "device", "host", "object")
STEP_SOURCES = ("optimizer", "explicit", "decoding")


def _struct(**fields: object) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


SCOPE = _struct(
    id="i8", parent="i8", start_ns="i8", duration_ns="i8", children_ns="i8", value="i8", name="u4", detail="u4"
)
ORIGIN = _struct(op="i8", call="i8", sequence="i8", bytes="i8", group="u4", stack="u4")
DETAIL = _struct(
    graph_node="i8",
    capture_op="i8",
    graph="u4",
    context="u4",
    registers="u4",
    shared_memory_bytes="u4",
    source_device="u4",
    destination_device="u4",
)
KERNEL = _struct(
    origin=ORIGIN,
    start_ns="i8",
    duration_ns="i8",
    stream="i8",
    grid="(3,)u4",
    block="(3,)u4",
    name="u4",
    op_type="u4",
    device="u4",
    engine="u1",
    timing="u1",
    communication="u1",
    random="u1",
    detail="u4",
)
# A kernel on the DSA engine, which has these in place of a grid.
RANDOM_TASK = np.dtype(
    {"names": ["seed", "random_count"], "formats": ["i8", "i8"], "offsets": [64, 72], "itemsize": KERNEL.itemsize}
)
TRANSFER = _struct(
    origin=ORIGIN,
    start_ns="i8",
    duration_ns="i8",
    stream="i8",
    bytes="i8",
    device="u4",
    direction="u1",
    timing="u1",
    host_memory="u1",
    detail="u4",
)
QUEUE = _struct(stream="i8", device="u4", context="u4")
SYNC = _struct(
    op="i8", call="i8", awaited_call="i8", start_ns="i8", duration_ns="i8", waiting=QUEUE, awaited=QUEUE, kind="u1"
)
OVERHEAD = _struct(op="i8", call="i8", start_ns="i8", duration_ns="i8", name="u4", cause="u1")
CAPTURE = _struct(op="i8", stack="u4", inputs="u4")
ROW = _struct(json="u4")
MEMORY = _struct(
    op="i8",
    start_ns="i8",
    address="i8",
    bytes="i8",
    reserved_bytes="i8",
    allocator="u4",
    device="u4",
    event="u1",
    caller="u4",
)
HELD = _struct(bytes="i8", small_bytes="i8", least_bytes="i8", blocks="i8")
HOLDING = _struct(start_ns="i8", held=HELD, caller="u4", device="u4", moment="u1")
FAILURE = _struct(
    op="i8", start_ns="i8", bytes="i8", allocated_bytes="i8", reserved_bytes="i8", stack="u4", caller="u4", device="u4"
)
DEVICE = _struct(
    memory_bytes="i8",
    cores="i4",
    device="u4",
    vendor="u4",
    name="u4",
    target="u4",
    enforced_name="u4",
    uuid="u4",
    simulated="u1",
)
MEMORY_CALL = _struct(
    start_ns="i8",
    address="i8",
    owner="i8",
    bytes="i8",
    value="i8",
    name="u4",
    caller="u4",
    tid="u4",
    action="u1",
    space="u1",
    runtime="u1",
)
MSTX = _struct(
    start_ns="i8",
    pc="u8",
    file="u4",
    line="u4",
    device="u4",
    launch="u4",
    block="u4",
    interface_id="u4",
    length="u4",
    stored="u4",
)
TEXT = _struct(id="u4", length="u4")

SLOT = _struct(lap="u2", kind="u1", tid="u4", scope=SCOPE)
assert SCOPE.itemsize == PAYLOAD_BYTES
