"""Everything that a run writes and says while it trains. Only the first process has one."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from torch import Tensor

from seqsmith.checkpoint import Checkpoint, Tensors
from seqsmith.config import Settings
from seqsmith.config.defaults import ENDLESS
from seqsmith.data.dataset import Dataset
from seqsmith.reporting.metrics import Metrics
from seqsmith.reporting.page import REPORT, SAMPLES, report
from seqsmith.training.callbacks import Callback
from seqsmith.training.optim.schedule import learning_rate
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.state import TrainingState
from seqsmith.training.validation import run_script
from seqsmith.utils import log
from seqsmith.utils.files import append_json_lines, write_atomic

_REPORT_SECONDS = 60


class Scribe:
    def __init__(
        self, run: RunFolder, settings: Settings, dataset: Dataset, state: TrainingState, observer: Callback
    ) -> None:
        self._run, self._settings, self._vocab, self._state = run, settings, dataset.vocab, state
        self._observer, self.metrics = observer, Metrics(run.path, state)
        files = dataset.audit["valid"]["corpora"] if dataset.valid else []
        self._valid_lines = [record.line for record in dataset.valid] if len(files) == 1 else []
        self._line_count = sum(file["read"] for file in files)
        self._reported = time.monotonic()
        observer.began(settings, dataset, state, self.metrics.history)

    def trained(self, pace: str) -> None:
        settings, state = self._settings, self._state
        loss, lr = state.interval_loss / state.interval_labels, learning_rate(settings, state.step)
        values = {"loss": loss, "lr": lr, "tokens": state.tokens, "seconds": state.seconds}
        values |= {"skipped": state.skipped, "grad_norm": state.grad_norm}
        self._observer.recorded(self.metrics.record("train", state.step, values), state)
        total = f"/{settings.steps}" * (settings.steps < ENDLESS)
        log.info(f"update {state.step}{total}: loss {loss:.3f}, lr {lr:.2e}, {pace}")
        self._report(always=False)

    def script_score(self, outputs: list[str]) -> dict[str, float]:
        """Writes the translations, if there are any, and gives them to the script, if there is one."""
        path, script = self._run.path / "valid.output", self._settings.validation.script
        if outputs and self._valid_lines:  # a script compares line by line, so a pair that was dropped keeps its line
            by_line = dict(zip(self._valid_lines, outputs, strict=True))
            outputs = [by_line.get(line, "") for line in range(1, self._line_count + 1)]
        if outputs:
            path = self._observer.translations(self._state) or self._run.file(path.name)
            write_atomic(path, "".join(f"{line}\n" for line in outputs))
        return {"script": run_script(script, path)} if script else {}

    def validated(self, by_set: dict[str, dict[str, Any]], shown: Iterable[dict[str, str]]) -> None:
        append_json_lines(self._run.file(SAMPLES), ({"step": self._state.step} | sample for sample in shown))
        state, names = self._state, dict.fromkeys(["loss", *self._settings.validation.metrics])
        for name, scores in by_set.items():
            self._observer.recorded(self.metrics.record("valid", state.step, {"set": name, **scores}), state)
            figures = ", ".join(f"{metric} {scores[metric]:.4g}" for metric in names if metric in scores)
            verdict = f"the best is still at {state.best_step}" if state.stalled else "new best"
            log.info(
                f"validation at {state.step}: {figures} ({verdict if name == 'valid' else 'on the previous data'})"
            )

    def save(self, weights: Tensors, training: Tensors, values: Iterator[Tensor]) -> None:
        state = self._state
        self.metrics.sync()
        checkpoint = Checkpoint(
            self._run.checkpoints / f"step-{state.step}", self._settings, self._vocab, asdict(state)
        )
        checkpoint.write(weights, training, values)
        self._run.tidy(state.best_step, self._settings.keep_checkpoints)
        self._observer.saved(checkpoint)
        self._report(always=state.step == self._settings.steps or state.validated == state.step)

    def _report(self, always: bool) -> None:
        if always or time.monotonic() > self._reported + _REPORT_SECONDS:
            report([self._run.path], self._run.file(REPORT))
            self._reported = time.monotonic()
