"""`marian-vocab`'s flags."""

from collections.abc import Iterable, Sequence

from seqsmith.dialects.flags import parse_flags
from seqsmith.errors import UserError
from seqsmith.vocab.lists import MarianVocabulary


def vocabulary(words: Sequence[str], lines: Iterable[str]) -> bytes:
    size = parse_flags("marian-vocab", words, {"max-size": 0}, {"m": "max-size"}).get("max-size")
    if size and size < 2:
        raise UserError("--max-size counts the two special tokens")
    return MarianVocabulary.learn((line.strip() for line in lines), size or None).data
