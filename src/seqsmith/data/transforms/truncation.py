"""Shortens a source that is too long for a model whose task forbids splitting it."""

from bisect import bisect
from collections.abc import Sequence

from seqsmith.config import DecodingSettings
from seqsmith.data.transforms.base import Transform, Translate, Translation
from seqsmith.tasks.base import Task
from seqsmith.utils import log


class Truncation(Transform):
    """Keeps the start of an over-long source, as training did. A blank line stays blank."""

    def __init__(self, task: Task, decoding: DecodingSettings) -> None:
        self._vocab, self._longest = task.vocab.source, min(decoding.piece_length, task.position_room)

    def around_decoding(self, translate: Translate, lines: Sequence[str]) -> list[list[Translation]]:
        texts = [line.strip() for line in lines]
        lengths = list(map(len, self._vocab.encode(texts)))
        if long := [text for text, length in zip(texts, lengths, strict=True) if length > self._longest]:
            log.warning(
                f"the model read only the first {self._longest} tokens of {len(long)} input(s), such as "
                f"{long[0][:60]!r}. --piece-length sets that limit, up to the positions that the model has."
            )
        pairs = zip(texts, lengths, strict=True)
        found = iter(translate([self._start(text) if size > self._longest else text for text, size in pairs if size]))
        return [next(found) if length else [Translation("", 0.0)] for length in lengths]

    def _start(self, text: str) -> str:
        def length(end: int) -> int:
            return len(self._vocab.encode([text[:end]])[0])

        return text[: bisect(range(len(text)), self._longest, key=length) - 1].rstrip()
