"""What the audit measures beside its tallies: overlap, lengths and lost text. It is saved as data.json."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from seqsmith.data.example import Ints
from seqsmith.tasks.base import Sides
from seqsmith.text.record import Texts
from seqsmith.text.tally import Audit
from seqsmith.vocab import Vocabulary


class Overlap:
    """How much of the validation data the training data also holds."""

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

    def close(self) -> dict[str, int]:
        return {kind: self._sizes[kind] - len(unseen) for kind, unseen in self._unseen.items()}


class Lengths:
    """Tokens per sequence, EOS included."""

    def __init__(self, max_length: int) -> None:
        self._counts = np.zeros(max_length + 1, dtype=np.int64)

    def add(self, lengths: Ints) -> None:
        np.add.at(self._counts, lengths, 1)

    def close(self) -> Audit:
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


class Losses:
    """What an imported vocabulary does not keep. Ours keep everything."""

    _ROUND_TRIPS = 2000

    def __init__(self, vocab: Vocabulary) -> None:
        self._vocab = vocab
        self._tokens = self._unknown = self._tried = self._altered = 0
        self._suspects: Counter[str] = Counter()

    def add(self, records: Sequence[Texts], encoded: Sequence[Sides]) -> None:
        sides = self._vocab.source, self._vocab
        for vocab, texts, sequences in zip(sides, zip(*records, strict=True), zip(*encoded, strict=True), strict=False):
            self._add(vocab, texts, sequences)

    def _add(self, vocab: Vocabulary, texts: Sequence[str], sequences: Sequence[list[int]]) -> None:
        self._tokens += sum(map(len, sequences))
        if (unk := vocab.unk) is not None:
            for text, tokens in zip(texts, sequences, strict=True):
                if unk in tokens:
                    self._unknown += tokens.count(unk)
                    self._suspects.update(text)
        decoded = vocab.decode(sequences[: self._ROUND_TRIPS // 2] if self._tried < self._ROUND_TRIPS else [])
        self._tried += len(decoded)
        self._altered += sum(
            "".join(back.split()) != "".join(text.split()) for back, text in zip(decoded, texts, strict=False)
        )

    def close(self) -> Audit:
        characters = [character for character, _ in self._suspects.most_common()]
        encoded = zip(characters, self._vocab.encode(characters), strict=True)
        worst = [character for character, tokens in encoded if self._vocab.unk in tokens][:10]
        return {
            "size": self._vocab.size,
            "unknown_rate": self._unknown / max(1, self._tokens),
            "unknown_characters": {character: self._suspects[character] for character in worst},
            "altered_rate": self._altered / max(1, self._tried),
        }
