"""Which GPU each process meant by a CUDA device number."""

from __future__ import annotations

from optap.collectors.importers.nsys.database import Export
from optap.collectors.importers.parsing.runs import ABSENT, UNKNOWN, DeviceFacts


class Hardware:
    def __init__(self, export: Export) -> None:
        self._gpus: dict[int, DeviceFacts] = {}  # by Nsight's own number, which is not CUDA's
        self._by_process: dict[tuple[int, int], int] = {}
        columns = "id name uuid smCount totalMemory computeMajor computeMinor"
        for chunk in export.chunks("TARGET_INFO_GPU", "", columns):
            numbers = (chunk.integers(name).tolist() for name in columns.split() if name not in ("name", "uuid"))
            for name, uuid, id, cores, memory, major, minor in zip(
                chunk.values("name"), chunk.values("uuid"), *numbers, strict=True
            ):
                self._gpus[id] = DeviceFacts(
                    id,
                    name if name and isinstance(name, str) else UNKNOWN,
                    f"{major}.{minor}" if major > 0 and minor >= 0 else UNKNOWN,
                    uuid if uuid and isinstance(uuid, str) else None,
                    cores if cores > 0 else None,
                    memory if memory > 0 else None,
                )
        for chunk in export.chunks("TARGET_INFO_CUDA_DEVICE", "", "pid cudaId gpuId"):
            pids, cuda_numbers, ids = (chunk.integers(name).tolist() for name in ("pid", "cudaId", "gpuId"))
            self._by_process.update(zip(zip(pids, cuda_numbers, strict=True), ids, strict=True))

    def describe(self, pid: int, ordinal: int) -> DeviceFacts:
        if gpu := self._gpus.get(self._by_process.get((pid, ordinal), ABSENT)):
            return gpu._replace(ordinal=ordinal)
        # CUDA_VISIBLE_DEVICES may have renumbered the GPUs, so only what they all share is known.
        models = {gpu._replace(ordinal=ordinal, uuid=None) for gpu in self._gpus.values()}
        return models.pop() if len(models) == 1 else DeviceFacts(ordinal)
