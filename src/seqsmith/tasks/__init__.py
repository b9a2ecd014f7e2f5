"""The training objectives, one in each module. No other package asks which task a run has."""

import math

from seqsmith.config import Flat, Settings, fill_in
from seqsmith.config.checks import check_architecture
from seqsmith.config.defaults import CorpusFacts, Speed, choose_defaults
from seqsmith.tasks.answering import Answering
from seqsmith.tasks.base import Task
from seqsmith.tasks.denoising import Denoising
from seqsmith.tasks.lm import LanguageModelling
from seqsmith.tasks.mlm import MaskedLanguageModelling
from seqsmith.tasks.prompted import PromptedSequenceToSequence, PromptedTranslation
from seqsmith.tasks.seq2seq import SequenceToSequence
from seqsmith.tasks.translation import Translation
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary

_TASKS: dict[str, type[Task]] = {
    "translation": Translation,
    "seq2seq": SequenceToSequence,
    "lm": LanguageModelling,
    "denoising": Denoising,
    "mlm": MaskedLanguageModelling,
}
# What a task is when a language model learns it from pairs.
_PROMPTED: dict[str, type[Task]] = {
    "translation": PromptedTranslation,
    "seq2seq": PromptedSequenceToSequence,
    "lm": Answering,
}


def task_of(settings: Settings) -> type[Task]:
    prompted = settings.model.stacks == "decoder" if settings.task != "lm" else settings.unit == "pair"
    return (_PROMPTED if prompted else _TASKS).get(settings.task, _TASKS[settings.task])


def make_task(settings: Settings, vocab: Vocabulary) -> Task:
    return task_of(settings)(settings, vocab)


def is_paired(settings: Settings) -> bool:
    """Return whether each example is a source and a target."""
    return (settings.unit or task_of(settings).units[0]) == "pair"


def _usual_mixing(settings: Settings) -> str:
    if any(corpus.weight for corpus in settings.corpora):
        return "weight"
    languages = {tuple(settings.of_corpus(corpus).languages) for corpus in settings.corpora}
    return "temperature" if len(languages) > 1 or "mixing_temperature" in settings.model_fields_set else "size"


def with_task_defaults(settings: Settings) -> Settings:
    """Choose every default that reading the corpus depends on."""
    chosen: Flat = {
        "max_length": 512,
        "label_smoothing": 0.0,
        "clean": is_paired(settings),
        "overlong": "filter" if is_paired(settings) else "window",
    }
    chosen |= {"mixing": _usual_mixing(settings)} | task_of(settings).defaults(settings)
    chosen["max_length"] = min(chosen["max_length"], settings.model.max_positions or math.inf)
    return fill_in(settings, chosen)


def resolve(
    settings: Settings, corpus: CorpusFacts, speed: Speed, origin: Settings | None = None, weight_scale: float = 0
) -> Settings:
    """Choose every default that depends on the corpus. `origin` has the settings of a model that is continued."""
    task = task_of(settings)
    return choose_defaults(
        fill_in(settings, task.corpus_defaults(corpus, origin)), task.stacks, corpus, speed, origin, weight_scale
    )


def check_task(settings: Settings) -> None:
    """Refuse a kind of example or a metric that the task does not have."""
    task = task_of(settings)
    if settings.unit and settings.unit not in task.units:
        raise UserError(f"--unit {settings.unit} does not suit --task {settings.task}, only {' or '.join(task.units)}")
    if odd := [name for name in settings.validation.metrics if name not in task.metrics]:
        raise UserError(
            f"--validation.metrics {odd[0]} does not suit --task {settings.task}, only {', '.join(task.metrics)}"
        )


def check_model(settings: Settings) -> None:
    check_architecture(settings, task_of(settings).stacks)
