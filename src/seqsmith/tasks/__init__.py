"""One file for each objective: how text becomes stored examples, and those become batches."""

from seqsmith.config import Settings
from seqsmith.tasks.base import Task
from seqsmith.tasks.denoising import Denoising
from seqsmith.tasks.lm import LanguageModelling
from seqsmith.tasks.mlm import MaskedLanguageModelling
from seqsmith.tasks.translation import Translation
from seqsmith.vocab import Vocabulary

__all__ = ["Task", "make_task"]

_TASKS: dict[str, type[Task]] = {
    "translation": Translation,
    "lm": LanguageModelling,
    "denoising": Denoising,
    "mlm": MaskedLanguageModelling,
}


def make_task(settings: Settings, vocab: Vocabulary) -> Task:
    return _TASKS[settings.task](settings, vocab)
