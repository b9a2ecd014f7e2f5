"""The stock classes that we read and write: what each dictates, its options, and its names for our weights."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seqsmith.config.schema import TaskName
from seqsmith.convert.weight_map import Rename, WeightMap


class Option(NamedTuple):
    theirs: str
    ours: str  # a model setting, or head_size, or longest: the most tokens that it has been trained on
    default: Any  # what transformers assumes where it is absent


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    task: TaskName  # unless the folder says otherwise
    fixed: dict[str, Any]
    options: list[Option]
    weights: WeightMap
    shared: str  # the name under which a tied embedding is saved
    tied: bool = True  # by default
    prefix: str = "model."  # which the weights of a class without a head lack
    tables_apart: bool = False  # the encoder's table is saved by itself, and is the decoder's only if tied
    own_sinusoids: bool = False  # it computes a position table that the folder lacks
    zero_padding: bool = False  # its decoder starts from a padding row of zeros
    start_token: int | None = None  # of its decoder, by default
    padding_token: int | None = None  # the only id that it can have
    segments: bool = False  # it adds a segment's embedding to each token's
    names_mask: bool = False  # its config gives the mask token
    only_activation: str | None = None
    # Their options that we have nothing like, each with its default and the only value that we can take.
    unsupported: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def segment_table(self) -> str:
        return f"{self.prefix}embeddings.token_type_embeddings.weight"

    @property
    def untied_bias(self) -> str:
        return self.weights.name("output_embedding").replace("weight", "bias")

    @property
    def counted_offset(self) -> int:
        """The rows before the first position, where max_position_embeddings includes them."""
        return 0 if self.padding_token is None else self.weights.first_position


_PLAIN = dict.fromkeys(("embedding_norm", "output_transform", "output_bias", "zero_start"), False)
_CLASSIC = _PLAIN | {"gated": False, "norm": "layer", "bias": True, "positions": "learned", "kv_heads": None}
_MODERN = _PLAIN | {"gated": True, "norm": "rms", "bias": False, "positions": "rotary"}


def _modern_options(stack: str, activation: Option, eps: float, base: float, sizes: tuple[int, ...]) -> list[Option]:
    options = [
        *map(Option, ("hidden_size", "intermediate_size", "num_attention_heads"), ("width", "ffn", "heads"), sizes),
        Option("num_hidden_layers", "decoder_layers" if stack == "decoder." else "layers", sizes[3]),
        Option("num_key_value_heads", "kv_heads", None),
        Option("head_dim", "head_size", None),
        Option("max_position_embeddings", "longest", 2048),
        Option("rms_norm_eps", "norm_eps", eps),
        Option("rope_theta", "rope_base", base),
        Option("attention_dropout", "attention_dropout", 0.0),
        activation,
    ]
    return [option._replace(theirs=stack + option.theirs) for option in options]


def _gemma_options(stack: str = "") -> list[Option]:
    activation = Option("hidden_activation", "activation", "gelu_pytorch_tanh")
    scalar = Option(f"{stack}query_pre_attn_scalar", "head_size", 256)
    return [*_modern_options(stack, activation, 1e-6, 10_000, (2304, 9216, 8, 26)), scalar]


def _gemma_limits(stack: str = "") -> dict[str, tuple[Any, Any]]:
    limits = {"attn_logit_softcapping": (50.0, None), "final_logit_softcapping": (30.0, None)}
    return {
        stack + name: pair
        for name, pair in (limits | _NO_EXTRAS | {"layer_types": ("sliding_attention", "full_attention")}).items()
    }


_NO_EXTRAS: dict[str, tuple[Any, Any]] = {"attention_bias": (False, False), "rope_type": ("default", "default")}
_MODERN_NAMES: list[Rename] = [
    ("blocks", "layers"),
    (r"(self|cross)_attention", r"\1_attn"),
    (r"(\w+_attn|feed_forward)\.norm", r"pre_\1_layernorm"),
    (r"(\w+_attn|feed_forward)\.output_norm", r"post_\1_layernorm"),
    ("_feed_forward_", "_feedforward_"),
    (r"feed_forward\.output", "mlp.down_proj"),
    (r"feed_forward\.(up|gate)", r"mlp.\1_proj"),
    (r"attn\.(q|k|v|o)[a-z]+", r"attn.\1_proj"),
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
_LLAMA_WEIGHTS = WeightMap([*_ONE_STACK, ("pre_feedforward", "post_attention")])
_SILU = Option("hidden_act", "activation", "silu")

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


def _bart_like(
    name: str, class_name: str, task: TaskName, first_position: int, fixed: dict[str, Any], **facts: Any
) -> Family:
    options = [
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
    ]
    return Family(
        name,
        class_name,
        task,
        _CLASSIC | {"stacks": "encoder-decoder", "norm_eps": 1e-5, "output_bias": True} | fixed,
        options,
        WeightMap(_BART_NAMES, as_row="output_bias", first_position=first_position),
        "model.shared.weight",
        unsupported={"encoder_layerdrop": (0, 0), "decoder_layerdrop": (0, 0)}
        | ({"share_encoder_decoder_embeddings": (True, True)} if name == "marian" else {}),
        **facts,
    )


def _bert_like(name: str, class_name: str, first_position: int, head: list[Rename], **facts: Any) -> Family:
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
    ]
    parts = dict.fromkeys(("embedding_norm", "output_transform", "output_bias"), True)
    return Family(
        name,
        class_name,
        "mlm",
        _CLASSIC | parts | {"stacks": "encoder", "norm_place": "post", "scale_embeddings": False},
        options,
        WeightMap(names + head, first_position=first_position),
        f"{name}.embeddings.word_embeddings.weight",
        prefix=f"{name}.",
        unsupported={"position_embedding_type": ("absolute", "absolute"), "is_decoder": (False, False)},
        segments=True,
        **facts,
    )


_FAMILIES = (
    Family(
        "t5gemma",
        "T5GemmaForConditionalGeneration",
        "translation",
        _MODERN | {"stacks": "encoder-decoder", "norm_place": "sandwich", "scale_embeddings": True},
        _gemma_options("encoder.") + _gemma_options("decoder.") + [Option("dropout_rate", "dropout", 0.0)],
        WeightMap([*_MODERN_NAMES, *_TWO_STACKS, ("^output_embedding", "lm_head.out_proj.weight")], less_one="norm"),
        "model.decoder.embed_tokens.weight",
        tables_apart=True,
        unsupported=_gemma_limits("encoder.") | _gemma_limits("decoder."),
    ),
    _bart_like(
        "marian", "MarianMTModel", "translation", 0, {"norm_place": "post"}, own_sinusoids=True, zero_padding=True
    ),
    _bart_like(
        "pegasus", "PegasusForConditionalGeneration", "translation", 0, {"norm_place": "pre"}, own_sinusoids=True
    ),
    _bart_like(
        "bart",
        "BartForConditionalGeneration",
        "denoising",
        2,
        {"norm_place": "post", "embedding_norm": True},
        start_token=2,
    ),
    Family(
        "gemma2",
        "Gemma2ForCausalLM",
        "lm",
        _MODERN | {"stacks": "decoder", "norm_place": "sandwich", "scale_embeddings": True},
        _gemma_options(),
        WeightMap([*_ONE_STACK, ("post_self_attn", "post_attention")], less_one="norm"),
        "model.embed_tokens.weight",
        unsupported=_gemma_limits(),
    ),
    Family(
        "llama",
        "LlamaForCausalLM",
        "lm",
        _MODERN | {"stacks": "decoder", "norm_place": "pre", "scale_embeddings": False},
        _modern_options("", _SILU, 1e-6, 10_000, (4096, 11_008, 32, 32)),
        _LLAMA_WEIGHTS,
        "model.embed_tokens.weight",
        tied=False,
        unsupported=_NO_EXTRAS | {"mlp_bias": (False, False)},
    ),
    Family(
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
        WeightMap(
            [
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
            ],
            transposed="blocks",
        ),
        "transformer.wte.weight",
        prefix="transformer.",
        unsupported={"scale_attn_weights": (True, True)}
        | dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), (False, False)),
    ),
    Family(
        "eurobert",
        "EuroBertForMaskedLM",
        "mlm",
        _MODERN | {"stacks": "encoder", "norm_place": "pre", "scale_embeddings": False},
        _modern_options("", _SILU, 1e-5, 10_000, (768, 3072, 12, 12)),
        _LLAMA_WEIGHTS,
        "model.embed_tokens.weight",
        names_mask=True,
        tied=False,
        unsupported=_NO_EXTRAS | {"mlp_bias": (False, False)},
    ),
    _bert_like(
        "roberta",
        "RobertaForMaskedLM",
        2,
        [
            ("^output_transform.norm", "lm_head.layer_norm"),
            ("^output_transform", "lm_head"),
            ("^output_bias", "lm_head.bias"),
            ("^output_embedding", "lm_head.decoder.weight"),
        ],
        padding_token=1,
        only_activation="gelu",
    ),
    _bert_like(
        "bert",
        "BertForMaskedLM",
        0,
        [
            ("^output_transform.norm", "cls.predictions.transform.LayerNorm"),
            ("^output_transform", "cls.predictions.transform"),
            ("^output_bias", "cls.predictions.bias"),
            ("^output_embedding", "cls.predictions.decoder.weight"),
        ],
    ),
)
FAMILIES = {family.model_type: family for family in _FAMILIES}
