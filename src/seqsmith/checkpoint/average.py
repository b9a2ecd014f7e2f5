"""The mean of several checkpoints' weights."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from seqsmith.checkpoint import MODEL, Checkpoint, saved_steps
from seqsmith.config import flag
from seqsmith.config.presets import differences
from seqsmith.convert.loading import open_model
from seqsmith.utils import UserError, log
from seqsmith.utils.files import refuse_taken


def _last(runs: list[Path], count: int) -> list[Path]:
    if len(runs) != 1 or count < 1:
        raise UserError("--last takes a positive number, and one run folder")
    # A run also keeps its best checkpoint, however old, and a continued one the model as it came.
    saved = [path for step, path in saved_steps(runs[0] / "checkpoints").items() if step]
    saved = saved and saved[: open_model(saved[0]).settings.keep_checkpoints or None]
    if len(saved) < count:
        raise UserError(
            f"{runs[0]} has {len(saved)} recent checkpoints, not {count}. A run keeps --keep-checkpoints of them."
        )
    return saved[:count][::-1]


def _check_alike(first: Checkpoint, other: Checkpoint) -> None:
    found = differences(first.settings, other.settings).items()
    unlike = [f"{flag(name)} is {new}, not {old}" for name, (old, new) in found]
    unlike += ["vocabulary is different"] * (other.vocab.data != first.vocab.data)
    if unlike:
        raise UserError(f"{other.path} cannot be averaged with {first.path}: its {'; its '.join(unlike)}")


def average(models: Sequence[str | PathLike[str]], out: str | PathLike[str], last: int | None = None) -> Path:
    """Write the mean of some models, or of one run's `last` checkpoints, as a checkpoint with no optimizer state."""
    paths, out = [Path(model) for model in ([models] if isinstance(models, str | PathLike) else models)], Path(out)
    if not paths:
        raise UserError("give the checkpoints to average")
    refuse_taken(out)
    paths = paths if last is None else _last(paths, last)
    first = checkpoint = open_model(paths[0])
    sums = {name: weight.double() for name, weight in first.tensors(MODEL).items()}
    for checkpoint in map(open_model, paths[1:]):
        _check_alike(first, checkpoint)
        for name, weight in checkpoint.tensors(MODEL).items():
            sums[name] += weight
    means = {name: (total / len(paths)).float().contiguous() for name, total in sums.items()}
    Checkpoint(out.absolute(), checkpoint.settings, checkpoint.vocab, checkpoint.state).write(means, {})
    log.info(f"Wrote the mean of {len(paths)} to {out}: {', '.join(map(str, paths))}.")
    return out
