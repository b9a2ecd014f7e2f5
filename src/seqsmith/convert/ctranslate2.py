"""A CTranslate2 folder, in both directions. Our settings and vocabulary are kept in it too."""

import hashlib
import math
import struct
import sys
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from seqsmith.config import ModelSettings, Role, everything, select
from seqsmith.config.loading import read_yaml, yaml_text
from seqsmith.config.schema import Quantization
from seqsmith.convert.portable import PortableModel, imported_settings
from seqsmith.convert.weight_map import Rename, Tensors, WeightMap
from seqsmith.inference.ctranslate2 import ctranslate2_engine
from seqsmith.inference.model import TrainedModel
from seqsmith.inference.translate import Engine
from seqsmith.model.layers import RELATIVE_DISTANCE
from seqsmith.tasks.languages import Languages
from seqsmith.utils import UserError, log
from seqsmith.utils.files import atomic_folder, file_lock, is_intact, os_errors, verify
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


def _weight_map(config: ModelSettings) -> WeightMap:
    sandwich: list[Rename] = [
        (r"self_attention\.norm", "input_layer_norm"),
        (r"self_attention\.output_norm", "post_attention_layer_norm"),
        (r"cross_attention\.norm", "external_pre_encoder_attention_layer_norm"),
        (r"cross_attention\.output_norm", "external_post_encoder_attention_layer_norm"),
        (r"feed_forward\.norm", "pre_feedforward_layer_norm"),
        (r"feed_forward\.output_norm", "post_feedforward_layer_norm"),
    ]
    names: list[Rename] = [
        ("^embedding", "encoder.embeddings_0.weight" if config.stacks == "encoder" else "decoder.embeddings.weight"),
        ("^source_embedding", "encoder.embeddings_0.weight"),
        ("^output_embedding", "decoder.projection.weight"),
        ("^output_bias", "decoder.projection.bias"),
        ("position_embedding", "position_encodings.encodings"),
        ("relative_positions", "layer_0.self_attention.relative_attention_bias"),
        (r"blocks\.", "layer_"),
        (r"(q|k)[a-z]+_norm\.weight", r"\1_norm.gamma"),
        (r"norm\.weight", "norm.gamma"),
        (r"norm\.bias", "norm.beta"),
        *(sandwich if config.norm_place == "sandwich" else []),
        ("embedding_norm", "layernorm_embedding"),
        (r"\.norm\.", ".layer_norm."),
        (r"self_attention\.(query|key|value)", "self_attention.linear_0"),
        (r"self_attention\.output", "self_attention.linear_1"),
        (r"cross_attention\.query", "attention.linear_0"),
        (r"cross_attention\.(key|value)", "attention.linear_1"),
        (r"cross_attention\.output", "attention.linear_2"),
        ("cross_attention", "attention"),
        (r"feed_forward\.up", "ffn.linear_0_noact" if config.gated else "ffn.linear_0"),
        (r"feed_forward\.gate", "ffn.linear_0"),
        (r"feed_forward\.output", "ffn.linear_1"),
        ("feed_forward", "ffn"),
        (r"\.", "/"),
    ]
    return WeightMap(names)


def _set_attention_options(stack: Any, model: PortableModel, name: str) -> None:
    config = model.architecture
    for layer in stack.layer:
        attention = layer.self_attention
        if config.unscaled_attention:
            getattr(layer, "attention", attention).queries_scale = attention.queries_scale = 1.0
        if config.positions == "relative":  # Each layer has the table, and the file holds it once.
            attention.relative_attention_bias = model.weights[f"{name}.relative_positions"].numpy()
            attention.relative_attention_max_distance = np.int32(RELATIVE_DISTANCE)
        if config.rope_scaling:
            attention.rotary_low_freq_factor, attention.rotary_high_freq_factor = config.rope_scaling[1:3]


def _spec(model: PortableModel) -> Any:
    specs, config, sandwich = library().specs, model.architecture, model.architecture.norm_place == "sandwich"
    options = {
        "num_heads": config.heads,
        "num_heads_kv": config.kv_heads,
        "pre_norm": config.norm_place != "post",
        "pre_post_layer_norm": sandwich,
        "activation": specs.Activation[_ACTIVATIONS[config.activation]],
        "layernorm_embedding": config.embedding_norm,
        "ffn_glu": config.gated,
        "rms_norm": config.norm == "rms",
        "head_dim": config.head_size,
        "qk_norm": config.qk_norm,
        "relative_attention_bias": config.positions == "relative",
    }
    if config.positions == "rotary":
        options |= {"rotary_dim": 0, "rotary_interleave": False, "rotary_base": config.rope_base or 10_000}
    if config.rope_scaling:
        options["rotary_scaling_type"] = specs.attention_spec.RotaryScalingType.Llama3
        options["rotary_scaling_factor"], *_, options["original_max_position_embeddings"] = config.rope_scaling
    stacks = [specs.TransformerEncoderSpec(config.layers, **options)] if "encoder" in model.stacks else []
    if "decoder" in model.stacks:
        options |= {
            "with_encoder_attention": bool(stacks),
            "external_pre_post_encoder_layers": sandwich and bool(stacks),
        }
        stacks.append(specs.TransformerDecoderSpec(config.decoder_layers or config.layers, **options))
        stacks[-1].start_from_zero_embedding = bool(config.zero_start)
    for name, stack in zip(model.stacks, stacks, strict=True):
        stack.scale_embeddings = config.scale_embeddings
        _set_attention_options(stack, model, name)
    if config.scale_output:
        stacks[-1].scale_outputs = config.width**-0.5
    kinds = {"encoder": specs.TransformerEncoderModelSpec, "decoder": specs.TransformerDecoderModelSpec}
    spec, vocab = kinds.get(config.stacks, specs.TransformerSpec)(*stacks), model.vocab
    file, unknown = spec.config, vocab.eos if vocab.unk is None else vocab.unk
    file.bos_token, file.eos_token, file.unk_token = map(vocab.piece, (vocab.bos, vocab.eos, unknown))
    file.layer_norm_epsilon = config.norm_eps
    if len(stacks) == 2:
        by_tag = Languages(config, vocab).starts_decoder  # Without a start token, CTranslate2 takes the prefix's first.
        file.decoder_start_token = None if by_tag else vocab.piece(model.format.target_prefix[0])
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
    lacking = ["kv_heads", "rope_scaling"] if "encoder" in model.stacks else ["zero_start"]
    if misfits := model.misfits(fixed | dict.fromkeys(lacking)):
        raise UserError(f"CTranslate2 cannot hold this model: {'; '.join(misfits)}")
    model.untie()
    weights, spec = {name: model.weights[name] for name in model.shapes()}, _spec(model)
    body = {name: weight for name, weight in weights.items() if not _is_head(name, model)}
    for name, tensor in _weight_map(model.architecture).to_theirs(body).items():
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
    """Return the settings that the folder keeps. None of them names a file or a command."""
    return select(settings, Role.EXPORTED) | {name: settings[name] for name in settings if name.startswith("model.")}


def _number(file: IO[bytes], code: str) -> int:
    return struct.unpack(code, file.read(struct.calcsize(code)))[0]


def _text(file: IO[bytes]) -> str:
    return file.read(_number(file, "<H"))[:-1].decode()


def _variables(path: Path) -> Tensors:
    """Read model.bin, which has a header, the variables, and then aliases for some of them."""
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
    verify(folder, skip=("README.md",))  # The model card is there to be edited.
    model = PortableModel(imported_settings(_own(read_yaml(folder / SETTINGS))), load_vocabulary(folder), {})
    try:
        variables = _variables(folder / "model.bin")
    except (struct.error, ValueError, LookupError, RuntimeError) as error:
        raise UserError(f"model.bin cannot be read: {error}") from None
    shapes = {name: size for name, size in model.shapes().items() if not _is_head(name, model)}
    model.weights = _weight_map(model.architecture).to_ours(variables, shapes, ignored=".")
    model.weights |= load_file(folder / _HEAD) if model.architecture.stacks == "encoder" else {}
    model.tie_equal()
    model.recognise_sinusoids()
    return model


def _converted(model: PortableModel) -> Path:
    """Return the model's folder in the user's cache, and convert the model if it is not there yet."""
    from platformdirs import user_cache_path

    versions = version("seqsmith"), library().__version__
    key = hashlib.sha256(repr((versions, model.architecture, model.settings.max_length)).encode())
    for content in (model.vocab.data, *(weight.contiguous().numpy() for _, weight in sorted(model.weights.items()))):
        key.update(content)
    cache = user_cache_path("seqsmith", appauthor=False) / "ctranslate2"
    folder = cache / key.hexdigest()[:32]
    with os_errors("write", cache):
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with file_lock(cache / "lock"):
        if not is_intact(folder):
            log.info(f"Converting the model for CTranslate2, once, into {folder}.")
            with atomic_folder(folder) as partial:
                write_model(model, partial, None)
    return folder


def _translator(folder: Path, device: torch.device, compute_type: str, piece: str) -> Any:
    if compute_type not in library().get_supported_compute_types(device.type):
        raise UserError(f"CTranslate2 cannot compute in {compute_type} on this {device.type}")
    threads = {"inter_threads": torch.get_num_threads(), "intra_threads": 1} if device.type == "cpu" else {}
    options = {"device_index": device.index or 0, "compute_type": compute_type, **threads}
    translator = library().Translator(str(folder), device.type, **options)
    if device.type != "cpu":  # CTranslate2 looks for cuBLAS only at its first product, so a token is translated now.
        translator.translate_batch([[piece]], beam_size=1, max_decoding_length=1)
    return translator


def engine_for(model: PortableModel, ours: TrainedModel, compute_type: str | None, may_move: bool) -> Engine:
    """Return an engine on the device of `ours`. With `may_move`, it uses the CPU if it cannot use that device."""
    config, device, folder = model.architecture, ours.transformer.device, _converted(model)
    usual = "float32" if device.type == "cpu" else str(ours.transformer.dtype).removeprefix("torch.")
    piece = model.vocab.source.pieces[0]
    try:
        translator = _translator(folder, device, compute_type or usual, piece)
    except (RuntimeError, ValueError) as error:
        if device.type == "cpu":
            raise
        advice = "To translate on that device, give --engine torch."
        if "libcublas.so.12" in str(error) or "cublas64_12.dll" in str(error):
            variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
            advice = f"Install nvidia-cublas-cu12 and add that library's folder to {variable}, or give --engine torch."
        if not may_move:
            raise UserError(f"CTranslate2 cannot use {device}: {error}. {advice}") from None
        log.warning(f"CTranslate2 runs on the CPU, because it cannot use {device}: {error}. {advice}")
        translator = _translator(folder, torch.device("cpu"), compute_type or "float32", piece)
    room = sys.maxsize if config.positions in ("rotary", "relative") else config.max_positions or model.table_length
    return ctranslate2_engine(translator, ours.task, room, ours.transformer)
