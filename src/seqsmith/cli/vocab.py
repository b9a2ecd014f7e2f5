"""vocab train, encode and decode."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from seqsmith.cli.options import Input, Vocab, with_settings
from seqsmith.cli.streaming import input_batches, write_lines
from seqsmith.console import log
from seqsmith.errors import UserError
from seqsmith.files import os_errors, write_atomic
from seqsmith.settings import defaults
from seqsmith.settings.reading import Flat, build
from seqsmith.settings.schema import VocabKind
from seqsmith.text.lines import read_lines, refuse_overlong
from seqsmith.text.sample import Sample
from seqsmith.vocab import learn_vocabulary, load_vocabulary

app = App(name="vocab", help="Learn a vocabulary, or turn text into ids and back.")


@app.command
@with_settings("encoding")
def train(
    *,
    train: Annotated[list[Path], Parameter(help="Text files. Tabs separate texts, so a TSV will do.")],
    out: Annotated[Path, Parameter(help="The file to write.")],
    size: Annotated[int | None, Parameter(help="The most entries to learn. Follows the corpus.")] = None,
    kind: Annotated[VocabKind, Parameter(help="words is for text that is already segmented.")] = "bpe",
    settings: Flat,
) -> None:
    """Learn a lossless vocabulary."""

    def texts() -> Iterator[str]:
        for path in train:
            for line in refuse_overlong(read_lines(path, build(settings).encoding), path):
                yield from filter(None, map(str.strip, line.split("\t")))

    sample = Sample()
    for text in texts() if kind != "words" else ():
        sample.add(text)
    size = defaults.vocab_size(kind, sample.characters) if size is None else size
    vocab = learn_vocabulary(texts() if kind == "words" else (text for (text,) in sample), kind, size)
    with os_errors("write", out):
        if out.exists() and out.read_bytes() != vocab.data:
            raise UserError(f"{out} exists, and models may depend on it. Remove it, or give another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(out, vocab.data)
    log.info(f"Wrote {vocab.size:,} entries to {out}.")


@app.command
@with_settings("encoding")
def encode(
    vocab: Vocab,
    /,
    *,
    input: Input = None,
    pieces: Annotated[bool, Parameter(negative=False, help="Print the pieces, not their ids.")] = False,
    settings: Flat,
) -> None:
    """Turn lines of text into ids separated by spaces, without BOS or EOS."""
    vocabulary = load_vocabulary(vocab)
    show = vocabulary.piece if pieces else str
    for lines in input_batches(input, build(settings).encoding):
        write_lines(" ".join(map(show, tokens)) for tokens in vocabulary.encode(lines))


@app.command
@with_settings("encoding")
def decode(vocab: Vocab, /, *, input: Input = None, settings: Flat) -> None:
    """Turn lines of ids back into text."""
    vocabulary, done = load_vocabulary(vocab), 0

    def ids(line: str, number: int) -> list[int]:
        for word in line.split():
            if not (word.isdecimal() and len(word) < 20 and int(word) < vocabulary.size):
                raise UserError(f"line {number}: {word[:40]!r} is not an id from 0 to {vocabulary.size - 1}")
        return [int(word) for word in line.split()]

    for lines in input_batches(input, build(settings).encoding):
        write_lines(vocabulary.decode([ids(line, number) for number, line in enumerate(lines, done + 1)]))
        done += len(lines)
