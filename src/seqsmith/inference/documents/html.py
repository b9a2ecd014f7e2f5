"""HTML pages and fragments. The translations are put into the file's own text, so all else stays byte for byte."""

import html
from html.parser import HTMLParser
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import regex

from seqsmith.inference.documents.segments import SEPARATORS, Code, Segment, has_words, written
from seqsmith.inference.documents.translator import Translator
from seqsmith.utils import UserError

# Elements that stand inside a sentence. Any other, and a line break, ends the text before it.
_INLINE = frozenset(
    "a abbr acronym b bdi bdo big cite code data del dfn em font i img ins kbd mark math nobr q s samp small span "
    "strike strong sub sup svg time tt u var wbr".split()
)
_NOT_PROSE = frozenset("code kbd math pre samp script style svg textarea tt var".split())
_VOID = frozenset("area base br col embed hr img input link meta source track wbr".split())
_BLOCKS = frozenset(
    "address article aside blockquote dd details div dl dt fieldset figure footer form h1 h2 h3 h4 h5 h6 header hr li "
    "main nav ol p pre section table td th tr ul".split()
)
# The elements that need no end tag, each with the start tags that end it.
_ENDED_BY = {"p": _BLOCKS, "li": {"li"}, "option": {"option", "optgroup"}, "tr": {"tr"}}
_ENDED_BY |= {"dd": {"dd", "dt"}, "dt": {"dd", "dt"}, "td": {"td", "th", "tr"}, "th": {"td", "th", "tr"}}
_READ_ATTRIBUTES = ("alt", "title", "placeholder", "aria-label", "aria-description", "label")
_READ_META = ("description", "keywords", "og:title", "og:description", "twitter:title", "twitter:description")
_ATTRIBUTE = regex.compile(r"""(?<=[\s"'])([^\s"'=<>/]+)\s*=\s*(?|"([^"]*)"|'([^']*)'|([^\s>]+))""")
_ENTITY = regex.compile(r"&#?\w+;?")
_SPACES = regex.compile(r"[ \t\r\n\f]+()")  # A browser shows any run of them as one, so none is put back.
# A template's code, as PHP, ERB, Jinja and Handlebars write it. What prints a value may stand inside a sentence.
_TEMPLATE = regex.compile(
    r"(<\?php\b.*?(?:\?>|\Z)|<\?=.{0,2000}?\?>|<%.{0,2000}?%>|\{%.{0,2000}?%\}|\{\{\{?[^{}]*+\}\}\}?)", regex.DOTALL
)
_PRINTS = regex.compile(r"<[?%]=|<\?php\s+echo|\{\{(?![#/^]|\s*else\b)")
_MASK = "\ufffc"


def with_letters(text: str) -> str:
    """Spell out the entities that are part of a word, or lack their semicolon. A model carries over the rest."""

    def spelt(entity: regex.Match) -> str:
        character = html.unescape(entity[0])
        return character if character.isalpha() or character in "'’\xad" or entity[0][-1] != ";" else entity[0]

    return _ENTITY.sub(spelt, text)


def escaped(text: str) -> str:
    """Keep text from becoming markup. Its entities are the source's, and stay."""
    return regex.sub(r"&(?!#?\w+;)|<", lambda found: html.escape(found[0]), text)


def _masked(text: str) -> str:
    """Hide a template's code, whose quotes and brackets are not HTML's. All else keeps its place."""
    return _TEMPLATE.sub(lambda code: regex.sub(".", _MASK, code[0]), text)


class _Token(NamedTuple):
    position: tuple[int, int]  # its line and column
    kind: str  # text, start, end, empty for an element without an end, or other
    name: str = ""
    translated: bool = True  # whether it may be translated
    inline: bool = True  # whether it is inside a sentence. So is all that an untranslated inline element holds.
    attributes: tuple[str, ...] = ()  # the names of those that hold text to translate


class _Tokens(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[_Token] = []
        self._open = [_Token((0, 0), "start")]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]], empty: bool = False) -> None:
        while tag in _ENDED_BY.get(self._open[-1].name, ()):
            self._open.pop()
        parent = self._open[-1]
        kept_whole = parent.inline and not parent.translated
        values = {name: (value or "").lower() for name, value in attrs}
        refused = values.get("translate") == "no" or "notranslate" in values.get("class", "").split()
        asked = values.get("translate") in ("yes", "") and tag not in ("script", "style") and not kept_whole
        allowed = asked or (parent.translated and not refused)
        names = list(_READ_ATTRIBUTES)
        if tag == "meta" and values.get("name", values.get("property")) in _READ_META:
            names.append("content")
        if tag == "input" and values.get("type") in ("button", "reset", "submit"):
            names.append("value")
        kind, inside = "empty" if empty or tag in _VOID else "start", asked or (allowed and tag not in _NOT_PROSE)
        inline = kept_whole or (tag in _INLINE and parent.translated)
        self.tokens.append(_Token(self.getpos(), kind, tag, inside, inline, tuple(names) if allowed else ()))
        if kind == "start":
            self._open.append(self.tokens[-1])

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs, empty=True)

    def handle_endtag(self, tag: str) -> None:
        closed = _Token((0, 0), "start", inline=False)  # for an end tag that closes nothing
        if any(one.name == tag for one in reversed(self._open)):
            while (closed := self._open.pop()).name != tag:
                pass
        self.tokens.append(_Token(self.getpos(), "end", tag, closed.translated, closed.inline))

    def handle_data(self, data: str) -> None:
        parent = self._open[-1]
        self.tokens.append(_Token(self.getpos(), "text", "", parent.translated, parent.translated or parent.inline))

    def handle_comment(self, data: str) -> None:
        self.tokens.append(_Token(self.getpos(), "other", translated=False))

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]


def translate_html(text: str, translator: Translator) -> str:
    language, parser = translator.target_language(), _Tokens()
    try:
        parser.feed(_masked(text))
        if regex.match(r"<[A-Za-z!/?]", parser.rawdata):
            raise AssertionError("a tag or a comment is never closed")
        parser.close()
    except AssertionError as error:  # which is how this parser refuses a broken declaration
        raise UserError(f"{translator.path}, line {parser.getpos()[0]}: this is not valid HTML: {error}") from None
    if not parser.tokens:
        return text
    lines = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    starts = [lines[line - 1] + column for line, column in (token.position for token in parser.tokens)]
    sources = [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]
    segments = _segments(parser.tokens, _with_attributes(parser.tokens, sources, translator, language))
    prepared = [[with_letters(one) if isinstance(one, str) else one for one in segment] for segment in segments]
    translations = translator.segments(prepared, _SPACES)
    return "".join(
        written(new, escaped) if new and written(new).split() != written(source).split() else written(old)
        for old, source, new in zip(segments, prepared, translations, strict=True)
    )


def _with_attributes(
    tokens: list[_Token], sources: list[str], translator: Translator, language: str | None
) -> list[str]:
    """Return the tokens' texts with the attributes that people read translated, and with the page's new language."""
    found = [
        (place, attribute)
        for place, token in enumerate(tokens)
        if token.attributes
        for attribute in _ATTRIBUTE.finditer(_masked(sources[place]))
        if _MASK not in attribute[0]
    ]
    read = [(place, one) for place, one in found if one[1].lower() in tokens[place].attributes and has_words([one[2]])]
    translations = translator.segments([[with_letters(attribute[2])] for _, attribute in read])
    translated = zip((attribute for _, attribute in read), translations, strict=True)
    values = {old: escaped(written(new)) for old, new in translated if new and written(new) != old[2]}
    sources = list(sources)
    for place, attribute in reversed(found):
        is_language = tokens[place].name == "html" and attribute[1].lower() in ("lang", "xml:lang")
        if value := html.escape(language) if is_language and language else values.get(attribute):
            source, quote = sources[place], "'" if attribute[0].endswith("'") else '"'
            value = value.replace(quote, html.escape(quote))
            sources[place] = (
                f"{source[: attribute.start()]}{attribute[1]}={quote}{value}{quote}{source[attribute.end() :]}"
            )
    return sources


def _segments(tokens: list[_Token], sources: list[str]) -> list[Segment]:
    """Return the whole page as segments. What must not be translated is a code, with all that is inside it."""
    segments: list[Segment] = [[]]
    after_link = False  # whether only a separator has come since a link, as in a menu, which is not one sentence
    runs = groupby(zip(tokens, sources, strict=True), lambda one: (one[0].inline, one[0].translated))
    for (inline, translated), run in runs:
        if not (inline and translated):
            code, after_link = Code("".join(source for _, source in run)), False
            if inline:
                segments[-1].append(code)
            else:
                segments += [[code], []]
            continue
        for token, source in run:
            if after_link and token.name == "a" and not has_words(segments[-1][:1]):
                segments.append([])
            opens, closes = (token.name if token.kind == kind else "" for kind in ("start", "end"))
            if token.kind == "text":
                _add_text(segments, source)
            else:
                segments[-1].append(Code(source, opens, closes))
            after_link = closes == "a" or (after_link and not source.strip(SEPARATORS))
    return segments


def _add_text(segments: list[Segment], text: str) -> None:
    for number, part in enumerate(_TEMPLATE.split(text)):
        if number % 2 and not _PRINTS.match(part):
            segments += [[Code(part)], []]
        elif part:
            segments[-1].append(Code(part) if number % 2 else part)
