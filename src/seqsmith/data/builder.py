"""From the files that the settings name to a vocabulary and a token store, which is made once and then reused."""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import accumulate, chain, pairwise, zip_longest
from pathlib import Path

from seqsmith.config import Role, Settings, defaults, everything, fill_in, given, select, updated
from seqsmith.config.checks import check_request, refuse_unused
from seqsmith.config.schema import OWN_SETTINGS
from seqsmith.data import cache as stores
from seqsmith.data.binarizer import Binarizer
from seqsmith.data.dataset import HASHES, Dataset, digest, read_valid, valid_digest
from seqsmith.data.dropped import DROPPED, short_names
from seqsmith.data.encoder import Validation
from seqsmith.data.findings import findings
from seqsmith.data.languages import by_language, with_file_languages, with_languages, with_pieces_for_new_languages
from seqsmith.data.readers.corpus import refuse_idle_settings, with_unit_of_records
from seqsmith.data.readers.hdf5 import seq_len
from seqsmith.data.readers.paths import check_files, expand_paths, file_kind
from seqsmith.data.sampler import Stream
from seqsmith.data.survey import Corpus, Survey, hold_out
from seqsmith.data.tally import file_reports
from seqsmith.data.text_sample import SAMPLE_CHARACTERS, Hashes, up_to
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
    recorded_checksums,
    sha256,
    verify,
)
from seqsmith.utils.sequences import Texts
from seqsmith.utils.workers import WorkerDied
from seqsmith.vocab import Vocabulary, given_vocabulary, learn_vocabulary, load_vocabulary
from seqsmith.vocab.grow import GROWTH_CHARACTERS, grow_vocabulary, read_terms

# Raise this when the same files would give another vocabulary, store or audit.
_STORE_VERSION = 7


def with_reading_defaults(request: Settings) -> Settings:
    """Check a request, and choose every default that reading its corpus depends on."""
    if mixed := {request.out, request.cache}.intersection(request.data_paths):
        raise UserError(f"{mixed.pop()} holds the data, and what is written there would be read as data too")
    request = with_unit_of_records(request)
    files = expand_paths([*request.train, *(path for corpus in request.corpora for path in corpus.train)])
    ids = [file for file in files if file_kind(file) == task_of(request).id_files]
    masked = [file for file in ids if file_kind(file) == "hdf5"]
    if masked:
        request = fill_in(request, {"max_length": max(4, *map(seq_len, masked))})
    elif ids:
        request = fill_in(request, {"unit": "pair"})
    settings = with_task_defaults(fill_in(request, {"clean": False}) if ids else request)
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
        self._seen = seen if seen is not None and len(seen) else None
        settings = with_reading_defaults(request)
        self.settings = settings = with_file_languages(settings) if version > 1 else settings
        self._found_languages = [] if request.languages else settings.languages
        listed = settings.all_corpora
        self._corpora = [Corpus.of(one.train, settings.of_corpus(one), version) for one in listed]
        # Each validation corpus has the number of the training corpus that it belongs to.
        shared = next((number for number, one in enumerate(listed) if not one.valid), 0)
        given_valid = [(shared, settings.valid, settings)]
        given_valid += [(number, one.valid, settings.of_corpus(one)) for number, one in enumerate(listed)]
        self._valid = [
            (number, Corpus.of(paths, own.model_copy(update={"clean": False}), version))
            for number, paths, own in given_valid
            if paths
        ]
        self._vocab: Vocabulary | None = None
        self._requests: dict[str, tuple[str, ...]] = {}  # for the cache's notes: keys, and the defaults they lack
        self._groups = [files for one in (*self._corpora, *(one for _, one in self._valid)) for files in one.groups]
        check_files(list(chain(*self._groups)))
        refuse_idle_settings(list(chain(*self._groups)), settings)
        for one, corpus in zip(listed, self._corpora, strict=True):
            if one.columns:
                refuse_idle_settings(list(chain(*corpus.groups)), corpus.settings)

    def _texts(self, corpora: Iterable[Corpus]) -> Iterator[Texts]:
        return chain.from_iterable(corpus.texts(self._vocab) for corpus in corpora)

    @cached_property
    def surveys(self) -> list[Survey]:
        # Corpora get equal shares of the sample, so that a small one's language has its pieces too.
        budget = SAMPLE_CHARACTERS if self._version == 1 else max(SAMPLE_CHARACTERS // len(self._corpora), 2_000_000)
        return [Survey(corpus, self._vocab, budget, self._seen) for corpus in self._corpora]

    def _sample(self, characters: int) -> Iterator[Texts]:
        """Yield a sample of what is trained on, from each corpus in turn."""
        turns = zip_longest(*(survey.cleaned(survey.sample) for survey in self.surveys))
        return self._without_validation(up_to(characters, (entry.texts for entry in chain(*turns) if entry)))

    @cached_property
    def _left_out(self) -> set[str]:
        """The first texts of the validation data. If that is all of the training data, it must be meant to be."""
        valid = [corpus for _, corpus in self._valid if self._version > 1]
        texts = self._also_left_out | {first for first, *_ in self._texts(valid)}
        if not texts or any(first not in texts for first, *_ in self._texts(self._corpora)):
            return texts
        if self._also_left_out:
            log.warning(
                "the scores are not on unseen text: the validation data holds a whole corpus that is trained on"
            )
        return set()

    @cached_property
    def _unvalidated(self) -> list[list[int]]:
        """The numbers of the corpora of each language pair that has no validation files."""
        pairs: dict[tuple[str, ...], list[int]] = {}
        for number, corpus in enumerate([] if self.settings.valid else self._corpora):
            pairs.setdefault(tuple(corpus.settings.languages), []).append(number)
        return [numbers for numbers in pairs.values() if not any(number in numbers for number, _ in self._valid)]

    @cached_property
    def _held_out(self) -> set[str]:
        """The first texts of the examples that are held out. Each language pair gives its share."""
        if not self._unvalidated or self.settings.validation.held_out == 0:
            return set()
        pairs = [[self.surveys[number] for number in numbers] for numbers in self._unvalidated]
        usual = [
            defaults.held_out(
                round(sum(one.unseen.examples * one.kept_share for one in surveys)),
                round(sum(one.unseen.characters * one.kept_share for one in surveys)),
            )
            for surveys in pairs
        ]
        self.settings = fill_in(self.settings, {"validation.held_out": sum(usual)})
        total, shares = self.settings.validation.held_out or 0, usual if any(usual) else [1] * len(usual)
        chosen = (hold_out(one, total * share // sum(shares)) for one, share in zip(pairs, shares, strict=True))
        return set(chain(*chosen))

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
            self.settings = with_pieces_for_new_languages(self.settings, inherited, self._characters)
        elif self.settings.vocab.path:
            self._vocab = given_vocabulary(self.settings, load)
        vocab = self._learnt_or_grown()
        self.settings, vocab = with_languages(self.settings, vocab, old_data=self._seen is not None)
        return vocab

    def _characters(self) -> int:
        return round(sum(survey.sample.characters * survey.kept_share for survey in self.surveys))

    def _learnt_or_grown(self) -> Vocabulary:
        settings = self.settings
        grows, terms = settings.add_tokens or settings.terms, read_terms(settings.terms)
        if self._vocab and not grows:
            return self._vocab
        wanted = settings.vocab.kind, settings.vocab.size, settings.onmt.model_dump_json(), settings.add_tokens, terms
        if store := self._recall(digest(self._key(self._vocab), wanted), "vocab.kind", "vocab.size"):
            with suppress(Damaged):
                verify(store, skip=("tokens", "offsets", HASHES, DROPPED))
                return load_vocabulary(store)
        vocab = self._vocab or self._learn()
        return (
            grow_vocabulary(vocab, self._sample(GROWTH_CHARACTERS), settings.add_tokens or 0, terms) if grows else vocab
        )

    def _recall(self, key: str, *chosen_names: str) -> Path | None:
        """Return the store that an earlier command made for this request, and choose the defaults that it chose."""
        self._requests[key] = (*chosen_names, "validation.held_out")
        store, chosen = stores.recall(key, self.settings.cache) or (None, {})
        self.settings = fill_in(self.settings, chosen)
        return store

    def _learn(self) -> Vocabulary:
        chosen = self.settings.vocab.kind or "bpe"
        size = self.settings.vocab.size or defaults.vocab_size(chosen, self._characters())
        self.settings = fill_in(self.settings, {"vocab.kind": chosen, "vocab.size": size})
        # A word list must see every word. Subwords are learnt just as well from a sample.
        examples = (
            self._without_validation(self._texts(self._corpora))
            if chosen == "words"
            else self._sample(SAMPLE_CHARACTERS)
        )
        return learn_vocabulary(chain.from_iterable(examples), chosen, size, self.settings.onmt)

    def dataset(self, vocab: Vocabulary, cache: Path) -> Dataset:
        """Return the dataset, whose token store is put in `cache` unless it is there already."""
        self._vocab = vocab
        expand_paths(self.settings.data_paths, say_skipped=True)
        if self._found_languages:
            log.info(
                "The files name their languages: from {} into {}. --languages chooses others.".format(
                    *self._found_languages
                )
            )
        self._recall(self._key(vocab))
        if self._unvalidated and self.settings.validation.held_out is None:
            _ = self._held_out  # The store's key depends on how many that chooses.
        task = make_task(self.settings, vocab)
        folder, checksums = self._store(task, cache)

        audit, valid = json.loads((folder / "audit.json").read_bytes()), read_valid(folder)
        for report, files in zip(file_reports(audit), self._groups, strict=True):
            report["files"] = list(map(str, files))
        audit["warnings"] = list(findings(audit))
        counts = [report["examples"] for report in audit["corpora"]]
        bounds = pairwise(accumulate((len(corpus.groups) for corpus in self._corpora), initial=0))
        sizes = [sum(counts[start:end]) for start, end in bounds]
        if self.settings.mixing == "equal":
            streams = [Stream(count, 1) for count in counts if count]
        elif self.settings.mixing == "size":
            streams = [Stream(sum(counts), 1)]
        else:
            streams = [Stream(size, one.weight or 1) for size, one in zip(sizes, self.settings.corpora, strict=True)]
        fingerprint = {"training data": digest(checksums["tokens"], checksums["offsets"], streams)}
        fingerprint["validation data"] = valid_digest(valid)
        return by_language(Dataset([folder], task, streams, valid, audit, fingerprint, sizes))

    def _store(self, task: Task, cache: Path) -> tuple[Path, dict[str, str]]:
        """Find the token store, take it over from another command, or write it. Return it with its checksums."""
        folder = cache / self._key(task.vocab)
        locks, is_shared = cache / ".seqsmith-locks", cache in (self.settings.cache, stores.user_folder())
        make_folder(locks if is_shared else cache)
        # A run's own folder is locked as a whole.
        with os_errors("write", cache), file_lock(locks / folder.name) if is_shared else nullcontext():
            checksums = stores.checksums_if_intact(folder)
            found = None if checksums else self._recall(folder.name)
            if found and found != folder and (checksums := stores.checksums_if_intact(found)):
                if cache == stores.user_folder():  # A command without a run only reads the store.
                    folder = found
                else:
                    stores.adopt(found, folder)
            checksums = checksums or self._write(folder, task)
        chosen = given(self.settings)
        for key, names in ({folder.name: ()} | self._requests).items():
            stores.remember(key, folder, {name: chosen.get(name) for name in names}, self.settings.cache)
        return folder, checksums

    @cached_property
    def _contents(self) -> str:
        """A digest of the files and of how they are read. Their names appear in the list of what was dropped."""
        with ThreadPoolExecutor() as pool:
            checksums = list(pool.map(sha256, chain(*self._groups)))
        corpora = [
            (number, list(map(len, one.groups)), one.settings.model_dump(include=OWN_SETTINGS))
            for number, one in [*enumerate(self._corpora), *self._valid]
        ]
        kinds = [file_kind(path, self._version, self.settings.raw) for path in chain(*self._groups)]
        names = short_names([files for corpus in self._corpora for files in corpus.groups])
        return digest(checksums, kinds, corpora, list(names.values()), sorted(self._also_left_out))

    def _key(self, vocab: Vocabulary | None) -> str:
        """Return a digest of everything that the store depends on."""
        options = select(everything(self.settings), Role.STORE), self.settings.encoding, self.settings.raw
        words = read_dictionary(self.settings.noise.dictionary)
        blobs = vocab.data if vocab else b"", b"" if self._seen is None else self._seen.tobytes()
        hashes = [hashlib.sha256(blob).hexdigest() for blob in blobs]
        return digest(_STORE_VERSION, self._version, self._contents, options, words, hashes)

    def _write(self, folder: Path, task: Task) -> dict[str, str]:
        journal, rules = folder.with_name(f".{folder.name}.blocks"), Validation(self._held_out, self._left_out)
        with atomic_folder(folder) as partial:
            binarizer = Binarizer(task)
            try:
                audit = binarizer.write(partial, journal, self.surveys, self._valid, rules)
            except UserError as error:
                if not isinstance(error, WorkerDied):  # The corpus is refused, so there is nothing to go on with.
                    shutil.rmtree(journal, ignore_errors=True)
                raise
            rows = [(record.line, record.texts, record.tokens, record.corpus) for record in binarizer.valid]
            (partial / "audit.json").write_bytes(json.dumps(audit).encode())
            (partial / "valid.json").write_bytes(json.dumps(rows).encode())
            (partial / task.vocab.filename).write_bytes(task.vocab.data)
        shutil.rmtree(journal, ignore_errors=True)
        return recorded_checksums(folder)
