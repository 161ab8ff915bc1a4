"""One Parquet file of a frame: its name and its encodings."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from optap.records import Frame
from optap.store.manifest import FORMAT_VERSION, Part
from optap.store.part_file import checksum
from optap.util.arrays import raw_values

ROW_GROUP_ROWS = 1 << 20
_MEASURED = ("duration_ns", "self_ns")  # too varied for a dictionary, and zstd is slow on unpacked integers


def part_name(first_commit: int, last_commit: int) -> str:
    """Names sort in row order, so other tools read a folder in that order too."""
    return f"{first_commit:09}-{last_commit:09}.parquet"


def commits_of(part: Part) -> tuple[int, int]:
    first, last = part.file.removesuffix(".parquet").split("-")
    return int(first), int(last)


def write_part(file: pa.NativeFile, name: str, frame: Frame, tables: Iterable[pa.Table]) -> Part:
    """Returns a part that still needs `with_checksum`."""
    rows, unfinished, bounds = 0, 0, []
    with _writer(file, frame) as writer:
        for table in tables:
            writer.write_table(table.unify_dictionaries(), ROW_GROUP_ROWS)
            rows += table.num_rows
            if "finished" in table.column_names:
                unfinished += sum(chunk.false_count for chunk in table["finished"].chunks)
            if "start_ns" in table.column_names:
                starts = [raw_values(chunk) for chunk in table["start_ns"].chunks if len(chunk)]
                bounds += [int(bound) for each in starts for bound in (each.min(), each.max())]
    return Part(name, rows, min(bounds, default=None), max(bounds, default=None), unfinished)


def with_checksum(part: Part, file: pa.NativeFile) -> Part:
    return msgspec.structs.replace(part, bytes=file.size(), crc32=checksum(file))


def encode_part(name: str, frame: Frame, table: pa.Table) -> tuple[Part, pa.Buffer]:
    """In memory, so that its size is known before it takes any of the disk."""
    stream = pa.BufferOutputStream()
    part = write_part(stream, name, frame, [table])
    content = stream.getvalue()
    return with_checksum(part, pa.BufferReader(content)), content


def _writer(file: pa.NativeFile, frame: Frame) -> pq.ParquetWriter:
    packed = [column.name for column in frame.columns if column.climbs or column.name in _MEASURED]
    return pq.ParquetWriter(
        file,
        frame.schema.with_metadata({"optap.format": str(FORMAT_VERSION)}),
        compression="zstd",
        compression_level=1,
        use_dictionary=[name for name in frame.schema.names if name not in packed],
        column_encoding=dict.fromkeys(packed, "DELTA_BINARY_PACKED"),
        write_statistics=[name for name in frame.schema.names if name in ("start_ns", "rank_id")],
        write_page_checksum=True,
        write_batch_size=1 << 14,
    )
