"""From the files that the settings name to a vocabulary and token stores, made once and then reused."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from seqsmith.console import log
from seqsmith.data.audit import Audit, findings
from seqsmith.data.parallel import ParallelEncoder, Texts, usable_texts
from seqsmith.data.store import TokenStore
from seqsmith.errors import UserError
from seqsmith.files import Damaged, os_errors, sealed_folder, sha256, verify
from seqsmith.settings import defaults
from seqsmith.settings.schema import Settings
from seqsmith.text.sample import Sample
from seqsmith.vocab import Vocabulary, learn_vocabulary, load_vocabulary

# Raise this when the same files would give other stores or another audit.
_STORE_VERSION = 1


@dataclass(frozen=True)
class Dataset:
    folder: Path
    vocab: Vocabulary
    stores: list[TokenStore]
    weights: list[float]
    valid: list[Texts]
    audit: Audit
    # Of the tokens, not of the files: the same text compressed or with other line ends is the same data.
    fingerprint: dict[str, str]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Preparation:
    """`settings` gains the choices that are made on the way."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._files = [corpus.train for corpus in settings.all_corpora] + [settings.valid]
        for path in (path for files in self._files for path in files):
            with os_errors("read", path):
                if path.stat() and not path.is_file():
                    kind = "a folder" if path.is_dir() else "a pipe or a device, which cannot be read twice"
                    raise UserError(f"{path} is {kind}. Give a file; it may be compressed.")

    @cached_property
    def _sample(self) -> Sample:
        sample = Sample()
        for texts in usable_texts(self.settings):
            sample.add(*texts)
        return sample

    @cached_property
    def _held_out(self) -> set[str]:
        if self.settings.valid or self.settings.validation.held_out == 0:
            return set()
        return self._sample.hold_out(self.settings.validation.held_out)

    def _choose_held_out(self) -> None:
        if not self.settings.valid and self.settings.validation.held_out is None:
            count = defaults.held_out(self._sample.examples)
            self.settings = defaults.fill(self.settings, {"validation.held_out": count})

    def vocabulary(self) -> Vocabulary:
        if self.settings.vocab.path:
            return load_vocabulary(self.settings.vocab.path)
        self._choose_held_out()
        kind = self.settings.vocab.kind or "bpe"
        size = defaults.vocab_size(kind, self._sample.characters)
        self.settings = defaults.fill(self.settings, {"vocab.kind": kind, "vocab.size": size})
        # A word list must see every word; subwords are learnt as well from a sample.
        examples = usable_texts(self.settings) if kind == "words" else self._sample
        texts = (text for example in examples if example[0] not in self._held_out for text in example)
        return learn_vocabulary(texts, kind, self.settings.vocab.size)

    def dataset(self, vocab: Vocabulary, cache: Path) -> Dataset:
        self._choose_held_out()
        settings = self.settings
        contents = [[sha256(path) for path in files] for files in self._files]
        options = settings.task, settings.encoding, settings.max_length, settings.validation.held_out
        folder = cache / _digest(_STORE_VERSION, contents, options, hashlib.sha256(vocab.data).hexdigest())
        with os_errors("write", cache):
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / ".lock"):  # runs that share a cache take turns to fill it
                checksums = self._intact(folder) or self._write(folder, vocab)

        audit = json.loads((folder / "audit.json").read_bytes())
        for report, files in zip([*audit["corpora"], audit["valid"] or {}], self._files, strict=True):
            report["files"] = list(map(str, files))
        audit["warnings"] = list(findings(audit))
        stores = [TokenStore(folder / str(number), vocab.size, 2) for number in range(len(settings.all_corpora))]
        weights = [corpus.weight or len(store) for corpus, store in zip(settings.all_corpora, stores, strict=True)]
        valid = [tuple(texts) for texts in json.loads((folder / "valid.json").read_bytes())]
        tokens = [checksums[name] for name in sorted(checksums) if not name.endswith(".json")]
        fingerprint = {"training data": _digest(tokens, weights), "validation data": _digest(valid)}
        return Dataset(folder, vocab, stores, weights, valid, audit, fingerprint)

    @staticmethod
    def _intact(folder: Path) -> dict[str, str] | None:
        try:
            return verify(folder) if folder.exists() else None
        except Damaged as damage:
            log.warning(f"{damage}. Tokenising again.")
            return None

    def _write(self, folder: Path, vocab: Vocabulary) -> dict[str, str]:
        encoder = ParallelEncoder(self.settings, vocab)
        with sealed_folder(folder) as partial:
            audit = encoder.write(partial, self._held_out)
            (partial / "audit.json").write_text(json.dumps(audit))
            (partial / "valid.json").write_text(json.dumps(encoder.valid))
        return verify(folder)
