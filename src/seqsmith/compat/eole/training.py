"""Turns an Eole file's model and training sections into our settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from seqsmith.compat.eole.config import Config
from seqsmith.compat.eole.data import Data
from seqsmith.compat.flags import encoding, parse_flags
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
_RESETS = {"none": [], "states": ["optimizer"], "keep_states": ["schedule"], "all": ["optimizer", "schedule"]}


def _architecture(config: Config, paired: bool) -> Flat:
    def both(name: str, like: Any) -> Any:
        """Return a key that may be given for the whole model or for each stack."""
        common = config.get(f"model.{name}", like)
        values = [
            config.get(f"model.{stack}.{name}", like if common is None else common) for stack in ("encoder", "decoder")
        ]
        if name != "layers" and paired and values[0] != values[1]:
            raise config.refusal(f"model.decoder.{name}", "it must be the same as the encoder's here")
        return values if name == "layers" else values[1]

    config.choice("model.architecture", "transformer", dict.fromkeys(("transformer", "transformer_lm")))
    config.choice("model.encoder.encoder_type", "transformer", {"transformer": None})
    config.choice("model.decoder.decoder_type", "transformer", dict.fromkeys(("transformer", "transformer_lm")))
    width, layers, bias = both("hidden_size", 512), both("layers", 2), both("add_qkvbias", False)
    for side in ("", "src_", "tgt_"):
        if config.get(key := f"model.embeddings.{side}word_vec_size", width) != width:
            raise config.refusal(key, "it must equal hidden_size")
    if both("add_ffnbias", False) != bias:
        raise config.refusal("model.add_ffnbias", "it must equal add_qkvbias here")
    source, output = (config.get(f"model.share_{name}embeddings", False) for name in ("", "decoder_"))
    if source and not output:
        raise config.refusal("model.share_embeddings", "it needs share_decoder_embeddings here")
    activation, gated = config.choice("model.mlp_activation_fn", "relu", _ACTIVATIONS)
    positions = config.choice("model.embeddings.position_encoding_type", "SinusoidalInterleaved", _POSITIONS)
    return {
        "stacks": "encoder-decoder" if paired else "decoder",
        "width": width,
        "heads": both("heads", 8),
        "layers": layers[0] if paired else layers[1],
        "decoder_layers": layers[1] if paired and layers[0] != layers[1] else None,
        "kv_heads": both("heads_kv", int),
        "ffn": both("transformer_ff", 2048),
        "bias": bias,
        "gated": gated,
        "activation": activation,
        "norm_place": "pre",
        "norm_eps": both("norm_eps", 1e-5),
        "positions": positions,
        "norm": config.choice("model.layer_norm", "standard", {"standard": "layer", "rms": "rms"}),
        "rope_base": config.get("model.rope_config.rotary_theta", float) if positions == "rotary" else None,
        "max_positions": config.get("model.embeddings.n_positions", int) if positions == "learned" else None,
        "scale_embeddings": positions.startswith("sinusoidal"),
        "output_bias": config.get("model.generator_bias", True),
        "tied": "none" if not output else "all" if source or not paired else "output",
    }


def _initialisation(config: Config) -> Flat:
    kinds = {"uniform": "uniform", "xavier_uniform": "xavier", "normal": "normal"}
    kind, size = config.choice("training.param_init_method", "uniform", kinds), config.get("training.param_init", 0.1)
    config.ignore(kind == "xavier" and "xavier_uniform has its own range", "training.param_init")
    return {"model.init": kind, "model.init_std": {"uniform": size / 3**0.5, "normal": size}.get(kind)}


def _dropout(config: Config) -> Flat:
    steps = config.numbers("training.dropout_steps", [0])
    rates = {"dropout": config.numbers("training.dropout", [0.3])}
    rates |= {"ffn_dropout": rates["dropout"], "attention_dropout": config.numbers("training.attention_dropout", [0.1])}
    if steps[0] or any(len(values) != len(steps) for values in rates.values()):
        raise config.refusal("training.dropout_steps", "it starts at 0, and has an entry for each dropout rate")
    chosen = {f"model.{name}": values[0] for name, values in rates.items()} | {"schedule.dropout_steps": steps[1:]}
    return chosen | {f"schedule.{name}": values[1:] for name, values in rates.items()}


def _optimisation(config: Config, width: int, steps: int, out: Path) -> Flat:
    name = config.choice("training.optim", "sgd", {"adam": "adam", "adamw": "adamw", "fusedadam": "adam"})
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


def _hardware(config: Config, overridden: bool) -> Flat:
    ranks, size = config.get("training.gpu_ranks", []), config.get("training.world_size", 1)
    parallel = config.choice(
        "training.parallel_mode", "data_parallel", {"data_parallel": "data", "tensor_parallel": "tensor"}
    )
    formats = {name: name for name in ("fp32", "fp16", "bf16")}
    accumulated = config.numbers("training.accum_count", [1])
    if len(set(accumulated)) > 1:
        raise config.refusal("training.accum_count", "a batch size that changes is not supported here")
    config.ignore("accum_count does not change", "training.accum_steps")
    unit = config.choice("training.batch_type", "sents", {"sents": "batch_examples", "tokens": "batch_tokens"})
    return {
        "device": gpus(ranks, "set gpu_ranks to []") if ranks and not overridden else "cpu",
        "processes": size,
        "parallel": parallel if size > 1 else None,
        "precision": config.choice("training.compute_dtype", "fp32", formats),
        unit: config.get("training.batch_size", 64) * accumulated[0] * (size if parallel == "data" else 1),
    }


def _starting_point(config: Config, data: Data, out: Path, steps: int) -> Flat:
    """Return the settings that say where the weights and the vocabulary come from."""
    source, reset = config.get("training.train_from", str), config.choice("training.reset_optim", "none", _RESETS)
    update, fresh = config.get("training.update_vocab", False), _initialisation(config) | data.vocabulary_settings()
    if resumes(source, out):
        if reset or update:
            raise config.refusal("training.train_from", "to reset or to change the vocabulary, give a new model_path")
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
        raise config.refusal("training.train_steps", f"it counts the {made} updates that train_from has already made")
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


def from_eole(path: Path, overrides: Mapping[str, Any]) -> tuple[Settings, list[Callback]]:
    """Return the settings that an Eole file amounts to, under `overrides` of ours, and the callback for its links."""
    config, changes = Config(path), flatten(overrides)
    data, steps = Data(config), config.get("training.train_steps", 100_000)
    out, shape = (
        Path(changes.get("out", config.get("training.model_path", "model"))),
        _architecture(config, data.paired),
    )
    scored = ["bleu"] if "BLEU" in config.get("valid_metrics", []) else []
    if odd := set(config.get("valid_metrics", [])) - {"BLEU"}:
        raise config.refusal("valid_metrics", f"{min(odd)} is not supported here")
    settings = {
        "task": "translation" if data.paired else "lm",
        "out": out,
        "model": shape,
        **data.settings() | _starting_point(config, data, out, steps) | _dropout(config),
        **_optimisation(config, shape["width"], steps, out) | _hardware(config, "device" in changes),
        "seed": seed if (seed := config.get("seed", -1)) >= 0 else None,
        "label_smoothing": config.get("training.label_smoothing", 0.0),
        "log_every": config.get("report_every", 50),
        "valid_every": config.get("training.valid_steps", 10_000),
        "save_every": config.get("training.save_checkpoint_steps", 5000),
        "keep_checkpoints": max(0, config.get("training.keep_checkpoint", -1)),
        "validation.patience": config.get("training.early_stopping", 0),
        "validation.metrics": ["perplexity", "accuracy", *scored],
    }
    log_dir = config.get("tensorboard_log_dir", "runs/eole")
    outputs = _Outputs(log_dir if config.get("tensorboard", False) else None)
    config.get("overwrite", False)  # It concerns only build_vocab.
    config.ignore(not config.get("tensorboard", False) and "tensorboard is not true", "tensorboard_log_dir")
    encoder = (f"model.encoder.{key}" for key in config.under("model.encoder."))
    config.ignore(not data.paired and "a language model has no encoder", *encoder)
    config.close()
    return build(common_settings(settings["task"], out) | flatten(settings) | changes), [outputs]


def command(words: Sequence[str]) -> None:
    action, flags = words[0] if words else "", [re.sub("^-(?=[a-z_]{2})", "--", word) for word in words[1:]]
    if action not in ("build_vocab", "train"):
        raise UserError(
            "give `eole build_vocab -config FILE` or `eole train -config FILE`. To predict, use translate or generate."
        )
    known = {"config": str} | ({"n_sample": -1} if action == "build_vocab" else {})
    given = parse_flags(f"eole {action}", flags, known, {"c": "config"})
    if "config" not in given:
        raise UserError("-config is required")
    if action == "train":
        run_request(*from_eole(Path(given["config"]), {"encoding": encoding(given)}))
    else:
        config = Config(Path(given["config"]))
        Data(config).write_vocabularies(given.get("n_sample", config.get("n_sample", -1)), encoding(given))
