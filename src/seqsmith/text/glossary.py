"""Finds a glossary's terms in a source, and their translations in an output."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from seqsmith.text.case import capitalised
from seqsmith.text.invisible import visible
from seqsmith.text.scripts import UNSPACED

# Korean attaches its particles to a word, so there a term may end inside one, as in a script without spaces.
_LETTER = rf"[\w--{UNSPACED}]"
_INSIDE_WORD = regex.compile(rf"(?<=[{_LETTER}--\p{{Hangul}}]){_LETTER}|\pM", regex.V1)
_VOWEL = "[aeiouyąęаеиіоуыюяαεηιοω]"
_PLURAL = regex.compile(r"(?i)(?<=\p{Latin}{3})e?s\b")


class Term(NamedTuple):
    start: int
    end: int
    translation: str


class Glossary:
    """A term in lower case is found in any case. One with capitals is found as it is written, or all in capitals."""

    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        # By a term's first characters, which may follow a sign, as in `.NET`.
        self._terms = defaultdict[str, dict[str, str]](dict)
        for entry in entries:
            term, translation = (" ".join(unicodedata.normalize("NFC", visible(text)).split()) for text in entry)
            for form in (term, unicodedata.normalize("NFD", term)) if term and translation else ():
                self._terms[form[:3].lower()].setdefault(form, form if term == translation else translation)

    def __bool__(self) -> bool:
        return bool(self._terms)

    def find(self, text: str) -> Iterator[Term]:
        """Yield the terms of a text in order. Of those that begin at one place, the longest is taken."""
        start = 0
        while start < len(text) and self._terms:
            found = () if _INSIDE_WORD.match(text, start) else self._terms_at(text, start)
            if term := max(found, default=None, key=lambda ranked: ranked[0]):
                yield term[1]
            start = term[1].end if term else start + 1

    def _terms_at(self, text: str, start: int) -> Iterator[tuple[tuple[int, bool], Term]]:
        for key in {text[start : start + length].lower() for length in (1, 2, 3)}:
            for term, translation in self._terms.get(key, {}).items():
                end = start + len(term)
                written = text[start:end]
                if not (written in (term, term.upper()) or written.lower() == term):
                    continue
                if term == translation:
                    translation = written
                elif plural := _PLURAL.match(text, end):
                    end = plural.end()
                if not _INSIDE_WORD.match(text, end):
                    yield (len(term), written == term), Term(start, end, translation)


def find_translation(translation: str, text: str, exact: bool = False, loose: bool = False) -> list[tuple[int, int]]:
    """Return the places where a term's translation is used: with an ending, or as part of a compound.

    With `exact` it must stand by itself. With `loose`, a word's last vowel may also change.
    """
    words = [regex.escape(word) for word in translation.split()]
    if loose:
        words = [regex.sub(rf"(?<=\pL{{3}}){_VOWEL}$", _VOWEL, word) for word in words]
    pattern = (" " if exact else r"\w{0,3} ").join(words)
    if not exact:  # It may begin a sentence, or be the end of a compound.
        first = regex.escape(translation[0])
        rest = pattern.removeprefix(first)
        pattern = rf"(?:{first}|{regex.escape(capitalised(translation[0]))}|(?<=\w){first.lower()}){rest}"
    if exact or len(translation) < 5:
        ending = "" if exact else f"{_LETTER}{{0,3}}"
        pattern = rf"(?<!{_LETTER}(?={_LETTER})){pattern}(?={ending}(?!(?<=[{_LETTER}--\p{{Hangul}}]){_LETTER}))"
    return [match.span() for match in regex.finditer(pattern, text, flags=regex.V1)]
