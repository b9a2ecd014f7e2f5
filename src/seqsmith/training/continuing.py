"""What a new run takes from the model that it continues."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seqsmith.checkpoint import MODEL, TRAINING, Checkpoint, Tensors
from seqsmith.checkpoint.resize import resize_embeddings
from seqsmith.config import Flat, Settings, build, everything, flag, given
from seqsmith.config.presets import differences
from seqsmith.config.tasks import STACKS, is_paired, suits
from seqsmith.convert.loading import open_model
from seqsmith.data.dataset import Dataset, DatasetBuilder
from seqsmith.data.replay import ancestors_hashes, keep_previous, old_dataset, preparation_of
from seqsmith.data.sample import Hashes
from seqsmith.training.optim import schedule
from seqsmith.training.request import with_reading_defaults
from seqsmith.utils import UserError
from seqsmith.utils.files import verify
from seqsmith.vocab import Vocabulary, given_vocabulary

# By the start of a setting's name.
_ALWAYS = ("preset", "model.", "weight_smoothing", "noise.mask_")
_WITH_TASK = ("max_length", "unit", "overlong", "label_smoothing", "noise.", "decoding.", "validation.beam")
_WITH_OPTIMIZER = ("optimizer.name", "optimizer.betas", "optimizer.eps", "optimizer.clip")
# These answer to the corpus, or name files that are not part of the model.
_NEVER = (
    *("model.dropout", "decoding.length_ratio", "decoding.piece_length", "noise.dictionary"),
    *("schedule.dropout", "schedule.attention_", "schedule.ffn_", "schedule.factor", "schedule.offset", "schedule.end"),
)


def _run_of(checkpoint: Checkpoint) -> Path:
    """Return the run that a checkpoint is in. For a copy or a mean it is a run beside it that has the same data."""
    path, stores = checkpoint.path.resolve(), checkpoint.state.get("stores")
    beside = (
        path.parent.glob(f"*/tokens/{Path(stores[0]).name}") if stores and path.parent.name != "checkpoints" else ()
    )
    return min(beside, default=path).parent.parent


class Origin:
    def __init__(self, request: Settings) -> None:
        assert request.origin
        try:
            self.checkpoint = open_model(request.origin)
        except UserError:
            if not (request.origin.suffix == ".npz" and request.vocab.path):
                raise
            self.checkpoint = open_model(request.origin, given_vocabulary(request))  # it does not name its own
        self.run = _run_of(self.checkpoint)
        self.settings, self.vocab = self.checkpoint.settings_in(self.run), self.checkpoint.vocab

    @contextmanager
    def prepared(self, request: Settings, folder: Path) -> Iterator[tuple[DatasetBuilder, Dataset | None, Hashes]]:
        """Yield how the new corpus is prepared, the old data if it is at hand, and the hashes of what was trained on.

        The old validation set and the hashes are written to `folder`.
        """
        settings = with_reading_defaults(self.inherited(request))
        state = self.checkpoint.state if self.has_task_of(settings) else {}
        with old_dataset(self.run, self.settings, self.vocab, state) as old:
            seen = ancestors_hashes(old, self.run / "previous" if state else None, settings, self.vocab)
            keep_previous(old, seen, folder, settings, tokens=0)
            yield preparation_of(settings, folder, self.vocab), old, seen

    def has_task_of(self, settings: Settings) -> bool:
        return (self.settings.task, is_paired(self.settings)) == (settings.task, is_paired(settings))

    def inherited(self, request: Settings) -> Settings:
        """The request, over what the model brings."""
        old, wanted = everything(self.settings), given(request)
        task = wanted.setdefault("task", self.settings.task)
        self._check_shape(wanted, task)
        prefixes = _ALWAYS + _WITH_TASK * (task == self.settings.task)
        same_optimizer = wanted.get("optimizer.name") in (None, self.settings.optimizer.name)
        prefixes += _WITH_OPTIMIZER * same_optimizer
        if request.keep_schedule or "schedule" in request.reset:
            prefixes += ("optimizer.lr",) * same_optimizer + ("schedule.",) * ("schedule.name" not in wanted)
        kept = {name: old[name] for name in old if name.startswith(prefixes) and suits(name, task)}
        kept = {name: value for name, value in kept.items() if not name.startswith(_NEVER)}
        if request.keep_schedule:
            if "optimizer.lr" not in old:
                raise UserError(f"--keep-schedule: {request.origin} was imported, and has no schedule to keep")
            kept["schedule.offset"] = old.get("schedule.offset", 0) + self.checkpoint.state["step"]
        if task == self.settings.task and not request.validation.script:
            kept["validation.metrics"] = [name for name in old["validation.metrics"] if name != "script"] or None
        if task != self.settings.task == "denoising":
            kept["model.source_bos"] = True  # the encoder has never seen a source without it
        if request.noise.infilling is False:
            kept = {
                name: kept[name] for name in kept if not name.startswith(("noise.rate", "noise.span", "noise.mask"))
            }
        return build({name: value for name, value in kept.items() if value is not None} | wanted)

    def _check_shape(self, wanted: Flat, task: str) -> None:
        shape = self.settings.model
        if STACKS[task] != shape.stacks:
            raise UserError(f"--task {task} needs a model whose stacks are {STACKS[task]}; these are {shape.stacks}")
        changed = build(everything(self.settings) | wanted)
        presets = {"preset": (self.settings.preset or "none", changed.preset or "none")}
        for name, (old, new) in (differences(self.settings, changed) | presets).items():
            if old != new:
                raise UserError(f"{flag(name)} cannot change: the model's weights are for {old}")
        if odd := [
            name for name in wanted if name.startswith("model.init") and wanted[name] != getattr(shape, name[6:])
        ]:
            raise UserError(f"{flag(odd[0])} would have no effect, because the weights are the model's")

    def _no_moments(self, settings: Settings) -> str | None:
        """Why the moments are not kept, if they are not."""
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
        averaged = self.checkpoint.state.get("averaged", 0) if self._keeps_average(settings) else 0
        own = everything(self.settings)
        origin = {name: own[name] for name in ("task", "optimizer.name", "optimizer.lr") if name in own}
        return {"averaged": averaged, "validated": -1, "origin": origin}

    def tensors(self, settings: Settings, vocab: Vocabulary) -> list[Tensors]:
        """The weights and the training state to start from."""
        if (self.checkpoint.path / TRAINING).exists() and self.checkpoint.imported is None:
            verify(self.checkpoint.path, skip=(MODEL,))
        training = self.checkpoint.tensors(TRAINING)
        if self._no_moments(settings):
            training = {name: tensor for name, tensor in training.items() if name.startswith("raw/")}
        return resize_embeddings(self.vocab, vocab, self.checkpoint.tensors(MODEL), training)

    def plan(self, settings: Settings, vocab: Vocabulary, previous: bool) -> Iterator[str]:
        """What is kept and what is reset."""
        added, why = vocab.size - self.vocab.size, self._no_moments(settings)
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
            "weights": "kept" + f"; frozen: {', '.join(settings.freeze)}" * bool(settings.freeze),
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
