"""Translates the corpora, transforms and vocabularies of an Eole configuration into our settings."""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from seqsmith.compat.eole.config import Config
from seqsmith.config import Flat, build
from seqsmith.config.schema import OnmtSettings
from seqsmith.utils import UserError, log
from seqsmith.utils.files import make_folder, write_atomic
from seqsmith.utils.lines import read_lines
from seqsmith.vocab import Vocabulary, load_vocabulary
from seqsmith.vocab.lists import PlainVocabulary, by_frequency
from seqsmith.vocab.onmt import OnmtVocabulary

_TOKENIZERS = ("onmt_tokenize", "sentencepiece", "bpe")
_LINES_AT_ONCE = 10_000


class Corpus(NamedTuple):
    files: list[str]
    weight: int


class Data:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.paired = config.get("model.architecture", "transformer") != "transformer_lm"
        self._sides = ("src", "tgt") if self.paired else ("src",)
        self._shared = config.get("share_vocab", False) or not self.paired
        self._filtered = False  # whether any training corpus uses filtertoolong
        self.corpora: dict[str, Corpus] = {}
        transforms = set()
        for name in dict.fromkeys(key.rpartition(".")[0] for key in config.under("data.")):
            files = [config.get(f"data.{name}.path_{side}", str) for side in self._sides]
            if not all(files):
                raise config.refusal(f"data.{name}", f"it needs path_{' and path_'.join(self._sides)}")
            self.corpora[name] = Corpus(files, config.get(f"data.{name}.weight", 1))
            own = config.get(f"data.{name}.transforms", config.get("transforms", []))
            transforms.add(tuple(one for one in own if one != "filtertoolong"))
            self._filtered |= name != "valid" and "filtertoolong" in own
        self.valid = self.corpora.pop("valid", None)
        if not self.corpora:
            raise config.refusal("data", "it names no training corpus")
        self._tokenizer = self._only_tokenizer(transforms)

    def _only_tokenizer(self, transforms: set[tuple[str, ...]]) -> str | None:
        names, *others = transforms
        if others or len(names) > 1 or not set(names) <= set(_TOKENIZERS):
            unknown = sorted({name for some in transforms for name in some} - set(_TOKENIZERS))
            only = f"all corpora must use the same one of {', '.join(_TOKENIZERS)}, and may add filtertoolong"
            raise self._config.refusal("transforms", f"{unknown[0]} is not supported: {only}" if unknown else only)
        return names[0] if names else None

    def _per_side(self, key: str, like: Any) -> list[Any]:
        """Return the source's and the target's value of `key`. With a shared vocabulary, both are the source's."""
        source, target = (self._config.get(key.format(side), like) for side in ("src", "tgt"))
        return [source, source if self._shared else target]

    def _onmt(self) -> Flat:
        config, prefix = self._config, "transforms_configs.onmt_tokenize."
        sides = []
        for side in ("src", "tgt"):
            options = {
                f"onmt.{name}": config.get(f"{prefix}{side}_onmttok_kwargs.{name}", "none" if name == "mode" else False)
                for name in OnmtSettings.model_fields.keys() - {"codes"}
            }
            learnt = config.choice(f"{prefix}{side}_subword_type", "none", {"none": False, "bpe": True})
            codes = config.get(f"{prefix}{side}_subword_model", str)
            sides.append(options | ({"onmt.codes": codes} if learnt else {}))
        if not self._shared and sides[0] != sides[1]:
            raise config.refusal("onmt_tokenize", "the source and the target must be tokenised alike here")
        return sides[0]

    def _models(self) -> list[str]:
        section = f"transforms_configs.{self._tokenizer}"
        if not all(models := self._per_side(section + ".{}_subword_model", str)):
            raise self._config.refusal(section, "it needs a subword model for each side")
        return models

    def vocabulary_settings(self) -> Flat:
        if self._tokenizer in ("sentencepiece", "bpe"):
            keys = ("src_vocab", "src_vocab_size", "tgt_vocab", "tgt_vocab_size")
            self._config.ignore("the subword model is the vocabulary, with its own ids", *keys)
            source, target = self._models()
            chosen: Flat = {}
        else:
            source, target = self._per_side("{}_vocab", str)
            sizes = self._per_side("{}_vocab_size", 32_768)
            chosen = {"vocab.size": sizes[1], "vocab.source_size": None if self._shared else sizes[0]}
            self._config.ignore(self._shared and "the source's vocabulary is shared", "tgt_vocab", "tgt_vocab_size")
            chosen |= self._onmt() if self._tokenizer else {}
        return chosen | {"vocab.path": target, "vocab.source_path": None if self._shared else source}

    def settings(self) -> Flat:
        chosen: Flat = {"valid": self.valid.files} if self.valid else {"validation.held_out": 0}
        weighted = len(self.corpora) > 1
        chosen["corpora"] = [
            {"train": corpus.files} | ({"weight": corpus.weight} if weighted else {})
            for corpus in self.corpora.values()
        ]
        limits = [f"transforms_configs.filtertoolong.{side}_seq_length" for side in ("src", "tgt")]
        source, target = (self._config.get(key, 192) for key in limits)
        self._config.ignore(not self._filtered and "filtertoolong is not among the transforms", *limits)
        if self._filtered:
            chosen |= {"overlong": "filter", "max_length": (min(source, target - 2) if self.paired else source) + 1}
        return chosen

    def _segmenters(self) -> list[Vocabulary]:
        if self._tokenizer == "onmt_tokenize":
            return [OnmtVocabulary.from_files(None, build(self._onmt()).onmt, None)] * 2
        if self._tokenizer:
            return [load_vocabulary(Path(model)) for model in self._models()]
        return [PlainVocabulary(b"a")] * 2  # it only splits at spaces, so its tokens do not matter

    def write_vocabularies(self, sample: int, encoding: str) -> None:
        """Write the token counts of each corpus's first `sample` lines, or of all lines if `sample` is negative."""
        config, paths = self._config, self._per_side("{}_vocab", str)
        if not all(paths):
            raise config.refusal("src_vocab", "it is needed, and so is tgt_vocab unless share_vocab is true")
        counts = {Path(path): Counter[str]() for path in paths}
        if (taken := [path for path in counts if path.exists()]) and not config.get("overwrite", False):
            raise UserError(f"{taken[0]} exists, and overwrite is not true")
        for corpus in self.corpora.values():
            for file, segmenter, path in zip(corpus.files, self._segmenters(), paths, strict=False):
                lines = islice(map(str.strip, read_lines(Path(file), encoding)), None if sample < 0 else sample)
                while batch := list(islice(lines, _LINES_AT_ONCE)):
                    counts[Path(path)].update(piece for pieces in segmenter.segment(batch) for piece in pieces)
        for path, counted in counts.items():
            make_folder(path.parent)
            listed = (token for token in by_frequency(counted) if token.strip(" \t\r") == token != "")
            write_atomic(path, "".join(f"{token}\t{counted[token]}\n" for token in listed))
            log.info(f"Wrote {len(counted):,} tokens to {path}.")
