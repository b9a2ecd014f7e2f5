"""Everything that a run writes and says while it trains. Only rank 0 has a logger."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain, groupby
from typing import Any

from torch import Tensor

from seqsmith.checkpoint import Checkpoint, Files, Tensors
from seqsmith.config.defaults import ENDLESS
from seqsmith.inference.model import TrainedModel
from seqsmith.reporting.metrics import MetricsLog, scalars
from seqsmith.reporting.page import REPORT, SAMPLES, report
from seqsmith.training.callbacks import Callback, Run
from seqsmith.training.optim.schedule import learning_rate
from seqsmith.training.plan import Plan
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.validation import run_script
from seqsmith.utils import log
from seqsmith.utils.files import append_json_lines, write_atomic

_REPORT_SECONDS = 60


class RunLogger:
    def __init__(self, folder: RunFolder, plan: Plan, callbacks: Sequence[Callback], original: Files) -> None:
        self._folder, self._callbacks, self._original = folder, callbacks, original
        self._metrics = MetricsLog(folder.path, plan.state.step, plan.state.validated)
        self.run = Run(plan.settings, plan.dataset, plan.state, self._metrics.history)
        self._reported = time.monotonic()

    def notify(self, event: str, *arguments: object) -> None:
        """Call the method named `event` of each callback."""
        for callback in self._callbacks:
            getattr(callback, event)(self.run, *arguments)

    def close(self) -> None:
        self._metrics.close()

    def log_training(self, pace: str) -> None:
        settings, state = self.run.settings, self.run.state
        loss, lr = state.interval_loss / state.interval_labels, learning_rate(settings, state.step)
        values = {"loss": loss, "lr": lr, "tokens": state.tokens, "seconds": state.seconds}
        values |= {"skipped": state.skipped, "grad_norm": state.grad_norm}
        progress = f"{state.step}/{settings.steps}" if settings.steps < ENDLESS else state.step
        log.info(f"update {progress}: loss {loss:.3f}, lr {lr:.2e}, {pace}")
        self.notify("on_metrics", scalars(self._metrics.record("train", state.step, values)))
        self._report(always=False)

    def write_translations(self, outputs: list[str]) -> dict[str, float]:
        """Write the validation's translations, and return the score that the script gives them, if there is one."""
        dataset, script = self.run.dataset, self.run.settings.validation.script
        if len(files := dataset.audit["valid"]["corpora"]) == 1:
            # A script compares line by line, so a pair that was dropped keeps its line.
            by_line = {record.line: output for record, output in zip(dataset.valid, outputs, strict=True)}
            outputs = [by_line.get(line, "") for line in range(1, files[0]["read"] + 1)]
        chosen = (callback.translations_path(self.run) for callback in self._callbacks)
        path = next(filter(None, chosen), None) or self._folder.file("valid.output")
        write_atomic(path, "".join(f"{line}\n" for line in outputs))
        return {"script": run_script(script, path)} if script else {}

    def log_validation(self, by_set: dict[str, dict[str, Any]], model: TrainedModel) -> None:
        state, valid = self.run.state, self.run.dataset.valid
        shown = groupby(valid[len(valid) // 6 :: max(1, len(valid) // 3)][:3], key=lambda record: record.languages)
        samples = chain.from_iterable(
            model.task.samples(model.between(*languages), [record.texts for record in records])
            for languages, records in shown
        )
        rows = (dict(zip(("step", "input", "reference", "output"), (state.step, *one), strict=True)) for one in samples)
        append_json_lines(self._folder.file(SAMPLES), rows)
        names = dict.fromkeys(["loss", *self.run.settings.validation.metrics])
        verdict = f"the best is still at {state.best_step}" if state.stalled else "new best"
        for name, scores in by_set.items():
            remark = verdict if name == "valid" else "on the previous data"
            log.info(f"validation at {state.step}: {_figures(scores, names)} ({remark})")
            for pair in (key.removesuffix("/loss") for key in scores if key.endswith("/loss")):
                log.info(f"  {pair}: {_figures(scores, names, f'{pair}/')}")
        for name, scores in by_set.items():
            self.notify("on_metrics", scalars(self._metrics.record("valid", state.step, {"set": name, **scores})))

    def save(self, weights: Tensors, training: Tensors, values: Iterator[Tensor]) -> None:
        settings, state = self.run.settings, self.run.state
        self._metrics.sync()
        path = self._folder.checkpoints / f"step-{state.step}"
        checkpoint = Checkpoint(path, settings, self.run.dataset.vocab, asdict(state), original=self._original)
        checkpoint.write(weights, training, values)
        self._folder.tidy(state.best_step, settings.keep_checkpoints)
        self.notify("on_save", path)
        self._report(always=state.step in (settings.steps, state.validated))

    def _report(self, always: bool) -> None:
        if always or time.monotonic() > self._reported + _REPORT_SECONDS:
            report([self._folder.path], self._folder.file(REPORT))
            self._reported = time.monotonic()


def _figures(scores: dict[str, Any], names: Iterable[str], prefix: str = "") -> str:
    return ", ".join(f"{name} {scores[prefix + name]:.4g}" for name in names if prefix + name in scores)
