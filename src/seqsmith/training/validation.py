"""Scores the model on the validation set, and keeps track of the best."""

import math
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from seqsmith.config.checks import DECODED_METRICS
from seqsmith.data.readers.record import Record
from seqsmith.distributed.group import ProcessGroup
from seqsmith.evaluation.likelihood import likelihood
from seqsmith.evaluation.metrics import ranking, text_scores
from seqsmith.inference.evaluate import to_be_scored
from seqsmith.inference.model import TrainedModel
from seqsmith.training.state import TrainingState
from seqsmith.utils import UserError
from seqsmith.utils.errors import Diverged
from seqsmith.utils.files import command_words


def validation_scores(
    model: TrainedModel, valid: Sequence[Record], group: ProcessGroup
) -> tuple[dict[str, Any], list[str]]:
    """Return the scores, and a translation of each pair if a metric needs them.

    With several language pairs, each has scores such as `en-de/bleu`. The overall score is their plain mean, so that a
    pair counts the same however large its validation set is.
    """
    numbers = defaultdict[tuple[str, ...], list[int]](list)
    for number, record in enumerate(valid):
        numbers[record.languages].append(number)
    by_pair, outputs = {}, dict[int, str]()
    for languages, some in numbers.items():
        records = [valid[number] for number in some]
        by_pair["-".join(languages).strip("-") or "other"], texts = _scores(model.between(*languages), records, group)
        outputs.update(zip(some, texts, strict=False))
    first, *others = by_pair.values()
    if others:
        names = (name for name in first if not name.endswith("_signature"))
        first = {name: fmean(scores.get(name, 0) for scores in by_pair.values()) for name in names}
        first |= {f"{pair}/{name}": value for pair, scores in by_pair.items() for name, value in scores.items()}
    return first, [outputs[number] for number in sorted(outputs)]


def _scores(model: TrainedModel, records: Sequence[Record], group: ProcessGroup) -> tuple[dict[str, Any], list[str]]:
    settings, outputs = model.settings.validation, []
    scores: dict[str, Any] = likelihood(model.task, records, group.scatter_map(model.score_records, records))
    if not math.isfinite(scores["loss"]):
        raise Diverged("the validation loss is not finite")
    if DECODED_METRICS.intersection(settings.metrics):
        decoding = model.decoding(beam=settings.beam).model_copy(update={"protect": settings.protect})
        work = partial(model.search, settings=decoding)
        outputs = [ranked[0].text for ranked in group.scatter_map(work, [record.texts[0] for record in records])]
        scores |= group.broadcast(lambda: text_scores(*to_be_scored(model, records, outputs), settings.metrics))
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
