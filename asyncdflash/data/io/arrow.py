"""Records from Arrow data: Parquet files, .arrow files and Hub datasets."""

from collections.abc import Iterable
from typing import IO, Any

from asyncdflash.data.io.causes import FileCause
from asyncdflash.data.io.records import NumberedRecords
from asyncdflash.errors import InputError

_PARQUET_BUFFER_BYTES = 1 << 20
_PARQUET_BATCH_ROWS = 256
# Large rows, such as those with images, are read in batches of about this size.
_PARQUET_BATCH_BYTES = 16 << 20
_IPC_FILE_MAGIC = b"ARROW1"


def read_parquet(binary: IO[bytes]) -> NumberedRecords:
    """Yield (row number, record) from a Parquet file, without holding a whole row group."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(binary, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max([1, *(group.total_byte_size // max(1, group.num_rows) for group in groups)])
    batch_rows = min(_PARQUET_BATCH_ROWS, 1 + _PARQUET_BATCH_BYTES // row_bytes)
    batches = table.iter_batches(batch_rows)
    return _number_rows(row for batch in batches for row in batch.to_pylist())


def read_arrow(binary: IO[bytes]) -> NumberedRecords:
    """Yield (row number, record) from an Arrow IPC file (Feather) or stream (`datasets`)."""
    import pyarrow.ipc

    start = binary.peek(len(_IPC_FILE_MAGIC))  # type: ignore[attr-defined]
    if start.startswith(_IPC_FILE_MAGIC):
        reader = pyarrow.ipc.open_file(binary)
        batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(binary)
    return _number_rows(row for batch in batches for row in batch.to_pylist())


def read_hub_dataset(source: str) -> NumberedRecords:
    """Yield (row number, record), streamed from the dataset `hub:org/name[:config[:split]]`."""
    name, _, config_and_split = source.removeprefix("hub:").partition(":")
    config, _, split = config_and_split.partition(":")
    try:
        import datasets

        rows = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        yield from _number_rows(rows.decode(False))  # An image then comes as its file's bytes.
    except ImportError as error:
        problem = f"{source}: {error}; run pip install 'asyncdflash[hub]'"
        raise InputError(problem, cause=FileCause.UNREADABLE) from error
    except Exception as error:  # Neither datasets nor what it calls has a common base for these.
        problem = f"{source} cannot be read as hub:name:config:split: {error}"
        raise InputError(problem, cause=FileCause.UNREADABLE) from error


def _number_rows(rows: Iterable[dict[str, Any]]) -> NumberedRecords:
    """Yield each row with its number, from 1, and without its null fields."""
    for number, row in enumerate(rows, start=1):
        yield number, _without_nulls(row)


def _without_nulls(value: Any) -> Any:
    """Drop the keys whose value is None, at any depth.

    Arrow gives each object the keys of all its siblings, which chat templates would print.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
