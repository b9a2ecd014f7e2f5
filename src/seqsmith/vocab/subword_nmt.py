"""subword-nmt's BPE codes, applied to raw text."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from seqsmith.vocab.base import CONTROLS, RESERVED, ByteFallbackVocabulary

WORD_END, HEADER = "</w>", "#version: 0.2"


def read_merges(text: str) -> list[tuple[str, str]]:
    lines = [line.strip(" \t\r") for line in text.split("\n")]
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    if not merges or any(len(merge) != 2 for merge in merges):
        raise ValueError("BPE codes are two symbols a line")
    return [(left, right) for left, right in merges]


def format_merges(merges: Sequence[tuple[str, str]]) -> str:
    return "".join(f"{left} {right}\n" for left, right in merges)


class SubwordNmtVocabulary(ByteFallbackVocabulary):
    """Its entries are the symbols that the codes name, in their order. Other characters are spelt in bytes."""

    filename = "vocab.codes"

    def __init__(self, data: bytes) -> None:
        self.data, text = data, data.decode("utf-8-sig")
        if not text.lstrip().startswith(HEADER):
            raise ValueError(f"only BPE codes that begin with `{HEADER}` are supported")
        merges = read_merges(text)
        self._ranks = {merge: rank for rank, merge in reversed(list(enumerate(merges)))}
        printable = [chr(point) + end for point in range(33, 127) for end in ("", WORD_END)]
        merged = [symbol for left, right in merges for symbol in (left, right, left + right)]
        symbols = dict.fromkeys(printable + merged)
        self.symbol_ids = {symbol: token for token, symbol in enumerate(symbols, RESERVED)}
        self._set_entries(map(_marked, symbols), map(_surface, symbols))
        self._word = lru_cache(1 << 18)(lambda word: self._tokens(self.symbols(word)))

    def symbols(self, word: str, end: str = WORD_END) -> list[str]:
        """Split a word into characters, and apply the merges to them in the order of the codes."""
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
        return [self._text_of(tokens).removesuffix(" ") for tokens in sequences]


def _marked(symbol: str) -> str:
    return symbol.removesuffix(WORD_END) if symbol.endswith(WORD_END) else f"{symbol}@@"


def _surface(symbol: str) -> bytes:
    return (symbol.removesuffix(WORD_END) + " " if symbol.endswith(WORD_END) else symbol).encode()
