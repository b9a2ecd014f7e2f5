"""Finds what a translation must carry over unchanged: tags, placeholders, entities, URLs, addresses and emoji."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

# Moses writes `it &apos;s` and `l&apos; eau`. Such an apostrophe is part of a word, which a translation replaces.
_APOSTROPHE = r"(?:(?<=\pL\ ?)&apos;\p{Ll}{1,2}\b|(?<=\b\pL{1,2})&apos;\ ?\pL)"
_IN_URL = r"(?:(?<=[/=\#])\p{Han}++|[^\s<>\"`()\[\]“”‘’«»\p{Han}\u3000-\u30ff\uff00-\uffef])"
_BRACES = r"\{(?:[^{}]++|\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\})*+\}"  # nested four deep at most
_MARKUP = regex.compile(
    rf"""
    (?P<tag>
        </?(?P<name>[A-Za-z][\w:.-]*+|\d++(?=/?>))(?:\s(?:"[^"<]*+"|'[^'<]*+'|[^<>])*+)?/?>
        | <!--.{{0,2000}}?--> | <[?!][A-Za-z][^<>]*+>
    )
    | (?P<entity>(?!{_APOSTROPHE})&(?:[A-Za-z][A-Za-z\d]{{1,30}}|\#\d+|\#[xX][\dA-Fa-f]+);)
    | (?P<url>
        (?<![A-Za-z])(?:[a-z][a-z+]{{1,15}}://|www\.|mailto:)(?:{_IN_URL}|\({_IN_URL}*+\))+(?<![.,;:!?'])
        | (?<![A-Za-z\d._+-])[A-Za-z\d._+-]++@[A-Za-z\d-]++(?:\.[A-Za-z\d-]++)++
    )
    | (?P<placeholder>
        %[A-Z][A-Z\d_]++%?(?![a-z]) | %[a-z_]{{3,}}%(?![\w%(]) | %%
        | (?!(?<=\d)%\pL\pL|(?<=\d\ ?)%-\pL\pL)                 # `100%ig` and `5%-Marke` are words
          %(?:\d+\$|\([\w.-]+\))?[-+\#0]*+(?:\d+|\*(?:\d+\$)?)?(?:\.(?:\d+|\*(?:\d+\$)?))?
          (?:<PRI\w+>|(?:hh|ll|[hlLqjzt])?[A-Za-z@])            # printf and strftime
        | %[1-9](?!\d)                                          # Qt
        | \{{%.{{0,500}}?%\}} | [$%\#]?{_BRACES}
        | (?<![A-Za-z])\$(?:[A-Za-z_][A-Za-z\d_]*+\$?|\(\w+\))
        | <\w++[|=,/][\w|=,/.-]++>                              # as a command's usage has `<path|tree>`
        | `[^`']{{1,200}}+` | \\[nrt](?![a-z])
        | \x1b\[[\d;]*[A-Za-z] | [\x00-\x08\x0e-\x1b\x7f]       # terminal colours and other control characters
    )
    | (?P<emoji>(?=[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}]|[\d\#*]\ufe0f?\u20e3)\X)
    """,
    regex.VERBOSE | regex.DOTALL,
)
# Most lines have none of the characters that markup needs, and this test is many times faster than the search.
_MAY_HAVE_MARKUP = regex.compile(
    r"[<&%{$`\\@\x00-\x1b\x7f\u20e3\p{Extended_Pictographic}\p{Regional_Indicator}]|://|www\."
)
_BY_POSITION = regex.compile(r"%(?![%(]|\d+\$|\d$|[A-Z_]{2}|\{|\w+%).+|\{(?:[:!][^{}]*)?\}")


class Span(NamedTuple):
    start: int
    end: int
    kind: str  # tag, entity, url, placeholder or emoji
    partner: int | None = None  # for a tag of a well-nested pair, the other tag's index in the list of spans

    def closes(self, index: int) -> bool:
        """Return whether the span, which has this index, is the closing tag of a pair."""
        return self.partner is not None and self.partner < index


@lru_cache
def _with_patterns(patterns: tuple[str, ...]) -> list[regex.Pattern[str]]:
    return [*map(regex.compile, patterns), _MARKUP]


def find_markup(text: str, patterns: Sequence[str] = ()) -> list[Span]:
    """Return the markup in order. What matches one of the user's regular expressions, `patterns`, is a placeholder."""
    if not patterns and not _MAY_HAVE_MARKUP.search(text):
        return []
    matches = [match for pattern in _with_patterns(tuple(patterns)) for match in pattern.finditer(text) if match[0]]
    spans: list[Span] = []
    unclosed: list[tuple[str, int]] = []  # the name and the index of each tag that is open
    for match in sorted(matches, key=lambda match: (match.start(), -match.end())):
        if spans and match.start() < spans[-1].end:
            spans[-1] = spans[-1]._replace(end=max(spans[-1].end, match.end()))
            continue
        kind = str(match.lastgroup) if match.re is _MARKUP else "placeholder"
        name, partner = (match["name"] or "").lower() if kind == "tag" else "", None
        if name and match[0].startswith("</"):
            if any(name == opened for opened, _ in unclosed):
                while (last := unclosed.pop())[0] != name:  # Tags such as <br> are never closed.
                    pass
                partner = last[1]
                spans[partner] = spans[partner]._replace(partner=len(spans))
        elif name and not match[0].endswith("/>"):
            unclosed.append((name, len(spans)))
        spans.append(Span(match.start(), match.end(), kind, partner))
    return spans


def unbreakable(text: str, patterns: Sequence[str] = (), pairs: bool = True) -> list[tuple[int, int]]:
    """Return the ranges in which text must not be cut: all markup, and with `pairs` what lies between two tags."""
    spans = find_markup(text, patterns)
    return [(one.start, max(one.end, spans[one.partner].end) if pairs and one.partner else one.end) for one in spans]


def without_markup(text: str, patterns: Sequence[str] = ()) -> str:
    """Return the bare text, with single spaces between its words."""
    for span in reversed(find_markup(text, patterns)):
        text = text[: span.start] + text[span.end :]
    return " ".join(text.split())


def is_filled_by_position(placeholder: str) -> bool:
    """Return whether a program fills this placeholder by its place among the others, as it does `%s` and `{}`."""
    return _BY_POSITION.fullmatch(placeholder) is not None
