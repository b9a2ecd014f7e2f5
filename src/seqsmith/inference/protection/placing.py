"""Puts marks into a translation. Wherever they are wished to be, each comes out once, and nested as in the source."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex

from seqsmith.inference.protection.marks import Mark
from seqsmith.text.case import capitalised, upper
from seqsmith.text.scripts import UNSPACED

Place = tuple[int, int]
BLANK = "\0"  # overwrites what is to be deleted from a translation, so that all places in it stay the same

# While spaces are set right, these stand for inserted text, for a tag, and for where a space is wanted or unwanted.
_INSERTED, _TAG, _APART, _JOINED = "\1\2\3\4"
_WORDLIKE = rf"[[\w\x01]--{UNSPACED}]"
_SPACING = [
    (regex.compile(pattern, regex.V1), replacement)
    for pattern, replacement in [
        (r"(?<=[^\x03\x04]|^)[ ]\x00+(?=[,.;:!?)]|$)|\x00", ""),
        (r"[ \x03]*\x04[ \x03\x04]*", ""),
        (rf"(?<={_WORDLIKE}\x02*)\x03+(?=\x02*{_WORDLIKE})", " "),
        (r"\x03|^[ \x03]+|[ \x03]+$", ""),
        (r" {2,}", " "),
    ]
]


class Placed(NamedTuple):
    mark: Mark
    place: Place
    children: list["Placed"]


def with_places(marks: list[Mark], places: Mapping[Mark, Place]) -> Iterator[Mark]:
    """Yield the outermost of the marks that have a place."""
    for mark in marks:
        yield from [mark] if mark in places else with_places(mark.children, places)


def arranged(marks: list[Mark], places: Mapping[Mark, Place], within: Place) -> list[Placed]:
    """Return the marks in the order of the translation, each moved as far as it must be to fit."""
    siblings, (low, high), result = list(with_places(marks, places)), within, []
    in_turn = (mark for mark in siblings if mark.ordered)
    for wishing in sorted(siblings, key=places.__getitem__):
        mark, start = next(in_turn) if wishing.ordered else wishing, min(max(places[wishing][0], low), high)
        low = min(max(places[wishing][1], start), high)
        result.append(Placed(mark, (start, low), arranged(mark.children, places, (start, low))))
    return result


def count_moved(placed: list[Placed], places: Mapping[Mark, Place]) -> int:
    return sum((one.place != places[one.mark]) + count_moved(one.children, places) for one in placed)


def assembled(text: str, placed: list[Placed], capitals: bool, spaced: bool = False) -> str:
    """Return the translation with its marks. With `spaced`, markup that stands alone gets a space on both sides."""
    inserted: list[str] = []

    def part(children: list[Placed], within: Place, capitals: bool) -> str:
        result, done, cased = "", within[0], upper if capitals else str
        for mark, (start, end), inner in children:
            result += cased(text[done:start])
            if mark.kind == "capitals":
                result += part(inner, (start, end), True)
            elif mark.kind == "pair":
                inserted.append(mark.text)
                if mark.glued[0] and result.rstrip(f" {BLANK}").endswith(_TAG):
                    result += _JOINED
                result += _TAG + part(inner, (start, end), capitals) + _TAG
                inserted.append(mark.other)
            else:
                term = cased(capitalised(mark.other) if not start and mark.text[0].isupper() else mark.other)
                inserted.append(term if mark.kind == "term" and not mark.is_kept else mark.text)
                left, right = (" " if spaced else _JOINED if glued else _APART for glued in mark.glued)
                result += left + _INSERTED + right + cased(text[start:end])
            done = end
        return result + cased(text[done : within[1]])

    result = part(placed, (0, len(text)), capitals)
    for pattern, replacement in _SPACING:
        result = pattern.sub(replacement, result)
    upcoming = iter(inserted)
    return regex.sub("[\1\2]", lambda _: next(upcoming), result)
