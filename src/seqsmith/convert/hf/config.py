"""Converts a config.json to our model settings, and back."""

import json
from pathlib import Path
from typing import Any

from seqsmith.config import Flat, ModelSettings, build, given
from seqsmith.convert.hf.families import FAMILIES, Family
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small

Config = dict[str, Any]

NOTICES = ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]  # the files that must go with every copy of a model
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "gelu_pytorch_tanh": "gelu-tanh"}
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}
_ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def read_json(path: Path) -> Config:
    try:
        content = json.loads(read_small(path, "a model's JSON file", megabytes=64))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object")
    return content


def optional_json(path: Path) -> Config:
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: Config) -> None:
    path.write_bytes(json.dumps(content, indent=1).encode())


def tokenizer_options(folder: Path) -> Config:
    """Return the options of a folder's tokenizer, which older folders spread over two files."""
    tokens, options = (optional_json(folder / f"{name}.json") for name in ("special_tokens_map", "tokenizer_config"))
    return options | tokens | {name: value for name, value in options.items() if value is not None}


def family_of(config: Config) -> Family:
    if not isinstance(kind := config.get("model_type"), str) or kind not in FAMILIES:
        raise UserError(f"the model_type is {kind}, and those that are supported are {', '.join(sorted(FAMILIES))}")
    return FAMILIES[kind]


def _flattened(config: Config) -> Config:
    """Return the config with its nested options on top. Each release of transformers has nested them in another way."""
    flat = dict(config)
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := config.get(name), dict):
            flat |= rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    if isinstance(kinds := flat.get("layer_types"), list):
        flat["layer_types"] = max(kinds, default=None)
    if (kind := config.get("model_type")) in ("t5", "mt5"):  # These derive three options from two older ones.
        layer = str(config.get("feed_forward_proj", "relu" if kind == "t5" else "gated-gelu"))
        activation = "gelu_new" if layer == "gated-gelu" else layer.removeprefix("gated-")
        scaled = kind == "t5" and config.get("tie_word_embeddings") is not False
        derived = {"is_gated_act": layer.startswith("gated-"), "dense_act_fn": activation}
        flat = derived | {"scale_decoder_outputs": scaled} | flat
    for stack in ("encoder", "decoder"):
        if isinstance(config.get(stack), dict):
            flat |= {f"{stack}.{name}": value for name, value in _flattened(config[stack]).items()}
    return flat


def to_settings(config: Config, family: Family) -> Flat:
    flat, model, givers = _flattened(config), dict(family.fixed), dict[str, str]()
    if flat.get("rope_type") == "llama3" and "rope_scaling" not in family.fixed:
        model["rope_scaling"], flat["rope_type"] = [flat.get(name) for name in _ROPE_SCALING], "default"
    for name, (default, only) in family.unsupported.items():
        if flat.get(name, default) != only:
            raise UserError(f"{name} is {flat.get(name, default)}, and only {only} is supported here")
    for theirs, ours, default in family.options:
        value = flat.get(theirs, default)
        if not isinstance(value, str if ours == "activation" else int | float | None):
            raise UserError(f"{theirs} cannot be {value!r:.40}")
        if value is not None and givers.setdefault(ours, theirs) == theirs:
            model[ours] = value
        elif value not in (None, model.get(ours)) and "dropout" not in ours:
            raise UserError(f"{theirs} is {value}, and only the same as {givers[ours]} is supported here")
    if not (activation := _ACTIVATIONS.get(_SYNONYMS.get(model["activation"], model["activation"]))):
        raise UserError(f"{givers['activation']} is {model['activation']}, which is not supported here")
    if missing := {"width", "heads", "layers"} - model.keys():
        raise UserError(f"it does not give the {min(missing)}")
    if (model.get("head_size") or 0) * model["heads"] == model["width"]:
        del model["head_size"]
    pad = config.get("pad_token_id", family.padding_token)
    for name, only, value in (
        ("pad_token_id", family.padding_token, pad),
        ("hidden_act", family.only_activation, activation),
    ):
        if only not in (None, value):
            raise UserError(f"{name} is {value}, and only {only} is supported here")
    if family.counted_offset:
        model["max_positions"] -= family.counted_offset
    model["activation"] = activation
    model.setdefault("ffn", 4 * model["width"])
    for name, usual in (("decoder_layers", model["layers"]), ("kv_heads", model["heads"]), ("rope_base", 10_000)):
        model[name] = None if model.get(name) == usual else model.get(name)
    chosen = {f"model.{name}": value for name, value in model.items() if value is not None}
    if limit := {"decoder": 1024, "encoder": 512}.get(model["stacks"]):  # the length of training examples
        chosen["max_length"] = min(model.get("context_length") or model.get("max_positions", limit), limit)
    return given(build(chosen))


def from_settings(model: ModelSettings, family: Family, context_length: int) -> Config:
    own: Config = model.model_dump() | {
        "activation": next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == model.activation),
        "decoder_layers": model.decoder_layers or model.layers,
        "kv_heads": model.kv_heads or model.heads,
        "rope_base": model.rope_base or 10_000.0,
        "head_size": model.head_width,
        "context_length": context_length,
    }
    if family.counted_offset:
        own["max_positions"] += family.counted_offset
    flat = {theirs: own[ours] for theirs, ours, _ in family.options}
    flat |= {name: only for name, (default, only) in family.unsupported.items() if default != only}
    if model.rope_scaling:
        *factors, context = model.rope_scaling
        flat["rope_scaling"] = {"rope_type": "llama3"} | dict(zip(_ROPE_SCALING, [*factors, int(context)], strict=True))
    if "is_gated_act" in flat:
        activation = "gelu" if own["activation"] == "gelu_pytorch_tanh" and model.gated else own["activation"]
        flat["feed_forward_proj"] = f"gated-{activation}" if model.gated else activation
    config: Config = {"model_type": family.model_type, "architectures": [family.class_name]}
    for name, value in flat.items():
        stack, _, leaf = name.rpartition(".")
        if leaf == "layer_types":
            value = [value] * flat[name.replace(leaf, "num_hidden_layers")]
        (config.setdefault(stack, {}) if stack else config)[leaf] = value
    return config


def bart_settings(path: Path) -> Flat:
    """Return the architecture that a BartConfig describes. The size and the special ids come from the vocabulary."""
    config = read_json(path)
    if "d_model" not in config or config.get("model_type", "bart") != "bart":
        raise UserError(f"{path} is not a BartConfig")
    try:
        own = {"preset": "bart-base", "model.output_bias": False, "model.init_std": config.get("init_std", 0.02)}
        own["model.tied"] = "all" if config.get("tie_word_embeddings", True) else "none"
        return given(build(to_settings(config, FAMILIES["bart"]) | own))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
