"""Opens whatever may stand for a MODEL: a run, a checkpoint, or another tool's model by path or by name."""

from os import PathLike
from pathlib import Path

from seqsmith.checkpoint import MODEL, Checkpoint, find_checkpoint
from seqsmith.errors import UserError
from seqsmith.formats.ctranslate2 import folder as ctranslate2
from seqsmith.formats.finding import locate
from seqsmith.formats.hf import reading as hf
from seqsmith.formats.marian import npz as marian
from seqsmith.formats.portable import Portable
from seqsmith.vocab import Vocabulary


def as_portable(checkpoint: Checkpoint) -> Portable:
    return Portable(checkpoint.settings, checkpoint.vocab, checkpoint.tensors(MODEL))


def open_model(name: str | PathLike[str], vocab: Vocabulary | None = None) -> Checkpoint:
    """`vocab` is for a Marian model, which holds none."""
    path, kind = locate(Path(name))
    if kind is None:
        return find_checkpoint(path)
    try:
        model = (
            marian.read_model(path, vocab)
            if kind == "marian"
            else (hf if kind == "hf" else ctranslate2).read_model(path)
        )
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    return Checkpoint(path, model.settings, model.vocab, {}, model.weights)
