"""report, schema and completion."""

import json
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.streaming import write_lines
from seqsmith.settings.reference import json_schema


def report(
    *runs: Annotated[Path, Parameter(help="Run folders, finished or still going.")],
    out: Annotated[Path | None, Parameter(help="By default report.html: in the run, or for several here.")] = None,
) -> None:
    """Write one HTML page with the curves, the data, sample outputs and the settings, and print its path.

    seqsmith report runs/plain runs/grown --out comparison.html
    """
    write_lines([str(seqsmith.report(runs, out))])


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
