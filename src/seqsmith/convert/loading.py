"""Opens whatever may stand for a MODEL: a run, a checkpoint, or another tool's model by path or by name."""

from os import PathLike
from pathlib import Path
from typing import get_args

from seqsmith.checkpoint import MODEL, Checkpoint, find_checkpoint
from seqsmith.config import build
from seqsmith.config.schema import EngineName, Precision
from seqsmith.convert import ctranslate2 as ctranslate2
from seqsmith.convert.hf import reading as hf
from seqsmith.convert.locate import locate
from seqsmith.convert.marian import npz as marian
from seqsmith.convert.portable import PortableModel
from seqsmith.inference.model import TrainedModel
from seqsmith.utils import UserError
from seqsmith.utils.devices import DTYPES, choose_device, choose_precision
from seqsmith.vocab import Vocabulary


def as_portable(checkpoint: Checkpoint) -> PortableModel:
    weights = {name: weight.float() for name, weight in checkpoint.tensors(MODEL).items()}
    return PortableModel(checkpoint.settings, checkpoint.vocab, weights, checkpoint.original)


def open_model(name: str | PathLike[str], vocab: Vocabulary | None = None) -> Checkpoint:
    """Open a model of any kind as a checkpoint. `vocab` is for a Marian model, whose file holds none."""
    path, kind = locate(Path(name))
    if kind is None:
        return find_checkpoint(path)
    try:
        if kind == "marian":
            model = marian.read_model(path, vocab)
        else:
            model = hf.read_model(path) if kind == "hf" else ctranslate2.read_model(path)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    return Checkpoint(path, model.settings, model.vocab, {}, model.weights, model.original)


def from_checkpoint(
    checkpoint: Checkpoint,
    device: str | None = None,
    precision: Precision | None = None,
    engine: EngineName = "torch",
    int8: bool = False,
) -> TrainedModel:
    if engine not in get_args(EngineName) or (int8 and (engine == "torch" or precision)):
        raise UserError("--engine is torch or ctranslate2, and --int8 takes the place of --precision for ctranslate2")
    where = choose_device(device)
    # Another tool's model may never have run in bf16, and its users will compare the outputs.
    fastest = choose_precision(where, wide=checkpoint.settings.model.unscaled_attention)
    usual = "fp32" if checkpoint.imported and where.type == "cpu" else fastest
    dtype = DTYPES[build({"precision": precision or usual}).precision]
    model = TrainedModel(checkpoint.model(where, dtype), checkpoint.vocab, checkpoint.settings)
    if engine == "ctranslate2":
        model.require("translate")
        if model.task.prompted:
            raise UserError("--engine ctranslate2 is for encoder-decoders, and this translator is a language model")
        named = str(dtype).removeprefix("torch.") if precision else None
        model.engine = ctranslate2.engine_for(as_portable(checkpoint), model, "int8" if int8 else named, not device)
    return model
