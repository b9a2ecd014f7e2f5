"""The settings. Each has one name, the same in YAML, in Python and as a flag."""

import codecs
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

MAX_SEQ_LEN = 65_536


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


def _absolute(path: Path) -> Path:
    """So that a run's config.yaml means the same from any folder. Path.expanduser fails on `~draft.txt`."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def is_hub_name(path: Path) -> bool:
    """Whether it is `owner/name`, no folder here is called `owner`, and it does not end as a file of ours would."""
    if path.suffix.lower() in (".model", ".spm", ".json", ".yml", ".yaml", ".txt", ".codes", ".vocab", ".npz"):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path), re.ASCII)) and not path.parent.exists()


File = Annotated[Path, AfterValidator(_absolute)]
FileOrName = Annotated[Path, AfterValidator(lambda path: path if is_hub_name(path) else _absolute(path))]
Files = Annotated[list[File], BeforeValidator(_as_list)]
Encoding = Annotated[str, AfterValidator(_text_encoding)]
Share = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["fp32", "bf16", "fp16"]
EngineName = Literal["torch", "ctranslate2"]
Format = Literal["hf", "ctranslate2", "marian"]
Quantization = Literal["int8", "int8_float16", "int8_bfloat16", "int16", "float16", "bfloat16"]
TaskName = Literal["translation", "lm", "denoising", "mlm"]
Metric = Literal["loss", "perplexity", "accuracy", "bits_per_byte", "bleu", "chrf", "script"]
LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte")
VocabKind = Literal["bpe", "unigram", "words", "onmt"]


def ranking(scores: dict[str, Any], metric: str) -> list[float]:
    """Higher is better. The loss breaks ties, such as the BLEU of 0 that a young model has."""
    return [-scores[metric] if metric in LOWER_IS_BETTER else scores[metric], -scores["loss"]]


def optional(description: str, **limits: Any) -> Any:
    """A setting that may stay unset."""
    return Field(default=None, description=description, **limits)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class CorpusSettings(Section):
    train: Files = Field(min_length=1, description="Its files, as for the setting train.")
    weight: float | None = optional("Its share of examples, relative to the others.", gt=0)


class VocabSettings(Section):
    path: FileOrName | None = optional("Use this vocabulary, or this model's, and learn none.")
    source_path: FileOrName | None = optional("A vocabulary for the source alone, which leaves path to the target.")
    kind: VocabKind = auto("What to learn: bpe (the default), unigram, words for segmented text, or onmt.")
    size: int = auto("The most entries to learn, or to keep of an Eole list. Follows the corpus.", gt=0)
    source_size: int | None = optional("The most to keep of the source's own Eole list.", gt=0)


class PreviousSettings(Section):
    """The data that a continued model was trained on, if its run no longer has it."""

    train: Files = Field(default=[], description="The old training files, to replay.")
    valid: Files = Field(default=[], description="The old validation files, to watch forgetting.")


class OnmtSettings(Section):
    """OpenNMT tokenisation. The defaults are those of Eole's WikiText-103 recipe."""

    codes: File | None = optional("BPE codes. They make the vocabulary file an Eole one.")
    mode: Literal["aggressive", "conservative", "space"] = auto("How words are split; aggressive by default.")
    joiner_annotate: bool = auto("Mark where there was no space. On by default, like those below.")
    case_markup: bool = auto("Lower-case the text, and mark capitals with tokens.")
    soft_case_regions: bool = auto("Let a run of capitals span tokens that have no case.")
    preserve_placeholders: bool = auto("Keep joiners apart from placeholders.")
    preserve_segmented_tokens: bool = auto("Keep joiners apart from tokens that were split at a change of case.")


class NoiseSettings(Section):
    infilling: bool = auto("Replace spans of tokens, each by one mask. On by default.")
    rate: float = auto("The share of tokens that are masked: 0.3 for denoising, 0.15 for mlm.", gt=0, le=0.8)
    span: float = auto("The mean of the Poisson law of span lengths; 3 by default.", ge=1, le=1000)
    permutation: bool = auto("Padder the sentences. On by default.")
    mask_token: str | None = optional("The mask token, if it is not [MASK] or <mask>.")
    mask_id: int | None = optional("The mask token, by id.", ge=0)
    dictionary: File | None = optional("For mlm: more Chinese words, one a line, in jieba's format.")
    separator_token: str | None = optional("Sentences end at this token, not at their punctuation.")
    separator_id: int | None = optional("The separator token, by id.", ge=0)


class ModelSettings(Section):
    config: File | None = optional("A Hugging Face BartConfig JSON file that gives the shape.")
    stacks: Literal["encoder-decoder", "decoder", "encoder"] = auto("Which stacks there are. Follows the task.")
    layers: int = auto("Layers per stack.", gt=0, le=1000)
    decoder_layers: int | None = optional("Decoder layers, if not as many as the encoder's.", gt=0, le=1000)
    width: int = auto("Size of embeddings and hidden states.", gt=0, le=65_536)
    heads: int = auto("Attention heads.", gt=0)
    kv_heads: int | None = optional("Heads of keys and values, if the queries share fewer.", gt=0)
    ffn: int = auto("Inner size of the feed-forward layers.", gt=0, le=1_048_576)
    activation: Literal["relu", "gelu", "gelu-tanh", "swish"] = auto("Feed-forward activation.")
    gated: bool = auto("Gate the feed-forward layers (GLU).")
    norm: Literal["layer", "rms"] = auto("Kind of normalisation.")
    norm_place: Literal["pre", "post", "sandwich"] = auto(
        "Normalise each sublayer's input, the residual sum, or the sublayer's input and output."
    )
    norm_eps: float = auto("Epsilon of the norms.", gt=0)
    embedding_norm: bool = auto("Normalise the embeddings.")
    scale_embeddings: bool = auto("Multiply the embeddings by the square root of the width.")
    positions: Literal["rotary", "learned", "sinusoidal", "sinusoidal-interleaved", "sinusoidal-marian"] = auto(
        "How order is encoded."
    )
    rope_base: float | None = optional("The base of rotary positions, if it is not 10,000.", gt=1)
    max_positions: int = auto("How many positions are learned.", gt=3, le=1_048_576)
    bias: bool = auto("Biases in the attention and feed-forward layers.")
    output_transform: bool = auto("A dense layer, the activation and a norm before the output layer, as in BERT.")
    output_bias: bool = auto("A bias in the output layer.")
    tied: Literal["all", "output", "none"] = auto(
        "Share one matrix between source, target and output; between target and output; or not at all."
    )
    zero_start: bool = auto("Start the decoder from a zero vector, as Marian does, not from BOS.")
    eos_start: bool = auto("Start the decoder from EOS and then BOS, as the published BART does.")
    source_bos: bool = auto("Begin a source with BOS in translation too, as denoising does.")
    init: Literal["small", "xavier", "normal", "uniform"] = auto("small also damps the sublayers' outputs.")
    init_std: float = auto("The standard deviation of the normal or uniform initialisation.", gt=0)
    dropout: Share = auto("Dropout on embeddings and sublayer outputs. Follows the corpus.")
    attention_dropout: Share = Field(default=0.0, description="Dropout on attention weights.")
    ffn_dropout: Share = Field(default=0.0, description="Dropout inside the feed-forward layers.")


class OptimizerSettings(Section):
    name: Literal["adam", "adamw", "muon"] = auto("muon, the default, leaves embeddings, norms and biases to AdamW.")
    lr: float = auto("The peak learning rate. Follows the optimizer, the width and the steps.", gt=0)
    betas: tuple[Share, Share] = auto("Decay of the first and second moments.")
    eps: float = auto("AdamW's epsilon.", gt=0)
    weight_decay: float = auto("Decay of the matrices. adam adds it to the gradient; the others decouple it.", ge=0)
    decay_vectors: bool = auto("Apply the weight decay to biases and norms too, as Marian and Eole do.")
    clip: float = auto("Limit on the norm of the mean gradient per token; 0 for none.", ge=0)


class ScheduleSettings(Section):
    name: Literal["linear", "cosine", "inverse-sqrt", "noam", "constant", "step"] = auto("What follows the warm-up.")
    warmup: int = auto("Updates of linear warm-up.", ge=0)
    cooldown: float = auto("For constant: the last share of the run, in which the rate falls.", ge=0, le=1)
    factor: float | None = optional("For noam: the peak is this / sqrt(width * warmup); 1 by default.", gt=0)
    hold: int | None = optional("For inverse-sqrt and step: where the decay starts, if not at the peak.", ge=0)
    timescale: int | None = optional("For step: updates between cuts. For inverse-sqrt: to lose 29%.", gt=0)
    decay: float | None = optional("For step: what each cut multiplies the rate by; 0.5 by default.", gt=0, le=1)
    floor: float | None = optional("The lowest rate, which linear and cosine fall to.", ge=0)
    offset: int | None = optional("Updates that are counted as already made; -1 starts at a rate of 0.", ge=-1)
    end: int | None = optional("Where the rate reaches its floor, if not just after the last update.", gt=0)
    dropout_steps: list[Annotated[int, Field(ge=0)]] | None = optional("Updates after which dropout changes.")
    dropout: list[Share] | None = optional("What model.dropout becomes after each of those.")
    attention_dropout: list[Share] | None = optional("What model.attention_dropout becomes after each.")
    ffn_dropout: list[Share] | None = optional("What model.ffn_dropout becomes after each.")


class ValidationSettings(Section):
    metrics: Annotated[list[Metric], BeforeValidator(_as_list)] = auto(
        "What to watch. The first picks the best checkpoint: bleu for translation, otherwise loss.", min_length=1
    )
    patience: int = Field(default=10, ge=0, description="Stop after this many without a new best; 0 for never.")
    beam: int = auto("Beam size while validating a translation model; 1 by default.", gt=0)
    script: str | None = optional("A command that is given the translations' file and prints a score.", min_length=1)
    max_length: int | None = optional("The longest pair to validate on, if not as for training.", gt=3, le=4096)
    held_out: int = auto("Without valid files, how many examples to hold out. Follows the corpus.", ge=0)


class DecodingSettings(Section):
    """What a trained model does unless it is told otherwise."""

    beam: int = auto("Beam size; 1 is greedy. By default 1 for generating, otherwise 4.", gt=0, le=1024)
    length_penalty: float = auto("Rank by log-probability / length ** this; 1 by default.", ge=0)
    length_ratio: float = auto("A translation stops at this many times its source's tokens, plus 10.", gt=0)
    strict_length: bool = auto("Stop as Marian does: without those 10, and with no penalty for being stopped.")
    split_sentences: bool = auto("Translate each sentence of a line by itself. On by default.")
    piece_length: int = auto("Input of more tokens than this is translated in pieces.", gt=1)
    max_new_tokens: int = auto("The most tokens to generate, or to put in place of one mask.", gt=0, le=1_000_000)
    temperature: float | None = optional("Sample, at this temperature; 0 is greedy.", ge=0)
    top_k: int | None = optional("Sample from this many likeliest tokens.", gt=0)
    top_p: float | None = optional("Sample from the likeliest tokens that add up to this.", gt=0, le=1)
    min_new_tokens: int | None = optional("The fewest tokens to write. It takes the place of min_length.", ge=0)
    min_length: int | None = optional("The fewest tokens, counting the start token and any prompt.", ge=0)
    no_repeat_ngram_size: int | None = optional("Never repeat a run of this many tokens; 0 allows any repeat.", ge=0)
    banned_pieces: Annotated[list[str], BeforeValidator(_as_list)] = Field(
        default=[], description="Never write these. Each is one vocabulary piece, or several with spaces between them."
    )

    def overridden(self, changes: "DecodingSettings") -> "DecodingSettings":
        """Apply the changes. Asking for a beam switches the model's own sampling off, and the other way round."""
        values = changes.model_dump(exclude_unset=True)
        if changes.samples:
            values.setdefault("beam", 1)
        elif values.get("beam", 1) > 1:
            values |= dict.fromkeys(("temperature", "top_k", "top_p"))
        return self.model_copy(update=values)

    def fewest_new_tokens(self, context: int) -> int:
        """Return how many tokens must be written after `context` tokens of start and prompt."""
        return max(0, (self.min_length or 0) - context) if self.min_new_tokens is None else self.min_new_tokens

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and bool(self.temperature or self.top_k or self.top_p)


class Settings(Section):
    task: TaskName = Field(default="translation", description="What to learn.")
    train: Files = Field(
        default=[], description="A source and a target file, or a TSV. For other tasks: files, folders or globs."
    )
    corpora: list[CorpusSettings] = Field(default=[], description="Several corpora, in place of train.")
    mixing: Literal["size", "weight", "equal"] = auto("Mix by size, by the corpora's weights, or every file equally.")
    valid: Files = Field(default=[], description="Validation files. Without them a small part is held out.")
    out: File = auto("The run folder. The same command again resumes it.")
    encoding: Encoding = Field(default="utf-8", description="Encoding of the text files.")
    unit: Literal["line", "document", "pair"] | None = optional(
        "What an example is. By default a document for mlm and in JSON files, and otherwise a line."
    )
    quoted: bool = auto("Each file of pairs is a TSV with a header row and CSV quoting.")
    text_key: str | None = optional("The field of a JSON record that holds its text, if not content or text.")
    max_length: int = auto(
        "The most tokens in a sequence: 512; 256 for denoising; 128 for mlm on text.", gt=3, le=MAX_SEQ_LEN
    )
    overlong: Literal["window", "filter", "slice"] = auto(
        "Cut longer text into windows (the default), drop it (the default for pairs), or keep its start."
    )
    strict: bool = auto(
        "Refuse data that is misaligned, partly unreadable or largely unknown to the vocabulary. On by default."
    )
    cache: File | None = optional("Keep tokenised data here, to share it between runs.")

    origin: FileOrName | None = optional("Start from this model. `seqsmith continue MODEL` sets it.")
    add_tokens: int | None = optional("Grow its vocabulary by this many pieces, learnt from the new text.", ge=0)
    terms: File | None = optional("Grow its vocabulary so that each line of this file is one token.")
    replay: Share = auto("The share of target tokens that come from its old corpus.")
    reset: Annotated[list[Literal["optimizer", "schedule"]], BeforeValidator(_as_list)] = Field(
        default=[], description="Clear its moments, or run its own schedule again from the start."
    )
    keep_schedule: bool = auto("Go on along its own schedule, from where it stood.")
    freeze: Annotated[list[str], BeforeValidator(_as_list)] = Field(
        default=[], description="Parts of it not to train: embeddings, encoder, decoder, or such as encoder.blocks.0."
    )

    preset: Literal["tiny", "small", "base", "big", "marian-base", "eole-lm", "bart-base", "bert-base"] = auto(
        "A model shape. Follows the corpus and the device."
    )
    steps: int = auto("Updates to train for. Follows the corpus.", gt=0)
    epochs: float | None = optional("Passes over the corpus to train for. With steps, the first reached ends it.", gt=0)
    batch_examples: int | None = optional("Examples per update, in place of batch_tokens.", gt=0, le=10_000_000)
    skip: int | None = optional("Pass over the data of this many updates first.", ge=0)
    batch_tokens: int = auto("Real target tokens per update; for mlm, input tokens. Follows the corpus.", gt=0)
    micro_batch_tokens: int = auto("Accumulate an update in parts of at most this many target tokens.", gt=0)
    memory: int | None = optional("Megabytes that a process may use for the forward and backward pass.", gt=0)
    recompute: bool = auto("Keep only each block's input, and compute the rest again in the backward pass.")
    label_smoothing: Share = auto("Share of a label spread over all tokens: 0.1 for translation, otherwise 0.")
    weight_smoothing: Share = Field(
        default=0.0, description="Validate and save a moving average of the weights, at this rate, such as 1e-4."
    )
    seed: int = Field(default=1, ge=0, lt=2**63, description="Seeds everything that is random.")
    device: str = auto("cpu, cuda, mps, tpu, or a list such as cuda:0,cuda:2. By default the accelerator, if any.")
    processes: int = auto("Processes to train with, each on a device or on a share of the cores.", gt=0, le=65_536)
    parallel: Literal["data", "fsdp", "tensor"] = auto("What they share out: the batch, the weights too, or layers.")
    compile: bool = auto("Compile the blocks and the loss. On by default on a recent NVIDIA GPU.")
    precision: Precision = auto("By default bf16 where the hardware is fast at it.")

    log_every: int = auto("Updates between records of the training loss.", gt=0)
    valid_every: int = auto("Updates between validations.", gt=0)
    save_every: int = auto("Updates between checkpoints. A new best is saved too.", gt=0)
    keep_checkpoints: int = Field(default=3, ge=0, description="Newest checkpoints kept beside the best; 0 for all.")

    vocab: VocabSettings = Field(default_factory=VocabSettings)
    previous: PreviousSettings = Field(default_factory=PreviousSettings)
    onmt: OnmtSettings = Field(default_factory=OnmtSettings)
    noise: NoiseSettings = Field(default_factory=NoiseSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    validation: ValidationSettings = Field(default_factory=ValidationSettings)
    decoding: DecodingSettings = Field(default_factory=DecodingSettings)

    def self_contained(self) -> "Settings":
        """Without the user dictionary, so that using a checkpoint needs no file outside it."""
        return self.model_copy(update={"noise": self.noise.model_copy(update={"dictionary": None})})

    @property
    def data_paths(self) -> list[Path]:
        """The files, folders and globs of the training and the validation data."""
        return [*self.train, *(path for corpus in self.corpora for path in corpus.train), *self.valid]

    @property
    def all_corpora(self) -> list[CorpusSettings]:
        return self.corpora or [CorpusSettings(train=self.train)]
