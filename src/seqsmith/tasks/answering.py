"""A language model learns to answer prompts and conversations. The loss is on the answers alone."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from seqsmith.config import Flat, ModelSettings, Settings
from seqsmith.config.defaults import CorpusFacts
from seqsmith.tasks.base import SAMPLE_DECODING, Sides
from seqsmith.tasks.chat_template import PLAIN_TEMPLATE, chat_template
from seqsmith.tasks.lm import LanguageModelling
from seqsmith.tasks.sequence_format import SequenceFormat
from seqsmith.text.conversations import from_pair, question_in
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example, Fields, Texts
from seqsmith.vocab import Vocabulary

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel


class Answering(LanguageModelling):
    """A record is a prompt and its answer, or a conversation as `conversations.as_pair` gives it.

    A stored example has those two texts, from which a later run replays it, then the lengths of the parts that are
    given and answered in turn, and then the tokens of all those parts, as the chat template has framed them.
    """

    prompted, fields, units = True, 4, ("pair", *LanguageModelling.units)
    from_corpus = ("decoding.max_new_tokens",)

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        super().__init__(settings, vocab)
        if settings.subword_sampling or any(corpus.subword_sampling for corpus in settings.corpora):
            raise UserError("--subword-sampling does not suit prompts and answers. For pairs, --task seq2seq takes it.")

    @classmethod
    def defaults(cls, settings: Settings) -> Flat:
        chosen = super().defaults(settings) | {"max_length": 2048, "model.chat_template": PLAIN_TEMPLATE}
        return chosen | {"decoding.max_new_tokens": None}

    @classmethod
    def corpus_defaults(cls, corpus: CorpusFacts, origin: Settings | None) -> Flat:
        known = origin.decoding.max_new_tokens if origin else None
        return {"decoding.max_new_tokens": max(known or 100, corpus.long_target)}

    @classmethod
    def format_of(cls, model: ModelSettings, vocab: Vocabulary) -> SequenceFormat:
        return super().format_of(model, vocab).ending_with(chat_template(model.chat_template, vocab).stop)

    def encode(self, records: Sequence[Texts]) -> list[Sides]:
        template = chat_template(self.settings.model.chat_template, self.vocab)
        # A record that could not be read has no text, and a template need not be able to frame that.
        found = iter(template.encode([from_pair(*texts) for texts in records if any(texts)], self.format.stops))
        nothing: list[list[int]] = [[], []]
        framed = (next(found) if any(texts) else nothing for texts in records)
        return [
            (*sides, list(map(len, parts)), list(chain(*parts)))
            for sides, parts in zip(super().encode(records), framed, strict=True)
        ]

    def excess(self, sides: Sides, room: int) -> int:
        return max(0, len(sides[3]) - 1 - room - len(self.format.target_prefix))

    def sliced(self, sides: Sides, room: int) -> Sides:
        tokens = sides[3][: len(sides[3]) - self.excess(sides, room)]
        return *sides[:2], np.diff(np.cumsum(sides[2]).clip(max=len(tokens)), prepend=0).tolist(), tokens

    def stored(self, sides: Sides) -> list[Fields]:
        return [tuple(sides)] if sides[2][1] else []  # Slicing may have left no answer.

    def sides(self, fields: Fields) -> list[list[int]]:
        return [np.asarray(field).tolist() for field in fields[:2]]

    def examples(self, stored: Sequence[Fields], random: np.random.Generator | None = None) -> list[Example]:
        examples = []
        for *_, lengths, tokens in stored:
            answered = np.flatnonzero((np.arange(len(lengths)) % 2).repeat(lengths))
            examples.append(Example(None, tokens[:-1], np.asarray(tokens)[answered], answered - 1))
        return examples

    def scored(self, sides: Sides) -> list[Example]:
        return self.examples(self.stored(sides))

    def samples(self, model: "TrainedModel", records: Sequence[Texts]) -> Iterable[tuple[str, str, str]]:
        conversations = [from_pair(*texts) for texts in records]
        inputs, references = ([one["messages"][turn]["content"] for one in conversations] for turn in (-2, -1))
        outputs = model.answer(
            list(map(question_in, conversations)), model.decoding(**SAMPLE_DECODING), [[0]] * len(records)
        )
        return zip(inputs, references, (output.text for output in outputs), strict=True)
