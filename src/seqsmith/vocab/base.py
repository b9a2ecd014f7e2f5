"""What every kind of vocabulary offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

# The control tokens of vocabularies that we learn, in id order. The last serves the masking objectives
# and the first other libraries, so that a model keeps its vocabulary when its use changes.
CONTROLS = ("<pad>", "<unk>", "<s>", "</s>", "[MASK]")
# They are followed by one token for each byte, which is what makes any text encodable.
RESERVED = len(CONTROLS) + 256


class Vocabulary(ABC):
    """Text to ids and back. No text encodes to a control token, and `encode` adds none."""

    filename: ClassVar[str]  # in a run or a checkpoint
    data: bytes  # the file
    size: int
    bos: int
    eos: int
    unk: int | None
    controls: frozenset[int]  # ids that stand for no text; `unk` is one

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]: ...

    @abstractmethod
    def piece(self, token: int) -> str: ...

    def desegment(self, text: str) -> str:
        """Undo subword marks that the user's own files carry, so that BLEU counts words."""
        return text
