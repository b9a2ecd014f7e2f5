"""From the files that the settings name to a vocabulary and a token store, which is made once and then reused."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain, compress, islice, pairwise
from pathlib import Path

from seqsmith.config import Role, Settings, defaults, everything, fill_in, select, updated
from seqsmith.config.checks import check_request, refuse_unused
from seqsmith.data.binarizer import Binarizer
from seqsmith.data.dataset import Dataset, digest, read_valid, valid_digest
from seqsmith.data.findings import findings
from seqsmith.data.readers.corpus import group_files, read_records
from seqsmith.data.readers.hdf5 import seq_len
from seqsmith.data.readers.paths import FileGroup, check_files, expand_paths, file_kind
from seqsmith.data.sampler import Stream
from seqsmith.data.tally import file_reports
from seqsmith.data.text_sample import Hashes, Sample, example_hashes
from seqsmith.tasks import check_task, is_paired, make_task, task_of, with_task_defaults
from seqsmith.tasks.base import Task
from seqsmith.text.words import read_dictionary
from seqsmith.utils import UserError, log
from seqsmith.utils.files import (
    FORMAT_VERSION,
    Damaged,
    atomic_folder,
    file_lock,
    make_folder,
    os_errors,
    sha256,
    verify,
)
from seqsmith.utils.sequences import Texts
from seqsmith.vocab import Vocabulary, given_vocabulary, learn_vocabulary, load_vocabulary
from seqsmith.vocab.grow import GROWTH_CHARACTERS, grow_vocabulary, read_terms

# Raise this when the same files would give another store or another audit.
_STORE_VERSION = 4


def with_reading_defaults(request: Settings) -> Settings:
    """Check a request, and choose every default that reading its corpus depends on."""
    if mixed := {request.out, request.cache}.intersection(request.data_paths):
        raise UserError(f"{mixed.pop()} holds the data, and what is written there would be read as data too")
    files = expand_paths([*request.train, *(path for corpus in request.corpora for path in corpus.train)])
    ids = [file for file in files if file_kind(file) == task_of(request).id_files]
    masked = [file for file in ids if file_kind(file) == "hdf5"]
    if masked:
        request = fill_in(request, {"max_length": max(4, *map(seq_len, masked))})
    elif ids:
        request = fill_in(request, {"unit": "pair"})
    settings = with_task_defaults(request)
    if masked and masked == files:
        refuse_unused(request, {("noise.rate", "noise.dictionary"): "HDF5 rows are already masked"})
        settings = updated(settings, {"noise.rate": None})
    every_file = (*files, *expand_paths(request.valid), *request.previous.train, *request.previous.valid)
    if files and {file_kind(file) for file in every_file} <= {"hdf5", "tfrecord"}:
        unusual = {"encoding": request.encoding != "utf-8", "unit": request.unit == "line"}
        refuse_unused(request, {(name,): odd and "the files hold ids, not text" for name, odd in unusual.items()})
    check_request(settings, is_paired(settings))
    check_task(settings)
    return settings


class DatasetBuilder:
    """Its `settings` are the request's, with the defaults that it has chosen so far."""

    def __init__(
        self,
        request: Settings,
        left_out: Collection[str] = (),
        seen: Hashes | None = None,
        version: int = FORMAT_VERSION,
    ) -> None:
        """Examples whose first text is in `left_out` are not trained on, and those in `seen` are not held out.

        `seen` has sorted hashes. `version` is the format version that the run began with.
        """
        self._also_left_out, self._version = set(left_out), version
        self._seen = example_hashes([]) if seen is None else seen
        self.settings = settings = with_reading_defaults(request)
        self._corpora = [group_files(corpus.train, settings) for corpus in settings.all_corpora]
        self._train, self._valid = list(chain(*self._corpora)), group_files(settings.valid, settings)
        self._vocab: Vocabulary | None = None
        check_files(list(chain(*self._train, *self._valid)), settings.text_key)

    def _texts(self, groups: Iterable[FileGroup]) -> Iterator[Texts]:
        for files in groups:
            records = read_records(files, self.settings, self._vocab, self._version)
            yield from (record.texts for record in records if not record.fault)

    def _select(self, seen: bool) -> Iterator[Texts]:
        """Yield the examples that a continued model has been trained on, or those that it has not."""
        examples, known = self._texts(self._train), self._seen
        while chunk := list(islice(examples, 10_000)):
            hashes = example_hashes(chunk)
            yield from compress(chunk, (known.take(known.searchsorted(hashes), mode="clip") == hashes) == seen)

    @cached_property
    def _sample(self) -> Sample:
        return Sample.of(self._texts(self._train))

    @cached_property
    def _unseen_sample(self) -> Sample:
        return Sample.of(self._select(seen=False)) if len(self._seen) else self._sample

    @cached_property
    def _left_out(self) -> set[str]:
        """The first texts of the validation data. If that is all of the training data, it must be meant to be."""
        texts = self._also_left_out | {first for first, *_ in self._texts(self._valid if self._version > 1 else [])}
        if not texts or any(first not in texts for first, *_ in self._texts(self._train)):
            return texts
        if self._also_left_out:
            log.warning(
                "the scores are not on unseen text: the validation data holds a whole corpus that is trained on"
            )
        return set()

    @cached_property
    def _held_out(self) -> set[str]:
        """The first texts of the examples that are held out."""
        if not (count := self._choose_held_out()):
            return set()
        chosen = self._unseen_sample.hold_out(count)
        if len(self._seen):  # All pairs with one source are held out together, so none of them may have been seen.
            chosen.difference_update(first for first, *_ in self._select(seen=True))
        return chosen

    def _choose_held_out(self) -> int | None:
        if not self.settings.valid and self.settings.validation.held_out is None:
            count = defaults.held_out(self._unseen_sample.examples, self._unseen_sample.characters)
            self.settings = fill_in(self.settings, {"validation.held_out": count})
        return self.settings.validation.held_out

    def _without_validation(self, examples: Iterable[Texts]) -> Iterator[Texts]:
        validated = self._held_out | self._left_out
        return (texts for texts in examples if texts[0] not in validated)

    def vocabulary(
        self, load: Callable[[Path], Vocabulary] = load_vocabulary, inherited: Vocabulary | None = None
    ) -> Vocabulary:
        """Return the vocabulary that is inherited, given or learnt, and grow it if the settings say so.

        `load` opens a vocabulary that is given by its path.
        """
        if inherited and not self.settings.vocab.model_fields_set:
            self._vocab = inherited
        else:
            self._vocab = given_vocabulary(self.settings, load) if self.settings.vocab.path else self._learn()
        if not (self.settings.add_tokens or self.settings.terms):
            return self._vocab
        examples = self._without_validation(self._sample.within(GROWTH_CHARACTERS))
        return grow_vocabulary(self._vocab, examples, self.settings.add_tokens or 0, read_terms(self.settings.terms))

    def _learn(self) -> Vocabulary:
        chosen = self.settings.vocab.kind or "bpe"
        size = self.settings.vocab.size or defaults.vocab_size(chosen, self._sample.characters)
        self.settings = fill_in(self.settings, {"vocab.kind": chosen, "vocab.size": size})
        # A word list must see every word. Subwords are learnt just as well from a sample.
        examples = self._without_validation(self._texts(self._train) if chosen == "words" else self._sample)
        return learn_vocabulary(chain.from_iterable(examples), chosen, size, self.settings.onmt)

    def dataset(self, vocab: Vocabulary, cache: Path) -> Dataset:
        """Return the dataset, whose token store is made in `cache` unless it is there already."""
        self._vocab = vocab
        self._choose_held_out()
        expand_paths(self.settings.data_paths, say_skipped=True)
        task, folder = make_task(self.settings, vocab), cache / self._key(vocab)
        make_folder(cache)
        with os_errors("write", cache), file_lock(cache / ".seqsmith-cache.lock"):
            checksums = _checksums_if_intact(folder) or self._write(folder, task)

        audit, valid = json.loads((folder / "audit.json").read_bytes()), read_valid(folder)
        for report, files in zip(file_reports(audit), (*self._train, *self._valid), strict=True):
            report["files"] = list(map(str, files))
        audit["warnings"] = list(findings(audit))
        counts = [report["examples"] for report in audit["corpora"]]
        bounds = pairwise(accumulate(map(len, self._corpora), initial=0))
        sizes = [sum(counts[start:end]) for start, end in bounds]
        if self.settings.mixing == "equal":
            streams = [Stream(count, 1) for count in counts if count]
        elif self.settings.mixing == "size":
            streams = [Stream(sum(counts), 1)]
        else:
            streams = [Stream(size, one.weight or 1) for size, one in zip(sizes, self.settings.corpora, strict=True)]
        fingerprint = {"training data": digest(checksums["tokens"], checksums["offsets"], streams)}
        return Dataset(
            [folder], task, streams, valid, audit, fingerprint | {"validation data": valid_digest(valid)}, sizes
        )

    def _key(self, vocab: Vocabulary) -> str:
        """Return a digest of everything that the store depends on. A file's ending decides how it is read."""
        groups = (*self._corpora, self._valid)
        contents = [[[(sha256(path), path.suffixes) for path in files] for files in group] for group in groups]
        options = select(everything(self.settings), Role.STORE), self.settings.encoding
        words = read_dictionary(self.settings.noise.dictionary)
        blobs = [hashlib.sha256(blob).hexdigest() for blob in (vocab.data, self._seen.tobytes())]
        return digest(_STORE_VERSION, self._version, contents, options, words, sorted(self._also_left_out), blobs)

    def _write(self, folder: Path, task: Task) -> dict[str, str]:
        with atomic_folder(folder) as partial:
            binarizer = Binarizer(task, self._version)
            audit = binarizer.write(partial, self._corpora, self._valid, self._held_out, self._left_out)
            (partial / "audit.json").write_bytes(json.dumps(audit).encode())
            rows = [(record.line, record.texts, record.tokens) for record in binarizer.valid]
            (partial / "valid.json").write_bytes(json.dumps(rows).encode())
        return verify(folder)


def _checksums_if_intact(folder: Path) -> dict[str, str] | None:
    try:
        return verify(folder) if folder.exists() else None
    except Damaged as damage:
        log.warning(f"{damage}. Tokenising again.")
        return None
