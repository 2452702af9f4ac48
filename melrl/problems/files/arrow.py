"""Parquet files, and the Arrow tables that `datasets` holds."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from melrl.inputs.sizes import check_size, open_binary
from melrl.problems.columns import Rows

BATCH_ROWS = 64  # few, since Parquet stores a repeated cell once and a batch holds every copy
PARQUET_RATIO = 2000  # zstd finds repeats that gzip's window misses


def arrow_rows(batches: Iterable[pa.RecordBatch | pa.Table]) -> Rows:
    numbers = count(1)
    for batch in batches:
        for index, column in enumerate(batch.schema):
            if pa.types.is_float32(column.type):  # through its digits, or 0.1 becomes 0.10000000149011612
                batch = batch.set_column(index, column.name, batch[index].cast(pa.string()).cast(pa.float64()))
        for row in batch.to_pylist():
            yield next(numbers), row


def parquet_rows(path: Path) -> Rows:
    with open_binary(path, "is not a whole Parquet file", pa.ArrowException, OSError, UnicodeError) as file:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            check_size(path, group.total_byte_size, path.stat().st_size, PARQUET_RATIO)
        yield from arrow_rows(table.iter_batches(BATCH_ROWS, use_threads=False))
