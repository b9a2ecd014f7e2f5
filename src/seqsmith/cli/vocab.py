"""vocab train, grow, encode and decode."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

import seqsmith
from seqsmith.cli.options import Input, Vocab, with_settings
from seqsmith.cli.streams import input_batches, write_lines
from seqsmith.config import Flat, build
from seqsmith.config.values import FIELDS
from seqsmith.training.preparation import open_given_vocabulary
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary

app = App(name="vocab", help="Learn or grow a vocabulary, or turn text into ids and back.")

Train = Annotated[list[Path], Parameter(help="Text, TSV or JSON files, folders or globs.")]
Out = Annotated[Path, Parameter(help="The file to write. For onmt, also OUT.codes and OUT.vocab, for Eole.")]
_READING = ("encoding", "columns", "languages", "text_key", "raw")
_ONMT = [name for name in FIELDS if name.startswith("onmt.") and not name.endswith("codes")]


def _open(vocab: Path, settings: Flat) -> Vocabulary:
    return open_given_vocabulary(build(settings | {"vocab.path": vocab}))


@app.command
@with_settings("vocab.size", "vocab.kind", *_READING, *_ONMT, within="vocab.")
def train(*, train: Train, out: Out, settings: Flat) -> None:
    """Learn a vocabulary."""
    seqsmith.train_vocab(train, out, **settings)


@app.command
@with_settings("terms", *_READING, "onmt.codes", *_ONMT)
def grow(
    vocab: Vocab,
    /,
    *,
    train: Train | None = None,
    add: Annotated[int, Parameter(help="How many pieces to learn.", validator=validators.Number(gte=0))] = 0,
    out: Out,
    settings: Flat,
) -> None:
    """Add pieces that are learnt from new text, or your own terms. No old id moves.

    seqsmith vocab grow runs/general --train new.en new.de --add 2000 --out grown.model
    """
    seqsmith.grow_vocab(vocab, out, train or (), add, **settings)


@app.command
@with_settings("encoding", "onmt.codes", *_ONMT)
def encode(
    vocab: Vocab,
    /,
    *,
    input: Input = None,
    pieces: Annotated[bool, Parameter(negative=False, help="Print the pieces, not their ids.")] = False,
    source: Annotated[bool, Parameter(negative=False, help="Of a model with two vocabularies, the source's.")] = False,
    settings: Flat,
) -> None:
    """Turn lines of text into ids separated by spaces, without BOS or EOS."""
    vocabulary = _open(vocab, settings).source if source else _open(vocab, settings)
    split = vocabulary.segment if pieces else vocabulary.encode
    for lines in input_batches(input, build(settings).encoding):
        write_lines(" ".join(map(str, tokens)) for tokens in split(lines))


@app.command
@with_settings("encoding", "onmt.codes", *_ONMT)
def decode(vocab: Vocab, /, *, input: Input = None, settings: Flat) -> None:
    """Turn lines of ids back into text."""
    vocabulary, done = _open(vocab, settings), 0

    def ids(line: str, number: int) -> list[int]:
        for word in line.split():
            if not (word.isdecimal() and len(word) < 20 and int(word) < vocabulary.size):
                raise UserError(f"line {number}: {word[:40]!r} is not an id from 0 to {vocabulary.size - 1}")
        return [int(word) for word in line.split()]

    for lines in input_batches(input, build(settings).encoding):
        write_lines(vocabulary.decode([ids(line, number) for number, line in enumerate(lines, done + 1)]))
        done += len(lines)
