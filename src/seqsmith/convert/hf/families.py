"""The `transformers` classes that we import and export: the fixed architecture, options and weight names of each."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from seqsmith.config.schema import ModelSettings, TaskName
from seqsmith.convert.weight_map import Rename, WeightMap


class Option(NamedTuple):
    theirs: str  # the key in config.json
    ours: str  # a model setting, by its name in the group `model`
    default: Any  # the value that transformers assumes if the key is absent


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    task: TaskName  # the task of an imported model, unless its folder names another
    fixed: dict[str, Any]  # our model settings that the class has no option for
    options: list[Option]
    weights: WeightMap
    shared: str = "model.embed_tokens.weight"  # the name under which a tied embedding is saved
    tied: bool = True  # the default of tie_word_embeddings
    prefix: str = "model."  # weight names lack this prefix if the model was saved without its head
    separate_embeddings: bool = False  # the encoder's embedding is saved apart, and equals the decoder's only if tied
    always_shared: bool = False  # the two stacks share their embedding, even if the output layer has its own
    own_sinusoids: bool = False  # the class computes its position table, so the folder lacks it
    zero_padding: bool = False  # the decoder starts from the padding token, whose embedding is zero
    start_token: int | None = None  # the default of decoder_start_token_id
    padding_token: int | None = None  # the id that the padding token must have
    segments: bool = False  # the class adds a segment embedding to each token's embedding
    names_mask: bool = False  # config.json gives the mask token
    only_activation: str | None = None
    # Options that have no equivalent here, each with its default and the only value that is accepted.
    unsupported: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def segment_table(self) -> str:
        return f"{self.prefix}embeddings.token_type_embeddings.weight"

    @property
    def untied_bias(self) -> str:
        return self.weights.name("output_embedding").replace("weight", "bias")

    def weights_of(self, architecture: ModelSettings) -> WeightMap:
        """Return the map for one model. T5 has another name for a layer's first matrix if that is not gated."""
        ungated = [(r"Dense\.wi_1", "Dense.wi")]
        return self.weights if architecture.gated else replace(self.weights, renames=[*self.weights.renames, *ungated])

    @property
    def counted_offset(self) -> int:
        """The number of unused rows of the position table that max_position_embeddings counts."""
        return 0 if self.padding_token is None else self.weights.first_position


# The settings that only one family or two have. Every other family leaves them unset.
RARE = dict.fromkeys(("qk_norm", "qkv_bias", "unscaled_attention", "scale_output", "rope_scaling"))
_PLAIN = RARE | dict.fromkeys(("embedding_norm", "output_transform", "output_bias", "zero_start"), False)
_CLASSIC = _PLAIN | {"gated": False, "norm": "layer", "bias": True, "positions": "learned"}
_CLASSIC |= dict.fromkeys(("kv_heads", "head_size"))
_MODERN = _PLAIN | {"gated": True, "norm": "rms", "bias": False, "positions": "rotary"}


def _only_defaults(**defaults: Any) -> dict[str, tuple[Any, Any]]:
    """Return `unsupported` entries for options that must keep their defaults."""
    return {name: (value, value) for name, value in defaults.items()}


def _without(fixed: dict[str, Any], name: str) -> dict[str, Any]:
    return {other: value for other, value in fixed.items() if other != name}


def _modern_options(width: int, ffn: int, heads: int, layers: int, eps: float, head: int | None = None) -> list[Option]:
    return [
        Option("hidden_size", "width", width),
        Option("intermediate_size", "ffn", ffn),
        Option("num_attention_heads", "heads", heads),
        Option("num_hidden_layers", "layers", layers),
        Option("num_key_value_heads", "kv_heads", None),
        Option("head_dim", "head_size", head),
        Option("max_position_embeddings", "context_length", 2048),
        Option("rms_norm_eps", "norm_eps", eps),
        Option("rope_theta", "rope_base", 10_000),
        Option("attention_dropout", "attention_dropout", 0.0),
    ]


_MODERN_NAMES: list[Rename] = [
    ("blocks", "layers"),
    (r"(self|cross)_attention", r"\1_attn"),
    (r"(\w+_attn|feed_forward)\.norm", r"pre_\1_layernorm"),
    (r"(\w+_attn|feed_forward)\.output_norm", r"post_\1_layernorm"),
    ("_feed_forward_", "_feedforward_"),
    (r"feed_forward\.output", "mlp.down_proj"),
    (r"feed_forward\.(up|gate)", r"mlp.\1_proj"),
    (r"attn\.(q|k|v|o)[a-z]+", r"attn.\1_proj"),
    ("_proj_norm", "_norm"),
]
_ONE_STACK: list[Rename] = [
    *_MODERN_NAMES,
    ("^(en|de)coder", "model"),
    ("pre_self_attn", "input"),
    ("^embedding", "model.embed_tokens.weight"),
    ("^output_embedding", "lm_head.weight"),
]
_TWO_STACKS: list[Rename] = [
    (r"^(en|de)coder", r"model.\1coder"),
    ("^embedding", "model.decoder.embed_tokens.weight"),
    ("^source_embedding", "model.encoder.embed_tokens.weight"),
]
_BART_NAMES: list[Rename] = [
    *_TWO_STACKS,
    ("^output_embedding", "lm_head.weight"),
    ("^output_bias", "final_logits_bias"),
    (r"coder\.norm", "coder.layer_norm"),
    ("embedding_norm", "layernorm_embedding"),
    ("position_embedding", "embed_positions.weight"),
    ("blocks", "layers"),
    ("self_attention", "self_attn"),
    ("cross_attention", "encoder_attn"),
    (r"attn\.norm", "attn_layer_norm"),
    (r"attn\.(q|k|v|out)[a-z]+", r"attn.\1_proj"),
    (r"feed_forward\.norm", "final_layer_norm"),
    (r"feed_forward\.up", "fc1"),
    (r"feed_forward\.output", "fc2"),
]


_SEQ2SEQ = _CLASSIC | {"stacks": "encoder-decoder", "norm_eps": 1e-5, "output_bias": True}
_PEGASUS = Family(
    "pegasus",
    "PegasusForConditionalGeneration",
    "translation",
    _SEQ2SEQ | {"norm_place": "pre"},
    [
        Option("d_model", "width", 1024),
        Option("encoder_layers", "layers", 12),
        Option("decoder_layers", "decoder_layers", 12),
        *(Option(f"{stack}_attention_heads", "heads", 16) for stack in ("encoder", "decoder")),
        *(Option(f"{stack}_ffn_dim", "ffn", 4096) for stack in ("encoder", "decoder")),
        Option("activation_function", "activation", "gelu"),
        Option("max_position_embeddings", "max_positions", 1024),
        Option("scale_embedding", "scale_embeddings", False),
        Option("dropout", "dropout", 0.1),
        Option("attention_dropout", "attention_dropout", 0.0),
        Option("activation_dropout", "ffn_dropout", 0.0),
    ],
    WeightMap(_BART_NAMES, as_row="output_bias"),
    shared="model.shared.weight",
    own_sinusoids=True,
    unsupported=_only_defaults(encoder_layerdrop=0, decoder_layerdrop=0),
)
_MARIAN = replace(
    _PEGASUS,
    model_type="marian",
    class_name="MarianMTModel",
    fixed=_SEQ2SEQ | {"norm_place": "post"},
    zero_padding=True,
    unsupported=_PEGASUS.unsupported | _only_defaults(share_encoder_decoder_embeddings=True),
)
_BART = replace(
    _PEGASUS,
    model_type="bart",
    class_name="BartForConditionalGeneration",
    task="denoising",
    fixed=_SEQ2SEQ | {"norm_place": "post", "embedding_norm": True},
    weights=replace(_PEGASUS.weights, first_position=2),
    own_sinusoids=False,
    start_token=2,
)
_MBART = replace(
    _BART,
    model_type="mbart",
    class_name="MBartForConditionalGeneration",
    task="translation",
    fixed=_BART.fixed | {"norm_place": "pre"},
)
# NLLB is of this class too. M2M-100 was trained with LayerDrop, which a model does not need in order to learn more.
_M2M_DEFAULTS = {"activation": "relu", "scale_embeddings": True, "attention_dropout": 0.1}
_M2M = Family(
    "m2m_100",
    "M2M100ForConditionalGeneration",
    "translation",
    _PEGASUS.fixed | {"positions": "sinusoidal-fairseq", "output_bias": False},
    [
        Option(theirs, "context_length" if ours == "max_positions" else ours, _M2M_DEFAULTS.get(ours, default))
        for theirs, ours, default in _PEGASUS.options
    ],
    _PEGASUS.weights,
    shared="model.shared.weight",
    start_token=2,
    padding_token=1,
)

_T5_NAMES: list[Rename] = [
    ("^embedding", "decoder.embed_tokens.weight"),
    ("^source_embedding", "encoder.embed_tokens.weight"),
    ("^output_embedding", "lm_head.weight"),
    (r"coder\.norm", "coder.final_layer_norm"),
    ("relative_positions", "block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
    ("blocks", "block"),
    ("self_attention", "layer.0.SelfAttention"),
    ("cross_attention", "layer.1.EncDecAttention"),
    (r"^(encoder.*)feed_forward", r"\1layer.1.DenseReluDense"),
    ("feed_forward", "layer.2.DenseReluDense"),
    (r"\w+\.norm", "layer_norm"),
    (r"Attention\.(q|k|v|o)[a-z]+", r"Attention.\1"),
    (r"Dense\.gate", "Dense.wi_0"),
    (r"Dense\.up", "Dense.wi_1"),  # `wi`, if the layer is not gated
    (r"Dense\.output", "Dense.wo"),
]
_T5 = Family(  # Flan-T5 and MADLAD are of this class too.
    "t5",
    "T5ForConditionalGeneration",
    "seq2seq",
    _without(_PLAIN, "scale_output")
    | {"stacks": "encoder-decoder", "norm": "rms", "norm_place": "pre", "bias": False, "kv_heads": None}
    | {"positions": "relative", "unscaled_attention": True, "scale_embeddings": False},
    [
        Option("d_model", "width", 512),
        Option("d_kv", "head_size", 64),
        Option("d_ff", "ffn", 2048),
        Option("num_layers", "layers", 6),
        Option("num_decoder_layers", "decoder_layers", None),
        Option("num_heads", "heads", 8),
        Option("n_positions", "context_length", 512),
        Option("layer_norm_epsilon", "norm_eps", 1e-6),
        Option("dense_act_fn", "activation", "relu"),
        Option("is_gated_act", "gated", False),
        Option("scale_decoder_outputs", "scale_output", True),
        *(Option("dropout_rate", ours, 0.1) for ours in ("attention_dropout", "ffn_dropout", "dropout")),
    ],
    WeightMap(_T5_NAMES),
    shared="shared.weight",
    prefix="",
    always_shared=True,
    start_token=0,
    unsupported=_only_defaults(relative_attention_num_buckets=32, relative_attention_max_distance=128),
)
_MT5 = replace(
    _T5, model_type="mt5", class_name="MT5ForConditionalGeneration", fixed=_T5.fixed | {"scale_output": False}
)

_SILU = Option("hidden_act", "activation", "silu")
_LLAMA_LIKE = _MODERN | {"stacks": "decoder", "norm_place": "pre", "scale_embeddings": False}
_LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    "lm",
    _without(_LLAMA_LIKE, "rope_scaling"),
    [*_modern_options(width=4096, ffn=11_008, heads=32, layers=32, eps=1e-6), _SILU],
    WeightMap([*_ONE_STACK, ("pre_feedforward", "post_attention")]),
    tied=False,
    unsupported=_only_defaults(attention_bias=False, rope_type="default", mlp_bias=False),
)
_QWEN2 = replace(
    _LLAMA,
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    fixed=_LLAMA_LIKE | {"qkv_bias": True},
    unsupported=_only_defaults(rope_type="default", use_sliding_window=False),
)
_QWEN3 = replace(
    _QWEN2,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    fixed=_LLAMA_LIKE | {"qk_norm": True},
    options=[*_modern_options(width=4096, ffn=22_016, heads=32, layers=32, eps=1e-6, head=128), _SILU],
    unsupported=_QWEN2.unsupported | _only_defaults(attention_bias=False),
)
_EUROBERT = replace(
    _LLAMA,
    model_type="eurobert",
    class_name="EuroBertForMaskedLM",
    task="mlm",
    fixed=_LLAMA_LIKE | {"stacks": "encoder"},
    options=[*_modern_options(width=768, ffn=3072, heads=12, layers=12, eps=1e-5), _SILU],
    names_mask=True,
)

_GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    "lm",
    _MODERN | {"stacks": "decoder", "norm_place": "sandwich", "scale_embeddings": True},
    [
        *_modern_options(width=2304, ffn=9216, heads=8, layers=26, eps=1e-6),
        Option("hidden_activation", "activation", "gelu_pytorch_tanh"),
        Option("query_pre_attn_scalar", "head_size", 256),
    ],
    WeightMap([*_ONE_STACK, ("post_self_attn", "post_attention")], less_one="norm"),
    unsupported={"attn_logit_softcapping": (50.0, None), "final_logit_softcapping": (30.0, None)}
    | _only_defaults(attention_bias=False, rope_type="default")
    | {"layer_types": ("sliding_attention", "full_attention")},
)
# T5Gemma's config.json holds a Gemma 2 configuration for each stack.
_T5GEMMA = Family(
    "t5gemma",
    "T5GemmaForConditionalGeneration",
    "translation",
    _GEMMA2.fixed | {"stacks": "encoder-decoder"},
    [
        *(Option(f"encoder.{theirs}", ours, default) for theirs, ours, default in _GEMMA2.options),
        *(
            Option(f"decoder.{theirs}", "decoder_layers" if ours == "layers" else ours, default)
            for theirs, ours, default in _GEMMA2.options
        ),
        Option("dropout_rate", "dropout", 0.0),
    ],
    WeightMap([*_MODERN_NAMES, *_TWO_STACKS, ("^output_embedding", "lm_head.out_proj.weight")], less_one="norm"),
    shared="model.decoder.embed_tokens.weight",
    separate_embeddings=True,
    unsupported={
        f"{stack}.{name}": values for stack in ("encoder", "decoder") for name, values in _GEMMA2.unsupported.items()
    },
)

_GPT2_NAMES: list[Rename] = [
    ("^embedding", "transformer.wte.weight"),
    ("^output_embedding", "lm_head.weight"),
    ("^decoder.position_embedding", "transformer.wpe.weight"),
    ("^decoder.norm", "transformer.ln_f"),
    ("^decoder.blocks", "transformer.h"),
    (r"self_attention\.(query|key|value)", "attn.c_attn"),
    (r"self_attention\.output", "attn.c_proj"),
    (r"self_attention\.norm", "ln_1"),
    (r"feed_forward\.up", "mlp.c_fc"),
    (r"feed_forward\.output", "mlp.c_proj"),
    (r"feed_forward\.norm", "ln_2"),
]
_GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    "lm",
    _CLASSIC | {"stacks": "decoder", "norm_place": "pre", "scale_embeddings": False},
    [
        Option("n_embd", "width", 768),
        Option("n_layer", "layers", 12),
        Option("n_head", "heads", 12),
        Option("n_inner", "ffn", None),
        Option("n_positions", "max_positions", 1024),
        Option("activation_function", "activation", "gelu_new"),
        Option("layer_norm_epsilon", "norm_eps", 1e-5),
        Option("resid_pdrop", "dropout", 0.1),
        Option("embd_pdrop", "dropout", 0.1),
        Option("attn_pdrop", "attention_dropout", 0.1),
    ],
    WeightMap(_GPT2_NAMES, transposed="blocks"),
    shared="transformer.wte.weight",
    prefix="transformer.",
    unsupported=_only_defaults(
        scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    ),
)


def _bert_like(name: str, class_name: str, head: str, transform: str, norm: str, first_position: int) -> Family:
    """`head`, `transform` and `norm` are the class's names for its output head, and for the layer and norm in it."""
    options = [
        Option("hidden_size", "width", 768),
        Option("num_hidden_layers", "layers", 12),
        Option("num_attention_heads", "heads", 12),
        Option("intermediate_size", "ffn", 3072),
        Option("hidden_act", "activation", "gelu"),
        Option("max_position_embeddings", "max_positions", 512),
        Option("layer_norm_eps", "norm_eps", 1e-12),
        Option("hidden_dropout_prob", "dropout", 0.1),
        Option("attention_probs_dropout_prob", "attention_dropout", 0.1),
    ]
    names: list[Rename] = [
        ("^embedding", f"{name}.embeddings.word_embeddings.weight"),
        ("^encoder.position_embedding", f"{name}.embeddings.position_embeddings.weight"),
        ("^encoder.embedding_norm", f"{name}.embeddings.LayerNorm"),
        ("^encoder.blocks", f"{name}.encoder.layer"),
        (r"self_attention\.(query|key|value)", r"attention.self.\1"),
        (r"self_attention\.output", "attention.output.dense"),
        (r"self_attention\.norm", "attention.output.LayerNorm"),
        (r"feed_forward\.up", "intermediate.dense"),
        (r"feed_forward\.output", "output.dense"),
        (r"feed_forward\.norm", "output.LayerNorm"),
        ("^output_transform.norm", f"{transform}.{norm}"),
        ("^output_transform", transform),
        ("^output_bias", f"{head}.bias"),
        ("^output_embedding", f"{head}.decoder.weight"),
    ]
    parts = dict.fromkeys(("embedding_norm", "output_transform", "output_bias"), True)
    return Family(
        name,
        class_name,
        "mlm",
        _CLASSIC | parts | {"stacks": "encoder", "norm_place": "post", "scale_embeddings": False},
        options,
        WeightMap(names, first_position=first_position),
        shared=f"{name}.embeddings.word_embeddings.weight",
        prefix=f"{name}.",
        segments=True,
        unsupported=_only_defaults(position_embedding_type="absolute", is_decoder=False),
    )


_BERT = _bert_like("bert", "BertForMaskedLM", "cls.predictions", "cls.predictions.transform", "LayerNorm", 0)
_ROBERTA = replace(
    _bert_like("roberta", "RobertaForMaskedLM", "lm_head", "lm_head", "layer_norm", first_position=2),
    padding_token=1,
    only_activation="gelu",
)
_XLM_R = replace(_ROBERTA, model_type="xlm-roberta", class_name="XLMRobertaForMaskedLM")

# An export tries the family that the model came from, and then the others in this order.
_FAMILIES = (
    *(_T5GEMMA, _MARIAN, _PEGASUS, _BART, _MBART, _M2M, _T5, _MT5),
    *(_GEMMA2, _LLAMA, _QWEN2, _QWEN3, _GPT2),
    *(_EUROBERT, _ROBERTA, _XLM_R, _BERT),
)
FAMILIES = {family.model_type: family for family in _FAMILIES}
