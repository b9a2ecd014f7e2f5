"""Steps that act on text, at three places: as the token store is built, as a batch is loaded, and around decoding."""

from seqsmith.config import DecodingSettings
from seqsmith.config.schema import CorpusSettings
from seqsmith.data.transforms.base import Transform, Translate, Translation
from seqsmith.data.transforms.normalising import Normalising
from seqsmith.data.transforms.splitting import Splitting
from seqsmith.data.transforms.subword_sampling import SubwordSampling
from seqsmith.data.transforms.truncation import Truncation
from seqsmith.tasks.base import Task

__all__ = ["Transform", "Translate", "Translation", "decoding_transforms", "training_transforms"]


def training_transforms(task: Task, corpus: CorpusSettings | None) -> list[Transform]:
    """Return the transforms that a corpus's own settings, or else the run's, ask for."""
    own = corpus.subword_sampling if corpus else None
    source, target = task.settings.source_subword_sampling, task.settings.subword_sampling
    rates = (target if source is None else source, target) if own is None else (own, own)
    return [SubwordSampling(rates, task)] if any(rates) else []


def decoding_transforms(task: Task, decoding: DecodingSettings, count: int) -> list[Transform]:
    """Return the transforms around decoding, the outermost first. `count` is how many translations a line gets."""
    if not task.translates:
        return [Truncation(task, decoding)]
    normalising = [Normalising(task, decoding)] if decoding.protect else []
    return [*normalising, Splitting(task, decoding, count)]
