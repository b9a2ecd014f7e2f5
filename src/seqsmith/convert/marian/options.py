"""Marian's model options, to our settings and back, and the vocabularies of a model."""

from pathlib import Path
from typing import Any

from seqsmith.config import Flat, ModelSettings
from seqsmith.config.loading import read_mapping
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary, load_vocabulary
from seqsmith.vocab.lists import MarianVocabulary
from seqsmith.vocab.paired import OpusVocabulary, PairedVocabulary

Options = dict[str, Any]

OWN_VOCABULARY = "seqsmith.vocabulary"  # in an export
FIXED = {
    "stacks": "encoder-decoder",
    "norm": "layer",
    "norm_eps": 1e-6,
    "positions": "sinusoidal-marian",
    "gated": False,
    "bias": True,
    "output_bias": True,
    "scale_embeddings": True,
    "zero_start": True,
    "output_transform": False,
    "kv_heads": None,
    "source_bos": None,
    "eos_start": None,
}
# Theirs with its default, then ours.
SIZES = {
    "dim-emb": (512, "width"),
    "enc-depth": (1, "layers"),
    "dec-depth": (1, "decoder_layers"),
    "transformer-heads": (8, "heads"),
    "transformer-dim-ffn": (2048, "ffn"),
    "transformer-ffn-activation": ("swish", "activation"),
}
PROCESSING = {"preprocess": "", "postprocess": "dan", "postprocess-top": "", "postprocess-emb": "d"}
TYING = ("tied-embeddings", "tied-embeddings-src", "tied-embeddings-all")
# Options that we have nothing like, each with the only value that we can take.
UNSUPPORTED: Options = {
    "transformer-decoder-autoreg": "self-attention",
    "transformer-ffn-depth": 2,
    "transformer-attention-mask": "default",
    **dict.fromkeys(("transformer-decoder-dim-ffn", "transformer-decoder-ffn-depth", "lemma-dim-emb"), 0),
    **dict.fromkeys(("transformer-no-projection", "transformer-no-affine", "transformer-no-bias"), False),
    **dict.fromkeys(("transformer-disable-position-embeddings", "transformer-train-positions"), False),
    **dict.fromkeys(("transformer-tied-layers", "transformer-pool", "right-left", "ulr", "output-omit-bias"), False),
}


def to_settings(options: Options) -> Flat:
    if options.get("type") != "transformer":
        raise UserError(f"--type is {options.get('type', 'amun')}, and only transformer is supported here")
    for name, only in UNSUPPORTED.items():
        if (options.get(name, only) or None) != (only or None):
            raise UserError(f"--{name} is {options[name]}, which is not supported here")
    shape = FIXED | {ours: options.get(theirs, default) for theirs, (default, ours) in SIZES.items()}
    if shape["activation"] not in ("swish", "relu"):  # its gelu is an approximation of its own
        raise UserError(
            f"--transformer-ffn-activation is {shape['activation']}: only swish and relu are supported here"
        )
    steps = {name: str(options.get(f"transformer-{name}", default) or "") for name, default in PROCESSING.items()}
    *around, embedding = (letters.replace("d", "") for letters in steps.values())
    places = {("", "an", ""): "post", ("n", "a", "n"): "pre"}
    if tuple(around) not in places or embedding not in ("", "n"):
        given = ", ".join(f"--transformer-{name} {letters!r}" for name, letters in steps.items())
        raise UserError(f"{given} is not supported here: give post-norm as '', dan, '' or pre-norm as n, da, n")
    output, source, both = (options.get(name) for name in TYING)
    if source and not (output or both):
        raise UserError("--tied-embeddings-src without --tied-embeddings is not supported here")
    shape |= {"norm_place": places[around[0], around[1], around[2]], "embedding_norm": embedding == "n"}
    shape["tied"] = "all" if both or source else "output" if output else "none"
    if shape["decoder_layers"] == shape["layers"]:
        del shape["decoder_layers"]
    return {f"model.{name}": value for name, value in shape.items() if value is not None}


def from_settings(shape: ModelSettings, sizes: list[int]) -> Options:
    own, pre = shape.model_dump() | {"decoder_layers": shape.decoder_layers or shape.layers}, shape.norm_place == "pre"
    letters = ("n" * pre, "da" if pre else "dan", "n" * pre, "nd" if shape.embedding_norm else "d")
    return {
        "type": "transformer",
        "dim-vocabs": sizes,
        **{theirs: own[ours] for theirs, (_, ours) in SIZES.items()},
        **{f"transformer-{name}": value for name, value in zip(PROCESSING, letters, strict=True)},
        **dict(zip(TYING, (shape.tied == "output", False, shape.tied == "all"), strict=True)),
        # For CTranslate2's converter.
        **{name: UNSUPPORTED[name] for name in ("transformer-decoder-autoreg", "transformer-no-projection")},
        "transformer-guided-alignment-layer": "last",
    }


def companion(model: Path) -> Options:
    """The decoding options that lie beside a model, if any do."""
    patterns = ("*.decoder.yml", "decoder.yml", "*.npz.yml")
    files = [Path(f"{model}.decoder.yml"), *(file for one in patterns for file in sorted(model.parent.glob(one)))]
    stem = model.name.split(".")[0]
    ours = (file for file in files if file.exists() and file.name.split(".")[0] in (stem, "decoder"))
    return read_mapping(file) if (file := next(ours, None)) else {}


def vocabulary_files(model: Path) -> list[Path]:
    folder = model.parent
    if (folder / OWN_VOCABULARY).exists() and model.name == "model.npz":
        return [folder / OWN_VOCABULARY]
    if isinstance(named := companion(model).get("vocabs"), list):
        # A name is relative to where Marian ran or to the file, and the folder may have moved since.
        places = ([folder / str(one), Path(str(one)), folder / Path(str(one)).name] for one in named)
        found = [next(filter(Path.is_file, candidates), None) for candidates in places]
        if found and all(found):
            return list(filter(None, found))
    beside = [file for one in ("*vocab*.yml", "*vocab*.yaml", "*.spm") for file in sorted(folder.glob(one))]
    if len(beside := [file for file in beside if file.name not in ("source.spm", "target.spm")]) != 1:
        raise UserError(
            f"cannot tell which vocabulary {model} has. Name it beside the model, in {model.name}.decoder.yml, "
            "as `vocabs: [SOURCE, TARGET]`."
        )
    return beside


def read_vocabularies(files: list[Path], folder: Path | None = None) -> Vocabulary:
    """An OPUS-MT folder also has the SentencePiece models that segment text for its list."""
    sides = [load_vocabulary(files[0]), load_vocabulary(files[-1])]
    segmenters = [folder / f"{side}.spm" for side in ("source", "target")] if folder else []
    if segmenters and all(map(Path.exists, segmenters)) and all(isinstance(one, MarianVocabulary) for one in sides):
        sides = [
            OpusVocabulary.of(load_vocabulary(file), one.pieces) for file, one in zip(segmenters, sides, strict=True)
        ]
    return PairedVocabulary.of(*sides)
