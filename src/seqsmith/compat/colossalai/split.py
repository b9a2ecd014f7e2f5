"""Splitting documents into balanced shards, with a sentence on each line and `]]` between documents.

One pass measures the files, and a second writes. Shards are consecutive stretches of the corpus, so
nothing is held in memory or written twice, and the output does not depend on which worker writes which shard.
"""

import hashlib
import json
import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from seqsmith.compat.colossalai.shards import SplitSettings, shard_folder, writing_shard
from seqsmith.config import validate
from seqsmith.data.readers.documents import DOCUMENT_END
from seqsmith.data.readers.formats import read_texts
from seqsmith.data.readers.paths import check_files
from seqsmith.data.readers.record import Record
from seqsmith.data.tally import Tally, combined, report_files
from seqsmith.text.sentences import split_sentences
from seqsmith.utils import log
from seqsmith.utils.console import counting
from seqsmith.utils.workers import workers

_CUTS_PER_SHARD = 256  # candidate places for a shard to begin; more of them give more even shards


class _Place(NamedTuple):
    file: int
    document: int  # within the file


class _Survey(NamedTuple):
    tally: Tally
    digest: str
    size: int  # bytes of text
    cuts: list[tuple[int, int]]  # where a shard may begin: a document's number, and the bytes before it


class _Shard(NamedTuple):
    name: str
    start: _Place
    end: _Place
    documents: int


_Job = tuple[list[Path], list[_Shard]]


def _records(path: Path, settings: SplitSettings) -> Iterator[Record]:
    return read_texts(path, settings.encoding, "document", settings.text_key)


def _survey(settings: SplitSettings, job: tuple[Path, int]) -> _Survey:
    path, most_cuts = job
    tally, digest = Tally(), hashlib.sha256()
    cuts: list[tuple[int, int]] = []
    size = spacing = 0
    for record in _records(path, settings):
        tally.count(record)
        if record.fault:
            continue
        if not cuts or size - cuts[-1][1] >= spacing:
            cuts.append((tally.examples, size))
            if len(cuts) > 2 * most_cuts:
                cuts, spacing = cuts[::2], size // most_cuts
        text = record.texts[0].encode()
        digest.update(text + b"\xff")
        tally.examples += 1
        size += len(text)
    return _Survey(tally, digest.hexdigest(), size, cuts)


def _plan(surveys: list[_Survey], wanted: int) -> list[_Shard]:
    """Return at most `wanted` shards, each beginning at the candidate cut that is nearest to an even division."""
    places, before, numbers = [], [], []  # for each cut: its place, the bytes before it, and its document's number
    size = documents = 0
    for file, survey in enumerate(surveys):
        places += [_Place(file, document) for document, _ in survey.cuts]
        numbers += [documents + document for document, _ in survey.cuts]
        before += [size + offset for _, offset in survey.cuts]
        size, documents = size + survey.size, documents + survey.tally.examples
    count, chosen = min(wanted, len(places)), [0]
    for shard in range(1, count):
        ideal = size * shard / count
        after = min(bisect_left(before, ideal), len(before) - 1)
        nearest = after - 1 if ideal - before[after - 1] < before[after] - ideal else after
        chosen.append(min(max(nearest, chosen[-1] + 1), len(places) - count + shard))  # so that none is empty
    places.append(_Place(len(surveys) - 1, surveys[-1].tally.examples))
    numbers.append(documents)
    return [
        _Shard(f"{number}.txt", places[start], places[end], numbers[end] - numbers[start])
        for number, (start, end) in enumerate(pairwise([*chosen, len(before)]))
    ]


def _sentence_lines(text: str) -> str:
    sentences = (sentence.strip() for line in text.split("\n") for sentence in split_sentences(line))
    # The space keeps a sentence that begins with `]]` from being read as the end of its document.
    return "".join([f" {one}\n" if one.startswith(DOCUMENT_END) else f"{one}\n" for one in sentences if one])


def _write(settings: SplitSettings, job: _Job) -> None:
    """Write consecutive shards, of which the first begins in the job's first file."""
    files, shards = job
    records = (record for path in files for record in _records(path, settings) if not record.fault)
    documents = islice(records, shards[0].start.document, None)
    for shard in shards:
        with writing_shard(settings.output_path / shard.name) as path, path.open("wb", buffering=1 << 20) as file:
            for number, record in enumerate(islice(documents, shard.documents)):
                separator = f"{DOCUMENT_END}\n" if number and not record.continued else ""
                file.write((separator + _sentence_lines(record.texts[0])).encode())


def _jobs(files: list[Path], shards: list[_Shard], missing: set[str], width: int) -> Iterator[_Job]:
    """Group the missing shards into jobs. Each reads its first file from the start, so at most `width` share one."""
    for (file, needed), group in groupby(shards, lambda shard: (shard.start.file, shard.name in missing)):
        if needed:
            run = list(group)
            step = math.ceil(len(run) / width)
            for part in (run[start : start + step] for start in range(0, len(run), step)):
                yield files[file : part[-1].end.file + 1], part


def split(**settings: Any) -> list[Path]:
    """Write the documents at `input_path` to `output_path` as `shard` files of sentences, and return their paths."""
    chosen = validate(SplitSettings, settings)
    files = chosen.input_files()
    sizes = check_files(files, chosen.text_key)
    most_cuts = [_CUTS_PER_SHARD * (1 + chosen.shard * size // max(1, sum(sizes))) for size in sizes]
    with workers(chosen.worker, chosen.scheduler) as pool:
        with counting("files read", len(files)) as show:
            surveys = pool.map(partial(_survey, chosen), list(zip(files, most_cuts, strict=True)), show)
        report_files(files, [survey.tally for survey in surveys])
        shards = _plan(surveys, chosen.shard)
        origin = hashlib.sha256(json.dumps([survey.digest for survey in surveys]).encode()).hexdigest()
        paths = [chosen.output_path / shard.name for shard in shards]
        origins = {shard.name: f"{origin} {shard.start} {shard.documents}" for shard in shards}
        with (
            shard_folder(chosen.output_path, ".txt", {"shard": chosen.shard}, origins) as missing,
            counting("shards", len(shards)) as show,
        ):
            jobs = list(_jobs(files, shards, missing, pool.size))
            pool.map(partial(_write, chosen), jobs, lambda _: show(sum(map(Path.exists, paths))))
    totals = combined([survey.tally.report() for survey in surveys])
    few = f", not {chosen.shard}, for want of documents" if len(shards) < chosen.shard else ""
    log.info(f"Read {totals['read']:,} documents, and wrote {totals['kept']:,} to {len(shards)} shards{few}.")
    return paths
