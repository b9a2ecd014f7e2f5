"""Writing sentence shards as whole-word-masked HDF5, a block at a time, so that memory does not grow with a shard."""

import hashlib
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from seqsmith.compat.colossalai.shards import MaskSettings, shard_folder, writing_shard
from seqsmith.config import validate
from seqsmith.convert.locate import open_vocabulary
from seqsmith.data.readers.formats import read_texts
from seqsmith.data.readers.hdf5 import NO_LABEL, MaskedRowWriter
from seqsmith.data.readers.paths import bare_name, check_files, file_kind
from seqsmith.tasks.mlm import RATE
from seqsmith.tasks.whole_words import NOTHING, marked_tokens, masking, row_lengths
from seqsmith.text.words import read_dictionary
from seqsmith.utils import UserError, log
from seqsmith.utils.console import counting
from seqsmith.utils.files import sha256
from seqsmith.utils.sequences import positions_within, starts_of
from seqsmith.utils.workers import available_cores, workers
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.base import MASK_NAMES

_BLOCK_CHARACTERS = 1 << 18  # small enough for a block's arrays to stay in the processor's cache
_BLOCK_CELLS = 1 << 22
_RECORDED = {"encoding", "seq_len", "max_predictions_per_seq", "dupe_factor", "seed"}


@lru_cache(maxsize=1)
def _vocabulary(path: Path, run: str) -> tuple[Vocabulary, int]:
    """Return the vocabulary and its mask token. They are cached for one `run`, and inherited by forked workers."""
    vocab = open_vocabulary(path)
    if vocab.mask is None:
        raise UserError(f"--tokenizer_path {path} has no mask token: neither {' nor '.join(MASK_NAMES)}")
    return vocab, vocab.mask


def _blocks(path: Path, encoding: str) -> Iterator[list[str]]:
    block, size = [], 0
    for record in read_texts(path, encoding, "document", None):
        if record.fault == "header":
            continue
        if record.fault not in (None, "empty"):
            raise UserError(f"{path}, line {record.line}: this record has no usable text. Run `seqsmith split` first.")
        block.append(record.texts[0])
        if (size := size + len(record.texts[0]) + 32) > _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    yield block


def _mask_shard(settings: MaskSettings, run: str, job: tuple[Path, Path]) -> Counter[str]:
    import h5py

    text_file, shard = job
    counts: Counter[str] = Counter()
    vocab, mask = _vocabulary(settings.tokenizer_path, run)
    dictionary = read_dictionary(settings.dictionary)
    masker = masking(vocab, mask, RATE, settings.max_predictions_per_seq)
    frame = vocab.bos, vocab.eos, vocab.find("[PAD]") or vocab.find("<pad>") or 0
    random = np.random.default_rng([settings.seed, *os.fsencode(shard.name)])
    step = max(1, _BLOCK_CELLS // settings.seq_len)
    is_text = file_kind(text_file) == "text"
    with writing_shard(shard) as path, path.open("w+b") as stream, h5py.File(stream, "w") as file:
        writer = MaskedRowWriter(file, settings.seq_len)
        for texts in _blocks(text_file, settings.encoding):
            tokens, marks, lengths = marked_tokens(texts, vocab, dictionary, lines_are_sentences=is_text)
            lengths = row_lengths(marks, lengths, settings.seq_len - 2)
            firsts, begins = starts_of(lengths), marks != NOTHING
            begins[firsts] = True
            counts.update(tokens=len(tokens), unknown=int((tokens == vocab.unk).sum()))
            order = random.permutation(len(lengths) * settings.dupe_factor)
            for start in range(0, len(order), step):
                rows = order[start : start + step] % len(lengths)
                places = firsts[rows].repeat(lengths[rows]) + positions_within(lengths[rows])
                clean, chosen = tokens[places], masker.choose(begins[places], lengths[rows], random)
                labels = np.full(len(clean), NO_LABEL)
                labels[chosen] = clean[chosen]
                writer.append(masker.apply(clean, chosen, random), labels, lengths[rows], frame)
                counts.update(rows=len(rows), chosen=len(chosen))
    return counts


def mask(**settings: Any) -> list[Path]:
    """Write each NAME.txt at `input_path` to `output_path` as NAME.h5 of masked rows, and return the new paths."""
    chosen = validate(MaskSettings, settings)
    if chosen.backend:
        log.info(f"There is one back end, so --backend {chosen.backend} makes no difference.")
    files = chosen.input_files()
    sizes = dict(zip(files, check_files(files), strict=True))
    targets = {file: chosen.output_path / f"{bare_name(file)}.h5" for file in files}
    # On macOS and Windows, names that differ only in case are one file.
    names = [target.name.casefold() for target in targets.values()]
    name, sharing = Counter(names).most_common(1)[0]
    if sharing > 1:
        target = targets[files[names.index(name)]]
        raise UserError(f"{sharing} input files would be written to {target}: give them different names")
    if not any(any(next(_blocks(file, chosen.encoding))) for file in files):
        raise UserError(f"{chosen.input_path}: the corpus is empty")
    run = uuid.uuid4().hex
    vocab, _ = _vocabulary(chosen.tokenizer_path, run)
    digest = hashlib.sha256(vocab.data).hexdigest()
    words = hashlib.sha256(repr(read_dictionary(chosen.dictionary)).encode()).hexdigest()
    recorded = chosen.model_dump(include=_RECORDED) | {
        "tokenizer_path": f"(hash {digest[:16]})",
        "dictionary": f"(hash {words[:16]})",
    }

    with workers(min(chosen.worker or available_cores(), len(files)), chosen.scheduler) as pool:
        digests = pool.map(sha256, files, lambda _: None)
        origins = {targets[file].name: origin for file, origin in zip(files, digests, strict=True)}
        with (
            shard_folder(chosen.output_path, ".h5", recorded, origins) as missing,
            counting("shards", len(missing)) as show,
        ):
            # The largest files go first, so that no worker is left with a large one at the end.
            largest_first = sorted(files, key=lambda file: -sizes[file])
            jobs = [(file, targets[file]) for file in largest_first if targets[file].name in missing]
            counts = sum(pool.map(partial(_mask_shard, chosen, run), jobs, show), Counter[str]())
    if counts["tokens"]:
        log.info(
            f"Wrote {counts['rows']:,} rows from {counts['tokens']:,} tokens: "
            f"{counts['chosen'] / counts['tokens'] / chosen.dupe_factor:.2%} are chosen, "
            f"and {counts['unknown'] / counts['tokens']:.2%} are unknown to the vocabulary."
        )
    return list(targets.values())
