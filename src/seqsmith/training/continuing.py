"""What a new run takes from the model that it continues."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqsmith.checkpoint import MODEL, TRAINING, Checkpoint, Files, Tensors
from seqsmith.checkpoint.resize import resize_embeddings
from seqsmith.config import Flat, Role, Settings, build, everything, fill_in, flag, given, select, updated
from seqsmith.config.defaults import REPLAY
from seqsmith.config.presets import differences
from seqsmith.config.values import tasks_of
from seqsmith.convert.hf.original import for_another_vocabulary
from seqsmith.convert.loading import open_model
from seqsmith.data.builder import DatasetBuilder, with_reading_defaults
from seqsmith.data.dataset import Dataset
from seqsmith.data.readers.corpus import with_unit_of_records
from seqsmith.data.replay import Previous, old_dataset, trained_hashes
from seqsmith.data.text_sample import example_hashes
from seqsmith.model.lora import TRAINED_ROWS, with_rows_merged
from seqsmith.tasks import is_paired, task_of
from seqsmith.tasks.seq2seq import SequenceToSequence
from seqsmith.training.lora import with_rows_to_train
from seqsmith.training.optim import schedule
from seqsmith.utils import UserError, log
from seqsmith.utils.files import verify
from seqsmith.vocab import Vocabulary, given_vocabulary

_MOST_REPLAYS = 4  # how often a partial copy of the old data may be repeated
_DEFAULTS_FOLLOW = ("task", "unit", "optimizer.name", "optimizer.lr", "lora.rank")  # of the model that is continued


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
        old, wanted = everything(self.settings), {"task": self._usual_task(request)} | given(request)
        wanted = given(with_unit_of_records(build(wanted)))
        same_task = wanted["task"] == self.settings.task
        unit = {"unit": self.settings.unit} if same_task else {}
        task = task_of(build({"model.stacks": self.settings.model.stacks} | unit | wanted))
        self._check_architecture(wanted, task.stacks)
        roles = Role.INHERITED | Role.WITH_TASK if same_task else Role.INHERITED
        same_lora = wanted.get("lora.rank", self.settings.lora.rank) == self.settings.lora.rank
        if not same_lora:  # Other weights are trained, which the old rates do not suit.
            old = {name: value for name, value in old.items() if not name.startswith("lora.")}
        if same_optimizer := same_lora and wanted.get("optimizer.name") in (None, self.settings.optimizer.name):
            roles |= Role.WITH_OPTIMIZER
        same_schedule = request.keep_schedule or "schedule" in request.reset
        if same_schedule and "schedule.name" not in wanted:
            roles |= Role.WITH_SCHEDULE
        kept = {name: value for name, value in select(old, roles).items() if wanted["task"] in tasks_of(name)}
        kept |= dict.fromkeys(task.from_corpus)
        if task.prompted != task_of(self.settings).prompted:  # Pairs are neither cut nor cleaned as plain text is.
            kept |= dict.fromkeys(("overlong", "clean"))
        # The peak rate belongs to the optimizer and to the schedule together.
        kept["optimizer.lr"] = old.get("optimizer.lr") if same_optimizer and same_schedule else None
        if request.keep_schedule:
            if "optimizer.lr" not in old:
                raise UserError(f"--keep-schedule: {request.origin} was imported, and has no schedule to keep")
            kept["schedule.offset"] = old.get("schedule.offset", 0) + self.checkpoint.state["step"]
        if same_task and not request.validation.script:
            kept["validation.metrics"] = [name for name in old["validation.metrics"] if name != "script"] or None
        if task.stacks != "decoder":
            before, after = (one.format_of(self.settings.model, self.vocab) for one in (task_of(self.settings), task))
            if before.source_prefix and not after.source_prefix:
                kept["model.source_bos"] = True  # The encoder has never seen a source without it.
        if request.noise.infilling is False:
            kept |= dict.fromkeys(("noise.rate", "noise.span", "noise.mask_token", "noise.mask_id"))
        return build(kept | wanted)

    def _usual_task(self, request: Settings) -> str:
        """Return the model's own task. A published model of many jobs, such as T5, translates if it gets languages."""
        named = (set(request.of_corpus(corpus).languages) for corpus in request.all_corpora)
        general = task_of(self.settings) is SequenceToSequence and self.settings.optimizer.lr is None
        return "translation" if general and any(len(pair) == 2 for pair in named) else self.settings.task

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
        if len(pairs := settings.model.language_pairs) == 1 and (settings.previous.train or settings.previous.valid):
            settings = fill_in(settings, {"previous.languages": pairs[0]})
        alike, previous = self._has_task_of(settings), Previous(run, settings)
        self._old = old_dataset(self._run, self.settings, self.vocab, self.checkpoint.state, scratch) if alike else None
        if self._old and settings.languages and not (pairs or settings.previous.languages):
            log.warning(
                f"the model does not know its languages, so its old data is taken to be {'-'.join(settings.languages)} "
                "too. If it is not, give --previous.languages."
            )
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
        if not self._trains_the_same(settings):
            return "other weights are trained"
        if not any(name.startswith("momentum/") for name in self.checkpoint.tensors(TRAINING)):
            return "the model has none"
        if (settings.optimizer.name == "muon") != (self.settings.optimizer.name == "muon"):
            return f"they were {self.settings.optimizer.name}'s"
        return None

    def _trains_the_same(self, settings: Settings) -> bool:
        """Return whether the new run trains the tensors that the old one did: all weights, or the same adapters."""
        old, new = ((one.lora.rank, one.lora.scale, set(one.lora.targets)) for one in (self.settings, settings))
        return old == new

    def _keeps_adapters(self, settings: Settings) -> bool:
        """Return whether the model's own LoRA adapters go on learning. Otherwise they are merged into its weights."""
        return bool(settings.lora.rank) and self._trains_the_same(settings)

    def _keeps_average(self, settings: Settings) -> bool:
        averaged = any(name.startswith("raw/") for name in self.checkpoint.tensors(TRAINING))
        return bool(settings.weight_smoothing) and averaged and self._trains_the_same(settings)

    @cached_property
    def weight_scale(self) -> float:
        """The root mean square of a typical matrix. It differs tenfold between published models."""
        weights = self.checkpoint.unmerged()
        names = sorted(
            name for name in weights if ".blocks." in name and name.endswith("weight") and weights[name].ndim == 2
        )
        sizes = [
            torch.linalg.vector_norm(weights[name][:256].float()) / weights[name][:256].numel() ** 0.5 for name in names
        ]
        return float(f"{np.median(sizes):.2g}")

    def _base(self, settings: Settings) -> dict[str, Any]:
        """Return what a LoRA run's checkpoints say of its frozen weights, but for their checksum."""
        if self._keeps_adapters(settings):
            return dict(self.checkpoint.state["base"])
        return {"published": bool(self.checkpoint.original and not self.checkpoint.state)} if settings.lora.rank else {}

    def release(self) -> None:
        """Free an imported model's weights, once training has its own copy."""
        if self.checkpoint.imported:
            self.checkpoint.imported.clear()

    def state(self, settings: Settings) -> dict[str, Any]:
        """Return the fields of the new run's training state that come from this model."""
        averaged = self.checkpoint.state.get("averaged", 0) if self._keeps_average(settings) else 0
        own = everything(self.settings)
        origin = {name: own[name] for name in _DEFAULTS_FOLLOW if name in own}
        start = {"averaged": averaged, "validated": -1, "base": self._base(settings)}
        return start | {"origin": origin, "weight_scale": self.weight_scale}

    def tensors(self, settings: Settings, vocab: Vocabulary) -> tuple[Tensors, Tensors]:
        """Return the weights and the training tensors to start from, resized for `vocab`."""
        if (self.checkpoint.path / TRAINING).exists() and self.checkpoint.imported is None:
            verify(self.checkpoint.path, skip=(MODEL,))
        training = self.checkpoint.tensors(TRAINING)
        if self._why_no_moments(settings):
            training = {name: tensor for name, tensor in training.items() if name.startswith("raw/")}
        if not self._trains_the_same(settings):
            training = {}
        elif vocab.data != self.vocab.data:
            training = {name: tensor for name, tensor in training.items() if TRAINED_ROWS not in name}
        old = self.checkpoint.unmerged() if self._keeps_adapters(settings) else self.checkpoint.tensors(MODEL)
        weights, training = resize_embeddings(self.vocab, vocab, with_rows_merged(old), training)
        if settings.lora.rank:
            # The row of an end token that the model has never written is often untrained, and adapters cannot reach it.
            stop = task_of(settings).format_of(settings.model, vocab).stop
            known = task_of(self.settings).format_of(self.settings.model, self.vocab).stops
            first = 0 if "embeddings" in settings.lora.targets else None if stop in known else stop
            weights = with_rows_to_train(weights, old, first)
        return weights, training

    def original(self, vocab: Vocabulary) -> Files:
        """Return what the new run's checkpoints carry of a model that was imported."""
        files = self.checkpoint.original
        return files if vocab.pieces[: self.vocab.size] == self.vocab.pieces else for_another_vocabulary(files)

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
        weights = "kept, with the adapters merged in" if self.settings.lora.rank else "kept"
        if self._keeps_adapters(settings):
            weights = "kept; its adapters go on learning (--lora.rank 0 would train all weights)"
        elif settings.lora.rank:
            weights += f"; only new adapters of rank {settings.lora.rank} learn"
        rows = {
            "weights": f"{weights}; frozen: {', '.join(settings.freeze)}" if settings.freeze else weights,
            "vocabulary": words,
            "averaged weights": average,
            "moments": f"reset ({why})" if why else f"kept ({settings.optimizer.name})",
            "schedule": f"{rate}: {schedule.describe(settings, 1)}",
            "best score": "reset",
            "patience": "reset",
            "replay": f"{settings.replay:.0%} of the tokens come from the old corpus" if settings.replay else "none",
            "old validation": "tracked as `previous`" if previous else "none",
        }
        if (pairs := settings.model.language_pairs) != (before := self.settings.model.language_pairs):
            rows["languages"] = ", ".join("-".join(pair) + ("" if pair in before else " (new)") for pair in pairs)
        yield f"Continuing {self.checkpoint.path.resolve()}:"
        yield from (f"  {name:<18}{text}" for name, text in rows.items())
