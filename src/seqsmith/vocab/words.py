"""A vocabulary of space-separated words, for text that is already segmented."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from seqsmith.vocab.base import CONTROLS, RESERVED, ByteFallbackVocabulary
from seqsmith.vocab.lists import by_frequency


class WordVocabulary(ByteFallbackVocabulary):
    """Each entry stands for a space and a word. Other words are spelt in bytes, so nothing is unknown."""

    filename = "words.json"
    presegmented = True

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._words: list[str] = json.loads(data)["words"]
        self._word_ids = {word: token for token, word in enumerate(self._words, RESERVED)}
        self._set_entries(self._words, [b" " + word.encode() for word in self._words])

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> Self:
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(text.split(" "))
            if len(counts) > 50 * size + 1_000_000:  # bounds memory; such rare words would be cut anyway
                counts = Counter(dict(counts.most_common(len(counts) // 2)))
        del counts[""]
        return cls.of(by_frequency(counts)[: size - RESERVED])

    @classmethod
    def of(cls, words: list[str]) -> Self:
        return cls(json.dumps({"words": words}, ensure_ascii=False, indent=0).encode())

    def with_tokens(self, words: list[str]) -> Self:
        return self.of([*self._words, *words])

    def missing(self, text: str) -> list[str]:
        return [word for word in text.split(" ") if word and word not in self._word_ids]

    def _encode(self, text: str) -> list[int]:
        tokens = []
        for word in text.split(" "):
            if word in self._word_ids:
                tokens.append(self._word_ids[word])
            else:
                tokens += [len(CONTROLS) + byte for byte in b" " + word.encode()]
        return tokens

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(text) if text else [] for text in texts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self._text_of(tokens).removeprefix(" ") for tokens in sequences]
