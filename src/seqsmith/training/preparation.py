"""Work on data without training: auditing it, and learning or growing a vocabulary. It does not load PyTorch."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqsmith.config import Flat, Settings, build, defaults, flag, flatten
from seqsmith.config.checks import check_vocabulary
from seqsmith.convert.locate import open_vocabulary
from seqsmith.data.builder import DatasetBuilder
from seqsmith.data.cache import folder_without_run
from seqsmith.data.dataset import Dataset, Loader
from seqsmith.data.readers.corpus import refuse_idle_settings
from seqsmith.data.readers.formats import read_files
from seqsmith.data.readers.paths import describe_files, expand_paths
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import in_records
from seqsmith.data.tally import Tally, report_files
from seqsmith.data.text_sample import Sample
from seqsmith.utils import UserError, log
from seqsmith.utils.files import os_errors, write_atomic
from seqsmith.utils.sequences import Texts
from seqsmith.vocab import Vocabulary, given_vocabulary, learn_vocabulary
from seqsmith.vocab.bert import as_vocab_txt
from seqsmith.vocab.grow import GROWTH_CHARACTERS, grow_vocabulary, read_terms
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

_MEASURED_TOKENS = 200_000
_READING = ("train", "encoding", "columns", "languages", "text_key", "raw")


def inspect_data(request: Settings) -> dict[str, Any]:
    """Return the audit, with figures about the noise and three examples as the model would see them."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch, folder_without_run() as cache:
        if request.origin:
            from seqsmith.training.continuing import Origin

            origin = Origin(request)
            builder, inherited = origin.builder(request, Path(scratch), Path(scratch)), origin.vocab
        else:
            builder, inherited = DatasetBuilder(request), None
        dataset = builder.dataset(builder.vocabulary(open_vocabulary, inherited), request.cache or cache)
        return dataset.audit | _batch_report(dataset, request.seed)


def _batch_report(dataset: Dataset, seed: int) -> dict[str, Any]:
    """Describe one batch. The store is no longer mapped once this returns, so Windows can then delete it."""
    batch, vocab, shown = Loader(dataset, _MEASURED_TOKENS, seed).load(), dataset.vocab, []
    for source, target, labels, _ in batch.examples[:3]:
        inputs = [vocab.source.piece(int(token)) for token in (target if source is None else source)]
        shown.append({"input": inputs, "labels": [vocab.piece(int(token)) for token in labels]})
    return {"noise": dataset.task.measure(batch.stored, batch.examples), "examples": shown}


def open_given_vocabulary(settings: Settings) -> Vocabulary:
    check_vocabulary(settings)
    return given_vocabulary(settings, open_vocabulary)


def learn_from_files(values: Flat, out: Path) -> None:
    """Learn a vocabulary from the files of the setting `train`, and write it."""
    check_vocabulary(settings := _only(values, ("vocab.kind", "vocab.size")))
    kind, examples = settings.vocab.kind or "bpe", _examples(settings)
    # A word list must see every word. Subwords are learnt just as well from a sample.
    sample = Sample.of([] if kind == "words" else examples)
    size = settings.vocab.size or defaults.vocab_size(kind, sample.characters)
    _write(
        learn_vocabulary(chain.from_iterable(examples if kind == "words" else sample), kind, size, settings.onmt), out
    )


def grow_from_files(values: Flat, out: Path) -> None:
    """Grow the vocabulary at `vocab.path` by `add_tokens` pieces from `train`, and by `terms`, and write it."""
    settings = _only(values, ("vocab.path", "add_tokens", "terms"))
    count = settings.add_tokens or 0
    if bool(settings.train) != bool(count) or not (count or settings.terms):
        raise UserError("give new text in --train with a number of pieces in --add, or a list in --terms, or both")
    old, terms = open_given_vocabulary(settings), read_terms(settings.terms)
    sample = Sample.of(_examples(settings) if settings.train else [], GROWTH_CHARACTERS)
    _write(new := grow_vocabulary(old, sample, count, terms), out)
    if texts := [text for (text,) in sample.within(200_000)]:
        before, after = (list(chain(*vocab.encode(texts))) for vocab in (old, new))
        change, lost = len(after) / max(1, len(before)) - 1, before.count(-1 if old.unk is None else old.unk)
        unknown = f", of which {after.count(new.unk or 0):,} are unknown, not {lost:,}" if lost else ""
        more = "more" if change > 0 else "fewer"
        log.info(f"{new.size - old.size:,} are new. A sample takes {abs(change):.1%} {more} tokens{unknown}.")


def _only(values: Flat, prefixes: tuple[str, ...]) -> Settings:
    """Return the values as settings, and refuse any that neither these prefixes nor the reading of text call for."""
    if odd := [name for name in flatten(values) if not name.startswith((*prefixes, *_READING, "onmt."))]:
        raise UserError(f"{flag(odd[0])} would have no effect on this vocabulary")
    return build(flatten(values))


def _examples(settings: Settings) -> Iterator[Texts]:
    """Yield each line, record or cell of the training files as an example of its own."""
    files = expand_paths(settings.train, say_skipped=True)
    refuse_idle_settings(files, settings)
    reading = replace(Reading.of(settings), take="all")
    tallies = [Tally() for _ in files]
    for file, tally in zip(files, tallies, strict=True):
        for record in in_records(read_files([file], reading)):
            tally.count(record)
            if not record.fault:
                yield from ((cell.strip(),) for cell in record.texts[0].split("\t") if cell.strip())
    report_files(files, tallies)


def _write(vocab: Vocabulary, out: Path) -> None:
    contents = {out: vocab.data}
    if isinstance(vocab, OnmtVocabulary):
        contents |= {Path(f"{out}.codes"): vocab.codes.encode(), Path(f"{out}.vocab"): vocab.eole_list().encode()}
    if isinstance(vocab, TokenizerVocabulary) and out.suffix.lower() == ".txt":
        contents[out] = as_vocab_txt(vocab.tokenizer, vocab.pieces)
    with os_errors("write", out):
        if taken := [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]:
            raise UserError(f"{taken[0]} exists, and models may depend on it. Remove it, or give another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        write_atomic(path, content)
    log.info(f"Wrote {vocab.size:,} entries to {describe_files(list(contents))}.")
