"""inspect."""

import json as json_module
import tempfile
from pathlib import Path

from seqsmith.cli.options import TRAINING_FLAGS, Config, Json, with_settings
from seqsmith.cli.streams import write_lines
from seqsmith.compat.eole.config import is_eole
from seqsmith.config import Flat
from seqsmith.data.dataset import DatasetBuilder, Loader
from seqsmith.data.findings import summary
from seqsmith.training.request import read_request
from seqsmith.utils.console import printable
from seqsmith.utils.sequences import Example
from seqsmith.vocab import Vocabulary

_MEASURED_TOKENS = 200_000


@with_settings(*TRAINING_FLAGS)
def inspect(config: Config = None, /, *, json: Json = False, settings: Flat) -> None:
    """Audit the data of a training command, without training.

    It takes the same flags and file as train. For what continue would read, give the model with --origin.
    """
    with tempfile.TemporaryDirectory() as scratch:
        preparation, vocab = _preparation(config, settings, Path(scratch))
        request = preparation.settings
        dataset = preparation.dataset(preparation.vocabulary(vocab), request.cache or Path(scratch))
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


def _preparation(config: Path | None, settings: Flat, scratch: Path) -> tuple[DatasetBuilder, Vocabulary | None]:
    """With the vocabulary of the model that is continued, if one is. That, or an Eole file, loads PyTorch."""
    if config and is_eole(config):
        from seqsmith.compat.eole.training import translated

        request, _ = translated(config, {"device": "cpu"} | settings)
    else:
        request = read_request(config, settings)
    if not request.origin:
        return DatasetBuilder(request), None
    from seqsmith.training.continuing import Origin

    origin = Origin(request)
    with origin.prepared(request, scratch / "previous") as (preparation, _, _):
        return preparation, origin.vocab


def _pieces(example: Example, vocab: Vocabulary) -> dict[str, list[str]]:
    given = example.target if example.source is None else example.source
    sides = {"input": (vocab.source, given), "labels": (vocab, example.labels)}
    return {side: [own.piece(int(token)) for token in tokens] for side, (own, tokens) in sides.items()}
