"""Chooses among the languages of translation units, which are what TMX, XLIFF, PO and WMT files hold."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from seqsmith.data.readers.cells import one_line, records_of
from seqsmith.data.readers.columns import SAMPLE_ROWS
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Block, Record, in_blocks
from seqsmith.text.languages import match, parse
from seqsmith.utils import UserError


class Unit(NamedTuple):
    line: int
    languages: tuple[str, ...]  # The source's comes first. One that the file does not name is empty.
    texts: Sequence[str]  # A translation that is missing or unfinished is empty.


class Units:
    def __init__(self, path: Path, units: Iterator[Unit], reading: Reading) -> None:
        head = list(islice(units, SAMPLE_ROWS))
        self._path, self._reading, self._units = path, reading, chain(head, units)
        self._found = dict.fromkeys(code for unit in head for code in unit.languages)
        if reading.columns and not reading.languages and len(self._distinct()) > 2:
            raise UserError(f"{path} has no columns. Choose among its languages with --languages.")

    def _distinct(self) -> list[str]:
        """Return the file's languages. Variants such as en-US and en-GB count as one, if others remain."""
        variants = list({parse(code): code for code in self._found}.values())
        return variants if len(variants) <= 2 else list(dict.fromkeys(parse(code).code for code in variants))

    def _named(self) -> str:
        return f"{self._path} has text in {', '.join(code or 'an unnamed language' for code in self._distinct())}"

    def languages(self) -> list[str]:
        """Return the languages that were asked for, or else the file's own two. An empty list means all of them."""
        reading, own = self._reading, self._distinct()
        if len(reading.languages) == 1 + reading.paired or (reading.take == "all" and reading.languages):
            return list(reading.languages)
        if not own or reading.take == "all":
            return []
        if reading.paired and len(own) <= 2 and not reading.languages:
            return [own[0], own[-1]]
        choice = "the source's and the target's" if reading.paired else "one"
        raise UserError(f"{self._named()}. Choose {choice} with --languages.")

    def blocks(self) -> Iterator[Block]:
        return in_blocks(self._records(tuple(self.languages())))

    def _records(self, wanted: tuple[str, ...]) -> Iterator[Record]:
        matched, paired = False, self._reading.paired
        for line, languages, texts in self._units:
            places = _places(languages, wanted, paired) if wanted else range(len(texts))
            cells = [one_line(texts[place]) for place in places]
            matched = matched or bool(places)
            if not places and len(self._found) < 100:
                self._found.update(dict.fromkeys(languages))
            if not cells or (paired and cells[0] and not any(cells[1:])):
                yield Record(line, ("",) * (1 + paired), "unfinished")
            else:
                yield from records_of(line, cells, self._reading)
        if self._found and not matched:
            raise UserError(f"{self._named()}, and none in {' with '.join(wanted)}. Choose with --languages.")


@lru_cache(maxsize=1024)
def _places(codes: tuple[str, ...], wanted: tuple[str, ...], paired: bool) -> list[int]:
    """Return the places of a unit's texts in the wanted languages: for a pair, one source and every target."""
    places: list[int] = []
    for language in wanted:
        free = [place for place in range(len(codes)) if place not in places]
        code = language and match(language, [codes[place] for place in free if codes[place]])
        found = [place for place in free if codes[place] == (code or "")]  # An unnamed language may be any.
        if paired and not found:
            return []
        places += found[:1] if paired and not places else found
    return places
