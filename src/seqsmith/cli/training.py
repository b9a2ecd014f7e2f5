"""train, continue, inspect and demo."""

import json as json_module
import tempfile
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.options import Config, Json, Model, with_settings
from seqsmith.cli.streaming import write_lines
from seqsmith.console import log, printable
from seqsmith.corpus.dataset import Loader, Preparation
from seqsmith.corpus.findings import summary
from seqsmith.corpus.request import read_request
from seqsmith.data.example import Example
from seqsmith.demo import generate_pairs
from seqsmith.files import os_errors, write_atomic
from seqsmith.settings.reading import FIELDS, Flat
from seqsmith.vocab import Vocabulary

_FLAGS = [name for name in FIELDS if name != "corpora"]  # a list of corpora needs YAML
_MEASURED_TOKENS = 200_000


@with_settings(*_FLAGS)
def train(config: Config = None, /, *, settings: Flat) -> None:
    """Train a model from raw text, or resume a run.

    Settings that are left out follow from the corpus and the device.

        seqsmith train --task translation --train train.en train.de --valid val.en val.de --out RUN
    """
    seqsmith.train(config, **settings)


@with_settings(*(name for name in _FLAGS if name != "origin"))
def continue_(model: Model, config: Config = None, /, *, settings: Flat) -> None:
    """Train a model further on new data, in a new run. The model's own run is never changed.

    It prints what it keeps and what it resets. Some of the old data is replayed, so that it is not forgotten.

        seqsmith continue runs/general --train new.en new.de --add-tokens 2000 --out runs/adapted
    """
    seqsmith.continue_training(model, config, **settings)


@with_settings(*_FLAGS)
def inspect(config: Config = None, /, *, json: Json = False, settings: Flat) -> None:
    """Audit the data of a training command, without training.

    It takes the same flags and file as train.
    """
    request = read_request(config, settings)
    preparation = Preparation(request)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = preparation.dataset(preparation.vocabulary(), request.cache or Path(scratch))
        stored, examples, _ = Loader(dataset, _MEASURED_TOKENS, request.seed).load(0, [0] * len(dataset.streams))
        noise = dataset.task.measure(stored, examples)
        shown = [_pieces(example, dataset.vocab) for example in examples[:3]]
    if json:
        write_lines([json_module.dumps(dataset.audit | {"noise": noise, "examples": shown})])
        return
    report = [*summary(dataset.audit), *(f"  {name.replace('_', ' ')}: {value:.3f}" for name, value in noise.items())]
    report += [f"warning: {warning}" for warning in dataset.audit["warnings"]]
    for number, example in enumerate(shown, 1):
        report += ["", f"Example {number}, as the model sees it:"]
        report += [
            f"  {side:<7}{' '.join(pieces[:60])}{' ...' * (len(pieces) > 60)}" for side, pieces in example.items()
        ]
    write_lines(map(printable, report))


def _pieces(example: Example, vocab: Vocabulary) -> dict[str, list[str]]:
    sides = {"input": example.target if example.source is None else example.source, "labels": example.labels}
    return {side: [vocab.piece(int(token)) for token in tokens] for side, tokens in sides.items()}


def demo(*, out: Annotated[Path, Parameter(help="The run folder.")] = Path("runs/demo")) -> None:
    """Train and try a small translation model on generated text, with no network."""
    pairs, folder = generate_pairs(8400), out / "generated"
    parts = {"train": pairs[400:], "valid": pairs[200:400], "test": pairs[:200]}
    with os_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        write_atomic(folder / f"{name}.tsv", "".join(f"{english}\t{german}\n" for english, german in part))
    log.info(f"The demo's English-German corpus is generated from a small grammar, not real text. It is in {folder}.")

    model = seqsmith.load(
        seqsmith.train(train=folder / "train.tsv", valid=folder / "valid.tsv", out=out, preset="tiny", steps=300)
    )
    english, german = zip(*parts["test"], strict=True)
    scores = model.evaluate(english, german)
    write_lines(["", "Generated sentences that the model has never seen:"])
    for source, output, reference in zip(english, model.translate(english[:5]), german, strict=False):
        write_lines(["", f"  English    {source}", f"  seqsmith   {output}", f"  reference  {reference}"])
    write_lines(
        [
            "",
            f"BLEU {scores['bleu']:.1f} on {len(english)} unseen sentences ({scores['bleu_signature']})",
            "",
            "With your own data, a sentence per line:",
            "",
            "  seqsmith train --task translation --train train.en train.de --out runs/mine",
            "  seqsmith translate runs/mine < input.en",
        ]
    )
