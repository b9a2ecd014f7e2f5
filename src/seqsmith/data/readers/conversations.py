"""Reads conversations, and prompts with their answers, from records of any format."""

from collections.abc import Iterable, Iterator
from typing import Any

from seqsmith.data.readers.cells import checked_record
from seqsmith.data.readers.record import Record
from seqsmith.text.conversations import as_pair, conversation_in
from seqsmith.utils.lines import MAX_LINE


def read_conversations(records: Iterable[tuple[int, Any]]) -> Iterator[Record]:
    """Yield a pair for each record, which comes with its line."""
    for line, record in records:
        try:
            texts = as_pair(conversation_in(record))
        except (ValueError, RecursionError):
            yield Record(line, ("", ""), "no_text")
        else:
            yield checked_record(line, texts) if max(map(len, texts)) < MAX_LINE else Record(line, ("", ""), "too_long")
