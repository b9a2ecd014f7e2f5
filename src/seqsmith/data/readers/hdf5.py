"""The HDF5 files that ColossalAI's RoBERTa trainer reads: four int32 tables of [rows, seq_len].

`masked_lm_positions` holds labels, despite its name: the original id where one was chosen, and -1 elsewhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from seqsmith.config.schema import MAX_SEQ_LEN
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Ints

NO_LABEL = -1
_TABLES = ("input_ids", "input_mask", "segment_ids", "masked_lm_positions")
_BLOCK_CELLS = 1 << 18


class MaskedRowWriter:
    def __init__(self, file: Any, seq_len: int) -> None:
        """Create the tables in an open h5py.File. They have no timestamps, so the same rows give the same bytes."""
        chunks = max(1, (1 << 16) // seq_len), seq_len
        self._tables = {
            name: file.create_dataset(
                name, (0, seq_len), "<i4", maxshape=(None, seq_len), chunks=chunks, track_times=False
            )
            for name in _TABLES
        }
        self._seq_len = seq_len

    def append(self, tokens: Ints, labels: Ints, lengths: Ints, frame: tuple[int, int, int]) -> None:
        """Write concatenated rows, with a label or NO_LABEL per token. `frame` is the ids of CLS, SEP and padding."""
        cls, sep, pad = frame
        columns = np.arange(self._seq_len)
        inside = (columns > 0) & (columns <= lengths[:, None])
        ids, answers = np.full(inside.shape, pad, dtype="<i4"), np.full(inside.shape, NO_LABEL, dtype="<i4")
        ids[:, 0], ids[np.arange(len(lengths)), lengths + 1] = cls, sep
        ids[inside], answers[inside] = tokens, labels
        real = (columns <= lengths[:, None] + 1).astype("<i4")
        for table, rows in zip(self._tables.values(), (ids, real, None, answers), strict=True):
            table.resize(len(table) + len(lengths), axis=0)
            if rows is not None:  # segment ids are all 0, so they need no writing: unwritten rows read as 0
                table[len(table) - len(rows) :] = rows


@contextmanager
def _opened(path: Path) -> Iterator[list[Any]]:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            if missing := [name for name in _TABLES if name not in file]:
                raise ValueError(f"it has no table {missing[0]}")
            tables = [file[name] for name in ("input_ids", "input_mask", "masked_lm_positions")]
            if len({table.shape for table in tables}) > 1 or not 2 < tables[0].shape[1] <= MAX_SEQ_LEN:
                raise ValueError(f"its tables must all be [rows, seq_len], with seq_len from 3 to {MAX_SEQ_LEN}")
            yield tables
    except (OSError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise UserError(f"{path} cannot be read as HDF5 from `seqsmith mask`: {error}") from error


def seq_len(path: Path) -> int:
    with _opened(path) as tables:
        return tables[0].shape[1]


def read_masked_rows(path: Path) -> Iterator[tuple[Ints, Ints]]:
    """Yield each row's ids and labels, without padding."""
    with _opened(path) as tables:
        step = max(1, _BLOCK_CELLS // tables[0].shape[1])
        for start in range(0, len(tables[0]), step):
            ids, real, labels = (table[start : start + step].astype(np.int64) for table in tables)
            for row, length in enumerate(real.sum(1).tolist()):
                yield ids[row, :length], labels[row, :length]
