"""The account of what was read, kept and dropped, and of what looks wrong. It is saved as data.json."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqsmith.corpus.sources import Source
from seqsmith.data.example import Ints
from seqsmith.errors import UserError
from seqsmith.tasks.base import Sides
from seqsmith.text.record import Record, Texts
from seqsmith.vocab import Vocabulary

Audit = dict[str, Any]

LINES_NAMED = 5


@dataclass
class Tally:
    """Of one source. Always, read = kept + all that was dropped."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, list[int]] = field(default_factory=dict)
    sliced: int = 0
    sliced_tokens: int = 0
    examples: int = 0  # in the store: less what is held out, and one for each window
    drift: dict[str, int] | None = None

    def drop(self, reason: str, line: int) -> None:
        self.dropped[reason] += 1
        if self.dropped[reason] <= LINES_NAMED:
            self.first_dropped.setdefault(reason, []).append(line)

    def count(self, record: Record) -> None:
        """For text that is taken whatever its length."""
        if record.fault and not record.continued:
            self.drop(record.fault, record.line)
        self.kept += not (record.fault or record.continued)

    def report(self) -> Audit:
        return {"read": self.kept + self.dropped.total()} | vars(self)


def combined(reports: Sequence[Audit]) -> Audit:
    totals: Audit = {name: sum(report[name] for report in reports) for name in ("read", "kept")}
    return totals | {"dropped": sum((report["dropped"] for report in reports), Counter[str]())}


def check_usable(sources: Sequence[Source], tallies: Sequence[Tally], max_length: int) -> None:
    """Losing most of a corpus means a wrong file or setting, not noise. Blank lines hold no text to lose."""
    totals, files = combined([tally.report() for tally in tallies]), [str(file) for one in sources for file in one]
    where = ", ".join(files[:4]) + ", ..." * (len(files) > 4)
    for reason, problem in {
        "too_long": f"are longer than --max-length {max_length} tokens. Raise it, or give shorter lines.",
        "columns": "do not have two tab-separated columns. Give a source and a target file, or a two-column TSV.",
        "no_text": "have no text in a content or text field. Name the field with --text-key.",
    }.items():
        if (count := totals["dropped"][reason]) > totals["kept"]:
            line = next(tally.first_dropped[reason][0] for tally in tallies if reason in tally.first_dropped)
            raise UserError(f"{where}: from line {line} on, {count} of {totals['read']} records {problem}")
    if not totals["kept"]:
        raise UserError(f"{where}: the corpus is empty, or has no usable text")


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
