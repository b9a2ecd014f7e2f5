"""A continued model's old data: a share of it is trained on again, and its validation set shows forgetting.

What is needed is copied into the new run's folder `previous`, so that the run depends on the old one only as it starts.
"""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from seqsmith.config import Settings, build, given, updated
from seqsmith.data.binarizer import Binarizer
from seqsmith.data.builder import DatasetBuilder
from seqsmith.data.dataset import HASHES, Dataset, Loader, Part, read_valid, valid_digest
from seqsmith.data.languages import by_language, direction_of
from seqsmith.data.readers.formats import WITH_COLUMNS
from seqsmith.data.readers.paths import expand_paths, file_kind
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Record
from seqsmith.data.sampler import Stream
from seqsmith.data.survey import Corpus
from seqsmith.data.text_sample import Hashes, example_hashes
from seqsmith.tasks import is_paired, make_task
from seqsmith.tasks.languages import Direction
from seqsmith.utils import UserError, log
from seqsmith.utils.files import FORMAT_VERSION, atomic_folder, is_intact, verify
from seqsmith.utils.sequences import Texts
from seqsmith.vocab import Vocabulary

PREVIOUS = "previous"
_HOW_TO_READ = ("encoding", "text_key", "quoted", "columns")
_TOKENS_AT_ONCE = 1 << 16


class Previous:
    """The old data of the run in the folder `run`: what the user has named, and otherwise what was copied."""

    def __init__(self, run: Path, settings: Settings, version: int = FORMAT_VERSION) -> None:
        self._folder, self._settings, self._version = run / PREVIOUS, settings, version
        # Pairs are copied as two files of lines. Texts and prompts may have line breaks, and are copied as JSON.
        self._as_lines = is_paired(settings) and not Reading.of(settings).prompts

    def _files(self, folder: Path, name: str) -> list[Path]:
        endings = ("source", "target") if self._as_lines else ("jsonl",)
        return [folder / f"{name}.{ending}" for ending in endings]

    def _has(self, name: str) -> bool:
        return self._folder.exists() and name in verify(self._folder)

    def _copy_name(self, name: str, direction: Direction) -> str:
        """Return the name under which the old examples of one direction are copied."""
        pairs = self._settings.model.language_pairs
        return f"{name}.{pairs.index(direction)}" if direction in pairs else name

    def _reading(self, name: str) -> Settings | None:
        """Return the settings with which the old `train` or `valid` files are read, if there are any."""
        settings = self._settings
        named = getattr(settings.previous, name)
        corpora = [{"train": named, "languages": settings.previous.languages}] if named else self._copies(name)
        if not corpora:
            return None
        dropped = ("train", "corpora", "valid", "mixing", *(() if named else _HOW_TO_READ))
        dropped += ("languages",) if len(settings.model.language_pairs) > 1 else ()
        if WITH_COLUMNS.keys().isdisjoint(map(file_kind, expand_paths(named))):  # Only the new files have columns.
            dropped += ("columns", "text_key")
        chosen = {key: value for key, value in given(settings).items() if not key.startswith(dropped)}
        if is_paired(settings):  # The old validation set stays whole, however short the new pairs are.
            chosen["validation.max_length"] = min(4096, settings.model.max_positions or 4096)
        if not named:  # The copy is plain text, and has been cleaned if that was wanted.
            chosen |= {"clean": False, "raw": self._as_lines}
        return build(chosen | {"corpora": corpora, "mixing": "size", "validation.held_out": 0})

    def _copies(self, name: str) -> list[dict[str, Any]]:
        """Return what was copied as corpora, one for each direction."""
        settings, present = self._settings, verify(self._folder) if self._folder.exists() else {}
        languages = {name: settings.previous.languages}
        languages |= {self._copy_name(name, Direction(*pair)): list(pair) for pair in settings.model.language_pairs}
        found = ((self._files(self._folder, copy), pair) for copy, pair in languages.items())
        return [{"train": files, "languages": pair} for files, pair in found if files[0].name in present]

    def texts(self, name: str, vocab: Vocabulary) -> Iterator[Texts]:
        if reading := self._reading(name):
            for corpus in reading.corpora:
                yield from Corpus.of(corpus.train, reading.of_corpus(corpus), self._version).texts(vocab)

    def write(self, old: Dataset | None, seen: Hashes, tokens: float) -> None:
        """Write the hashes, and the old data that the user has not named: its validation set and `tokens` to replay."""
        parts: dict[str, Iterable[tuple[Direction, Texts]]] = {}
        if old and tokens and not self._settings.previous.train:
            parts["train"] = _sampled(old, tokens, self._settings)
        if old and old.valid and not self._settings.previous.valid:
            parts["valid"] = ((Direction(*record.languages), record.texts) for record in old.valid)
        with atomic_folder(self._folder) as partial, ExitStack() as stack:
            (partial / "README").write_bytes(b"The old data that this run replays and validates on.\n")
            (partial / HASHES).write_bytes(seen.tobytes())

            @cache
            def opened(name: str, direction: Direction) -> list[BinaryIO]:
                paths = self._files(partial, self._copy_name(name, direction))
                return [stack.enter_context(path.open("wb")) for path in paths]

            for name, examples in parts.items():
                for direction, texts in examples:
                    keys = ("prompt", "completion") if len(texts) == 2 else ("text",)
                    lines = texts if self._as_lines else [json.dumps(dict(zip(keys, texts, strict=True)))]
                    for file, line in zip(opened(name, direction), lines, strict=True):
                        file.write(line.replace("\n", " ").encode() + b"\n")

    def builder(self, vocab: Vocabulary) -> DatasetBuilder:
        """Return the run's own corpus's builder. It holds out no old training data and drops old validation data."""
        if not self._settings.origin or self._version == 1:
            return DatasetBuilder(self._settings, version=self._version)
        seen = np.fromfile(self._folder / HASHES, "<u4") if self._has(HASHES) else None
        return DatasetBuilder(self._settings, {texts[0] for texts in self.texts("valid", vocab)}, seen)

    def _with_valid(self, dataset: Dataset, reading: Settings) -> Dataset:
        records = list[Record]()
        for number, corpus in enumerate(reading.corpora):
            own = reading.of_corpus(corpus)
            binarizer = Binarizer(make_task(own, dataset.vocab))
            binarizer.read_valid(Corpus.of(corpus.train, own, self._version), number)
            first = binarizer.valid[0].texts[0]
            direction = direction_of(dataset.task, own.languages, first, "the old validation data")
            records += (record._replace(languages=direction) for record in binarizer.valid)
        fingerprint = dataset.fingerprint | {"previous validation data": valid_digest(records)}
        return replace(dataset, previous=records, fingerprint=fingerprint)

    def added_to(self, dataset: Dataset, cache: Path) -> Dataset:
        """Return the dataset with the old validation set, and with the old corpus mixed in."""
        settings = self._settings
        if valid := self._reading("valid"):
            dataset = self._with_valid(dataset, valid)
        if not settings.replay:
            return dataset
        if not (reading := self._reading("train")):
            raise UserError(f"{self._folder} no longer holds the text that this run replays")
        # Format version 1 replayed an old validation set that the user had named.
        validated = [*dataset.valid, *([] if self._version == 1 and settings.previous.valid else dataset.previous)]
        builder = DatasetBuilder(reading, {record.texts[0] for record in validated}, version=self._version)
        old, streams = builder.dataset(dataset.vocab, cache), list[Stream]()
        for part, share in ((dataset, 1 - settings.replay), (old, settings.replay)):
            # Streams are mixed by examples, and the share is of tokens.
            weight = share * part.facts.examples / part.facts.target_tokens / sum(one.weight for one in part.streams)
            streams += [Stream(one.size, one.weight * weight) for one in part.streams]
        fingerprint = dataset.fingerprint | {"replayed data": old.fingerprint["training data"]}
        folders, parts = dataset.folders + old.folders, dataset.parts + old.parts
        return replace(dataset, folders=folders, streams=streams, parts=parts, fingerprint=fingerprint)


def old_dataset(
    run: Path, settings: Settings, vocab: Vocabulary, state: dict[str, Any], scratch: Path
) -> Dataset | None:
    """Return what a checkpoint was trained on: from its run's token stores, or else from files that are unchanged."""
    settings, stored = updated(settings, {"noise.dictionary": None}), None
    folders = [(settings.cache or run / "tokens") / Path(name).name for name in state.get("stores", ())]
    if folders and all(map(is_intact, folders)):
        streams = [Stream(*stream) for stream in state["streams"]]
        stored = Dataset(folders, make_task(settings, vocab), streams, read_valid(folders[0]))
        if parts := [Part(*part) for part in state.get("parts", ())]:
            sizes = [part.size for part in parts[: len(settings.all_corpora)]]
            stored = replace(by_language(replace(stored, corpus_sizes=sizes)), streams=streams, parts=parts)
    # A store of format version 1 has no hashes, and those of its files are more exact than those of its tokens.
    if "fingerprint" not in state or (stored and (folders[0] / HASHES).exists()):
        return stored
    previous, rebuilt = Previous(run, settings, state.get("data_version", 1)), None
    with suppress(UserError):
        dataset = previous.builder(vocab).dataset(vocab, scratch)
        if dataset.fingerprint.items() <= state["fingerprint"].items():
            rebuilt = dataset
            return previous.added_to(dataset, scratch)
    if rebuilt and not stored:
        log.warning("the older data that the model replayed is not at hand, so only its last corpus is replayed")
    return stored or rebuilt


def trained_hashes(old: Dataset | None, run: Path | None, named: Iterable[Texts]) -> Hashes:
    """Return the sorted hashes of all that a run and the runs before it are known to have trained on."""
    files = [folder / HASHES for folder in (*(old.folders if old else ()), run and run / PREVIOUS) if folder]
    parts = [np.fromfile(file, "<u4") for file in files if file.exists()]
    if old and not files[0].exists():
        parts.append(example_hashes(texts for _, texts in _sampled(old, math.inf, old.task.settings)))
    return np.unique(np.concatenate([*parts, example_hashes(named)]))


def _sampled(old: Dataset, tokens: float, settings: Settings) -> Iterator[tuple[Direction, Texts]]:
    """Yield about `tokens` of the old corpus as text, in the mix that the old run had, and at most one epoch of it."""
    store, sampler, cursor = old.store, Loader(old, _TOKENS_AT_ONCE, settings.seed).sampler, [0] * len(old.streams)
    while tokens > 0 and (left := len(store) - sum(cursor)) > 0:
        indices, cursor = sampler.draw(cursor)
        indices = np.sort(indices[:left])  # which is the order in which the stores give their examples
        for direction, fields in zip(old.directions(indices), store.take(indices), strict=True):
            sides = old.task.sides(fields)
            vocabs = (old.vocab.source, old.vocab)[: len(sides)]
            known = [[token for token in side if token != one.unk] for one, side in zip(vocabs, sides, strict=True)]
            # What an unknown token stood for is lost. A text does without it, but a pair would no longer match.
            if len(sides) == 1 or (known == sides and max(map(len, sides)) <= settings.max_length - 2):
                texts = (one.decode_after([side])[0].strip() for one, side in zip(vocabs, known, strict=True))
                yield direction, tuple(texts)
        tokens -= _TOKENS_AT_ONCE
