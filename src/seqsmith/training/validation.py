"""Scores the model on the validation set, and keeps track of the best."""

import math
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from seqsmith.config.checks import DECODED_METRICS
from seqsmith.data.readers.record import Record
from seqsmith.distributed.group import ProcessGroup
from seqsmith.evaluation.likelihood import likelihood, score_records
from seqsmith.evaluation.metrics import ranking
from seqsmith.inference.model import TrainedModel
from seqsmith.training.state import TrainingState
from seqsmith.utils import UserError
from seqsmith.utils.errors import Diverged
from seqsmith.utils.files import command_words


def validation_scores(
    model: TrainedModel, valid: Sequence[Record], group: ProcessGroup
) -> tuple[dict[str, Any], list[str]]:
    """Return the scores, and a translation of each pair if a metric needs them."""
    settings, outputs = model.settings.validation, []
    scored = group.scatter_map(partial(score_records, model.transformer, model.task), valid)
    scores: dict[str, Any] = likelihood(model.task, valid, scored)
    if not math.isfinite(scores["loss"]):
        raise Diverged("the validation loss is not finite")
    if DECODED_METRICS.intersection(settings.metrics):
        sources, references = zip(*(record.texts for record in valid), strict=True)
        work = partial(model.search, settings=model.decoding(beam=settings.beam))
        outputs = [ranked[0].text for ranked in group.scatter_map(work, sources)]
        scores |= group.broadcast(lambda: model.text_scores(outputs, references, settings.metrics))
    return scores, outputs


def run_script(command: str, output: Path) -> float:
    """Run the validation script and return its score. No shell is involved, so the file's name cannot run anything."""
    try:
        words = [*command_words(command), str(output)]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"--validation.script cannot be run: {error}") from None
    if done.returncode:
        raise UserError(f"--validation.script failed with status {done.returncode}: {done.stderr.strip()[-500:]}")
    try:
        score = float(done.stdout.split()[0])
    except (IndexError, ValueError):
        score = math.nan
    if not math.isfinite(score):
        raise UserError(f"--validation.script must print a number first, and printed {done.stdout[:80]!r}")
    return score


def track_best(state: TrainingState, scores: dict[str, Any], metric: str) -> None:
    score = ranking(scores, metric)
    if state.best_score is None or score > state.best_score:
        state.best_step, state.best_score, state.stalled = state.step, score, 0
    else:
        state.stalled += 1
