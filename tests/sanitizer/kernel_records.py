"""Kernel records as JSON Lines, and the checks run on them without storing a session."""

import json

import pyarrow as pa

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.mstx.reader import MstxReader
from optap.records import DEVICES, MSTX
from optap.sanitizer import choose_parts
from optap.sanitizer.checks import KernelChecks
from optap.sanitizer.findings import Verdict
from optap.sanitizer.model.program import KernelProgram

GM = 0x10000


def write_records(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def program_of(folder, records):
    batches = list(MstxReader(write_records(folder / "records.jsonl", records), 0, ImportContext()).read())
    devices = pa.concat_tables(table for frame, table in batches if frame is DEVICES)
    return KernelProgram([table for frame, table in batches if frame is MSTX], devices)


def verdict_of(folder, records, checks=None):
    verdict = Verdict(choose_parts(checks))
    KernelChecks(program_of(folder, records)).run(verdict)
    return verdict


def begin(cores=1, **more):
    return {"kind": "kernel_begin", "name": "k", "cores": cores, **more}


def alloc(address, size, *, filled=False):
    kinds = ("alloc", "host_write") if filled else ("alloc",)
    return [{"kind": kind, "address": address, "bytes": size} for kind in kinds]


def copy(dst, src, length=1, kind="data_copy", **more):
    """Each of `dst` and `src` is a space and an address."""
    places = {"dst_space": dst[0], "dst_address": dst[1], "src_space": src[0], "src_address": src[1]}
    return {"kind": kind, **places, "burst_length": length, **more}
