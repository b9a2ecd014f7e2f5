"""`marian-vocab`'s flags."""

from collections.abc import Callable, Iterable, Sequence

from seqsmith.compat.flags import encoding, parse_flags
from seqsmith.utils import UserError
from seqsmith.vocab.lists import MarianVocabulary


def vocabulary(words: Sequence[str], read: Callable[[str], Iterable[list[str]]]) -> bytes:
    """`read` gives batches of lines, in an encoding."""
    flags = parse_flags("marian-vocab", words, {"max-size": 0}, {"m": "max-size"})
    if (size := flags.get("max-size")) and size < 2:
        raise UserError("--max-size counts the two special tokens")
    return MarianVocabulary.learn(
        (line.strip() for lines in read(encoding(flags)) for line in lines), size or None
    ).data
