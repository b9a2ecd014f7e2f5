"""Finds numbers, and compares those of a translation with its source's, however each language writes them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from seqsmith.text.scripts import CJK

_THOUSANDS = r"\d{1,3}(?:,\d\d)*(?:[ ,.'’\u00a0\u202f\u066c]\d{3}(?!\d))+"
_MYRIADS = "万萬亿億千兆만억천조"
# Letters before the digits belong to them, as in `A4`.
NUMBER = regex.compile(rf"(?<![A-Za-z])[A-Za-z]*+(?:(?P<whole>{_THOUSANDS})|\d+)(?:[.,:\u066b{_MYRIADS}]\d+)*")
_DIGITS = regex.compile(r"\d+")
# Languages count large numbers in other units: 5 billion is 5.000 millones, 50亿 or 500 crore.
_SCALED = regex.compile(
    rf"(?i)\d\s?(?:[{_MYRIADS}]|[mb]il[lhjiy]|trill|милли|мл[нр]|тыс|thousand|lakh|crore|लाख|करो|(?:mil|k|m|bn)\b)"
)
_AFTERNOON = regex.compile(r"(?i)\d\s?p\.?\s?m\b")
_NUMERAL = regex.compile(r"\p{Numeric_Type=Numeric}")  # such as 三 and ½
_COUNTER = regex.compile(rf"[[{CJK}\p{{Hangul}}]&&\p{{Letter}}]", regex.V1)  # March is 3月


def _values(number: regex.Match[str], scaled: bool, afternoon: bool) -> Counter[str]:
    """Return a number's groups of digits. They are compared in any order, because dates are written in several."""
    whole = "".join(_DIGITS.findall(number["whole"] or ""))
    groups = [whole] if whole else []
    groups += _DIGITS.findall(number.string, number.end("whole") if whole else number.start(), number.end())
    groups = ["".join(str(unicodedata.decimal(digit, 0)) for digit in group) for group in groups]
    if scaled:
        return Counter(["".join(groups).strip("0")])
    if afternoon and len(groups[0]) <= 2:
        groups[0] = str(int(groups[0]) % 12)
    return Counter(groups[:1] + [group for group in groups[1:] if group != "00"])  # 7:00 is 7 o'clock


def compare_numbers(numbers: Sequence[str], source: str, translation: str) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the indices of those of a source's `numbers` that are lost, and the places of the invented ones."""
    if not numbers and not _DIGITS.search(translation):
        return [], []
    scaled, afternoon = (bool(one.search(source) or one.search(translation)) for one in (_SCALED, _AFTERNOON))
    # Of the `F1` that a translation has twice and the `A1` that it has once, the second `F1` is the invented one.
    found, spare = list[regex.Match[str]](), Counter(numbers)
    for number in NUMBER.finditer(translation):
        found.insert(0 if spare[number[0]] > 0 else len(found), number)
        spare[number[0]] -= 1
    wanted = [_values(NUMBER.match(number), scaled, afternoon) for number in numbers]
    written = [_values(number, scaled, afternoon) for number in found]
    lost = _unmatched(wanted, written, whole=[number.count(".") == 1 for number in numbers])
    kept = [number for index, number in enumerate(wanted) if index not in lost]
    invented = [found[index] for index in _unmatched(written, kept, whole=[False] * len(written))]
    if not lost:
        invented = [one for one in invented if not (_NUMERAL.search(source) or _COUNTER.match(translation, one.end()))]
    return lost, sorted(number.span() for number in invented)


def _unmatched(numbers: list[Counter[str]], others: list[Counter[str]], whole: list[bool]) -> list[int]:
    """Return the indices of the numbers that the others lack. Unless one must stay `whole`, it may be in parts."""
    unequal, spare = [], list(others)
    for index, number in enumerate(numbers):
        if number in spare:
            spare.remove(number)
        else:
            unequal.append(index)
    unmatched, groups = [], sum(spare, Counter[str]())
    for index in unequal:
        if numbers[index] <= groups and not whole[index]:
            groups -= numbers[index]
        else:
            unmatched.append(index)
    return unmatched
