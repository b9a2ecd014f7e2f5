"""Translation: the target is predicted from the source."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from seqsmith.config import DecodingSettings, Flat, Settings
from seqsmith.config.defaults import CorpusFacts
from seqsmith.tasks.base import Sides, Task
from seqsmith.text.sentences import learn_abbreviations, split_sentences
from seqsmith.utils.sequences import Example, Fields, Texts, concatenate

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel


# What a translator of ours would have learnt from its corpus, for one that was trained elsewhere.
PUBLISHED_DECODING = {"decoding.length_ratio": 3, "decoding.piece_length": 256, "decoding.split_sentences": True}


class Translation(Task):
    """A stored example is the source's tokens and the target's."""

    stacks, command, units, fields = "encoder-decoder", "translate", ("pair",), 2
    metrics = (*Task.metrics, "bleu", "chrf", "script")
    card: ClassVar[tuple[str, str | None]] = "A translation model", "translation"
    translates = stores_sides = True
    from_corpus: ClassVar[tuple[str, ...]] = ("decoding.split_sentences",)

    @classmethod
    def defaults(cls, settings: Settings) -> Flat:
        metrics = ["script", "bleu", "chrf"] if settings.validation.script else ["bleu", "chrf"]
        decoding = {"decoding.beam": 4, "decoding.length_penalty": 1.0}
        return {"label_smoothing": 0.1, "validation.beam": 1, "validation.metrics": metrics} | decoding

    @classmethod
    def corpus_defaults(cls, corpus: CorpusFacts, origin: Settings | None) -> Flat:
        """Allow sources as long, and translations twice as long, as the model has been trained on."""
        known = origin.decoding if origin and origin.decoding.length_ratio else DecodingSettings()
        ratio = float(f"{2 * corpus.target_tokens / corpus.source_tokens:.2g}")
        abbreviations = learn_abbreviations([source for source, _ in corpus.sample(20_000)])
        by_sentence = known.split_sentences is not False and _by_sentence(corpus.sample(1000), abbreviations)
        return {
            "decoding.abbreviations": sorted({*known.abbreviations, *abbreviations}),
            "decoding.length_ratio": max(2, ratio, known.length_ratio or 0),
            "decoding.piece_length": max(8, corpus.long_source, known.piece_length or 0),
            "decoding.split_sentences": by_sentence,
        }

    def stored(self, sides: Sides) -> list[Fields]:
        return [tuple(sides)]

    def sides(self, fields: Fields) -> list[list[int]]:
        return [np.asarray(field).tolist() for field in fields]

    def examples(self, stored: Sequence[Fields], random: np.random.Generator | None = None) -> list[Example]:
        return self.format.pairs(*map(concatenate, zip(*stored, strict=True)))

    def scored(self, sides: Sides) -> list[Example]:
        return self.examples(self.stored(sides))

    def samples(self, model: "TrainedModel", records: Sequence[Texts]) -> Iterable[tuple[str, str, str]]:
        found = model.search([source for source, _ in records], model.decoding(beam=1))
        return [(source, target, best.text) for (source, target), (best,) in zip(records, found, strict=True)]


def _by_sentence(pairs: Sequence[Texts], abbreviations: Sequence[str]) -> bool:
    """Return whether a model of these pairs can be given one sentence at a time.

    It cannot if it has hardly seen a lone sentence, or if it has often been taught to merge several into one.
    """
    counts = [[len(split_sentences(text, abbreviations)) for text in pair] for pair in pairs]
    lone = sum(source == 1 for source, _ in counts)
    merged = sum(source >= 2 * max(1, target) for source, target in counts)
    return lone >= 0.1 * len(counts) and merged <= 0.25 * len(counts)
