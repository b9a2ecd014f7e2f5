"""`seqsmith clean`: writes what cleaning keeps of a corpus, for other tools to train on."""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path

from xopen import xopen

from seqsmith.config import Settings
from seqsmith.data.builder import DatasetBuilder
from seqsmith.data.dropped import DroppedList
from seqsmith.data.findings import cleaning_summary, file_findings
from seqsmith.data.readers.formats import WITH_COLUMNS, is_plain
from seqsmith.data.readers.paths import bare_name, describe_files, expand_paths, file_kind
from seqsmith.data.readers.reading import Reading
from seqsmith.data.survey import Job
from seqsmith.data.tally import SWAPPED, Audit, check_usable, combined
from seqsmith.data.transforms import Transform
from seqsmith.tasks import is_paired
from seqsmith.utils import UserError, log
from seqsmith.utils.console import counting
from seqsmith.utils.files import atomic_file, make_folder, sha256
from seqsmith.utils.sequences import Texts
from seqsmith.utils.workers import in_order

_BREAKS = str.maketrans("\t\n\r", "   ")


def _kept(filters: list[Transform], job: Job) -> tuple[int, list[Texts], list[tuple[str, int, Texts]]]:
    """Return the block's group of files, what is kept of it, and what is dropped or mended."""
    reasons, block = job.sift(filters), job.block
    rows = list(zip(*block.columns, strict=True))
    kept = [texts for index, texts in enumerate(rows) if reasons.get(index, SWAPPED) == SWAPPED]
    return job.group, kept, [(reasons[index], block.lines[index], rows[index]) for index in sorted(reasons)]


def _lines(rows: list[Texts], form: str) -> list[str]:
    """Return the text for each output file. Only JSON can hold a tab or a line break inside a side of a pair."""
    if form == "json":
        records = (dict(zip(("source", "target") if row[1:] else ("text",), row, strict=True)) for row in rows)
        return ["".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)]
    if form in ("lines", "documents"):
        ending = "\n\n" if form == "documents" else "\n"
        return ["".join(text + ending for (text,) in rows)]
    sides = [
        [text.translate(_BREAKS) if _has_break(text) else text for text in side] for side in zip(*rows, strict=True)
    ]
    columns = [list(map("\t".join, zip(*sides, strict=True)))] if form == "tsv" else sides or [[], []]
    return ["\n".join([*column, ""]) for column in columns]


def _has_break(text: str) -> bool:
    return "\t" in text or "\n" in text or "\r" in text


def _form(out: list[Path], settings: Settings) -> str:
    """Return how the output is written, which the names of its files tell."""
    paired, kinds = is_paired(settings), [file_kind(path) for path in out]
    if paired and kinds == ["text", "text"] and out[0] != out[1]:
        return "sides"
    if len(out) == 1 and ".jsonl" in out[0].name.lower():
        return "json"
    if paired and kinds in (["text"], ["tsv"]):
        return "tsv"
    if kinds == ["text"]:
        return "documents" if _has_documents(settings) else "lines"
    ways = "a .tsv, a .jsonl, or a source and a target file" if paired else "a text file or a .jsonl"
    raise UserError(f"--out {describe_files(out)}: the result can be written as {ways}")


def _has_documents(settings: Settings) -> bool:
    """Return whether any monolingual text is read by document, as records and the rows of tables are by default."""
    if settings.unit:
        return settings.unit == "document"
    files = expand_paths([path for corpus in settings.all_corpora for path in corpus.train])
    reading = Reading.of(settings)
    return any(file_kind(file) in WITH_COLUMNS and not is_plain(file, reading) for file in files)


def _refuse_taken(paths: Iterable[Path]) -> None:
    if taken := next(filter(os.path.lexists, paths), None):
        raise UserError(f"{taken} exists, and would be overwritten. Remove it, or give another --out.")


def write_cleaned(request: Settings, out: list[Path]) -> Audit:
    builder = DatasetBuilder(request)
    settings, form = builder.settings, _form(out, builder.settings)
    listed = out[0].with_name(f"{bare_name(out[0])}.dropped.jsonl")
    if not listed.exists():  # Otherwise this may be the same command again, which changes nothing.
        _refuse_taken(out)
    surveys, reports = builder.surveys, list[Audit]()
    with ExitStack() as stack:
        partials = []
        for path in (*out, listed):
            make_folder(path.parent)
            partials.append(stack.enter_context(atomic_file(path, path.with_name(f".partial.{path.name}"))))
        streams = [stack.enter_context(xopen(path, "wb", threads=0)) for path in partials[:-1]]
        dropped = DroppedList(partials[-1], list(chain(*(survey.corpus.groups for survey in surveys))))
        for survey in surveys:
            groups, tallies = survey.corpus.groups, survey.tallies()
            count = settings.workers or (None if survey.is_large else 1)
            results = in_order(partial(_kept, survey.filters), survey.jobs(), count, settings.scheduler)
            with counting("Cleaning blocks", survey.blocks if survey.is_large else 0) as show:
                for done, (group, rows, drops) in enumerate(results, 1):
                    for stream, text in zip(streams, _lines(rows, form), strict=True):
                        stream.write(text.encode())
                    dropped.add(groups[group], drops)
                    tallies[group].kept += len(rows)
                    for reason, line, _ in drops:
                        tallies[group].drop(reason, line)
                    show(done)
            check_usable(groups, tallies, max_length=0)
            reports += [
                one.report() | {"files": list(map(str, files))} for one, files in zip(tallies, groups, strict=True)
            ]
        for stream in streams:
            stream.close()
        written = zip((*out, listed), partials, strict=True)
        _refuse_taken(path for path, new in written if not (path.is_file() and sha256(path) == sha256(new)))
    audit = combined(reports) | {"corpora": reports, "noise_examples": dropped.examples}
    log.info("\n".join([f"Read {audit['read']:,} and kept {audit['kept']:,}.", *cleaning_summary(audit)]))
    for warning in file_findings(reports, is_paired(settings)):
        log.warning(warning)
    log.info(f"Wrote {describe_files(out)}. What was dropped or mended is listed in {listed}.")
    return audit
