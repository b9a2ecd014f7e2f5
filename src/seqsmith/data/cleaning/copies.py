"""Tells text that was left untranslated from a name or a code, which is rightly the same on both sides."""

from collections import Counter
from collections.abc import Iterable
from itertools import repeat

import regex

from seqsmith.text.scripts import UNSPACED, share
from seqsmith.utils.sequences import Texts

_PUNCTUATION = ".,:;!?()\"'“”„«»¿¡…-–"
_WORD = regex.compile(r"[\p{Letter}\p{Mark}]+(['’-][\p{Letter}\p{Mark}]+)*")
_CODE = regex.compile(r"[=_|\\]| --?\w|\b[a-z]{1,3}[A-Z]")
_LONGEST_NAME = 12  # in characters, for a script without spaces
_LONGEST_TERM = 4  # in words


def _words(text: str) -> list[str]:
    return list(map(str.strip, text.split(), repeat(_PUNCTUATION)))


class Copies:
    def __init__(self, translations: Iterable[Texts]) -> None:
        """Learn which words these pairs usually translate, and so seldom have on both sides."""
        changed, kept = Counter[str](), Counter[str]()
        for source, target in translations:
            left, right = set(_words(source.lower())), set(_words(target.lower()))
            changed.update(left ^ right)
            kept.update(left & right)
        self._translated = {word for word, count in changed.items() if count > max(1, 2 * kept[word])}
        self._kept = {word for word, count in kept.items() if 2 * count >= changed[word]}

    def is_untranslated(self, text: str, target: str) -> bool:
        """Judge a pair whose sides have the same letters, in whatever case."""
        if not text.isascii() and share(UNSPACED, text) > 0.5:
            return len(text) > _LONGEST_NAME
        written = [word for word in _words(text) if word]
        if len(written) <= _LONGEST_TERM and list(filter(str.isupper, text)) != list(filter(str.isupper, target)):
            return False  # A translator has given a loanword its capitals, as in sport and Sport.
        if _CODE.search(text):  # Keywords are ordinary words too, but most are short or have capitals.
            return any(
                word.isalpha() and word.islower() and len(word) > 3 and word in self._translated for word in written
            )
        # A word that is too rare to be known is taken for a name only if it has a capital.
        ordinary = sum(
            word.lower() in self._translated or (word[0].islower() and word.lower() not in self._kept)
            for word in written
            if _WORD.fullmatch(word)
        )
        # One ordinary word does not make a sentence of New York.
        may_be_name = len(written) <= 3 and not any(word[0].islower() for word in written)
        return ordinary > (0.5 if may_be_name else 0.2) * len(written)
