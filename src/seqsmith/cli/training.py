"""train, continue, inspect and clean."""

from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.options import TRAINING_FLAGS, Config, Json, Model, with_settings
from seqsmith.cli.streams import write_lines
from seqsmith.config import Flat
from seqsmith.utils.console import printable

_READING_FLAGS = ("train", "task", "columns", "languages", "encoding", "quoted", "raw", "text_key", "unit")
DryRun = Annotated[
    bool, Parameter(negative=False, help="Print the plan and its estimates, and leave the run folder alone.")
]


@with_settings(*TRAINING_FLAGS)
def train(config: Config = None, /, *, dry_run: DryRun = False, settings: Flat) -> None:
    """Train a model from raw text, or resume a run.

    Settings that are left out follow from the corpus and the device.

        seqsmith train --task translation --train train.en train.de --valid val.en val.de --out RUN
    """
    _start(config, settings, dry_run)


@with_settings(*(name for name in TRAINING_FLAGS if name != "origin"))
def continue_(model: Model, config: Config = None, /, *, dry_run: DryRun = False, settings: Flat) -> None:
    """Train a model further on new data, in a new run. The model's own run is never changed.

    It prints what it keeps and what it resets. Some of the old data is replayed, so that it is not forgotten.

        seqsmith continue runs/general --train new.en new.de --add-tokens 2000 --out runs/adapted
    """
    _start(config, settings | {"origin": model}, dry_run)


def _start(config: Path | None, settings: Flat, dry_run: bool) -> None:
    if dry_run:
        write_lines([seqsmith.dry_run(config, **settings).rstrip()])
    else:
        seqsmith.train(config, **settings)


@with_settings(*TRAINING_FLAGS)
def inspect(config: Config = None, /, *, json: Json = False, settings: Flat) -> None:
    """Audit the data of a training command, without training.

    It takes the same flags and file as train. To see what continue would read, give the model with --origin.
    """
    from seqsmith.data.findings import summary  # It loads NumPy, which help does not need.

    audit = seqsmith.inspect(config, **settings)
    if json:
        write_lines([dumps(audit)])
        return
    lines = [*summary(audit), *(f"  {name.replace('_', ' ')}: {value:.3f}" for name, value in audit["noise"].items())]
    lines += [f"warning: {warning}" for warning in audit["warnings"]]
    for number, example in enumerate(audit["examples"], 1):
        lines += ["", f"Example {number}, as the model sees it:"]
        for side, pieces in example.items():
            lines.append(f"  {side:<7}{' '.join(pieces if len(pieces) <= 60 else [*pieces[:60], '...'])}")
    write_lines(map(printable, lines))


@with_settings(*_READING_FLAGS, "workers", "scheduler")
def clean(
    config: Config = None,
    /,
    *,
    out: Annotated[list[Path], Parameter(help="A .tsv, a .jsonl, or a source and a target file. May be compressed.")],
    settings: Flat,
) -> None:
    """Write the pairs that training would keep, for other tools, and beside them a list of what was dropped.

    With --task lm it drops the repeats from monolingual text.

        seqsmith clean --train crawl.en crawl.de --out kept.tsv
    """
    seqsmith.clean(config, out=out, **settings)
