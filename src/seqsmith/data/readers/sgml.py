"""Reads the test sets of NIST, IWSLT and early WMT: segments in documents, as SGML or as mteval's XML.

No XML parser takes the SGML, whose text may hold a bare `&` or `<`, so one pattern reads both.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from seqsmith.data.readers.cells import one_line, records_of, unescaped
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Record
from seqsmith.utils import UserError
from seqsmith.utils.lines import CHUNK, MAX_LINE, corpus_fragments

MAX_REFERENCES = 100_000_000  # characters, which are held in memory because documents may come in any order

_TAG = re.compile(
    r"<(srcset|refset|tstset|doc)(\s[^<>]*+)?>|<seg(\s[^<>]*+)?(?:(?<=/)>|>(.*?)(</seg\s*>|(?=<seg\s)|\Z))",
    re.IGNORECASE | re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""\b(\w++)\s*+=\s*+(?:"([^"]*)"|'([^']*)'|([^\s/]+))""")


class Segment(NamedTuple):
    line: int
    role: str  # srcset, refset or tstset
    language: str
    key: tuple[str, str]  # the ids of its document and of itself
    text: str


def _attributes(text: str | None) -> dict[str, str]:
    return {name.lower(): "".join(values) for name, *values in _ATTRIBUTE.findall(text or "")}


def read_segments(path: Path, encoding: str) -> Iterator[Segment]:
    held, line, role, language, document, number = "", 1, "", "", "", 0
    for chunk in corpus_fragments(path, encoding, CHUNK):
        held, done = held + chunk, 0
        for tag in _TAG.finditer(held):
            if tag[5] == "":  # The segment is not closed yet.
                break
            line, attributes = line + held.count("\n", done, tag.start()), _attributes(tag[2] or tag[3])
            if not tag[1]:
                text, number = unescaped(tag[4] or ""), number + 1
                yield Segment(line, role, language, (document, attributes.get("id", str(number))), one_line(text))
            elif tag[1].lower() == "doc":
                document, number = attributes.get("docid", ""), 0
            else:
                role = tag[1].lower()
                language = attributes.get("srclang" if role == "srcset" else "trglang", "")
            line, done = line + tag[0].count("\n"), tag.end()
        if len(held := held[done:]) > MAX_LINE:
            break
    if (unclosed := _TAG.search(held)) or len(held) > MAX_LINE:
        line += held.count("\n", 0, unclosed.start() if unclosed else 0)
        raise UserError(f"{path}, line {line}: a segment must end with </seg>, within {MAX_LINE:,} characters")


def _sides(files: Sequence[Path], encoding: str) -> tuple[Iterator[Segment], Iterator[Segment]]:
    """Of two files, the first is the source, whatever it calls itself. One file must hold both sides."""
    sources, references = read_segments(files[0], encoding), read_segments(files[-1], encoding)
    if len(files) == 2:
        return sources, references
    return (one for one in sources if one.role == "srcset"), (one for one in references if one.role == "refset")


def sgml_languages(files: Sequence[Path], encoding: str) -> list[str]:
    return [next((segment.language for segment in side), "") for side in _sides(files, encoding)]


def read_sgml_pairs(files: Sequence[Path], reading: Reading) -> Iterator[Record]:
    """Yield each source with every reference that has the same ids."""
    sources, segments = _sides(files, reading.encoding)
    references: dict[tuple[str, str], list[str]] = {}
    size = 0
    for segment in segments:
        references.setdefault(segment.key, []).append(segment.text)
        if (size := size + len(segment.text) + 100) > MAX_REFERENCES:
            raise UserError(f"{files[-1]}: the references must have under {MAX_REFERENCES:,} characters")
    first = next(sources, None)
    if not (first and references):
        raise UserError(f"{files[0]} holds only one side. Give the source's file, and then the reference's.")
    for source in chain([first], sources):
        if source.key not in references:
            raise UserError(
                f"{files[0]}, line {source.line}: segment {source.key[1]} of the document {source.key[0]!r} "
                f"is not in {files[-1]}, or comes twice"
            )
        yield from records_of(source.line, [source.text, *references.pop(source.key)], reading)
    if references:
        raise UserError(f"{files[-1]} has {len(references)} segments that {files[0]} lacks")
