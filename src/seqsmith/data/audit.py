"""What the audit measures beside the counts: overlap with the validation data, lengths, and what a vocabulary loses."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from seqsmith.data.tally import Audit
from seqsmith.tasks.base import Sides
from seqsmith.utils.sequences import Ints, Texts
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.lists import ListVocabulary
from seqsmith.vocab.paired import sides_of


class Overlap:
    """Counts how much of the validation data the training data also holds."""

    def __init__(self, valid: Sequence[Texts]) -> None:
        paired = any(len(texts) == 2 for texts in valid)
        self._parts = (
            {"pairs": slice(2), "sources": slice(1), "targets": slice(1, 2)} if paired else {"texts": slice(1)}
        )
        self._unseen = {kind: {texts[part] for texts in valid} for kind, part in self._parts.items()}
        self._sizes = {kind: len(unseen) for kind, unseen in self._unseen.items()}

    def look_in(self, training: Sequence[Texts]) -> None:
        for kind, part in self._parts.items():
            self._unseen[kind].difference_update(texts[part] for texts in training)

    def report(self) -> dict[str, int]:
        return {kind: self._sizes[kind] - len(unseen) for kind, unseen in self._unseen.items()}


class Lengths:
    """A histogram of the tokens in each sequence, EOS included."""

    def __init__(self, max_length: int) -> None:
        self._counts = np.zeros(max_length + 1, dtype=np.int64)

    def add(self, lengths: Ints) -> None:
        np.add.at(self._counts, lengths, 1)

    def report(self) -> Audit:
        counts = np.trim_zeros(self._counts, "b")
        tokens = int(counts @ np.arange(len(counts)))
        median, long = np.searchsorted(counts.cumsum(), counts.sum() * np.array([0.5, 0.999])).tolist()
        return {
            "tokens": tokens,
            "median": median,
            "p99.9": long,
            "max": len(counts) - 1,
            "histogram": counts.tolist(),
        }


class Coverage:
    """Measures what a vocabulary loses of the text: unknown tokens, and text that does not decode to itself."""

    _ROUND_TRIPS = 2000

    def __init__(self, vocab: Vocabulary) -> None:
        self._vocab = vocab
        self._tokens, self._unknown = [0, 0], [0, 0]  # of the source, or the only text, and of the target
        self._tried = self._altered = 0
        self._lacking: Counter[str] = Counter()
        self._is_unknown = cache(lambda side, character: side.unk in side.encode([character])[0])

    def add(self, records: Sequence[Texts], encoded: Sequence[Sides]) -> None:
        sides = self._vocab.source, self._vocab
        columns = zip(sides, zip(*records, strict=True), zip(*encoded, strict=True), strict=False)
        for side, (vocab, texts, sequences) in enumerate(columns):
            self._add(side, vocab, texts, sequences)

    def _add(self, side: int, vocab: Vocabulary, texts: Sequence[str], sequences: Sequence[list[int]]) -> None:
        self._tokens[side] += sum(map(len, sequences))
        if (unk := vocab.unk) is not None:
            for text, tokens in zip(texts, sequences, strict=True):
                if unk in tokens:
                    self._unknown[side] += tokens.count(unk)
                    self._lacking.update(self._lacked(vocab, text))
        decoded = vocab.decode(sequences[: self._ROUND_TRIPS // 2] if self._tried < self._ROUND_TRIPS else [])
        self._tried += len(decoded)
        self._altered += sum(
            "".join(back.split()) != "".join(text.split()) for back, text in zip(decoded, texts, strict=False)
        )

    def _lacked(self, vocab: Vocabulary, text: str) -> list[str]:
        """Return what is unknown in the text: whole tokens for a word list, and characters for other vocabularies."""
        own = sides_of(vocab)[1]
        if isinstance(own, ListVocabulary):
            return own.missing(text)
        return [character for character in text if self._is_unknown(own, character)]

    def report(self) -> Audit:
        return {
            "size": self._vocab.size,
            "unknown_rate": sum(self._unknown) / max(1, sum(self._tokens)),
            "unknown_by_side": list(zip(self._unknown, self._tokens, strict=True)),
            "unknown_characters": dict(self._lacking.most_common(10)),
            "altered_rate": self._altered / max(1, self._tried),
        }
