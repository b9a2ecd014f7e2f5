"""The `seqsmith` command: finds the subcommand, and turns errors into messages and exit codes."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from cyclopts import App, CycloptsError, Group, Parameter

from seqsmith import __version__
from seqsmith.utils import UserError
from seqsmith.utils.console import printable, stderr_lost
from seqsmith.utils.errors import SIGPIPE, Interrupted

app = App(
    name="seqsmith",
    help="""Raw text in, a trained Transformer out.

    For example:

        seqsmith train --task translation --train train.en train.de --out RUN
        seqsmith translate RUN < input.en
    """,
    version=__version__,
    default_parameter=Parameter(consume_multiple=True, negative_iterable=(), negative_none=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
# Each command's name, its module and function, and its summary. A module is imported only when its command is run.
_COMMANDS = {
    "Train": [
        ("demo", "tools:demo", "Train and try a small model on generated text."),
        ("train", "training:train", "Train a model from raw text, or resume a run."),
        ("continue", "training:continue_", "Train a model further on new data."),
        ("report", "tools:report", "Write an HTML page about runs."),
    ],
    "Use a model": [
        ("translate", "inference:translate", "Translate lines from stdin to stdout."),
        ("generate", "inference:generate", "Continue prompts with a language model."),
        ("fill", "inference:fill", "Restore what [MASK] stands for in each line."),
        ("score", "inference:score", "Print a log-probability for each line."),
        ("evaluate", "inference:evaluate", "Measure a model on a test set."),
        ("average", "tools:average", "Write the mean of several checkpoints."),
        ("export", "tools:export", "Write a model for transformers, CTranslate2 or Marian."),
    ],
    "Prepare data": [
        ("inspect", "training:inspect", "Audit the data of a training command."),
        ("clean", "training:clean", "Write a corpus without its repeats and its noise."),
        ("vocab", "vocab:app", "Learn or grow a vocabulary, or turn text into ids and back."),
        ("split", "tools:split", "Write documents as shards of a sentence per line."),
        ("mask", "tools:mask", "Write shards as whole-word-masked HDF5."),
    ],
    "Other tools' commands": [
        ("marian", "compat:marian", "Train with Marian's flags."),
        ("marian-decoder", "compat:marian_decoder", "Translate with marian-decoder's flags."),
        ("marian-vocab", "compat:marian_vocab", "Print a Marian vocabulary of stdin."),
        ("eole", "compat:eole", "Run build_vocab or train on an Eole file."),
        ("bart", "compat:bart", "Pre-train with the flags of transformers-bart-pretrain."),
    ],
    "Set up": [
        ("check", "tools:check", "Test training and decoding on this machine."),
        ("schema", "tools:schema", "Print a JSON Schema of the settings file."),
        ("completion", "tools:completion", "Print a shell completion script."),
    ],
}
_DIALECTS = [name for name, _, _ in _COMMANDS["Other tools' commands"]]
for place, (title, commands) in enumerate(_COMMANDS.items()):
    group = Group(title, sort_key=place)
    for order, (name, home, summary) in enumerate(commands):
        app.command(f"seqsmith.cli.{home}", name=name, help=summary, group=group, sort_key=order)


def run(arguments: Sequence[str]) -> int:
    try:
        if arguments and arguments[0] in _DIALECTS:
            getattr(import_module("seqsmith.cli.compat"), arguments[0].replace("-", "_"))(*arguments[1:])
        else:
            return app(arguments, exit_on_error=False, print_error=False) or 0
    except BrokenPipeError:
        return 128 + SIGPIPE
    except (UserError, CycloptsError, OSError) as error:
        with suppress(OSError):
            print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.signal_number if isinstance(interrupt, Interrupted) else signal.SIGINT)
    return 0


def main() -> None:
    for stream, errors in ((sys.stdout, "strict"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")
    # Imports make many objects that last, and sweeping them, then again at exit, is a fifth of the start-up.
    # So the first sweep waits until they are over. Later ones come sooner, since garbage may hold tensors.
    gc.set_threshold(400_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(100_000))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that nothing here uses
    status = run(sys.argv[1:])
    if stderr_lost.is_set():  # or Python would fail to flush it at exit, and change the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    gc.freeze()
    sys.exit(status)
