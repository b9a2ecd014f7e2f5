"""What the audit measures beside the counts: overlap with the validation data, lengths, and what a vocabulary loses."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from seqsmith.data.tally import Audit
from seqsmith.utils.sequences import Flags, Ints, Texts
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

    _ROUND_TRIPS = 1000

    def __init__(self, vocab: Vocabulary) -> None:
        self._vocab = vocab
        self._unknown: tuple[dict[str, bool], ...] = ({}, {})  # for each side, whether a character is unknown

    def measure(
        self, columns: Sequence[list[str]], encoded: Sequence[tuple[Ints, Ints]], chosen: Flags, round_trips: bool
    ) -> Counter[str]:
        """Return counts on the chosen records, which add up over blocks. Tokens come end to end, with their lengths."""
        counts = Counter[str]()
        for side, (tokens, lengths) in enumerate(encoded):
            vocab, texts, ends = (self._vocab.source, self._vocab)[side], columns[side], lengths.cumsum()
            owners = ends.searchsorted(np.flatnonzero(tokens == vocab.unk), side="right")
            owners = owners[chosen[owners]]
            counts |= {f"tokens {side}": int(lengths[chosen].sum()), f"unknown {side}": len(owners)}
            lacked = self._lacked(side, vocab, [texts[index] for index in np.unique(owners)])
            counts.update({f"lacks {text}": count for text, count in lacked.items()})
            tried = np.flatnonzero(chosen)[: self._ROUND_TRIPS if round_trips else 0]
            decoded = vocab.decode([tokens[ends[index] - lengths[index] : ends[index]].tolist() for index in tried])
            for index, back in zip(tried, decoded, strict=True):
                counts.update(tried=1, altered=int("".join(back.split()) != "".join(texts[index].split())))
        return counts

    def _lacked(self, side: int, vocab: Vocabulary, texts: list[str]) -> dict[str, int]:
        """Count what is unknown in the texts: whole tokens for a word list, and characters for other vocabularies."""
        own, unknown = sides_of(vocab)[1], self._unknown[side]
        if isinstance(own, ListVocabulary):
            return Counter(token for text in texts for token in own.missing(text))
        counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), "<u4"))
        found = {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}
        for character in found.keys() - unknown.keys():
            unknown[character] = own.unk in own.encode([character])[0]
        return {character: count for character, count in found.items() if unknown[character]}

    def report(self, counts: Counter[str]) -> Audit:
        unknown, tokens = ([counts[f"{name} {side}"] for side in (0, 1)] for name in ("unknown", "tokens"))
        lacking = Counter({name[6:]: count for name, count in counts.items() if name.startswith("lacks ")})
        return {
            "size": self._vocab.size,
            "unknown_rate": sum(unknown) / max(1, sum(tokens)),
            "unknown_by_side": list(zip(unknown, tokens, strict=True)),
            "unknown_characters": dict(lacking.most_common(10)),
            "altered_rate": counts["altered"] / max(1, counts["tried"]),
        }
