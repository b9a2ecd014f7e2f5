"""Tells a file's format from its first bytes."""

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from seqsmith.utils.lines import open_bytes

_HEAD_BYTES = 1 << 16
BINARY = {
    "parquet": rb"PAR1[\x00\x15]",
    "arrow": rb"ARROW1\0|\xff{4}",
    "hdf5": rb"\x89HDF",
    "archive": rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\0|  \0)",
    "office": rb"\xd0\xcf\x11\xe0|\{\\rtf1",
    "pdf": rb"%PDF-\d",
    "sqlite": rb"SQLite format 3\0",
    "mo": rb"\xde\x12\x04\x95|\x95\x04\x12\xde",
    "pickle": rb"\x80[\x02-\x05]|\x93NUMPY",
    "image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
}
_PROLOG = r"(<[?!].*?)?"  # a declaration, a DOCTYPE or a comment, and all that follows up to the root element
_SYNTAX = {
    "lfs": r"version https://git-lfs\S+\s+oid ",
    "tmx": _PROLOG + r"<(\w+:)?tmx\s",
    "xliff": _PROLOG + r"<(\w+:)?xliff\s",
    "wmt": _PROLOG + r"<dataset[\s>](?=.*<src\s)",
    "sgml": _PROLOG + r"<(?i:mteval|srcset|refset|tstset)[\s>]",
    "html": r"(?i:<!doctype html|<html[\s>])",
    "xml": r"<\?xml\s",
    "po": r'((#[^\n]*+|msgctxt "[^\n]*+|"[^\n]*+)\s*+)*+msgid "(?=.*\nmsgstr)',
    "subtitles": r"WEBVTT\s.*-->|\[Script Info\]\s*\n|(\d+\s+)?\d+:\d\d:\d\d[,.]\d+ *-->",
    # An array of objects, or objects one after another. A line of text may well begin with a bracket or a brace.
    "json": r'\[\s*\{\s*"[^"\n]*"\s*:|\{\s*"[^"\n]*"\s*:([^\n]*\}\s*(\{\s*"|\Z)|[^\n]*\Z)|\{\s*\n\s*"[^"\n]*"\s*:',
}
_CSV_HEADER = re.compile(r'(?:"?[\w.-]*"?([,;]))+"?[\w.-]+"?', re.ASCII)
_TEXT_COLUMN = re.compile(r"\b(text|content|sentence|source|src|en|english)\b", re.IGNORECASE)


def kind_by_content(path: Path) -> str | None:
    """Return the kind of file that the first bytes show, if they show one. A pipe is not looked at."""
    try:
        status = path.stat()
    except OSError:
        return None
    return _kind(path, status.st_size, status.st_mtime_ns) if path.is_file() else None


@lru_cache(maxsize=1 << 16)
def _kind(path: Path, size: int, modified: int) -> str | None:
    """The size and the time serve only to keep the cache fresh."""
    head = first_bytes(path)
    if kind := next((kind for kind, magic in BINARY.items() if re.match(magic, head, re.DOTALL)), None):
        return kind
    # All of the syntax is ASCII, so without NULs and a byte-order mark it looks the same in every encoding.
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").decode("latin-1").lstrip()
    if kind := next((kind for kind, syntax in _SYNTAX.items() if re.match(syntax, text, re.DOTALL)), None):
        return kind
    lines = [line for line in map(str.strip, text.split("\n", 200)[:200]) if line]
    tabs = Counter(line.count("\t") for line in lines)
    if max((count for number, count in tabs.items() if number), default=0) > 0.8 * len(lines):
        return "tsv"
    if len(lines) > 1 and (header := _CSV_HEADER.fullmatch(lines[0][:1000])) and _TEXT_COLUMN.search(lines[0]):
        return "csv" if 2 * sum(header[1] in line for line in lines[1:]) >= len(lines) else None
    return None


def first_bytes(path: Path) -> bytes:
    """Return the start of a file, decompressed. What is wrong with a damaged file is left for its reader to say."""
    try:
        with open_bytes(path) as stream:
            return stream.read(_HEAD_BYTES)
    except Exception:  # each decompressor has exceptions of its own
        return b""
