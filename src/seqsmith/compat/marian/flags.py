"""Reads Marian's command line and its YAML configuration files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from seqsmith.compat.flags import Flags, parse_flags, typed
from seqsmith.compat.runs import gpus
from seqsmith.config.loading import read_mapping
from seqsmith.utils import UserError

COMMON: Flags = {
    "config": list,
    "relative-paths": False,
    "vocabs": list,
    "devices": list,
    "cpu-threads": 0,
    "fp16": False,
    "precision": list,
    "beam-size": 12,
    "normalize": 0.0,
    "word-penalty": 0.0,
    "max-length-factor": 3.0,
    "workspace": 2048,
    "mini-batch": 64,
    "mini-batch-words": 0,
    "maxi-batch": 100,
    "maxi-batch-sort": str,
    "log": str,
    "log-level": str,
    "quiet": False,
    "quiet-translation": False,
    "seed": 0,
    "allow-unk": False,
}
_SHORT = {"c": "config", "v": "vocabs", "d": "devices", "b": "beam-size", "n": "normalize", "w": "workspace"}
_BARE = {"normalize": 1.0, "exponential-smoothing": 1e-4}
_PATHS = ("model", "models", "vocabs", "train-sets", "valid-sets", "pretrained-model", "log", "valid-log")


def read_flags(program: str, words: Sequence[str], known: Flags, short: Mapping[str, str]) -> Flags:
    """Return the flags that are given. Those on the command line override those in its -c files."""
    command_line = parse_flags(program, words, known, _SHORT | dict(short), _BARE)
    given: Flags = {}
    for path in map(Path, command_line.pop("config", [])):
        content = {name: value for name, value in read_mapping(path).items() if value not in (None, [])}
        if unknown := [name for name in content if name not in known]:
            raise UserError(f"{path}: {unknown[0]} is not supported by `seqsmith {program}`")
        values = {name: typed(f"{path}: {name}", value, known[name]) for name, value in content.items()}
        if values.get("relative-paths"):
            for name in values.keys() & _PATHS:
                files = [str(path.parent / one) for one in typed(name, values[name], list)]
                values[name] = files if isinstance(values[name], list) else files[0]
        given |= values
    given |= command_line
    if given.get("devices") == ["all"]:  # With no GPU, ask for GPU 0, so that the usual error explains it.
        given["devices"] = list(map(str, range(max(1, torch.cuda.device_count()))))
    for name in ("word-penalty", "allow-unk"):
        if given.get(name):
            raise UserError(f"--{name} is not supported here")
    return given


def hardware(flags: Flags) -> dict[str, Any]:
    """Return our `device` and `precision` settings for these flags, and apply --cpu-threads."""
    chosen = {}
    number_format = "float16" if flags["fp16"] else (flags["precision"] or [None])[0]
    if flags["cpu-threads"] > 0:
        torch.set_num_threads(flags["cpu-threads"])
        chosen["device"] = "cpu"
    elif flags["devices"]:
        chosen["device"] = gpus(flags["devices"], "give --cpu-threads N in place of --devices")
    if number_format:
        chosen["precision"] = {"float32": "fp32", "float16": "fp16"}.get(number_format, number_format)
    return chosen


def period(name: str, text: str) -> tuple[int, str]:
    """Parse a period such as 100Ku into a count and a unit: u for updates, t for target labels or e for epochs."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKMGT]?)([ute]?)", text)):
        raise UserError(f"--{name} takes a number such as 5000, 100Ku, 1Gt or 10e, not {text}")
    power = " KMGT".index(match[2].upper() or " ")
    return round(float(match[1]) * 1000**power), match[3] or "u"
