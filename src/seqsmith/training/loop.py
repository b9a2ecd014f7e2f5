"""The training loop: update, record, validate, save."""

import time
from dataclasses import asdict

from seqsmith.checkpoint import Checkpoint
from seqsmith.console import duration, log, progress_bar
from seqsmith.corpus.dataset import Dataset, Loader
from seqsmith.errors import Interrupted, UserError
from seqsmith.trained import TrainedModel
from seqsmith.training.learner import Learner
from seqsmith.training.metrics import Metrics
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.schedule import learning_rate
from seqsmith.training.signals import StopRequest
from seqsmith.training.validation import track_best, validate


class Loop:
    def __init__(self, run: RunFolder, dataset: Dataset, learner: Learner) -> None:
        self._run, self._dataset, self._learner = run, dataset, learner
        self._settings, self._state = settings, state = learner.settings, learner.state
        self._loader = Loader(dataset, settings.batch_tokens, settings.seed)
        self._metrics = Metrics(run.path, state)
        self._stop = StopRequest()
        self._saved = state.step, state.validated
        # Speed and time left come from this process alone: an earlier one may have had other hardware.
        self._began = time.perf_counter(), state.step, state.tokens, state.seconds

    @property
    def stopped_early(self) -> bool:
        return 0 < self._settings.validation.patience <= self._state.stalled

    def run(self) -> None:
        settings, state = self._settings, self._state
        with self._stop.listening(), progress_bar(settings.steps) as show:
            try:
                self._validate_and_save()  # in case the last process ended between an update and its validation
                while state.step < settings.steps and not self.stopped_early:
                    self._stop.check()
                    self._update()
                    show(state.step, self._pace())
                    if self._due(settings.log_every):
                        self._record()
                    self._validate_and_save()
            except Interrupted:
                self._save()
                log.info(f"Stopped, and saved at update {state.step}. Run the same command again to resume.")
                raise

    def _due(self, every: int) -> bool:
        return self._state.step % every == 0 or self._state.step == self._settings.steps

    def _update(self) -> None:
        began = time.perf_counter()
        _, examples, self._state.cursor = self._loader.load(self._state.step, self._state.cursor)
        self._learner.update(examples)
        self._state.seconds += time.perf_counter() - began

    def _pace(self) -> str:
        state, (clock, step, tokens, seconds) = self._state, self._began
        left = (time.perf_counter() - clock) / (state.step - step) * (self._settings.steps - state.step)
        return f"{(state.tokens - tokens) / (state.seconds - seconds):,.0f} tokens/s, {duration(left)} left"

    def _record(self) -> None:
        state = self._state
        if not state.interval_labels:  # every update since the last record was skipped
            return
        loss, lr = state.interval_loss / state.interval_labels, learning_rate(self._settings, state.step)
        state.interval_loss, state.interval_labels = 0.0, 0
        values = {
            "loss": loss,
            "lr": lr,
            "tokens": state.tokens,
            "seconds": state.seconds,
            "skipped": state.skipped,
        }
        self._metrics.record("train", state.step, values)
        log.info(f"update {state.step}/{self._settings.steps}: loss {loss:.3f}, lr {lr:.2e}, {self._pace()}")

    def _validate_and_save(self) -> None:
        settings, state = self._settings, self._state
        if self._dataset.valid and state.validated < state.step and self._due(settings.valid_every):
            try:
                self._validate()
            except (UserError, RuntimeError, MemoryError):
                self._save()  # a broken script must not cost the updates since the last checkpoint
                raise
        finished = state.step == settings.steps or self.stopped_early
        # While updates are being skipped, a save could push the last healthy checkpoint out.
        if finished or state.best_step == state.step or (self._due(settings.save_every) and not state.skipped_streak):
            self._save()

    def _validate(self) -> None:
        settings, state, learner = self._settings, self._state, self._learner
        with self._stop.interruptible():
            model = TrainedModel(learner.model.frozen(weights=learner.weights), self._dataset.vocab, settings)
            scores = validate(model, self._dataset.valid, self._run.path / "valid.output")
        self._metrics.record("valid", state.step, {"set": "valid", **scores})
        track_best(state, scores, settings.validation.metrics[0])
        shown = ", ".join(
            f"{name} {scores[name]:.4g}" for name in dict.fromkeys(["loss", *settings.validation.metrics])
        )
        verdict = f"the best is still at {state.best_step}" if state.stalled else "new best"
        log.info(f"validation at {state.step}: {shown} ({verdict})")

    def _save(self) -> None:
        state, learner = self._state, self._learner
        if self._saved == (state.step, state.validated):
            return
        self._metrics.sync()
        path = self._run.checkpoints / f"step-{state.step}"
        checkpoint = Checkpoint(path, self._settings, self._dataset.vocab, asdict(state))
        checkpoint.write(learner.weights, learner.training_tensors)
        self._saved = state.step, state.validated
        self._run.tidy(state.best_step, self._settings.keep_checkpoints)
