"""How the task bears on the settings: the defaults that it brings, and the settings that are its alone."""

from seqsmith.config.loading import Flat, build, flag, flatten, given
from seqsmith.config.schema import Settings, TaskName
from seqsmith.utils import UserError

STACKS = {"translation": "encoder-decoder", "lm": "decoder", "denoising": "encoder-decoder", "mlm": "encoder"}

_DEFAULTS: dict[TaskName, Flat] = {
    "translation": {
        "label_smoothing": 0.1,
        "validation.beam": 1,
        "decoding.beam": 4,
        "decoding.split_sentences": True,
    },
    "lm": {
        "validation.metrics": ["loss", "perplexity", "accuracy", "bits_per_byte"],
        "decoding.beam": 1,
        "decoding.max_new_tokens": 100,
    },
    "denoising": {
        "max_length": 256,
        "validation.metrics": ["loss", "accuracy"],
        "decoding.beam": 4,
        "decoding.max_new_tokens": 16,
        "noise.infilling": True,
        "noise.permutation": True,
    },
    "mlm": {"unit": "document", "max_length": 128, "noise.rate": 0.15, "validation.metrics": ["loss", "accuracy"]},
}

# By the start of a setting's name.
_ONLY_FOR: dict[tuple[str, ...], tuple[TaskName, ...]] = {
    ("unit", "text_key"): ("lm", "denoising", "mlm"),
    ("decoding.max_new_tokens",): ("lm", "denoising"),
    ("decoding.",): ("translation", "lm", "denoising"),
    ("model.decoder_layers", "model.eos_start", "model.source_bos"): ("translation", "denoising"),
    ("noise.",): ("denoising", "mlm"),
    ("noise.infilling", "noise.span", "noise.permutation", "noise.separator"): ("denoising",),
    ("noise.dictionary",): ("mlm",),
    ("validation.beam", "validation.script", "vocab.source_path"): ("translation",),
    ("decoding.length_ratio", "decoding.strict_length", "decoding.split_sentences", "decoding.piece_length"): (
        "translation",
    ),
    ("decoding.min_", "decoding.no_repeat_ngram_size", "decoding.banned_pieces"): ("translation", "lm"),
    ("decoding.temperature", "decoding.top_"): ("lm",),
}


def is_paired(settings: Settings) -> bool:
    """For settings that have their task's defaults."""
    return settings.task == "translation" or settings.unit == "pair"


def suits(name: str, task: TaskName) -> bool:
    return all(task in tasks for prefixes, tasks in _ONLY_FOR.items() if name.startswith(prefixes))


def refuse_foreign(chosen: Flat, task: TaskName) -> None:
    for prefixes, tasks in _ONLY_FOR.items():
        for name in chosen:
            if name.startswith(prefixes) and task not in tasks:
                raise UserError(
                    f"{flag(name)} would have no effect, because the task is {task}, not {' or '.join(tasks)}"
                )


def with_task_defaults(settings: Settings, from_files: Flat | None = None) -> Settings:
    """Everything that reading the corpus depends on. `from_files` is what the files imply; None in it unsets."""
    weighted = any(corpus.weight for corpus in settings.corpora)
    chosen: Flat = {"max_length": 512, "label_smoothing": 0.0, "mixing": "weight" if weighted else "size"}
    chosen |= _DEFAULTS[settings.task] | (from_files or {})
    paired = settings.task == "translation" or (settings.unit or chosen.get("unit")) == "pair"
    chosen["overlong"] = "filter" if paired else "window"
    if settings.task != "mlm":
        chosen["decoding.length_penalty"] = 1.0
    if settings.model.max_positions:
        chosen["max_length"] = min(chosen["max_length"], settings.model.max_positions)
    if settings.task == "translation":
        chosen["validation.metrics"] = [*(["script"] if settings.validation.script else []), "bleu", "chrf"]
    if settings.task == "denoising" and settings.noise.infilling is not False:
        chosen |= {"noise.rate": 0.3, "noise.span": 3.0}
    return build(flatten(chosen) | given(settings))
