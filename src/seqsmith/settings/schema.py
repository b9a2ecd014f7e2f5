"""The settings. Each has one name, the same in YAML, in Python and as a flag."""

import codecs
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def auto(description: str, **limits: Any) -> Any:
    """A setting that the preset, the corpus or the device fills in. It is None until then."""
    return Field(default=None, description=description, **limits)


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("not a text encoding; examples are utf-8, utf-16, latin-1 and gbk") from None
    return codecs.lookup(name).name


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


# Absolute, so that a run's config.yaml means the same from any folder.
File = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Files = Annotated[list[File], BeforeValidator(_as_list)]
Encoding = Annotated[str, AfterValidator(_text_encoding)]
Precision = Literal["fp32", "bf16", "fp16"]
Metric = Literal["loss", "perplexity", "bleu", "chrf", "script"]
VocabKind = Literal["bpe", "unigram", "words"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class CorpusSettings(Section):
    train: Files = Field(min_length=1, description="A source and a target file, or one TSV.")
    weight: float | None = Field(default=None, gt=0, description="Its share of examples, relative to the others.")


class VocabSettings(Section):
    path: File | None = Field(default=None, description="Use this vocabulary, or this model's, and learn none.")
    kind: VocabKind = auto("What to learn: bpe (the default), unigram, or words for segmented text.")
    size: int = auto("The most entries to learn. Follows the corpus.", gt=0)


class ModelSettings(Section):
    layers: int = auto("Layers per stack.", gt=0)
    decoder_layers: int | None = Field(default=None, gt=0, description="Decoder layers, if not as many as layers.")
    width: int = auto("Size of embeddings and hidden states.", gt=0)
    heads: int = auto("Attention heads.", gt=0)
    ffn: int = auto("Inner size of the feed-forward layers.", gt=0)
    activation: Literal["relu", "gelu", "swish"] = auto("Feed-forward activation.")
    gated: bool = auto("Gate the feed-forward layers (GLU).")
    norm: Literal["layer", "rms"] = auto("Kind of normalisation.")
    norm_place: Literal["pre", "post", "sandwich"] = auto(
        "Normalise each sublayer's input, the residual sum, or the sublayer's input and output."
    )
    norm_eps: float = auto("Epsilon of the norms.", gt=0)
    positions: Literal["rotary", "sinusoidal", "sinusoidal-marian"] = auto("How order is encoded.")
    bias: bool = auto("Biases in the attention and feed-forward layers.")
    output_bias: bool = auto("A bias in the output layer.")
    tied: Literal["all", "output", "none"] = auto(
        "Share one matrix between source, target and output; between target and output; or not at all."
    )
    zero_start: bool = auto("Start the decoder from a zero vector, as Marian does, not from BOS.")
    init: Literal["small", "xavier"] = auto("Start with small weights and damped sublayers, or Xavier uniform.")
    dropout: float = auto("Dropout on embeddings and sublayer outputs. Follows the corpus.", ge=0, lt=1)
    attention_dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout on attention weights.")
    ffn_dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout inside the feed-forward layers.")


class OptimizerSettings(Section):
    name: Literal["adamw", "muon"] = auto("muon leaves embeddings, norms and biases to AdamW.")
    lr: float = auto("The peak learning rate. Follows the optimizer, the width and the steps.", gt=0)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = auto(
        "Decay of the first and second moments."
    )
    eps: float = auto("AdamW's epsilon.", gt=0)
    weight_decay: float = auto("Decoupled weight decay, on matrices only.", ge=0)
    clip: float = auto("Limit on the norm of the mean gradient per token; 0 for none.", ge=0)


class ScheduleSettings(Section):
    name: Literal["linear", "cosine", "inverse-sqrt", "constant"] = auto("What follows the warm-up.")
    warmup: int = auto("Updates of linear warm-up.", ge=0)
    cooldown: float = auto("For constant: the last share of the run, in which the rate falls.", ge=0, le=1)


class ValidationSettings(Section):
    metrics: Annotated[list[Metric], BeforeValidator(_as_list)] = auto(
        "What to measure. The first picks the best checkpoint. By default bleu and chrf.", min_length=1
    )
    patience: int = Field(default=10, ge=0, description="Stop after this many without a new best; 0 for never.")
    beam: int = Field(default=1, gt=0, description="Beam size while validating.")
    script: str | None = Field(
        default=None, min_length=1, description="A command that is given the translations' file and prints a score."
    )
    held_out: int = auto("Without valid files, how many examples to hold out. Follows the corpus.", ge=0)


class DecodingSettings(Section):
    """What a trained model does unless it is told otherwise."""

    beam: int = Field(default=4, gt=0, le=1024, description="Beam size; 1 is greedy.")
    length_penalty: float = Field(default=1.0, ge=0, description="Rank by log-probability / length ** this.")
    length_ratio: float = auto("An output stops at this many times its source's tokens, plus 10.", gt=0)
    split_sentences: bool = Field(default=True, description="Translate each sentence of a line by itself.")
    piece_length: int = auto("Input of more tokens than this is translated in pieces.", gt=1)


class Settings(Section):
    task: Literal["translation"] = Field(default="translation", description="What to learn.")
    train: Files = Field(default=[], description="A source and a target file, or one two-column TSV.")
    corpora: list[CorpusSettings] = Field(default=[], description="Several corpora, in place of train.")
    valid: Files = Field(default=[], description="Validation files. Without them a small part is held out.")
    out: File = auto("The run folder. The same command again resumes it.")
    encoding: Encoding = Field(default="utf-8", description="Encoding of the text files.")
    max_length: int = Field(default=512, gt=1, le=65_536, description="Drop pairs with more tokens on a side.")
    cache: File | None = Field(default=None, description="Keep tokenised data here, to share it between runs.")

    preset: Literal["tiny", "small", "base", "big", "marian-base"] = auto(
        "A model shape. Follows the corpus and the device."
    )
    steps: int = auto("Updates to train for. Follows the corpus.", gt=0)
    batch_tokens: int = auto("Real target tokens per update. Follows the corpus.", gt=0)
    micro_batch_tokens: int = auto("Accumulate an update in parts of at most this many target tokens.", gt=0)
    label_smoothing: float = Field(default=0.1, ge=0, lt=1, description="Share of a label spread over all tokens.")
    weight_smoothing: float = auto(
        "Validate and save a moving average of the weights, with this rate (say 1e-4); 0 for none.",
        ge=0,
        lt=1,
    )
    seed: int = Field(default=1, ge=0, lt=2**63, description="Seeds the weights, the data order and dropout.")
    device: str = auto("cpu, cuda, cuda:1 and so on. By default the accelerator, if there is one.")
    precision: Precision = auto("By default bf16 where the hardware is fast at it.")

    log_every: int = auto("Updates between records of the training loss.", gt=0)
    valid_every: int = auto("Updates between validations.", gt=0)
    save_every: int = auto("Updates between checkpoints. A new best is saved too.", gt=0)
    keep_checkpoints: int = Field(default=3, ge=0, description="Newest checkpoints kept beside the best; 0 for all.")

    vocab: VocabSettings = Field(default_factory=VocabSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    validation: ValidationSettings = Field(default_factory=ValidationSettings)
    decoding: DecodingSettings = Field(default_factory=DecodingSettings)

    @property
    def all_corpora(self) -> list[CorpusSettings]:
        return self.corpora or [CorpusSettings(train=self.train)]
