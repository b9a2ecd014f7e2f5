"""Finds the places where a translation says the same thing over and over."""

import re

# Three times in a row is a loop, and twice is one for a whole phrase.
_LOOP = re.compile(r"(?i)(?=[^\W\d])(?:(.{2,80}?)(?:[ ,.-]{0,2}\1){2,}|(.{12,80}?)(?:[ ,]{1,2}\2)+(?!\w))")
_LONG_WORD = 24


def _loops(text: str) -> list[re.Match[str]]:
    return [match for match in _LOOP.finditer(text) if len(match[0]) > 7]


def _rounds(text: str) -> int:
    return max((match[0].lower().count((match[1] or match[2]).lower()) for match in _loops(text)), default=0)


def find_loops(translation: str, source: str) -> list[tuple[int, int]]:
    """Return the places of all but the first round of each loop, unless the source repeats itself as well."""
    words = translation.lower().replace(",", " ").replace(".", " ").split()
    if len(words) - len(set(words)) < 2 and max(map(len, words), default=0) < _LONG_WORD:
        return []  # This spares most lines the search, which is slow.
    if not (loops := _loops(translation)) or _rounds(translation) <= 2 * _rounds(source):
        return []
    return [(max(match.end(1), match.end(2)), match.end()) for match in loops]
