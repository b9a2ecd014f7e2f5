"""An Eole file's corpora, transforms and vocabularies."""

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
        self._config, self.paired = config, config.get("model.architecture", "transformer") != "transformer_lm"
        self._sides = ("src", "tgt") if self.paired else ("src",)
        self._shared = config.get("share_vocab", False) or not self.paired
        self.corpora, transforms, self._filtered = dict[str, Corpus](), set(), False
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
            odd = sorted({name for some in transforms for name in some} - set(_TOKENIZERS))
            only = f"all corpora take the same one of {', '.join(_TOKENIZERS)}, and perhaps filtertoolong"
            raise self._config.refusal("transforms", f"{odd[0]} is not supported: {only}" if odd else only)
        return names[0] if names else None

    def _per_side(self, key: str, like: Any) -> list[Any]:
        """Where a vocabulary is shared, the source's value stands for both."""
        source, target = (self._config.get(key.format(side), like) for side in ("src", "tgt"))
        return [source, source if self._shared else target]

    def _onmt(self) -> Flat:
        config, prefix, sides = self._config, "transforms_configs.onmt_tokenize.", []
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
        models = self._per_side(f"transforms_configs.{self._tokenizer}.{{}}_subword_model", str)
        if not all(models):
            raise self._config.refusal(
                f"transforms_configs.{self._tokenizer}", "it needs a subword model for each side"
            )
        return list(map(str, models))

    def vocabulary_settings(self) -> Flat:
        if self._tokenizer in ("sentencepiece", "bpe"):
            keys = (f"{side}_vocab{ending}" for side in ("src", "tgt") for ending in ("", "_size"))
            self._config.pass_over("the subword model is the vocabulary, with its own ids", *keys)
            (source, target), chosen = self._models(), Flat()
        else:
            (source, target), sizes = self._per_side("{}_vocab", str), self._per_side("{}_vocab_size", 32_768)
            chosen = {"vocab.size": sizes[1], "vocab.source_size": None if self._shared else sizes[0]}
            self._config.pass_over(self._shared and "the source's vocabulary is shared", "tgt_vocab", "tgt_vocab_size")
            chosen |= self._onmt() if self._tokenizer else {}
        return chosen | {"vocab.path": target, "vocab.source_path": None if self._shared else source}

    def settings(self) -> Flat:
        chosen: Flat = {"valid": self.valid.files} if self.valid else {"validation.held_out": 0}
        weighted = len(self.corpora) > 1
        chosen["corpora"] = [
            {"train": corpus.files} | ({"weight": corpus.weight} if weighted else {})
            for corpus in self.corpora.values()
        ]
        source, target = (
            self._config.get(f"transforms_configs.filtertoolong.{side}_seq_length", 192) for side in ("src", "tgt")
        )
        limits = (f"transforms_configs.filtertoolong.{side}_seq_length" for side in ("src", "tgt"))
        self._config.pass_over(not self._filtered and "filtertoolong is not among the transforms", *limits)
        if self._filtered:
            chosen |= {"overlong": "filter", "max_length": (min(source, target - 2) if self.paired else source) + 1}
        return chosen

    def _segmenters(self) -> list[Vocabulary]:
        if self._tokenizer == "onmt_tokenize":
            return [OnmtVocabulary.from_files(None, build(self._onmt()).onmt, None)] * 2
        return (
            [load_vocabulary(Path(model)) for model in self._models()]
            if self._tokenizer
            else [PlainVocabulary(b"a")] * 2
        )

    def write_vocabularies(self, sample: int, encoding: str) -> None:
        """From the first `sample` lines of each corpus, or if that is negative from all."""
        config, paths = self._config, self._per_side("{}_vocab", str)
        if not all(paths):
            raise config.refusal("src_vocab", "it is needed, and so is tgt_vocab unless share_vocab is true")
        counts = {Path(str(path)): Counter[str]() for path in paths}
        if (taken := [path for path in counts if path.exists()]) and not config.get("overwrite", False):
            raise UserError(f"{taken[0]} exists, and overwrite is not true")
        for corpus in self.corpora.values():
            for file, segmenter, path in zip(corpus.files, self._segmenters(), paths, strict=False):
                lines = islice(map(str.strip, read_lines(Path(file), encoding)), None if sample < 0 else sample)
                while batch := list(islice(lines, _LINES_AT_ONCE)):
                    counts[Path(str(path))].update(piece for pieces in segmenter.segment(batch) for piece in pieces)
        for path, counted in counts.items():
            make_folder(path.parent)
            listed = (token for token in by_frequency(counted) if token.strip(" \t\r") == token != "")
            write_atomic(path, "".join(f"{token}\t{counted[token]}\n" for token in listed))
            log.info(f"Wrote {len(counted):,} tokens to {path}.")
