"""Facts about writing systems, from Unicode's tables. The constants are sets of characters for `regex.V1` patterns."""

from functools import cache

import regex

# Chinese and Japanese, with their punctuation and full-width forms. They have no spaces, even between sentences.
CJK = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Block=Hiragana}\p{Block=Katakana}"
    r"\p{Block=CJK_Symbols_And_Punctuation}\p{Block=Halfwidth_And_Fullwidth_Forms}]"
)
# Every script without spaces between its words. Thai, Lao, Khmer and Burmese, in which a line can be broken only with
# a dictionary, have the class Complex_Context. They and Tibetan do put a space after a sentence or a clause.
UNSPACED = rf"[{CJK}\p{{Line_Break=Complex_Context}}\p{{Tibetan}}\p{{Yi}}\p{{Javanese}}\p{{Balinese}}]"
# The zero-width joiner and non-joiner, which are part of a word's spelling in Persian, Sinhala and other languages.
JOINER = r"\p{Join_Control}"


@cache
def _runs(characters: str) -> regex.Pattern:
    return regex.compile(f"{characters}+", regex.V1)


def is_in(characters: str, text: str) -> bool:
    """Return whether the text is made only of characters of this set, and is not empty."""
    return _runs(characters).fullmatch(text) is not None


def is_cjk(character: str) -> bool:
    return is_in(CJK, character)


def is_unspaced(character: str) -> bool:
    """Return whether the character belongs to a script that has no spaces between its words."""
    return is_in(UNSPACED, character)


def share(characters: str, text: str) -> float:
    """Return the share of the text's letters that are in this set, such as `UNSPACED` or `\\p{Hangul}`."""
    letters = "".join(_runs(r"\p{Letter}").findall(text))
    return sum(map(len, _runs(characters).findall(letters))) / max(1, len(letters))


def drop_spaces_before_cjk(text: str) -> str:
    return _runs(f"(?: (?={CJK}))").sub("", text)
