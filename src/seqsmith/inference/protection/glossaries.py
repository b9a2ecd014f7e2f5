"""Opens the glossary that the decoding settings name."""

from functools import lru_cache
from pathlib import Path

from seqsmith.config import DecodingSettings
from seqsmith.text.glossary import Glossary
from seqsmith.utils import UserError, log


def open_glossary(settings: DecodingSettings) -> Glossary:
    """A table with several languages gives the terms of the two that the settings name."""
    given = settings.glossary
    if not isinstance(given, Path):
        return Glossary((given or {}).items())
    if not given.exists():
        raise UserError(f"--glossary: {given} does not exist")
    languages = (settings.from_, settings.to) if settings.from_ and settings.to else ()
    return _read(given, languages, given.stat().st_mtime_ns if given.is_file() else 0)


@lru_cache(maxsize=4)
def _read(path: Path, languages: tuple[str, ...], modified: int) -> Glossary:
    """Read a file once, however many batches of lines there are, and again only if it has been `modified`."""
    from seqsmith.data.readers.glossaries import read_term_pairs

    try:
        entries = list(read_term_pairs(path, languages))
    except UserError as error:
        if "--columns" not in str(error):  # That advice is for a corpus. A glossary has no such flag.
            raise
        raise UserError(f"--glossary: give {path} a header that names two columns `source` and `target`") from None
    terms: dict[str, str] = {}
    others = []
    for line, term, translation in entries:
        if terms.setdefault(term, translation) != translation:
            others.append(f"{term!r} on line {line}")
    if not terms:
        raise UserError(f"--glossary: {path} has no terms")
    if others:
        log.warning(f"{path} translates {len(others)} term(s) a second time, such as {others[0]}. The first is used.")
    return Glossary(terms.items())
