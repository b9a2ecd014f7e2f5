"""The settings. Each is declared once, and has the same name in YAML, in Python and as a flag."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from seqsmith.config.fields import (
    ONE_OR_MORE,
    Columns,
    Encoding,
    File,
    FileOrName,
    Files,
    Names,
    Patterns,
    Role,
    Section,
    Share,
    auto,
    optional,
    setting,
)

MAX_SEQ_LEN = 65_536
OWN_SETTINGS = {"columns", "languages", "clean"}  # that say how a corpus is read, and that each may have for itself
DROPOUTS = ("dropout", "attention_dropout", "ffn_dropout")

Precision = Literal["fp32", "bf16", "fp16"]
EngineName = Literal["torch", "ctranslate2"]
Format = Literal["hf", "peft", "ctranslate2", "marian"]
Quantization = Literal["int8", "int8_float16", "int8_bfloat16", "int16", "float16", "bfloat16"]
TaskName = Literal["translation", "seq2seq", "lm", "denoising", "mlm"]
Metric = Literal[
    "loss", "perplexity", "accuracy", "bits_per_byte", "bleu", "chrf", "rouge1", "rouge2", "rougeL", "script"
]
LanguageTags = Literal["opus", "madlad", "t5", "nllb", "m2m", "mbart", "mbart50"]
VocabKind = Literal["bpe", "unigram", "words", "onmt"]
Preset = Literal["tiny", "small", "base", "big", "marian-base", "eole-lm", "bart-base", "bert-base"]
Positions = Literal[
    "rotary", "learned", "relative", "sinusoidal", "sinusoidal-interleaved", "sinusoidal-marian", "sinusoidal-fairseq"
]

STORE, CONTENTS, FIXED, FREE = Role.STORE, Role.CONTENTS, Role.FIXED, Role.FREE
# Roles that several settings share.
_SHAPE = FIXED | Role.INHERITED | Role.ARCHITECTURE
_IMPORTED = FIXED | Role.INHERITED | Role.EXPORTED
_USAGE = Role.WITH_TASK | Role.EXPORTED
_PAIRS = Role.TRANSLATION | Role.SEQ2SEQ
_TWO_STACKS = _PAIRS | Role.DENOISING
_MONOLINGUAL = Role.LM | Role.DENOISING | Role.MLM
_MASK = FIXED | Role.INHERITED | Role.EXPORTED | Role.DENOISING | Role.MLM
_DENOISING = _USAGE | Role.DENOISING
_OPTIMIZER, _SCHEDULE = FIXED | Role.WITH_OPTIMIZER, FIXED | Role.WITH_SCHEDULE
_TRANSLATING, _SAMPLING = FIXED | _USAGE | Role.TRANSLATION, FIXED | _USAGE | Role.LM
_BY_SOURCES, _WRITING = FIXED | Role.EXPORTED | Role.TRANSLATION, _TRANSLATING | _SAMPLING | Role.SEQ2SEQ
_LANGUAGES = STORE | Role.EXPORTED | _PAIRS
_LORA = FIXED | Role.INHERITED
_PROTECTING = FREE | _USAGE | Role.TRANSLATION
_MACHINE, _INTERVAL = FREE | Role.HARDWARE, FREE | Role.BY_LENGTH


class CorpusSettings(Section):
    train: Files = setting(..., "The corpus's files, given as for the setting train.", CONTENTS, min_length=1)
    valid: Files = optional("Its own validation files.", CONTENTS, [])
    columns: Columns = optional("Its own columns, in place of the run's.", STORE, [], max_length=2)
    languages: Names = optional("Its own languages, in place of the run's.", STORE, [], max_length=2)
    clean: bool | None = optional("Whether to clean it, in place of the run's setting.", STORE)
    weight: float | None = optional("Its share of the examples, relative to the other corpora.", FIXED, gt=0)
    subword_sampling: Share | None = optional("Its own rate of subword sampling, in place of the run's.", FIXED)


class VocabSettings(Section):
    """The vocabulary shapes the token store through its own bytes, whichever settings made it."""

    path: FileOrName | None = optional("Use this vocabulary file, or this model's vocabulary.", CONTENTS)
    source_path: FileOrName | None = optional("A separate vocabulary for the source.", CONTENTS | _PAIRS)
    kind: VocabKind | None = optional("What to learn; bpe by default. words suits text that is segmented.", FIXED)
    size: int | None = optional("The most entries to learn, or to keep of a list.", FIXED, gt=0)
    source_size: int | None = optional("The most entries to keep of the source's own list.", FIXED, gt=0)


class PreviousSettings(Section):
    """The data that a continued model was trained on, if its run no longer has it."""

    train: Files = optional("The old training files, some of which are replayed.", CONTENTS, [])
    valid: Files = optional("The old validation files, whose scores show forgetting.", CONTENTS, [])
    languages: Names = optional(
        "The old data's two languages, if the model does not know them.", FIXED | _PAIRS, [], max_length=2
    )


_PEFT_NAMES = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "output", "all-linear": "all"}
_PEFT_NAMES |= {f"{name}_proj": name for name in ("gate", "up", "down")}
LoraTarget = Annotated[
    Literal["all", "query", "key", "value", "output", "gate", "up", "down", "embeddings"],
    BeforeValidator(lambda name: _PEFT_NAMES.get(str(name), name)),
]


class LoraSettings(Section):
    """Train small adapters, and leave a continued model's own weights as they are."""

    rank: int = optional("The rank of the adapters, such as 16; 0 trains all weights.", _LORA, 0, ge=0, le=4096)
    alpha: float | None = optional("An adapter's change is scaled by this over the rank; twice the rank.", _LORA, gt=0)
    targets: Annotated[list[LoraTarget], ONE_OR_MORE] = optional(
        "The layers to adapt; all means every one in the blocks. embeddings are trained in full.", _LORA, ["all"]
    )
    dropout: Share = optional("Dropout on the adapters' input.", _LORA, 0.0)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


class OnmtSettings(Section):
    """OpenNMT tokenisation. The defaults are those of Eole's WikiText-103 recipe."""

    codes: File | None = optional("BPE codes, with which vocab.path is read as an Eole vocabulary.", CONTENTS)
    source_codes: File | None = optional(
        "The source's own BPE codes, for vocab.source_path.", CONTENTS | Role.TRANSLATION
    )
    mode: Literal["aggressive", "conservative", "space"] | None = optional("How words are split.", FIXED)
    joiner_annotate: bool = optional("Mark the places where there was no space.", FIXED, True)
    case_markup: bool = optional("Lower-case the text, and mark capitals with tokens.", FIXED, True)
    soft_case_regions: bool = optional("Let a run of capitals span tokens that have no case.", FIXED, True)
    preserve_placeholders: bool = optional("Keep joiners apart from placeholders.", FIXED, True)
    preserve_segmented_tokens: bool = optional("Keep joiners apart from tokens split at a change of case.", FIXED, True)
    segment_case: bool = optional("Split a word where its case changes.", FIXED, False)
    segment_numbers: bool = optional("Split numbers into digits.", FIXED, False)
    segment_alphabet_change: bool = optional("Split a word where its alphabet changes.", FIXED, False)

    @classmethod
    def switches(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if field.annotation is bool]

    def of_source(self) -> "OnmtSettings":
        return self.model_copy(update={"codes": self.source_codes or self.codes})


class NoiseSettings(Section):
    infilling: bool = auto("Replace each of some spans of tokens by one mask. On by default.", FIXED | _DENOISING)
    rate: float = optional(
        "The share of tokens to mask; for denoising 0.3.", FIXED | _DENOISING | Role.MLM, 0.15, gt=0, le=0.8
    )
    span: float = optional(
        "The mean of the Poisson distribution of span lengths.", FIXED | _DENOISING, 3, ge=1, le=1000
    )
    permutation: bool = auto("Shuffle the sentences. On by default.", FIXED | _DENOISING)
    mask_token: str | None = optional("The mask token, if it is not [MASK] or <mask>.", _MASK)
    mask_id: int | None = optional("The id of the mask token.", _MASK, ge=0)
    dictionary: File | None = optional("More Chinese words, one a line, in jieba's format.", CONTENTS | Role.MLM)
    separator_token: str | None = optional("End sentences at this token, not at punctuation.", STORE | _DENOISING)
    separator_id: int | None = optional("The id of the token at which sentences end.", STORE | _DENOISING, ge=0)
    old_boundaries: bool = optional(
        "Find sentences and words as version 0.1 did. A run that began then has this set.",
        STORE | Role.DENOISING | Role.MLM,
        False,
    )


class ModelSettings(Section):
    config: File | None = optional("Take the architecture from this Hugging Face BartConfig file.", FIXED)
    stacks: Literal["encoder-decoder", "decoder", "encoder"] = auto("Which stacks the model has.", _SHAPE)
    layers: int = auto("The number of layers in each stack.", _SHAPE, gt=0, le=1000)
    decoder_layers: int | None = optional("The decoder's layers, if they differ.", _SHAPE | _TWO_STACKS, gt=0, le=1000)
    width: int = auto("The size of embeddings and hidden states.", _SHAPE, gt=0, le=65_536)
    heads: int = auto("The number of attention heads.", _SHAPE, gt=0)
    kv_heads: int | None = optional("The number of key and value heads, for grouped-query attention.", _SHAPE, gt=0)
    head_size: int | None = optional(
        "The size of a head, if it is not the width over the heads.", _SHAPE, gt=0, le=4096
    )
    qk_norm: bool = optional("Normalise each head's queries and keys, as Qwen3 does.", _SHAPE, False)
    unscaled_attention: bool = optional("Do not scale attention scores by the head size, as in T5.", _SHAPE, False)
    ffn: int = auto("The inner size of the feed-forward layers.", _SHAPE, gt=0, le=1_048_576)
    activation: Literal["relu", "gelu", "gelu-tanh", "swish"] = auto("The feed-forward layers' activation.", _SHAPE)
    gated: bool = auto("Gate the feed-forward layers (GLU).", _SHAPE)
    norm: Literal["layer", "rms"] = auto("The kind of normalisation.", _SHAPE)
    norm_place: Literal["pre", "post", "sandwich"] = auto(
        "Normalise each sublayer's input (pre), the residual sum (post), or its input and output (sandwich).", _SHAPE
    )
    norm_eps: float = auto("The epsilon of the norms.", _SHAPE, gt=0)
    embedding_norm: bool = auto("Normalise the embeddings.", _SHAPE)
    scale_embeddings: bool = auto("Multiply the embeddings by the square root of the width.", _SHAPE)
    positions: Positions = auto("How a token's position is encoded.", _SHAPE)
    rope_base: float | None = optional("The base of rotary positions, if it is not 10,000.", _SHAPE, gt=1)
    rope_scaling: list[Annotated[float, Field(gt=0)]] | None = optional(
        "Llama 3.1's scaling of rotary positions: its factor, low and high frequency factors, and original context.",
        _SHAPE,
        min_length=4,
        max_length=4,
    )
    context_length: int | None = optional("The most tokens that an imported model was made for.", _IMPORTED, gt=3)
    max_positions: int = optional("How many positions are learned.", _SHAPE, 0, gt=3, le=1_048_576)
    bias: bool = auto("Give the attention and feed-forward layers biases.", _SHAPE)
    qkv_bias: bool = optional("Give only the queries, keys and values biases, as Qwen2 does.", _SHAPE, False)
    scale_output: bool = optional(
        "Divide the output layer's input by the square root of the width, as T5 does.", _SHAPE | _TWO_STACKS, False
    )
    output_transform: bool = auto("Put a dense layer and a norm before the output layer, as BERT does.", _SHAPE)
    output_bias: bool = auto("Give the output layer a bias.", _SHAPE)
    tied: Literal["all", "input", "output", "none"] = auto(
        "Share one matrix among source, target and output (all), the first two (input), the last two (output), or not.",
        _SHAPE,
    )
    zero_start: bool = auto("Start the decoder from a zero vector, as Marian does, and not from BOS.", _SHAPE)
    eos_start: bool = optional(
        "Start the decoder from EOS and BOS, as BART does.", _SHAPE ^ FIXED | STORE | _TWO_STACKS, False
    )
    source_bos: bool = optional(
        "Begin each source with BOS, as denoising does.", _SHAPE ^ FIXED | STORE | Role.EXPORTED | _TWO_STACKS, False
    )
    language_tags: LanguageTags | None = optional(
        "Whose way of naming languages the model has. A run with several target languages takes opus: `>>de<<`.",
        _LANGUAGES | Role.INHERITED,
    )
    language_pairs: list[tuple[str, str]] = optional(
        "The directions that the model has been trained on. A run adds those of its corpora.",
        _LANGUAGES | Role.WITH_TASK,
        [],
    )
    no_bos: bool = optional(
        "Begin a text without BOS, as the tokenizers of GPT-2 and Qwen do.", _IMPORTED ^ FIXED | STORE, False
    )
    stop_pieces: Names = optional("Pieces other than EOS at which generating stops.", _IMPORTED, [])
    chat_template: str | None = optional("The Jinja template that frames a conversation.", _IMPORTED ^ FIXED | STORE)
    init: Literal["small", "xavier", "normal", "uniform"] = auto("How weights are initialised.", FIXED | Role.INHERITED)
    init_std: float = optional("The standard deviation for normal or uniform.", FIXED | Role.INHERITED, 0.02, gt=0)
    dropout: Share = auto("Dropout on embeddings and on the sublayers' outputs.", FIXED | Role.BY_LENGTH)
    attention_dropout: Share = setting(0.0, "Dropout on attention weights.", FIXED | Role.INHERITED)
    ffn_dropout: Share = setting(0.0, "Dropout inside the feed-forward layers.", FIXED | Role.INHERITED)

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads


class OptimizerSettings(Section):
    name: Literal["adam", "adamw", "muon"] = auto(
        "muon, the default, leaves embeddings and vectors to AdamW.", _OPTIMIZER
    )
    lr: float = auto("The peak learning rate.", _OPTIMIZER | _SCHEDULE | Role.BY_LENGTH, gt=0)
    betas: tuple[Share, Share] = auto("The decay rates of the first and the second moment.", _OPTIMIZER)
    eps: float = auto("Adam's epsilon.", _OPTIMIZER, gt=0)
    weight_decay: float = auto(
        "Weight decay on matrices. It is decoupled, except in adam.", FIXED | Role.BY_LENGTH, ge=0
    )
    decay_vectors: bool = optional("Apply weight decay to biases and norms too, as Marian and Eole do.", FIXED, False)
    clip: float = auto("Clip the norm of the mean gradient per token to this; 0 for no clipping.", _OPTIMIZER, ge=0)


class ScheduleSettings(Section):
    name: Literal["linear", "cosine", "inverse-sqrt", "noam", "constant", "step"] = auto(
        "What the learning rate does after the warm-up.", _SCHEDULE
    )
    warmup: int = auto("The number of updates of linear warm-up.", _SCHEDULE | Role.BY_LENGTH, ge=0)
    repeat_warmup: bool = optional("Begin the warm-up again each time that it ends.", _SCHEDULE, False)
    cooldown: float = optional(
        "For constant: the rate falls in this last share of the run.", _SCHEDULE, 0.2, ge=0, le=1
    )
    factor: float | None = optional("For noam: the peak rate is this, or 1, over sqrt(width * warmup).", FIXED, gt=0)
    hold: int | None = optional("For inverse-sqrt and step: the update at which the decay starts.", _SCHEDULE, ge=0)
    timescale: int | None = optional(
        "For step: the updates between cuts. For inverse-sqrt: those in which the rate falls by 29%.", _SCHEDULE, gt=0
    )
    decay: float | None = optional(
        "For step: what a cut multiplies the rate by; 0.5 by default.", _SCHEDULE, gt=0, le=1
    )
    floor: float | None = optional("The lowest rate, to which linear and cosine fall.", _SCHEDULE, ge=0)
    offset: int | None = optional("Count this many updates as already made; -1 starts at a rate of 0.", FIXED, ge=-1)
    end: int | None = optional("The update at which the rate reaches its floor, if not the run's end.", FREE, gt=0)
    dropout_steps: list[Annotated[int, Field(ge=0)]] | None = optional("Change dropout after these updates.", FIXED)
    dropout: list[Share] | None = optional("The value of model.dropout after each of dropout_steps.", FIXED)
    attention_dropout: list[Share] | None = optional("The value of model.attention_dropout after each.", FIXED)
    ffn_dropout: list[Share] | None = optional("The value of model.ffn_dropout after each.", FIXED)


class ValidationSettings(Section):
    metrics: Annotated[list[Metric], ONE_OR_MORE] = auto(
        "What to measure. The first picks the best checkpoint: bleu for translation, rougeL for seq2seq, or loss.",
        FIXED,
        min_length=1,
    )
    patience: int = setting(10, "Stop after this many validations without a new best; 0 for never.", FREE, ge=0)
    beam: int = auto("The beam size for validating; 1 by default.", FIXED | Role.WITH_TASK | _PAIRS, gt=0)
    protect: bool = optional("Validate with decoding.protect. On by default.", FIXED | Role.TRANSLATION, False)
    script: str | None = optional(
        "A command that is given the file of translations, and prints a score.", FREE | _PAIRS, min_length=1
    )
    max_length: int | None = optional("The most tokens in a validation pair, if not max_length.", STORE, gt=3, le=4096)
    held_out: int | None = optional("How many examples to hold out if there are no validation files.", STORE, ge=0)


class DecodingSettings(Section):
    """How a trained model decodes unless it is told otherwise."""

    to: str | None = optional("The language to write, such as de, deu or deu_Latn.", FIXED | Role.EXPORTED | _PAIRS)
    from_: str | None = optional(
        "The source's language, for a model that must be told.", FIXED | Role.EXPORTED | _PAIRS
    )
    beam: int = auto(
        "The beam size; 1 is greedy. By default 4, or 1 to generate.", _WRITING | _DENOISING, gt=0, le=1024
    )
    length_penalty: float = auto("Rank by log-probability / length ** this; 1 by default.", _WRITING | _DENOISING, ge=0)
    length_ratio: float = auto("Stop a translation at this many times its source's tokens, plus 10.", _BY_SOURCES, gt=0)
    strict_length: bool = optional("Stop as Marian does: without those 10, and at no cost.", _TRANSLATING, False)
    allow_unknown: bool = optional("Let a translation have the unknown token.", _TRANSLATING, False)
    split_sentences: bool = auto("Translate each sentence of a line by itself. The corpus decides.", _TRANSLATING)
    protect: bool = optional(
        "Keep layout, markup and numbers, cope with capitals and invisible characters, and block loops.",
        _PROTECTING,
        True,
    )
    patterns: Patterns = optional("Regular expressions for more text that must come out unchanged.", _PROTECTING, [])
    glossary: File | dict[str, str] | None = optional(
        "A table of terms, and the translations that they must get.", FREE | Role.TRANSLATION
    )
    abbreviations: Names = optional(
        "Words after whose full stop a sentence goes on, learnt from the corpus. 0 stands for ordinals.",
        _BY_SOURCES,
        [],
    )
    piece_length: int = auto(
        "Translate input of more tokens than this in several parts. For seq2seq, read only this many.",
        _BY_SOURCES | _PAIRS,
        gt=1,
    )
    max_new_tokens: int = auto(
        "The most tokens to generate, or to fill one mask.", _SAMPLING | _DENOISING | Role.SEQ2SEQ, gt=0, le=10**6
    )
    temperature: float | None = optional("Sample at this temperature; 0 is greedy.", _SAMPLING, ge=0)
    top_k: int | None = optional("Sample from this many of the likeliest tokens.", _SAMPLING, gt=0)
    top_p: float | None = optional("Sample from the likeliest tokens that add up to this.", _SAMPLING, gt=0, le=1)
    min_new_tokens: int | None = optional("The fewest tokens to write. It overrides min_length.", _WRITING, ge=0)
    min_length: int | None = optional("The fewest tokens, counting the start token and any prompt.", _WRITING, ge=0)
    no_repeat_ngram_size: int | None = optional("Never repeat an n-gram of this size; 0 allows any.", _WRITING, ge=0)
    repetition_penalty: float | None = optional(
        "Above 1, make tokens that have already occurred less likely, as transformers does.", _WRITING, gt=0
    )
    banned_pieces: Names = optional("Never write these pieces, or these runs of pieces between spaces.", _WRITING, [])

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
    """What a user asks for. A setting whose default follows the task, the corpus or the device is None until chosen."""

    task: TaskName = setting("translation", "What the model learns to do.", STORE | Role.EXPORTED)
    train: Files = optional(
        "A source and a target file, or a TSV. For other tasks: files, folders or globs.", CONTENTS, []
    )
    corpora: list[CorpusSettings] = optional("Several corpora, in place of train.", CONTENTS, [])
    mixing: Literal["size", "weight", "equal", "temperature"] = auto(
        "Mix corpora by size or by weight, all files equally, or language pairs by temperature.", FIXED
    )
    mixing_temperature: float = optional(
        "Draw each language pair in proportion to its size ** (1 / this). 1 is by size.", FIXED, 5.0, ge=1
    )
    valid: Files = optional("The validation files. Without them, a small part of the data is held out.", CONTENTS, [])
    out: File = auto("The run folder. The same command again resumes the run in it.", FREE)
    encoding: Encoding = setting("utf-8", "The encoding of the text files.", CONTENTS)
    unit: Literal["line", "document", "pair"] | None = optional(
        "What an example is. By default a document for mlm and in JSON, a pair in records of prompts, or a line.",
        STORE | _USAGE | _MONOLINGUAL,
    )
    columns: Columns = optional(
        "The source's and the target's column or JSON field: names, numbers from 1, or paths such as translation.en.",
        STORE,
        [],
        max_length=2,
    )
    languages: Names = optional(
        "The source's and the target's language, such as en de. They choose the text in a file that has several.",
        STORE | Role.EXPORTED,
        [],
        max_length=2,
    )
    clean: bool = optional(
        "Drop repeats, and pairs that are not translations. On by default for pairs.", STORE | Role.WITH_TASK, False
    )
    quoted: bool = optional("Read pairs as a TSV with a header and CSV quoting, without guessing.", STORE, False)
    raw: bool = optional("Read every text file as plain lines, whatever its name and its contents.", CONTENTS, False)
    text_key: str | None = optional("The field that holds the text, if not content or text.", STORE | _MONOLINGUAL)
    max_length: int = auto(
        "The most tokens in a sequence: 512; 1,024 for seq2seq; 256 for denoising; 128 for mlm.",
        STORE | _USAGE,
        gt=3,
        le=MAX_SEQ_LEN,
    )
    overlong: Literal["window", "filter", "slice"] = auto(
        "Cut longer text into windows (the default), drop it (for translation), or keep its start (for seq2seq).",
        STORE | Role.WITH_TASK,
    )
    strict: bool = setting(True, "Refuse data that is misaligned, partly unreadable or largely unknown.", FREE)
    subword_sampling: Share = optional(
        "Split each token into two smaller ones with this probability, afresh in every update.",
        FIXED | Role.WITH_TASK | _PAIRS | Role.LM,
        0.0,
    )
    slots: bool = optional(
        "Teach the model where placeholders, tags and terms belong. On by default for a new translator.",
        _TRANSLATING,
        False,
    )
    source_subword_sampling: Share | None = optional(
        "The source's own rate of subword sampling.", FIXED | Role.WITH_TASK | Role.TRANSLATION
    )
    cache: File | None = optional("Keep tokenised data in this folder, to share it between runs.", FREE)
    workers: int | None = optional("How many processes prepare the data; by default one for each core.", FREE, gt=0)
    scheduler: str | None = optional("Prepare the data on the Dask cluster whose scheduler has this address.", FREE)

    origin: FileOrName | None = optional("Start from this model. `seqsmith continue MODEL` sets it.", FIXED)
    add_tokens: int | None = optional("Add this many pieces from the new text to the model's vocabulary.", FIXED, ge=0)
    terms: File | None = optional("Add pieces to the vocabulary so that each line of this file is one token.", CONTENTS)
    replay: Share = optional("The share of tokens that come from the model's old corpus; 0.5 if at hand.", FIXED, 0.0)
    reset: Annotated[list[Literal["optimizer", "schedule"]], ONE_OR_MORE] = optional(
        "Reset the loaded model's optimizer state, its learning-rate schedule, or both.", FIXED, []
    )
    keep_schedule: bool = optional("Go on with the loaded model's schedule from where it stood.", FIXED, False)
    freeze: Names = optional(
        "Parts not to train: embeddings, encoder, decoder, or such as encoder.blocks.0.", FIXED, []
    )

    preset: Preset | None = optional("A named architecture. It follows the corpus and device.", FIXED | Role.INHERITED)
    steps: int = auto("The number of updates to train for. It follows the corpus.", FREE, gt=0)
    epochs: float | None = optional("Passes over the corpus to train for. With steps, the sooner ends it.", FREE, gt=0)
    batch_examples: int | None = optional("Examples per update, in place of batch_tokens.", FIXED, gt=0, le=10_000_000)
    skip: int | None = optional("Begin by skipping the data of this many updates.", FIXED, ge=0)
    batch_tokens: int = auto("Target tokens per update, without padding; for mlm, input tokens.", FIXED, gt=0)
    micro_batch_tokens: int = auto("Accumulate an update in parts of at most this many target tokens.", FREE, gt=0)
    memory: int | None = optional("Megabytes that a process may use for the forward and backward pass.", _MACHINE, gt=0)
    recompute: bool = optional("Save memory by recomputing activations in the backward pass.", _MACHINE, False)
    label_smoothing: Share = auto("Label smoothing: 0.1 for translation and seq2seq, otherwise 0.", FIXED | _USAGE)
    weight_smoothing: Share = setting(
        0.0, "Validate and save a moving average of the weights, at this rate, such as 1e-4.", FIXED | Role.INHERITED
    )
    seed: int = setting(1, "The seed of everything that is random.", FIXED, ge=0, lt=2**63)
    device: str = auto("cpu, cuda, mps, tpu, or a list such as cuda:0,cuda:2. By default any accelerator.", _MACHINE)
    processes: int = auto("How many processes train, each on a device or on some cores.", _MACHINE, gt=0, le=65_536)
    parallel: Literal["data", "fsdp", "tensor"] = auto("How several processes share the work.", _MACHINE)
    compile: bool = auto("Compile the blocks and the loss. On by default for a long run on a recent GPU.", FREE)
    cuda_graphs: bool = optional("Replay small updates as CUDA graphs. On by default from PyTorch 2.14.", FREE, True)
    precision: Precision = auto("The number format. By default bf16 where the hardware is fast at it.", _MACHINE)

    log_every: int = auto("The number of updates between records of the training loss.", _INTERVAL, gt=0)
    valid_every: int = auto("The number of updates between validations.", _INTERVAL, gt=0)
    save_every: int = auto("The number of updates between checkpoints. A new best is saved too.", _INTERVAL, gt=0)
    keep_checkpoints: int = setting(3, "How many recent checkpoints to keep beside the best; 0 for all.", FREE, ge=0)

    vocab: VocabSettings = Field(default_factory=VocabSettings)
    previous: PreviousSettings = Field(default_factory=PreviousSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    onmt: OnmtSettings = Field(default_factory=OnmtSettings)
    noise: NoiseSettings = Field(default_factory=NoiseSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    validation: ValidationSettings = Field(default_factory=ValidationSettings)
    decoding: DecodingSettings = Field(default_factory=DecodingSettings)

    @property
    def data_paths(self) -> list[Path]:
        """The files, folders and globs of the training and the validation data."""
        return [*self.train, *(path for corpus in self.corpora for path in corpus.train + corpus.valid), *self.valid]

    @property
    def all_corpora(self) -> list[CorpusSettings]:
        return self.corpora or [CorpusSettings(train=self.train)]

    def of_corpus(self, corpus: CorpusSettings) -> "Settings":
        """Return the settings with which one corpus is read and cleaned: its own, where it has any."""
        own = corpus.model_dump(include=OWN_SETTINGS, exclude_none=True)
        return self.model_copy(update={name: value for name, value in own.items() if value != []})


class ResolvedSettings(Settings):
    """What a run trains with. `resolved` makes it, and ensures that every setting that the task uses has a value."""
