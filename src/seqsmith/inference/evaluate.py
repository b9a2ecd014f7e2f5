"""Evaluates a trained model on a test set."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from seqsmith.data.readers.record import Record
from seqsmith.evaluation.likelihood import likelihood, score_records
from seqsmith.utils import UserError, log

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel

MANY_UNKNOWN = 0.05


def evaluate(model: "TrainedModel", records: Iterable[Record], decoding: dict[str, Any]) -> dict[str, Any]:
    records, decodes = [record for record in records if any(record.texts)], "bleu" in model.task.metrics
    if not decodes and (unused := [name for name, value in decoding.items() if value is not None]):
        raise UserError(f"{unused[0]} would have no effect, because only translation is evaluated by decoding")
    scores = likelihood(model.task, records, score_records(model.transformer, model.task, records))
    if scores.get("unknown_rate", 0) > MANY_UNKNOWN:
        log.warning(f"{scores['unknown_rate']:.0%} of the tokens are unknown, which flatters the loss and accuracy")
    if not decodes:
        return scores
    sources, references = zip(*(record.texts for record in records), strict=True)
    return scores | model.text_scores(model.translate(sources, **decoding), references, model.task.metrics)
