"""Translates the corpora, transforms and vocabularies of an Eole configuration into our settings."""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from seqsmith.compat.eole.config import Config
from seqsmith.compat.sampling import sampling_rate, sampling_settings
from seqsmith.config import Flat, build
from seqsmith.config.schema import OnmtSettings
from seqsmith.utils import UserError, log
from seqsmith.utils.files import make_folder, write_atomic
from seqsmith.utils.lines import read_lines
from seqsmith.vocab import Vocabulary, load_vocabulary
from seqsmith.vocab.lists import EOLE_SPECIALS, PlainVocabulary, by_frequency
from seqsmith.vocab.onmt import CASE_MARKS, OnmtVocabulary

_TOKENIZERS = ("onmt_tokenize", "sentencepiece", "bpe")
_MODES = {name: name for name in ("aggressive", "conservative", "space")}
_LINES_AT_ONCE = 10_000


class Corpus(NamedTuple):
    files: list[str]
    weight: int


class Data:
    def __init__(self, config: Config) -> None:
        self._config = config
        is_lm = config.choice("model_task", "seq2seq", {"seq2seq": False, "lm": True})
        self.paired = not is_lm and config.get("model.architecture", "transformer") != "transformer_lm"
        self._sides = ("src", "tgt") if self.paired else ("src",)
        self._shared = config.get("share_vocab", False) or not self.paired
        self._filtered = False  # whether any training corpus uses filtertoolong
        self.corpora: dict[str, Corpus] = {}
        transforms = set()
        for name in dict.fromkeys(key.rpartition(".")[0] for key in config.under("data.")):
            files = [config.get(f"{name}.path_{side}", str) for side in self._sides]
            if not all(files):
                config.reject(name, f"it needs path_{' and path_'.join(self._sides)}")
            elif any(file.startswith("hf://") for file in files):
                config.reject(name, "streaming from hf:// is not supported here: download the files")
            self.corpora[name] = Corpus(files, config.get(f"{name}.weight", 1))
            own = config.get(f"{name}.transforms", config.get("transforms", []))
            for odd in (one for one in own if one not in (*_TOKENIZERS, "filtertoolong")):
                config.reject("transforms", f"{odd} is not supported here")
            transforms.add(tuple(one for one in own if one in _TOKENIZERS))
            self._filtered |= name != "data.valid" and "filtertoolong" in own
        self.valid = self.corpora.pop("data.valid", None)
        if not self.corpora:
            config.reject("data", "it names no training corpus")
        if len(transforms) > 1 or any(len(names) > 1 for names in transforms):
            config.reject("transforms", f"all corpora must use the same one of {', '.join(_TOKENIZERS)}")
        self._tokenizer = max((name for names in transforms for name in names), default=None)
        self._prefix = f"transforms_configs.{self._tokenizer}."
        # What segments the text. With the mode none, onmt_tokenize leaves it to SentencePiece.
        self._segmenter = self._tokenizer
        kinds = self._per_side(self._prefix + "{}_subword_type", "none") if self._tokenizer == "onmt_tokenize" else []
        if set(kinds) == {"sentencepiece"}:
            self._segmenter = "sentencepiece"
            for side in self._tokenised_sides():
                config.choice(f"{self._prefix}{side}_onmttok_kwargs.mode", "none", {"none": None})
                config.get(f"{self._prefix}{side}_onmttok_kwargs.spacer_annotate", True)  # Marks only spell the pieces.
                config.get(f"{self._prefix}{side}_onmttok_kwargs.joiner_annotate", False)

    def _tokenised_sides(self) -> tuple[str, ...]:
        """Return the sides that have a tokenizer of their own. With a shared vocabulary, the source's serves both."""
        return ("src",) if self._shared else ("src", "tgt")

    def _per_side(self, key: str, like: Any) -> list[Any]:
        """Return the source's and the target's value of `key`. With a shared vocabulary, both are the source's."""
        source, target = (self._config.get(key.format(side), like) for side in ("src", "tgt"))
        return [source, source if self._shared else target]

    def _onmt(self) -> Flat:
        config, sides, codes = self._config, [], []
        for side in self._tokenised_sides():
            key = f"{self._prefix}{side}_"
            options = {name: config.get(f"{key}onmttok_kwargs.{name}", False) for name in OnmtSettings.switches()}
            sides.append(options | {"mode": config.choice(f"{key}onmttok_kwargs.mode", "none", _MODES)})
            learnt = config.choice(f"{key}subword_type", "none", {"none": False, "bpe": True})
            codes.append(config.get(f"{key}subword_model", str) if learnt else None)
        if sides[0] != sides[-1] or bool(codes[0]) != bool(codes[-1]):
            config.reject(f"{self._prefix}tgt_onmttok_kwargs", "the two sides must be tokenised alike here")
        chosen = sides[0] | {"codes": codes[-1], "source_codes": codes[0] if codes[0] != codes[-1] else None}
        return {f"onmt.{name}": value for name, value in chosen.items()}

    def _models(self) -> list[str]:
        if not all(models := self._per_side(self._prefix + "{}_subword_model", str)):
            self._config.reject(self._prefix + "src_subword_model", "each side needs a subword model")
        return models

    def _size(self, path: str | None, size: int, least: int, marks: bool) -> int:
        """Return the size that also cuts off the tokens which were counted fewer than `least` times."""
        if least < 2 or not path or not Path(path).is_file():
            return size
        rows = [line.split() for line in read_lines(Path(path)) if line.strip()]
        kept = [not (len(row) > 1 and row[-1].isdecimal() and int(row[-1]) < least) for row in rows]
        if kept != sorted(kept, reverse=True):
            self._config.reject("src_words_min_frequency", f"{path} must be sorted by falling count")
        frequent = {row[0] for row, keep in zip(rows, kept, strict=True) if keep}
        if len(frequent) == len(rows):
            return size
        return min(size, len(frequent.union(EOLE_SPECIALS, CASE_MARKS if marks else ())))

    def vocabulary_settings(self) -> Flat:
        config = self._config
        if self._segmenter in ("sentencepiece", "bpe"):
            keys = (
                f"{side}_{key}" for side in ("src", "tgt") for key in ("vocab", "vocab_size", "words_min_frequency")
            )
            config.ignore("the subword model is the vocabulary, with its own ids", *keys)
            source, target = self._models()
            chosen: Flat = {}
        else:
            chosen = self._onmt() if self._tokenizer else {}
            source, target = paths = self._per_side("{}_vocab", str)
            most, least = self._per_side("{}_vocab_size", 32_768), self._per_side("{}_words_min_frequency", 0)
            marks = bool(chosen.get("onmt.case_markup"))
            sizes = [self._size(*limits, marks) for limits in zip(paths, most, least, strict=True)]
            chosen |= {"vocab.size": sizes[1], "vocab.source_size": None if self._shared else sizes[0]}
            unused = ("tgt_vocab", "tgt_vocab_size", "tgt_words_min_frequency")
            config.ignore(self._shared and "the source's vocabulary is shared", *unused)
        return chosen | {"vocab.path": target, "vocab.source_path": None if self._shared else source}

    def _sampling_rate(self, side: str) -> float:
        config, key = self._config, f"{self._prefix}{side}_subword_"
        if self._segmenter == "onmt_tokenize" and self._shared:  # One tokenizer samples for both sides.
            key = f"{self._prefix}src_subword_"
        alpha, n_best = config.get(f"{key}alpha", 0.0), config.get(f"{key}nbest", 1)
        if self._segmenter != "sentencepiece":
            has_codes = self._segmenter == "bpe" or config.get(f"{key}type", "none") == "bpe"
            config.ignore(alpha and not has_codes and "there are no subwords", f"{key}alpha")
            return sampling_rate(None, alpha) if has_codes else 0
        if n_best in (0, 1):
            config.ignore(alpha and f"{side}_subword_nbest is {n_best}", f"{key}alpha")
            return 0
        model = self._models()[side == "tgt"]
        return sampling_rate(load_vocabulary(Path(model)), alpha, n_best) if model else 0

    def settings(self) -> Flat:
        config = self._config
        chosen: Flat = {"valid": self.valid.files} if self.valid else {"validation.held_out": 0}
        weighted = len(self.corpora) > 1
        chosen["corpora"] = [
            {"train": corpus.files} | ({"weight": corpus.weight} if weighted else {})
            for corpus in self.corpora.values()
        ]
        limits = [f"transforms_configs.filtertoolong.{side}_seq_length" for side in ("src", "tgt")]
        source, target = (config.get(key, 192) for key in limits)
        config.ignore(not self._filtered and "filtertoolong is not among the transforms", *limits)
        if self._filtered:
            chosen |= {"overlong": "filter", "max_length": (min(source, target - 2) if self.paired else source) + 1}
        if self._tokenizer:
            rates = [self._sampling_rate(side) for side in self._sides]
            chosen |= sampling_settings(rates[0], rates[-1])
        return chosen

    def ignore_unused_transforms(self) -> None:
        """Call this once the keys that count have been read."""
        config = self._config
        if self._tokenizer and self._shared:
            keys = config.unread(f"{self._prefix}tgt_onmttok_kwargs", "tgt_onmttok_kwargs")
            config.ignore("the source's tokenizer is shared", *keys)
        keys = [key for key in config.unread("transforms_configs.") if not key.startswith(self._prefix)]
        if self._tokenizer != "onmt_tokenize":
            keys += config.unread("src_onmttok_kwargs", "tgt_onmttok_kwargs")
        config.ignore("no transform in use reads them", *keys)

    def _segmenters(self) -> list[Vocabulary]:
        if self._segmenter == "onmt_tokenize":
            onmt = build(self._onmt()).onmt
            self._config.check()
            return [OnmtVocabulary.from_files(None, one, None) for one in (onmt.of_source(), onmt)]
        if self._tokenizer:
            models = self._models()
            self._config.check()
            return [load_vocabulary(Path(model)) for model in models]
        return [PlainVocabulary(b"a")] * 2  # it only splits at spaces, so its tokens do not matter

    def write_vocabularies(self, sample: int, encoding: str) -> None:
        """Write the token counts of each corpus's first `sample` lines, or of all lines if `sample` is not positive."""
        config, paths = self._config, self._per_side("{}_vocab", str)
        if not all(paths):
            config.reject("src_vocab", "it is needed, and so is tgt_vocab unless share_vocab is true")
        if config.get("learn_subwords", False):
            config.reject("learn_subwords", "it is not supported here: `seqsmith vocab train` learns a subword model")
        config.check()
        segmenters = self._segmenters()
        counts = {Path(path): Counter[str]() for path in paths}
        if (taken := [path for path in counts if path.exists()]) and not config.get("overwrite", False):
            raise UserError(f"{taken[0]} exists, and overwrite is not true")
        for corpus in self.corpora.values():
            for file, segmenter, path in zip(corpus.files, segmenters, paths, strict=False):
                lines = islice(map(str.strip, read_lines(Path(file), encoding)), sample if sample > 0 else None)
                while batch := list(islice(lines, _LINES_AT_ONCE)):
                    counts[Path(path)].update(piece for pieces in segmenter.segment(batch) for piece in pieces)
        for path, counted in counts.items():
            make_folder(path.parent)
            listed = (token for token in by_frequency(counted) if token.strip(" \t\r") == token != "")
            write_atomic(path, "".join(f"{token}\t{counted[token]}\n" for token in listed))
            log.info(f"Wrote {len(counted):,} tokens to {path}.")
