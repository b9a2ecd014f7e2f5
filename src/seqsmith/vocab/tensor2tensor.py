"""Tensor2Tensor's subword lists. Any text can be encoded, because unknown characters are written as escapes."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Self

from seqsmith.vocab.base import Vocabulary

_RUNS = re.compile(r"[^\W_]+|[\W_]+")  # a run of letters and digits, or a run of anything else
_ESCAPE = re.compile(r"\\(u|\\|\d+;)")
_PAD, _EOS = 0, 1


class Tensor2TensorVocabulary(Vocabulary):
    filename = "vocab.subwords"

    def __init__(self, data: bytes) -> None:
        self.data = data
        lines = (line.rstrip(" \t\r") for line in data.decode("utf-8-sig").rstrip().split("\n"))
        self.pieces = [line[1:-1] if line[:1] in ("'", '"') and line[0] == line[-1] else line for line in lines]
        self.size, self.bos, self.eos, self.unk = len(self.pieces), _PAD, _EOS, None
        self.controls = frozenset((_PAD, _EOS))
        self._text_ids = {piece: token for token, piece in enumerate(self.pieces) if token > _EOS}
        self.alphabet = {piece for piece in self._text_ids if len(piece) == 1} - {"\n"}
        if missing := set("\\_u;0123456789") - self.alphabet:
            raise ValueError(f"it lacks {min(missing)!r}, which escapes are written with")
        self._longest = max(map(len, self.pieces))
        self._word = lru_cache(1 << 18)(lambda word: self.spell(self._escaped(word)))

    def with_tokens(self, tokens: list[str]) -> Self:
        return type(self)("".join(f"'{piece}'\n" for piece in (*self.pieces, *tokens)).encode())

    def _escaped(self, word: str) -> str:
        word = word.replace("\\", "\\\\").replace("_", "\\u")
        return "".join(letter if letter in self.alphabet else f"\\{ord(letter)};" for letter in word) + "_"

    def spell(self, piece: str) -> list[int]:
        """Encode greedily from the left, taking the longest piece that matches each time."""
        tokens, start = [], 0
        while start < len(piece):
            ends = range(min(len(piece), start + self._longest), start, -1)
            if end := next((end for end in ends if piece[start:end] in self._text_ids), 0):
                tokens.append(self._text_ids[piece[start:end]])
            else:
                tokens += self.spell(self._escaped(piece[start])[:-1])
            start = end or start + 1
        return tokens

    def words(self, text: str) -> list[list[int]]:
        """Return each word's tokens. A single space between two words is left out, and decoding puts it back."""
        runs = _RUNS.findall(text)
        return [self._word(run) for index, run in enumerate(runs) if run != " " or index in (0, len(runs) - 1)]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[token for word in self.words(text) for token in word] for text in texts]

    def _decode(self, tokens: Sequence[int]) -> str:
        escaped = "".join(self.pieces[token] for token in tokens if token > _EOS)
        words = [_ESCAPE.sub(_unescaped, word) for word in escaped.split("_") if word]
        pairs = pairwise(["", *words])
        return "".join(f" {word}" if before[:1].isalnum() and word[0].isalnum() else word for before, word in pairs)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return list(map(self._decode, sequences))


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1] in ("u", "\\"):
        return "_" if escape[1] == "u" else "\\"
    point = int(escape[1][:-1][:9])
    return chr(point) if point <= 0x10FFFF and not 0xD800 <= point <= 0xDFFF else "\u3013"
