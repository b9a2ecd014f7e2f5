"""ROUGE, by Google's `rouge-score`. Its own tokenizer keeps only a to z and digits, so it is given ours."""

import unicodedata
from collections.abc import Collection, Sequence
from statistics import fmean
from types import SimpleNamespace

import regex

from seqsmith.text.scripts import JOINER, UNSPACED

# In a script that is written without spaces, each character counts as a word, with the marks that belong to it.
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}{JOINER}]"
_WORD = regex.compile(rf"[{_LETTER}&&{UNSPACED}]\p{{M}}*|[{_LETTER}--{UNSPACED}]+", regex.V1)


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def rouge_scores(
    outputs: Sequence[str], references: Sequence[Sequence[str]], wanted: Collection[str]
) -> dict[str, float]:
    """Return the mean F1 in percent, without stemming. An output is scored against the best of its references."""
    if not (names := [name for name in sorted(wanted) if name.startswith("rouge")]):
        return {}
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(names, tokenizer=SimpleNamespace(tokenize=words))
    found = list(map(scorer.score_multi, references, outputs))
    return {name: 100 * fmean(one[name].fmeasure for one in found) for name in names}
