"""Restores the usual case of text in capitals, title case or lower case. A vocabulary tells which case is usual."""

from collections.abc import Callable

import regex

Cost = Callable[[str], int]  # how many tokens a word takes. The spelling that a corpus has most often takes fewest.

# Letters that are attached to a digit or to a sign, as in `A4`, `--force` and `file.txt`, are code and not words.
_WORD = regex.compile(r"(?<![\w/\\=]|\w\.|(?<!\w)-+)\p{Cased}[\p{Cased}\pM]*+(?![\w/\\=]|\.\w)")
_SENTENCE_START = regex.compile(r"(?<=^\W*|[.!?]\W+)")
_CASELESS = regex.compile(r"\p{Other_Letter}")
_ENDING = regex.compile(r"(?<=\w['’])")
_CAPITALS = regex.compile(r"(?<![^\s(\"'“‘„])\p{Lu}{2,}(?=[.,;:!?)\"'”’]*(?:\s|$))")


def upper(text: str) -> str:
    """Do `str.upper`, except that the i of Turkish and Azerbaijani keeps its dot."""
    return (text.replace("i", "İ") if regex.search("[ığəİ]", text) else text).upper()


def capitalised(text: str) -> str:
    return text[:1].title() + text[1:]


def _lower(word: str, cost: Cost) -> str:
    word = word.replace("İ", "i")
    return min(word.lower(), word.replace("I", "ı").lower(), key=cost) if "I" in word else word.lower()


def is_capitals(text: str) -> bool:
    """Return whether all letters are capitals. `str.isupper` would hold for Chinese with an acronym in it."""
    return text.isupper() and not _CASELESS.search(text)


def is_title(text: str) -> bool:
    """Return whether every word begins with a capital, apart from a few short ones."""
    words = text.split()
    small = [word for word in words if word[0].islower()]
    return len(words) - len(small) >= max(2, 2 * len(small)) and all(len(word) <= 4 for word in small)


def usual_case(text: str, cost: Cost) -> str:
    """Return the text as its corpus would have it, if it is all in capitals, in title case or in lower case."""
    capitals, title = text.isupper(), is_title(text)
    if not (capitals or title or text.islower()) or _CASELESS.search(text):
        return text
    # Names and German nouns have capitals too. It is a heading if a good part of its words are unusual with one.
    later = _WORD.findall(text)[1:] if title else []
    heading = len(later) > 1 and 4 * sum(cost(word.lower()) < cost(word) for word in later) >= len(later)

    def respelt(match: regex.Match[str]) -> str:
        word, small = match[0], _lower(match[0], cost)
        big = capitalised(small)
        if _ENDING.match(text, match.start()):
            return small if capitals else word
        if _SENTENCE_START.match(text, match.start()):
            usual = big if cost(big) <= cost(small) + (word != small) * 2 else small
            return min(usual, word, key=cost) if capitals else usual if word == small else word
        if capitals:
            return min(small, big, word, key=cost)
        if word == big:
            return small if cost(small) < cost(big) or (heading and cost(small) == 1) else word
        return big if not title and cost(big) == 1 < cost(small) else word

    return _WORD.sub(respelt, text)


def stressed_words(text: str, cost: Cost) -> list[tuple[int, int]]:
    """Return the places of the common words that are in capitals, and that a model could only read letter by letter."""
    common = (word for word in _CAPITALS.finditer(text) if cost(word[0].lower()) == 1)
    return [word.span() for word in common if cost(word[0]) >= max(2, 0.75 * len(word[0]))]
