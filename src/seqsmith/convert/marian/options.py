"""Converts between Marian's model options and our settings, and finds the vocabularies of a Marian model."""

from pathlib import Path
from typing import Any

from seqsmith.config import Flat, ModelSettings
from seqsmith.config.loading import read_mapping
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary, load_vocabulary
from seqsmith.vocab.lists import MarianVocabulary
from seqsmith.vocab.paired import OpusVocabulary, PairedVocabulary

Options = dict[str, Any]

OWN_VOCABULARY = "seqsmith.vocabulary"  # the file in which an export keeps our own vocabulary
# Our model settings that have the same value in every Marian model.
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
# Each of Marian's options, with its default and the name of our setting.
SIZES = {
    "dim-emb": (512, "width"),
    "enc-depth": (1, "layers"),
    "dec-depth": (1, "decoder_layers"),
    "transformer-heads": (8, "heads"),
    "transformer-dim-ffn": (2048, "ffn"),
    "transformer-ffn-activation": ("swish", "activation"),
}
# The steps around a sublayer and after the embeddings, with their defaults: d is dropout, a is add and n is norm.
PROCESSING = {"preprocess": "", "postprocess": "dan", "postprocess-top": "", "postprocess-emb": "d"}
TYING = ("tied-embeddings", "tied-embeddings-src", "tied-embeddings-all")
# Options that have no equivalent here, each with the only value that is accepted.
UNSUPPORTED: Options = {
    "transformer-decoder-autoreg": "self-attention",
    "transformer-ffn-depth": 2,
    "transformer-attention-mask": "default",
    **dict.fromkeys(("transformer-decoder-dim-ffn", "transformer-decoder-ffn-depth", "lemma-dim-emb"), 0),
    **dict.fromkeys(("transformer-no-projection", "transformer-no-affine", "transformer-no-bias"), False),
    **dict.fromkeys(("transformer-disable-position-embeddings", "transformer-train-positions"), False),
    **dict.fromkeys(("transformer-tied-layers", "transformer-pool", "right-left", "ulr", "output-omit-bias"), False),
}
# The options that say what a model's weights mean.
SHAPE = ("type", *SIZES, *(f"transformer-{name}" for name in PROCESSING), *TYING, *UNSUPPORTED)
_NORM_PLACES = {("", "an", ""): "post", ("n", "a", "n"): "pre"}


def _steps(options: Options) -> dict[str, str]:
    return {name: str(options.get(f"transformer-{name}", default) or "") for name, default in PROCESSING.items()}


def _norms(options: Options) -> tuple[str | None, str]:
    """Return where a sublayer's norm is, or None if we have no such place, and the embeddings' steps."""
    before, after, top, embedding = (letters.replace("d", "") for letters in _steps(options).values())
    return _NORM_PLACES.get((before, after, top)), embedding


def problems(options: Options) -> list[str]:
    """Return a line for each option that gives a model which we do not have."""
    found = []
    if options.get("type") != "transformer":
        found.append(f"--type is {options.get('type', 'amun')}, and only transformer is supported here")
    for name, only in UNSUPPORTED.items():
        if (options.get(name, only) or None) != (only or None):
            found.append(f"--{name} is {options[name]}, which is not supported here")
    # Marian's gelu is a different approximation from ours.
    if (activation := options.get("transformer-ffn-activation", "swish")) not in ("swish", "relu"):
        found.append(f"--transformer-ffn-activation is {activation}: only swish and relu are supported here")
    norm_place, embedding = _norms(options)
    if not norm_place or embedding not in ("", "n"):
        given = ", ".join(f"--transformer-{name} {letters!r}" for name, letters in _steps(options).items())
        found.append(f"{given} is not supported here: give post-norm as '', dan, '' or pre-norm as n, da, n")
    output, source, both = (options.get(name) for name in TYING)
    if source and not (output or both):
        found.append("--tied-embeddings-src without --tied-embeddings is not supported here")
    return found


def to_settings(options: Options) -> Flat:
    if found := problems(options):
        raise UserError("; ".join(found))
    shape = FIXED | {ours: options.get(theirs, default) for theirs, (default, ours) in SIZES.items()}
    (norm_place, embedding), (output, source, both) = _norms(options), (options.get(name) for name in TYING)
    shape |= {"norm_place": norm_place, "embedding_norm": embedding == "n"}
    shape["tied"] = "all" if both or source else "output" if output else "none"
    if shape["decoder_layers"] == shape["layers"]:
        del shape["decoder_layers"]
    return {f"model.{name}": value for name, value in shape.items() if value is not None}


def from_settings(shape: ModelSettings, sizes: list[int]) -> Options:
    own = shape.model_dump() | {"decoder_layers": shape.decoder_layers or shape.layers}
    sublayer = ("n", "da", "n") if shape.norm_place == "pre" else ("", "dan", "")
    letters = (*sublayer, "nd" if shape.embedding_norm else "d")
    return {
        "type": "transformer",
        "dim-vocabs": sizes,
        **{theirs: own[ours] for theirs, (_, ours) in SIZES.items()},
        **{f"transformer-{name}": value for name, value in zip(PROCESSING, letters, strict=True)},
        **dict(zip(TYING, (shape.tied == "output", False, shape.tied == "all"), strict=True)),
        # CTranslate2's converter requires the remaining options.
        **{name: UNSUPPORTED[name] for name in ("transformer-decoder-autoreg", "transformer-no-projection")},
        "transformer-guided-alignment-layer": "last",
    }


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]


def companion(model: Path) -> Options:
    """Return the options in the decoder's YAML file next to a model, or none if there is no such file."""
    stem = model.name.split(".")[0]
    for file in [Path(f"{model}.decoder.yml"), *_matching(model.parent, "*.decoder.yml", "decoder.yml", "*.npz.yml")]:
        if file.exists() and file.name.split(".")[0] in (stem, "decoder"):
            return read_mapping(file)
    return {}


def vocabulary_files(model: Path) -> list[Path]:
    folder = model.parent
    if (folder / OWN_VOCABULARY).exists() and model.name == "model.npz":
        return [folder / OWN_VOCABULARY]
    if isinstance(named := companion(model).get("vocabs"), list):
        # A name is relative to where Marian ran or to the YAML file, and the folder may have moved since.
        places = ([folder / str(one), Path(str(one)), folder / Path(str(one)).name] for one in named)
        found = [next(filter(Path.is_file, candidates), None) for candidates in places]
        if found and all(found):
            return list(filter(None, found))
    beside = _matching(folder, "*vocab*.yml", "*vocab*.yaml", "*.spm")
    if len(beside := [file for file in beside if file.name not in ("source.spm", "target.spm")]) != 1:
        raise UserError(
            f"cannot tell which vocabulary {model} has. Name it beside the model, in {model.name}.decoder.yml, "
            "as `vocabs: [SOURCE, TARGET]`."
        )
    return beside


def read_vocabularies(files: list[Path], folder: Path | None = None) -> Vocabulary:
    """Load the source and target vocabularies, with the SentencePiece models of an OPUS-MT `folder` if it has them."""
    sides = [load_vocabulary(files[0]), load_vocabulary(files[-1])]
    segmenters = [folder / f"{side}.spm" for side in ("source", "target")] if folder else []
    if segmenters and all(map(Path.exists, segmenters)) and all(isinstance(one, MarianVocabulary) for one in sides):
        sides = [
            OpusVocabulary.of(load_vocabulary(file), one.pieces) for file, one in zip(segmenters, sides, strict=True)
        ]
    return PairedVocabulary.of(*sides)
