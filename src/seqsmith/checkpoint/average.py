"""The mean of several checkpoints' weights."""

from collections.abc import Iterator
from pathlib import Path

from seqsmith.checkpoint import MODEL, Checkpoint, saved_steps
from seqsmith.config import flag
from seqsmith.config.presets import differences
from seqsmith.config.schema import LoraSettings, OptimizerSettings
from seqsmith.utils import UserError


def last_checkpoints(run: Path, count: int) -> list[Path]:
    """Return a run's `count` most recent checkpoints, oldest first."""
    # A run also keeps its best checkpoint, however old, and a continued run keeps the model as it came.
    saved = [path for step, path in saved_steps(run / "checkpoints").items() if step]
    if saved:
        saved = saved[: Checkpoint.open(saved[0]).settings.keep_checkpoints or None]
    if len(saved) < count:
        raise UserError(f"{run} has {len(saved)} recent checkpoints, not {count}. A run keeps --keep-checkpoints many.")
    return saved[:count][::-1]


def write_mean(checkpoints: Iterator[Checkpoint], out: Path) -> None:
    """Write the mean of the weights, as a checkpoint without optimizer state. LoRA's adapters are merged first."""
    first = last = next(checkpoints)
    sums, count = {name: weight.double() for name, weight in first.tensors(MODEL).items()}, 1
    for last in checkpoints:
        unlike = [
            f"{flag(name)} is {new}, not {old}"
            for name, (old, new) in differences(first.settings, last.settings).items()
        ]
        if last.vocab.data != first.vocab.data:
            unlike.append("vocabulary is different")
        if unlike:
            raise UserError(f"{last.path} cannot be averaged with {first.path}: its {'; its '.join(unlike)}")
        for name, weight in last.tensors(MODEL).items():
            sums[name] += weight
        count += 1
    means = {name: (total / count).float().contiguous() for name, total in sums.items()}
    settings = last.settings
    if settings.lora.rank:  # The mean has no adapters, and their optimizer and rate would not suit its weights.
        settings = settings.model_copy(update={"lora": LoraSettings(), "optimizer": OptimizerSettings()})
    Checkpoint(out.absolute(), settings, last.vocab, last.state | {"base": {}}, original=last.original).write(means, {})
