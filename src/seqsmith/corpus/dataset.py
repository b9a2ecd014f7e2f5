"""From the files that the settings name to a vocabulary and a token store, made once and then reused."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from seqsmith.console import log
from seqsmith.corpus.encoder import Encoder
from seqsmith.corpus.findings import findings
from seqsmith.corpus.request import with_reading_defaults
from seqsmith.corpus.sources import find_sources, read_records
from seqsmith.data.example import Example
from seqsmith.data.sampler import Sampler, Stream
from seqsmith.data.store import Fields, JoinedStores, TokenStore
from seqsmith.files import Damaged, exclusive, os_errors, sealed_folder, sha256, verify
from seqsmith.formats.finding import open_vocabulary
from seqsmith.settings import defaults
from seqsmith.settings.schema import Settings
from seqsmith.tasks import Task, make_task
from seqsmith.text.paths import OWN_FOLDER, check_files
from seqsmith.text.record import Record, Texts
from seqsmith.text.sample import Sample
from seqsmith.text.tally import Audit
from seqsmith.text.words import read_dictionary
from seqsmith.vocab import Vocabulary, given_vocabulary, growing, learn_vocabulary

# Raise this when the same files would give another store or another audit.
_STORE_VERSION = 3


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


class Preparation:
    """`settings` is the request, checked, with the choices that have been made on the way."""

    def __init__(self, request: Settings, left_out: set[str] | None = None) -> None:
        """`left_out` has the first texts of examples that must not be trained on."""
        self._left_out = left_out or set()
        self.settings = settings = with_reading_defaults(request)
        self._corpora = [find_sources(corpus.train, settings) for corpus in settings.all_corpora]
        self._valid = find_sources(settings.valid, settings)
        self._vocab: Vocabulary | None = None
        paths = [path for sources in (*self._corpora, self._valid) for source in sources for path in source]
        check_files(paths, settings.text_key)

    def _usable_texts(self) -> Iterator[Texts]:
        for source in (source for sources in self._corpora for source in sources):
            yield from (record.texts for record in read_records(source, self.settings, self._vocab) if not record.fault)

    @cached_property
    def _sample(self) -> Sample:
        sample = Sample()
        for texts in self._usable_texts():
            sample.add(*texts)
        return sample

    @cached_property
    def _held_out(self) -> set[str]:
        count = self.settings.validation.held_out
        return self._sample.hold_out(count) if count else self._left_out

    def _choose_held_out(self) -> None:
        if not self.settings.valid and self.settings.validation.held_out is None:
            count = defaults.held_out(self._sample.examples, self._sample.characters)
            self.settings = defaults.fill(self.settings, {"validation.held_out": count})

    def vocabulary(self, inherited: Vocabulary | None = None) -> Vocabulary:
        """A continued model's own, unless the settings give another; grown, if they say so."""
        chosen = self.settings.vocab.model_fields_set
        self._vocab = vocab = inherited if inherited and not chosen else self._given_or_learnt()
        if not (self.settings.add_tokens or self.settings.terms):
            return vocab
        self._choose_held_out()
        examples = (texts for texts in self._sample.within(growing.SAMPLE_CHARACTERS) if texts[0] not in self._held_out)
        return growing.grow(vocab, examples, self.settings.add_tokens or 0, growing.read_terms(self.settings.terms))

    def _given_or_learnt(self) -> Vocabulary:
        if self.settings.vocab.path:
            return given_vocabulary(self.settings, open_vocabulary)
        self._choose_held_out()
        kind = self.settings.vocab.kind or "bpe"
        size = defaults.vocab_size(kind, self._sample.characters)
        self.settings = defaults.fill(self.settings, {"vocab.kind": kind, "vocab.size": size})
        # A word list must see every word; subwords are learnt as well from a sample.
        examples = self._usable_texts() if kind == "words" else self._sample
        texts = (text for example in examples if example[0] not in self._held_out for text in example)
        return learn_vocabulary(texts, kind, self.settings.vocab.size, self.settings.onmt)

    def dataset(self, vocab: Vocabulary, cache: Path) -> Dataset:
        self._vocab = vocab
        self._choose_held_out()
        task = make_task(self.settings, vocab)
        folder = cache / self._key(vocab)
        with os_errors("write", cache):
            cache.mkdir(parents=True, exist_ok=True)
            with exclusive(cache / OWN_FOLDER):  # runs that share a cache take turns to fill it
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
        return digest(
            _STORE_VERSION, contents, options, words, sorted(self._left_out), hashlib.sha256(vocab.data).hexdigest()
        )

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
        encoder = Encoder(task)
        with sealed_folder(folder) as partial:
            audit = encoder.write(partial, self._corpora, self._valid, self._held_out)
            (partial / "audit.json").write_text(json.dumps(audit))
            (partial / "valid.json").write_text(
                json.dumps([(one.line, one.texts, one.tokens) for one in encoder.valid])
            )
        return verify(folder)
