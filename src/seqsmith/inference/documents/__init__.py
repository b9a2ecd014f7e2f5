"""Translates whole files, so that only their text changes. Each format has a module."""

import codecs
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import regex

from seqsmith.config import build
from seqsmith.data.readers.paths import file_kind
from seqsmith.data.readers.signatures import first_bytes
from seqsmith.inference.documents.translator import BATCH, Translator
from seqsmith.utils import UserError, log
from seqsmith.utils.console import progress_bar
from seqsmith.utils.files import check_output
from seqsmith.utils.lines import CHUNK, corpus_fragments, read_lines, refuse_overlong, write_output

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel

MAX_DOCUMENT = 100_000_000  # characters, all of which are held in memory
_DOCUMENTS = ("po", "xliff", "html", "subtitles")
# `file_kind` ignores these endings, which may be languages' codes. Here they count, so a broken file is never text.
_BY_ENDING = dict.fromkeys(("po", "pot"), "po") | dict.fromkeys(("srt", "vtt", "ass", "ssa"), "subtitles")
_BY_ENDING |= dict.fromkeys(("yaml", "yml", "toml", "properties", "strings"), "resources")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def _ending(path: Path) -> str:
    return Path(regex.sub(r"\.(gz|xz|zst|bz2)$", "", path.name.lower())).suffix[1:]


def document_kind(path: Path, raw: bool = False) -> str:
    """Return a file's format, which is `text` for lines. Refuse a format whose syntax would be translated."""
    kind = file_kind(path, raw=raw)
    if kind in ("text", "tsv"):
        kind = "text" if raw else _BY_ENDING.get(_ending(path), "text")
    if kind not in ("text", *_DOCUMENTS):
        raise UserError(
            f"{path} is a structured file ({kind}), and only PO, XLIFF, HTML, subtitles and plain text are translated. "
            "Convert it to XLIFF or PO, or give --raw to translate its lines as they are."
        )
    return kind


def translate_file(model: "TrainedModel", path: Path, output: Path, settings: dict[str, Any]) -> None:
    check_output(output, [path])
    endings = _ending(path), _ending(output)
    if endings[0] != endings[1] and all(_BY_ENDING.get(ending) == "subtitles" for ending in endings):
        raise UserError(f"--output must end in .{endings[0]} too, because subtitles keep their format")
    write_output(output, translated_bytes(model, path, settings))


def translated_bytes(model: "TrainedModel", path: Path, settings: dict[str, Any]) -> Iterator[bytes]:
    """Yield the translated file. `settings` has decoding settings, and may have `encoding` and `raw`."""
    decoding = dict(settings)
    reading = build({name: decoding.pop(name, None) for name in ("encoding", "raw")})
    model.require("translate")
    model = model.between(decoding.get("from_"), decoding.get("to") if model.task.languages.targets else None)
    model.decoding(**decoding)  # A bad setting is refused even if there is nothing to translate.
    kind, translator = document_kind(path, reading.raw), Translator(model, path, decoding)
    if kind == "text":
        yield from _translated_lines(translator, reading.encoding)
        return
    if not model.task.translates:
        raise UserError(f"{path} needs a model whose task is translation. Give --raw to use its lines as they are.")
    yield _translated_document(kind, translator, reading.encoding)
    log.info(f"Translated {translator.translated:,} text(s) of {path}.")


def _translated_lines(translator: Translator, encoding: str) -> Iterator[bytes]:
    path = translator.path
    lines = refuse_overlong(read_lines(path, encoding), path)
    # A pipe can be read only once. A file is read twice, so that a bad line is found before any work is done.
    total = sum(1 for _ in refuse_overlong(read_lines(path, encoding), path)) if path.is_file() else 0
    ending, done = "\r\n" if path.is_file() and b"\r\n" in first_bytes(path) else "\n", 0
    with progress_bar(total) as show:
        while batch := list(islice(lines, 4 * BATCH)):
            yield "".join(line + ending for line in translator.lines(batch)).encode()
            show(done := done + len(batch), "lines")


def _translated_document(kind: str, translator: Translator, encoding: str) -> bytes:
    """XLIFF and HTML keep their encodings, since they can spell any character as an entity. The others become UTF-8."""
    from seqsmith.data.readers.po import declared_encoding  # Plain text should not wait for these imports.
    from seqsmith.inference.documents.html import translate_html
    from seqsmith.inference.documents.po import translate_po
    from seqsmith.inference.documents.subtitles import translate_subtitles
    from seqsmith.inference.documents.xliff import translate_xliff, xml_encoding

    path = translator.path
    if not path.is_file() and path.exists():
        raise UserError(f"{path} must be an ordinary file")
    if kind == "po":
        encoding = declared_encoding(path, encoding)
    elif kind == "xliff" and encoding == "utf-8":
        encoding = xml_encoding(path)
    text = _read(path, encoding)
    newline = "\r\n" if text.count("\r\n") == text.count("\n") > 0 else "\n"
    text = text.replace(newline, "\n")
    if kind == "xliff":
        text = translate_xliff(text, translator)
    elif kind == "html":
        # Plain ASCII can be read as UTF-8, but a browser will read the new letters by the page's own declaration.
        if text.isascii() and regex.search(r"""(?i)<meta[^<>]*charset\s*=\s*+["']?+(?!utf-?8)""", text):
            encoding = "ascii"
        text = translate_html(text, translator)
    else:
        text = translate_po(text, translator) if kind == "po" else translate_subtitles(text, translator)
        encoding = "utf-8"
    # Some encodings write a byte-order mark by themselves, and gettext refuses one.
    if first_bytes(path).startswith(_BYTE_ORDER_MARKS) and not "".encode(encoding) and kind != "po":
        text = f"\ufeff{text}"
    return text.replace("\n", newline).encode(encoding, "xmlcharrefreplace")


def _read(path: Path, encoding: str) -> str:
    parts, size = [], 0
    for part in corpus_fragments(path, encoding, CHUNK):
        parts.append(part)
        if (size := size + len(part)) > MAX_DOCUMENT:
            raise UserError(f"{path} is too large for a document: the limit is {MAX_DOCUMENT:,} characters")
    return "".join(parts)
