"""Writes the files that Marian's scripts read: its models, its decoder options and its two logs."""

import hashlib
import time
from pathlib import Path

from seqsmith.checkpoint import Checkpoint
from seqsmith.compat.flags import Flags
from seqsmith.compat.runs import CompatCallback
from seqsmith.config.loading import yaml_text
from seqsmith.convert.loading import as_portable
from seqsmith.convert.marian.npz import npz_bytes, write_decoder_options
from seqsmith.evaluation.metrics import LOWER_IS_BETTER
from seqsmith.training.callbacks import Run
from seqsmith.training.optim.schedule import learning_rate
from seqsmith.utils.files import make_folder, os_errors, sha256, write_atomic

# Marian's metrics, with ours that rise and fall with them.
METRICS = {
    **dict.fromkeys(("cross-entropy", "ce-mean", "ce-sum", "ce-mean-words"), "loss"),
    **dict.fromkeys(("bleu", "bleu-detok"), "bleu"),
    "perplexity": "perplexity",
    "chrf": "chrf",
}


def our_metric(name: str, flags: Flags) -> str | None:
    return ("script" if flags["valid-script-path"] else "bleu") if name == "translation" else METRICS.get(name)


def options_text(flags: Flags) -> str:
    """Return the flags as a file for -c, without those that Marian itself does not have."""
    left_out = ("encoding", "clean", "dump-config", "relative-paths")
    return yaml_text({name: value for name, value in flags.items() if value is not None and name not in left_out})


def keep_aside(model: Path) -> Path:
    """Copy a model that this run did not write and is about to replace, and return the copy."""
    write_atomic(aside := model.with_suffix(f".orig-{sha256(model)[:8]}.npz"), model.read_bytes())
    return aside


def _updates(run: Run) -> int:
    """Return the updates so far, with those that Marian itself made before this run."""
    return run.step + (run.settings.schedule.offset or 0) + 1


def _place(run: Run) -> tuple[int, int]:
    """Return the epoch, and how many sentences of it have been seen."""
    epochs, sentences = divmod(max(0, sum(run.state.cursor) - 1), run.dataset.facts.examples)
    return epochs + 1, sentences + 1


class Outputs(CompatCallback):
    def __init__(self, flags: Flags) -> None:
        self.flags, self._model = flags, Path(flags["model"])

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        targets = run.dataset.vocab.encode([record.texts[1] for record in run.dataset.valid])
        labels = sum(len(target) + 1 for target in targets)
        per_sentence = labels / max(1, len(targets))
        self._scales = {"cross-entropy": per_sentence, "ce-mean": per_sentence, "ce-sum": labels}  # of our mean loss
        for path in filter(None, map(self.flags.get, ("log", "valid-log", "valid-translation-output"))):
            make_folder(Path(path).parent)
        write_atomic(Path(f"{self._model}.yml"), options_text(self.flags))

    def _log(self, line: str, *files: str) -> None:
        for path in filter(None, map(self.flags.get, files)):
            with os_errors("write", path), Path(path).open("a", encoding="utf-8", newline="\n") as file:
                file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {line}\n")

    def _standing(self, run: Run, metric: str) -> tuple[float, float, int]:
        """Return a metric's last score, its best, and how many validations ago the best was."""
        ours, scale = our_metric(metric, self.flags), self._scales.get(metric, 1)
        scores = [one[str(ours)] * scale for one in run.history if one.get("set") == "valid" and one["step"]]
        best = min(scores) if ours in LOWER_IS_BETTER else max(scores)
        return scores[-1], best, len(scores) - 1 - scores.index(best)

    def on_metrics(self, run: Run, metrics: dict[str, float]) -> None:
        (epoch, sentences), state = _place(run), run.state
        where = f"Ep. {epoch} : Up. {_updates(run)}"
        if "valid/loss" in metrics and run.step:
            for metric in self.flags["valid-metrics"]:
                score, best, stalled = self._standing(run, metric)
                verdict = f"stalled {stalled} times (last best: {best:.6g})" if stalled else "new best"
                self._log(f"[valid] {where} : {metric} : {score:.6g} : {verdict}", "log", "valid-log")
        elif "train/loss" in metrics:
            earlier = [one for one in run.history[:-1] if one["kind"] == "train"]
            seconds, labels = state.seconds - (earlier[-1]["seconds"] if earlier else 0), state.interval_labels
            line = f"{where} : Sen. {sentences:,} : Cost {metrics['train/loss']:.8f} * {labels:,}"
            line += f" @ {state.last_labels:,} after {state.tokens:,} : Time {seconds:.2f}s"
            line += f" : {labels / seconds:.2f} words/s : gNorm {state.grad_norm:.4f}"
            if self.flags["lr-report"]:
                line += f" : L.r. {learning_rate(run.settings, run.step + 1):.4e}"
            self._log(line, "log")

    def translations_path(self, run: Run) -> Path | None:
        if not (name := self.flags["valid-translation-output"]):
            return None
        epoch, sentences = _place(run)
        batch = round(run.step * sentences / max(1, sum(run.state.cursor)))
        for letter, value in {"E": epoch, "B": batch, "U": _updates(run), "T": run.state.tokens}.items():
            name = name.replace(f"{{{letter}}}", str(value))
        return Path(name)

    def on_save(self, run: Run, checkpoint: Path) -> None:
        if not run.step:  # A model that is continued is first saved as it came.
            return
        flags, model, paths = self.flags, as_portable(Checkpoint.open(checkpoint)), [self._model]
        if not (flags["overwrite"] or run.state.interim):
            paths.append(self._model.with_suffix(f".iter{_updates(run)}.npz"))
        if flags["keep-best"] and run.state.validated == run.step and run.dataset.valid:
            best = [metric for metric in flags["valid-metrics"] if not self._standing(run, metric)[2]]
            paths += [Path(f"{self._model}.best-{metric}.npz") for metric in best]
        content, ledger = npz_bytes(model), run.path / ".written"
        own = ledger.read_text("utf-8").split() if ledger.exists() else []
        write_atomic(ledger, "\n".join([*own, hashlib.sha256(content).hexdigest()]))
        for path in paths:
            if path.exists() and sha256(path) not in own:
                keep_aside(path)
            write_atomic(path, content)
            if ".iter" not in path.name.removeprefix(self._model.stem):
                write_decoder_options(model, path, flags["vocabs"], relative=False)
        progress = {"epochs": _place(run)[0], "batches": _updates(run), "labels-total": run.state.tokens}
        write_atomic(Path(f"{self._model}.progress.yml"), yaml_text(progress))
