"""Numbers the devices that a host's processes use, and writes their summaries."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap.collectors.ring.layout import RUNTIMES
from optap.collectors.ring.reader import Records
from optap.collectors.ring.texts import Texts
from optap.hardware.cpu_limits import allowed_cores, quota_millicores
from optap.hardware.identity import Identity, resolve
from optap.records import DEVICES, Batch
from optap.util import text
from optap.util.arrays import Flags, Integers, factorize, int_array

_HOST = 0
_ORDINAL_BITS = 24
_VENDORS = {"cuda": "nvidia", "hip": "amd", "ascend": "huawei"}
_CPU_VENDORS = {"GenuineIntel": "intel", "AuthenticAMD": "amd"}


class HostDevices:
    """An accelerator is a device per process that uses it. The CPU is one per rank, shared with its workers."""

    def __init__(self) -> None:
        self.launching_runtimes: set[str] = set()
        self._count = 0
        self._cpus: dict[int, int] = {}
        self.rank_pids: dict[int, int] = {}  # each rank's first process
        self._summaries: list[Batch] = []

    def take_summaries(self) -> list[Batch]:
        summaries, self._summaries = self._summaries, []
        return summaries

    def cpu(self, rank: int, pid: int) -> int:
        if rank not in self._cpus:
            self.rank_pids[rank] = pid
            memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            limits: dict[str, Any] = {"allowed_cores": allowed_cores(pid), "quota_millicores": quota_millicores(pid)}
            self._cpus[rank] = self.add(
                _HOST, _cpu_identity(), rank, pid, cores=os.cpu_count(), memory_bytes=memory_bytes, **limits
            )
        return self._cpus[rank]

    def add(self, key: int, identity: Identity, rank: int, pid: int, simulated: bool = False, **facts: Any) -> int:
        summary = DEVICES.batch(
            1,
            device=self._count,
            ordinal=key & ((1 << _ORDINAL_BITS) - 1),
            runtime=_runtime(key),
            host=text.valid(socket.gethostname()),
            simulated=simulated,
            rank_id=rank,
            pid=pid,
            **identity.columns,
            **facts,
        )
        self._summaries.append(summary)
        self._count += 1
        return self._count - 1


class ProcessDevices:
    def __init__(self, host: HostDevices, rank: int, pid: int) -> None:
        self._host, self._pid = host, pid
        self._numbers: dict[int, int] = {}
        self.set_rank(rank)

    def set_rank(self, rank: int) -> None:
        self._rank = rank
        self._numbers[_HOST] = self._host.cpu(rank, self._pid)

    def declare(self, records: Records, texts: Texts) -> None:
        for record in records:
            if (key := int(record["device"])) in self._numbers:
                continue
            name, vendor, target, enforced, uuid = (
                texts.optional(int(record[field])) for field in ("name", "vendor", "target", "enforced_name", "uuid")
            )
            self._numbers[key] = self._host.add(
                key,
                resolve(name or "", vendor=vendor or _VENDORS.get(_runtime(key)), target=target, enforced=enforced),
                self._rank,
                self._pid,
                bool(record["simulated"]),
                uuid=uuid,
                cores=int(record["cores"]) or None,
                memory_bytes=int(record["memory_bytes"]) or None,
            )

    def note_launches(self, keys: npt.NDArray[Any]) -> None:
        self._host.launching_runtimes.update(_runtime(key) for key in factorize(keys)[1].tolist())

    def numbers(self, keys: npt.NDArray[Any]) -> Integers:
        codes, distinct = factorize(keys)
        for key in distinct.tolist():
            if key not in self._numbers:  # its summary was dropped, and its rows must still lead somewhere
                identity = resolve("unknown", vendor=_VENDORS.get(_runtime(key)))
                self._numbers[key] = self._host.add(key, identity, self._rank, self._pid)
        return np.array([self._numbers[key] for key in distinct.tolist()], np.int64).take(codes)

    def accelerators(self, keys: npt.NDArray[Any]) -> pa.Array:
        """As `numbers`, with null for the host."""
        return int_array(self.numbers(keys), keys != _HOST)


def on_ascend(keys: npt.NDArray[Any]) -> Flags:
    return np.asarray(keys >> _ORDINAL_BITS == RUNTIMES.index("ascend"))


def _runtime(key: int) -> str:
    return RUNTIMES[min(key >> _ORDINAL_BITS, len(RUNTIMES) - 1)]


def _cpu_identity() -> Identity:
    facts: dict[str, str] = {}
    with suppress(OSError):
        first_cpu = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
        facts = {
            key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.split("\n"))
        }
    arch = os.uname().machine
    vendor = _CPU_VENDORS.get(facts.get("vendor_id", ""), "unknown")
    return Identity(facts.get("model name") or arch, vendor, arch, "cpu", arch)
