"""The control file and the ring's header, as probe/shared.h lays them out."""

import ctypes

RING_VERSION = 2
SLOT_BYTES = 64
PAYLOAD_BYTES = 56
OPEN_SCOPES = 8192
MIN_RING_SLOTS = 64
TEXT_LIFETIME = 1 << 17


class Control(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32),
        ("recording", ctypes.c_uint32),
        ("ring_slots", ctypes.c_uint32),
        ("switches", ctypes.c_uint32),
        ("patience_ns", ctypes.c_int64),
        ("opened_ns", ctypes.c_int64),
        ("closed_ns", ctypes.c_int64),
        ("pool_slots", ctypes.c_int64),
        ("at_work_until_ns", ctypes.c_int64),
        ("_to_next_line", ctypes.c_char * 8),
        ("next_id", ctypes.c_uint64),
        ("dropped", ctypes.c_uint64),
        ("spare_slots", ctypes.c_int64),
        ("_to_budget", ctypes.c_char * 40),
        ("has_budget", ctypes.c_uint32),
        ("chance", ctypes.c_uint32),
        ("follows_up", ctypes.c_uint32),
        ("stepping_since_ns", ctypes.c_int64),
        ("stepping_until_ns", ctypes.c_int64),
        ("overdue_ns", ctypes.c_int64),
        ("choices", ctypes.c_uint32 * 54),
    )


class RingHeader(ctypes.Structure):
    """The open scopes follow it, and then the ring's slots."""

    _fields_ = (
        ("capacity", ctypes.c_uint32),
        ("pid", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("exited", ctypes.c_uint32),
        ("awaited", ctypes.c_int64),
        ("worker", ctypes.c_uint32),
        ("forked", ctypes.c_uint32),
        ("must_go_on", ctypes.c_uint32),
        ("timed_ops", ctypes.c_uint32),
        ("callbacks_fs", ctypes.c_int64),
        ("_to_head", ctypes.c_char * 16),
        ("head", ctypes.c_uint64),
        ("usable", ctypes.c_uint32),
        ("_to_tail", ctypes.c_char * 52),
        ("tail", ctypes.c_uint64),
        ("_to_open", ctypes.c_char * 56),
    )
