"""Splitting text into sentences, in every script that marks them. The sentences always join to the whole text."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

import regex

from seqsmith.text.scripts import is_cjk, is_in

# Unicode leaves out the ellipsis and Tibetan's shad, and counts Burmese's comma and Armenian's semicolon.
_MARK = r"[[\p{Sentence_Terminal}…།༎๚๛]--[၊․]]"
# A match is a run of marks, so there is no cut inside `……` or `？！`, with all that closes after it.
_END = regex.compile(
    rf"""
    (?P<marks>
        {_MARK}+ | ፡፡ | \u037e | (?=\n)
      | ::(?<=\p{{Ethiopic}}\ ?..) | :(?<=\p{{Armenian}}.{{0,40}}:) | ;(?<=\p{{Greek}};)   # as they are typed
      | .(?<=འདུག|་(?:ནུག|[མཔ]ས|ཨིན|ཡི|ཅི))(?=\ )   # Dzongkha often has no shad after these final verbs
    )
    (?P<closers>(?:
        [\p{{Pe}}"'”’»＂] | \p{{Quotation_Mark}}{{1,3}}(?=\s) | \p{{Zs}}[»›”)](?!\w)
      | \ ?</[\w:.-]+> | \ ?<br\ ?/?> | \[\d+\]
    )*)
    (?P<space>\s*)
    """,
    regex.V1 | regex.VERBOSE,
)
# This finds where `_END` may match, several times faster, and settles the commonest ends in Chinese and in English.
_CANDIDATE = re.compile(
    rf"""
    [{"".join(regex.findall(_MARK, "".join(map(chr, range(0x10000))), regex.V1))}\U00010000-\U0001efff:;\u037e፡\nགསནི]
    (?! \Z | (?<=[.:])[0-9a-z] | (?<=[གསནི])[^ ] )
    (?: (?P<certain>(?<=[。！？])(?:”(?![ぁ-ん]))?\ *(?=[“（(《【]?\w) | (?<=[一-鿿]\.)(?=[一-鿿]))
      | (?<=[a-z]{{3}}\.)(?P<after_word>\ )(?=[A-Z])
    )?
    """,
    re.VERBOSE,
)
_NEXT = regex.compile(r"(?:<[^<>]*+>|&\w+;|[^\pL\pN,;:，、；：،؛%{$]){0,40}+(.?)", regex.DOTALL)
_LAST_WORDS = regex.compile(r"(?r)(?:(?P<previous>\S+)\s+)?[^\w\s]*(?P<word>[\w.]*+)")
_WORD = regex.compile(r"(\w+(?:\.\w+)*)(\.?)")
_NUMBERING = regex.compile(r"(?<=\d|(?<![A-Za-z])[A-Z])")  # a list's number, or an initial
# What goes on with the sentence: a Japanese particle after a quotation, and the rest of Khmer's `។ល។`.
_GOES_ON = regex.compile(r"(?<=[」』）”)])(?:と(?!ころ|ても|もかく|にかく|はいえ)|って|など|[のをがはに])|ល។")
_TIBETAN_CLAUSE = regex.compile(r"(?<=(?:དང་|་(?:ན|ནི|སྟེ|ཏེ|ཞིང་|ཅིང་)))")  # A shad is a comma too.
# Initials, as in J. or Ph.D., and any word of Thai or Armenian, whose sentences do not end with a full stop.
_INITIALS = regex.compile(
    r"[\p{Cased}\p{Arabic}\p{Devanagari}\p{Tamil}]\pM*|[\pL\pM]{1,3}(?:\.[\pL\pM]{1,2})+|.*[\p{Thai}\p{Armenian}]"
)
_LIST_NUMBER = regex.compile(r"\W{0,8}\d{1,3}(?:\.\d{1,3})*")

# The commonest abbreviations of some large languages. A model adds those of its training text.
_ABBREVIATIONS = frozenset(
    "approx capt cf col dept dr etc ft gen gov inc jr lt ltd co corp messrs mr mrs ms mt prof rep rev sen sgt sr st vs "
    "bspw bzw ca evtl fr ggf hr inkl mio mrd sog usw vgl mlle mme mm av dra sra srta dott sig dhr mevr "
    "doç yrd sn ing mgr např tzv sv np tzw św ul esim ún ул им проф акад гр св тов см напр тыс млн млрд вул".split()
)
_BEFORE_NUMBERS = frozenset(
    "no nos nr art abs fig abb vol pp ch sec tel ст стр рис "
    "jan feb mar apr jun jul aug sep sept oct okt nov dec dez".split()
)
# After these English words begin, an abbreviation before them has ended a sentence too, unless it introduces them.
_STARTER = regex.compile(r"(?<!(?:e\.g|i\.e|vs?|cf)\.\s+)(?:The|He|She|It|They|We|This|But|However)\b")
# German writes an ordinal with a full stop, and its nouns with a capital.
_BEFORE_ORDINAL = regex.compile(r"(?i)am|im|vom|beim|zu[mr]|ins|d(?:e[mnrs]|ie|as)|(?:sein|ihr|unser|jede)e?[mnrs]?")
AFTER_ORDINAL = (
    r"(?:Januar|Jänner|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember|Jahrhunderts?)\b"
)
_AFTER_ORDINAL = regex.compile(AFTER_ORDINAL)
ORDINALS = "0"  # Among abbreviations, this stands for every number of up to three digits.


def _as_listed(word: str) -> str:
    return ORDINALS if word.isdecimal() and len(word) <= 3 else word


def _is_plain_word(text: str, end: int, abbreviations: Collection[str]) -> bool:
    word = text[max(0, end - 48) : end].rpartition(" ")[2]
    listed = word in abbreviations or word.lower() in abbreviations or word.lower() in _ABBREVIATIONS
    return word.isalpha() and not listed


def _is_abbreviated(text: str, start: int, end: regex.Match, abbreviations: Collection[str]) -> bool:
    """Return whether a full stop, in the sentence that begins at `start`, only marks an abbreviation or an ordinal."""
    last = _LAST_WORDS.match(text, max(start, end.start() - 48), end.start())
    word, lower = _as_listed(last["word"]), last["word"].lower()
    if _LIST_NUMBER.fullmatch(text, start, end.start()):
        return True
    if _STARTER.match(text, end.end()):
        return False
    if word in abbreviations or lower in abbreviations:
        return True
    if word == ORDINALS:
        return bool(_BEFORE_ORDINAL.fullmatch(last["previous"] or "") or _AFTER_ORDINAL.match(text, end.end()))
    if lower in _BEFORE_NUMBERS:
        return text[end.end() : end.end() + 1].isdigit()
    return lower in _ABBREVIATIONS or bool(_INITIALS.fullmatch(word))


def _ends_sentence(text: str, start: int, end: regex.Match, uncased: bool, abbreviations: Collection[str]) -> bool:
    marks, closers, space = end.group("marks", "closers", "space")
    after = _NEXT.match(text, end.end())[1]
    if "\n" in space:
        return True
    if not after or after in ",;:，、；：،؛" or _GOES_ON.match(text, end.end()):
        return False
    if marks[0] == "།":
        return not _TIBETAN_CLAUSE.match(text, end.start())
    ambiguous = marks.isascii() or marks[-1] in "…．۔"  # These also stand inside words, numbers and sentences.
    if not ambiguous:
        return True
    if not (space or closers.endswith(">")):  # Chinese with ASCII marks ends here, but `3.14` and `example.com` do not.
        ellipsis = marks[-1] == "…" or ".." in marks
        return not ellipsis and is_cjk(after) and not _NUMBERING.match(text, end.start())
    if not uncased and is_in(r"\p{Sentence_Break=Lower}", after) and marks != "۔":
        return False
    return marks != "." or bool(closers) or not _is_abbreviated(text, start, end, abbreviations)


def inside_markup(text: str, patterns: Sequence[str] = (), pairs: bool = True) -> bytearray:
    """Return a flag for each place in the text: whether it is inside markup, or with `pairs` between two tags."""
    from seqsmith.text.markup import unbreakable  # Its patterns take a while to compile, and most text has no markup.

    flags = bytearray(len(text) + 1)
    for start, end in unbreakable(text, patterns, pairs):
        flags[start + 1 : end] = b"\1" * (end - start - 1)
    return flags


def split_sentences(text: str, abbreviations: Collection[str] = (), patterns: Sequence[str] = ()) -> list[str]:
    """Return the sentences, each with its closing quotes and the white space after it. In doubt, there is no cut.

    A line feed ends a sentence too. `abbreviations` have no full stop, and `patterns` are the user's placeholders.
    """
    uncased = text.islower()
    cuts = [0]
    done = len(text) - len(text.lstrip())
    quotes = counted_to = 0
    for found in _CANDIDATE.finditer(text, done):
        if found.start() < done:
            continue
        if found.lastgroup == "certain" or (found.lastgroup and _is_plain_word(text, found.start(), abbreviations)):
            cuts.append(found.end())
        elif end := _END.match(text, found.start()):
            done = cut = end.end()
            if not _ends_sentence(text, cuts[-1], end, uncased, abbreviations):
                continue
            attached, apart = end["closers"].endswith('"') and not end["space"], text.startswith('" ', cut)
            if attached or apart:
                # No space shows which sentence this quote belongs to. An odd-numbered one opens the next.
                quotes += text.count('"', counted_to, cut)
                counted_to = cut
                if quotes % 2:
                    cut += -1 if attached else 2
            cuts.append(cut)
    if len(cuts) > 1 and (patterns or "<" in text or "{" in text or "`" in text):
        inside = inside_markup(text, patterns)
        cuts = [cut for cut in cuts if not inside[cut]]
    return [text[start:stop] for start, stop in pairwise([*cuts, len(text)]) if stop > start]


def learn_abbreviations(lines: Sequence[str]) -> list[str]:
    """Return the short words that seem to end sentences inside these lines, but only because they are abbreviations.

    Such a word seldom lacks its full stop. And a word that really ends sentences would also end lines.
    """
    cut = Counter(
        _as_listed(_LAST_WORDS.match(sentence.rstrip()[-48:-1])["word"])
        for line in lines
        if ". " in line
        for sentence in split_sentences(line)[:-1]
        if sentence.endswith(". ")
    )
    inner_share = cut.total() / max(1, cut.total() + len(lines))
    # By chance alone, a word would be inside a line so many times in fewer than one case in a hundred.
    candidates = {word for word, count in cut.items() if 0 < len(word) <= 6 and count > 1 and inner_share**count < 0.01}
    if not candidates:
        return []
    words = Counter((_as_listed(word), stop) for word, stop in _WORD.findall("\n".join(lines)))
    last = Counter(_as_listed(_LAST_WORDS.match(line[-48:-1])["word"]) for line in lines if line.endswith("."))
    return sorted(
        word
        for word in candidates
        if 10 * last[word] <= cut[word] and (word == ORDINALS or 4 * words[word, ""] <= words[word, "."])
    )
