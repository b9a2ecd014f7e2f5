"""Marian's model.npz, in both directions."""

import io
import zipfile
from pathlib import Path

import numpy as np
import torch

from seqsmith.config import Flat, ModelSettings
from seqsmith.config.loading import parse_mapping, yaml_text
from seqsmith.convert.hf.families import RARE
from seqsmith.convert.marian import options
from seqsmith.convert.portable import PortableModel, imported_settings
from seqsmith.convert.weight_map import Rename, WeightMap
from seqsmith.utils import UserError
from seqsmith.utils.files import write_atomic
from seqsmith.vocab import Vocabulary, cut_marian_list
from seqsmith.vocab.lists import MarianVocabulary
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.paired import OpusVocabulary, PairedVocabulary, sides_of
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.subword_nmt import SubwordNmtVocabulary
from seqsmith.vocab.tensor2tensor import Tensor2TensorVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary
from seqsmith.vocab.words import WordVocabulary

_OPTIONS = "special:model.yml"
_MOST_EXPANSION = 20  # of an archive; weights hardly compress, so more than this is no model


def _weight_map(config: ModelSettings) -> WeightMap:
    names: list[Rename] = [
        ("^embedding", "Wemb" if config.tied == "all" else "decoder_Wemb"),
        ("^source_embedding", "encoder_Wemb"),
        ("^output_embedding", "decoder_ff_logit_out_Wt"),
        ("^output_bias", "decoder_ff_logit_out_b"),
        (r"\.blocks\.(\d+)\.", lambda layer: f"_l{int(layer[1]) + 1}_"),
        (r"norm\.weight", "norm.scale"),
        (r"\.embedding_norm\.(\w+)", r"_emb_ln_\1_pre"),
        (r"coder\.norm\.", "coder_top_ln_"),
        (r"(attention|forward)\.norm\.(\w+)", r"\1.ln_\2" + ("_pre" if config.norm_place == "pre" else "")),
        (r"attention\.ln", "attention.Wo_ln"),
        (r"attention\.([qkvo])\w+\.weight", r"attention.W\1"),
        (r"attention\.([qkvo])\w+\.bias", r"attention.b\1"),
        (r"self_attention\.", "self_"),
        (r"cross_attention\.", "context_"),
        (r"feed_forward\.ln", "ffn_ffn_ln"),
        (r"feed_forward\.(up|output)\.(.)\w+", lambda one: f"ffn_{one[2].replace('w', 'W')}{1 + (one[1] != 'up')}"),
    ]
    return WeightMap(names, transposed="blocks", as_row=".")


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_EXPANSION * path.stat().st_size + 2**20:
                raise ValueError(f"it would unpack to over {_MOST_EXPANSION} times its size")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have errors of their own
        raise UserError(f"it cannot be read as a Marian model: {error}") from None


def _pop_options(arrays: dict[str, np.ndarray]) -> options.Options:
    if not isinstance(arrays.get(_OPTIONS), np.ndarray):
        raise UserError(f"the tensor {_OPTIONS} is missing")
    return parse_mapping(arrays.pop(_OPTIONS).tobytes().replace(b"\0", b""), _OPTIONS)


def read_options(path: Path) -> options.Options:
    """Return the options that a model's file holds."""
    try:
        return _pop_options(_arrays(path))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_model(path: Path, vocab: Vocabulary | None = None) -> PortableModel:
    arrays = _arrays(path)
    chosen: Flat = options.to_settings(own := _pop_options(arrays))
    beside = options.companion(path)  # the defaults are those of Marian's own recipe for this architecture
    chosen |= {"decoding.beam": beside.get("beam-size", 6), "decoding.length_penalty": beside.get("normalize", 0.6)}
    chosen["decoding.strict_length"] = True
    if odd := [name for name, array in arrays.items() if getattr(array, "dtype", np.dtype(object)).kind != "f"]:
        raise UserError(f"the tensor {odd[0]} is not in floating point: quantised models are not supported")
    tensors = {name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()}
    if "decoder_ff_logit_out_W" in tensors:
        tensors["decoder_ff_logit_out_Wt"] = tensors.pop("decoder_ff_logit_out_W").T
    vocab = vocab or options.read_vocabularies(options.vocabulary_files(path), path.parent)
    match own.get("dim-vocabs"):
        case [int(source), int(target)] if source < vocab.source.size or target < vocab.size:
            vocab = PairedVocabulary.of(*map(cut_marian_list, sides_of(vocab), (source, target)))
    model = PortableModel(imported_settings(chosen), vocab, {})
    model.weights = _weight_map(model.architecture).to_ours(tensors, model.shapes())
    return model


def npz_bytes(original: PortableModel) -> bytes:
    model = original.copy()
    if model.command != "translate":
        raise UserError(f"Marian cannot hold this model: it translates, and the task is {model.settings.task}")
    model.add_biases(layers=True, output=True)
    if model.architecture.tied == "input":
        model.untie()
    fixed = options.FIXED | RARE | {"head_size": None}
    fixed |= {} if model.architecture.norm_place == "pre" else {"norm_place": "post"}
    fixed |= {} if model.architecture.activation == "relu" else {"activation": "swish"}
    if misfits := model.misfits(fixed):
        raise UserError(
            f"Marian cannot hold this model: {'; '.join(misfits)}. --preset marian-base trains one that it can."
        )
    arrays = {name: tensor.numpy() for name, tensor in _weight_map(model.architecture).to_theirs(model.weights).items()}
    text = yaml_text(options.from_settings(model.architecture, [model.vocab.source.size, model.vocab.size]))
    arrays[_OPTIONS] = np.frombuffer(text.encode() + b"\0", np.int8)
    np.savez(content := io.BytesIO(), **arrays)  # Marian cannot read a compressed one
    return content.getvalue()


def write_decoder_options(model: PortableModel, path: Path, vocabs: list[str], relative: bool) -> None:
    decoding = model.settings.decoding
    content = {"models": [path.name if relative else str(path)], "vocabs": vocabs, "relative-paths": relative}
    content |= {"beam-size": decoding.beam, "normalize": decoding.length_penalty, "word-penalty": 0}
    content |= {"mini-batch": 64, "maxi-batch": 100, "maxi-batch-sort": "src"}
    write_atomic(Path(f"{path}.decoder.yml"), yaml_text(content))


def write_model(model: PortableModel, folder: Path) -> None:
    (folder / "model.npz").write_bytes(npz_bytes(model))
    if isinstance(
        model.vocab, SubwordNmtVocabulary | OnmtVocabulary | WordVocabulary
    ):  # A list would lose part of these.
        (folder / options.OWN_VOCABULARY).write_bytes(model.vocab.data)
    (source, target), names = sides_of(model.vocab), []
    for name, side in (("source", source), ("target", target)):
        if isinstance(side, TokenizerVocabulary | Tensor2TensorVocabulary):
            raise UserError(f"Marian cannot read a {side.filename}: it takes SentencePiece models, and lists with </s>")
        if isinstance(side, OpusVocabulary):
            (folder / f"{name}.spm").write_bytes(side.segmenter.data)
        pieces = isinstance(side, SentencePieceVocabulary)
        names.append(("vocab" if source is target else f"vocab.{name}") + (".spm" if pieces else ".yml"))
        (folder / names[-1]).write_bytes(side.data if pieces else MarianVocabulary.of(side.pieces).data)
    write_decoder_options(model, folder / "model.npz", names, relative=True)
