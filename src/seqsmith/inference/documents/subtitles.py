"""SubRip, WebVTT and SubStation Alpha subtitles. Each cue is translated by itself, so that it keeps its time."""

from collections.abc import Callable

import regex

from seqsmith.data.readers.subtitles import TIME_LINE
from seqsmith.inference.documents.html import escaped, with_letters
from seqsmith.inference.documents.segments import Code, Segment, written
from seqsmith.inference.documents.translator import Translator
from seqsmith.utils import UserError

_TIMES = rf"(?=.*\S){TIME_LINE.pattern}"
# A cue's text: the lines after its times, up to a blank line or the next cue.
_CUE = regex.compile(rf"^{_TIMES}.*\n\K(?:(?!(?:\d+[ \r]*\n)?{_TIMES}).*\S.*\n?)+", regex.MULTILINE)
_FORMAT = regex.compile(r"^\[Events\]\s*^Format:(.*)", regex.MULTILINE | regex.IGNORECASE)
_CODE = regex.compile(r"(</?[A-Za-z\d][^<>]*>|\{[^{}]*\}|\\[hn])")
# A line that begins with a dash is another speaker's.
_SPEAKER = regex.compile(r"((?:^|\n)(?:<[^<>]*>|\{[^{}]*\})*[-–—]\ *)")
_SOFT = regex.compile(r"(?<=[^\s\p{Sentence_Terminal}:\])♪])(\ *\n)(?=\S)")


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
    # A cue is what each speaker says, and what stands before and between those texts.
    cues = [_SPEAKER.split(read(found[0])) for found in cue.finditer(text)]
    segments = [_segment(speech) for parts in cues for speech in parts[::2]]
    translations = iter(translator.segments(segments, _SOFT))

    def rewritten(parts: list[str]) -> str:
        for place in range(0, len(parts), 2):
            if translation := next(translations):
                parts[place] = written(translation, escape)
        return "".join(parts).replace("\n", line_break)

    upcoming = map(rewritten, cues)
    return cue.sub(lambda _: next(upcoming), text)


def _segment(text: str) -> Segment:
    return [_code(part) if number % 2 else part for number, part in enumerate(_CODE.split(text)) if part]


def _code(tag: str) -> Code:
    """Pair `<i>` with `</i>`, and `{\\i1}` with `{\\i0}`. Any other tag applies to what follows it."""
    if closing := regex.match(r"</(\w+)|\{\\([biu])0\}", tag):
        return Code(tag, closes=closing[1] or closing[2])
    opening = regex.match(r"<(\w+)|\{\\([biu])1\}", tag)
    return Code(tag, opens=(opening[1] or opening[2]) if opening else tag)
