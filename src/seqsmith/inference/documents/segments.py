"""A document's unit of text, with its inline codes, and how it is written for a model and read back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import regex

from seqsmith.text.layout import cut_near
from seqsmith.text.scripts import is_unspaced

SEPARATORS = " \t\r\n\xa0|·•"  # Text that has only these, at an end of a segment, is not for the model.
_STAND_IN = regex.compile(r"(</?g\d+>|<x\d+/>)")
_CONTROL = regex.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Code(NamedTuple):
    """Something in a segment that is not text. Two codes are a pair if one opens the name that the other closes."""

    original: Any
    opens: str = ""
    closes: str = ""


Segment = list[str | Code]


def has_words(segment: Segment) -> bool:
    return any(isinstance(item, str) and any(map(str.isalpha, item)) for item in segment)


def written(segment: Segment, escape: Callable[[str], str] = str) -> str:
    """Return a segment whose codes are text, such as tags, as it stands in a file."""
    return "".join(escape(item) if isinstance(item, str) else item.original for item in segment)


def partners(segment: Segment) -> dict[int, int]:
    """Return, for the place of each code of a well-nested pair, the place of the other."""
    found: dict[int, int] = {}
    unclosed: list[tuple[str, int]] = []  # the name and the place of each code that is open
    for place, item in enumerate(segment):
        if isinstance(item, Code) and item.opens:
            unclosed.append((item.opens, place))
        elif isinstance(item, Code) and any(name == item.closes for name, _ in unclosed):
            while (last := unclosed.pop())[0] != item.closes:
                pass
            found |= {last[1]: place, place: last[1]}
    return found


class ForModel:
    """A segment as `text`, in which short tags stand in for the codes. Codes around all of it are left out.

    `soft` matches white space that only wraps a sentence. The model gets one space for it. What the pattern's one
    group matches is put back into the translation, at even distances.
    """

    def __init__(self, segment: Segment, soft: regex.Pattern | None = None) -> None:
        pairs = partners(segment)
        start, end = _inside_wrapping(segment, pairs)
        self._items: dict[str, str | Code] = {}  # by their stand-ins
        texts = []
        for place, item in enumerate(segment[start:end], start):
            if isinstance(item, str):  # Text that looks like a stand-in needs one itself.
                texts.append(_STAND_IN.sub(lambda match: self._alone(match[0]), item))
            elif item.opens or item.closes:
                texts.append(f"<g{place}>" if item.opens else f"</g{pairs.get(place, place)}>")
                self._items[texts[-1]] = item
            else:
                texts.append(self._alone(item))
        before, text, after = "".join(texts).partition("".join(texts).strip())
        self._before, self._after = [*segment[:start], before], [after, *segment[end:]]
        parts = soft.split(text) if soft else [text]
        self.text = " ".join(parts[::2])
        self._breaks: list[list[str]] = [[]]  # for each line of `text`, the line breaks that were taken out of it
        for line, line_break in zip(parts[::2], [*parts[1::2], ""], strict=True):
            self._breaks += [[] for _ in range(line.count("\n"))]
            self._breaks[-1] += [line_break] if line_break else []

    def _alone(self, item: str | Code) -> str:
        self._items[stand_in := f"<x{len(self._items)}/>"] = item
        return stand_in

    def restored(self, translation: str) -> Segment | None:
        """Return the translation with the original codes, or None if it would damage the document."""
        lines, found = translation.strip().split("\n"), _STAND_IN.findall(translation)
        if len(lines) != len(self._breaks) or sorted(found) != sorted(self._items) or not self._nests(found):
            return None
        if not translation.strip() or not set(_CONTROL.findall(translation)) <= set(self.text):
            return None
        parts = _STAND_IN.split("\n".join(map(wrapped, lines, self._breaks)))
        return [*self._before, *(self._items.get(part, part) for part in parts if part), *self._after]

    def _nests(self, found: Sequence[str]) -> bool:
        """Return whether the pairs are well nested, or else in the order that they had."""
        old, new = ([tag for tag in tags if not tag.endswith("/>")] for tags in (self._items, found))
        codes: Segment = [Code(tag, closes=tag[2:]) if tag[1] == "/" else Code(tag, tag[1:]) for tag in new]
        return old == new or len(partners(codes)) == len(codes)


def _inside_wrapping(segment: Segment, pairs: dict[int, int]) -> tuple[int, int]:
    """Return the segment's bounds without the pairs around all of it, or separators and half pairs at its ends."""

    def is_loose(place: int) -> bool:
        item = segment[place]
        if isinstance(item, str):
            return not item.strip(SEPARATORS)
        return bool(item.opens or item.closes) and place not in pairs

    start, end = 0, len(segment)
    while start < end:
        if is_loose(start):
            start += 1
        elif is_loose(end - 1):
            end -= 1
        elif pairs.get(start) == end - 1:
            start, end = start + 1, end - 1
        else:
            break
    return start, end


def cut_between_words(text: str, place: int) -> int | None:
    cut = cut_near(text, place, pairs=False)
    return cut if cut and (text[cut - 1].isspace() or is_unspaced(text[cut - 1])) else None


def wrapped(line: str, breaks: Sequence[str]) -> str:
    """Put the line breaks into a line, evenly, as far as it has words for them."""
    text, done = line.strip(), line[: len(line) - len(line.lstrip())]
    for number, line_break in enumerate(breaks):
        if cut := cut_between_words(text, len(text) // (len(breaks) + 1 - number)):
            done, text = done + text[:cut].rstrip() + line_break, text[cut:]
    return done + text + line[len(line.rstrip()) :] if line.strip() else line
