"""vocab train, grow, encode and decode."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from seqsmith.cli.options import Input, Vocab, with_settings
from seqsmith.cli.streams import input_batches, write_lines
from seqsmith.config import Flat, Settings, build, defaults
from seqsmith.config.checks import check_vocabulary
from seqsmith.config.loading import FIELDS
from seqsmith.convert.locate import open_vocabulary
from seqsmith.data.audit import Tally, report_files
from seqsmith.data.readers.documents import read_texts
from seqsmith.data.readers.paths import check_files, expand, names
from seqsmith.data.sample import Sample
from seqsmith.utils import UserError, log
from seqsmith.utils.files import os_errors, write_atomic
from seqsmith.vocab import Vocabulary, given_vocabulary, learn_vocabulary
from seqsmith.vocab.bert import as_vocab_txt
from seqsmith.vocab.grow import GROWTH_CHARACTERS, grow_vocabulary, read_terms
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

app = App(name="vocab", help="Learn or grow a vocabulary, or turn text into ids and back.")

Train = Annotated[list[Path], Parameter(help="Text, TSV or JSON files, folders or globs.")]
Out = Annotated[Path, Parameter(help="The file to write. For onmt, also OUT.codes and OUT.vocab, for Eole.")]
_ONMT = [name for name in FIELDS if name.startswith("onmt.") and name != "onmt.codes"]


def _open(vocab: Path, settings: Flat) -> Vocabulary:
    chosen = build(settings | {"vocab.path": vocab})
    check_vocabulary(chosen)
    return given_vocabulary(chosen, open_vocabulary)


@app.command
@with_settings("vocab.size", "vocab.kind", "encoding", "text_key", *_ONMT, within="vocab.")
def train(*, train: Train, out: Out, settings: Flat) -> None:
    """Learn a vocabulary."""
    chosen, sample = build(settings), Sample()
    check_vocabulary(chosen)
    kind, texts = chosen.vocab.kind or "bpe", _texts(train, chosen)
    for text in texts if kind != "words" else ():
        sample.add(text)
    size = chosen.vocab.size or defaults.vocab_size(kind, sample.characters)
    _write(learn_vocabulary(texts if kind == "words" else (text for (text,) in sample), kind, size, chosen.onmt), out)


@app.command
@with_settings("terms", "encoding", "text_key", "onmt.codes", *_ONMT)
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
    chosen, sample = build(settings), Sample(GROWTH_CHARACTERS)
    if bool(train) != bool(add) or not (add or chosen.terms):
        raise UserError("give new text in --train with a number of pieces in --add, or a list in --terms, or both")
    old, terms = _open(vocab, settings), read_terms(chosen.terms)
    for text in _texts(train, chosen) if train else ():
        sample.add(text)
    new = grow_vocabulary(old, sample, add, terms)
    _write(new, out)
    if texts := [text for (text,) in sample.within(200_000)]:
        before, after = ([token for tokens in one.encode(texts) for token in tokens] for one in (old, new))
        change, lost = len(after) / max(1, len(before)) - 1, before.count(-1 if old.unk is None else old.unk)
        unknown = f", of which {after.count(new.unk or 0):,} are unknown, not {lost:,}" * bool(lost)
        more = "more" if change > 0 else "fewer"
        log.info(f"{new.size - old.size:,} are new. A sample takes {abs(change):.1%} {more} tokens{unknown}.")


def _texts(train: list[Path], chosen: Settings) -> Iterator[str]:
    files = expand(train, say_skipped=True)
    if chosen.text_key:
        check_files(files, chosen.text_key)
    tallies = [Tally() for _ in files]
    for file, tally in zip(files, tallies, strict=True):
        for record in read_texts(file, chosen.encoding, None, chosen.text_key):
            tally.count(record)
            yield from filter(None, map(str.strip, record.texts[0].split("\t")))
    report_files(files, tallies)


def _write(vocab: Vocabulary, out: Path) -> None:
    contents = {out: vocab.data}
    if isinstance(vocab, OnmtVocabulary):
        contents |= {Path(f"{out}.codes"): vocab.codes.encode(), Path(f"{out}.vocab"): vocab.eole_list().encode()}
    if isinstance(vocab, TokenizerVocabulary) and out.suffix.lower() == ".txt":
        contents[out] = as_vocab_txt(vocab.tokenizer, vocab.pieces)
    with os_errors("write", out):
        if taken := [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]:
            raise UserError(f"{taken[0]} exists, and models may depend on it. Remove it, or give another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        write_atomic(path, content)
    log.info(f"Wrote {vocab.size:,} entries to {names(list(contents))}.")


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
