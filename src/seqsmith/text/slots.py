"""Slots are control characters that stand for markup while a model translates. Training and decoding write them alike.

Every vocabulary that we learn has a token for each of them, because it has one for each byte. A pair of slots encloses
words. In a source, a pair may end with HINT and the translation that those words are to get.
"""

import regex

from seqsmith.text.scripts import UNSPACED

SINGLES = "\x01\x02\x03\x04\x05\x06\x07\x08\x0e\x0f"
OPENERS, CLOSERS = "\x10\x11\x12\x13\x14\x15", "\x16\x17\x18\x19\x1a\x1b"
HINT = "\x7f"
SLOTS = SINGLES + OPENERS + CLOSERS + HINT

# Without a dictionary, each character of a script without spaces has to pass for a word.
WORD = regex.compile(rf"({UNSPACED}(?<=\w)\pM*|[\w--{UNSPACED}]+)", regex.V1)
_AFTER_SPACE = regex.compile(rf"(?:^|\ )([{OPENERS}]+)(?!{UNSPACED}|[{OPENERS}])", regex.V1)
_BEFORE_SPACE = regex.compile(rf"([{OPENERS}]+)\ ")


def for_model(text: str) -> str:
    """Move each opening slot before its space, so that the word after it has the same tokens as in plain text."""
    return _AFTER_SPACE.sub(r"\1 ", text)


def from_model(text: str) -> str:
    """Undo `for_model`."""
    return _BEFORE_SPACE.sub(r" \1", text).strip(" ")
