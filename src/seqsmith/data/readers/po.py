"""Reads gettext's PO files as translation units."""

import codecs
import gettext
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqsmith.data.readers.signatures import first_bytes
from seqsmith.data.readers.units import Unit
from seqsmith.utils import UserError
from seqsmith.utils.lines import CHUNK, MAX_LINE, corpus_fragments

# An entry's end: its msgstr, and the strings that continue it, unless another plural form follows.
_END = re.compile(r'^msgstr.*+\n(?:[ \t]*+".*+\n)*+\s*+(?=#|msgid|msgctxt)', re.MULTILINE)


class _Lines(str):
    """Text in which only LF ends a line. polib would also split a message at U+2028 or a form feed."""

    def splitlines(self, keepends: Any = False) -> list[str]:
        return self.split("\n")


def parse_po(text: str, path: Path, before: int = 0) -> Any:
    """Return polib's catalogue of a text that comes after `before` lines of its file."""
    import polib

    try:
        return polib.pofile(_Lines(f"{text}\n"), encoding="utf-8")
    except (OSError, ValueError, LookupError, AttributeError) as error:
        line = re.search(r"line (\d+)", str(error))
        raise UserError(f"{path}, line {before + (int(line[1]) if line else 1)}: this is not valid PO") from None


def _catalogues(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Parse some entries at a time, because polib holds all that it is given. Yield the lines before each part too."""
    held, before = "", 0
    for chunk in corpus_fragments(path, encoding, CHUNK):
        held += chunk
        if cut := max((end.end() for end in _END.finditer(held)), default=0):
            yield before, parse_po(held[:cut], path, before)
            held, before = held[cut:], before + held.count("\n", 0, cut)
        if len(held) > 2 * MAX_LINE:
            raise UserError(f"{path}, line {before + 1}: an entry must have under {MAX_LINE:,} characters")
    yield before, parse_po(held, path, before)


def declared_encoding(path: Path, otherwise: str) -> str:
    """Return the encoding that the header names, unless the user has chosen one."""
    if found := re.search(rb"Content-Type:[^\n]*charset=([\w-]+)", first_bytes(path)):
        with suppress(LookupError):  # A template says CHARSET.
            "".encode(name := found[1].decode())
            if otherwise == "utf-8" and codecs.lookup(name).name != "ascii":
                return name
    return otherwise


def _plural_forms(header: dict[str, str]) -> list[int]:
    """Return which forms of a translation stand for one thing and for many."""
    with suppress(ValueError, ZeroDivisionError, TypeError):
        if rule := re.search(r"plural\s*=([^;]+)", header.get("Plural-Forms", "")):
            return list(map(gettext.c2py(rule[1]), (1, 5)))
    return [0, 1]


def po_units(path: Path, encoding: str) -> Iterator[Unit]:
    """A plural entry gives two units. A fuzzy translation is a guess, and counts as unfinished."""
    header: dict[str, str] = {}
    for before, catalogue in _catalogues(path, declared_encoding(path, encoding)):
        header = header or catalogue.metadata
        # A locale may have a modifier, as in sr@latin and ca@valencia.
        locale = header.get("Language", "").replace("@latin", "_Latn").partition("@")[0]
        languages, forms = (header.get("X-Source-Language", ""), locale), _plural_forms(header)
        for entry in catalogue:
            if entry.obsolete or not entry.msgid:
                continue
            targets = [entry.msgstr_plural.get(form, "") for form in forms] if entry.msgid_plural else [entry.msgstr]
            for source, target in zip((entry.msgid, entry.msgid_plural), targets, strict=False):
                yield Unit(before + max(1, entry.linenum), languages, (source, "" if entry.fuzzy else target))
