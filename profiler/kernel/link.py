"""Sends a machine's reports to the `optap run --sanitize` or `profile(sanitize=True)` around it, if there is one."""

from __future__ import annotations

import ctypes
import functools
import os
import struct

from optap.markers import CORE_VARIABLE, adopt_settings
from optap.sanitizer import SANITIZE_VARIABLE
from optap.sanitizer.interfaces import Site
from optap.util.text import to_bytes

_ASCEND = 3 << 24  # OPTAP_DEVICE in probe/records.h
_SITE = struct.Struct("PQIIII")  # optap_mstx_site

# Machines share the process's devices as long as they are of one chip.
_ordinals: dict[tuple[str, int], int] = {}


class _DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_uint32),
        *((name, ctypes.c_char_p) for name in ("vendor", "name", "target", "uuid")),
        ("cores", ctypes.c_int32),
        ("memory_bytes", ctypes.c_int64),
        ("simulated", ctypes.c_bool),
    )


@functools.cache
def _load_core(path: str) -> ctypes.CDLL:
    core = ctypes.CDLL(path)
    numbers, pointer = (ctypes.c_uint32,) * 2, ctypes.c_char_p
    core.optap_record_mstx.argtypes = [pointer, *numbers, pointer, ctypes.c_size_t]
    core.optap_record_mstx.restype = None
    return core


@functools.cache
def _c_string(text: str | None) -> tuple[int, object]:
    """Its address, and what keeps it there."""
    held = ctypes.create_string_buffer(to_bytes(text or ""))
    return ctypes.addressof(held) if text else 0, held


class Link:
    def __init__(self, chip: str, devices: int) -> None:
        self._chip = chip
        self._devices = [_ASCEND | _ordinals.setdefault((chip, index), len(_ordinals)) for index in range(devices)]
        self._core: ctypes.CDLL | None = None
        self._generation = 0

    def connect(self) -> bool:
        """Returns whether it has just met a recording that has not heard from this machine before."""
        adopt_settings()
        path = os.environ.get(CORE_VARIABLE) if SANITIZE_VARIABLE in os.environ else None
        try:
            self._core = core = _load_core(path) if path else None
        except OSError:
            self._core = core = None
        if core is None or self._generation == (generation := core.optap_generation()):
            return False
        self._generation, name = generation, to_bytes(self._chip)
        for device in self._devices:
            core.optap_declare_device(ctypes.byref(_DeviceInfo(device, b"huawei", name, name, simulated=True)))
        return True

    def send(self, site: Site, interface_id: int, length: int, buffer: bytes | None) -> None:
        if self._core:
            file, device = _c_string(site.file)[0], self._devices[site.device]
            packed = _SITE.pack(file, site.pc, site.line, site.launch, site.block, device)
            self._core.optap_record_mstx(packed, interface_id, length, buffer, len(buffer or b""))
