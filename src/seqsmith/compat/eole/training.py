"""Turns the model and the training of an Eole or OpenNMT-py file into our settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from seqsmith.compat.eole.config import Config
from seqsmith.compat.eole.data import Data
from seqsmith.compat.flags import Flags, encoding, parse_flags
from seqsmith.compat.runs import (
    CompatCallback,
    as_begun,
    common_settings,
    decay_of_all_weights,
    gpus,
    link,
    resumes,
    stored_settings,
)
from seqsmith.config import Flat, Settings, build, flatten
from seqsmith.convert.loading import open_model
from seqsmith.training.callbacks import Callback, Run
from seqsmith.training.run import run_request
from seqsmith.utils import UserError, log
from seqsmith.utils.files import link_target

_ACTIVATIONS = {
    "relu": ("relu", False),
    "gelu": ("gelu", False),
    "silu": ("swish", False),
    "gated-gelu": ("gelu", True),
    "gated-silu": ("swish", True),
}
_POSITIONS = {
    "SinusoidalInterleaved": "sinusoidal-interleaved",
    "SinusoidalConcat": "sinusoidal-marian",
    "Learned": "learned",
    "Rotary": "rotary",
}
_NORMS = {"standard": "layer", "standardFP32": "layer", "rms": "rms"}
# The last four differ from the first two only in how they are computed or stored.
_OPTIMIZERS = {"adam": "adam", "adamw": "adamw", "fusedadam": "adam"}
_OPTIMIZERS |= dict.fromkeys(("adamw8bit", "pagedadamw8bit", "pagedadamw32bit"), "adamw")
_METRICS = {"BLEU": "bleu", "BLEU_zh": "bleu", "CHRF": "chrf"}
_RESETS = {"none": [], "states": ["optimizer"], "keep_states": ["schedule"], "all": ["optimizer", "schedule"]}


def _positions(config: Config, named: str) -> str:
    """Return our kind of positions. `named` is Eole's. OpenNMT-py says it with two more keys."""
    relative = config.get("model.max_relative_positions", 0)
    if relative == -1:
        return "rotary"
    if relative:
        config.reject("model.max_relative_positions", "it is not supported here, except as -1 for rotary positions")
    elif config.is_opennmt and not config.get("position_encoding", False):
        config.reject("position_encoding", "it must be true, because a model without positions is not supported here")
    return config.meaning("model.embeddings.position_encoding_type", named, _POSITIONS)


def _architecture(config: Config, paired: bool) -> Flat:
    def each(name: str, like: Any) -> list[Any]:
        """Return the values of a key that may be given for the whole model or for each stack."""
        common = config.get(f"model.{name}", like)
        stacks = ("encoder", "decoder") if paired else ("decoder",)
        return [config.get(f"model.{stack}.{name}", like if common is None else common) for stack in stacks]

    def both(name: str, like: Any) -> Any:
        if len(set(values := each(name, like))) > 1:
            config.reject(f"model.decoder.{name}", "it must be the same as the encoder's here")
        return values[-1]

    transformers = dict.fromkeys(("transformer", "transformer_lm"))
    config.choice("model.architecture", "transformer", transformers)
    config.choice("model.decoder.decoder_type", "transformer", transformers if not paired else {"transformer": None})
    if paired:
        config.choice("model.encoder.encoder_type", "transformer", {"transformer": None})
    config.choice("model.self_attn_type", "scaled-dot", dict.fromkeys(("scaled-dot", "scaled-dot-flash")))
    layers, bias = each("layers", 2), both("add_qkvbias", False)
    if both("add_ffnbias", False) != bias:
        config.reject("model.add_ffnbias", "it must equal add_qkvbias here")
    source, output = (config.get(f"model.share_{name}embeddings", False) for name in ("", "decoder_"))
    if source and not output and paired:
        config.reject("model.share_embeddings", "it needs share_decoder_embeddings here")
    activation, gated = config.meaning("model.mlp_activation_fn", both("mlp_activation_fn", "relu"), _ACTIVATIONS)
    named = config.get("model.embeddings.position_encoding_type", "SinusoidalInterleaved")
    positions = _positions(config, both("position_encoding_type", named))
    return {
        "stacks": "encoder-decoder" if paired else "decoder",
        "width": both("hidden_size", 512),
        "heads": both("heads", 8),
        "layers": layers[0],
        "decoder_layers": layers[-1] if layers[0] != layers[-1] else None,
        "kv_heads": both("heads_kv", int) or None,
        "ffn": both("transformer_ff", 2048),
        "bias": bias,
        "gated": gated,
        "activation": activation,
        "norm_place": "pre",
        "norm_eps": both("norm_eps", 1e-5),
        "positions": positions,
        "norm": config.meaning("model.layer_norm", both("layer_norm", "standard"), _NORMS),
        "rope_base": both("rope_config.rotary_theta", float) if positions == "rotary" else None,
        "max_positions": config.get("model.embeddings.n_positions", int) if positions == "learned" else None,
        "scale_embeddings": positions.startswith("sinusoidal"),
        "output_bias": config.get("model.generator_bias", True),
        "tied": "none" if not output else "all" if source or not paired else "output",
    }


def _implied(shape: Flat) -> Flags:
    """Return the keys that Eole leaves free, with the values that follow here from the model's shape."""
    return {
        **{f"{side}word_vec_size": shape["width"] for side in ("", "src_", "tgt_")},
        **dict.fromkeys(("add_key_bias", "add_final_linear_bias"), shape["bias"]),
        "head_dim": shape["width"] // max(1, shape["heads"]),
    }


def _initialisation(config: Config) -> Flat:
    kinds = {"uniform": "uniform", "xavier_uniform": "xavier", "normal": "normal"}
    usual = "xavier_uniform" if config.get("training.param_init_glorot", False) else "uniform"
    kind, size = config.choice("training.param_init_method", usual, kinds), config.get("training.param_init", 0.1)
    config.ignore(kind == "xavier" and size and "Xavier's method has its own range", "training.param_init")
    if kind != "xavier" and not size and not config.get("training.train_from", str):
        config.reject("training.param_init", "0, for PyTorch's own initialisation, is not supported here")
    return {"model.init": kind, "model.init_std": {"uniform": size / 3**0.5, "normal": size}.get(kind)}


def _dropout(config: Config) -> Flat:
    steps = config.numbers("training.dropout_steps", [0])
    rates = {"dropout": config.numbers("training.dropout", [0.3])}
    rates |= {"ffn_dropout": rates["dropout"], "attention_dropout": config.numbers("training.attention_dropout", [0.1])}
    if steps[0] or any(len(values) != len(steps) for values in rates.values()):
        config.reject("training.dropout_steps", "it starts at 0, and has an entry for each dropout rate")
    chosen = {f"model.{name}": values[0] for name, values in rates.items()} | {"schedule.dropout_steps": steps[1:]}
    return chosen | {f"schedule.{name}": values[1:] for name, values in rates.items()}


def _optimisation(config: Config, width: int, steps: int, out: Path) -> Flat:
    name = config.choice("training.optim", "sgd", _OPTIMIZERS)
    rate, warmup = config.get("training.learning_rate", 1.0), config.get("training.warmup_steps", 4000)
    cuts = {
        "hold": config.get("training.start_decay_steps", 50_000),
        "timescale": config.get("training.decay_steps", 10_000),
    }
    methods = {
        "noam": (rate / (width * max(1, warmup)) ** 0.5, {"name": "noam", "warmup": warmup}),
        "rsqrt": (rate / max(1, warmup) ** 0.5, {"name": "inverse-sqrt", "warmup": 0, "hold": warmup}),
        "cosine": (rate, {"name": "cosine", "warmup": warmup, "end": steps}),
        "none": (rate, {"name": "step", "warmup": 0, "decay": config.get("training.learning_rate_decay", 0.5), **cuts}),
    }
    peak, schedule = config.choice("training.decay_method", "none", methods)
    idle = (
        ("warmup_steps",) if schedule["name"] == "step" else ("start_decay_steps", "decay_steps", "learning_rate_decay")
    )
    config.ignore("this decay_method does not use it", *(f"training.{key}" for key in idle))
    optimizer = {
        **decay_of_all_weights(name, config.get("training.weight_decay", 0.0), out),
        "lr": peak,
        "betas": [config.get(f"training.adam_beta{n}", beta) for n, beta in ((1, 0.9), (2, 0.999))],
        "eps": config.get("training.adam_eps", 1e-8),
    }
    return {"optimizer": optimizer | {"clip": config.get("training.max_grad_norm", 5.0)}, "schedule": schedule}


def _validation(config: Config, paired: bool) -> Flat:
    listed = config.get("valid_metrics", [])
    computed = {name: _METRICS[name] for name in listed if paired and name in _METRICS}
    if odd := [name for name in listed if name not in computed]:
        log.warning(f"valid_metrics: {', '.join(odd)} will not be computed")
    metrics = {"ppl": "perplexity", "accuracy": "accuracy"} | computed
    criteria = config.get("training.early_stopping_criteria", [])
    if len(criteria) > 1 and set(criteria) != {"ppl", "accuracy"}:  # Those two are the default.
        config.reject("training.early_stopping_criteria", "only one criterion is supported here")
    first = config.meaning("training.early_stopping_criteria", criteria[0] if len(criteria) == 1 else "ppl", metrics)
    return {
        "patience": config.get("training.early_stopping", 0),
        "metrics": list(dict.fromkeys([first, *metrics.values()])),
    }


def _hardware(config: Config, changes: Flat) -> Flat:
    ranks, size = config.get("training.gpu_ranks", []), config.get("training.world_size", 1)
    parallel = config.choice(
        "training.parallel_mode", "data_parallel", {"data_parallel": "data", "tensor_parallel": "tensor"}
    )
    formats = {name: name for name in ("fp32", "fp16", "bf16")}
    accumulated = config.numbers("training.accum_count", [1])
    if len(set(accumulated)) > 1:
        config.reject("training.accum_count", "a batch size that changes is not supported here")
    config.ignore("accum_count does not change", "training.accum_steps")
    unit = config.choice("training.batch_type", "sents", {"sents": "batch_examples", "tokens": "batch_tokens"})
    batch = config.get("training.batch_size", 64) * accumulated[0] * (size if parallel == "data" else 1)
    device = "cpu"
    try:
        device = gpus(ranks, "set gpu_ranks to []") if ranks and "device" not in changes else device
    except UserError as error:
        config.reject("training.gpu_ranks", str(error))
    return {
        "device": device,
        "processes": size,
        "parallel": parallel if size > 1 else None,
        "precision": config.choice("training.compute_dtype", "fp32", formats),
        "recompute": bool(config.get("training.use_ckpting", [])) or None,
        unit: None if changes.keys() & {"batch_examples", "batch_tokens"} else batch,
    }


def _starting_point(config: Config, fresh: Flat, out: Path, steps: int) -> Flat:
    """Return the settings that say where the weights and the vocabulary come from. `fresh` are a new model's."""
    source, reset = config.get("training.train_from", str), config.choice("training.reset_optim", "none", _RESETS)
    update = config.get("training.update_vocab", False)
    if resumes(source, out):
        if reset or update:
            raise UserError("train_from is in model_path. To reset or to change the vocabulary, give a new model_path.")
        log.info("train_from is in model_path, so that run resumes from its newest checkpoint.")
        source, begun = None, as_begun(out) or {}
        if "origin" in begun:
            own = {name: fresh[name] for name in fresh.keys() & stored_settings(out).keys() - {"model.init"}}
            return own | begun | {"steps": steps - begun.get("schedule.offset", 0)}
    if not source:
        return fresh | {"preset": "eole-lm", "steps": steps}
    chosen = {name: value for name, value in fresh.items() if update and not name.startswith("model.")}
    if not update:
        log.info("The vocabulary is that of train_from, because update_vocab is not true.")
    checkpoint = open_model(source)
    keeps = "schedule" not in reset and checkpoint.settings.optimizer.lr is not None
    made = checkpoint.state["step"] + (checkpoint.settings.schedule.offset or 0) if keeps else 0
    if made >= steps:
        raise UserError(f"train_steps is {steps}, and counts the {made} updates that train_from has already made")
    return chosen | {"origin": source, "replay": 0, "reset": reset, "keep_schedule": keeps, "steps": steps - made}


class _Outputs(CompatCallback):
    def __init__(self, tensorboard: str | None) -> None:
        self._tensorboard = tensorboard

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if self._tensorboard:
            link(Path(self._tensorboard) / run.path.name, run.path / "tensorboard")

    def on_save(self, run: Run, checkpoint: Path) -> None:
        link(run.path / f"step_{run.step + (run.settings.schedule.offset or 0)}", checkpoint)
        for path in run.path.glob("step_*"):
            if re.fullmatch(r"step_\d+", path.name) and (target := link_target(path)) and not target.exists():
                path.unlink()


def from_eole(path: Path, overrides: Mapping[str, Any], flags: Flags | None = None) -> tuple[Settings, list[Callback]]:
    """Return the settings that an Eole file amounts to, and the callback for its links.

    `overrides` are settings of ours, and `flags` are keys of Eole's.
    """
    config, changes = Config(path, flags or {}), flatten(overrides)
    data, steps = Data(config), config.get("training.train_steps", 100_000)
    out = Path(changes.get("out", config.get("training.model_path", "model")))
    shape, task = _architecture(config, data.paired), "translation" if data.paired else "lm"
    fresh = _initialisation(config) | data.vocabulary_settings()
    settings = {
        "task": task,
        "out": out,
        "model": shape,
        **data.settings() | _dropout(config),
        **_optimisation(config, shape["width"], steps, out) | _hardware(config, changes),
        "validation": _validation(config, data.paired),
        "seed": seed if (seed := config.get("seed", -1)) >= 0 else None,
        "label_smoothing": config.get("training.label_smoothing", 0.0),
        "weight_smoothing": config.get("training.average_decay", float),
        "freeze": [stack for stack in ("encoder", "decoder") if config.get(f"training.freeze_{stack}", False)],
        "log_every": config.get("report_every", 50),
        "valid_every": config.get("training.valid_steps", 10_000),
        "save_every": config.get("training.save_checkpoint_steps", 5000),
        "keep_checkpoints": max(0, config.get("training.keep_checkpoint", -1)),
    }
    if settings["freeze"] and not config.get("training.train_from", str):
        config.reject(f"training.freeze_{settings['freeze'][0]}", "it needs train_from here")
    log_dir = config.get("tensorboard_log_dir", "runs/eole")
    outputs = _Outputs(log_dir if config.get("tensorboard", False) else None)
    # The first concerns only build_vocab. The others are read again once the file is known to be usable.
    config.ignore(False, "overwrite", "training.train_from", "training.update_vocab")
    config.choice("training.reset_optim", "none", _RESETS)
    config.ignore(not config.get("tensorboard", False) and "tensorboard is not true", "tensorboard_log_dir")
    if not settings["weight_smoothing"]:
        config.ignore("average_decay is 0", "training.average_every")
    config.ignore("decoding has our settings", *config.under("inference.", "scorer_configs."))
    if not data.paired:
        config.ignore("a language model has no encoder", *config.unread("model.encoder.", "encoder_type", "enc_"))
    data.ignore_unused_transforms()
    config.close(_implied(shape))
    chosen = common_settings(task, out) | flatten(settings | _starting_point(config, fresh, out, steps))
    for ours, replaced in (("train", "corpora"), ("valid", "validation.held_out")):
        if ours in changes:
            chosen.pop(replaced, None)
    return build(chosen | changes), [outputs]


def command(words: Sequence[str]) -> None:
    action, rest = words[0] if words else "", [re.sub("^-(?=[a-z_]{2})", "--", word) for word in words[1:]]
    if action not in ("build_vocab", "train"):
        raise UserError(
            "give `eole build_vocab -config FILE` or `eole train -config FILE`. To predict, use translate or generate."
        )
    known = {"config": str} | ({"n_sample": -1} if action == "build_vocab" else {"clean": False})
    given = parse_flags(f"eole {action}", rest, known, {"c": "config"}, others=True)
    if "config" not in given:
        raise UserError("-config is required")
    path, ours = Path(given.pop("config")), {"encoding": encoding(given), "clean": given.pop("clean", None)}
    given.pop("encoding", None)
    flags = {name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in given.items()}
    if action == "train":
        run_request(*from_eole(path, ours, flags))
    else:
        config = Config(path, flags)
        Data(config).write_vocabularies(config.get("n_sample", -1), ours["encoding"])
