"""average and export."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.options import Model
from seqsmith.settings.schema import Format, Quantization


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
    """Write a model for transformers, CTranslate2 or Marian, and check it there if that is installed.

    seqsmith export runs/ende --format ctranslate2 --quantization int8 --out ende-ct2
    """
    seqsmith.export(model, format, out, quantization)
