"""A source as a tree of marks: its plain text, and the things in it whose translation is guaranteed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import regex

from seqsmith.text.case import Cost, is_capitals, stressed_words, usual_case
from seqsmith.text.glossary import Glossary
from seqsmith.text.markup import Span, find_markup, is_filled_by_position
from seqsmith.text.numbers import NUMBER
from seqsmith.text.scripts import UNSPACED

CONTENT = "\0"  # In a mark's form, this stands for its own text or its children's.

# A skeleton is the source with each piece of markup replaced by one of these, and padded with \0 to the same length.
# Markup is "spoken" if it is a part of the sentence, as a placeholder is, and "silent" if not, as <br> is.
_SPOKEN, _SILENT, _OPENING, _CLOSING = "\1\2\3\4"
_SILENT_MARKUP = regex.compile(
    r"(?s)<(?:.*[/=!?].*|[a-z]{1,2}\d*|\d+|div|span|strong|code|font|sub|sup)>|&(?:nbsp|shy|#160);|\{\\.*|\\.|[\0-\x1b].*"
)
_ONE = r"[\x01\x02]\x00*+"
_QUOTED = rf"(?:'{_ONE}'|\"{_ONE}\"|\({_ONE}\)|\[{_ONE}\]|{_ONE})"
_UNIT = regex.compile(rf"{_QUOTED}(?:[^\w\x00-\x04]{{0,3}}?{_QUOTED})*|[\x03\x04]\x00*")
_LEAD = regex.compile(r"(?:\s|\x02\x00*|\x01\x00*:\s)*")
_TRAIL = regex.compile(rf"(?r)(?:\s|\x02\x00*|:\s{_QUOTED.replace('*+', '*')}\.?)*")
_LETTER, _SIGNIFICANT = regex.compile(r"\pL"), regex.compile(r"[\pL\x01\x03\x04]")
_IN_WORD = regex.compile(rf"[\w--{UNSPACED}]", regex.V1)
_AFTER_ELEMENT = regex.compile(r"(?<=[^\s\x00\x04](?:\x04\x00*)+)")
_SPACES = regex.compile(" {2,}")
_MAY_HAVE_MARKS = regex.compile(r"\d|\p{Lu}\p{Lu}")


@dataclass(eq=False)
class Mark:
    """`single` is markup that stands alone, `pair` two tags, and `capitals` a word that is stressed."""

    kind: Literal["text", "single", "pair", "term", "number", "capitals"]
    text: str  # as the source has it. For a pair, the opening tag.
    other: str = ""  # a pair's closing tag, or a term's translation
    children: list["Mark"] = field(default_factory=list)
    ordered: bool = False  # whether it must keep its place among the other such marks, as %s must
    silent: bool = False
    glued: tuple[bool, bool] = (False, False)  # whether it touches a word or an element on its left, and its right

    @property
    def is_kept(self) -> bool:
        """Whether it is a term that is to be left alone."""
        return self.kind == "term" and self.text == self.other


def walk(marks: Iterable[Mark]) -> Iterator[Mark]:
    """Yield each mark before those inside it."""
    for mark in marks:
        yield mark
        yield from walk(mark.children)


class Source:
    """`lead` and `trail` are the markup around the text, which needs no model. Without letters there are no `marks`."""

    def __init__(self, text: str, patterns: Sequence[str], glossary: Glossary, cost: Cost) -> None:
        self.text, self._glossary, self._cost = text, glossary, cost
        self.spans = find_markup(text, patterns)
        self._skeleton = _skeleton(text, self.spans) if self.spans else text
        start, end = self._core() if self.spans else (0, len(text))
        self.lead, self.trail = text[:start], text[end:]
        self.plain = self._skeleton[start:end]
        self.capitals = is_capitals(self.plain)
        self.marks = self._tree(start, end) if _LETTER.search(self.plain) else []
        self.promised = [mark for mark in walk(self.marks) if mark.kind != "text"]
        self._restore_case()

    def _core(self) -> tuple[int, int]:
        def trimmed(start: int, end: int) -> tuple[int, int]:
            start = _LEAD.match(self._skeleton, start, end).end()
            return start, _TRAIL.match(self._skeleton, start, end).start()

        start, end = trimmed(0, len(self.text))
        for span in self.spans:
            if self._skeleton[span.start] == _OPENING and span.start >= start:
                closing = self.spans[span.partner or 0]
                if _SIGNIFICANT.search(self._skeleton[start : span.start] + self._skeleton[closing.end : end]):
                    break
                start, end = trimmed(span.end, closing.start)
        return start, end

    def _tree(self, start: int, end: int) -> list[Mark]:
        open_marks = [Mark("pair", "")]
        for unit in _UNIT.finditer(self._skeleton, start, end):
            open_marks[-1].children += self._in_text(self.text[start : unit.start()])
            start, text = unit.end(), self.text[unit.start() : unit.end()]
            left, right = (bool(_IN_WORD.match(self._skeleton, at)) for at in (max(0, unit.start() - 1), unit.end()))
            if unit[0][0] == _CLOSING:
                pair = open_marks.pop()
                pair.other, pair.ordered = text, any(mark.ordered for mark in pair.children)
                pair.silent |= left and right
            elif unit[0][0] == _OPENING:  # A tag inside a word is hidden from the model, which would see two words.
                abuts = right and bool(_AFTER_ELEMENT.match(self._skeleton, unit.start()))
                open_marks[-1].children.append(Mark("pair", text, silent=left and right, glued=(abuts, False)))
                open_marks.append(open_marks[-1].children[-1])
            else:
                inside = [span for span in self.spans if unit.start() <= span.start < unit.end()]
                ordered = any(
                    is_filled_by_position(self.text[one.start : one.end]) or (one.kind == "tag" and one.partner is None)
                    for one in inside
                )
                single = Mark("single", text, ordered=ordered, silent=_SPOKEN not in unit[0], glued=(left, right))
                open_marks[-1].children.append(single)
        return open_marks[0].children + self._in_text(self.text[start:end])

    def _in_text(self, text: str) -> list[Mark]:
        found = [(one.start, one.end, Mark("term", "", one.translation)) for one in self._glossary.find(text)]
        if _MAY_HAVE_MARKS.search(text):
            found += [(one.start(), one.end(), Mark("number", "")) for one in NUMBER.finditer(text)]
            found += [(*word, Mark("capitals", "")) for word in stressed_words(text, self._cost) if not self.capitals]
        marks, done = [], 0
        for start, end, mark in sorted(found, key=lambda one: one[0]):
            if start >= done:
                mark.text = text[start:end]
                if mark.kind == "capitals":
                    mark.text, mark.children = "", [Mark("text", mark.text.lower())]
                marks += [Mark("text", text[done:start]), mark]
                done = end
        return [mark for mark in [*marks, Mark("text", text[done:])] if mark.text or mark.children]

    def _restore_case(self) -> None:
        leaves = [mark for mark in walk(self.marks) if not mark.children]
        is_free = [mark.kind in ("text", "term") and not mark.is_kept for mark in leaves]
        text = "\0".join(mark.text if free else "0" for mark, free in zip(leaves, is_free, strict=True))
        self.capitals = is_capitals(text)
        for mark, free, usual in zip(leaves, is_free, usual_case(text, self._cost).split("\0"), strict=False):
            if free and usual != mark.other:
                mark.text = usual

    def written(self, forms: Mapping[Mark, str]) -> str:
        """Return the text with each mark in its form. Markup without a form is left out."""
        return _SPACES.sub(" ", _written(self.marks, forms)).strip()


def _written(marks: list[Mark], forms: Mapping[Mark, str]) -> str:
    text = ""
    for mark in marks:
        content = _written(mark.children, forms) if mark.children else "" if mark.kind == "single" else mark.text
        form = forms.get(mark, CONTENT).replace(CONTENT, content.strip())
        left = mark.glued[0] or content[:1].isspace()
        right = mark.glued[1] or content[-1:].isspace()
        text += f"{' ' if left else ''}{form}{' ' if right else ''}"
    return text


def _skeleton(text: str, spans: list[Span]) -> str:
    skeleton = list(text)

    def cover(start: int, end: int, sign: str) -> None:
        skeleton[start:end] = sign.ljust(end - start, "\0")

    for index, span in enumerate(spans):
        silent = span.kind == "emoji" or _SILENT_MARKUP.fullmatch(text, span.start, span.end)
        sign = _CLOSING if span.closes(index) else _OPENING if span.partner else _SILENT if silent else _SPOKEN
        cover(span.start, span.end, sign)
        if sign == _CLOSING:  # A pair with nothing to translate in it is carried over whole.
            start = spans[span.partner or 0].start
            if not _LETTER.search(inside := "".join(skeleton[start : span.end])):
                cover(start, span.end, _SPOKEN if regex.search(r"[\d\x01]", inside) else _SILENT)
    return "".join(skeleton)
