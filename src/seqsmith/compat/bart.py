"""Turns the flags of the BART pre-training script into our settings, and writes the files that it writes."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from seqsmith.compat.flags import Flags, encoding, parse_flags, report_unused, with_defaults
from seqsmith.compat.runs import CompatCallback, as_begun, common_settings, gpus, link, resumes
from seqsmith.config import Flat, Settings, build, flatten
from seqsmith.config.loading import yaml_text
from seqsmith.convert.hf.config import bart_settings, read_json
from seqsmith.data.dataset import Dataset
from seqsmith.data.readers.paths import expand_paths, file_kind
from seqsmith.training.callbacks import Run
from seqsmith.training.run import run_request
from seqsmith.training.run_folder import RunFolder
from seqsmith.utils import UserError, log
from seqsmith.utils.files import write_atomic

_REQUIRED = ("model-config-path", "train-dataset-path", "dev-dataset-path", "sp-model-path")
_FLAGS: Flags = {
    **dict.fromkeys((*_REQUIRED, "pretrained-checkpoint", "mask-token"), str),
    **dict.fromkeys(("mask-token-id", "permutation-segment-token-id", "steps-per-epoch", "warmup-steps"), int),
    "output-path": "output",
    "epochs": 10,
    "skip-epochs": 0,
    "num-total-dataset": 1_000_000,
    "seed": int,
    "learning-rate": 2e-4,
    "min-learning-rate": 1e-5,
    "warmup-rate": 0.06,
    "weight-decay": 0.0,
    "clipnorm": 1.0,
    "batch-size": 512,
    "dev-batch-size": 512,
    "shuffle-buffer-size": 20_000,
    "prefetch-buffer-size": 1000,
    "max-sequence-length": 256,
    "max-over-sequence-policy": "slice",
    "masking-rate": 0.3,
    "dev-steps": int,
    **dict.fromkeys(("disable-text-infilling", "disable-sentence-permutation", "mixed-precision"), False),
    **dict.fromkeys(("auto-encoding", "use-tfrecord", "repeat-each-file", "debug-nan-loss"), False),
    "tensorboard-update-freq": 1,
    "device": "CPU",
    "clean": False,  # ours
}


def _report(given: Flags, flags: Flags, resuming: bool) -> None:
    reasons = {
        "shuffle-buffer-size prefetch-buffer-size": "the whole corpus is shuffled, and read from a memory map",
        "dev-batch-size dev-steps": "the whole dev set is scored, in batches that size themselves",
        "auto-encoding": flags["use-tfrecord"] and "TFRecords hold pairs",
        "num-total-dataset": flags["steps-per-epoch"] and "--steps-per-epoch is given",
        "warmup-rate": flags["warmup-steps"] is not None and "--warmup-steps is given",
        "mask-token": flags["mask-token-id"] is not None and not flags["disable-text-infilling"] and "the id wins",
        "mask-token mask-token-id masking-rate": flags["disable-text-infilling"] and "infilling is disabled",
        "permutation-segment-token-id": flags["disable-sentence-permutation"] and "permutation is disabled",
        "pretrained-checkpoint skip-epochs": resuming and "the run at --output-path resumes from its newest checkpoint",
    }
    report_unused(given, reasons)
    if flags["permutation-segment-token-id"] is None and not flags["disable-sentence-permutation"]:
        log.warning("sentences are not permuted, as in the script, because there is no --permutation-segment-token-id")


def _noise(flags: Flags) -> Flat:
    separator = None if flags["disable-sentence-permutation"] else flags["permutation-segment-token-id"]
    noise = {"infilling": not flags["disable-text-infilling"], "permutation": separator is not None}
    if not noise["infilling"]:
        return noise | {"separator_id": separator}
    if flags["mask-token-id"] is None and flags["mask-token"] is None:
        raise UserError("give --mask-token or --mask-token-id")
    by_id = flags["mask-token-id"] is not None
    mask = {"mask_id": flags["mask-token-id"]} if by_id else {"mask_token": flags["mask-token"]}
    return noise | mask | {"separator_id": separator, "rate": flags["masking-rate"]}


def _data(flags: Flags) -> Flat:
    train, valid, policy = flags["train-dataset-path"], flags["dev-dataset-path"], flags["max-over-sequence-policy"]
    for file in expand_paths([Path(train), Path(valid)]):
        if (file_kind(file) == "tfrecord") != flags["use-tfrecord"]:
            raise UserError(f"{file}: --use-tfrecord goes with files whose names hold .tfrec, and only with those")
    if policy not in ("slice", "filter"):
        raise UserError(f"--max-over-sequence-policy is filter or slice, not {policy}")
    if flags["repeat-each-file"] and not flags["steps-per-epoch"]:
        raise UserError("--repeat-each-file needs --steps-per-epoch")
    return {
        "train": train,
        "valid": valid,
        "encoding": encoding(flags),
        "vocab.path": flags["sp-model-path"],
        "overlong": policy,
        "unit": "line" if flags["auto-encoding"] and not flags["use-tfrecord"] else "pair",
        "quoted": not (flags["auto-encoding"] or flags["use-tfrecord"]) or None,
        "max_length": flags["max-sequence-length"] - (policy == "filter"),
        "mixing": "equal" if flags["repeat-each-file"] else "size",
    }


def _assumed_epoch(flags: Flags) -> int:
    """Return the number of updates in an epoch, as the script's schedule counts them."""
    return max(1, flags["steps-per-epoch"] or math.ceil(flags["num-total-dataset"] / max(1, flags["batch-size"])))


def _schedule(flags: Flags) -> Flat:
    if not 0 <= flags["skip-epochs"] < flags["epochs"]:
        raise UserError("--skip-epochs must be less than --epochs")
    assumed = _assumed_epoch(flags)
    total, warmup = flags["epochs"] * assumed, flags["warmup-steps"]
    schedule = {"name": "linear", "floor": flags["min-learning-rate"], "end": total}
    schedule |= {"warmup": int(total * flags["warmup-rate"]) + 1 if warmup is None else warmup}
    return {
        "schedule": schedule | {"offset": flags["skip-epochs"] * assumed - 1},
        "skip": flags["skip-epochs"] * (flags["steps-per-epoch"] or 0) or None,
    }


def _hardware(flags: Flags) -> Flat:
    if (device := flags["device"].lower()) == "gpu":
        device = gpus(range(max(1, torch.cuda.device_count())), "give --device CPU")
    return {"device": device, "precision": None if flags["mixed-precision"] else "fp32"}


class _Outputs(CompatCallback):
    def __init__(self, flags: Flags) -> None:
        self._flags, self._out = flags, Path(flags["output-path"])

    def choose_settings(self, settings: Settings, dataset: Dataset) -> Flat:
        flags = self._flags
        epoch = flags["steps-per-epoch"] or math.ceil(dataset.facts.examples / flags["batch-size"])
        return {"steps": (flags["epochs"] - flags["skip-epochs"]) * epoch, "valid_every": epoch, "save_every": epoch}

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        arguments = "".join(f"{name.replace('-', '_')}: {value}\n" for name, value in self._flags.items())
        config = yaml_text(read_json(Path(self._flags["model-config-path"])))
        for name, text in (("argument_configs.txt", arguments), ("model_config.yml", config)):
            # A run of format version 1 wrote them without recording it, so a resumed run leaves them as they are.
            if not (run.step and (self._out / name).exists()):
                write_atomic(RunFolder(self._out).file(name), text)
        link(self._out / "logs", self._out / "tensorboard")

    def on_metrics(self, run: Run, metrics: dict[str, float]) -> None:
        if "valid/loss" in metrics and self._flags["debug-nan-loss"]:
            log.info(f"NaN losses so far: {run.state.skipped}")

    def on_save(self, run: Run, checkpoint: Path) -> None:
        for scores in run.history:
            if (scores["kind"], scores["step"]) == ("valid", run.step) and run.step:
                epoch = self._flags["skip-epochs"] + run.step // run.settings.valid_every
                name = f"model-{epoch}epoch-{scores['loss']:.4f}loss_{scores['accuracy']:.4f}acc.ckpt"
                link(self._out / "models" / name, checkpoint)


def command(words: Sequence[str]) -> None:
    given = parse_flags("bart", words, _FLAGS)
    if missing := [name for name in _REQUIRED if name not in given]:
        raise UserError(f"--{missing[0]} is required")
    flags = with_defaults(given, _FLAGS)
    origin, shape = flags["pretrained-checkpoint"], bart_settings(Path(flags["model-config-path"]))
    if resuming := resumes(origin, Path(flags["output-path"])):
        begun = as_begun(Path(flags["output-path"])) or {}
        origin = begun.get("origin")
        flags["skip-epochs"] = (begun.get("schedule.offset", -1) + 1) // _assumed_epoch(flags)
    if origin:
        shape = {name: value for name, value in shape.items() if not name.startswith(("preset", "model.init"))}
        shape |= {"origin": origin, "replay": 0}
    optimizer = {"name": "adamw", "lr": flags["learning-rate"], "betas": (0.9, 0.999), "eps": 1e-7}
    settings = {
        **common_settings("denoising", Path(flags["output-path"])),
        "task": "denoising",
        "clean": flags["clean"],
        "out": flags["output-path"],
        "seed": flags["seed"],
        "noise": _noise(flags),
        **shape | _data(flags) | _schedule(flags) | _hardware(flags),
        "optimizer": optimizer | {"weight_decay": flags["weight-decay"], "clip": flags["clipnorm"]},
        "batch_examples": flags["batch-size"],
        "log_every": flags["tensorboard-update-freq"],
        "validation.patience": 0,
        "keep_checkpoints": 0,
    }
    _report(given, flags, resuming)
    run_request(build(flatten(settings)), [_Outputs(flags)])
