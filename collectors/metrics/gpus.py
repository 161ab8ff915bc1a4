"""Reads the GPUs that the program uses, whoever made them."""

from __future__ import annotations

import importlib
import pkgutil
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from optap.collectors.metrics import vendors
from optap.errors import describe
from optap.transport.health import GpuReading

_Card = tuple[str, str]  # its vendor and UUID


class Gpu(NamedTuple):
    """A row of `devices`. Processes that share a card each have one."""

    device: int
    rank_id: int
    pid: int
    card: _Card


class Gpus:
    """`read` runs on one thread, and the rest on another."""

    def __init__(self) -> None:
        self.in_use: list[Gpu] = []
        self.troubles: deque[str] = deque()
        self._readers: dict[_Card, Callable[[], GpuReading] | None] = {}
        self._troubled: set[_Card] = set()

    def add(self, device: dict[str, Any]) -> None:
        if device["uuid"] and not device["simulated"] and device["vendor"] in _vendors():
            gpu = Gpu(device["device"], device["rank_id"], device["pid"], (device["vendor"], device["uuid"]))
            self.in_use = [*self.in_use, gpu]

    def remove(self, pids: set[int]) -> None:
        self.in_use = [gpu for gpu in self.in_use if gpu.pid not in pids]

    def read(self) -> Iterator[tuple[Gpu, GpuReading]]:
        readings: dict[_Card, GpuReading | None] = {}
        for gpu in self.in_use:
            if gpu.card not in readings:
                readings[gpu.card] = self._read(gpu.card)
            if reading := readings[gpu.card]:
                yield gpu, reading

    def _read(self, card: _Card) -> GpuReading | None:
        vendor, uuid = card
        try:
            if card not in self._readers:
                self._readers[card] = None
                self._readers[card] = importlib.import_module(f"{vendors.__name__}.{vendor}").open_gpu(uuid)
            read = self._readers[card]
            # Checked, since one figure out of range would have a whole status refused.
            return msgspec.convert(msgspec.structs.asdict(read()), GpuReading) if read else None
        except Exception as error:
            if card not in self._troubled:
                self._troubled.add(card)
                self.troubles.append(f"metrics of {uuid} are missing: {describe(error)}")
            return None


def _vendors() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(vendors.__path__)]
