"""How a continued model does on the new data and the old, before and after."""

from collections.abc import Iterator, Sequence
from typing import Any

from seqsmith.console import log
from seqsmith.corpus.dataset import Dataset
from seqsmith.settings.schema import Settings
from seqsmith.text.record import Record
from seqsmith.text.words import count_words
from seqsmith.trained import TrainedModel
from seqsmith.training.group import Group
from seqsmith.training.state import TrainingState
from seqsmith.training.validation import validate
from seqsmith.vocab import Vocabulary

_SUITS_POORLY = 1.3
_TITLES = {"valid": "new data", "previous": "old data"}


def _sets(dataset: Dataset) -> dict[str, list[Record]]:
    return {name: records for name, records in (("valid", dataset.valid), ("previous", dataset.previous)) if records}


def _tokens_per_word(vocab: Vocabulary, records: Sequence[Record]) -> float:
    columns = list(zip((vocab.source, vocab), zip(*(record.texts for record in records), strict=True), strict=False))
    tokens = sum(len(sequence) for side, texts in columns for sequence in side.encode(texts))
    return tokens / max(1, sum(count_words("\n".join(texts)) for _, texts in columns))


def before(old: TrainedModel | None, vocab: Vocabulary, dataset: Dataset, group: Group) -> dict[str, Any]:
    """`old` is given where the run's own validation at step 0 would not be of the model as it was."""
    found = {name: {"tokens per word": _tokens_per_word(vocab, records)} for name, records in _sets(dataset).items()}
    for name, records in _sets(dataset).items() if old else ():
        assert old
        # With the old vocabulary a pair may be longer than the model can take.
        fitting = [one for one in records if not old.settings.model.max_positions or _fits(old, one)]
        found[name] |= validate(old, [one._replace(tokens=None) for one in fitting], group)[0] if fitting else {}
    return found


def suggest_growth(found: dict[str, Any]) -> None:
    new, old = (found.get(name, {}).get("tokens per word") for name in _TITLES)
    if new and old and new > _SUITS_POORLY * old:
        log.info(
            f"The vocabulary takes {new:.2f} tokens for a word of the new text, and {old:.2f} of the old. "
            "With --add-tokens 2000 the model would probably learn it faster."
        )


def _fits(model: TrainedModel, record: Record) -> bool:
    examples = model.task.scored(model.task.encode([record.texts])[0])
    return all(example.length <= model.settings.model.max_positions for example in examples)


def table(settings: Settings, dataset: Dataset, state: TrainingState, history: list[dict[str, Any]]) -> Iterator[str]:
    """After is at the best checkpoint. Loss is per token, so bits per byte stands in for it where it can."""
    step = state.step if state.best_step is None else state.best_step
    scores = {(one["set"], one["step"]): one for one in history if one["kind"] == "valid"}
    yield f"{'':<27}{'before':>9}{'after':>9}"
    for name, records in _sets(dataset).items():
        old = scores.get((name, 0), {}) | state.before.get(name, {})
        new = scores.get((name, step), {}) | {"tokens per word": _tokens_per_word(dataset.vocab, records)}
        metrics = [one for one in settings.validation.metrics if one not in ("loss", "perplexity")]
        for metric in dict.fromkeys(
            ["tokens per word", "bits_per_byte" if "bits_per_byte" in new else "loss", *metrics]
        ):
            if metric in old and metric in new:
                yield f"  {_TITLES[name]:<10}{metric:<15}{old[metric]:>9.3f}{new[metric]:>9.3f}"
