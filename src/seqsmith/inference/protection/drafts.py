"""Checks one of the model's outputs against its source, and notes where each mark is in it."""

from collections import Counter
from collections.abc import Iterable, Mapping

import regex

from seqsmith.data.transforms import Translation
from seqsmith.inference.protection.marks import CONTENT, Mark, Source
from seqsmith.inference.protection.placing import BLANK, Place, arranged, assembled, count_moved
from seqsmith.text.case import Cost
from seqsmith.text.glossary import find_translation
from seqsmith.text.loops import find_loops
from seqsmith.text.markup import find_markup
from seqsmith.text.numbers import compare_numbers
from seqsmith.text.slots import OPENERS, from_model

_CONTROL = regex.compile(r"[\x00-\x08\x0e-\x1b\x7f]")


class Draft:
    """`forms` says how each mark was written for the model."""

    def __init__(self, source: Source, forms: Mapping[Mark, str], output: Translation) -> None:
        self.source, self.forms, self.output = source, forms, output
        self.text = from_model(output.text)
        self.places: dict[Mark, Place] = {}
        self.failed: list[Mark] = []  # the marks that the model was shown, and did not carry over
        self._done: list[Mark] = []  # the terms and numbers that are right as the model wrote them
        self.faults = 0.0
        for mark, form in forms.items():
            if form and form[0] in OPENERS:
                self._read_pair(mark, form)
            elif form and CONTENT not in form and form != mark.other:
                self._read_stand_in(mark, form)
        self.text = _CONTROL.sub(BLANK, self.text)
        self._remove_invented_markup()
        loops = find_loops(self.text, source.plain.replace(BLANK, ""))
        self.blank(loops)
        self._read_terms()
        self.invented = self._read_numbers()
        self.overran = bool(loops) or output.cut
        moved = count_moved(arranged(source.marks, self.places, (0, len(self.text))), self.places) if self.places else 0
        self.faults += len(self.failed) + len(self.invented) + moved + 2 * self.overran
        self.faults += 2 * (not any(map(str.isalpha, self.text)))  # It has kept the markup, and dropped the words.

    def blank(self, places: Iterable[Place]) -> None:
        for start, end in places:
            self.text = self.text[:start] + BLANK * (end - start) + self.text[end:]

    def _read_pair(self, mark: Mark, form: str) -> None:
        found = regex.search(rf"{form[0]} *([^{form[0]}{form[-1]}]*[^ {form[0]}{form[-1]}]) *{form[-1]}", self.text)
        if found:
            self.places[mark] = found.span(1)
        elif mark.kind != "term":
            self.failed.append(mark)

    def _read_stand_in(self, mark: Mark, form: str) -> None:
        found = [one.span() for one in regex.finditer(form + r"(?!\d)" if form[-1].isdigit() else form, self.text)]
        self.blank(found)
        if found:
            self.places[mark] = found[0]
            self.faults += len(found) > 1
        else:
            self.failed.append(mark)

    def _remove_invented_markup(self) -> None:
        """Remove markup, and signs that would break the real markup, unless the source's own text has such signs."""
        text, plain = self.text, self.source.plain
        markup = "".join(self.source.text[span.start : span.end] for span in self.source.spans)
        found = [span[:2] for span in find_markup(text.replace(BLANK, " ")) if span.kind != "entity" or "&" in markup]
        found = [(start, end) for start, end in found if text[start].isalnum() or text[start] not in plain]
        if not markup:  # With --allow-unknown a model may write this, and here it can break nothing.
            found = [(start, end) for start, end in found if text[start:end] != "<unk>"]
        if strays := [sign for sign in "%{}<>" if sign in markup and sign not in plain]:
            found += [(place, place + 1) for place, sign in enumerate(text) if sign in strays]
        self.blank(found)
        self.faults += bool(found)

    def _read_terms(self) -> None:
        unused = self.text
        for mark in self.source.promised:
            if mark.kind != "term" or (mark.is_kept and self.forms[mark] != CONTENT):
                continue
            start, end = self.places.get(mark, (0, 0))
            inside = find_translation(mark.other, unused[start:end], loose=True)
            found = [(start + one, start + other) for one, other in inside]
            if found := found or find_translation(mark.other, unused, exact=mark.is_kept):
                start, end = found[0]
                unused = unused[:start] + BLANK * (end - start) + unused[end:]
                if not mark.is_kept:
                    self.places.pop(mark, None)
                    self._done.append(mark)
                    continue
                self.places[mark] = start, end
            elif mark in self.places:  # The model has shown where the term belongs, and misspelt it.
                self.faults += 0.5
            else:
                self.failed.append(mark)
            self.blank([(start, end)])

    def _read_numbers(self) -> list[Place]:
        """Return the places of invented numbers. One that stands for a lost number gives that its place."""
        numbers = [mark for mark in self.source.promised if mark.kind == "number" and self.forms[mark] == CONTENT]
        in_terms = [number for mark in self._done for number in regex.findall(r"\d+", mark.other)]
        lost, invented = compare_numbers([mark.text for mark in numbers] + in_terms, self.source.plain, self.text)
        missing = [numbers[index] for index in lost if index < len(numbers)]
        self.blank(invented)
        self.places |= zip(missing, invented, strict=False)
        self.failed += missing
        self._done += [mark for mark in numbers if mark not in missing]
        return invented[len(missing) :]

    @property
    def unplaced(self) -> list[Mark]:
        return [mark for mark in self.source.promised if mark not in self.places and mark not in self._done]

    def finished(self, cost: Cost) -> str:
        """Return the translation with all its marks. `cost` is the target vocabulary's."""
        source, text = self.source, self.text
        if source.plain[0].islower() and source.marks[0].text[:1].isupper():  # The capital was only for the model.
            first = text.partition(" ")[0].rstrip(",.:")
            if source.plain.startswith(first.lower()) or cost(first.lower()) == 1:
                text = text[:1].lower()[:1] + text[1:]
        if source.trail and not source.plain.endswith(".") and text.endswith("."):
            text = text[:-1] + BLANK
        if not (source.spans or source.capitals or self.places or BLANK in text):
            return text
        placed = arranged(source.marks, self.places, (0, len(text)))
        result = source.lead + assembled(text, placed, source.capitals) + source.trail
        if source.spans and _markup(source.text) - _markup(result):  # A word or a sign has become part of a URL, say.
            return " ".join([source.lead, assembled(text, placed, source.capitals, spaced=True), source.trail]).strip()
        return result


def _markup(text: str) -> Counter[str]:
    return Counter(text[span.start : span.end] for span in find_markup(text))
