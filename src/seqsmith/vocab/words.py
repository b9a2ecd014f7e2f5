"""Space-separated tokens, for text that is already segmented."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from seqsmith.vocab.base import BYTE_PIECES, CONTROLS, RESERVED, RESERVED_SURFACES, Vocabulary, without_subword_marks


class WordVocabulary(Vocabulary):
    """Each entry stands for a space and a word. Other words are spelt in bytes, so nothing is unknown."""

    filename = "words.json"

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._words: list[str] = json.loads(data)["words"]
        self._word_ids = {word: token for token, word in enumerate(self._words, RESERVED)}
        self.surfaces = [*RESERVED_SURFACES, *(b" " + word.encode() for word in self._words)]
        self.pieces, self.size = [*CONTROLS, *BYTE_PIECES, *self._words], len(self.surfaces)
        self.unk, self.bos, self.eos = map(CONTROLS.index, ("<unk>", "<s>", "</s>"))
        self.controls = frozenset(range(len(CONTROLS)))

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> Self:
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(text.split(" "))
            if len(counts) > 50 * size + 1_000_000:  # bounds memory; such rare words would be cut anyway
                counts = Counter(dict(counts.most_common(len(counts) // 2)))
        del counts[""]
        return cls.of(sorted(counts, key=lambda word: (-counts[word], word))[: size - RESERVED])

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
        joined = (b"".join(self.surfaces[token] for token in tokens) for tokens in sequences)
        return [text.decode(errors="replace").removeprefix(" ") for text in joined]

    def piece(self, token: int) -> str:
        return self.pieces[token]

    def desegment(self, text: str) -> str:
        return without_subword_marks(text)
