"""Reading sentence pairs from two aligned files or from one TSV."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from seqsmith.data.readers.record import Block, Record, in_records
from seqsmith.utils import UserError
from seqsmith.utils.lines import MAX_LINE, Overlong, corpus_fragments, line_lists, whole_lines

_LANGUAGES = (
    "arabic|chinese|czech|dutch|english|finnish|french|german|hindi|italian|japanese|korean|polish|portuguese"
    "|russian|spanish|swedish|turkish|ukrainian|ar|cs|de|en|es|fi|fr|hi|it|ja|ko|nl|pl|pt|ru|sv|tr|uk|zh"
    "|ara|ces|deu|eng|fra|ita|jpn|kor|nld|por|rus|spa|zho"
)
_COLUMN_NAME = re.compile(
    rf"(source|target|src|tgt|trg|input|output|text|translation|reference|{_LANGUAGES})"
    r"([ _-](text|sentence|[a-z]{2}))?",
    re.IGNORECASE,
)
_CELL = r"""("(?:[^"]++|"")*+"|(?!")[^\t]*)"""
_QUOTED_ROW = re.compile(f"{_CELL}\t{_CELL}\\s*")
_OPEN_ROW = re.compile(f'(?:{_CELL}\t)?"(?:[^"]++|"")*+')
_MOST_BREAKS = 100  # line breaks in a quoted cell, each of which becomes a space
_TARGET_NAME = re.compile("target|tgt|trg|output|translation|reference", re.IGNORECASE)


def read_pairs(files: Sequence[Path], encoding: str) -> Iterator[Record]:
    """Return a record for each line, usable or not, with the white space around each side removed."""
    if len(files) not in (1, 2):
        raise UserError(
            "pairs come from a source and a target file, or from two-column .tsv files, not from: "
            f"{', '.join(map(str, files))}. Several corpora go under `corpora` in a YAML file."
        )
    if len(files) == 2:
        return in_records(read_sides(files, [line_lists(file, encoding) for file in files]))
    return _with_header(_from_tsv(files[0], encoding), files[0], certain=False)


def _pair(line: int, source: str, target: str) -> Record:
    if isinstance(source, Overlong) or isinstance(target, Overlong):
        return Record(line, ("", ""), "too_long")
    source, target = source.strip(), target.strip()
    return Record(line, (source, target), None if source and target else "empty")


def read_sides(files: Sequence[Path], sides: Sequence[Iterator[list[str]]]) -> Iterator[Block]:
    """Pair the lines of a source and a target file, which `sides` yield many at a time."""
    sources, targets, done = list[str](), list[str](), 0
    while True:
        sources, targets = sources or next(sides[0], []), targets or next(sides[1], [])
        if not (size := min(len(sources), len(targets))):
            break
        block = Block.of_columns(range(done + 1, done + size + 1), (sources[:size], targets[:size]))
        for index in block.faults:
            if isinstance(sources[index], Overlong) or isinstance(targets[index], Overlong):
                block.reject(index, "too_long")
        yield block
        sources, targets, done = sources[size:], targets[size:], done + size

    counts, blank = [done, done], True
    for side, held in enumerate((sources, targets)):
        for line in chain(held, chain.from_iterable(sides[side])):
            counts[side] += 1
            blank = blank and not (line.strip() or isinstance(line, Overlong))
    if not blank:  # Blank lines at the end of one file misalign nothing.
        raise UserError(
            f"{files[0]} has {counts[0]} lines and {files[1]} has {counts[1]}. The two sides must match line by line."
        )


def _from_tsv(file: Path, encoding: str) -> Iterator[Record]:
    """Read a TSV whose quotes are ordinary text. With CSV's rules, one stray quote would swallow the lines after it."""
    for number, line in enumerate(whole_lines(corpus_fragments(file, encoding)), 1):
        source, tab, target = line.partition("\t")
        if isinstance(line, Overlong):
            yield _pair(number, line, line)
        elif "\t" in target.rstrip() or (source.strip() and not tab):
            yield Record(number, ("", ""), "columns")
        else:
            yield _pair(number, source, target)


def _with_header(rows: Iterator[Record], file: Path, certain: bool) -> Iterator[Record]:
    """Mark rows of column names that come before the first pair. If `certain`, the first usable row is always one."""
    for row in rows:
        if not row.fault:
            named = len(set(row.texts)) == 2 and all(map(_COLUMN_NAME.fullmatch, row.texts))
            if not (certain or named):
                yield from chain([row], rows)
                return
            if _TARGET_NAME.match(row.texts[0]):
                raise UserError(
                    f"{file}, line {row.line}: the header puts the target first, and the source must come first"
                )
            row, certain = row._replace(fault="header"), False
        yield row


def quoting_signs(texts: Sequence[str]) -> tuple[bool, bool]:
    """Return two signs of a spreadsheet's quoting: whether all cells are quoted, and whether one has doubled quotes."""
    inner = [text[1:-1] for text in texts if text[:1] == '"' and re.fullmatch(_CELL, text)]
    return len(inner) == len(texts), any('"' in text for text in inner)


def read_quoted(file: Path, encoding: str) -> Iterator[Record]:
    """Read a spreadsheet's TSV: it has a header row, and quotes around cells that hold a quote, tab or line break."""
    return _with_header(_from_quoted(file, encoding), file, certain=True)


def _from_quoted(file: Path, encoding: str) -> Iterator[Record]:
    lines = enumerate(whole_lines(corpus_fragments(file, encoding)), 1)
    for number, line in lines:
        row, more = line, islice(lines, _MOST_BREAKS)
        while _OPEN_ROW.fullmatch(row) and len(row) < MAX_LINE and (following := next(more, None)):
            row = f"{row} {following[1]}"
        if cells := _QUOTED_ROW.fullmatch(row):
            source, target = (cell[1:-1].replace('""', '"') if cell[:1] == '"' else cell for cell in cells.groups())
            yield _pair(number, source, target)
        elif _OPEN_ROW.fullmatch(line):
            raise UserError(f"{file}, line {number}: a quote opens a cell, and is not closed at the end of one")
        else:
            yield Record(number, ("", ""), "columns") if line.strip() else _pair(number, line, line)
