"""Teaches a model where markup and terms belong, and to read text that lacks its capitals or its full stop."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count, takewhile
from random import Random
from typing import NamedTuple

import numpy as np

from seqsmith.config import Settings, fill_in, given, updated
from seqsmith.data.lexicon import Lexicon
from seqsmith.data.transforms.base import Transform
from seqsmith.tasks.base import Task
from seqsmith.tasks.languages import split_tags
from seqsmith.text.markup import find_markup
from seqsmith.text.numbers import NUMBER, compare_numbers
from seqsmith.text.slots import CLOSERS, HINT, OPENERS, SINGLES, SLOTS, WORD, for_model
from seqsmith.utils import UserError, log
from seqsmith.utils.sequences import Fields, Texts, concatenate
from seqsmith.vocab import Vocabulary

Sample = Callable[[int], list[Texts]]  # returns up to this many training pairs
Dictionary = dict[str, dict[str, float]]  # each lower-case word's translations, with their probabilities

_DICTIONARY_PAIRS = 16_000
# About this many tokens of an update are changed, so that the cost does not grow with the batch.
_CHANGED_TOKENS, _LEAST_SHARE, _MOST_SHARE = 512, 0.04, 0.25
_WITH_SLOTS, _LOWER_CASE, _WITHOUT_STOP = 0.8, 0.2, 0.15  # shares of the pairs that are changed
_KINDS = {"single": 8, "before": 1, "after": 1, "pair": 7, "term": 4}  # how often each is planted
_PLANTS, _PHRASE_WORDS = (1, 1, 1, 2, 2, 2, 3, 3, 4, 6), (1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6, 9)
_LEAST_PROBABILITY = 0.02


@lru_cache(maxsize=4)
def has_slots(vocab: Vocabulary) -> bool:
    """Return whether both sides of a vocabulary can spell the slots, and still know a word that touches one."""
    text = f"a{SLOTS} {SLOTS}"
    return all(not side.presegmented and side.decode(side.encode([text])) == [text] for side in (vocab.source, vocab))


def with_slots(settings: Settings, task: Task, sample: Sample, origin: Settings | None) -> Settings:
    """Choose whether a new run learns slots, and validates with protection. `origin` is a continued model's."""
    if not task.translates:
        return settings
    if settings.slots and not has_slots(task.vocab):
        if not (origin and origin.slots):
            raise UserError(
                "slots need a vocabulary with a token for each byte, and this one has none: give --no-slots"
            )
        log.info("The new vocabulary has no tokens for bytes, so the model goes on without its slots.")
        settings = updated(settings, {"slots": False})
    if "decoding.protect" not in given(settings) and _rewrites_numbers(sample(500), task.vocab):
        log.info("Most pairs change their numbers or have no letters, so decoding.protect is off for this model.")
        settings = fill_in(settings, {"decoding.protect": False})
    # A translator that has never seen a slot would not learn them well in the short run that adapts it.
    adapting, protect = origin is not None and origin.task == settings.task, settings.decoding.protect
    slots = protect and not adapting and has_slots(task.vocab)
    return fill_in(settings, {"slots": slots, "validation.protect": protect})


def _rewrites_numbers(pairs: Sequence[Texts], vocab: Vocabulary) -> bool:
    """Return whether protection would undo what most pairs teach, such as spelling numbers out."""

    def is_undone(source: str, target: str) -> bool:
        if not any(map(str.isalpha, source)):
            return source != target
        return any(compare_numbers([number[0] for number in NUMBER.finditer(source)], source, target))

    return 2 * sum(is_undone(*map(vocab.desegment, pair)) for pair in pairs) > len(pairs)


def learn_dictionary(pairs: Sequence[Texts]) -> Dictionary:
    numbers = [defaultdict[str, int](count().__next__) for _ in range(2)]
    sides = (
        concatenate([[number[word] for word in WORD.findall(text.lower())] for text in texts])
        for number, texts in zip(numbers, zip(*pairs, strict=True), strict=True)
    )
    lexicon, targets = Lexicon.learn(next(sides), next(sides), most=8), list(numbers[1])
    return {
        word: {targets[other]: chance for other, chance in zip(*row, strict=True) if chance > _LEAST_PROBABILITY}
        for word, *row in zip(numbers[0], lexicon.translations.tolist(), lexicon.probabilities.tolist(), strict=False)
    }


class _Plant(NamedTuple):
    kind: str
    source: range  # of words
    target: range


class Slots(Transform):
    """Swaps a pair's own markup for slots, or plants slots at words that translate each other.

    Most pairs are left as they are, so the model still takes markup as ordinary text where nothing replaces it.
    """

    def __init__(self, task: Task, batch_tokens: int, sample: Sample) -> None:
        self._task, self._dictionary = task, learn_dictionary(sample(_DICTIONARY_PAIRS))
        self._share = min(_MOST_SHARE, max(_LEAST_SHARE, _CHANGED_TOKENS / batch_tokens))

    def augment(self, stored: list[Fields], random: np.random.Generator) -> list[Fields]:
        places = np.flatnonzero(random.random(len(stored)) < self._share).tolist()
        if not places:
            return stored
        draw, vocabs = Random(int(random.integers(1 << 62))), (self._task.vocab.source, self._task.vocab)
        columns = zip(*(self._task.sides(stored[place]) for place in places), strict=True)
        pairs = list(zip(*(vocab.decode(column) for vocab, column in zip(vocabs, columns, strict=True)), strict=True))
        strangers = WORD.findall(" ".join(target for _, target in pairs))
        changed, stored = [self._changed(source, target, strangers, draw) for source, target in pairs], list(stored)
        for place, sides in zip(places, self._task.encode(changed), strict=True):
            if all(sides) and not self._task.excess(sides, self._task.room):
                stored[place] = tuple(map(np.array, sides))
        return stored

    def _changed(self, source: str, target: str, strangers: list[str], draw: Random) -> Texts:
        tags, rest = split_tags(source)
        if tags:
            source, target = self._changed(rest, target, strangers, draw)
            return f"{tags} {source}", target
        if find_markup(source) or find_markup(target):
            return _swapped(source, target, draw)
        if draw.random() < _WITHOUT_STOP and source[-1:] == "." and target[-1:] in ".。।":
            source, target = source[:-1].rstrip(), target[:-1].rstrip()
        if draw.random() < _LOWER_CASE:
            source = draw.choice([source.lower(), source.capitalize(), source.capitalize()])
        if draw.random() < _WITH_SLOTS:
            return _Planting(source, target, self._dictionary, draw).planted(strangers)
        return source, target


def _swapped(source: str, target: str, draw: Random) -> Texts:
    """Replace the pair's markup by slots, if both sides have the same and there are enough slots."""
    texts, found = [source, target], [find_markup(source), find_markup(target)]
    # Sorting matches the two sides' markup. Closing tags are left out of it, and follow their partners.
    ordered = [
        sorted((text[one.start : one.end], one.partner is None, n) for n, one in enumerate(spans) if not one.closes(n))
        for text, spans in zip(texts, found, strict=True)
    ]
    singles, pairs = _shuffled_slots(draw)
    kinds = [single for _, single, _ in ordered[0]]
    same = [one[:2] for one in ordered[0]] == [one[:2] for one in ordered[1]]
    if not same or kinds.count(True) > len(singles) or kinds.count(False) > len(pairs):
        return source, target
    chosen = [singles.pop() if single else pairs.pop() for single in kinds]
    for side, spans in enumerate(found):
        slots = {}
        for (*_, number), slot in zip(ordered[side], chosen, strict=True):
            slots[spans[number].partner or number], slots[number] = slot[-1], slot[0]
        for number, span in reversed(list(enumerate(spans))):
            texts[side] = texts[side][: span.start] + slots[number] + texts[side][span.end :]
    return tuple(map(for_model, texts))


def _shuffled_slots(draw: Random) -> tuple[list[str], list[str]]:
    """Return the single slots and the pairs in random order, so that the model learns all of them equally well."""
    return draw.sample(SINGLES, len(SINGLES)), draw.sample(list(map(str.__add__, OPENERS, CLOSERS)), len(OPENERS))


class _Planting:
    """One pair, whose words are linked to their translations."""

    def __init__(self, source: str, target: str, dictionary: Dictionary, draw: Random) -> None:
        # The words are at the odd places, and what lies between them at the even ones.
        self._parts, self._dictionary, self._draw = [WORD.split(source), WORD.split(target)], dictionary, draw
        self._words, self._others = ([word.lower() for word in parts[1::2]] for parts in self._parts)
        self._links: dict[int, int] = {}
        for place, word in enumerate(self._words):
            known, diagonal = dictionary.get(word, {}), (place + 0.5) / len(self._words) * len(self._others) - 0.5
            scores = [
                (known.get(other, 0.5) / (2 + abs(at - diagonal)) ** 2, at)
                for at, other in enumerate(self._others)
                if other in known or (other == word and (len(word) > 3 or not known or word.isdigit()))
            ]
            if scores:
                self._links[place] = max(scores)[1]

    def planted(self, strangers: list[str]) -> Texts:
        """Return the pair with a few slots. `strangers` are words of the target language."""
        plants: list[_Plant] = []
        wanted = min(self._draw.choice(_PLANTS), 1 + len(self._words) // 3)
        # Slots stand for names, numbers and terms more often than for short function words.
        weights = [
            (min(len(self._words[place]), 6) ** 2 + 36 * self._words[place].isdigit())
            * (3 if self._words[place] == self._others[at] else 1)
            for place, at in self._links.items()
        ]
        for first in self._draw.choices(list(self._links), weights, k=2 * wanted) if weights else ():
            plant = self._plant_at(first)
            if len(plants) < wanted and plant and all(_can_coexist(plant, other) for other in plants):
                plants.append(plant)
        singles, pairs = _shuffled_slots(self._draw)
        for plant in sorted(plants, key=lambda one: (len(one.source), one.kind == "pair")):  # from the inside out
            self._write(plant, pairs.pop() if plant.kind in ("pair", "term") else singles.pop(), strangers)
        return tuple(for_model("".join(parts)) for parts in self._parts)

    def _plant_at(self, first: int) -> _Plant | None:
        """Choose a phrase that begins with this word. No word outside it may be linked into its translation."""
        (kind,) = self._draw.choices(list(_KINDS), list(_KINDS.values()))
        length = self._draw.choice(_PHRASE_WORDS if kind == "pair" else _PHRASE_WORDS[:6])
        inside = [place for place in range(first, first + length) if place in self._links]
        linked = [self._links[place] for place in inside]
        source, target = range(first, inside[-1] + 1), range(min(linked), max(linked) + 1)
        if len(target) > 2 * len(source) or any(at in target for one, at in self._links.items() if one not in source):
            return None
        return _Plant(kind, source, target)

    def _write(self, plant: _Plant, slot: str, strangers: list[str]) -> None:
        spans = [slice(2 * words.start + 1, 2 * words.stop) for words in (plant.source, plant.target)]
        source, target = ("".join(parts[span]) for parts, span in zip(self._parts, spans, strict=True))
        if plant.kind == "term":
            if self._draw.random() < 0.2:  # The model must follow a hint even where it would have chosen another word.
                hint = target = self._draw.choice(strangers)
            else:
                hint = self._other_form(source.lower(), target) if self._draw.random() < 0.5 else target
            source += f"{HINT} {hint}"
        forms = {"single": "{0}", "before": "{0} {2}", "after": "{2}" + self._draw.choice([" ", ""]) + "{0}"}
        for parts, span, text in zip(self._parts, spans, (source, target), strict=True):
            written = forms.get(plant.kind, "{0}{2}{1}").format(slot[0], slot[-1], text)
            parts[span] = [written, *[""] * (span.stop - span.start - 1)]

    def _other_form(self, word: str, translation: str) -> str:
        """Return the shortest known translation with the same stem, as a glossary would give it."""
        for other in sorted(self._dictionary.get(word, ()), key=len):
            stem = sum(takewhile(bool, map(str.__eq__, other, translation.lower())))
            if stem >= max(3, len(other) - 2, len(translation) - 3):
                return translation[:stem] + other[stem:]
        return translation


def _can_coexist(one: _Plant, other: _Plant) -> bool:
    """Return whether two plants are apart on both sides, or one is a pair that holds the other on both sides."""

    def holds(outer: _Plant, inner: _Plant) -> bool:
        within = all(a[0] in b and a[-1] in b for a, b in zip(inner[1:], outer[1:], strict=True))
        return outer.kind == "pair" and within and inner != outer

    apart = all(a.stop <= b.start or b.stop <= a.start for a, b in zip(one[1:], other[1:], strict=True))
    return apart or holds(one, other) or holds(other, one)
