"""From the files that the settings name to a vocabulary and a token store, made once and then reused."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path

import numpy as np

from seqsmith.config import Settings, defaults
from seqsmith.convert.locate import open_vocabulary
from seqsmith.data.audit import Audit
from seqsmith.data.binarizer import Binarizer
from seqsmith.data.findings import findings
from seqsmith.data.readers import find_sources, read_corpus
from seqsmith.data.readers.paths import FileGroup, check_files, expand
from seqsmith.data.readers.record import Record
from seqsmith.data.sample import Hashes, Sample, example_hashes
from seqsmith.data.sampler import Sampler, Stream
from seqsmith.data.store import JoinedStores, TokenStore
from seqsmith.tasks import Task, make_task
from seqsmith.text.words import read_dictionary
from seqsmith.training.request import with_reading_defaults
from seqsmith.utils import log
from seqsmith.utils.files import FORMAT_VERSION, Damaged, atomic_folder, exclusive, os_errors, sha256, verify
from seqsmith.utils.sequences import Example, Fields, Texts
from seqsmith.vocab import Vocabulary, given_vocabulary, learn_vocabulary
from seqsmith.vocab.grow import GROWTH_CHARACTERS, grow_vocabulary, read_terms

# Raise this when the same files would give another store or another audit.
_STORE_VERSION = 4


@dataclass(frozen=True)
class Dataset:
    folders: list[Path]  # of the corpus, and of any that is replayed beside it
    task: Task
    streams: list[Stream]
    valid: list[Record]
    audit: Audit
    # Of the tokens, not of the files: the same text compressed or with other line ends is the same data.
    fingerprint: dict[str, str]
    previous: list[Record] = field(default_factory=list)  # a continued model's old validation set

    @property
    def store(self) -> JoinedStores:
        return JoinedStores([TokenStore(folder, self.task.id_range, self.task.fields) for folder in self.folders])

    @property
    def facts(self) -> defaults.CorpusFacts:
        target, examples = self.audit["lengths"]["target"], sum(one["examples"] for one in self.audit["corpora"])
        source = self.audit["lengths"].get("source", target)
        return defaults.CorpusFacts(source["tokens"], target["tokens"], examples, source["p99.9"])

    @property
    def vocab(self) -> Vocabulary:
        return self.task.vocab


class Loader:
    """The examples of each update: a function of the seed, the data and the step."""

    def __init__(self, dataset: Dataset, batch_tokens: int, seed: int, batch_examples: int | None = None) -> None:
        self._task, self._store, self._seed = dataset.task, dataset.store, seed
        sizes = np.ones_like if batch_examples else lambda some: self._task.tokens(self._store.last_lengths(some))
        self.sampler = Sampler(dataset.streams, sizes, batch_examples or batch_tokens, seed)

    def load(self, step: int, cursor: list[int]) -> tuple[list[Fields], list[Example], list[int]]:
        """What is stored, the same with this update's noise, and the cursor of the next update."""
        indices, cursor = self.sampler.draw(cursor)
        stored = self._store.take(indices)
        return stored, self._task.examples(stored, np.random.default_rng([self._seed, step, 1])), cursor


def stored_valid(folder: Path) -> list[Record]:
    return [
        Record(line, tuple(texts), tokens=ids) for line, texts, ids in json.loads((folder / "valid.json").read_bytes())
    ]


def valid_digest(valid: list[Record]) -> str:
    return digest([record._replace(line=0) for record in valid])


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class DatasetBuilder:
    """`settings` is the request, checked, with the choices that have been made on the way."""

    def __init__(
        self,
        request: Settings,
        left_out: set[str] | None = None,
        seen: Hashes | None = None,
        version: int = FORMAT_VERSION,
    ) -> None:
        """`left_out` has first texts not to train on, and `seen` the sorted hashes of examples not to hold out."""
        self._also_left_out, self._version = left_out or set(), version
        self._seen = example_hashes([]) if seen is None else seen
        self.settings = settings = with_reading_defaults(request)
        self._corpora = [find_sources(corpus.train, settings) for corpus in settings.all_corpora]
        self._valid = find_sources(settings.valid, settings)
        self._vocab: Vocabulary | None = None
        paths = [path for sources in (*self._corpora, self._valid) for source in sources for path in source]
        check_files(paths, settings.text_key)

    def _texts_of(self, sources: Iterable[FileGroup]) -> Iterator[Texts]:
        for source in sources:
            records = read_corpus(source, self.settings, self._vocab, self._version)
            yield from (record.texts for record in records if not record.fault)

    def _usable_texts(self) -> Iterator[Texts]:
        return self._texts_of(chain.from_iterable(self._corpora))

    @cached_property
    def _left_out(self) -> set[str]:
        """The first texts of the validation data, unless that is all of the training data, which must be meant."""
        texts = self._also_left_out | {first for first, *_ in self._texts_of(self._valid if self._version > 1 else [])}
        if not texts or any(first not in texts for first, *_ in self._usable_texts()):
            return texts
        if self._also_left_out:
            log.warning(
                "the scores are not on unseen text: the validation data holds all of a corpus that is trained on"
            )
        return set()

    @cached_property
    def _sample(self) -> Sample:
        sample = Sample()
        for texts in self._usable_texts():
            sample.add(*texts)
        return sample

    def _by_ancestry(self, seen: bool) -> Iterator[Texts]:
        """Yield the examples that the model which is continued has been trained on, or the others."""
        examples = self._usable_texts()
        while chunk := list(islice(examples, 10_000)):
            hashes = example_hashes(chunk)
            yield from compress(
                chunk, (self._seen.take(self._seen.searchsorted(hashes), mode="clip") == hashes) == seen
            )

    @cached_property
    def _unseen_sample(self) -> Sample:
        if not len(self._seen):
            return self._sample
        sample = Sample()
        for texts in self._by_ancestry(seen=False):
            sample.add(*texts)
        return sample

    @cached_property
    def _held_out(self) -> set[str]:
        if not (count := self.settings.validation.held_out):
            return set()
        chosen = self._unseen_sample.hold_out(count)
        # All pairs with one source are held out together, so none of them may have been seen.
        chosen.difference_update(first for first, *_ in (self._by_ancestry(seen=True) if len(self._seen) else ()))
        return chosen

    def _choose_held_out(self) -> None:
        if not self.settings.valid and self.settings.validation.held_out is None:
            count = defaults.held_out(self._unseen_sample.examples, self._unseen_sample.characters)
            self.settings = defaults.fill(self.settings, {"validation.held_out": count})

    def vocabulary(self, inherited: Vocabulary | None = None) -> Vocabulary:
        """A continued model's own, unless the settings give another; grown, if they say so."""
        chosen = self.settings.vocab.model_fields_set
        self._vocab = vocab = inherited if inherited and not chosen else self._given_or_learnt()
        if not (self.settings.add_tokens or self.settings.terms):
            return vocab
        self._choose_held_out()
        validated = self._held_out | self._left_out
        examples = (texts for texts in self._sample.within(GROWTH_CHARACTERS) if texts[0] not in validated)
        return grow_vocabulary(vocab, examples, self.settings.add_tokens or 0, read_terms(self.settings.terms))

    def _given_or_learnt(self) -> Vocabulary:
        if self.settings.vocab.path:
            return given_vocabulary(self.settings, open_vocabulary)
        self._choose_held_out()
        kind = self.settings.vocab.kind or "bpe"
        size = defaults.vocab_size(kind, self._sample.characters)
        self.settings = defaults.fill(self.settings, {"vocab.kind": kind, "vocab.size": size})
        # A word list must see every word; subwords are learnt as well from a sample.
        examples = self._usable_texts() if kind == "words" else self._sample
        validated = self._held_out | self._left_out
        texts = (text for example in examples if example[0] not in validated for text in example)
        return learn_vocabulary(texts, kind, self.settings.vocab.size, self.settings.onmt)

    def dataset(self, vocab: Vocabulary, cache: Path) -> Dataset:
        self._vocab = vocab
        self._choose_held_out()
        task = make_task(self.settings, vocab)
        expand(self.settings.data_paths, say_skipped=True)
        folder = cache / self._key(vocab)
        with os_errors("write", cache):
            cache.mkdir(parents=True, exist_ok=True)
            with exclusive(cache / ".seqsmith-cache.lock"):  # runs that share a cache take turns to fill it
                checksums = self._intact(folder) or self._write(folder, task)

        audit = json.loads((folder / "audit.json").read_bytes())
        reports = audit["corpora"] + (audit["valid"]["corpora"] if audit["valid"] else [])
        for report, source in zip(
            reports, (one for some in (*self._corpora, self._valid) for one in some), strict=True
        ):
            report["files"] = list(map(str, source))
        audit["warnings"] = list(findings(audit))
        streams = self._streams([report["examples"] for report in audit["corpora"]])
        valid = stored_valid(folder)
        training = digest(checksums["tokens"], checksums["offsets"], streams)
        return Dataset(
            [folder], task, streams, valid, audit, {"training data": training, "validation data": valid_digest(valid)}
        )

    def _key(self, vocab: Vocabulary) -> str:
        """Of everything that the store depends on. A file's ending decides how it is read."""
        groups = (*self._corpora, self._valid)
        contents = [[[(sha256(path), path.suffixes) for path in source] for source in sources] for sources in groups]
        options = self.settings.model_dump(
            include={
                **dict.fromkeys(("task", "encoding", "unit", "text_key", "quoted", "max_length", "overlong"), True),
                "validation": {"held_out", "max_length"},
                "model": {"source_bos", "eos_start"},
                "noise": {"separator_token", "separator_id"},
            }
        )
        words = read_dictionary(self.settings.noise.dictionary)
        seen = b"" if self.settings.valid else self._seen.tobytes()
        blobs = [hashlib.sha256(blob).hexdigest() for blob in (vocab.data, seen)]
        return digest(_STORE_VERSION, self._version, contents, options, words, sorted(self._also_left_out), blobs)

    def _streams(self, examples: list[int]) -> list[Stream]:
        """`examples` counts those of each source."""
        if self.settings.mixing == "equal":
            return [Stream(count, 1) for count in examples if count]
        if self.settings.mixing == "size":
            return [Stream(sum(examples), 1)]
        counts, corpora = iter(examples), zip(self.settings.all_corpora, self._corpora, strict=True)
        return [Stream(sum(islice(counts, len(sources))), corpus.weight or 1) for corpus, sources in corpora]

    @staticmethod
    def _intact(folder: Path) -> dict[str, str] | None:
        try:
            return verify(folder) if folder.exists() else None
        except Damaged as damage:
            log.warning(f"{damage}. Tokenising again.")
            return None

    def _write(self, folder: Path, task: Task) -> dict[str, str]:
        encoder = Binarizer(task, self._version)
        with atomic_folder(folder) as partial:
            audit = encoder.write(partial, self._corpora, self._valid, self._held_out, self._left_out)
            (partial / "audit.json").write_text(json.dumps(audit))
            (partial / "valid.json").write_text(
                json.dumps([(one.line, one.texts, one.tokens) for one in encoder.valid])
            )
        return verify(folder)
