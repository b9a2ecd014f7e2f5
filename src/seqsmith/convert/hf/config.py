"""Converts a config.json to our model settings, and back."""

import json
from pathlib import Path
from typing import Any

from seqsmith.config import Flat, Settings, build, given
from seqsmith.convert.hf.families import FAMILIES, Family
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small

Config = dict[str, Any]

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "gelu_pytorch_tanh": "gelu-tanh"}
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}


def read_json(path: Path) -> Config:
    try:
        content = json.loads(read_small(path, "a model's JSON file", megabytes=64))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object")
    return content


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
    for stack in ("encoder", "decoder"):
        if isinstance(config.get(stack), dict):
            flat |= {f"{stack}.{name}": value for name, value in _flattened(config[stack]).items()}
    return flat


def to_settings(config: Config, family: Family) -> Flat:
    flat, model, givers = _flattened(config), dict(family.fixed), dict[str, str]()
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
    head_size, longest = model.pop("head_size", None), model.pop("longest", None)
    if head_size is not None and head_size * model["heads"] != model["width"]:
        raise UserError(f"{givers['head_size']} is {head_size}, and only the width over the heads is supported here")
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
    if limit := {"decoder": 1024, "encoder": 512}.get(model["stacks"]):
        chosen["max_length"] = min(longest or model["max_positions"], limit)
    return given(build(chosen))


def from_settings(settings: Settings, family: Family) -> Config:
    model = settings.model
    own: Config = model.model_dump() | {
        "activation": next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == model.activation),
        "decoder_layers": model.decoder_layers or model.layers,
        "kv_heads": model.kv_heads or model.heads,
        "rope_base": model.rope_base or 10_000.0,
        "head_size": model.width // model.heads,
        "longest": max(1024, 2 * settings.max_length),
    }
    if family.counted_offset:
        own["max_positions"] += family.counted_offset
    flat = {theirs: own[ours] for theirs, ours, _ in family.options}
    flat |= {name: only for name, (default, only) in family.unsupported.items() if default != only}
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
