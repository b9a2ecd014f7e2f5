"""The record that every reader of a corpus yields, and the block in which many records travel together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import not_
from typing import Literal, NamedTuple

from seqsmith.utils.lines import CHUNK

Fault = Literal["empty", "too_long", "columns", "header", "no_text", "bad_unicode", "unfinished"]
Tokens = tuple[list[int], ...]


class Record(NamedTuple):
    line: int
    texts: tuple[str, ...]  # a line or a document; or a source and a target
    fault: Fault | None = None  # why it cannot be trained on
    continued: bool = False  # whether it continues the record before it, whose text was too long to hold whole
    tokens: Tokens | None = None  # the ids, for a file that holds ids and not text
    corpus: int = 0  # in a validation set, the number of the corpus that it belongs to
    languages: tuple[str, ...] = ()  # in a validation set, the pair's two languages by the model's own codes


@dataclass
class Block:
    """Consecutive records, held by column so that they can be processed without Python code for each.

    Where a block ends depends on how the file was saved, so no result may depend on it.
    """

    lines: Sequence[int]
    columns: list[list[str]]  # the texts; or the sources and the targets
    faults: dict[int, Fault] = field(default_factory=dict)  # by index in the block, in no particular order
    continued: set[int] = field(default_factory=set)
    tokens: list[Tokens] | None = None

    @classmethod
    def of_columns(cls, lines: Sequence[int], columns: Iterable[Iterable[str]]) -> "Block":
        """Strip the texts, and mark the records that have an empty one."""
        block = cls(lines, [list(map(str.strip, column)) for column in columns])
        for column in block.columns:
            if not all(column):
                block.faults.update(dict.fromkeys(compress(count(), map(not_, column)), "empty"))
        return block

    @classmethod
    def of_records(cls, records: Sequence[Record]) -> "Block":
        return cls(
            [record.line for record in records],
            list(map(list, zip(*(record.texts for record in records), strict=True))),
            {index: record.fault for index, record in enumerate(records) if record.fault},
            {index for index, record in enumerate(records) if record.continued},
            [record.tokens for record in records if record.tokens] or None,
        )

    def __len__(self) -> int:
        return len(self.lines)

    def reject(self, index: int, fault: Fault) -> None:
        """Mark a record that could not be read. It keeps no text."""
        self.faults[index] = fault
        for column in self.columns:
            column[index] = ""

    def records(self) -> Iterator[Record]:
        for index, (line, texts) in enumerate(zip(self.lines, zip(*self.columns, strict=True), strict=True)):
            tokens = self.tokens[index] if self.tokens else None
            yield Record(line, texts, self.faults.get(index), index in self.continued, tokens)


def in_blocks(records: Iterable[Record]) -> Iterator[Block]:
    held, size = [], 0
    for record in records:
        held.append(record)
        size += sum(map(len, record.texts)) + 16
        if size > CHUNK:
            yield Block.of_records(held)
            held, size = [], 0
    if held:
        yield Block.of_records(held)


def in_records(blocks: Iterable[Block]) -> Iterator[Record]:
    for block in blocks:
        yield from block.records()
