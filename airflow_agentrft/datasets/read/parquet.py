"""Reads Parquet as JSON rows. A small file can unpack to gigabytes, so each read is sized before it is made."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.text import UnreadableError

_MAX_BATCH_ROWS = 64
#: The most that one read may unpack. It is above the limit on a row, because a row's size can only be bounded.
_MAX_READ_BYTES = 512 * limits.MIB
_BYTES_PER_VALUE = 32


def parquet_rows(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    import pyarrow

    # Parquet is read from its end, so it goes to disk first.
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(file, spool)
        encode, unpacked = msgspec.json.Encoder(enc_hook=str).encode, 0
        try:
            for number, line in enumerate(map(encode, _rows(spool)), start=1):
                unpacked += len(line)
                if len(line) > limits.MAX_ROW_BYTES:
                    raise UnreadableError(limits.ROW_TOO_LONG, number)
                if unpacked > limits.MAX_UNPACKED_BYTES:
                    raise UnreadableError(limits.TOO_LARGE)
                yield number, line
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UnreadableError("its Parquet data is damaged or cut short. Write it again") from error


def _rows(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=limits.MIB, pre_buffer=False)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    if sum(group.total_byte_size for group in groups) > limits.MAX_UNPACKED_BYTES:
        raise UnreadableError(limits.TOO_LARGE)
    has_maps = "map<" in str(table.schema_arrow.types)
    for index, group in enumerate(groups):
        if not group.num_rows:
            continue
        columns = [group.column(position) for position in range(group.num_columns)]
        size = max(_row_bytes(file, table.metadata, index, columns), 1)
        if size > _MAX_READ_BYTES:
            raise UnreadableError(limits.ROW_TOO_LONG)
        # This encoding lets each value repeat most of the one before it, and keeps no dictionary to measure.
        unbounded = any("DELTA_BYTE_ARRAY" in column.encodings for column in columns)
        batch_rows = 1 if unbounded else max(1, min(_MAX_BATCH_ROWS, limits.MAX_ROW_BYTES // size))
        for batch in table.iter_batches(batch_rows, row_groups=[index], use_threads=False):
            yield from map(_with_objects, batch.to_pylist()) if has_maps else batch.to_pylist()


def _with_objects(value: Any) -> Any:
    """Arrow gives a map, such as a span's attributes, as a list of pairs."""
    if type(value) is dict:
        return {name: _with_objects(inner) for name, inner in value.items()}
    if type(value) is list and value and type(value[0]) is tuple:
        return {str(name): _with_objects(inner) for name, inner in value}
    return list(map(_with_objects, value)) if type(value) is list else value


def _row_bytes(file: IO[bytes], metadata: Any, index: int, columns: list[Any]) -> int:
    """How large a row of one group may be: its share of the group, and the longest dictionary entry for each value."""
    from pyarrow.parquet import ParquetFile

    rows = metadata.row_group(index).num_rows
    unpacked = sum(column.total_uncompressed_size for column in columns)
    if unpacked > max(_MAX_READ_BYTES, limits.MAX_GZIP_RATIO * sum(column.total_compressed_size for column in columns)):
        raise UnreadableError(limits.TOO_PACKED)
    size: int = (unpacked + _BYTES_PER_VALUE * sum(column.num_values for column in columns)) // rows
    for position, column in enumerate(columns):
        if size <= _MAX_READ_BYTES and column.has_dictionary_page and column.physical_type == "BYTE_ARRAY":
            # Read like this, a value that many rows repeat is held once.
            encoded = ParquetFile(file, metadata=metadata, read_dictionary=[position], pre_buffer=False)
            batches = encoded.reader.iter_batches(_MAX_BATCH_ROWS, [index], [position], use_threads=False)
            size += _longest_entry(next(batches).column(0)) * column.num_values // rows
    return size


def _longest_entry(array: Any) -> int:
    """`array` is one column, perhaps inside lists and structs."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return compute.max(compute.binary_length(array.dictionary)).as_py() or 0
    if types.is_struct(array.type):
        return _longest_entry(array.field(0))
    return _longest_entry(array.values) if types.is_nested(array.type) else 0
