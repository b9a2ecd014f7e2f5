"""A tokenised corpus with its validation set, and the loader that makes each update's batch from it."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqsmith.config.defaults import CorpusFacts
from seqsmith.data.readers.record import Record
from seqsmith.data.sampler import Sampler, Stream
from seqsmith.data.store import JoinedStores, TokenStore
from seqsmith.data.tally import Audit
from seqsmith.data.transforms import Transform, training_transforms
from seqsmith.tasks.base import Task
from seqsmith.tasks.languages import Direction
from seqsmith.utils.sequences import Example, Fields, Ints, Texts
from seqsmith.vocab import Vocabulary

HASHES = "hashes"  # a file in a token store, with a hash of each example in it


class Part(NamedTuple):
    """Consecutive examples of the token stores that have the same languages."""

    size: int
    source: str
    target: str

    @property
    def direction(self) -> Direction:
        return Direction(self.source, self.target)


@dataclass(frozen=True)
class Dataset:
    folders: list[Path]  # the token store, and that of a corpus which is replayed beside it
    task: Task
    streams: list[Stream]
    valid: list[Record]
    audit: Audit = field(default_factory=dict)
    # Digests of the tokens and not of the files, so that the same text saved in another way is the same data.
    fingerprint: dict[str, str] = field(default_factory=dict)
    corpus_sizes: list[int] = field(default_factory=list)  # the examples of each corpus, less one that is replayed
    previous: list[Record] = field(default_factory=list)  # a continued model's old validation set
    transforms: list[Transform] = field(default_factory=list)  # learnt from the data; they act before a corpus's own
    parts: list[Part] = field(default_factory=list)  # one for each corpus, and then those of the replayed data

    @property
    def store(self) -> JoinedStores:
        return JoinedStores([TokenStore(folder, self.task.id_range, self.task.fields) for folder in self.folders])

    @property
    def facts(self) -> CorpusFacts:
        target = self.audit["lengths"]["target"]
        source = self.audit["lengths"].get("source", target)
        sizes = source["tokens"], target["tokens"], sum(self.corpus_sizes)
        return CorpusFacts(*sizes, source["p99.9"], self.sample, target["p99.9"])

    def sample(self, count: int) -> list[Texts]:
        """Return the texts of up to `count` training examples, taken evenly from the whole corpus."""
        size = len(TokenStore(self.folders[0], self.task.id_range, self.task.fields))
        return self.texts(np.linspace(0, size, min(count, size), endpoint=False, dtype=np.int64))

    def texts(self, indices: Ints) -> list[Texts]:
        columns = zip(*map(self.task.sides, self.store.take(indices)), strict=True)
        vocabs = zip((self.vocab.source, self.vocab), columns, strict=False)
        return list(zip(*(vocab.decode(column) for vocab, column in vocabs), strict=True))

    def directions(self, indices: Ints) -> list[Direction]:
        """Return the languages of the examples at these indices."""
        known, ends = [*(part.direction for part in self.parts), Direction()], np.cumsum([p.size for p in self.parts])
        return [known[number] for number in ends.searchsorted(indices, side="right").tolist()]

    @property
    def vocab(self) -> Vocabulary:
        return self.task.vocab


class LoadedBatch(NamedTuple):
    examples: list[Example]  # with special tokens and this update's noise
    stored: list[Fields]  # the same without them
    corpora: Ints  # the number of each example's corpus. A replayed corpus comes after the run's own.
    cursor: list[int]  # where the next update starts


class Loader:
    """Makes the batch of each update, which is a function of the seed, the data and the step."""

    def __init__(self, dataset: Dataset, batch_tokens: int, seed: int, batch_examples: int | None = None) -> None:
        self._task, self._store, self._seed = dataset.task, dataset.store, seed
        self._corpus_ends, self._start = np.cumsum(dataset.corpus_sizes), [0] * len(dataset.streams)
        corpora = [*dataset.task.settings.all_corpora, None][: len(dataset.corpus_sizes) + len(dataset.folders) - 1]
        self._transforms = [dataset.transforms + training_transforms(dataset.task, corpus) for corpus in corpora]
        self._own_size = sum(dataset.corpus_sizes)
        self._directions, self._directed = dataset.directions, cache(dataset.task.directed)
        # A closure over `self` would be a cycle that keeps the store mapped, and Windows could then not delete it.
        task, store = self._task, self._store
        sizes = np.ones_like if batch_examples else lambda some: task.tokens(store.last_lengths(some))
        self.sampler = Sampler(dataset.streams, sizes, batch_examples or batch_tokens, seed)

    def load(self, step: int = 0, cursor: list[int] | None = None) -> LoadedBatch:
        indices, cursor = self.sampler.draw(cursor or self._start)
        # The stores give their examples one store after the other.
        indices = indices[(indices >= self._own_size).argsort(kind="stable")]
        corpora = self._corpus_ends.searchsorted(indices, side="right")
        stored, random = self._store.take(indices), np.random.default_rng([self._seed, step, 2])
        for number, transforms in enumerate(self._transforms):
            for transform in transforms:
                if places := np.flatnonzero(corpora == number).tolist():
                    changed = transform.augment([stored[place] for place in places], random)
                    for place, fields in zip(places, changed, strict=True):
                        stored[place] = fields
        examples = self._examples(stored, self._directions(indices), np.random.default_rng([self._seed, step, 1]))
        return LoadedBatch(examples, stored, corpora, cursor)

    def _examples(
        self, stored: list[Fields], directions: list[Direction], random: np.random.Generator
    ) -> list[Example]:
        """Return the examples in their order, each with the tags for its own languages."""
        made = {}
        for direction in dict.fromkeys(directions):
            own = list(compress(stored, map(direction.__eq__, directions)))
            made[direction] = iter(self._directed(direction).examples(own, random))
        return [next(made[direction]) for direction in directions]


def read_valid(store: Path) -> list[Record]:
    """Return the validation set that is kept with a token store."""
    rows = json.loads((store / "valid.json").read_bytes())
    return [Record(line, tuple(texts), None, False, *rest) for line, texts, *rest in rows]


def valid_digest(valid: list[Record]) -> str:
    return digest([(0, one.texts, one.fault, one.continued, one.tokens) for one in valid])


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
