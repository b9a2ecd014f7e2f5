"""XLIFF 1.2 and 2. A source without a translation gets a target, whose state says that a machine made it."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import regex
from lxml import etree

from seqsmith.data.readers.signatures import first_bytes
from seqsmith.data.readers.xml import SAFE_PARSING
from seqsmith.inference.documents.segments import Code, Segment
from seqsmith.inference.documents.translator import Translator
from seqsmith.utils import UserError, log

Element = Any

_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_AROUND_TEXT = ("g", "pc", "mrk")
_OPENING, _CLOSING = ("bpt", "bx", "sc", "sm"), ("ept", "ex", "ec", "em")  # pairs of codes that are siblings
_UNTRANSLATED = ("new", "needs-translation", "initial")  # states in which a target may be a copy of its source
_FINISHED = ("final", "signed-off", "reviewed")
# Where a long source was wrapped with the XML's indentation.
_INDENTED = regex.compile(r"(?<=\S)(\ *\n[\ \t]+)(?=[\pL<]|\d+\ )")


def xml_encoding(path: Path) -> str:
    """Return the encoding that the file's start shows. If that is broken, parsing all of it will say how."""
    with suppress(etree.XMLSyntaxError, AttributeError, LookupError):
        root = etree.fromstring(first_bytes(path), etree.XMLParser(recover=True, **SAFE_PARSING))
        return codecs.lookup(root.getroottree().docinfo.encoding).name
    return "utf-8"


def translate_xliff(text: str, translator: Translator) -> str:
    try:
        root = etree.fromstring(text.encode(), etree.XMLParser(encoding="utf-8", strip_cdata=False, **SAFE_PARSING))
    except etree.XMLSyntaxError as error:
        raise UserError(f"{translator.path}: broken XML: {error.msg}") from None
    if _name(root) != "xliff":
        raise UserError(f"{translator.path} is not XLIFF: its root element is <{_name(root)}>")
    version_2 = not root.get("version", "1").startswith("1")
    _set_language(root, version_2, translator)
    units = [unit for unit in root.iter("{*}segment" if version_2 else "{*}trans-unit") if _may_translate(unit)]
    jobs = [(unit, source) for unit in units for source in _open_sources(unit)]
    translations = translator.segments([list(_segment(source)) for _, source in jobs], _INDENTED)
    for (unit, source), translation in zip(jobs, translations, strict=True):
        if translation:
            _fill(_target_of(source) if _target_of(source) is not None else _new_target(unit, source), translation)
            _mark(unit, version_2)
    declaration = regex.match(r"(<\?xml\s.*?\?>\s*)?", text, regex.DOTALL)[0]
    return declaration + etree.tostring(root.getroottree(), encoding="unicode") + text[len(text.rstrip()) :]


def _set_language(root: Element, version_2: bool, translator: Translator) -> None:
    holders, attribute = ([root], "trgLang") if version_2 else (root.findall("{*}file"), "target-language")
    declared = {holder.get(attribute) for holder in holders} - {None, ""}
    if len(declared) > 1:
        raise UserError(f"{translator.path} has several target languages: {', '.join(sorted(declared))}")
    source_language = root.get("srcLang") or next((holder.get("source-language") for holder in holders), None)
    language = translator.target_language(next(iter(declared), None), source_language)
    if version_2 and not language:  # Its targets would be invalid without one.
        log.warning("the file's target language is set to und, for undetermined. Give it with --to.")
        language = "und"
    for holder in holders if language else ():
        holder.set(attribute, language)


def _name(element: Element) -> str:
    """Return an element's name without its namespace. A comment or an entity has none."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def _may_translate(unit: Element) -> bool:
    choices = (element.get("translate") for element in (unit, *unit.iterancestors()))
    return next(filter(None, choices), "yes") != "no" and _state(unit) not in _FINISHED


def _state(unit: Element) -> str | None:
    target = unit.find("{*}target")
    return unit.get("state") or (None if target is None else target.get("state"))


def _text(element: Element) -> str:
    return "".join(element.itertext()).strip()


def _is_empty(element: Element) -> bool:
    """Return whether a target has no text, and no code that could stand for any."""
    return not _text(element) and all(_name(inner) in _AROUND_TEXT for inner in element.iterdescendants())


def _open_sources(unit: Element) -> list[Element]:
    """Return those of a unit's sources that lack a translation. In version 1.2, a unit may be cut into segments."""
    sources, target = unit.findall("{*}seg-source//{*}mrk[@mtype='seg']"), unit.find("{*}target")
    if sources and target is not None and not _is_empty(target) and target.find(".//{*}mrk[@mtype='seg']") is None:
        sources = []  # The target was made from the whole source.

    def is_open(source: Element) -> bool:
        target = _target_of(source)
        return target is None or _is_empty(target) or (_state(unit) in _UNTRANSLATED and _text(target) == _text(source))

    return list(filter(is_open, sources or unit.findall("{*}source")))


def _target_of(source: Element) -> Element | None:
    if _name(source) == "source":
        return source.getparent().find("{*}target")
    marks = next(source.iterancestors("{*}trans-unit")).iterfind("{*}target//{*}mrk[@mtype='seg']")
    return next((mark for mark in marks if mark.get("mid") == source.get("mid")), None)


def _new_target(unit: Element, source: Element) -> Element:
    """Add what a source's translation goes into. A segmented source's target has the same segments."""
    last = [*unit.findall("{*}source"), *unit.findall("{*}seg-source")][-1]
    if (target := unit.find("{*}target")) is None:
        target = unit.makeelement(last.tag.removesuffix(_name(last)) + "target")
        if space := last.get(_XML_SPACE):
            target.set(_XML_SPACE, space)
        tail, last.tail = last.tail, None
        last.addnext(target)
        last.tail, target.tail = unit.text, tail
    if _name(source) == "source":
        return target
    if target.find(".//{*}mrk[@mtype='seg']") is None:
        target.text, target[:] = last.text, deepcopy(last)[:]
        for mark in target.findall(".//{*}mrk[@mtype='seg']"):
            _fill(mark, [])
    if _target_of(source) is None:
        etree.SubElement(target, source.tag, source.attrib)
    return _target_of(source)


def _segment(parent: Element) -> Iterator[str | Code]:
    """Yield an element's content. A code's original is the element and `start` or `end`, or else what is copied."""
    locked = None  # the id of the marker that began text which must not be translated
    if parent.text:
        yield parent.text
    for child in parent:
        name = _name(child)
        refused = name and (child.get("translate") == "no" or child.get("mtype") == "protected")
        pair = str(child.get("rid") or child.get("startRef") or child.get("id")) if name else ""
        if name in _AROUND_TEXT and not (refused or locked):
            yield Code((child, "start"), opens=str(id(child)))
            yield from _segment(child)
            yield Code((child, "end"), closes=str(id(child)))
        else:
            yield Code((child, "whole"), pair if name in _OPENING else "", pair if name in _CLOSING else "")
        if name == "sm" and refused and not locked:
            locked = pair
        elif name == "em" and pair == locked:
            locked = None
        if child.tail:
            yield Code((child.tail, "text")) if locked else child.tail


def _fill(target: Element, translation: Segment) -> None:
    target.text, target[:] = None, []
    for item in translation:
        original, part = (Code((item, "text")) if isinstance(item, str) else item).original
        if part == "text" and len(target):
            target[-1].tail = (target[-1].tail or "") + original
        elif part == "text":
            target.text = (target.text or "") + original
        elif part == "start":
            target = etree.SubElement(target, original.tag, original.attrib)
        elif part == "end":
            target = target.getparent()
        else:
            target.append(deepcopy(original))
            target[-1].tail = None


def _mark(unit: Element, version_2: bool) -> None:
    if version_2:
        unit.attrib.update({"state": "translated", "subState": "seqsmith:mt"})
        return
    unit.find("{*}target").attrib.update({"state": "needs-review-translation", "state-qualifier": "mt-suggestion"})
    if unit.get("approved") == "yes":
        unit.set("approved", "no")
