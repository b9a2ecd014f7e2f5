"""Removes the characters that a reader does not see, and that make a model read a word as another."""

import regex

from seqsmith.text.scripts import JOINER, UNSPACED

_WITHOUT_JOINERS = r"[\P{Letter}\p{Latin}\p{Cyrillic}\p{Greek}\p{Han}]--[\p{Mark}\p{Extended_Pictographic}]"
# A joiner spells words in Persian and the scripts of India, and a zero-width space parts words in Khmer and Burmese.
# Variation selectors, and the tags in the flags of regions, choose a glyph.
_INVISIBLE = regex.compile(
    rf"""
    [\p{{Default_Ignorable_Code_Point}}--[{JOINER}\u200b\p{{Variation_Selector}}\p{{Block=Tags}}\p{{Mongolian}}]]
    | (?<=^|[{_WITHOUT_JOINERS}--\p{{Emoji_Modifier}}]){JOINER}
    | (?<!{UNSPACED})\u200b | \u200b(?!{UNSPACED})
    """,
    regex.V1 | regex.VERBOSE,
)
_SPACE = regex.compile(r"[\p{Space_Separator}--[ \u3000]]", regex.V1)


def visible(text: str) -> str:
    """Return the text without soft hyphens, direction marks and their like, and with plain spaces for special ones."""
    return text if text.isascii() else _SPACE.sub(" ", _INVISIBLE.sub("", text))
