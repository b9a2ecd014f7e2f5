"""Parallel text to token stores, audited on the way, in bounded memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seqsmith.data.audit import Audit, Lengths, Losses, Tally
from seqsmith.data.store import StoreWriter
from seqsmith.errors import UserError
from seqsmith.settings.schema import Settings
from seqsmith.text.drift import DriftDetector
from seqsmith.text.pairs import Pair, names, read_pairs
from seqsmith.vocab import Vocabulary

Texts = tuple[str, ...]
_Encoded = tuple[Pair, list[int], list[int]]

_CHUNK_CHARACTERS = 1 << 20


def usable_texts(settings: Settings) -> Iterator[Texts]:
    for corpus in settings.all_corpora:
        for pair in read_pairs(corpus.train, settings.encoding):
            if not pair.fault:
                yield pair.source, pair.target


def _chunks(pairs: Iterator[Pair]) -> Iterator[list[Pair]]:
    chunk, size = [], 0
    for pair in pairs:
        chunk.append(pair)
        size += len(pair.source) + len(pair.target) + 16
        if size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


class ParallelEncoder:
    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        self._settings, self._vocab = settings, vocab
        self._lengths = {side: Lengths(settings.max_length) for side in ("source", "target")}
        self._losses = Losses(vocab)
        self.valid: list[Texts] = []

    def _encode(self, files: Sequence[Path], reports: list[Audit]) -> Iterator[list[_Encoded]]:
        """The pairs that are kept, a chunk at a time. Then the corpus's report is added to `reports`."""
        tally, drift, limit = Tally(), DriftDetector(), self._settings.max_length
        for chunk in _chunks(read_pairs(files, self._settings.encoding)):
            drift.add([(pair.line, len(pair.source), len(pair.target)) for pair in chunk if not pair.fault])
            texts = [text for pair in chunk for text in (pair.source, pair.target)]
            sequences = self._vocab.encode(texts)
            self._losses.add(texts, sequences)
            kept = []
            for pair, source, target in zip(chunk, sequences[::2], sequences[1::2], strict=True):
                if pair.fault or not (source and target):
                    tally.drop(pair.fault or "empty", pair.line)
                elif max(len(source), len(target)) + 1 > limit:
                    tally.drop("too_long", pair.line)
                else:
                    kept.append((pair, source, target))
            tally.kept += len(kept)
            yield kept
        reports.append(tally.close(files, limit) | {"drift": drift.found})

    def write(self, folder: Path, held_out: set[str]) -> Audit:
        """A store for each corpus, less the pairs whose source is in `held_out`, which join `valid`."""
        settings = self._settings
        valid_reports: list[Audit] = []
        if settings.valid:
            for kept in self._encode(settings.valid, valid_reports):
                self.valid += [(pair.source, pair.target) for pair, _, _ in kept]
        overlap = _Overlap(self.valid)

        reports: list[Audit] = []
        for number, corpus in enumerate(settings.all_corpora):
            store, stored = StoreWriter(folder / str(number), self._vocab.size), 0
            for kept in self._encode(corpus.train, reports):
                self.valid += [(pair.source, pair.target) for pair, _, _ in kept if pair.source in held_out]
                kept = [example for example in kept if example[0].source not in held_out]
                overlap.look_in([pair for pair, _, _ in kept])
                store.append([(source, target) for _, source, target in kept])
                self._lengths["source"].add([len(source) + 1 for _, source, _ in kept])
                self._lengths["target"].add([len(target) + 1 for _, _, target in kept])
                stored += len(kept)
            if not stored:
                raise UserError(f"{names(corpus.train)}: all of it was held out. Give --valid, or hold out less.")

        valid = valid_reports[0] if settings.valid else {"kept": len(self.valid), "dropped": {}}
        reasons = sorted({reason for report in reports for reason in report["dropped"]})
        return {
            "read": sum(report["read"] for report in reports),
            "kept": sum(report["kept"] for report in reports),
            "dropped": {reason: sum(report["dropped"].get(reason, 0) for report in reports) for reason in reasons},
            "held_out": 0 if settings.valid else len(self.valid),
            "corpora": reports,
            "valid": valid | {"overlap": overlap.close()} if self.valid else None,
            "vocabulary": self._losses.close(),
            "lengths": {side: lengths.close() for side, lengths in self._lengths.items()},
        }


class _Overlap:
    """Which validation pairs, sources and targets the training data also holds."""

    def __init__(self, valid: Sequence[Texts]) -> None:
        self._wanted = {
            "pairs": set(valid),
            "sources": {v[:1] for v in valid},
            "targets": {v[1:] for v in valid},
        }
        self._sizes = {kind: len(wanted) for kind, wanted in self._wanted.items()}

    def look_in(self, pairs: Sequence[Pair]) -> None:
        for kind, part in (("pairs", slice(1, 3)), ("sources", slice(1, 2)), ("targets", slice(2, 3))):
            self._wanted[kind].difference_update(pair[part] for pair in pairs)

    def close(self) -> dict[str, int]:
        return {kind: self._sizes[kind] - len(wanted) for kind, wanted in self._wanted.items()}
