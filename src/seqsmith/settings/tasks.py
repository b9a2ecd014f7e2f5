"""How the task bears on the settings: the defaults that it brings, and the settings that are its alone."""

from seqsmith.errors import UserError
from seqsmith.settings.reading import Flat, build, flag, given
from seqsmith.settings.schema import Settings, TaskName

STACKS = {"translation": "encoder-decoder", "lm": "decoder", "denoising": "encoder-decoder"}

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
}

# By the start of a setting's name.
_ONLY_FOR: dict[tuple[str, ...], tuple[TaskName, ...]] = {
    ("unit", "text_key", "decoding.max_new_tokens"): ("lm", "denoising"),
    ("model.decoder_layers",): ("translation", "denoising"),
    ("noise.",): ("denoising",),
    ("validation.beam", "validation.script"): ("translation",),
    ("decoding.length_ratio", "decoding.split_sentences", "decoding.piece_length"): ("translation",),
    ("decoding.temperature", "decoding.top_"): ("lm",),
}


def is_paired(settings: Settings) -> bool:
    files = (path for corpus in settings.all_corpora for path in corpus.train)
    records = settings.task == "denoising" and settings.unit is None and any(".tfrec" in p.name.lower() for p in files)
    return settings.task == "translation" or settings.unit == "pair" or records


def refuse_foreign(chosen: Flat, task: TaskName) -> None:
    for prefixes, tasks in _ONLY_FOR.items():
        for name in chosen:
            if name.startswith(prefixes) and task not in tasks:
                raise UserError(
                    f"{flag(name)} would have no effect, because the task is {task}, not {' or '.join(tasks)}"
                )


def with_task_defaults(settings: Settings) -> Settings:
    """Everything that reading the corpus depends on."""
    weighted = any(corpus.weight for corpus in settings.corpora)
    chosen: Flat = {"max_length": 512, "label_smoothing": 0.0, "mixing": "weight" if weighted else "size"}
    chosen |= {"overlong": "filter" if is_paired(settings) else "window"} | _DEFAULTS[settings.task]
    if settings.model.max_positions:
        chosen["max_length"] = min(chosen["max_length"], settings.model.max_positions)
    if settings.task == "translation":
        chosen["validation.metrics"] = [*(["script"] if settings.validation.script else []), "bleu", "chrf"]
    elif is_paired(settings):
        chosen["unit"] = "pair"
    if settings.task == "denoising" and settings.noise.infilling is not False:
        chosen |= {"noise.rate": 0.3, "noise.span": 3.0}
    return build(chosen | given(settings))
