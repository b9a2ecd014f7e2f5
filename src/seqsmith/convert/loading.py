"""Opens whatever may stand for a MODEL: a run, a checkpoint, or another tool's model by path or by name."""

from os import PathLike
from pathlib import Path

from seqsmith.checkpoint import MODEL, Checkpoint, find_checkpoint
from seqsmith.convert import ctranslate2 as ctranslate2
from seqsmith.convert.hf import reading as hf
from seqsmith.convert.locate import locate
from seqsmith.convert.marian import npz as marian
from seqsmith.convert.portable import PortableModel
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary


def as_portable(checkpoint: Checkpoint) -> PortableModel:
    return PortableModel(checkpoint.settings, checkpoint.vocab, checkpoint.tensors(MODEL))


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
