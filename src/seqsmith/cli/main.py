"""The `seqsmith` command: finds the subcommand, and turns errors into messages and exit codes."""

import io
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from seqsmith import __version__
from seqsmith.console import printable
from seqsmith.errors import Interrupted, UserError

app = App(
    name="seqsmith",
    help="Raw text in, a trained Transformer out.",
    version=__version__,
    default_parameter=Parameter(consume_multiple=True, negative_iterable=(), negative_none=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
# Each is imported only when it is run.
for order, (name, home, summary) in enumerate(
    [
        ("demo", "training:demo", "Train and try a small model on generated text."),
        ("train", "training:train", "Train a model from raw text, or resume a run."),
        ("inspect", "training:inspect", "Audit the data of a training command."),
        ("translate", "inference:translate", "Translate lines from stdin to stdout."),
        ("generate", "inference:generate", "Continue prompts with a language model."),
        ("fill", "inference:fill", "Restore what [MASK] stands for in each line."),
        ("score", "inference:score", "Print a log-probability for each line."),
        ("evaluate", "inference:evaluate", "Measure a model on a test set."),
        ("vocab", "vocab:app", "Learn a vocabulary, or turn text into ids and back."),
        ("split", "shards:split", "Write documents as shards of a sentence per line."),
        ("mask", "shards:mask", "Write shards as whole-word-masked HDF5."),
    ]
):
    app.command(f"seqsmith.cli.{home}", name=name, help=summary, sort_key=order)


def run(arguments: Sequence[str]) -> int:
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (UserError, CycloptsError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.signal_number if isinstance(interrupt, Interrupted) else signal.SIGINT)
    return 0


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    sys.exit(run(sys.argv[1:]))
