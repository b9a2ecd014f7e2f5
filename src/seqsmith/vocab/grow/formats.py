"""What growth needs to know about each format: how it segments, and how a piece is added to it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from seqsmith.text.scripts import is_cjk
from seqsmith.utils import UserError
from seqsmith.vocab.base import BYTE_OF, RESERVED, SPACE_MARK, Vocabulary
from seqsmith.vocab.lists import ListVocabulary, by_frequency
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.subword_nmt import SubwordNmtVocabulary, format_merges
from seqsmith.vocab.tensor2tensor import Tensor2TensorVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary
from seqsmith.vocab.words import WordVocabulary

Run = Sequence[str]  # the symbols of a stretch of text that the tokenizer segments independently of the rest
NewPieces = dict[str, tuple[str, ...]]  # each new piece, with the old symbols that it joins

# A new unigram piece outscores its parts by only this much for each join, so that the old segmentation still holds.
_JOIN_BONUS = 0.25


class Merge(NamedTuple):
    left: tuple[str, ...]  # each side is a sequence of the old vocabulary's symbols
    right: tuple[str, ...]


class Grower:
    """Adds pieces to one vocabulary for one text, which is given as the counts of its words."""

    by_merges = True  # whether a piece is built from two others, as in BPE, which must then be in the vocabulary too
    lossless = False  # whether the vocabulary can already encode any text

    def __init__(self, vocab: Vocabulary, words: Counter[str]) -> None:
        self.vocab, self.words = vocab, words

    def missing(self, word: str) -> list[str]:
        """Return pieces for the parts of the word that are now unknown, or are spelt in bytes or escapes."""
        return []

    def with_pieces(self, pieces: list[str]) -> Vocabulary:
        return self.vocab

    def runs(self, word: str) -> list[Run]:
        return []

    def joins(self, left: str, right: str) -> bool:
        """Return whether a new piece may span these two symbols."""
        return True

    def piece(self, symbols: Sequence[str]) -> str:
        return "".join(symbols)

    def with_merges(self, merges: Sequence[Merge], size: int) -> Vocabulary:
        """Return the vocabulary with these merges. It has at most `size` entries, unless the merges alone exceed it."""
        return self.vocab

    def reached(self, grown: Vocabulary, merges: Sequence[Merge]) -> list[Merge]:
        """Return the merges whose piece the grown vocabulary really produces for some text."""
        pieces = [self.piece(merge.left + merge.right) for merge in merges]
        if self.by_merges:
            return [merge for merge, piece in zip(merges, pieces, strict=True) if len(grown.spell(piece)) == 1]
        used = set(chain.from_iterable(grown.encode(list(self.words))))
        return [merge for merge, piece in zip(merges, pieces, strict=True) if grown.find(piece) in used]

    def _new(self, merges: Sequence[Merge]) -> NewPieces:
        pieces = {self.piece(merge.left + merge.right): merge.left + merge.right for merge in merges}
        return {piece: symbols for piece, symbols in pieces.items() if self.vocab.find(piece) is None}


def _unigram_scores(new: NewPieces, scores: dict[str, float], lowest: float) -> list[float]:
    """Score new pieces so that the earlier of two that overlap wins, because libraries break ties differently."""
    return [
        sum(scores[symbol] for symbol in old) + _JOIN_BONUS * (len(old) - 1 - rank / len(new) / 2) if old else lowest
        for rank, old in enumerate(new.values())
    ]


class _SpaceMarkedGrower(Grower):
    """A format that marks spaces. A new piece stays within one word, or one clause of a script without spaces."""

    def __init__(self, vocab: Vocabulary, words: Counter[str]) -> None:
        super().__init__(vocab, words)
        self._joins_digits = any(re.fullmatch(rf"{SPACE_MARK}?\d\d+", piece) for piece in vocab.pieces)
        self.lossless = vocab.find("<0xFF>") is not None

    def joins(self, left: str, right: str) -> bool:
        if right.startswith(SPACE_MARK) or (right[0].isdigit() and not self._joins_digits):
            return False
        meeting = left[-1] + right[0]
        return left == SPACE_MARK or meeting.isalpha() or not any(map(is_cjk, meeting))

    def with_pieces(self, pieces: list[str]) -> Vocabulary:
        return self._extended(dict.fromkeys(pieces, ()), [])

    def with_merges(self, merges: Sequence[Merge], size: int) -> Vocabulary:
        return self._extended(self._new(merges), merges)

    def _extended(self, new: NewPieces, merges: Sequence[Merge]) -> Vocabulary:
        raise NotImplementedError

    def _runs(self, word: str) -> list[Run]:
        runs: list[list[str]] = [[]]
        # The word begins with its own space, and the tokenizer may have put another before it.
        for token in self.vocab.spell(word[1:] if word.startswith(2 * SPACE_MARK) else word):
            if token in self.vocab.controls or self.vocab.pieces[token] in BYTE_OF:
                runs.append([])
            else:
                runs[-1].append(self.vocab.pieces[token])
        return list(runs)


class _SentencePieceGrower(_SpaceMarkedGrower):
    vocab: SentencePieceVocabulary

    def __init__(self, vocab: SentencePieceVocabulary, words: Counter[str]) -> None:
        super().__init__(vocab, words)
        spec = vocab.proto().trainer_spec
        if spec.model_type not in (spec.BPE, spec.UNIGRAM):
            raise UserError("of SentencePiece models, only BPE and unigram ones can grow")
        self.by_merges = spec.model_type == spec.BPE

    def missing(self, word: str) -> list[str]:
        return [letter for letter in self.vocab.normalised(word) if self.vocab.find(letter) is None and letter > " "]

    def runs(self, word: str) -> list[Run]:
        return self._runs(self.vocab.normalised(word))

    def _extended(self, new: NewPieces, merges: Sequence[Merge]) -> Vocabulary:
        proto = self.vocab.proto()
        scores = {entry.piece: entry.score for entry in proto.pieces}
        lowest = min(scores.values())
        ranks = [lowest - rank for rank in range(1, len(new) + 1)]
        for piece, score in zip(new, ranks if self.by_merges else _unigram_scores(new, scores, lowest), strict=True):
            proto.pieces.add(piece=piece, score=score)
        proto.trainer_spec.vocab_size = len(proto.pieces)
        return SentencePieceVocabulary(proto.SerializeToString())


class _TokenizerGrower(_SpaceMarkedGrower):
    vocab: TokenizerVocabulary

    def __init__(self, vocab: TokenizerVocabulary, words: Counter[str]) -> None:
        super().__init__(vocab, words)
        model = vocab.tokenizer.model
        self._kind = type(model).__name__
        self.by_merges = self._kind == "BPE"
        self._prefix = getattr(model, "continuing_subword_prefix", None) or ""
        self._suffix = getattr(model, "end_of_word_suffix", None) or ""

    def _words(self, word: str) -> list[str]:
        normaliser, splitter = self.vocab.tokenizer.normalizer, self.vocab.tokenizer.pre_tokenizer
        word = normaliser.normalize_str(word) if normaliser else word
        return [part for part, _ in splitter.pre_tokenize_str(word)] if splitter else [word]

    def missing(self, word: str) -> list[str]:
        pieces = parts = self._words(word)
        if self._kind == "WordPiece":
            parts = [part for part in parts if self.vocab.unk in self.vocab.spell(part)]
        if self._kind != "WordLevel":
            pieces = []
            for part in filter(None, parts):
                letters = [part[0], *(self._prefix + letter for letter in part[1:])]
                pieces += [*letters[:-1], letters[-1] + self._suffix]
        return [piece for piece in pieces if self.vocab.find(piece) is None]

    def runs(self, word: str) -> list[Run]:
        return [run for part in self._words(word) for run in self._runs(part)]

    def joins(self, left: str, right: str) -> bool:
        return bool(self.vocab.byte_level or self._prefix or self._suffix) or super().joins(left, right)

    def piece(self, symbols: Sequence[str]) -> str:
        return symbols[0] + "".join(symbol.removeprefix(self._prefix) for symbol in symbols[1:])

    def _extended(self, new: NewPieces, merges: Sequence[Merge]) -> Vocabulary:
        content = json.loads(self.vocab.tokenizer.to_str())
        model = content["model"]
        # The tokenizer's added tokens are put in its model first, or the new entries would shift their ids.
        if self._kind == "Unigram":
            model["vocab"] += [[piece, 0.0] for piece in self.vocab.pieces[len(model["vocab"]) :]]
            scores = dict(model["vocab"])
            lowest = min(score for piece, score in scores.items() if self.vocab.find(piece) not in self.vocab.controls)
            model["vocab"] += zip(new, _unigram_scores(new, scores, lowest), strict=True)
        else:
            model["vocab"] |= self.vocab.ids | {piece: token for token, piece in enumerate(new, self.vocab.size)}
        if self.by_merges:
            pairs = ([self.piece(merge.left), self.piece(merge.right)] for merge in merges)
            old = set(map(tuple, model["merges"]))
            model["merges"] += [pair for pair in pairs if set(pair) <= model["vocab"].keys() and tuple(pair) not in old]
        return TokenizerVocabulary(json.dumps(content, ensure_ascii=False).encode())


class _SubwordNmtGrower(Grower):
    vocab: SubwordNmtVocabulary

    def runs(self, word: str) -> list[Run]:
        return [self.vocab.symbols(part) for part in word.split(" ") if part]

    def with_merges(self, merges: Sequence[Merge], size: int) -> Vocabulary:
        pairs, symbols = [], set(self.vocab.symbol_ids)
        for merge in merges:
            left, right = self.piece(merge.left), self.piece(merge.right)
            symbols |= {left, right, left + right}  # a merge may name a character that has no entry yet
            if RESERVED + len(symbols) > size:
                break
            pairs.append((left, right))
        return SubwordNmtVocabulary(self.vocab.data.rstrip() + b"\n" + format_merges(pairs).encode())

    def reached(self, grown: Vocabulary, merges: Sequence[Merge]) -> list[Merge]:
        return list(merges)


class _ListGrower(Grower):
    vocab: ListVocabulary | WordVocabulary

    def missing(self, word: str) -> list[str]:
        return self.vocab.missing(word)

    def with_pieces(self, pieces: list[str]) -> Vocabulary:
        return self.vocab.with_tokens(pieces)


class _OnmtGrower(_ListGrower):
    """A merge needs an entry for each way in which joiners attach to it. Only the forms in the text are added."""

    vocab: OnmtVocabulary

    def runs(self, word: str) -> list[Run]:
        return list(self.vocab.symbols(word)) if self.vocab.codes else []

    def with_merges(self, merges: Sequence[Merge], size: int) -> Vocabulary:
        pairs = [(self.piece(merge.left), self.piece(merge.right)) for merge in merges]
        codes = self.vocab.codes + format_merges(pairs)
        segmented = self.vocab.with_codes(codes, restricted=False).segment(list(self.words))
        counts: Counter[str] = Counter()
        for pieces, count in zip(segmented, self.words.values(), strict=True):
            counts.update({piece: count for piece in pieces if self.vocab.find(piece) is None})
        return self.vocab.with_tokens(by_frequency(counts)[: size - self.vocab.size]).with_codes(codes, restricted=True)

    def reached(self, grown: Vocabulary, merges: Sequence[Merge]) -> list[Merge]:
        return list(merges)


class _Tensor2TensorGrower(Grower):
    vocab: Tensor2TensorVocabulary
    by_merges, lossless = False, True

    def missing(self, word: str) -> list[str]:
        return [letter for letter in word if letter not in self.vocab.alphabet and letter.isprintable()]

    def with_pieces(self, pieces: list[str]) -> Vocabulary:
        return self.vocab.with_tokens(pieces)

    def runs(self, word: str) -> list[Run]:
        return [[self.vocab.pieces[token] for token in tokens] for tokens in self.vocab.words(word.strip(" "))]

    def with_merges(self, merges: Sequence[Merge], size: int) -> Vocabulary:
        return self.vocab.with_tokens(list(self._new(merges)))


_GROWERS: dict[type[Vocabulary], type[Grower]] = {
    SentencePieceVocabulary: _SentencePieceGrower,
    TokenizerVocabulary: _TokenizerGrower,
    SubwordNmtVocabulary: _SubwordNmtGrower,
    OnmtVocabulary: _OnmtGrower,
    Tensor2TensorVocabulary: _Tensor2TensorGrower,
}


def grower_for(vocab: Vocabulary, words: Counter[str]) -> Grower:
    return _GROWERS.get(type(vocab), _ListGrower)(vocab, words)
