"""translate, score and evaluate."""

import json as json_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.options import Input, Json, Model, Test, with_settings
from seqsmith.cli.streaming import input_batches, write_lines
from seqsmith.settings.reading import FIELDS, Flat, build
from seqsmith.settings.schema import Settings
from seqsmith.text.pairs import read_test_pairs

if TYPE_CHECKING:
    from seqsmith.trained import TrainedModel

_SCORED_AT_ONCE = 10_000
_COMMON = ("encoding", "device", "precision")
_DECODING = [name for name in FIELDS if name.startswith("decoding.")]


def _load(model: Path, options: Settings) -> "TrainedModel":
    return seqsmith.load(model, options.device, options.precision)


@with_settings(*_COMMON, *_DECODING, within="decoding.")
def translate(
    model: Model,
    /,
    *,
    input: Input = None,
    n_best: Annotated[int | None, Parameter(help="Print this many for each line: `line ||| text ||| score`.")] = None,
    settings: Flat,
) -> None:
    """Translate lines from stdin to stdout.

    Decoding settings default to the model's own.
    """
    options = build(settings)
    trained, decoding, done = _load(model, options), options.decoding.model_dump(exclude_unset=True), 0
    for lines in input_batches(input, options.encoding):
        if n_best is None:
            write_lines(trained.translate(lines, **decoding))
        else:
            lists = enumerate(trained.n_best(lines, n_best, **decoding), done)
            write_lines(f"{line} ||| {one.text} ||| {one.score:.4f}" for line, ranked in lists for one in ranked)
        done += len(lines)


@with_settings(*_COMMON)
def score(model: Model, /, *, test: Test, settings: Flat) -> None:
    """Print the log-probability of each pair's target."""
    options = build(settings)
    for _ in read_test_pairs(test, options.encoding) if all(map(Path.is_file, test)) else ():
        pass  # misaligned files are refused before any score is printed
    trained, pairs = _load(model, options), read_test_pairs(test, options.encoding)
    while chunk := list(islice(pairs, _SCORED_AT_ONCE)):
        scores = trained.score([pair.source for pair in chunk], [pair.target for pair in chunk])
        write_lines(f"{value:.6f}" for value in scores)


@with_settings(*_COMMON, *_DECODING, within="decoding.")
def evaluate(
    model: Model,
    /,
    *,
    test: Test,
    json: Json = False,
    settings: Flat,
) -> None:
    """Measure loss, BLEU and chrF on a test set."""
    options = build(settings)
    pairs = list(read_test_pairs(test, options.encoding))
    sources, references = [pair.source for pair in pairs], [pair.target for pair in pairs]
    scores = _load(model, options).evaluate(sources, references, **options.decoding.model_dump(exclude_unset=True))
    if json:
        write_lines([json_module.dumps(scores)])
        return
    write_lines(
        f"{name:<14}{value:>9.{2 if name in ('bleu', 'chrf') else 4}f}  {scores.get(f'{name}_signature', '')}".rstrip()
        for name, value in scores.items()
        if not name.endswith("_signature")
    )
