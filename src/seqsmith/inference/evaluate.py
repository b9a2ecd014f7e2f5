"""Evaluates a trained model on a test set, and compares several models on one."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from seqsmith.data.readers.record import Record
from seqsmith.data.references import read_test_set
from seqsmith.data.test_sets import TEST_SETTINGS
from seqsmith.evaluation.kept import kept_shares
from seqsmith.evaluation.likelihood import likelihood
from seqsmith.evaluation.metrics import References, paired_bootstrap, sacrebleu_metrics, text_scores
from seqsmith.inference.protection.glossaries import open_glossary
from seqsmith.tasks.languages import split_tags
from seqsmith.utils import UserError, log
from seqsmith.utils.files import check_output
from seqsmith.utils.lines import write_output

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel

MANY_UNKNOWN = 0.05


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    outputs: Sequence[str] = ()  # These and the references are as they were scored, without subword marks.
    references: References = ()


def evaluate(model: "TrainedModel", records: Iterable[Record], settings: dict[str, Any]) -> Evaluation:
    """Evaluate on records of one text, or of a source and its references. The first reference gives the loss.

    `settings` has decoding settings, and may have `tokenize` and `output`.
    """
    decodes, every_line = "bleu" in model.task.metrics, list(records)
    if not decodes and (unused := [name for name, value in settings.items() if value is not None]):
        raise UserError(f"{unused[0]} would have no effect, because only translation is evaluated by decoding")
    decoding = dict(settings)
    tokenizer, output = decoding.pop("tokenize", None), decoding.pop("output", None)
    model = model.between(decoding.get("from_"), decoding.get("to"))
    # A bad tokenizer or output is refused before the work is done.
    if tokenizer:
        sacrebleu_metrics([], tokenizer)
    if output:
        check_output(Path(output))

    records = [record for record in every_line if any(record.texts)]
    pairs = [record._replace(texts=record.texts[:2]) for record in records]
    scores = likelihood(model.task, pairs, model.score_records(pairs))
    if scores.get("unknown_rate", 0) > MANY_UNKNOWN:
        log.warning(f"{scores['unknown_rate']:.0%} of the tokens are unknown, which flatters the loss and accuracy")
    if not decodes:
        return Evaluation(scores)

    translations = model.translate([record.texts[0] for record in records], **decoding)
    if output:  # Blank lines are kept, so that the file matches the test files line by line.
        upcoming = (text.replace("\n", " ") for text in translations)
        write_output(Path(output), (f"{next(upcoming) if any(one.texts) else ''}\n".encode() for one in every_line))
    outputs, references = to_be_scored(model, records, translations)
    scores |= text_scores(outputs, references, model.task.metrics, tokenizer)
    if model.task.translates:
        used, sources = model.decoding(**decoding), [split_tags(record.texts[0])[1] for record in records]
        scores |= kept_shares(sources, translations, used.patterns, open_glossary(used))
    return Evaluation(scores, outputs, references)


def to_be_scored(
    model: "TrainedModel", records: Sequence[Record], outputs: Sequence[str]
) -> tuple[list[str], References]:
    """Return outputs and their references, without subword marks.

    Where the pairs are not translations, those with equal sources are one example with several references.
    """
    examples: dict[int | str, tuple[str, list[str]]] = {}
    for number, (record, output) in enumerate(zip(records, outputs, strict=True)):
        key = number if model.task.translates else record.texts[0]
        _, references = examples.setdefault(key, (model.vocab.desegment(output), []))
        references += map(model.vocab.desegment, record.texts[1:])
    return [output for output, _ in examples.values()], [references for _, references in examples.values()]


def evaluate_files(model: "TrainedModel", files: Sequence[Path], settings: dict[str, Any]) -> Evaluation:
    if settings.get("output"):
        check_output(Path(settings["output"]), files)
    reading = {name: value for name, value in settings.items() if name in TEST_SETTINGS}
    others = {name: value for name, value in settings.items() if name not in TEST_SETTINGS}
    reading = model.between(others.get("from_"), others.get("to")).with_languages(reading)
    return evaluate(model, read_test_set(files, model.settings, reading, model.vocab), others)


def compare(
    models: Sequence["TrainedModel"], files: Sequence[Path], outputs: Sequence[Path], settings: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return each model's scores. If several translate, each after the first is also tested against the first."""
    if outputs and len({output.resolve() for output in outputs}) != len(models):
        raise UserError(f"--output needs a different file for each model, so {len(models)} in all")
    if len({model.task.command for model in models}) != 1:
        raise UserError("give one or more models that do the same job, such as translating")
    for output in outputs:
        check_output(output, files)
    found = [evaluate_files(one, files, settings | {"output": output}) for one, output in zip_longest(models, outputs)]
    if len(found) == 1 or not found[0].outputs:
        return [one.scores for one in found]
    tests = paired_bootstrap([one.outputs for one in found], found[0].references, settings.get("tokenize"))
    return [one.scores | test for one, test in zip(found, tests, strict=True)]
