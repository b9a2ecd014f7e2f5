"""The other tools' commands. They read their own flags, so they are given the words as they were typed."""

from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from itertools import chain, islice

from seqsmith.cli.streams import input_batches, write_lines
from seqsmith.compat.flags import encoding, parse_flags
from seqsmith.utils import UserError
from seqsmith.utils.files import os_errors
from seqsmith.vocab.lists import MarianVocabulary


def _train(tool: str, words: Sequence[str]) -> None:
    from seqsmith.distributed.launcher import is_worker
    from seqsmith.training.run import run_worker

    # Under torchrun, only rank 0 may read the flags, because that can write vocabularies and copy models.
    if is_worker():
        run_worker()
    else:
        import_module(f"seqsmith.compat.{tool}").command(words)


def marian(*words: str) -> None:
    _train("marian.training", words)


def eole(*words: str) -> None:
    _train("eole.training", words)


def bart(*words: str) -> None:
    _train("bart", words)


def marian_decoder(*words: str) -> None:
    from seqsmith.compat.marian import decoding

    chosen, done = decoding.decoder(words), 0
    batches = input_batches(chosen.input, chosen.encoding)
    first = list(islice(batches, 1))  # so that input which cannot be read leaves the output as it was
    with ExitStack() as stack:
        if chosen.output:
            with os_errors("write", chosen.output):
                file = stack.enter_context(chosen.output.open("w", encoding="utf-8", newline="\n"))
            stack.enter_context(redirect_stdout(file))
        for lines in chain(first, batches):
            write_lines(chosen.answer(lines, done))
            done += len(lines)


def marian_vocab(*words: str) -> None:
    flags = parse_flags("marian-vocab", words, {"max-size": 0}, {"m": "max-size"})
    if (size := flags.get("max-size")) and size < 2:
        raise UserError("--max-size counts the two special tokens")
    texts = (line.strip() for lines in input_batches(None, encoding(flags)) for line in lines)
    write_lines([MarianVocabulary.learn(texts, size or None).data.decode().removesuffix("\n")])
