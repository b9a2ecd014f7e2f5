"""The `seqsmith` command: finds the subcommand, and turns errors into messages and exit codes."""

import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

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
_DIALECTS = ("marian", "marian-decoder", "marian-vocab", "eole", "bart")
# Each is imported only when it is run.
for order, (name, home, summary) in enumerate(
    [
        ("demo", "training:demo", "Train and try a small model on generated text."),
        ("train", "training:train", "Train a model from raw text, or resume a run."),
        ("continue", "training:continue_", "Train a model further on new data, with a larger vocabulary if wanted."),
        ("inspect", "training:inspect", "Audit the data of a training command."),
        ("translate", "inference:translate", "Translate lines from stdin to stdout."),
        ("generate", "inference:generate", "Continue prompts with a language model."),
        ("fill", "inference:fill", "Restore what [MASK] stands for in each line."),
        ("score", "inference:score", "Print a log-probability for each line."),
        ("evaluate", "inference:evaluate", "Measure a model on a test set."),
        ("vocab", "vocab:app", "Learn or grow a vocabulary, or turn text into ids and back."),
        ("average", "models:average", "Write the mean of several checkpoints."),
        ("export", "models:export", "Write a model for transformers, CTranslate2 or Marian."),
        ("split", "shards:split", "Write documents as shards of a sentence per line."),
        ("mask", "shards:mask", "Write shards as whole-word-masked HDF5."),
        ("marian", "dialects:marian", "Train with Marian's flags."),
        ("marian-decoder", "dialects:marian_decoder", "Translate with marian-decoder's flags."),
        ("marian-vocab", "dialects:marian_vocab", "Print a Marian vocabulary of stdin."),
        ("eole", "dialects:eole", "Run build_vocab or train on an Eole file."),
        ("bart", "dialects:bart", "Pre-train with the flags of transformers-bart-pretrain."),
    ]
):
    app.command(f"seqsmith.cli.{home}", name=name, help=summary, sort_key=order)


def run(arguments: Sequence[str]) -> int:
    try:
        if arguments and arguments[0] in _DIALECTS:
            getattr(import_module("seqsmith.cli.dialects"), arguments[0].replace("-", "_"))(*arguments[1:])
        else:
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
