"""Pairs the lines of a source file and a target file."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from seqsmith.data.readers.record import Block
from seqsmith.utils import UserError
from seqsmith.utils.lines import Overlong


def read_sides(files: Sequence[Path], sides: Sequence[Iterator[list[str]]]) -> Iterator[Block]:
    """Pair the lines of a source and a target file, which `sides` yield many at a time."""
    sources, targets, done = list[str](), list[str](), 0
    while True:
        sources, targets = sources or next(sides[0], []), targets or next(sides[1], [])
        if not (size := min(len(sources), len(targets))):
            break
        block = Block.of_columns(range(done + 1, done + size + 1), (sources[:size], targets[:size]))
        for index in block.faults:
            if isinstance(sources[index], Overlong) or isinstance(targets[index], Overlong):
                block.reject(index, "too_long")
        yield block
        sources, targets, done = sources[size:], targets[size:], done + size

    counts, blank = [done, done], True
    for side, held in enumerate((sources, targets)):
        for line in chain(held, chain.from_iterable(sides[side])):
            counts[side] += 1
            blank = blank and not (line.strip() or isinstance(line, Overlong))
    if not blank:  # Blank lines at the end of one file misalign nothing.
        raise UserError(
            f"{files[0]} has {counts[0]} lines and {files[1]} has {counts[1]}. The two sides must match line by line."
        )
