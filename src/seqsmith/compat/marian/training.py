"""Turns the flags of `marian` into our settings."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from seqsmith.compat.flags import Flags, encoding, refuse, report_unused, typed, with_defaults
from seqsmith.compat.marian.flags import COMMON, hardware, period, read_flags, search_settings, unsupported
from seqsmith.compat.marian.outputs import Outputs, keep_aside, options_text, our_metric
from seqsmith.compat.marian.tables import NO_EFFECT, TASKS
from seqsmith.compat.marian.vocabularies import make_vocabularies, vocabulary_settings
from seqsmith.compat.runs import as_begun, common_settings, decay_of_all_weights, stored_settings
from seqsmith.config import Flat, Settings, build, flatten, given
from seqsmith.config.checks import DECODED_METRICS
from seqsmith.config.defaults import ENDLESS, updates_in
from seqsmith.config.loading import read_mapping
from seqsmith.convert.marian import options
from seqsmith.convert.marian.npz import read_options
from seqsmith.data.dataset import Dataset
from seqsmith.training.hardware import tokens_within
from seqsmith.training.run import run_request
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import choose_device

_FLAGS: Flags = {
    **COMMON,
    **{name: default for name, (default, _) in options.SIZES.items()},
    **{f"transformer-{name}": default for name, default in options.PROCESSING.items()},
    **dict.fromkeys(options.TYING, False),
    "task": list,
    "dump-config": str,
    "model": "model.npz",
    "type": "amun",
    "pretrained-model": str,
    "no-reload": False,
    "ignore-model-config": False,
    "overwrite": False,
    "seed": 0,
    "train-sets": list,
    "valid-sets": list,
    "tsv": False,
    "tsv-fields": 0,
    "clean": False,  # ours
    "dim-vocabs": list,
    "sentencepiece-alphas": list,
    "sentencepiece-options": str,
    "max-length": 50,
    "max-length-crop": False,
    "workspace": 2048,
    "mini-batch": 64,
    "mini-batch-words": 0,
    "mini-batch-fit": False,
    "optimizer-delay": 1.0,
    **dict.fromkeys(("transformer-dropout", "transformer-dropout-attention", "transformer-dropout-ffn"), 0.0),
    "label-smoothing": 0.0,
    "exponential-smoothing": 0.0,
    "clip-norm": 1.0,
    "optimizer-params": list,
    "learn-rate": 1e-4,
    "lr-warmup": "0",
    "lr-warmup-cycle": False,
    "lr-report": False,
    "lr-decay-inv-sqrt": ["0"],
    "after": "0",
    "after-epochs": 0,
    "after-batches": 0,
    "gradient-checkpointing": False,
    "log": str,
    "disp-freq": "1000",
    "valid-freq": "10000",
    "save-freq": "10000",
    "valid-metrics": ["cross-entropy"],
    "early-stopping": 10,
    "early-stopping-on": "first",
    "keep-best": False,
    "valid-script-path": str,
    "valid-script-args": list,
    "valid-translation-output": str,
    "valid-log": str,
    "valid-max-length": 1000,
}
_SHORT = {"m": "model", "t": "train-sets", "l": "learn-rate", "o": "optimizer", "e": "after-epochs", "a": "after"}
_SHORT |= {"T": "tempdir"}
_PERIODS = {"disp-freq": "log_every", "valid-freq": "valid_every", "save-freq": "save_every"}


def _metrics(flags: Flags) -> list[str | None]:
    """Return our metrics for --valid-metrics, each once."""
    return list(dict.fromkeys(our_metric(name, flags) for name in flags["valid-metrics"]))


def _unsupported(flags: Flags) -> list[str]:
    """Return a line for each value that is not supported, of the flags that are."""
    problems = [f"--task {task} is not one of {', '.join(TASKS)}" for task in flags["task"] or () if task not in TASKS]
    problems += options.problems(flags)
    odd = [name for name in flags["valid-metrics"] if not our_metric(name, flags)]
    problems += [f"--valid-metrics {name} is not supported here" for name in odd]
    if flags["early-stopping-on"] != "first" and len(_metrics(flags)) > 1:
        problems.append(f"--early-stopping-on {flags['early-stopping-on']} is not supported here, only first")
    for name in ("lr-warmup", "lr-decay-inv-sqrt"):
        if any(count and unit != "u" for count, unit in (period(name, one) for one in typed(name, flags[name], list))):
            problems.append(f"--{name} is supported here only as a number of updates")
    files = (1, "one file with --tsv") if flags["tsv"] else (2, "two files, the source's and the target's")
    for name, (count, what) in {"train-sets": files, "valid-sets": files, "vocabs": (2, "two files")}.items():
        if len(flags[name] or ()) != count and (flags[name] or name != "valid-sets"):
            problems.append(f"--{name} takes {what}")
    if {"stdin", "-"}.intersection(flags["train-sets"] or ()):
        problems.append("--train-sets stdin is not supported here: write the stream to a file")
    if flags["tsv-fields"] not in (0, 2):
        problems.append("--tsv-fields is not supported here, except as 2")
    if not flags["model"].endswith(".npz"):
        problems.append("--model must end in .npz")
    return problems


def _report(typed_in: Flags, flags: Flags) -> None:
    decodes = DECODED_METRICS.intersection(_metrics(flags))
    reasons = {
        **NO_EFFECT,
        "devices": flags["cpu-threads"] and "--cpu-threads is given",
        "mini-batch": (flags["mini-batch-fit"] or flags["mini-batch-words"]) and "batches are sized in tokens",
        "mini-batch-words": flags["mini-batch-fit"] and "--mini-batch-fit sizes the batches",
        "optimizer-delay": not flags["mini-batch-fit"] and "an update is split into passes by its size in tokens",
        "valid-script-path valid-script-args": "translation" not in flags["valid-metrics"]
        and "translation is not among --valid-metrics",
        "valid-translation-output allow-unk": not decodes and "no metric needs translations",
        "valid-metrics valid-freq early-stopping keep-best": not flags["valid-sets"] and "there are no --valid-sets",
        "sentencepiece-options": all(map(os.path.exists, flags["vocabs"])) and "the vocabularies exist",
        "sentencepiece-options sentencepiece-alphas": not any(name.endswith(".spm") for name in flags["vocabs"])
        and "no vocabulary ends in .spm",
    }
    report_unused(typed_in, reasons)


def _own_shape(typed_in: Flags, model: Path, run: Path) -> Flags:
    """Return the type and shape of the model that training goes on from. As in Marian, they override the flags."""
    if typed_in.get("no-reload") or typed_in.get("ignore-model-config"):
        return {}
    if stored := stored_settings(run):
        own = options.from_settings(
            build(stored).model, [stored.get(f"vocab.{side}size", 0) for side in ("source_", "")]
        )
    else:
        own = read_options(model) if model.exists() else {}
    shape = {name: value for name, value in own.items() if name in options.SHAPE and value is not None}
    differing = [name for name in shape.keys() & _FLAGS.keys() if typed_in.get(name, shape[name]) != shape[name]]
    report_unused(typed_in, {" ".join(sorted(differing)): f"{model} has its own shape"})
    return shape | {"dim-vocabs": typed("dim-vocabs", own["dim-vocabs"], list)} if "dim-vocabs" in own else shape


def _optimisation(flags: Flags, run: Path) -> Flat:
    values = [typed("--optimizer-params", value, float) for value in flags["optimizer-params"] or []]
    *betas, eps, decay = values + [0.9, 0.999, 1e-8, 0][len(values) :]
    optimizer = decay_of_all_weights("adamw", decay, run) | {"lr": flags["learn-rate"], "betas": betas, "eps": eps}
    decays = [period("lr-decay-inv-sqrt", text)[0] for text in flags["lr-decay-inv-sqrt"]]
    schedule = {"name": "inverse-sqrt", "timescale": decays[0], "hold": decays[-1]}
    schedule = schedule if decays[0] else {"name": "constant", "cooldown": 0}
    warmup = period("lr-warmup", flags["lr-warmup"])[0]
    return {
        "optimizer": optimizer | {"clip": flags["clip-norm"]},
        "schedule": schedule | {"warmup": warmup, "repeat_warmup": flags["lr-warmup-cycle"] or None, "offset": -1},
        "label_smoothing": flags["label-smoothing"],
        "weight_smoothing": flags["exponential-smoothing"],
    }


def _validation(flags: Flags) -> Flat:
    if not flags["valid-sets"]:
        return {"held_out": 0, "metrics": ["loss"]}
    metrics = _metrics(flags)
    chosen = {"metrics": metrics, "patience": flags["early-stopping"], "max_length": flags["valid-max-length"]}
    if "script" in metrics:
        chosen["script"] = f"{flags['valid-script-path']} {shlex.join(flags['valid-script-args'] or [])}".strip()
    return chosen | ({"beam": flags["beam-size"]} if DECODED_METRICS.intersection(metrics) else {})


def _origin(flags: Flags, run: Path) -> Flat:
    """Return where training starts from. A model that Marian left at --model is copied aside, and continued."""
    model = Path(flags["model"])
    begun = as_begun(run)
    if flags["no-reload"] and (model.exists() or begun is not None):
        raise UserError(f"--no-reload would overwrite {model}. Remove it and {run}, or give another --model.")
    if begun is not None:
        return begun
    if not model.exists():
        return {"origin": flags["pretrained-model"], "replay": 0} if flags["pretrained-model"] else {}
    aside = keep_aside(model)
    progress = Path(f"{model}.progress.yml")
    made = typed(f"{progress}: batches", read_mapping(progress).get("batches", 0), int) if progress.exists() else 0
    log.info(f"Going on from {model}, which is kept as {aside}. Its optimizer state and data position are not read.")
    return {"origin": aside, "replay": 0, "schedule.offset": made - 1}


def _limits(flags: Flags) -> list[tuple[int, str]]:
    limits = [period("after", text) for text in flags["after"].split(",")]
    return [limit for limit in (*limits, (flags["after-epochs"], "e"), (flags["after-batches"], "u")) if limit[0]]


class _Sizes(Outputs):
    """Also turns the sizes that Marian counts in words, labels or epochs into tokens and updates."""

    def choose_settings(self, settings: Settings, dataset: Dataset) -> Flat:
        flags, facts, chosen = self.flags, dataset.facts, given(settings)
        if flags["mini-batch-fit"] and not settings.batch_tokens:
            fitting = tokens_within(chosen["memory"] << 20, settings, dataset, choose_device(settings.device))
            chosen["batch_tokens"] = min(facts.target_tokens, math.ceil(fitting * _copies(flags)))
        elif (words := flags["mini-batch-words"]) and not flags["mini-batch-fit"]:
            # Marian counts source words, and batch_tokens counts target tokens.
            wanted = math.ceil(words * facts.target_tokens / facts.source_tokens)
            if chosen.setdefault("batch_tokens", wanted) not in (wanted, math.ceil(words * _copies(flags))):
                raise UserError(
                    f"{settings.out} was begun with another batch size. Repeat it, or give another --model."
                )
        tokens = chosen.get("batch_tokens") or chosen["batch_examples"] * facts.target_tokens / facts.examples

        def updates(count: int, unit: str) -> int:
            if unit == "e":
                return updates_in(count, chosen, facts)
            return math.ceil(count / tokens) if unit == "t" else count

        sized = {ours: updates(*period(theirs, flags[theirs])) or ENDLESS for theirs, ours in _PERIODS.items()}
        made = (settings.schedule.offset or 0) + 1  # by Marian itself
        sized["steps"] = min((updates(*one) - made * (one[1] == "u") for one in _limits(flags)), default=ENDLESS)
        if sized["steps"] < 1:
            raise UserError(f"{flags['model']} has already had {made} updates, and --after asks for no more")
        return sized | ({} if settings.batch_examples else {"batch_tokens": chosen["batch_tokens"]})


def _copies(flags: Flags) -> float:
    """Return how many parts an update has. With --mini-batch-fit, each of them is as large as fits."""
    return flags["optimizer-delay"] * (1 if flags["cpu-threads"] else len(flags["devices"] or [0]))


def _batching(typed_in: Flags, flags: Flags, device: str | None, run: Path) -> Flat:
    chosen: Flat = {"recompute": flags["gradient-checkpointing"]}
    if flags["mini-batch-fit"] or "workspace" in typed_in:
        chosen["memory"] = flags["workspace"]
        if flags["workspace"] < 0 and (where := choose_device(device)).type == "cuda":
            chosen["memory"] += torch.cuda.mem_get_info(where)[1] >> 20
    if not flags["mini-batch-fit"]:
        name = "batch_tokens" if flags["mini-batch-words"] else "batch_examples"
        # An earlier version multiplied the size by the parts of an update, and its runs keep the size that they had.
        multiplied = math.ceil((flags["mini-batch-words"] or flags["mini-batch"]) * _copies(flags))
        if stored_settings(run).get(name) == multiplied:
            chosen[name] = multiplied
        elif name == "batch_examples":
            chosen[name] = flags["mini-batch"]
    return chosen


def command(words: Sequence[str]) -> None:
    typed_in = read_flags("marian", words, _FLAGS, _SHORT)
    model = Path((_FLAGS | typed_in)["model"])
    run = Path(f"{model}.run")
    typed_in |= _own_shape(typed_in, model, run)
    flags = with_defaults({name: typed_in[name] for name in typed_in if name in ("encoding", *_FLAGS)}, _FLAGS)
    problems = unsupported(typed_in, _FLAGS)
    if flags["dump-config"] and not problems:
        print(options_text(flags if flags["dump-config"] == "full" else typed_in), end="")
        return
    flags["vocabs"] = flags["vocabs"] or [f"{file}.yml" for file in flags["train-sets"] or ()]
    refuse(problems + _unsupported(flags), "these flags cannot be used")
    for name in _PERIODS:
        period(name, flags[name])
    _limits(flags)  # Like the periods, they are checked before anything is written.
    devices = hardware(flags)
    dropouts = {"dropout": "", "attention_dropout": "-attention", "ffn_dropout": "-ffn"}
    if flags["transformer-dropout"] and not all("d" in flags[f"transformer-postprocess{one}"] for one in ("", "-emb")):
        log.warning(
            "--transformer-dropout acts on the embeddings and each sublayer's output here, whatever the letters"
        )
    settings = {
        **options.to_settings(flags),
        **{f"model.{ours}": flags[f"transformer-dropout{theirs}"] for ours, theirs in dropouts.items()},
        **_optimisation(flags, run),
        **_batching(typed_in, flags, devices.get("device"), run),
        **devices,
        "out": run,
        "clean": flags["clean"],
        "train": flags["train-sets"],
        "valid": flags["valid-sets"],
        "encoding": encoding(flags),
        "vocab": {"source_path": flags["vocabs"][0], "path": flags["vocabs"][1]},
        "max_length": flags["max-length"],
        "overlong": "slice" if flags["max-length-crop"] else "filter",
        "seed": flags["seed"] or 1,
        "validation": _validation(flags),
        "decoding": search_settings(flags, flags["valid-max-length"]),
    }
    build(chosen := common_settings("translation", run) | flatten(settings))
    _report(typed_in, flags)
    two_files = len({Path(name).resolve() for name in flags["vocabs"]}) > 1
    if chosen["model.tied"] == "all" and two_files and not all(map(os.path.exists, flags["vocabs"])):
        raise UserError("--tied-embeddings-all needs one vocabulary: name the same file twice in --vocabs")
    make_vocabularies(flags)
    chosen |= vocabulary_settings(flags)
    origin = _origin(flags, run)
    run_request(build(chosen | origin | ({} if "origin" in origin else {"preset": "marian-base"})), [_Sizes(flags)])
