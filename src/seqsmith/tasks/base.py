"""What the rest of the program needs from a training objective."""

import copy
import math
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from seqsmith.config import DecodingSettings, Flat, ModelSettings, Settings
from seqsmith.config.defaults import CorpusFacts
from seqsmith.config.schema import NoiseSettings
from seqsmith.tasks.languages import Direction, Languages
from seqsmith.tasks.sequence_format import SequenceFormat
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example, Fields, Ints, Texts
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.base import MASK_NAMES

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel

Sides = Sequence[list[int]]  # the ids of one text, or of a source and a target
MASK = "[MASK]"  # how a user writes a mask, whatever the vocabulary calls it
SAMPLE_DECODING: Flat = {"beam": 1, "max_new_tokens": 16}  # for the report's sample outputs
_LENGTH_SLACK = 10


class Task(ABC):
    """The class says how a task differs from the others. An instance turns text into that task's examples."""

    stacks: ClassVar[str]
    command: ClassVar[str]  # that uses a trained model: translate, generate or fill
    card: ClassVar[tuple[str, str | None]]  # what a model card calls such a model, and Hugging Face's name for the task
    metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "accuracy", "bits_per_byte")  # that can be computed
    units: ClassVar[tuple[str, ...]] = ("line", "document")  # what an example may be
    id_files: ClassVar[str | None] = None  # the kind of file, if any, from which it reads ids in place of text
    part_characters: ClassVar[int] = 100_000  # A longer text is read in parts.
    source_bos: ClassVar[bool] = False  # whether the encoder's input always begins with BOS
    translates: ClassVar[bool] = False  # whether a target says what its source says, in another language
    prompted: ClassVar[bool] = False  # whether a pair is a language model's prompt and answer, in one sequence
    from_corpus: ClassVar[tuple[str, ...]] = ()  # settings that follow the corpus, so a continued run chooses them anew
    stores_sides: ClassVar[bool] = False  # whether it stores just each side's tokens, which can be done in bulk

    separator: int | None = None  # a token that the settings rely on, and that the corpus must therefore have
    fields: int  # how many arrays a stored example has

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        self.settings, self.vocab = settings, vocab
        self.languages = Languages(settings.model, vocab)
        self.format = self.format_of(settings.model, vocab)  # without language tags, unless `directed` has added them
        formats = [self.format, *map(self.format_for, self.languages.pairs)]
        # The most tokens of text in a training example.
        self.room = min(form.room(settings.max_length, self.stacks) for form in formats)
        self.id_range = max(vocab.size, vocab.source.size)

    @property
    def position_room(self) -> int:
        """The most tokens of text in any input that the model's positions can hold."""
        return self.format.room(self.settings.model.max_positions or sys.maxsize, self.stacks)

    def format_for(self, direction: Direction) -> SequenceFormat:
        """Return the format that tells the model which languages are meant."""
        return self.languages.tagged(self.format_of(self.settings.model, self.vocab), direction)

    def instruction_for(self, direction: Direction) -> str:
        """Return the words with which a language model's prompt begins, to tell it the languages."""
        return ""

    def directed(self, direction: Direction) -> Self:
        """Return this task with the format for one direction."""
        if not any(direction):
            return self
        task = copy.copy(self)
        task.format = self.format_for(direction)
        return task

    def format_in(self, decoding: DecodingSettings) -> SequenceFormat:
        """Do `format_for` for an engine, whose settings name the languages by the model's own codes."""
        return self.directed(Direction(decoding.from_ or "", decoding.to or "")).format

    def output_limit(self, source_tokens: int, decoding: DecodingSettings) -> int:
        """Return the most tokens that may be written for a source."""
        fewest = decoding.fewest_new_tokens(len(self.format.target_prefix))
        slack = math.ceil(decoding.length_ratio) if decoding.strict_length else _LENGTH_SLACK  # Marian counts the EOS.
        return min(max(int(source_tokens * decoding.length_ratio), fewest) + slack, self.position_room)

    @classmethod
    def format_of(cls, model: ModelSettings, vocab: Vocabulary) -> SequenceFormat:
        return SequenceFormat.of(model, vocab, cls.source_bos)

    @classmethod
    @abstractmethod
    def defaults(cls, settings: Settings) -> Flat:
        """Return the task's defaults that do not depend on the corpus."""

    @classmethod
    def corpus_defaults(cls, corpus: CorpusFacts, origin: Settings | None) -> Flat:
        """Return the task's defaults that depend on the corpus, and on the model that is continued, if one is."""
        return {}

    def encode(self, records: Sequence[Texts]) -> list[Sides]:
        columns = zip((self.vocab.source, self.vocab), zip(*records, strict=True), strict=False)
        return list(zip(*(vocab.encode(column) for vocab, column in columns), strict=True))

    @abstractmethod
    def stored(self, sides: Sides) -> list[Fields]:
        """Return what the token store holds for a record: one example, or one for each window of a long text."""

    @abstractmethod
    def sides(self, fields: Fields) -> list[list[int]]:
        """Undo `stored`: return the ids of an example's text, or of its source and its target."""

    def excess(self, sides: Sides, room: int) -> int:
        """Return by how many tokens a record is too long."""
        return sum(max(0, len(side) - room) for side in sides[:2])

    def sliced(self, sides: Sides, room: int) -> Sides:
        """Return as much of a record's start as is not too long."""
        return [side[:room] for side in sides]

    def tokens(self, last_lengths: Ints) -> Ints:
        """Return how many target tokens stored examples have, given the lengths of their last fields."""
        return last_lengths + 1

    @abstractmethod
    def examples(self, stored: Sequence[Fields], random: np.random.Generator) -> list[Example]:
        """Return what the model is trained on, with special tokens and fresh noise."""

    def scored(self, sides: Sides) -> list[Example]:
        """Return the examples on which a record is evaluated. No token is a label twice.

        The text seeds its own noise, so that its score is the same in any run, batch and file.
        """
        seed, stored = zlib.crc32(np.array(sides[0], dtype="<u4").tobytes()), self.stored(sides)
        return self.examples(stored, np.random.default_rng(seed)) if stored else []

    def covering(self, sides: Sides) -> Iterable[Example]:
        """Return examples in which every token is a label once, so that they sum to the record's log-probability."""
        return self.scored(sides)

    def samples(self, model: "TrainedModel", records: Sequence[Texts]) -> Iterable[tuple[str, str, str]]:
        """Return an input, a reference and the model's output for each of a few validation examples."""
        return []

    def measure(self, stored: Sequence[Fields], examples: Sequence[Example]) -> dict[str, Any]:
        """Return figures that describe the noise in these examples."""
        return {}


def even_cuts(length: int, limit: int) -> list[int]:
    """Return the bounds of the fewest equal windows of at most `limit` tokens."""
    count = max(1, math.ceil(length / limit))
    return [length * index // count for index in range(count + 1)]


def sample_prompts(records: Sequence[Texts], masked: bool) -> tuple[list[str], list[str]]:
    """Return inputs and references made of the texts' first words: their first half, or all with a mask in it."""
    inputs, references = [], []
    for text in (texts[0].partition("\n")[0].replace(MASK, "") for texts in records):
        space = " " if len(text.split()) > len(text) / 16 else ""  # A script without spaces is cut into characters.
        words = (text.split() if space else list(text))[:24]
        middle = len(words) // 2
        inputs.append(space.join([*words[:middle], MASK, *words[middle + 1 :]] if masked else words[:middle]))
        references.append(space.join(words))
    return inputs, references


def named_token(role: str, piece: str | None, token: int | None, vocab: Vocabulary) -> int | None:
    """Return the token that --noise.ROLE-token or --noise.ROLE-id names, if either is given."""
    if token is not None and token >= vocab.size:
        raise UserError(f"--noise.{role}-id {token} is outside the vocabulary, which has {vocab.size} entries")
    if piece is not None:
        if (found := vocab.find(piece)) is None:
            raise UserError(f"--noise.{role}-token {piece!r} is not a token of the vocabulary")
        if token not in (None, found):
            raise UserError(f"--noise.{role}-token {piece!r} has the id {found}, and --noise.{role}-id is {token}")
        token = found
    if token is not None and token in (vocab.bos, vocab.eos):
        raise UserError(f"the {role} token cannot be {vocab.piece(token)}, which marks a sequence's start or end")
    return token


def mask_token(noise: NoiseSettings, vocab: Vocabulary) -> int:
    named = named_token("mask", noise.mask_token, noise.mask_id, vocab)
    if (token := vocab.mask if named is None else named) is not None:
        return token
    raise UserError(
        f"the vocabulary has no {' or '.join(MASK_NAMES)}: name its mask with --noise.mask-token or --noise.mask-id"
    )
