"""What a new run takes from the model that it continues."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from seqsmith.checkpoint import MODEL, TRAINING, Checkpoint, Tensors
from seqsmith.checkpoint.resize import resize_embeddings
from seqsmith.config import Flat, Role, Settings, build, everything, fill_in, flag, given, select, updated
from seqsmith.config.defaults import REPLAY
from seqsmith.config.presets import differences
from seqsmith.config.values import tasks_of
from seqsmith.convert.loading import open_model
from seqsmith.data.builder import DatasetBuilder, with_reading_defaults
from seqsmith.data.dataset import Dataset
from seqsmith.data.replay import Previous, old_dataset, trained_hashes
from seqsmith.data.text_sample import example_hashes
from seqsmith.tasks import is_paired, task_of
from seqsmith.training.optim import schedule
from seqsmith.utils import UserError, log
from seqsmith.utils.files import verify
from seqsmith.vocab import Vocabulary, given_vocabulary

_MOST_REPLAYS = 4  # how often a partial copy of the old data may be repeated


def _run_of(checkpoint: Checkpoint) -> Path:
    """Return the run that a checkpoint is in. For a copy or a mean it is a run beside it that has the same data."""
    path, stores = checkpoint.path.resolve(), checkpoint.state.get("stores")
    beside = (
        path.parent.glob(f"*/tokens/{Path(stores[0]).name}") if stores and path.parent.name != "checkpoints" else ()
    )
    return min(beside, default=path).parent.parent


class Origin:
    """The model that a run continues."""

    def __init__(self, request: Settings) -> None:
        assert request.origin
        try:
            self.checkpoint = open_model(request.origin)
        except UserError:
            if not (request.origin.suffix == ".npz" and request.vocab.path):
                raise
            # A Marian model need not name its vocabulary.
            self.checkpoint = open_model(request.origin, given_vocabulary(request))
        self._run = _run_of(self.checkpoint)
        self.settings, self.vocab = self.checkpoint.settings_in(self._run), self.checkpoint.vocab
        self._old: Dataset | None = None
        self._seen = example_hashes([])

    def inherited(self, request: Settings) -> Settings:
        """Return the request, with the model's own settings where it inherits them and gives none."""
        old, wanted = everything(self.settings), {"task": self.settings.task} | given(request)
        task, same_task = task_of(build(wanted)), wanted["task"] == self.settings.task
        self._check_architecture(wanted, task.stacks)
        roles = Role.INHERITED | Role.WITH_TASK if same_task else Role.INHERITED
        if same_optimizer := wanted.get("optimizer.name") in (None, self.settings.optimizer.name):
            roles |= Role.WITH_OPTIMIZER
        same_schedule = request.keep_schedule or "schedule" in request.reset
        if same_schedule and "schedule.name" not in wanted:
            roles |= Role.WITH_SCHEDULE
        kept = {name: value for name, value in select(old, roles).items() if wanted["task"] in tasks_of(name)}
        # The peak rate belongs to the optimizer and to the schedule together.
        kept["optimizer.lr"] = old.get("optimizer.lr") if same_optimizer and same_schedule else None
        if request.keep_schedule:
            if "optimizer.lr" not in old:
                raise UserError(f"--keep-schedule: {request.origin} was imported, and has no schedule to keep")
            kept["schedule.offset"] = old.get("schedule.offset", 0) + self.checkpoint.state["step"]
        if same_task and not request.validation.script:
            kept["validation.metrics"] = [name for name in old["validation.metrics"] if name != "script"] or None
        before, after = (one.format_of(self.settings.model, self.vocab) for one in (task_of(self.settings), task))
        if before.source_prefix and not after.source_prefix:
            kept["model.source_bos"] = True  # The encoder has never seen a source without it.
        if request.noise.infilling is False:
            kept |= dict.fromkeys(("noise.rate", "noise.span", "noise.mask_token", "noise.mask_id"))
        return build(kept | wanted)

    def _check_architecture(self, wanted: Flat, stacks: str) -> None:
        own, changed = self.settings, updated(self.settings, wanted)
        if stacks != own.model.stacks:
            raise UserError(
                f"--task {wanted['task']} needs a model whose stacks are {stacks}; these are {own.model.stacks}"
            )
        for name, (old, new) in (differences(own, changed) | {"preset": (own.preset, changed.preset)}).items():
            if old != new:
                raise UserError(f"{flag(name)} cannot change: the model's weights are for {old or 'none'}")
        for name in ("model.init", "model.init_std"):
            if name in wanted and wanted[name] != given(own).get(name):
                raise UserError(f"{flag(name)} would have no effect, because the weights are the model's")

    def _has_task_of(self, settings: Settings) -> bool:
        return (self.settings.task, is_paired(self.settings)) == (settings.task, is_paired(settings))

    def builder(self, request: Settings, run: Path, scratch: Path) -> DatasetBuilder:
        """Find the old data, and return the builder of the new corpus. `scratch` must last until `copy_old_data`."""
        settings = with_reading_defaults(self.inherited(request))
        alike, previous = self._has_task_of(settings), Previous(run, settings)
        self._old = old_dataset(self._run, self.settings, self.vocab, self.checkpoint.state, scratch) if alike else None
        named = previous.texts("train", self.vocab) if settings.previous.train else ()
        self._seen = trained_hashes(self._old, self._run if alike and self.checkpoint.state else None, named)
        previous.write(self._old, self._seen, tokens=0)
        return previous.builder(self.vocab)

    def with_replay(self, settings: Settings) -> Settings:
        """Choose the share of old data, which depends on whether any is at hand."""
        if self._old or settings.previous.train:
            return fill_in(settings, {"replay": REPLAY})
        alike = self._has_task_of(settings)
        gone = "the model's old data is not at hand" if alike else "the model's old data is for another task"
        if settings.replay:
            raise UserError(f"--replay {settings.replay}: {gone}. Name what to replay with --previous.train.")
        if alike and "replay" not in given(settings):
            log.warning(
                f"{gone}, so nothing is replayed, and the model may forget it. "
                "Name it with --previous.train and --previous.valid."
            )
        return fill_in(settings, {"replay": 0.0})

    def copy_old_data(self, settings: Settings, run: Path, steps: int) -> int | None:
        """Copy enough old data for `steps` updates. If that is only a part of it, return the most updates it allows."""
        old, tokens = self._old, settings.replay * steps * settings.batch_tokens
        Previous(run, settings).write(old, self._seen, tokens)
        if (
            old
            and tokens
            and not settings.previous.train
            and tokens < old.store.last_lengths(np.arange(len(old.store))).sum()
        ):
            return _MOST_REPLAYS * steps
        return None

    def _why_no_moments(self, settings: Settings) -> str | None:
        """Return why the optimizer's moments are not kept, or None if they are."""
        if "optimizer" in settings.reset:
            return "--reset optimizer"
        if not any(name.startswith("momentum/") for name in self.checkpoint.tensors(TRAINING)):
            return "the model has none"
        if (settings.optimizer.name == "muon") != (self.settings.optimizer.name == "muon"):
            return f"they were {self.settings.optimizer.name}'s"
        return None

    def _keeps_average(self, settings: Settings) -> bool:
        return bool(settings.weight_smoothing) and "raw/embedding" in self.checkpoint.tensors(TRAINING)

    def state(self, settings: Settings) -> dict[str, Any]:
        """Return the fields of the new run's training state that come from this model."""
        averaged = self.checkpoint.state.get("averaged", 0) if self._keeps_average(settings) else 0
        own = everything(self.settings)
        origin = {name: own[name] for name in ("task", "optimizer.name", "optimizer.lr") if name in own}
        return {"averaged": averaged, "validated": -1, "origin": origin}

    def tensors(self, settings: Settings, vocab: Vocabulary) -> tuple[Tensors, Tensors]:
        """Return the weights and the training tensors to start from, resized for `vocab`."""
        if (self.checkpoint.path / TRAINING).exists() and self.checkpoint.imported is None:
            verify(self.checkpoint.path, skip=(MODEL,))
        training = self.checkpoint.tensors(TRAINING)
        if self._why_no_moments(settings):
            training = {name: tensor for name, tensor in training.items() if name.startswith("raw/")}
        weights, training = resize_embeddings(self.vocab, vocab, self.checkpoint.tensors(MODEL), training)
        return weights, training

    def describe(self, settings: Settings, vocab: Vocabulary, previous: bool) -> Iterator[str]:
        """Yield lines that say what is kept and what is reset."""
        added, why = vocab.size - self.vocab.size, self._why_no_moments(settings)
        if vocab.data == self.vocab.data:
            words = f"kept: {vocab.size:,} entries"
        elif vocab.pieces[: self.vocab.size] == self.vocab.pieces:
            words = f"grown by {added:,} to {vocab.size:,} entries; new rows start from the pieces that spelt them"
        else:
            words = f"replaced: {vocab.size:,} entries, whose rows are carried over by token"
        if self._keeps_average(settings):
            average = "kept"
        elif settings.weight_smoothing:
            average = "started from the weights"
        else:
            average = "dropped, after giving the weights" if self.settings.weight_smoothing else "none"
        known = "schedule" in settings.reset and self.settings.optimizer.lr
        rate = "reset to its start" if known else "new"
        if settings.keep_schedule:
            rate = f"kept, from {schedule.learning_rate(self.settings, self.checkpoint.state['step']):.3g}"
        rows = {
            "weights": f"kept; frozen: {', '.join(settings.freeze)}" if settings.freeze else "kept",
            "vocabulary": words,
            "averaged weights": average,
            "moments": f"reset ({why})" if why else f"kept ({settings.optimizer.name})",
            "schedule": f"{rate}: {schedule.describe(settings, 1)}",
            "best score": "reset",
            "patience": "reset",
            "replay": f"{settings.replay:.0%} of the tokens come from the old corpus" if settings.replay else "none",
            "old validation": "tracked as `previous`" if previous else "none",
        }
        yield f"Continuing {self.checkpoint.path.resolve()}:"
        yield from (f"  {name:<18}{text}" for name, text in rows.items())
