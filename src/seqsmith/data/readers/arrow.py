"""Reads Parquet and Arrow files a batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seqsmith.data.readers.json_stream import MAX_RECORD
from seqsmith.utils import UserError
from seqsmith.utils.errors import first_line
from seqsmith.utils.lines import CHUNK

_MOST_ROWS = 2048


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(f"{path} is damaged, or cannot be read as Parquet or Arrow: {first_line(error)}") from error


def _rows_at_once(path: Path, size: int, rows: int) -> int:
    if size > MAX_RECORD * max(1, rows):
        raise UserError(f"{path}: a record must have under {MAX_RECORD:,} bytes")
    return max(1, min(_MOST_ROWS, 2 * CHUNK * rows // max(1, size)))


def arrow_batches(path: Path, kind: str, names: list[str] | None = None) -> Iterator[tuple[range, Any]]:
    """Yield record batches, with the numbers of their rows. Columns that are not in `names` may be left out."""
    done = 0
    with _errors(path):
        for batch in _parquet(path, names) if kind == "parquet" else _ipc(path):
            if len(batch):
                yield range(done + 1, done + len(batch) + 1), batch
            done += len(batch)


def _parquet(path: Path, names: list[str] | None) -> Iterator[Any]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            rows = _rows_at_once(path, group.total_byte_size, group.num_rows)
            yield from file.iter_batches(rows, [number], names, use_threads=False)


def _ipc(path: Path) -> Iterator[Any]:
    """Read either of Arrow's layouts: the file, which Feather is too, or the stream that `datasets` saves."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            file = pyarrow.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source)
        for batch in batches:
            batch.validate(full=True)  # Nothing else checks that a damaged file's offsets stay within it.
            rows = _rows_at_once(path, batch.nbytes, len(batch))
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def arrow_values(path: Path, batch: Any, field: Sequence[str | int]) -> tuple[list[Any], tuple[str | int, ...]]:
    """Return a field's values, as far as it leads through structs, and the part of the field that remains."""
    import pyarrow

    with _errors(path):
        values, rest = (batch.column(field[0]), tuple(field[1:])) if field else (batch, ())
        while rest and pyarrow.types.is_struct(values.type):
            values, rest = values.flatten()[values.type.get_field_index(rest[0])], rest[1:]
        return values.to_pylist(maps_as_pydicts="strict"), rest
