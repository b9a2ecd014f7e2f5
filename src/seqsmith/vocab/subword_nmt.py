"""subword-nmt's BPE codes, applied to raw text."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from seqsmith.vocab.base import BYTE_PIECES, CONTROLS, RESERVED, RESERVED_SURFACES, Vocabulary

WORD_END, HEADER = "</w>", "#version: 0.2"


def read_merges(text: str) -> list[tuple[str, str]]:
    lines = [line.strip(" \t\r") for line in text.split("\n")]
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    if not merges or any(len(merge) != 2 for merge in merges):
        raise ValueError("BPE codes are two symbols a line")
    return [(left, right) for left, right in merges]


def written(merges: Sequence[tuple[str, str]]) -> str:
    return "".join(f"{left} {right}\n" for left, right in merges)


class SubwordNmtVocabulary(Vocabulary):
    """Its entries are the symbols that the codes name, in their order. Other characters are spelt in bytes."""

    filename = "vocab.codes"

    def __init__(self, data: bytes) -> None:
        self.data, text = data, data.decode("utf-8-sig")
        if not text.lstrip().startswith(HEADER):
            raise ValueError(f"only BPE codes that begin with `{HEADER}` are supported")
        self.merges = read_merges(text)
        self._ranks = {merge: rank for rank, merge in reversed(list(enumerate(self.merges)))}
        printable = (f"{chr(point)}{end}" for point in range(33, 127) for end in ("", WORD_END))
        symbols = dict.fromkeys([*printable, *(one for pair in self.merges for one in (*pair, "".join(pair)))])
        self.symbol_ids = {symbol: token for token, symbol in enumerate(symbols, RESERVED)}
        self.pieces = [*CONTROLS, *BYTE_PIECES, *map(_marked, symbols)]
        self.surfaces = [*RESERVED_SURFACES, *map(_surface, symbols)]
        self.size, self.controls = len(self.pieces), frozenset(range(len(CONTROLS)))
        self.unk, self.bos, self.eos = map(CONTROLS.index, ("<unk>", "<s>", "</s>"))
        self._word = lru_cache(1 << 18)(lambda word: self._tokens(self.symbols(word)))

    def symbols(self, word: str, end: str = WORD_END) -> list[str]:
        symbols = [*word[:-1], word[-1:] + end]
        while len(symbols) > 1:
            best = min(pairwise(symbols), key=lambda pair: self._ranks.get(pair, sys.maxsize))
            if best not in self._ranks:
                break
            rest, symbols = symbols[::-1], []
            while rest:
                symbols.append(rest.pop() + rest.pop() if tuple(rest[:-3:-1]) == best else rest.pop())
        return symbols

    def _tokens(self, symbols: list[str]) -> list[int]:
        tokens = []
        for symbol in symbols:
            known = self.symbol_ids.get(symbol)
            tokens += [known] if known else [len(CONTROLS) + byte for byte in _surface(symbol)]
        return tokens

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[token for word in text.split(" ") for token in self._word(word)] if text else [] for text in texts]

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        return [[_marked(one) for word in text.split(" ") if word for one in self.symbols(word)] for text in texts]

    def spell(self, piece: str) -> list[int]:
        return self._tokens(self.symbols(piece[:-2], "") if piece.endswith("@@") else self.symbols(piece))

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        joined = (b"".join(self.surfaces[token] for token in tokens) for tokens in sequences)
        return [text.decode(errors="replace").removesuffix(" ") for text in joined]

    def piece(self, token: int) -> str:
        return self.pieces[token]


def _marked(symbol: str) -> str:
    return symbol.removesuffix(WORD_END) if symbol.endswith(WORD_END) else f"{symbol}@@"


def _surface(symbol: str) -> bytes:
    return (symbol.removesuffix(WORD_END) + " " * symbol.endswith(WORD_END)).encode()
