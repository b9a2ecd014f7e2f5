"""A CTranslate2 folder, in both directions. Our settings and vocabulary are kept in it too."""

import math
import struct
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file, save_file

from seqsmith.config import ModelSettings, everything, read_yaml
from seqsmith.config.loading import yaml_text
from seqsmith.config.schema import Quantization
from seqsmith.convert.portable import PortableModel, imported_settings, usage
from seqsmith.convert.weight_map import Rename, Tensors, WeightMap
from seqsmith.utils import UserError
from seqsmith.utils.files import verify
from seqsmith.vocab import load_vocabulary

SETTINGS = "seqsmith.yaml"
_HEAD = "head.safetensors"  # a masked language model's output layers, which CTranslate2 has no place for
_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu-tanh": "GELUTanh", "swish": "SWISH"}
_TYPES = (torch.float32, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16)  # by their number


def library() -> Any:
    try:
        import ctranslate2
    except ImportError:
        raise UserError("this needs CTranslate2: install seqsmith with its extra [ctranslate2]") from None
    return ctranslate2


def _weight_map(shape: ModelSettings) -> WeightMap:
    sandwich: list[Rename] = [
        (r"self_attention\.norm", "input_layer_norm"),
        (r"self_attention\.output_norm", "post_attention_layer_norm"),
        (r"cross_attention\.norm", "external_pre_encoder_attention_layer_norm"),
        (r"cross_attention\.output_norm", "external_post_encoder_attention_layer_norm"),
        (r"feed_forward\.norm", "pre_feedforward_layer_norm"),
        (r"feed_forward\.output_norm", "post_feedforward_layer_norm"),
    ]
    names: list[Rename] = [
        ("^embedding", "encoder.embeddings_0.weight" if shape.stacks == "encoder" else "decoder.embeddings.weight"),
        ("^source_embedding", "encoder.embeddings_0.weight"),
        ("^output_embedding", "decoder.projection.weight"),
        ("^output_bias", "decoder.projection.bias"),
        ("position_embedding", "position_encodings.encodings"),
        (r"blocks\.", "layer_"),
        (r"norm\.weight", "norm.gamma"),
        (r"norm\.bias", "norm.beta"),
        *(sandwich if shape.norm_place == "sandwich" else []),
        ("embedding_norm", "layernorm_embedding"),
        (r"\.norm\.", ".layer_norm."),
        (r"self_attention\.(query|key|value)", "self_attention.linear_0"),
        (r"self_attention\.output", "self_attention.linear_1"),
        (r"cross_attention\.query", "attention.linear_0"),
        (r"cross_attention\.(key|value)", "attention.linear_1"),
        (r"cross_attention\.output", "attention.linear_2"),
        ("cross_attention", "attention"),
        (r"feed_forward\.up", "ffn.linear_0_noact" if shape.gated else "ffn.linear_0"),
        (r"feed_forward\.gate", "ffn.linear_0"),
        (r"feed_forward\.output", "ffn.linear_1"),
        ("feed_forward", "ffn"),
        (r"\.", "/"),
    ]
    return WeightMap(names)


def _spec(model: PortableModel) -> Any:
    specs, shape, sandwich = library().specs, model.architecture, model.architecture.norm_place == "sandwich"
    options = {
        "num_heads": shape.heads,
        "num_heads_kv": shape.kv_heads,
        "pre_norm": shape.norm_place != "post",
        "pre_post_layer_norm": sandwich,
        "activation": specs.Activation[_ACTIVATIONS[shape.activation]],
        "layernorm_embedding": shape.embedding_norm,
        "ffn_glu": shape.gated,
        "rms_norm": shape.norm == "rms",
    }
    if shape.positions == "rotary":
        options |= {"rotary_dim": 0, "rotary_interleave": False, "rotary_base": shape.rope_base or 10_000}
    stacks = [specs.TransformerEncoderSpec(shape.layers, **options)] if "encoder" in model.stacks else []
    if "decoder" in model.stacks:
        options |= {
            "with_encoder_attention": bool(stacks),
            "external_pre_post_encoder_layers": sandwich and bool(stacks),
        }
        stacks.append(specs.TransformerDecoderSpec(shape.decoder_layers or shape.layers, **options))
        stacks[-1].start_from_zero_embedding = bool(shape.zero_start)
    for stack in stacks:
        stack.scale_embeddings = shape.scale_embeddings
    kinds = {"encoder": specs.TransformerEncoderModelSpec, "decoder": specs.TransformerDecoderModelSpec}
    spec, vocab = kinds.get(shape.stacks, specs.TransformerSpec)(*stacks), model.vocab
    config, unknown = spec.config, vocab.eos if vocab.unk is None else vocab.unk
    config.bos_token, config.eos_token, config.unk_token = map(vocab.piece, (vocab.bos, vocab.eos, unknown))
    config.layer_norm_epsilon = shape.norm_eps
    if len(stacks) == 2:
        config.decoder_start_token = config.eos_token if shape.eos_start else config.bos_token
        spec.register_source_vocabulary(vocab.source.pieces)
        spec.register_target_vocabulary(vocab.pieces)
    else:
        spec.register_vocabulary(vocab.pieces)
    return spec


def _is_head(name: str, model: PortableModel) -> bool:
    return model.architecture.stacks == "encoder" and name.startswith("output_")


def write_model(original: PortableModel, folder: Path, quantization: Quantization | None) -> None:
    model = original.copy()
    model.tabulate_positions()
    if len(model.stacks) == 1:
        model.start_from_bos()
    fixed = {"output_transform": False} if "decoder" in model.stacks else {}
    model.require(fixed | ({"kv_heads": None} if "encoder" in model.stacks else {"zero_start": False}), "CTranslate2")
    model.untie()
    weights, spec = {name: model.weights[name] for name in model.shapes()}, _spec(model)
    body = {name: weight for name, weight in weights.items() if not _is_head(name, model)}
    for name, tensor in _weight_map(model.architecture).theirs(body).items():
        *path, leaf = name.split("/")
        owner = spec
        for step in path:
            key, _, index = step.rpartition("_")
            owner = getattr(owner, step) if hasattr(owner, step) else getattr(owner, key)[int(index)]
        setattr(owner, leaf, tensor.numpy())
    spec.validate()
    spec.optimize(quantization=quantization)
    spec.save(str(folder))
    if head := {name: weight.clone() for name, weight in weights.items() if name not in body}:
        save_file(head, folder / _HEAD)
    (folder / SETTINGS).write_bytes(yaml_text(_own(everything(model.settings))).encode())
    (folder / model.vocab.filename).write_bytes(model.vocab.data)


def _own(settings: dict[str, Any]) -> dict[str, Any]:
    return usage(settings) | {name: value for name, value in settings.items() if name.startswith("model.")}


def _number(file: IO[bytes], code: str) -> int:
    return struct.unpack(code, file.read(struct.calcsize(code)))[0]


def _text(file: IO[bytes]) -> str:
    return file.read(_number(file, "<H"))[:-1].decode()


def _variables(path: Path) -> Tensors:
    """model.bin is a header, the variables, and then names that stand for other names."""
    variables: Tensors = {}
    with path.open("rb") as file:
        _number(file, "<I"), _text(file), _number(file, "<I")
        for _ in range(_number(file, "<I")):
            name, size = _text(file), [_number(file, "<I") for _ in range(_number(file, "B"))]
            dtype, count = _TYPES[_number(file, "B")], _number(file, "<I")
            if count != math.prod(size) * dtype.itemsize or count > path.stat().st_size:
                raise ValueError(f"{name} has the wrong length")
            variables[name] = torch.frombuffer(bytearray(file.read(count)), dtype=dtype).view(size)
        for name in [name.removesuffix("_scale") for name in variables if name.endswith("/weight_scale")]:
            variables[name] = variables[name] / variables[f"{name}_scale"][..., None]
        for _ in range(_number(file, "<I")):
            alias, name = _text(file), _text(file)
            variables[alias] = variables[name]
    return variables


def read_model(folder: Path) -> PortableModel:
    if not (folder / SETTINGS).exists():
        raise UserError("of CTranslate2 folders, only those that seqsmith exported can be opened")
    verify(folder)
    model = PortableModel(imported_settings(_own(read_yaml(folder / SETTINGS))), load_vocabulary(folder), {})
    try:
        variables = _variables(folder / "model.bin")
    except (struct.error, ValueError, LookupError, RuntimeError) as error:
        raise UserError(f"model.bin cannot be read: {error}") from None
    shapes = {name: size for name, size in model.shapes().items() if not _is_head(name, model)}
    model.weights = _weight_map(model.architecture).ours(variables, shapes, ignored=".")
    model.weights |= load_file(folder / _HEAD) if model.architecture.stacks == "encoder" else {}
    model.tie_equal()
    model.recognise_sinusoids()
    return model
