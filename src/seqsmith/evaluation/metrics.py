"""BLEU and chrF by sacreBLEU, and which of two sets of scores is better."""

import re
from collections.abc import Collection, Sequence
from typing import Any

LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte")

_HAN = re.compile("[\u3400-\u9fff]")
_OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # kana, Thai to Khmer


def ranking(scores: dict[str, Any], metric: str) -> list[float]:
    """Return a key that is higher for better scores. The loss breaks ties, such as a young model's BLEU of 0."""
    return [-scores[metric] if metric in LOWER_IS_BETTER else scores[metric], -scores["loss"]]


def bleu_tokenizer(references: Sequence[str]) -> str:
    """Choose sacreBLEU's tokenizer. Its default would take a whole Chinese sentence for one word."""
    text = "".join(references)
    letters = sum(map(str.isalpha, text))
    if len(_OTHER_UNSPACED.findall(text)) > 0.1 * letters:
        return "char"
    return "zh" if len(_HAN.findall(text)) > 0.2 * letters else "13a"


def text_scores(outputs: Sequence[str], references: Sequence[str], wanted: Collection[str]) -> dict[str, Any]:
    """Return bleu and chrf, as far as they are wanted, each with its signature."""
    from sacrebleu.metrics import BLEU, CHRF

    scores: dict[str, Any] = {}
    # `force` only silences a warning, repeated at each validation, about references that look tokenised.
    for name, metric in (("bleu", BLEU(tokenize=bleu_tokenizer(references), force=True)), ("chrf", CHRF())):
        if name in wanted:
            scores[name] = metric.corpus_score(outputs, [references]).score
            scores[f"{name}_signature"] = str(metric.get_signature())
    return scores
