"""A continued model's old data: a share of it is trained on again, and its validation set shows forgetting.

What is needed is copied into the new run as text, so the run depends on the old one only while it starts.
"""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from seqsmith.config import Settings, build, given
from seqsmith.config.tasks import is_paired
from seqsmith.data.binarizer import HASHES, Binarizer
from seqsmith.data.dataset import Dataset, DatasetBuilder, Loader, stored_valid, valid_digest
from seqsmith.data.readers import find_sources, read_records
from seqsmith.data.sample import Hashes, example_hashes
from seqsmith.data.sampler import Stream
from seqsmith.tasks import make_task
from seqsmith.utils import UserError, log
from seqsmith.utils.files import FORMAT_VERSION, atomic_folder, is_intact, verify
from seqsmith.utils.sequences import Texts
from seqsmith.vocab import Vocabulary

_TOKENS_AT_ONCE = 1 << 16


@contextmanager
def old_dataset(run: Path, settings: Settings, vocab: Vocabulary, state: dict[str, Any]) -> Iterator[Dataset | None]:
    """What a checkpoint was trained on: from its run's token stores, or else from files that are unchanged."""
    settings, version, stored = settings.self_contained(), state.get("data_version", 1), None
    folders = [(settings.cache or run / "tokens") / Path(name).name for name in state.get("stores", ())]
    if folders and all(map(is_intact, folders)):
        streams = [Stream(*stream) for stream in state["streams"]]
        stored = Dataset(folders, make_task(settings, vocab), streams, stored_valid(folders[0]), {}, {})
    # A store of format version 1 has no hashes, and those of its files are more exact than those of its tokens.
    if "fingerprint" not in state or (stored and (folders[0] / HASHES).exists()):
        yield stored
        return
    with TemporaryDirectory() as scratch:
        try:
            dataset = preparation_of(settings, run / "previous", vocab, version).dataset(vocab, Path(scratch))
        except UserError:
            dataset = None
        if dataset is None or not dataset.fingerprint.items() <= state["fingerprint"].items():
            yield stored
            return
        try:
            dataset = with_previous(dataset, settings, run / "previous", Path(scratch), version)
        except UserError:
            if not stored:
                log.warning(
                    "the older data that the model replayed is not at hand, so only its last corpus is replayed"
                )
            dataset = stored or dataset
        yield dataset


def preparation_of(
    settings: Settings, folder: Path, vocab: Vocabulary, version: int = FORMAT_VERSION
) -> DatasetBuilder:
    """Prepare a run's own corpus, so that no old training data is held out and no old validation data trained on."""
    if not settings.origin or version == 1:
        return DatasetBuilder(settings, version=version)
    seen = np.fromfile(folder / HASHES, "<u4") if folder.exists() and HASHES in verify(folder) else None
    return DatasetBuilder(settings, {texts[0] for texts in _old_texts("valid", folder, settings, vocab)}, seen)


def _old_texts(name: str, folder: Path, settings: Settings, vocab: Vocabulary) -> Iterator[Texts]:
    if reading := _reading(name, folder, settings):
        for source in find_sources(reading.train, reading):
            yield from (record.texts for record in read_records(source, reading, vocab) if not record.fault)


def ancestors_hashes(old: Dataset | None, previous: Path | None, settings: Settings, vocab: Vocabulary) -> Hashes:
    """Return the sorted hashes of all that a model, and the models before it, are known to have been trained on."""
    files = [folder / HASHES for folder in (*(old.folders if old else ()), previous) if folder]
    parts = [np.fromfile(file, "<u4") for file in files if file.exists()]
    if old and not files[0].exists():
        parts.append(example_hashes(_sampled(old, math.inf, old.task.settings)))
    named = _old_texts("train", Path(), settings, vocab) if settings.previous.train else ()
    return np.unique(np.concatenate([*parts, example_hashes(named)]))


def _files(folder: Path, name: str, settings: Settings) -> list[Path]:
    return [folder / f"{name}.{ending}" for ending in (("source", "target") if is_paired(settings) else ("jsonl",))]


def _sampled(old: Dataset, tokens: float, settings: Settings) -> Iterator[Texts]:
    """In the mix that the old run had, and for at most an epoch of it."""
    store, sampler, cursor = old.store, Loader(old, _TOKENS_AT_ONCE, settings.seed).sampler, [0] * len(old.streams)
    while tokens > 0 and (left := len(store) - sum(cursor)) > 0:
        indices, cursor = sampler.draw(cursor)
        for fields in store.take(indices[:left]):
            sides = old.task.sides(fields)
            vocabs = (old.vocab.source, old.vocab)[: len(sides)]
            known = [[token for token in side if token != one.unk] for one, side in zip(vocabs, sides, strict=True)]
            # What an unknown token stood for is lost. A text does without it, but a pair would no longer match.
            if len(sides) == 1 or (known == sides and max(map(len, sides)) <= settings.max_length - 2):
                yield tuple(one.decode_after([side])[0].strip() for one, side in zip(vocabs, known, strict=True))
        tokens -= _TOKENS_AT_ONCE


def keep_previous(old: Dataset | None, seen: Hashes, folder: Path, settings: Settings, tokens: float) -> None:
    """Write the hashes, and the old data that the user has not named: the validation set, and `tokens` to replay."""
    parts: dict[str, Iterable[Texts]] = {}
    if old and tokens and not settings.previous.train:
        parts["train"] = _sampled(old, tokens, settings)
    if old and old.valid and not settings.previous.valid:
        parts["valid"] = (record.texts for record in old.valid)
    with atomic_folder(folder) as partial, ExitStack() as stack:
        (partial / "README").write_text("The old data that this run replays and validates on.\n")
        (partial / HASHES).write_bytes(seen.tobytes())
        for name, examples in parts.items():
            files = [stack.enter_context(path.open("wb")) for path in _files(partial, name, settings)]
            for texts in examples:
                for file, text in zip(files, texts, strict=True):
                    line = text.replace("\n", " ") if len(files) == 2 else json.dumps({"text": text})
                    file.write(f"{line}\n".encode())


def _reading(name: str, folder: Path, settings: Settings) -> Settings | None:
    """The settings with which the old training or validation files are read, if there are any."""
    named, own = getattr(settings.previous, name), _files(folder, name, settings)
    if not named and not (folder.exists() and own[0].name in verify(folder)):
        return None
    dropped = ("corpora", "valid", "mixing", "validation.", *(() if named else ("encoding", "text_key", "quoted")))
    chosen = {key: value for key, value in given(settings).items() if not key.startswith(dropped)}
    if is_paired(settings):  # the old validation set stays whole, however short the new pairs are
        chosen["validation.max_length"] = min(4096, settings.model.max_positions or 4096)
    return build(chosen | {"train": named or own, "validation.held_out": 0})


def with_previous(dataset: Dataset, settings: Settings, folder: Path, cache: Path, version: int) -> Dataset:
    if valid := _reading("valid", folder, settings):
        encoder = Binarizer(make_task(valid, dataset.vocab), version)
        encoder.read_valid(find_sources(valid.train, valid))
        fingerprint = dataset.fingerprint | {"previous validation data": valid_digest(encoder.valid)}
        dataset = replace(dataset, previous=encoder.valid, fingerprint=fingerprint)
    if not settings.replay:
        return dataset
    if not (reading := _reading("train", folder, settings)):
        raise UserError(f"{folder} no longer holds the text that this run replays")
    # Format version 1 replayed an old validation set that the user had named.
    validated = [*dataset.valid, *([] if version == 1 and settings.previous.valid else dataset.previous)]
    left_out = {record.texts[0] for record in validated}
    old = DatasetBuilder(reading, left_out, version=version).dataset(dataset.vocab, cache)
    streams: list[Stream] = []
    for part, share in ((dataset, 1 - settings.replay), (old, settings.replay)):
        # Streams are mixed by examples, and the share is of tokens.
        weight = share * part.facts.examples / part.facts.target_tokens / sum(one.weight for one in part.streams)
        streams += [Stream(one.size, one.weight * weight) for one in part.streams]
    fingerprint = dataset.fingerprint | {"replayed data": old.fingerprint["training data"]}
    return replace(dataset, folders=dataset.folders + old.folders, streams=streams, fingerprint=fingerprint)
