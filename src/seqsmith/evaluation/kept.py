"""How much of the sources' markup and terms the translations have kept."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from seqsmith.text.glossary import Glossary, find_translation
from seqsmith.text.markup import find_markup, is_filled_by_position, without_markup


def _placeholders(text: str, patterns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return all markup but the tags, and apart from it those placeholders whose order matters."""
    found = [text[span.start : span.end] for span in find_markup(text, patterns) if span.kind != "tag"]
    return sorted(found), list(filter(is_filled_by_position, found))


def _tags(text: str, patterns: Sequence[str]) -> Counter[tuple[str, bool]]:
    """Return each tag with whether it is one of a well-nested pair."""
    spans = (span for span in find_markup(text, patterns) if span.kind == "tag")
    return Counter((text[span.start : span.end], span.partner is not None) for span in spans)


def _is_used(translation: str, output: str) -> bool:
    return any(find_translation(form, output, loose=True) for form in (translation, translation.upper()))


def kept_shares(
    sources: Sequence[str], outputs: Sequence[str], patterns: Sequence[str], glossary: Glossary
) -> dict[str, float]:
    """Return the shares of lines with the right placeholders, of lines with valid tags, and of terms that are used.

    Only the lines that have any count, and a measure is left out if there are none.
    """
    placeholders, tags, terms = [], [], []
    for source, output in zip(sources, outputs, strict=True):
        if (wanted := _placeholders(source, patterns))[0]:
            placeholders.append(wanted == _placeholders(output, patterns))
        if wanted_tags := _tags(source, patterns):
            tags.append(wanted_tags == _tags(output, patterns))
        if found := list(glossary.find(without_markup(source, patterns))):
            terms += [_is_used(term.translation, without_markup(output, patterns)) for term in found]
    results = {"placeholders_kept": placeholders, "tags_kept": tags, "terms_kept": terms}
    return {name: fmean(values) for name, values in results.items() if values}
