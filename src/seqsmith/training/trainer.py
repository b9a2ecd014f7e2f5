"""The training loop: update, log, validate, save."""

import time
from collections import deque
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from seqsmith.config.defaults import ENDLESS
from seqsmith.data.dataset import Loader
from seqsmith.distributed.strategies import full_tensor
from seqsmith.inference.model import TrainedModel
from seqsmith.training.logger import RunLogger
from seqsmith.training.plan import Plan
from seqsmith.training.signals import StopRequest
from seqsmith.training.step import MOST_EXCESS_LOSS, TrainStep
from seqsmith.training.validation import track_best, validation_scores
from seqsmith.utils import UserError, log
from seqsmith.utils.console import duration, progress_bar
from seqsmith.utils.errors import Diverged, Interrupted

Result = TypeVar("Result")

SAVE_SECONDS = 600  # the longest time between checkpoints


class Trainer:
    """Every process runs one, in lockstep. Only that of rank 0 has a logger."""

    def __init__(self, plan: Plan, train_step: TrainStep, logger: RunLogger | None) -> None:
        self._dataset, self._step, self._logger, self._group = plan.dataset, train_step, logger, train_step.group
        self._settings, self._state = settings, state = plan.settings, plan.state
        self._loader = Loader(plan.dataset, settings.batch_tokens, settings.seed, settings.batch_examples)
        self._stop = StopRequest(self._group)
        # A continued model is saved as it came. A new one has nothing worth saving yet.
        self._saved = (state.step, state.validated) if plan.resumed or not settings.origin else None
        self._saved_at = time.monotonic()
        # The speed and the time left are measured from here, because an earlier process may have had other hardware.
        self._began = time.perf_counter(), state.step, state.tokens, state.seconds

    @property
    def stopped_early(self) -> bool:
        return 0 < self._settings.validation.patience <= self._state.stalled

    def run(self) -> None:
        settings, state = self._settings, self._state
        with self._stop.listening(), progress_bar(settings.steps) as show:
            try:
                self._after_update(None)  # at the start of a continued run, or where the last process was cut short
                while state.step < settings.steps and not self.stopped_early:
                    self._stop.check()
                    seconds = self._update()
                    show(state.step, self._pace())
                    self._after_update(seconds)
            except Interrupted:
                self._save(interim=True)
                log.info(f"Stopped, and saved at update {state.step}. Run the same command again to resume.")
                raise

    def _on_rank_0(self, work: Callable[[RunLogger], Result]) -> Result:
        logger: Any = self._logger
        return self._group.broadcast(lambda: work(logger))

    def _due(self, every: int) -> bool:
        return self._state.step % every == 0 or self._state.step == self._settings.steps

    def _update(self) -> float:
        """Make one update, and return how many seconds it took."""
        settings, state, began = self._settings, self._state, time.perf_counter()
        batch = self._loader.load(state.step, state.cursor)
        state.cursor = batch.cursor
        self._step.update(batch.examples)
        if any(map(self._due, (settings.log_every, settings.valid_every, settings.save_every))):
            self._step.synchronize()
        state.seconds += (seconds := time.perf_counter() - began)
        return seconds

    def _pace(self) -> str:
        state, (clock, step, tokens, seconds) = self._state, self._began
        speed = f"{(state.tokens - tokens) / (state.seconds - seconds):,.0f} tokens/s"
        left = (time.perf_counter() - clock) / (state.step - step) * (self._settings.steps - state.step)
        return f"{speed}, {duration(left)} left" if self._settings.steps < ENDLESS else speed

    def _after_update(self, seconds: float | None) -> None:
        """Log, validate and save, as far as each is due. `seconds` is how long the update took, if there was one."""
        settings, state, dataset = self._settings, self._state, self._dataset
        try:
            # No labels have been counted if every update since the last record was skipped.
            if seconds is not None and self._due(settings.log_every) and state.interval_labels:
                self._log()
            # The next update will probably take as long as this one.
            overdue = time.monotonic() + (seconds or 0) > self._saved_at + SAVE_SECONDS
            if self._group.all_max(overdue):
                self._step.synchronize()  # The state may not know yet that the latest updates were skipped.
                if not state.skipped_streak:
                    self._save(interim=True)
            if (dataset.valid or dataset.previous) and state.validated < state.step and self._due(settings.valid_every):
                self._validate()
        except Exception as error:
            # A broken script or callback must not cost the updates since the last checkpoint. Saving takes every
            # process, and only a UserError is raised in all of them.
            if not isinstance(error, Diverged) and (isinstance(error, UserError) or self._group.size == 1):
                self._save(interim=True)
            raise
        finished = state.step == settings.steps or self.stopped_early
        # While updates are being skipped, a save could push the last healthy checkpoint out.
        if finished or state.best_step == state.step or (self._due(settings.save_every) and not state.skipped_streak):
            self._save()

    def _log(self) -> None:
        try:
            self._on_rank_0(lambda logger: logger.log_training(self._pace()))
        finally:
            self._state.interval_loss, self._state.interval_labels = 0.0, 0

    def _validate(self) -> None:
        settings, state, dataset, by_set = self._settings, self._state, self._dataset, {}
        with self._stop.interruptible():
            model = TrainedModel(self._step.for_inference(), dataset.vocab, settings)
            if dataset.valid:
                by_set["valid"], outputs = validation_scores(model, dataset.valid, self._group)
                if outputs:
                    by_set["valid"] |= self._on_rank_0(lambda logger: logger.write_translations(outputs))
            if dataset.previous:
                by_set["previous"], _ = validation_scores(model, dataset.previous, self._group)
        loss = next(iter(by_set.values()))["loss"]
        if state.step and not state.best_step and loss > MOST_EXCESS_LOSS * state.worst_loss > 0:
            raise Diverged(f"the validation loss is {loss:,.1f}, and at most {state.worst_loss:.1f} is normal")
        state.validated = state.step
        if dataset.valid:
            track_best(state, by_set["valid"], settings.validation.metrics[0])
        self._on_rank_0(lambda logger: logger.log_validation(by_set, model))

    def _save(self, interim: bool = False) -> None:
        """Save, unless this very state is saved. An interim checkpoint is one that an unbroken run may not have."""
        state = self._state
        if self._saved == (state.step, state.validated) and (interim or not state.interim):
            return
        self._step.synchronize()
        state.interim, weights, training = interim, self._step.weights, self._step.training_tensors
        values = (full_tensor(tensor) for tensor in chain(weights.values(), training.values()))

        def save() -> None:
            try:
                if self._logger:
                    self._logger.save(weights, training, (value.cpu() for value in values))
            finally:
                deque(values, maxlen=0)  # Every process helps to gather every tensor, even if writing has failed.

        self._group.all_gather(save)
        self._saved, self._saved_at = (state.step, state.validated), time.monotonic()
