"""Reads TMX, XLIFF and WMT's XML as translation units. No DTD is loaded, and no entity fetched or expanded."""

import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import Any

from seqsmith.data.readers.units import Unit
from seqsmith.text.languages import match
from seqsmith.utils import UserError
from seqsmith.utils.errors import first_line
from seqsmith.utils.lines import open_bytes

MAX_UNIT_BYTES = 32 << 20
SAFE_PARSING = {"resolve_entities": False, "load_dtd": False, "no_network": True, "huge_tree": False}

Element = Any
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODE = ("bpt", "ept", "it", "ph", "ut")  # Their content is markup of the document that was translated.
_ANNOTATIONS = ("mrk", "sm", "em", "sub")


def _elements(path: Path, *names: str) -> Iterator[Element]:
    """Yield each element that has one of these names, and then drop it and all that came before it from memory."""
    from lxml import etree

    parser, unused = etree.XMLPullParser(tag=[f"{{*}}{name}" for name in names], **SAFE_PARSING), 0
    with open_bytes(path) as stream:
        while True:
            try:
                data = stream.read(1 << 16)
                parser.feed(data) if data else parser.close()
            except etree.XMLSyntaxError as error:
                problem = first_line(error).partition(", line ")[0]
                raise UserError(f"{path}, line {error.lineno or 1}: broken XML: {problem}") from None
            except Exception as error:  # each decompressor has exceptions of its own
                raise UserError(f"{path} is damaged or cut short: {first_line(error)}") from error
            unused += len(data)
            for _, element in parser.read_events():
                yield element
                unused = 0
                element.clear(keep_tail=True)
                for node in (element, *element.iterancestors()):
                    while node.getparent() is not None and node.getprevious() is not None:
                        del node.getparent()[0]
            if unused > MAX_UNIT_BYTES:
                raise UserError(f"{path}: a translation unit, with what precedes it, must be under 32 MB")
            if not data:
                return


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _content(element: Element | None) -> str:
    """Return an element's text, with its inline tags."""
    if element is None:
        return ""
    return (element.text or "") + "".join(_inline(child) + (child.tail or "") for child in element)


def _inline(element: Element) -> str:
    if not isinstance(element.tag, str):  # An entity stays as it is written. A comment or an instruction goes.
        return element.text if element.tag.__name__ == "Entity" else ""
    name, inner = _local(element.tag), _content(element)
    if name in _ANNOTATIONS:
        return "" if element.get("mtype") == "x-sdl-deleted" else inner  # Trados keeps a reviewer's deletions.
    if name == "cp" and re.fullmatch("[0-9A-Fa-f]{1,6}", code := element.get("hex", "")):
        return chr(min(int(code, 16), sys.maxunicode))
    if name in _NATIVE_CODE:
        # A tag or a placeholder is kept as the document had it. Other markup, such as RTF's, would read as text.
        if inner.lstrip().startswith("<") or (name == "ph" and inner.strip() and "\\" not in inner):
            return inner
        inner = ""
    attributes = "".join(f' {_local(key)}="{escape(value)}"' for key, value in element.items())
    return f"<{name}{attributes}>{inner}</{name}>" if inner else f"<{name}{attributes}/>"


_source_code = lru_cache(maxsize=1024)(match)


def tmx_units(path: Path) -> Iterator[Unit]:
    source = ""
    for element in _elements(path, "header", "tu"):
        if _local(element.tag) == "header":
            source = element.get("srclang", "")
            continue
        texts = [
            (one.get(_XML_LANG) or one.get("lang", ""), _content(one.find("{*}seg")))
            for one in element.iterchildren("{*}tuv")
        ]
        first = _source_code(source, tuple(code for code, _ in texts))
        texts.sort(key=lambda one: one[0] != first)
        yield Unit(element.sourceline, tuple(code for code, _ in texts), [text for _, text in texts])


def _inherited(element: Element, *names: str) -> str:
    """Return the nearest of these attributes, on an element or around it."""
    values = (node.get(name) for node in (element, *element.iterancestors()) for name in names)
    return next(filter(None, values), "")


def xliff_units(path: Path) -> Iterator[Unit]:
    """Read XLIFF 1.2 or 2. What is marked as not to be translated is no part of the corpus."""
    for unit in _elements(path, "trans-unit", "unit"):
        if _inherited(unit, "translate") == "no":
            continue
        for segment in unit.iterchildren("{*}segment") if _local(unit.tag) == "unit" else [unit]:
            source, target = segment.find("{*}source"), segment.find("{*}target")
            languages = (
                _language(unit, source, "source-language", "srcLang"),
                _language(unit, target, "target-language", "trgLang"),
            )
            if target is not None and target.get("state") in ("new", "needs-translation"):
                target = None
            sources, targets = _sentences(segment.find("{*}seg-source")), _sentences(target)
            if sources and sources.keys() == targets.keys():
                for key, sentence in sources.items():
                    yield Unit(sentence.sourceline, languages, (_content(sentence), _content(targets[key])))
            else:
                yield Unit(segment.sourceline, languages, (_content(source), _content(target)))


def _language(unit: Element, side: Element | None, *attributes: str) -> str:
    return _inherited(unit, *attributes) or ("" if side is None else side.get(_XML_LANG, ""))


def _sentences(side: Element | None) -> dict[str, Element]:
    """Return the segments that XLIFF 1.2 marks within one side of a unit, by their ids."""
    return {} if side is None else {one.get("mid"): one for one in side.iter("{*}mrk") if one.get("mtype") == "seg"}


def wmt_units(path: Path) -> Iterator[Unit]:
    """Read the sources and the references of a WMT test set. The systems' outputs are left out."""
    for document in _elements(path, "doc"):
        for source in document.iterchildren("src"):
            references = list(document.iterchildren("ref"))
            languages = tuple(side.get("lang", "") for side in (source, *references))
            translations = [{seg.get("id"): _content(seg) for seg in side.iter("seg")} for side in references]
            for seg in source.iter("seg"):
                texts = [_content(seg), *(some.get(seg.get("id"), "") for some in translations)]
                yield Unit(seg.sourceline, languages, texts)
