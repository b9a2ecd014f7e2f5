"""Gives the model text that looks the same in the same characters."""

import unicodedata
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from seqsmith.config import DecodingSettings
from seqsmith.data.transforms.base import Transform, Translate, Translation
from seqsmith.tasks.base import Task
from seqsmith.text.invisible import visible
from seqsmith.text.markup import find_markup
from seqsmith.vocab import Vocabulary


def token_cost(vocab: Vocabulary, text: str) -> int:
    """Return how many tokens a text takes. An unknown token counts as several, because it hides what it stands for."""
    (tokens,) = vocab.encode([text])
    return len(tokens) + sum(3 for token in tokens if token == vocab.unk)


class Normalising(Transform):
    """Removes invisible characters, and writes accents as the vocabulary knows them. Markup is left as it is."""

    def __init__(self, task: Task, decoding: DecodingSettings) -> None:
        self._vocab, self._patterns = task.vocab.source, decoding.patterns

    def around_decoding(self, translate: Translate, lines: Sequence[str]) -> list[list[Translation]]:
        return translate([line if line.isascii() else self._normal(line) for line in lines])

    def _normal(self, line: str) -> str:
        indent, text, end = line.partition(line.strip() or line)
        bounds = [0, *(bound for span in find_markup(text, self._patterns) for bound in span[:2]), len(text)]
        parts = [text[start:stop] for start, stop in pairwise(bounds)]
        if any(map(str.isalpha, "".join(parts[::2]))):
            parts[::2] = (self._best_form(visible(part)) for part in parts[::2])
        return indent + "".join(parts) + end

    def _best_form(self, text: str) -> str:
        """Nearly all corpora have composed accents, but some do not, and in Bengali or Hindi many have neither form."""
        forms = list(dict.fromkeys([unicodedata.normalize("NFC", text), text, unicodedata.normalize("NFD", text)]))
        return min(forms, key=partial(token_cost, self._vocab)) if len(forms) > 1 else text
