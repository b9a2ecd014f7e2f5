"""BLEU and chrF by sacreBLEU, whether two systems differ in them, and which of two sets of scores is better."""

import unicodedata
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any, Literal, get_args

from seqsmith.evaluation.rouge import rouge_scores
from seqsmith.text.invisible import visible
from seqsmith.text.scripts import CJK, UNSPACED, share
from seqsmith.utils import UserError

LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte")

Tokenizer = Literal["13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab", "spm", "flores101", "flores200"]
References = Sequence[Sequence[str]]  # for each line, one or more


def ranking(scores: dict[str, Any], metric: str) -> list[float]:
    """Return a key that is higher for better scores. The loss breaks ties, such as a young model's BLEU of 0."""
    return [-scores[metric] if metric in LOWER_IS_BETTER else scores[metric], -scores["loss"]]


def bleu_tokenizer(references: Sequence[str]) -> Tokenizer:
    """Choose sacreBLEU's tokenizer. Its default would take a Chinese sentence, or a Korean phrase, for one word."""
    text = "".join(references)
    if share(rf"[[{UNSPACED}\p{{Hangul}}]--\p{{Han}}]", text) > 0.1:
        return "char"
    return "zh" if share(CJK, text) > 0.2 else "13a"


def _normal(texts: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", visible(text)) for text in texts]


def sacrebleu_metrics(references: References, tokenizer: Tokenizer | None = None) -> dict[str, Any]:
    """Return sacreBLEU's metrics by name, with the tokenizer that is asked for or that suits the references."""
    from sacrebleu.metrics import BLEU, CHRF

    if tokenizer and tokenizer not in get_args(Tokenizer):
        raise UserError(f"--tokenize must be one of {', '.join(get_args(Tokenizer))}, not {tokenizer}")
    try:
        # `force` only silences a warning, repeated at each validation, about references that look tokenised.
        bleu = BLEU(tokenize=tokenizer or bleu_tokenizer([some[0] for some in references]), force=True)
    except (RuntimeError, ImportError, OSError) as error:  # Some tokenizers need another library, or a download.
        raise UserError(f"--tokenize {tokenizer} cannot be used: {' '.join(str(error).split())}") from None
    return {"bleu": bleu, "chrf": CHRF()}


def _streams(references: References) -> list[Any]:
    """Return every line's first reference, every line's second, and so on, with None where a line has no more."""
    return list(zip_longest(*map(_normal, references)))


def text_scores(
    outputs: Sequence[str], references: References, wanted: Collection[str], tokenizer: Tokenizer | None = None
) -> dict[str, Any]:
    """Return ROUGE, bleu and chrf, as far as they are wanted. The last two come with their signatures."""
    scores: dict[str, Any] = rouge_scores(outputs, references, wanted)
    for name, metric in sacrebleu_metrics(references, tokenizer).items():
        if name in wanted:
            scores[name] = metric.corpus_score(_normal(outputs), _streams(references)).score
            scores[f"{name}_signature"] = str(metric.get_signature())
    return scores


def paired_bootstrap(
    systems: Sequence[Sequence[str]], references: References, tokenizer: Tokenizer | None = None
) -> list[dict[str, Any]]:
    """Return for each system the half-width of each score's 95% interval, and its p-value against the first system."""
    from sacrebleu.significance import PairedTest

    named = [(str(number), _normal(outputs)) for number, outputs in enumerate(systems)]
    metrics = sacrebleu_metrics(references, tokenizer)
    signatures, table = PairedTest(named, metrics, _streams(references), test_type="bs")()
    found: list[dict[str, Any]] = [{} for _ in systems]
    for name, (title, signature) in zip(metrics, signatures.items(), strict=True):
        for scores, result in zip(found, table[title], strict=True):
            scores |= {f"{name}_signature": str(signature), f"{name}_interval": float(result.ci)}
            if result.p_value is not None:
                # sacreBLEU gives its smallest p-value to two systems that are the same.
                scores[f"{name}_p_value"] = 1.0 if result.score == table[title][0].score else result.p_value
    return found
