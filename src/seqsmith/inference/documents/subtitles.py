"""SubRip, WebVTT and SubStation Alpha subtitles. Every cue keeps its times, and its share of the text."""

from collections.abc import Callable, Iterator, Sequence

import regex

from seqsmith.data.readers.subtitles import TIME_LINE
from seqsmith.inference.documents.html import escaped, with_letters
from seqsmith.inference.documents.segments import Code, Segment, cut_between_words, wrapped, written
from seqsmith.inference.documents.translator import Translator
from seqsmith.utils import UserError

_TIMES = rf"(?=.*\S){TIME_LINE.pattern}"
# A cue's text: the lines after its times, up to a blank line or the next cue.
_CUE = regex.compile(rf"^{_TIMES}.*\n\K(?:(?!(?:\d+[ \r]*\n)?{_TIMES}).*\S.*\n?)+", regex.MULTILINE)
_FORMAT = regex.compile(r"^\[Events\]\s*(?:;.*\s*)*^Format:(.*)", regex.MULTILINE | regex.IGNORECASE)
_TAG = r"(?:</?[A-Za-z\d][^<>]*>|\{[^{}]*\})"
_CODE = regex.compile(rf"({_TAG}|\\[hn])")
_SYNTAX = regex.compile(r"[<{}\\]|-->")
# What parts the texts of one cue: the dash before a speaker's line, a song's notes, and the brackets around a sound.
_BETWEEN = regex.compile(rf"((?:^|\n){_TAG}*[-–—]\ *|[♪♫\[\]])|{_TAG}(*SKIP)(*FAIL)")
_SOFT = regex.compile(r"(?<=[^\s\p{Sentence_Terminal}:)])(\ *\r?\n)(?=\S)")
# A cue that is one text, with tags only around it.
_PLAIN = regex.compile(rf"(?P<before>{_TAG}*+\ *)(?P<text>(?:\s*+[^\s<{{\\])++)(?P<after>\s*+(?:{_TAG}\s*)*+)")
_GOES_ON = regex.compile(r"[\pL\d,]\ (?:\p{Ll}|I\b)")  # where the texts of two cues meet
_ENDS_SENTENCE = regex.compile(r"(?r)[\p{Sentence_Terminal}…]\W*")
_CUE_TIMES = regex.compile(r"(?r)(?:(?<![\d:])((?:\d+:)?\d+:\d\d[,.]\d+)[ \t,>-]*){2}")
_MOST_CUES, _LONGEST_PAUSE = 4, 1.5  # in one sentence, and in seconds


def translate_subtitles(text: str, translator: Translator) -> str:
    if fields := _FORMAT.search(text):
        # In SubStation Alpha, the text is an event's last field. What follows \p1 is a drawing.
        event = regex.compile(rf"^Dialogue:(?:[^,\n]*,){{{fields[1].count(',')}}}\K(?!.*\\p[1-9]).+", regex.MULTILINE)
        return _translated(text, event, translator, lambda text: text.replace("\\N", "\n"), str, line_break="\\N")
    if text.startswith("WEBVTT"):  # Unlike SubRip, it has entities.
        return _translated(text, _CUE, translator, with_letters, escaped)
    if text.strip() and not _CUE.search(text):
        raise UserError(f"{translator.path} has no subtitles. Give --raw to translate its lines as they are.")
    return _translated(text, _CUE, translator, str, str)


def _translated(
    text: str,
    cue: regex.Pattern,
    translator: Translator,
    read: Callable[[str], str],
    escape: Callable[[str], str],
    line_break: str = "\n",
) -> str:
    found = list(cue.finditer(text))
    sources = [read(one[0]) for one in found]
    shared = _across_cues(sources, [_times(one) for one in found], translator, escape)
    cues = {number: _BETWEEN.split(source) for number, source in enumerate(sources) if number not in shared}
    translations = iter(_translations([speech for parts in cues.values() for speech in parts[::2]], translator))

    def rewritten(number: int) -> str:
        if number in shared:
            return shared[number]
        parts = cues[number]
        for place in range(0, len(parts), 2):
            if translation := next(translations):
                parts[place] = written(translation, escape)
        return "".join(parts)

    upcoming = map(rewritten, range(len(found)))
    return cue.sub(lambda _: next(upcoming).replace("\n", line_break), text)


def _translations(texts: Sequence[str], translator: Translator) -> list[Segment | None]:
    def is_valid(number: int, translation: Segment) -> bool:
        """SubRip and SubStation Alpha cannot escape their syntax, so the model must add none."""
        return len(_SYNTAX.findall(written(translation))) <= len(_SYNTAX.findall(texts[number]))

    return translator.segments(list(map(_segment, texts)), _SOFT, is_valid)


def _times(cue: regex.Match) -> tuple[float, float] | None:
    """Return when a cue begins and ends, in seconds. Its times are on its own line, or on the one before."""
    if not (times := _CUE_TIMES.search(cue.string, cue.string.rfind("\n", 0, cue.start() - 1) + 1, cue.start())):
        return None
    start, end = sorted(
        sum(float(part) * 60**place for place, part in enumerate(reversed(time.replace(",", ".").split(":"))))
        for time in times.captures(1)
    )
    return start, end


def _sentences(cues: Sequence[regex.Match | None], times: Sequence[tuple[float, float] | None]) -> Iterator[range]:
    """Yield the numbers of the cues of each sentence that plainly runs over several. In doubt, cues stay apart."""

    def goes_on(number: int) -> bool:
        (cue, following), (time, next_time) = cues[number : number + 2], times[number : number + 2]
        if not (cue and following and time and next_time) or cue["before"] != following["before"]:
            return False
        joint = f"{cue['text'][-1]} {following['text']}"
        return 0 <= next_time[0] - time[1] <= _LONGEST_PAUSE and bool(_GOES_ON.match(joint))

    first = 0
    for number, cue in enumerate(cues):
        if number + 1 == len(cues) or not goes_on(number):
            if cue and first < number < first + _MOST_CUES and _ENDS_SENTENCE.match(cue["text"]):
                yield range(first, number + 1)
            first = number + 1


def _across_cues(
    sources: Sequence[str],
    times: Sequence[tuple[float, float] | None],
    translator: Translator,
    escape: Callable[[str], str],
) -> dict[int, str]:
    """Translate each sentence that runs over several cues whole, and return those cues' new texts by their numbers."""
    cues = [None if _BETWEEN.search(source) else _PLAIN.fullmatch(source) for source in sources]
    sentences = [{number: cue for number in numbers if (cue := cues[number])} for numbers in _sentences(cues, times)]
    texts = [[cue["text"] for cue in sentence.values()] for sentence in sentences]
    translations = _translations([" ".join(" ".join(some).split()) for some in texts], translator)
    results = {}
    for sentence, some, translation in zip(sentences, texts, translations, strict=True):
        shares = _divided(written(translation or [], escape), list(map(len, some)))
        for (number, cue), share in zip(sentence.items(), shares, strict=False):
            results[number] = cue["before"] + wrapped(share, regex.findall(r"\r?\n", cue["text"])) + cue["after"]
    return results


def _divided(text: str, sizes: list[int]) -> list[str]:
    """Cut a text into parts in proportion to these sizes. Return none if it has too few words."""
    parts = []
    for number, size in enumerate(sizes[:-1]):
        if not (cut := cut_between_words(text, len(text) * size // sum(sizes[number:]))):
            return []
        parts.append(text[:cut].rstrip())
        text = text[cut:]
    return [*parts, text]


def _segment(text: str) -> Segment:
    return [_code(part) if number % 2 else part for number, part in enumerate(_CODE.split(text)) if part]


def _code(tag: str) -> Code:
    """Pair `<i>` with `</i>`, and `{\\i1}` with `{\\i0}`. Any other tag applies to what follows it."""
    if closing := regex.match(r"</(\w+)|\{\\([biu])0\}", tag):
        return Code(tag, closes=closing[1] or closing[2])
    opening = regex.match(r"<(\w+)|\{\\([biu])1\}", tag)
    return Code(tag, opens=(opening[1] or opening[2]) if opening else tag)
