"""The short commands: demo, report, average, export, split, mask, check, schema and completion."""

import json
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.options import Model, with_flags
from seqsmith.cli.streams import write_lines
from seqsmith.compat.colossalai.shards import MaskSettings, SplitSettings
from seqsmith.config import Flat
from seqsmith.config.reference import json_schema
from seqsmith.config.schema import Format, Precision, Quantization
from seqsmith.data.demo import generate_pairs
from seqsmith.utils import UserError, log
from seqsmith.utils.files import make_folder, write_atomic


def report(
    *runs: Annotated[Path, Parameter(help="Run folders, finished or still going.")],
    out: Annotated[Path | None, Parameter(help="By default report.html: in the run, or for several here.")] = None,
) -> None:
    """Write one HTML page with the curves, the data, sample outputs and the settings, and print its path.

    seqsmith report runs/plain runs/grown --out comparison.html
    """
    write_lines([str(seqsmith.report(runs, out))])


def check(
    *,
    device: Annotated[str | None, Parameter(help="Such as cpu, cuda:1 or mps. By default any accelerator.")] = None,
    precision: Annotated[Precision | None, Parameter(help="By default the one that training would choose.")] = None,
    seconds: Annotated[float, Parameter(help="Leave compiling unchecked if it is not done by this time.")] = 50,
) -> int:
    """Train and use a small model, compare the results with fp32 on the CPU, and print the speed and a verdict.

    It takes under a minute, needs no network and leaves no files. The exit status is 1 if anything failed.
    """
    return 0 if seqsmith.check(device, precision, seconds) else 1


def schema() -> None:
    """Print a JSON Schema of the settings file, for an editor.

    seqsmith schema > seqsmith.schema.json
    """
    write_lines([json.dumps(json_schema(), indent=1)])


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes commands and flags in a shell.

    seqsmith completion bash > ~/.local/share/bash-completion/completions/seqsmith
    """
    from seqsmith.cli.main import app

    write_lines([app.generate_completion(shell=shell)])


def average(
    *checkpoints: Annotated[Path, Parameter(help="Checkpoints or other models; with --last, one run folder.")],
    out: Annotated[Path, Parameter(help="The folder to write, which is a model like any other.")],
    last: Annotated[int | None, Parameter(help="Take this many of the run's newest checkpoints.")] = None,
) -> None:
    """Write the mean of several checkpoints' weights.

    seqsmith average runs/ende --last 3 --out runs/ende-mean
    """
    seqsmith.average(checkpoints, out, last)


def export(
    model: Model,
    /,
    *,
    format: Annotated[Format, Parameter(help="The tool to write for.")],
    out: Annotated[Path, Parameter(help="The folder to write.")],
    quantization: Annotated[Quantization | None, Parameter(help="For ctranslate2: how to store the weights.")] = None,
) -> None:
    """Write a model for transformers, PEFT, CTranslate2 or Marian, and check it there if that is installed.

    seqsmith export runs/ende --format ctranslate2 --quantization int8 --out ende-ct2
    """
    seqsmith.export(model, format, out, quantization)


@with_flags(SplitSettings.model_fields)
def split(*, settings: Flat) -> None:
    """Write JSON, JSON Lines or text documents as balanced shards of a sentence per line."""
    seqsmith.split(**settings)


@with_flags(MaskSettings.model_fields)
def mask(*, settings: Flat) -> None:
    """Write sentence shards as whole-word-masked HDF5, as ColossalAI's trainer reads it."""
    seqsmith.mask(**settings)


def demo(*, out: Annotated[Path, Parameter(help="The run folder.")] = Path("runs/demo")) -> None:
    """Train and try a small translation model on generated text, with no network."""
    pairs, folder = generate_pairs(8400), out / "generated"
    parts = {"train": pairs[400:], "valid": pairs[200:400], "test": pairs[:200]}
    make_folder(folder)
    for name, part in parts.items():
        path, content = folder / f"{name}.tsv", "".join(f"{english}\t{german}\n" for english, german in part).encode()
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} would be overwritten. Give another --out.")
        write_atomic(path, content)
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
