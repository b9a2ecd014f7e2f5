"""A continued model's old data: a share of it is trained on again, and its validation set shows forgetting.

What is needed is copied into the new run as text, so the run depends on the old one only while it starts.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqsmith.console import log
from seqsmith.corpus.dataset import Dataset, Loader, Preparation, stored_valid, valid_digest
from seqsmith.corpus.encoder import AllHeldOut, Encoder
from seqsmith.corpus.sources import find_sources
from seqsmith.data.sampler import Stream
from seqsmith.errors import UserError
from seqsmith.files import is_intact, sealed_folder, verify
from seqsmith.settings.reading import build, given
from seqsmith.settings.schema import Settings
from seqsmith.settings.tasks import is_paired
from seqsmith.tasks import make_task
from seqsmith.text.record import Texts
from seqsmith.vocab import Vocabulary

_TOKENS_AT_ONCE = 1 << 16


@contextmanager
def old_dataset(run: Path, settings: Settings, vocab: Vocabulary, state: dict[str, Any]) -> Iterator[Dataset | None]:
    """What a checkpoint was trained on: from its run's token stores, or else from files that are unchanged."""
    settings = settings.self_contained()
    folders = [(settings.cache or run / "tokens") / Path(name).name for name in state.get("stores", ())]
    if folders and all(map(is_intact, folders)):
        streams = [Stream(*stream) for stream in state["streams"]]
        yield Dataset(folders, make_task(settings, vocab), streams, stored_valid(folders[0]), {}, {})
        return
    with TemporaryDirectory() as scratch:
        try:
            dataset = Preparation(settings).dataset(vocab, Path(scratch)) if "fingerprint" in state else None
        except UserError:
            dataset = None
        if dataset and not dataset.fingerprint.items() <= state["fingerprint"].items():
            dataset = None
        try:
            dataset = dataset and with_previous(dataset, settings, run / "previous", Path(scratch))
        except UserError:
            log.warning(
                "the still older data that the model replayed is not at hand, so only its last corpus is replayed"
            )
        yield dataset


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


def keep_previous(old: Dataset, folder: Path, settings: Settings) -> None:
    """Write what the user has not named under `previous`. Twice what is needed, for a run that is made longer."""
    parts: dict[str, Iterable[Texts]] = {}
    if settings.replay and not settings.previous.train:
        parts["train"] = _sampled(old, 2 * settings.replay * settings.steps * settings.batch_tokens, settings)
    if old.valid and not settings.previous.valid:
        parts["valid"] = (record.texts for record in old.valid)
    with sealed_folder(folder) as partial, ExitStack() as stack:
        (partial / "README").write_text("The old data that this run replays and validates on.\n")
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


def with_previous(dataset: Dataset, settings: Settings, folder: Path, cache: Path) -> Dataset:
    if valid := _reading("valid", folder, settings):
        encoder = Encoder(make_task(valid, dataset.vocab))
        encoder.read_valid(find_sources(valid.train, valid))
        fingerprint = dataset.fingerprint | {"previous validation data": valid_digest(encoder.valid)}
        dataset = replace(dataset, previous=encoder.valid, fingerprint=fingerprint)
    if not settings.replay:
        return dataset
    if not (reading := _reading("train", folder, settings)):
        raise UserError(f"{folder} no longer holds the text that this run replays")
    # What is validated on is not replayed. An old set that the user names is taken as it is.
    unseen = {record.texts[0] for record in (*dataset.valid, *([] if settings.previous.valid else dataset.previous))}
    try:
        old = Preparation(reading, unseen).dataset(dataset.vocab, cache)
    except AllHeldOut:
        old = Preparation(reading).dataset(dataset.vocab, cache)
        log.warning("all of the old corpus is among the validation data, which is therefore trained on")
    streams: list[Stream] = []
    for part, share in ((dataset, 1 - settings.replay), (old, settings.replay)):
        # Streams are mixed by examples, and the share is of tokens.
        weight = share * part.facts.examples / part.facts.target_tokens / sum(one.weight for one in part.streams)
        streams += [Stream(one.size, one.weight * weight) for one in part.streams]
    fingerprint = dataset.fingerprint | {"replayed data": old.fingerprint["training data"]}
    return replace(dataset, folders=dataset.folders + old.folders, streams=streams, fingerprint=fingerprint)
