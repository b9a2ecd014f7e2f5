"""Where version 0.1 ended sentences and words. A run that began then must find the same token store when it resumes.

Nothing here may change.
"""

import re

_CLOSERS = "\"'”’»«)\\]）】」』》〉"
_OPENERS = "\"'“‘„«»(\\[¿¡"
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_UNSPACED = re.compile(f"[{_HAN}\u3000-\u30ff\uff00-\uffef]")
# A run of marks ends one sentence at most, so there is no cut inside `……` or `？！`.
_END = re.compile(
    f"(?P<marks>[。！？!?.…।؟።]+)(?P<closers>[{_CLOSERS}]*)(?P<space>\\s*)"
    f"(?P<certain>(?<=[。！？])(?=[{_HAN}]))?"  # by far the commonest end in Chinese, which needs no further check
)
_NEXT = re.compile(f"[{_OPENERS}]*\\s?(.)", re.DOTALL)
_NOT_AN_END = re.compile(r"(\d|(?<![A-Za-z])[A-Z])$")  # a list's number, or an initial
_LAST_WORD = re.compile(r"[\w.]*$")
_ABBREVIATIONS = frozenset(
    "approx art bspw bzw ca capt cf co col corp dept dr etc evtl fig fr ft gen ggf gov hr inc inkl jr lt ltd "
    "mio mlle mme mr mrd mrs ms mt no nr pp prof rep rev sen sgt sog sr sra st str usw vgl vol vs "
    "jan feb apr aug sept oct okt nov dec dez".split()
)


def _is_unspaced(character: str) -> bool:
    return _UNSPACED.fullmatch(character) is not None


def stands_alone(character: str) -> bool:
    """Return whether a letter is not joined to its neighbours, in finding words."""
    return _is_unspaced(character) or "\u0e00" <= character <= "\u109f" or "\u1780" <= character <= "\u17ff"


def _ends_sentence(text: str, end: re.Match[str], uncased: bool) -> bool:
    following = _NEXT.match(text, end.end())
    if following is None or following[1] in ",;:，、；：":
        return False
    marks, after = end["marks"], following[1]
    before = text[max(0, end.start() - 24) : end.start()]
    if any(mark in marks for mark in "。！？"):
        return True
    if not end["space"]:  # Chinese written with ASCII marks ends here, but `3.14` and `example.com` do not
        return marks[-1] not in "…" and ".." not in marks and _is_unspaced(after) and not _NOT_AN_END.search(before)
    if after.islower() and not uncased:
        return False
    if marks != "." or end["closers"]:
        return True
    word = _LAST_WORD.search(before)[0]  # type: ignore[index]
    initial = len(word.rpartition(".")[2]) == 1 and word[-1].isalpha() and word[-1].lower() != word[-1].upper()
    ordinal = word.isdigit() and len(word) <= 2  # German dates, numbered lists
    return not (initial or ordinal or word.lower() in _ABBREVIATIONS)


def split_sentences(text: str) -> list[str]:
    uncased = text.islower()
    cuts = [0]
    quotes = counted_to = 0
    for end in _END.finditer(text):
        if end.lastgroup == "certain":
            cuts.append(end.end())
        elif _ends_sentence(text, end, uncased):
            cuts.append(end.end())
            if end["closers"].endswith('"') and not end["space"]:
                # No space shows which sentence the quote belongs to. An odd-numbered one opens the next.
                quotes += text.count('"', counted_to, end.end())
                counted_to = end.end()
                cuts[-1] -= quotes % 2
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True) if stop > start]
