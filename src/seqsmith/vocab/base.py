"""What every kind of vocabulary offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seqsmith.utils.sequences import Ints, flattened, starts_of

# The control tokens of vocabularies that we learn, in id order. The last serves the masking objectives
# and the first other libraries, so that a model keeps its vocabulary when its use changes.
CONTROLS = ("<pad>", "<unk>", "<s>", "</s>", "[MASK]")
# They are followed by one token for each byte, which is what makes any text encodable.
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
RESERVED = len(CONTROLS) + len(BYTE_PIECES)
RESERVED_SURFACES = (*[b""] * len(CONTROLS), *(bytes([byte]) for byte in range(256)))
MASK_NAMES = ("[MASK]", "<mask>")
SPACE_MARK = "▁"  # SentencePiece's

BYTE_OF = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_PIECES)}

_BPE_MARK = re.compile(r"@@( |$)")


def without_subword_marks(text: str) -> str:
    if text.startswith(SPACE_MARK):
        return text.replace(" ", "").replace(SPACE_MARK, " ").strip()
    return _BPE_MARK.sub("", text)


class Located(NamedTuple):
    """Several texts, tokenised."""

    text: str  # all of them, each followed by a line feed
    tokens: Ints  # end to end
    places: Ints  # the character of `text` in which each token begins
    lengths: Ints  # tokens in each


class Vocabulary(ABC):
    """Text to ids and back. No text encodes to a control token, and `encode` adds none."""

    filename: ClassVar[str]  # in a run or a checkpoint
    data: bytes  # the file
    size: int
    bos: int
    eos: int
    unk: int | None
    controls: frozenset[int]  # ids that stand for no text; `unk` is one

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self.data,)

    @property
    def source(self) -> "Vocabulary":
        """What encodes the source of a pair."""
        return self

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]: ...

    @abstractmethod
    def piece(self, token: int) -> str: ...

    @cached_property
    def pieces(self) -> list[str]:
        return [self.piece(token) for token in range(self.size)]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: token for token, piece in reversed(list(enumerate(self.pieces)))}

    def find(self, piece: str) -> int | None:
        return self._ids.get(piece)

    @property
    def mask(self) -> int | None:
        return next((token for token in map(self.find, MASK_NAMES) if token is not None), None)

    def unknown_rate(self, sequences: Sequence[list[int]]) -> float:
        unknown = 0 if self.unk is None else sum(tokens.count(self.unk) for tokens in sequences)
        return unknown / max(1, sum(map(len, sequences)))

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        """Pieces. One that has no id of its own is given as its text, where the format knows that."""
        return [[self.pieces[token] for token in tokens] for tokens in self.encode(texts)]

    def spell(self, piece: str) -> list[int]:
        """The tokens that make up a piece which is written in this vocabulary's way, but need not be in it."""
        return self.encode([piece])[0]

    def encode_after(self, text: str) -> list[int]:
        """As text that follows other text, without the space that a tokenizer may put at the start."""
        # A line feed is a token of its own, or none.
        before, tokens = self.encode(["\n", "\n" + text])
        return tokens[len(before) :] if tokens[: len(before)] == before else self.encode([text])[0]

    def decode_after(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """As tokens that follow other tokens, with the space, if any, that comes between."""
        (anchor,) = self.encode(["a"])
        before, *texts = self.decode([anchor, *([*anchor, *tokens] for tokens in sequences)])
        return [text[len(before) :] for text in texts]

    @cached_property
    def surfaces(self) -> list[bytes]:
        """The UTF-8 that each token stands for in running text, for finding places in text by token."""
        return [text.encode() for text in self.decode_after([[token] for token in range(self.size)])]

    @cached_property
    def blanks(self) -> NDArray[np.bool_]:
        """For each id, whether it is only white space."""
        return np.array([surface.isspace() for surface in self.surfaces])

    @cached_property
    def continuations(self) -> NDArray[np.bool_]:
        """For each id, whether it is marked as never beginning a word."""
        return np.zeros(self.size, dtype=bool)

    def locate(self, texts: Sequence[str]) -> Located:
        """The text is put together again from the tokens, so that it is the one that they describe."""
        tokens, lengths = flattened([*self.encode(texts), []])
        lengths, surfaces = lengths[:-1], [self.surfaces[token] for token in tokens.tolist()]
        starts = starts_of(np.fromiter(map(len, surfaces), np.int64)) + np.arange(len(texts)).repeat(lengths)
        bounds = zip(starts_of(lengths).tolist(), lengths.cumsum().tolist(), strict=True)
        data = b"".join(b"".join(surfaces[start:end]) + b"\n" for start, end in bounds)
        characters = (np.frombuffer(data, np.uint8) & 0xC0 != 0x80).cumsum() - 1  # which one each byte is part of
        return Located(data.decode(), tokens, characters[starts], lengths)

    def desegment(self, text: str) -> str:
        """Undo subword marks that the user's own files carry, so that BLEU counts words."""
        return text
