"""The files that Marian's scripts read: its models, its decoder options and its two logs."""

import hashlib
import time
from pathlib import Path

from seqsmith.checkpoint import Checkpoint
from seqsmith.compat.flags import Flags
from seqsmith.compat.runs import Dialect
from seqsmith.config import Settings
from seqsmith.config.loading import yaml_text
from seqsmith.config.schema import LOWER_IS_BETTER
from seqsmith.convert.loading import as_portable
from seqsmith.convert.marian.npz import npz_bytes, write_decoder_options
from seqsmith.data.dataset import Dataset
from seqsmith.reporting.metrics import Figures
from seqsmith.training.optim.schedule import learning_rate
from seqsmith.training.state import TrainingState
from seqsmith.utils.files import make_folder, os_errors, sha256, write_atomic

# cross-entropy is per sentence, and so rises and falls with our loss.
METRICS = {"cross-entropy": "loss", "ce-mean-words": "loss", "perplexity": "perplexity", "bleu": "bleu", "chrf": "chrf"}


def our_metric(name: str, flags: Flags) -> str | None:
    return ("script" if flags["valid-script-path"] else "bleu") if name == "translation" else METRICS.get(name)


def keep_aside(model: Path) -> Path:
    """For a model that this run did not write, and is about to replace."""
    write_atomic(aside := model.with_suffix(f".orig-{sha256(model)[:8]}.npz"), model.read_bytes())
    return aside


class Outputs(Dialect):
    def __init__(self, flags: Flags) -> None:
        self.flags, self._model = flags, Path(flags["model"])

    def began(self, settings: Settings, dataset: Dataset, state: TrainingState, history: list[Figures]) -> None:
        super().began(settings, dataset, state, history)
        self._made = (settings.schedule.offset or 0) + 1  # updates, by Marian itself
        targets = dataset.vocab.encode([record.texts[1] for record in dataset.valid])
        self._labels_per_sentence = sum(len(target) + 1 for target in targets) / max(1, len(targets))
        for path in filter(None, map(self.flags.get, ("log", "valid-log", "valid-translation-output"))):
            make_folder(Path(path).parent)
        given = {name: value for name, value in self.flags.items() if value is not None and name != "encoding"}
        write_atomic(Path(f"{self._model}.yml"), yaml_text(given))

    def _log(self, line: str, *files: str) -> None:
        for path in filter(None, map(self.flags.get, files)):
            with os_errors("write", path), Path(path).open("a") as file:
                file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {line}\n")

    def _place(self, cursor: list[int]) -> tuple[int, int]:
        """The epoch, and the sentences seen in it."""
        epochs, sentences = divmod(max(0, sum(cursor) - 1), self.dataset.facts.examples)
        return epochs + 1, sentences + 1

    def _standing(self, metric: str) -> tuple[float, float, int]:
        """The last score, the best, and how many validations ago that was."""
        ours, scale = our_metric(metric, self.flags), self._labels_per_sentence if metric == "cross-entropy" else 1
        scores = [
            record[str(ours)] * scale for record in self.history if record.get("set") == "valid" and record["step"]
        ]
        best = min(scores) if ours in LOWER_IS_BETTER else max(scores)
        return scores[-1], best, len(scores) - 1 - scores.index(best)

    def recorded(self, record: Figures, state: TrainingState) -> None:
        epoch, sentences = self._place(state.cursor)
        if record["kind"] == "valid":
            for metric in self.flags["valid-metrics"] if state.step else ():
                score, best, stalled = self._standing(metric)
                verdict = f"stalled {stalled} times (last best: {best:.6g})" if stalled else "new best"
                self._log(
                    f"[valid] Ep. {epoch} : Up. {state.step + self._made} : {metric} : {score:.6g} : {verdict}",
                    "log",
                    "valid-log",
                )
            return
        earlier = [one for one in self.history[:-1] if one["kind"] == "train"]
        seconds, labels = state.seconds - (earlier[-1]["seconds"] if earlier else 0), state.interval_labels
        fields = [
            f"Ep. {epoch} : Up. {state.step + self._made} : Sen. {sentences:,}",
            f"Cost {record['loss']:.8f} * {labels:,} @ {state.last_labels:,} after {state.tokens:,}",
            f"Time {seconds:.2f}s : {labels / seconds:.2f} words/s : gNorm {state.grad_norm:.4f}",
            *[f"L.r. {learning_rate(self.settings, state.step + 1):.4e}"] * self.flags["lr-report"],
        ]
        self._log(" : ".join(fields), "log")

    def translations(self, state: TrainingState) -> Path | None:
        if not (name := self.flags["valid-translation-output"]):
            return None
        epoch, sentences = self._place(state.cursor)
        batch = round(state.step * sentences / max(1, sum(state.cursor)))
        for letter, value in {"E": epoch, "B": batch, "U": state.step + self._made, "T": state.tokens}.items():
            name = name.replace(f"{{{letter}}}", str(value))
        return Path(name)

    def saved(self, checkpoint: Checkpoint) -> None:
        flags, model, state = self.flags, as_portable(checkpoint), checkpoint.state
        if not state["step"]:  # a model that is continued is saved as it came
            return
        paths = [
            self._model,
            *[self._model.with_suffix(f".iter{state['step'] + self._made}.npz")]
            * (not (flags["overwrite"] or state.get("interim"))),
        ]
        if flags["keep-best"] and state["validated"] == state["step"] and self.dataset.valid:
            best = [metric for metric in flags["valid-metrics"] if not self._standing(metric)[2]]
            paths += [Path(f"{self._model}.best-{metric}.npz") for metric in best]
        content, ledger = npz_bytes(model), self.settings.out / ".written"
        own = ledger.read_text().split() if ledger.exists() else []
        write_atomic(ledger, "\n".join([*own, hashlib.sha256(content).hexdigest()]))
        for path in paths:
            if path.exists() and sha256(path) not in own:
                keep_aside(path)
            write_atomic(path, content)
            if ".iter" not in path.name.removeprefix(self._model.stem):
                write_decoder_options(model, path, flags["vocabs"], relative=False)
        progress = {
            "epochs": self._place(state["cursor"])[0],
            "batches": state["step"] + self._made,
            "labels-total": state["tokens"],
        }
        write_atomic(Path(f"{self._model}.progress.yml"), yaml_text(progress))
