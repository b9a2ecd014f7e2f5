"""The layout of a text: line breaks, indentation, bullets and columns. And where to cut a text that is too long."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise

import regex

from seqsmith.text.markup import find_markup
from seqsmith.text.scripts import JOINER
from seqsmith.text.sentences import AFTER_ORDINAL, inside_markup, split_sentences

Parts = list[str]  # layout and pieces by turns, which join to a text. The first and the last are layout, perhaps empty.

# A line break, a tab, the escape for one, or the spaces that align a column.
_BREAK = r"(?:[\n\r\t\v\f\x85\u2028\u2029]|\\[nrt](?![a-z])|\ {3})"
_BULLET = rf"""(?:
    [-*+–—·•‣⁃∙▪▫■□●○◦◆◇►▸➢✓]\h | \#{{1,6}}\h | >+\h | \[[\ xX]\]\h | [•・●■]
    | \d{{1,3}}(?:\.\d{{1,3}})*\.\h(?!{AFTER_ORDINAL}) | \d{{1,3}}(?:\.\d{{1,3}}){{2,}}\h
    | \(?(?:\d{{1,3}}|[A-Za-z]|[ivx]{{2,4}})\)\h
)"""
_LAYOUT = regex.compile(rf"(?:^|(?<!\s)\s*?{_BREAK})(?:\s|{_BREAK}|{_BULLET})*+|(?<!\s)\s+$", regex.VERBOSE)
_ENDS_SENTENCE = regex.compile(r"(?r)\p{Sentence_Terminal}[\p{Quotation_Mark}\p{Pe}\s]*")

# Where a long text may be cut, best first. Each match ends at such a place.
_CUTS = [
    regex.compile(pattern, regex.V1)
    for pattern in (
        r"\p{Sentence_Terminal}\s+|[。！？]+(?=\pL)",
        r"\p{Terminal_Punctuation}\s+|[，；：、]",
        r"(?<!@@|\s)\s+|[\u200b་]",  # Khmer may have invisible spaces, and Tibetan has a dot after each syllable.
        r"\s+",
        # Between graphemes, but not between a consonant and a vowel that is written before or after it, or a final.
        r"\X(?<![\p{Logical_Order_Exception}\p{Indic_Syllabic_Category=Invisible_Stacker}" + JOINER + "])"
        r"(?![\pM\p{Indic_Syllabic_Category=Vowel_Dependent}--\p{Logical_Order_Exception}]|\pL\u1037?\u103a)",
    )
]


def refined(parts: Parts, split: Callable[[str], Parts]) -> Parts:
    """Split each piece further."""
    finer = parts[:1]
    for piece, gap in zip(parts[1::2], parts[2::2], strict=True):
        first, *rest = split(piece)
        finer[-1] += first
        finer += rest
        finer[-1] += gap
    return finer


def with_gaps(texts: Iterable[str]) -> Parts:
    """Return each text as a piece, with the white space around it as layout."""
    parts = [""]
    for text in texts:
        before, piece, after = text.partition(text.strip()) if text.strip() else (text, "", "")
        parts[-1] += before
        parts += [piece, after] if piece else []
    return parts


def split_layout(text: str, patterns: Sequence[str] = ()) -> Parts:
    """Split at line breaks, tabs and columns, and take the indentation and the bullets off each line."""
    first, *others = (match.span() for match in _LAYOUT.finditer(text))
    if others:
        inside = inside_markup(text, patterns, pairs=False)
        others = [(start, end) for start, end in others if not (inside[start] or inside[end])]
    cuts = list(chain(first, *others))
    if cuts[-1] < len(text):
        cuts += [len(text), len(text)]
    return [text[start:end] for start, end in pairwise(cuts)]


def unwrap_element(text: str, patterns: Sequence[str] = ()) -> Parts:
    """If the text is one element around several whole sentences, such as a paragraph, make its tags layout."""
    spans, start, end = find_markup(text, patterns), 0, len(text)
    for span in spans:
        if span.start != start or not span.partner or spans[span.partner].end != end:
            break
        start, end = span.end, spans[span.partner].start
    inner = text[start:end]
    if start and _ENDS_SENTENCE.match(inner) and len(split_sentences(inner)) > 1:
        return [text[:start], inner, text[end:]]
    return ["", text, ""]


def cut_near(text: str, place: int, patterns: Sequence[str] = (), pairs: bool = True) -> int | None:
    """Return where to cut near `place`: after a sentence or a clause, or else between words, or else graphemes.

    It is never inside a tag or a placeholder. With `pairs`, it is between two tags only if it cannot be elsewhere.
    """
    in_pairs, in_markup = inside_markup(text, patterns, pairs), inside_markup(text, patterns, pairs=False)
    tries = [(cut, barred, place // 2) for barred in (in_pairs, in_markup) for cut in _CUTS[:3]]
    for cut, barred, reach in (*tries, *((cut, in_markup, len(text)) for cut in _CUTS[2:])):
        ends = (match.end() for match in cut.finditer(text, max(0, place - reach), place + reach + 8))
        if found := [end for end in ends if end <= place + reach and end < len(text) and not barred[end]]:
            return min(found, key=lambda end: abs(end - place))
    return None


def halve(text: str, patterns: Sequence[str] = ()) -> tuple[str, str]:
    """Cut near the middle, and if there is no good place, anywhere."""
    cut = cut_near(text, len(text) // 2, patterns) or len(text) // 2
    return text[:cut], text[cut:]
