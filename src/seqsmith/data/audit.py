"""The account of what was read, kept and dropped, and of what looks wrong. It is saved as data.json."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from seqsmith.errors import UserError
from seqsmith.text.pairs import names
from seqsmith.vocab import Vocabulary

Audit = dict[str, Any]

_REASONS = {
    "empty": "with an empty side",
    "too_long": "longer than --max-length",
    "columns": "without exactly two tab-separated columns",
    "header": "that is a header row",
}
_LINES_NAMED = 5


@dataclass
class Tally:
    """Of one corpus. Always, read = kept + all that was dropped."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, list[int]] = field(default_factory=dict)

    def drop(self, reason: str, line: int) -> None:
        self.dropped[reason] += 1
        if self.dropped[reason] <= _LINES_NAMED:
            self.first_dropped.setdefault(reason, []).append(line)

    def close(self, files: Sequence[Path], max_length: int) -> Audit:
        """Losing most of a corpus means a wrong file or setting, not noise. Blank lines hold no text to lose."""
        read = self.kept + self.dropped.total()
        if self.dropped["too_long"] > self.kept:
            raise UserError(
                f"{names(files)}: {self.dropped['too_long']} of {read} pairs are longer than "
                f"--max-length {max_length} tokens. Raise it, or give a sentence per line."
            )
        if self.dropped["columns"] > self.kept:
            raise UserError(
                f"{names(files)}: {self.dropped['columns']} of {read} lines, from line "
                f"{self.first_dropped['columns'][0]} on, do not have two tab-separated columns. "
                "Translation takes a source and a target file, or one two-column TSV."
            )
        if not self.kept:
            raise UserError(f"{names(files)}: there is no pair with text on both sides")
        return {
            "read": read,
            "kept": self.kept,
            "dropped": dict(self.dropped),
            "first_dropped": self.first_dropped,
        }


class Lengths:
    """Tokens per sequence, EOS included."""

    def __init__(self, max_length: int) -> None:
        self._counts = np.zeros(max_length + 1, dtype=np.int64)

    def add(self, lengths: Sequence[int]) -> None:
        np.add.at(self._counts, np.array(lengths, dtype=np.int64), 1)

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

    def add(self, texts: Sequence[str], sequences: Sequence[list[int]]) -> None:
        self._tokens += sum(map(len, sequences))
        if (unk := self._vocab.unk) is not None:
            for text, tokens in zip(texts, sequences, strict=True):
                if unk in tokens:
                    self._unknown += tokens.count(unk)
                    self._suspects.update(text)
        decoded = self._vocab.decode(sequences[: self._ROUND_TRIPS - self._tried])
        self._tried += len(decoded)
        self._altered += sum(back != text for back, text in zip(decoded, texts, strict=False))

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


def summary(audit: Audit) -> Iterator[str]:
    held_out = f", {audit['held_out']:,} of them held out for validation" if audit["held_out"] else ""
    yield f"Data: read {audit['read']:,} pairs and kept {audit['kept']:,}{held_out}."
    for side, lengths in audit["lengths"].items():
        yield f"  {side}: {lengths['tokens']:,} tokens, median length {lengths['median']}, longest {lengths['max']}"
    yield f"  vocabulary: {audit['vocabulary']['size']:,} entries"
    if valid := audit["valid"]:
        yield f"  validation: {valid['kept']:,} pairs"


def findings(audit: Audit) -> Iterator[str]:
    """What the user should look at."""
    valid, vocabulary = audit["valid"], audit["vocabulary"]
    for corpus in [*audit["corpora"], *([valid] if valid else [])]:
        where = names(corpus["files"])
        for reason, count in corpus["dropped"].items():
            lines = ", ".join(map(str, corpus["first_dropped"][reason])) + ", ..." * (count > _LINES_NAMED)
            yield f"{where}: dropped {count:,} {_REASONS[reason]}, at line{'s' * (count > 1)} {lines}"
        if drift := corpus.get("drift"):
            side = "target" if drift["shift"] < 0 else "source"
            yield (
                f"{where}: the sides drift apart near line {drift['line']}. "
                f"The {side} seems to lack {abs(drift['shift'])} line(s) there."
            )
    if valid and any((overlap := valid["overlap"]).values()):
        yield (
            f"validation overlaps the training data, which also holds {overlap['pairs']} of its pairs, "
            f"{overlap['sources']} of its sources and {overlap['targets']} of its targets"
        )
    if not valid:
        yield "nothing is held out and there is no --valid, so the run is not validated"
    if vocabulary["unknown_rate"]:
        worst = ", ".join(f"{character!r} ({n})" for character, n in vocabulary["unknown_characters"].items())
        yield (f"{vocabulary['unknown_rate']:.3%} of tokens are unknown to the vocabulary" + f": {worst}" * bool(worst))
    if vocabulary["altered_rate"]:
        yield f"the vocabulary does not give back the exact text of {vocabulary['altered_rate']:.1%} of sampled lines"
