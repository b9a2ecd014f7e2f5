"""Gettext's PO and POT files. Only empty translations and the header are rewritten, so all else stays byte for byte."""

import gettext
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest

import polib
import regex

from seqsmith.inference.documents.segments import Code, Segment, written
from seqsmith.inference.documents.translator import Translator
from seqsmith.utils import UserError

_STRINGS = r'(?:\s*"(?:[^"\\\n]|\\.)*+")++'
_ENTRY = regex.compile(
    rf"""
    (?P<obsolete>(?:(?:\s*+\#(?!~).*+)*+\s*+\#~.*+)*+)
    (?P<comments>(?:\s*+\#.*+)*+\s*+)
    (?P<sources>
        (?P<context>msgctxt{_STRINGS}\s*)? msgid(?P<source>{_STRINGS})\s* (?:msgid_plural(?P<source>{_STRINGS})\s*)?
    )
    (?P<targets>(?:\s*msgstr(?:\[\d+\])?(?P<target>{_STRINGS}))+)
    """,
    regex.VERBOSE,
)
_COMMENTS = regex.compile(r"(?:\s*+#.*+)*+\s*+")
_FLAGS = regex.compile(r"^#,(.*)", regex.MULTILINE)
_ESCAPE = regex.compile(r"(\\(?:[0-7]{1,3}|x[\da-fA-F]+|a))|\\.(*SKIP)(*FAIL)")  # those that polib does not know
# A break in running prose: in a long line that does not end a sentence, before lines that lead up to the end of one.
_SOFT = regex.compile(
    r"""(?<=[^\t\n]{40}[\pL,'"])(\ ?\n)(?=(?:[\pL'"][^\t\n]{40,}\n){0,20}?[\pL'"][^\t\n]*?[.!?](?:\s|$))"""
)
_SIGNS = {"brace": "{}", "csharp": "{}", "java": "{}", "sh": "$"}  # what directives begin with, where it is not %
_WIDTH = 77  # inside the quotes, as gettext wraps
_ROW = regex.compile(rf".{{1,{_WIDTH}}}$|.{{0,{_WIDTH - 1}}}\ |[^ ]+\ ?")  # up to a space, unless one word is longer


def translate_po(text: str, translator: Translator) -> str:
    entries, end = [], 0
    while entry := _ENTRY.match(text, end):
        entries.append(entry)
        end = entry.end()
    if (stop := _COMMENTS.match(text, end).end()) < len(text):
        raise UserError(f"{translator.path}, line {text.count(chr(10), 0, stop) + 1}: this is not a valid PO entry")

    header = next((one for one in entries if not (one["context"] or _content(one["source"]))), None)
    old_fields = _content(header["target"]) if header else ""
    fields = _completed_header(old_fields, translator, plurals=any(len(one.captures("source")) > 1 for one in entries))
    forms = _plural_forms(fields, translator)
    wanted = {entry: _sources(entry, forms) for entry in entries if entry is not header and _is_open(entry)}
    jobs = [(entry, source) for entry, sources in wanted.items() for source in dict.fromkeys(sources)]

    def is_valid(number: int, translation: Segment) -> bool:
        """In a format string, a directive that the model invents would crash the program."""
        entry, source = jobs[number]
        formats = [flag for flag in _flags(entry) if flag.endswith("-format") and not flag.startswith("no-")]
        signs = "".join(_SIGNS.get(flag.removesuffix("-format").rpartition("-")[2], "%") for flag in formats)
        return all(written(translation).count(sign) == source.count(sign) for sign in signs)

    found = dict(zip(jobs, translator.segments([_segment(source) for _, source in jobs], _SOFT, is_valid), strict=True))
    parts = [] if header else [f'msgid ""\n{_field("msgstr", fields)}\n\n']
    for entry in entries:
        translations = [found[entry, source] for source in wanted.get(entry, ())]
        if header and entry is header and fields != old_fields:
            parts.append(header["obsolete"] + header["comments"] + header["sources"] + _field("msgstr", fields))
        elif translations and all(translations):
            parts.append(_filled(entry, [written(one or [], polib.escape) for one in translations]))
        else:
            parts.append(entry[0])
    return "".join(parts) + text[end:]


def _content(strings: str) -> str:
    """Return the contents of quoted strings, joined, with their escapes."""
    return "".join(regex.findall(r'"((?:[^"\\]|\\.)*)"', strings))


def _segment(content: str) -> Segment:
    parts = _ESCAPE.split(content)
    return [Code(part) if number % 2 else polib.unescape(part) for number, part in enumerate(parts)]


def _flags(entry: regex.Match) -> list[str]:
    return [flag.strip() for flag in ",".join(_FLAGS.findall(entry["comments"])).split(",")]


def _is_open(entry: regex.Match) -> bool:
    """Return whether an entry lacks a translation and may be given one. `read-only` is Weblate's flag."""
    if _content(entry.captures("source")[0]) in ("", "translator-credits") or "read-only" in _flags(entry):
        return False
    return not all(map(_content, entry.captures("target")))


def _sources(entry: regex.Match, forms: list[set[int]]) -> list[str]:
    """Return the text to translate for each of an entry's forms."""
    singular, *others = map(_content, entry.captures("source"))
    if not others:
        return [singular]
    # In Russian the form for 1 also serves for 21, so it cannot be made from a singular that leaves the number out.
    has_number = all(singular.count(sign) == others[0].count(sign) for sign in "%{")
    return [
        singular if 1 in counts and 2 not in counts and (has_number or counts == {1}) else others[0] for counts in forms
    ]


def _completed_header(fields: str, translator: Translator, plurals: bool) -> str:
    """Fill in what a template leaves open: the encoding, the language and the plural forms."""

    def with_field(name: str, value: str) -> str:
        line, pattern = f"{name}: {value}\\n", regex.compile(rf"(?<=^|\\n){name}:.*?(?:\\n|$)")
        return pattern.sub(lambda _: line, fields) if pattern.search(fields) else line + fields

    declared = regex.search(r"(?<=^|\\n)Language: *([\w-]+)", fields)
    language = translator.target_language(declared and declared[1])
    if plurals and not regex.search(r"nplurals *= *\d", fields):
        fields = with_field("Plural-Forms", _plural_rule(language))
    if language and not declared:
        fields = with_field("Language", language.replace("-", "_"))
    if not regex.search(r"(?i)charset=utf-8", fields):
        fields = with_field("Content-Type", "text/plain; charset=UTF-8")
    return fields


def _plural_rule(language: str | None) -> str:
    from babel import UnknownLocaleError
    from babel.messages.plurals import get_plural

    with suppress(UnknownLocaleError, ValueError):
        return get_plural((language or "en").replace("-", "_")).plural_forms
    return _plural_rule(None)


def _plural_forms(fields: str, translator: Translator) -> list[set[int]]:
    """Return, for each plural form, the small numbers that it is used for."""
    if not (rule := regex.search(r"nplurals *= *(\d\d?) *; *plural *=(.*?)(?:;|\\n|$)", fields)):
        return [{1}, {0, 2}]
    try:
        form_of: Callable[[int], int] = gettext.c2py(rule[2])
        return [{count for count in range(200) if form_of(count) == form} for form in range(int(rule[1]))]
    except (ValueError, ZeroDivisionError):
        raise UserError(f"{translator.path}: the header's Plural-Forms is not a valid rule") from None


def _filled(entry: regex.Match, translations: list[str]) -> str:
    """Return the entry with these translations for the forms that it lacks, and the flag that asks for a review."""
    comments = entry["comments"]
    if not _FLAGS.search(comments):  # The flags come before the previous source.
        comments = regex.sub(r"(?=^#\|)|\Z", "#, fuzzy\n", comments, count=1, flags=regex.MULTILINE)
    elif "fuzzy" not in _flags(entry):
        comments = _FLAGS.sub(r"#, fuzzy,\1", comments, count=1)
    name = "msgstr[{}]" if len(entry.captures("source")) > 1 else "msgstr"
    forms = enumerate(zip_longest(map(_content, entry.captures("target")), translations))
    targets = [_field(name.format(form), old or new) for form, (old, new) in forms if old or new]
    return entry["obsolete"] + comments + entry["sources"] + "\n".join(targets)


def _field(name: str, content: str) -> str:
    """Return a keyword with its escaped content, on several lines if it has several or is long."""
    lines = regex.findall(r"(?:[^\\]|\\[^n])*+(?:\\n)?", content)
    rows = [row for line in lines for row in _ROW.findall(line)]
    if len(rows) > 1 or len(name) + len(content) >= _WIDTH:
        rows.insert(0, "")
    return f"{name} " + "\n".join(f'"{row}"' for row in rows)
