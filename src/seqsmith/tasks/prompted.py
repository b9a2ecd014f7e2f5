"""Translation and seq2seq by a language model: the source is its prompt, and the target its answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqsmith.config import DecodingSettings, Flat, ModelSettings, Settings
from seqsmith.tasks.base import Sides
from seqsmith.tasks.chat_template import PLAIN_TEMPLATE, chat_template
from seqsmith.tasks.languages import Direction
from seqsmith.tasks.seq2seq import SequenceToSequence
from seqsmith.tasks.sequence_format import PromptFormat, SequenceFormat
from seqsmith.tasks.translation import Translation
from seqsmith.text.languages import english_name
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example, Fields, Texts
from seqsmith.vocab import Vocabulary

_SOURCE_SHARE = 0.75  # of a sequence that is too short for both sides


class PromptedTranslation(Translation):
    """The store holds the two sides, as for any translator. The chat template's tokens are added in each batch."""

    stacks, prompted, stores_sides = "decoder", True, False
    instruction = "Translate into {}:\n"  # before each source, if the target's language is known

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        if vocab.source is not vocab:
            raise UserError("a model that is only a decoder cannot have a vocabulary for each side")
        super().__init__(settings, vocab)
        if self.room < 2:
            raise UserError(f"--max-length {settings.max_length} leaves no room beside the chat template's own text")

    @classmethod
    def defaults(cls, settings: Settings) -> Flat:
        length = settings.max_length or min(2048, settings.model.max_positions or 2048)
        chosen = super().defaults(settings) | {"max_length": length, "label_smoothing": 0.0}
        if "decoding.piece_length" in chosen:
            chosen["decoding.piece_length"] = int(length * _SOURCE_SHARE)
        return chosen | {"model.chat_template": PLAIN_TEMPLATE}

    @classmethod
    def format_of(cls, model: ModelSettings, vocab: Vocabulary) -> SequenceFormat:
        template = chat_template(model.chat_template, vocab)
        prefix, suffix = map(tuple, template.frame(""))
        return PromptFormat(prefix, suffix, (), template.stop, tuple(super().format_of(model, vocab).stops))

    def instruction_for(self, direction: Direction) -> str:
        return self.instruction.format(english_name(direction.target)) if direction.target else ""

    def format_for(self, direction: Direction) -> SequenceFormat:
        prefix, _ = chat_template(self.settings.model.chat_template, self.vocab).frame(self.instruction_for(direction))
        return replace(self.format, source_prefix=tuple(prefix))

    @property
    def _positions(self) -> int:
        """The most tokens of source and target together that the model's positions can hold."""
        return super().position_room

    @property
    def position_room(self) -> int:
        return int(self._positions * _SOURCE_SHARE)

    def output_limit(self, source_tokens: int, decoding: DecodingSettings) -> int:
        return max(1, min(super().output_limit(source_tokens, decoding), self._positions - source_tokens))

    def encode(self, records: Sequence[Texts]) -> list[Sides]:
        """A target is encoded as the template has it, after other text and perhaps after a space."""
        space = " " * chat_template(self.settings.model.chat_template, self.vocab).spaces_answers
        targets = [self.vocab.encode_after(space + target.lstrip()) if target else [] for _, target in records]
        return list(zip(self.vocab.encode([source for source, _ in records]), targets, strict=True))

    def examples(self, stored: Sequence[Fields], random: np.random.Generator | None = None) -> list[Example]:
        """Augmentation may have made a pair longer than the model's positions allow."""
        sides: Any = stored
        return super().examples([tuple(self.sliced(one, self._positions)) for one in sides])

    def scored(self, sides: Sides) -> list[Example]:
        return super().examples(self.stored(sides))

    def excess(self, sides: Sides, room: int) -> int:
        return max(0, len(sides[0]) + len(sides[1]) - room)

    def sliced(self, sides: Sides, room: int) -> Sides:
        source = sides[0][: max(int(room * _SOURCE_SHARE), room - len(sides[1]))]
        return source, sides[1][: room - len(source)]


class PromptedSequenceToSequence(PromptedTranslation, SequenceToSequence):
    instruction = "Answer in {}:\n"

    def scored(self, sides: Sides) -> list[Example]:
        return super().scored(self.sliced(sides, self.room))
