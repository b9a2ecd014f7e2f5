"""The interface that every vocabulary format implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seqsmith.utils.sequences import Ints, end_to_end, starts_of

# The control tokens of vocabularies that we learn, in id order. Only the masking objectives need [MASK], and only other
# libraries need <pad>. Both are always there, so that a model keeps its vocabulary when its use changes.
CONTROLS = ("<pad>", "<unk>", "<s>", "</s>", "[MASK]")
# They are followed by one token for each byte, which is what makes any text encodable.
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
RESERVED = len(CONTROLS) + len(BYTE_PIECES)
BYTE_OF = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_PIECES)}
MASK_NAMES = ("[MASK]", "<mask>")
SPACE_MARK = "▁"  # how SentencePiece writes a space
_BPE_MARK = re.compile(r"@@( |$)")


class Located(NamedTuple):
    """Several texts, with their tokens and the place of each token."""

    text: str  # all the texts, each followed by a line feed
    tokens: Ints  # the tokens of all the texts
    places: Ints  # the character of `text` in which each token begins
    lengths: Ints  # the number of tokens in each text


class Vocabulary(ABC):
    """Converts text to ids and back. No text encodes to a control token, and `encode` adds none."""

    filename: ClassVar[str]  # its name in a run or a checkpoint
    presegmented: ClassVar[bool] = False  # whether it takes text that the user has already split into tokens
    data: bytes  # the content of its file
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
        """The vocabulary that encodes the source of a pair."""
        return self

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def encode_end_to_end(self, texts: Sequence[str]) -> tuple[Ints, Ints]:
        """Return the tokens of many texts in one array, and how many each text has. A corpus is encoded with this."""
        return end_to_end(self.encode(texts))

    @abstractmethod
    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]: ...

    def piece(self, token: int) -> str:
        """Return a token's piece. A subclass must either override this or set `pieces`."""
        return self.pieces[token]

    @cached_property
    def pieces(self) -> list[str]:
        return [self.piece(token) for token in range(self.size)]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {piece: token for token, piece in reversed(list(enumerate(self.pieces)))}

    def find(self, piece: str) -> int | None:
        return self.ids.get(piece)

    @property
    def mask(self) -> int | None:
        return next((token for token in map(self.find, MASK_NAMES) if token is not None), None)

    def unknown_rate(self, sequences: Sequence[list[int]]) -> float:
        unknown = 0 if self.unk is None else sum(tokens.count(self.unk) for tokens in sequences)
        return unknown / max(1, sum(map(len, sequences)))

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        """Return each text's pieces. An unknown piece is given as its own text, if the format can tell what that is."""
        return [[self.pieces[token] for token in tokens] for tokens in self.encode(texts)]

    def spell(self, piece: str) -> list[int]:
        """Return the tokens that make up a piece, which is in this vocabulary's notation but need not be an entry."""
        return self.encode([piece])[0]

    def encode_after(self, text: str) -> list[int]:
        """Encode text that follows other text, so without the space that a tokenizer may put at the start."""
        # A line feed can stand for the earlier text, because it is a token of its own or is dropped.
        before, tokens = self.encode(["\n", "\n" + text])
        return tokens[len(before) :] if tokens[: len(before)] == before else self.encode([text])[0]

    def decode_after(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode tokens that follow other tokens, so with the space, if any, that comes between them."""
        (anchor,) = self.encode(["a"])
        before, *texts = self.decode([anchor, *([*anchor, *tokens] for tokens in sequences)])
        return [text[len(before) :] for text in texts]

    @cached_property
    def surfaces(self) -> list[bytes]:
        """The UTF-8 bytes that each token stands for in running text."""
        return [text.encode() for text in self.decode_after([[token] for token in range(self.size)])]

    @cached_property
    def is_space(self) -> NDArray[np.bool_]:
        """For each id, whether it is only white space."""
        return np.array([surface.isspace() for surface in self.surfaces])

    @cached_property
    def continuations(self) -> NDArray[np.bool_]:
        """For each id, whether it is marked as never beginning a word."""
        return np.zeros(self.size, dtype=bool)

    def locate(self, texts: Sequence[str]) -> Located:
        """Encode texts and find where each token begins. The text is rebuilt from the tokens, so that the two agree."""
        tokens, lengths = end_to_end(self.encode(texts))
        surfaces = [self.surfaces[token] for token in tokens.tolist()]
        starts = starts_of(np.fromiter(map(len, surfaces), np.int64)) + np.arange(len(texts)).repeat(lengths)
        bounds = zip(starts_of(lengths).tolist(), lengths.cumsum().tolist(), strict=True)
        data = b"".join(b"".join(surfaces[start:end]) + b"\n" for start, end in bounds)
        characters = (np.frombuffer(data, np.uint8) & 0xC0 != 0x80).cumsum() - 1  # the character of each byte
        return Located(data.decode(), tokens, characters[starts], lengths)

    def desegment(self, text: str) -> str:
        """Undo the subword marks in text that the user segmented, so that BLEU counts words."""
        if not self.presegmented:
            return text
        if text.startswith(SPACE_MARK):
            return text.replace(" ", "").replace(SPACE_MARK, " ").strip()
        return _BPE_MARK.sub("", text)


class ByteFallbackVocabulary(Vocabulary):
    """Its ids are the control tokens, the bytes, and then its own entries. Text without an entry is spelt in bytes."""

    unk, bos, eos = map(CONTROLS.index, ("<unk>", "<s>", "</s>"))
    controls = frozenset(range(len(CONTROLS)))

    def _set_entries(self, pieces: Iterable[str], surfaces: Iterable[bytes]) -> None:
        self.pieces = [*CONTROLS, *BYTE_PIECES, *pieces]
        self.surfaces = [*(b"" for _ in CONTROLS), *BYTE_OF.values(), *surfaces]
        self.size = len(self.pieces)

    def _text_of(self, tokens: Sequence[int]) -> str:
        return b"".join(self.surfaces[token] for token in tokens).decode(errors="replace")
