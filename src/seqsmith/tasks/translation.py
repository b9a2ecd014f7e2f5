"""Translation: the target is predicted from the source, and output is scored by sacreBLEU."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from seqsmith.config import Settings
from seqsmith.tasks.base import Sides, Task
from seqsmith.utils.sequences import Example, Fields, flattened, framed
from seqsmith.vocab import Vocabulary

_HAN = re.compile("[\u3400-\u9fff]")
_OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # kana, Thai to Khmer


class Translation(Task):
    fields = 2

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        super().__init__(settings, vocab)
        self.room = settings.max_length - 1 - bool(settings.model.source_bos or settings.model.eos_start)

    def stored(self, sides: Sides) -> list[Fields]:
        return [tuple(sides)]

    def examples(self, stored: Sequence[Fields], random: np.random.Generator | None = None) -> list[Example]:
        columns = zip((self.vocab.source, self.vocab), zip(*stored, strict=True), strict=True)
        sides = (framed(*flattened(side), vocab.bos, vocab.eos) for vocab, side in columns)
        first = 0 if self.settings.model.source_bos else 1
        return [self._pair(source[first:], target) for source, target in zip(*sides, strict=True)]

    def sides(self, fields: Fields) -> list[list[int]]:
        return [np.asarray(field).tolist() for field in fields]

    def scored(self, sides: Sides) -> list[Example]:
        return self.examples(self.stored(sides))


def bleu_tokenizer(references: Sequence[str]) -> str:
    """The default splits at spaces, and would take a whole Chinese sentence for one word."""
    text = "".join(references)
    letters = sum(map(str.isalpha, text))
    if len(_OTHER_UNSPACED.findall(text)) > 0.1 * letters:
        return "char"
    return "zh" if len(_HAN.findall(text)) > 0.2 * letters else "13a"


def text_scores(outputs: Sequence[str], references: Sequence[str], wanted: Collection[str]) -> dict[str, Any]:
    """Those of bleu and chrf that are wanted, each with its signature."""
    from sacrebleu.metrics import BLEU, CHRF

    scores: dict[str, Any] = {}
    # `force` only silences a warning, repeated at each validation, about references that look tokenised.
    for name, metric in (("bleu", BLEU(tokenize=bleu_tokenizer(references), force=True)), ("chrf", CHRF())):
        if name in wanted:
            scores[name] = metric.corpus_score(outputs, [references]).score
            scores[f"{name}_signature"] = str(metric.get_signature())
    return scores
