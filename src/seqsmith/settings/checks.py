"""Refuses settings that contradict each other, or that would otherwise have no effect."""

import shlex
import shutil

from seqsmith.errors import UserError
from seqsmith.settings.reading import flag, given
from seqsmith.settings.schema import ModelSettings, Settings


def check_request(settings: Settings) -> None:
    """What can be seen before any data is read."""
    if bool(settings.train) == bool(settings.corpora):
        raise UserError("give the training files with --train, or several corpora under `corpora`, but not both")
    if len({corpus.weight is None for corpus in settings.all_corpora}) > 1:
        raise UserError("corpora: give every corpus a weight, or none to mix them by size")
    chosen, validation, schedule = given(settings), settings.validation, settings.schedule
    conflicts = {
        "vocab.size": settings.vocab.path and "the vocabulary is given by --vocab.path",
        "vocab.kind": settings.vocab.path and "the vocabulary is given by --vocab.path",
        "validation.held_out": settings.valid and "--valid gives the validation data",
        "schedule.cooldown": schedule.name not in (None, "constant") and "only the constant schedule has one",
        "validation.script": "script" not in (validation.metrics or ["script"])
        and "script is not among --validation.metrics",
    }
    for name, reason in conflicts.items():
        if reason and name in chosen:
            raise UserError(f"{flag(name)} would have no effect, because {reason}")
    if "script" in (validation.metrics or []) and not validation.script:
        raise UserError("the metric script needs a command in --validation.script")
    if validation.script:
        try:
            program = shlex.split(validation.script)[0]
        except (ValueError, IndexError):
            raise UserError(f"--validation.script is not a command: {validation.script!r}") from None
        if not shutil.which(program):
            raise UserError(f"--validation.script: {program} is not found, or is not executable")


def check_shape(shape: ModelSettings) -> None:
    if shape.width % shape.heads:
        raise UserError(f"--model.width {shape.width} is not a multiple of --model.heads {shape.heads}")
    if (shape.width // shape.heads if shape.positions == "rotary" else shape.width) % 2:
        size = "--model.width / --model.heads" if shape.positions == "rotary" else "--model.width"
        raise UserError(f"{shape.positions} positions need {size} to be even")
