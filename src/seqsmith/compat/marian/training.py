"""Turns the flags of `marian` into our settings."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from seqsmith.compat.flags import Flags, encoding, report_unused, typed, with_defaults
from seqsmith.compat.marian.flags import COMMON, hardware, period, read_flags
from seqsmith.compat.marian.outputs import Outputs, keep_aside, our_metric
from seqsmith.compat.runs import as_begun, common_settings, decay_of_all_weights, stored_settings
from seqsmith.config import Flat, Settings, build, flatten, given
from seqsmith.config.defaults import ENDLESS, updates_in
from seqsmith.config.loading import read_mapping
from seqsmith.convert.marian import options
from seqsmith.data.dataset import Dataset
from seqsmith.data.text_sample import Sample
from seqsmith.training.hardware import tokens_within
from seqsmith.training.run import run_request
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import choose_device
from seqsmith.utils.files import make_folder, write_atomic
from seqsmith.utils.lines import read_lines
from seqsmith.vocab import learn_vocabulary, load_vocabulary
from seqsmith.vocab.lists import MarianVocabulary

_FLAGS: Flags = {
    **COMMON,
    **{name: default for name, (default, _) in options.SIZES.items()},
    **{f"transformer-{name}": default for name, default in options.PROCESSING.items()},
    **dict.fromkeys(options.TYING, False),
    "model": "model.npz",
    "type": "amun",
    "pretrained-model": str,
    "no-reload": False,
    "overwrite": False,
    "train-sets": list,
    "valid-sets": list,
    "dim-vocabs": list,
    "max-length": 50,
    "max-length-crop": False,
    "mini-batch-fit": False,
    "optimizer-delay": 1.0,
    "sync-sgd": False,
    "shuffle-in-ram": False,
    "tempdir": str,
    **dict.fromkeys(("transformer-dropout", "transformer-dropout-attention", "transformer-dropout-ffn"), 0.0),
    "label-smoothing": 0.0,
    "exponential-smoothing": 0.0,
    "cost-type": "ce-sum",
    "clip-norm": 1.0,
    "optimizer": "adam",
    "optimizer-params": list,
    "learn-rate": 1e-4,
    "lr-warmup": "0",
    "lr-report": False,
    "lr-decay-inv-sqrt": ["0"],
    "after": "0",
    "after-epochs": 0,
    "after-batches": 0,
    "gradient-checkpointing": False,
    "disp-freq": "1000",
    "valid-freq": "10000",
    "save-freq": "10000",
    "disp-label-counts": False,
    "disp-first": 0,
    "valid-metrics": ["cross-entropy"],
    "early-stopping": 10,
    "early-stopping-on": "first",
    "keep-best": False,
    "valid-script-path": str,
    "valid-script-args": list,
    "valid-translation-output": str,
    "valid-log": str,
    "valid-mini-batch": 32,
    "valid-max-length": 1000,
}
_SHORT = {"m": "model", "t": "train-sets", "l": "learn-rate", "o": "optimizer", "e": "after-epochs", "a": "after"}
_PERIODS = {"disp-freq": "log_every", "valid-freq": "valid_every", "save-freq": "save_every"}


def _report(typed_in: Flags, flags: Flags) -> None:
    decodes = {"translation", "bleu", "chrf"}.intersection(flags["valid-metrics"])
    reasons = {
        "maxi-batch maxi-batch-sort": "batches have no padding, so nothing needs sorting",
        "shuffle-in-ram tempdir": "the corpus is shuffled as it is read from a memory map",
        "valid-mini-batch": "validation sizes its own batches",
        "cost-type disp-label-counts disp-first log-level quiet": "the logs have one form",
        "quiet-translation": "translations never go to the log",
        "sync-sgd": "updates are always synchronous",
        "devices": flags["cpu-threads"] and "--cpu-threads is given",
        "mini-batch": (flags["mini-batch-fit"] or flags["mini-batch-words"]) and "batches are sized in tokens",
        "mini-batch-words": flags["mini-batch-fit"] and "--mini-batch-fit sizes the batches",
        "optimizer-delay": not flags["mini-batch-fit"] and "an update is split into passes by its size in tokens",
        "valid-script-path valid-script-args": "translation" not in flags["valid-metrics"]
        and "translation is not among --valid-metrics",
        "valid-translation-output": not decodes and "no metric needs translations",
        "valid-metrics valid-freq early-stopping keep-best": not flags["valid-sets"] and "there are no --valid-sets",
    }
    report_unused(typed_in, reasons)


def _make_vocabularies(flags: Flags) -> None:
    sizes = [typed("--dim-vocabs", size, int) for size in flags["dim-vocabs"] or [0]]
    for path, size in zip(map(Path, flags["vocabs"]), (sizes[0], sizes[-1]), strict=True):
        files = [file for file, own in zip(flags["train-sets"], flags["vocabs"], strict=True) if Path(own) == path]
        texts = (line.strip() for file in files for line in read_lines(Path(file), encoding(flags)))
        if path.exists():
            if 0 < size < (found := load_vocabulary(path).size):
                raise UserError(f"--dim-vocabs {size} would cut {path}, which has {found} entries: not supported here")
            continue
        log.info(f"Making the vocabulary {path}.")
        if path.suffix == ".spm":
            sample = Sample.of((text,) for text in texts)
            vocab = learn_vocabulary((text for (text,) in sample), "unigram", size or 32_000)
        else:
            vocab = MarianVocabulary.learn(texts, size or None)
        make_folder(path.parent)
        write_atomic(path, vocab.data)


def _updates(name: str, text: str) -> int:
    count, unit = period(name, text)
    if count and unit != "u":
        raise UserError(f"--{name} {text}: only a number of updates is supported here")
    return count


def _optimisation(flags: Flags, run: Path) -> Flat:
    for name, only in (("optimizer", "adam"), ("early-stopping-on", "first")):
        if flags[name] != only:
            raise UserError(f"--{name} {flags[name]} is not supported here, only {only}")
    values = [typed("--optimizer-params", value, float) for value in flags["optimizer-params"] or []]
    *betas, eps, decay = values + [0.9, 0.999, 1e-8, 0][len(values) :]
    optimizer = decay_of_all_weights("adamw", decay, run) | {"lr": flags["learn-rate"], "betas": betas, "eps": eps}
    decays = [_updates("lr-decay-inv-sqrt", text) for text in flags["lr-decay-inv-sqrt"]]
    schedule = {"name": "inverse-sqrt", "timescale": decays[0], "hold": decays[-1]}
    schedule = schedule if decays[0] else {"name": "constant", "cooldown": 0}
    return {
        "optimizer": optimizer | {"clip": flags["clip-norm"]},
        "schedule": schedule | {"warmup": _updates("lr-warmup", flags["lr-warmup"]), "offset": -1},
        "label_smoothing": flags["label-smoothing"],
        "weight_smoothing": flags["exponential-smoothing"],
    }


def _validation(flags: Flags) -> Flat:
    if odd := [name for name in flags["valid-metrics"] if not our_metric(name, flags)]:
        raise UserError(f"--valid-metrics {odd[0]} is not supported here")
    if not flags["valid-sets"]:
        return {"held_out": 0, "metrics": ["loss"]}
    metrics = list(dict.fromkeys(our_metric(name, flags) for name in flags["valid-metrics"]))
    chosen = {"metrics": metrics, "patience": flags["early-stopping"], "max_length": flags["valid-max-length"]}
    if "script" in metrics:
        chosen["script"] = f"{flags['valid-script-path']} {shlex.join(flags['valid-script-args'] or [])}".strip()
    return chosen | ({"beam": flags["beam-size"]} if {"script", "bleu", "chrf"}.intersection(metrics) else {})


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
    flags = with_defaults(typed_in, _FLAGS)
    flags["vocabs"] = flags["vocabs"] or [f"{file}.yml" for file in flags["train-sets"] or ()]
    for name in ("train-sets", "vocabs", "valid-sets"):
        if len(flags[name] or ()) != 2 and (flags[name] or name != "valid-sets"):
            raise UserError(f"--{name} takes two files, the source's and the target's")
    if not flags["model"].endswith(".npz"):
        raise UserError("--model must end in .npz")
    for name in _PERIODS:
        period(name, flags[name])
    _limits(flags)  # Like the periods, they are checked before anything is written.
    run, devices = Path(f"{flags['model']}.run"), hardware(flags)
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
        "train": flags["train-sets"],
        "valid": flags["valid-sets"],
        "encoding": encoding(flags),
        "vocab": {"source_path": flags["vocabs"][0], "path": flags["vocabs"][1]},
        "max_length": flags["max-length"],
        "overlong": "slice" if flags["max-length-crop"] else "filter",
        "seed": flags["seed"] or 1,
        "validation": _validation(flags),
        "decoding": {
            "beam": flags["beam-size"],
            "length_penalty": flags["normalize"],
            "split_sentences": False,
            "length_ratio": flags["max-length-factor"],
            "piece_length": flags["valid-max-length"],
            "strict_length": True,
        },
    }
    build(chosen := common_settings("translation", run) | flatten(settings))
    _report(typed_in, flags)
    two_files = len({Path(name).resolve() for name in flags["vocabs"]}) > 1
    if chosen["model.tied"] == "all" and two_files and not all(map(os.path.exists, flags["vocabs"])):
        raise UserError("--tied-embeddings-all needs one vocabulary: name the same file twice in --vocabs")
    _make_vocabularies(flags)
    origin = _origin(flags, run)
    run_request(build(chosen | origin | ({} if "origin" in origin else {"preset": "marian-base"})), [_Sizes(flags)])
