"""The training loop: update, record, validate, save."""

import time
from collections import deque
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from seqsmith.config.defaults import ENDLESS
from seqsmith.data.dataset import Dataset, Loader
from seqsmith.distributed.strategies import whole
from seqsmith.inference.model import TrainedModel
from seqsmith.training.logger import Scribe
from seqsmith.training.samples import samples
from seqsmith.training.signals import StopRequest
from seqsmith.training.step import MOST_EXCESS_LOSS, TrainStep
from seqsmith.training.validation import track_best, validate
from seqsmith.utils import UserError, log
from seqsmith.utils.console import duration, progress_bar
from seqsmith.utils.errors import Diverged, Interrupted

Result = TypeVar("Result")

SAVE_SECONDS = 600  # at most, between checkpoints


class Trainer:
    """Every process runs it, in step. The first has the scribe."""

    def __init__(self, dataset: Dataset, learner: TrainStep, scribe: Scribe | None, resumed: bool) -> None:
        self._dataset, self._learner, self._scribe, self._group = dataset, learner, scribe, learner.group
        self._settings, self._state = settings, state = learner.settings, learner.state
        self._loader = Loader(dataset, settings.batch_tokens, settings.seed, settings.batch_examples)
        self._stop = StopRequest(learner.group)
        self._saved = (state.step, state.validated) if resumed or not settings.origin else None
        # Speed and time left come from this process alone: an earlier one may have had other hardware.
        self._began = time.perf_counter(), state.step, state.tokens, state.seconds
        self._saved_at = time.monotonic()

    @property
    def stopped_early(self) -> bool:
        return 0 < self._settings.validation.patience <= self._state.stalled

    def run(self) -> None:
        settings, state = self._settings, self._state
        with self._stop.listening(), progress_bar(settings.steps) as show:
            try:
                self._validate_and_save()  # at the start of a continued run, or where the last process was cut short
                while state.step < settings.steps and not self.stopped_early:
                    self._stop.check()
                    began = time.monotonic()
                    self._update()
                    show(state.step, self._pace())
                    if self._due(settings.log_every):
                        self._record()
                    # The next update will probably take as long as this one.
                    if self._group.largest(2 * time.monotonic() - began > self._saved_at + SAVE_SECONDS):
                        self._learner.synchronize()
                        if not state.skipped_streak:
                            self._save(interim=True)
                    self._validate_and_save()
            except Interrupted:
                self._learner.synchronize()
                self._save(interim=True)
                log.info(f"Stopped, and saved at update {state.step}. Run the same command again to resume.")
                raise

    def _write(self, work: Callable[[Scribe], Result]) -> Result:
        scribe: Any = self._scribe
        return self._group.broadcast(lambda: work(scribe))

    def _due(self, every: int) -> bool:
        return self._state.step % every == 0 or self._state.step == self._settings.steps

    def _update(self) -> None:
        settings, began = self._settings, time.perf_counter()
        _, examples, self._state.cursor = self._loader.load(self._state.step, self._state.cursor)
        self._learner.update(examples)
        if any(map(self._due, (settings.log_every, settings.valid_every, settings.save_every))):
            self._learner.synchronize()
        self._state.seconds += time.perf_counter() - began

    def _pace(self) -> str:
        state, (clock, step, tokens, seconds) = self._state, self._began
        left = (time.perf_counter() - clock) / (state.step - step) * (self._settings.steps - state.step)
        ending = f", {duration(left)} left" * (self._settings.steps < ENDLESS)
        return f"{(state.tokens - tokens) / (state.seconds - seconds):,.0f} tokens/s{ending}"

    def _record(self) -> None:
        if self._state.interval_labels:  # or every update since the last record was skipped
            self._write(lambda scribe: scribe.trained(self._pace()))
            self._state.interval_loss, self._state.interval_labels = 0.0, 0

    def _validate_and_save(self) -> None:
        settings, state, dataset = self._settings, self._state, self._dataset
        if (dataset.valid or dataset.previous) and state.validated < state.step and self._due(settings.valid_every):
            try:
                self._validate()
            except (UserError, RuntimeError, MemoryError) as error:
                # A broken script must not cost the updates since the last checkpoint.
                shared = isinstance(error, UserError) or self._group.size == 1  # all the processes see it
                if shared and not isinstance(error, Diverged):
                    self._save(interim=True)
                raise
        finished = state.step == settings.steps or self.stopped_early
        # While updates are being skipped, a save could push the last healthy checkpoint out.
        if finished or state.best_step == state.step or (self._due(settings.save_every) and not state.skipped_streak):
            self._save()

    def _validate(self) -> None:
        settings, state, dataset, by_set = self._settings, self._state, self._dataset, {}
        with self._stop.interruptible():
            model = TrainedModel(self._learner.for_inference(), dataset.vocab, settings)
            if dataset.valid:
                scores, outputs = validate(model, dataset.valid, self._group)
                by_set["valid"] = scores | self._write(lambda scribe: scribe.script_score(outputs))
            if dataset.previous:
                by_set["previous"], _ = validate(model, dataset.previous, self._group)
        loss = next(iter(by_set.values()))["loss"]
        if state.step and not state.best_step and loss > MOST_EXCESS_LOSS * state.worst_loss > 0:
            raise Diverged(f"the validation loss is {loss:,.1f}, and at most {state.worst_loss:.1f} is normal")
        state.validated = state.step
        if dataset.valid:
            track_best(state, by_set["valid"], settings.validation.metrics[0])
        self._write(lambda scribe: scribe.validated(by_set, samples(model, dataset.valid)))

    def _save(self, interim: bool = False) -> None:
        """Save, unless this very state is saved. An interim checkpoint is one that an unbroken run may not have."""
        state, learner = self._state, self._learner
        if self._saved != (state.step, state.validated) or (state.interim and not interim):
            state.interim = interim
            weights, training = learner.weights, learner.training_tensors
            values = (whole(tensor) for tensor in chain(weights.values(), training.values()))

            def save() -> None:
                try:
                    if self._scribe:
                        self._scribe.save(weights, training, (value.cpu() for value in values))
                finally:
                    deque(values, 0)  # every process takes part in gathering each tensor, whatever befalls the file

            self._group.all_gather(save)
            self._saved, self._saved_at = (state.step, state.validated), time.monotonic()
