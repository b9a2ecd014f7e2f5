"""The other tools' commands. They read their own flags, so they are given the words as typed."""

from contextlib import ExitStack, redirect_stdout
from functools import partial
from itertools import chain, islice

from seqsmith.cli.streams import input_batches, write_lines
from seqsmith.utils.files import os_errors


def marian(*words: str) -> None:
    from seqsmith.compat.marian import training

    training.train(words)


def marian_decoder(*words: str) -> None:
    from seqsmith.compat.marian import decoding

    chosen, done = decoding.decoder(words), 0
    batches = input_batches(chosen.input, chosen.encoding)
    first = list(islice(batches, 1))  # so that input which cannot be read leaves the output as it was
    with ExitStack() as stack:
        if chosen.output:
            with os_errors("write", chosen.output):
                stack.enter_context(redirect_stdout(stack.enter_context(chosen.output.open("w", encoding="utf-8"))))
        for lines in chain(first, batches):
            write_lines(chosen.answer(lines, done))
            done += len(lines)


def marian_vocab(*words: str) -> None:
    from seqsmith.compat.marian.vocabulary import vocabulary

    write_lines([vocabulary(words, partial(input_batches, None)).decode().removesuffix("\n")])


def eole(*words: str) -> None:
    from seqsmith.compat.eole import training

    training.command(words)


def bart(*words: str) -> None:
    from seqsmith.compat import bart

    bart.train(words)
