"""Pairs that are not translations, such as a text and its summary. A source is never split, and ROUGE is scored."""

from seqsmith.config import DecodingSettings, Flat, Settings
from seqsmith.config.defaults import CorpusFacts
from seqsmith.tasks.base import Sides
from seqsmith.tasks.translation import Translation
from seqsmith.utils.sequences import Example

ROUGE = ("rougeL", "rouge1", "rouge2")


class SequenceToSequence(Translation):
    card = "A text-to-text model", None
    translates = False
    metrics = (*Translation.metrics, *ROUGE)
    from_corpus = ("decoding.max_new_tokens", "decoding.min_new_tokens", "decoding.min_length")

    @classmethod
    def defaults(cls, settings: Settings) -> Flat:
        """A source that is too long keeps its start, as it does in decoding, and no validation pair is dropped."""
        length = settings.max_length or min(1024, settings.model.max_positions or 1024)
        return {
            "max_length": length,
            "overlong": "slice",
            "label_smoothing": 0.1,
            "validation.max_length": 4096,
            "validation.beam": 1,
            "validation.metrics": ["script", *ROUGE] if settings.validation.script else list(ROUGE),
            "decoding.beam": 4,
            "decoding.length_penalty": 1.0,
            "decoding.piece_length": length,
        }

    @classmethod
    def corpus_defaults(cls, corpus: CorpusFacts, origin: Settings | None) -> Flat:
        return {"decoding.max_new_tokens": corpus.long_target * 3 // 2}

    def output_limit(self, source_tokens: int, decoding: DecodingSettings) -> int:
        fewest = decoding.fewest_new_tokens(len(self.format.target_prefix))
        return min(max(decoding.max_new_tokens or self.room, fewest + 1), self.position_room)

    def scored(self, sides: Sides) -> list[Example]:
        return super().scored([sides[0][: self.room], sides[1][: self.position_room]])
