"""Chooses the columns of a table, or the fields of records, that hold the text."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from seqsmith.data.readers.reading import Reading
from seqsmith.text.languages import english_name, match, parse
from seqsmith.utils import UserError

MAX_COLUMNS = 1000
SAMPLE_ROWS = 500
TEXT_KEYS = ("content", "text")

_AFFIX = r"(?:[ ._-]?(?:text|sentence|sent|segment|string|term|[a-z]{2}(?<=[ ._-]..)|\d+))?(?: ?\(.*\)|: ?\S+)?"
SOURCE_NAME = re.compile(
    rf"(source|src|input|original|text|sentence|question|prompt|article|document|mr|msgid|term|原文)s?{_AFFIX}", re.I
)
TARGET_NAME = re.compile(
    r"(target|tgt|trg|output|translation|translated|reference|ref|answer|completion|response|summary|summaries|msgstr"
    rf"|[译譯訳]文)s?{_AFFIX}",
    re.I,
)
_OTHER_NAME = re.compile(
    r"(.*[ ._-])?(id|idx|index|key|url|licen[cs]e|attribution|note|comment|context|domain|split|score|date|status"
    r"|author|label|lang|language)s?|(col|column|lang)[ _]?\d",
    re.I,
)
# Numbers, dates, addresses, identifiers and licences.
_NOT_WORDS = re.compile(
    r"[\W\d_]*|((\w++://|www\.)\S++ ?)+|([a-z-]++\.)+[a-z]{2,6}|(?=\S*[\d_])[!-~]+|(?i:true|false|nan|null)"
    r"|(CC[ -]?(BY|0)|©).*",
    re.DOTALL,
)
_AROUND_LANGUAGE = re.compile(
    r"^(text|sentence|source|src|target|tgt|trg):?[ _-]|[ _-](text|(words/)?sentences?|translation)$| ?\(.*\)$", re.I
)
_CODE = re.compile(r"[a-z]{2,3}([_-]([a-z]{2}|[a-z]{4}|\d{3})){0,2}", re.I)


class Column(NamedTuple):
    name: str  # empty in a table without a header
    values: Sequence[str]  # its first ones

    @property
    def has_words(self) -> bool:
        filled = [value[:200] for value in self.values if value]
        return 2 * sum(map(is_words, filled)) > len(filled)

    @property
    def is_text(self) -> bool:
        """Whether it holds running text, and not a label, an occasional note or the like."""
        filled = [value for value in self.values if value]
        repeats = len(filled) / max(1, len(set(filled)))
        is_label = repeats > 10 or (repeats >= 2 and all(value.isascii() and " " not in value for value in filled))
        is_constant = len(filled) > 2 and repeats == len(filled)
        return self.has_words and 2 * len(filled) >= len(self.values) and not (is_label or is_constant)


def is_words(value: str) -> bool:
    return not _NOT_WORDS.fullmatch(value)


def is_known_name(name: str) -> bool:
    """Return whether columns are often called this."""
    return name.lower() in TEXT_KEYS or any(one.fullmatch(name) for one in (SOURCE_NAME, TARGET_NAME, _OTHER_NAME))


def _folded(name: str) -> str:
    return "".join(filter(str.isalpha, normalize("NFKD", name.casefold())))


@cache
def _codes_by_name() -> dict[str, str]:
    from babel import Locale

    names = (Locale(code).languages.items() for code in ("ar", "ja", "zh", "ru", "pt", "es", "fr", "de", "en"))
    others = {"bengali": "bn", "luganda": "lg", "英文": "en", "日文": "ja", "汉语": "zh"}
    return {_folded(name): code for some in names for code, name in some} | others


def language_of(name: str) -> str | None:
    """Return the language that a column's name stands for, as in de, translation.de, text_de, German or Deutsch."""
    name = name.rpartition(".")[2].strip()
    if len(name) > 40:
        return None
    bare = _AROUND_LANGUAGE.sub("", name)
    if _CODE.fullmatch(bare) and english_name(bare) != bare:
        return bare
    return _codes_by_name().get(_folded(bare)) if bare[-1:].isalpha() else None


def choose_columns(path: Path, columns: Sequence[Column], reading: Reading) -> list[int]:
    """Return the places of the columns to read. For pairs, the source comes first and any others are targets."""
    if len(columns) > MAX_COLUMNS:
        raise UserError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns")
    if reading.columns:
        if reading.take != "all" and len(reading.columns) != 1 + reading.paired:
            needed = "the source's and the target's column" if reading.paired else "one column, since no pairs are read"
            raise UserError(f"--columns must name {needed}. {_shown(path, columns)}")
        return [_place(path, columns, wanted) for wanted in reading.columns]

    # Three ever narrower lists: the columns in use, those that hold words, and those that hold running text.
    used = [place for place, column in enumerate(columns) if column.name or any(column.values)]
    wordy = [place for place in used if columns[place].has_words or not any(columns[place].values)]
    texts = [place for place in wordy if columns[place].is_text]
    texts = [place for place in texts if not _OTHER_NAME.fullmatch(columns[place].name)] or texts
    if chosen := _by_language(path, columns, wordy, reading):
        return chosen
    if reading.take == "all":
        return texts or used or [0]
    chosen = (
        _choose_pair(columns, used, wordy, texts, reading) if reading.paired else _choose_text(columns, used, texts)
    )
    if not chosen:
        what = "two columns hold the source and the target" if reading.paired else "column holds the text"
        raise UserError(f"{_shown(path, columns)}\nSay which {what} with --columns, by name or by number.")
    return chosen


def _choose_text(columns: Sequence[Column], used: list[int], texts: list[int]) -> list[int]:
    if len(used) < 2:
        return used or [0]
    named = [place for name in TEXT_KEYS for place in used if columns[place].name.lower() == name]
    return named[:1] or (texts if len(texts) == 1 else [])


def _choose_pair(
    columns: Sequence[Column], used: list[int], wordy: list[int], texts: list[int], reading: Reading
) -> list[int]:
    if len(used) > 2 and "instruction" in (columns[place].name for place in texts):
        return []  # An input and an output mean little without the instruction that differs from row to row.
    for among in (texts, wordy, used):
        sources, targets = (
            [place for place in among if role.fullmatch(columns[place].name.rpartition(".")[2])]
            for role in (SOURCE_NAME, TARGET_NAME)
        )
        if len(sources) == 1 and len({re.sub(r"\d+$", "", columns[place].name) for place in targets}) == 1:
            return sources + targets
    languages = [place for place in wordy if language_of(columns[place].name)]
    if len(languages) > 2:  # Indonesian's code is also the usual name of a key.
        languages = [place for place in languages if columns[place].name.lower() != "id"]
    if len(languages) == 2:
        return languages
    if len(columns) == 2 or len(used) == 2:
        both = used if len(used) == 2 else [0, 1]
        # Numbers or dates may well be sources. Those that are in order, or are called ids, only name their rows.
        name, first = columns[both[0]].name, [(len(value), value) for value in columns[both[0]].values if value]
        is_id = first and both[0] not in wordy and (first == sorted(first) or _OTHER_NAME.fullmatch(name))
        return [] if is_id and both[1] in texts else both
    several = reading.take == "references" and len(texts) > 2 and not columns[texts[0]].name
    return texts if len(texts) == 2 or several else []


def _by_language(path: Path, columns: Sequence[Column], wordy: list[int], reading: Reading) -> list[int]:
    """Return the columns that are named for --languages, or none if the names do not tell of languages."""
    if not reading.languages or (reading.take != "all" and len(reading.languages) != 1 + reading.paired):
        return []
    codes = {language_of(columns[place].name) or columns[place].name.rpartition(".")[2]: place for place in wordy}
    found = [match(language, list(codes)) for language in reading.languages]
    if None not in found and len(set(found)) == len(found):
        return [codes[code or ""] for code in found]
    if sum(bool(language_of(code)) for code in codes) >= 2:
        wanted = " and ".join(reading.languages)
        raise UserError(f"{_shown(path, columns)}\nThey lack the languages {wanted}. Give --languages or --columns.")
    return []


def languages_of(columns: Sequence[Column], chosen: Sequence[int]) -> list[str]:
    """Return the languages that the chosen columns are named for."""
    return [language_of(columns[place].name) or "" for place in chosen]


def is_english_and_other(names: Sequence[str]) -> bool:
    """Return whether two names are English and one more word, which may be a language that has no entry in CLDR."""
    english = [name.lower() in ("en", "eng", "english") for name in names]
    if len(names) != 2 or english.count(True) != 1:
        return False
    other = names[english.index(False)]
    return other.isalpha() and parse(language_of(other) or "und").code != "en"


def _place(path: Path, columns: Sequence[Column], wanted: str) -> int:
    names = [column.name for column in columns]
    if wanted.isdecimal() and 0 < int(wanted) <= len(columns):
        return int(wanted) - 1
    if wanted in names:
        return names.index(wanted)
    ending = f".{wanted.casefold()}"
    places = [place for place, name in enumerate(names) if f".{name.casefold()}".endswith(ending)]
    if len(places) != 1:
        raise UserError(f"{_shown(path, columns)}\n{'Several' if places else 'None'} of them are called {wanted}.")
    return places[0]


def _shown(path: Path, columns: Sequence[Column]) -> str:
    lines = [
        f"\n  {number}. {column.name[:60]}{': ' if column.name else ''}{next(filter(None, column.values), '')[:60]!r}"
        for number, column in enumerate(columns[:20], 1)
    ]
    return f"{path} has these columns:{''.join(lines)}" + (f"\n  and {len(columns) - 20} more" if columns[20:] else "")
