"""Finds a place in a translation for each mark that the model was not shown, or did not carry over."""

from collections.abc import Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from seqsmith.inference.protection.alignment import Losses, best_run, weighed, word_losses
from seqsmith.inference.protection.drafts import Draft
from seqsmith.inference.protection.marks import Mark, walk
from seqsmith.inference.protection.placing import BLANK, Place
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.text.slots import WORD

_BOUND = "\1"
_ALIGNED = 2.0  # the loss, in nats, above which a word is taken for the model's own translation of a term or a number


def project(model: Transformer, task: Task, drafts: Sequence[Draft]) -> None:
    """Give a place to every mark that lacks one."""
    if missing := [_Missing(draft, mark) for draft in drafts for mark in draft.unplaced]:
        answers = iter(word_losses(model, task, [question for one in missing for question in one.questions]))
        for one in missing:
            one.place(*(next(answers) for _ in one.questions))


class _Missing:
    def __init__(self, draft: Draft, mark: Mark) -> None:
        self._draft, self._mark = draft, mark
        self._words = np.array([word.span() for word in WORD.finditer(draft.text)], dtype=int).reshape(-1, 2)
        self._left, self._own, self._right = draft.source.written({mark: f"{_BOUND}\0{_BOUND}"}).split(_BOUND)
        self._expected = (len(self._left) + 1) / (len(self._left) + len(self._right) + 2)

        left, own, right = self._left, self._own, self._right
        before, after = WORD.split(left), WORD.split(right, maxsplit=1)
        whole, neighbours = left + own + right, [[*before[:-2], before[-1], own, right], [left, own, *after[::2]]]
        # The source without the mark's words, with nothing else, without the word before them, and without the next.
        parts = [left + right, own or whole, *(whole if mark.children else "".join(one) for one in neighbours)]
        self.questions = [(_tidy(whole), _tidy(part), _tidy(draft.text)) for part in parts]

    def place(self, without: Losses, alone: Losses, before: Losses, after: Losses) -> None:
        draft, mark, words, free = self._draft, self._mark, self._words, self._free()
        if not free.any():
            draft.places[mark] = (round(self._expected) * len(draft.text),) * 2
        elif mark.children and (copied := self._copied(free)):
            draft.places[mark] = copied
        elif mark.children or without[free].max() > _ALIGNED:
            first, last = best_run(weighed(without, free, self._expected), alone, len(WORD.findall(self._own)))
            draft.places[mark] = int(words[first, 0]), int(words[last, 1])
            draft.blank([] if mark.children else [draft.places[mark]])
        else:
            draft.places[mark] = (self._between(*(weighed(one, free, self._expected) for one in (before, after))),) * 2

    def _free(self) -> NDArray[np.bool_]:
        """Return which words are inside the marks that hold this one, and outside all that it is apart from."""
        free = np.array([self._draft.text[start] != BLANK for start in self._words[:, 0]], dtype=bool)
        for other, place in self._draft.places.items():
            if other not in walk(self._mark.children):
                free &= self._within(place) if self._mark in walk(other.children) else ~self._within(place)
        return free

    def _within(self, place: Place) -> NDArray[np.bool_]:
        return (self._words[:, 0] < place[1]) & (self._words[:, 1] > place[0])

    def _copied(self, free: NDArray[np.bool_]) -> Place | None:
        """Return where the translation has the mark's words untranslated, as it has names and code, if only once."""
        found = [one.span() for one in regex.finditer(rf"(?<!\w){regex.escape(self._own)}(?!\w)", self._draft.text)]
        return found[0] if len(self._own) > 3 and len(found) == 1 and free[self._within(found[0])].all() else None

    def _between(self, before: Losses, after: Losses) -> int:
        """Return the place beside the translation of a neighbouring word."""
        left, right = self._left.rstrip(), self._right.lstrip()
        if not WORD.search(left):
            return int(self._words[0, 0]) if left else 0
        if not WORD.search(right):
            return int(self._words[-1, 1]) if right else len(self._draft.text)
        if WORD.match(left[-1]) and (not WORD.match(right) or self._mark.glued[0] or before.max() > 2 * after.max()):
            return int(self._words[before.argmax(), 1])
        return int(self._words[after.argmax(), 0])


def _tidy(text: str) -> str:
    return " ".join(text.replace(BLANK, " ").split())
