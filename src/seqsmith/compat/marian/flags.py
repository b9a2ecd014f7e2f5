"""Reads Marian's command line and its YAML configuration files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from seqsmith.compat.flags import Flags, by_name, objection, parse_flags, typed
from seqsmith.compat.marian.tables import NEUTRAL, NO_EFFECT, TASKS
from seqsmith.compat.runs import gpus
from seqsmith.config.loading import read_mapping
from seqsmith.utils import UserError

COMMON: Flags = {
    "config": list,
    "relative-paths": False,
    "interpolate-env-vars": False,
    "vocabs": list,
    "devices": list,
    "cpu-threads": 0,
    "fp16": False,
    "precision": list,
    "beam-size": 12,
    "normalize": 0.0,
    "max-length-factor": 3.0,
    "allow-unk": False,
}
_SHORT = {"c": "config", "v": "vocabs", "d": "devices", "b": "beam-size", "n": "normalize", "w": "workspace"}
_BARE: Flags = {"normalize": 1.0, "exponential-smoothing": 1e-4, "dump-config": "full"}
_PATHS = {"model", "models", "vocabs", "train-sets", "valid-sets", "pretrained-model", "input", "output"}
_PATHS |= {"log", "valid-log", "valid-script-path", "valid-translation-output"}


def _read_file(path: Path, known: Flags, command_line: Flags) -> Flags:
    values: Flags = {}
    for name, value in read_mapping(path, repeats=True).items():
        if value in (None, []) or (value, known.get(name, str)) == ("", str):
            continue
        if name not in known:
            values[str(name)] = value
        else:
            implied = _BARE[name] * value if isinstance(value, bool) and name in _BARE else value
            values[name] = typed(f"{path}: {name}", implied, known[name])
    switches = values | command_line

    def located(name: str) -> str:
        name = os.path.expandvars(name) if switches.get("interpolate-env-vars") else name
        is_relative = switches.get("relative-paths") and name not in ("stdin", "stdout")
        return str(path.absolute().parent / name) if is_relative else name

    for name in values.keys() & known.keys() & _PATHS:
        values[name] = list(map(located, values[name])) if isinstance(values[name], list) else located(values[name])
    return values


def _with_tasks(flags: Flags) -> Flags:
    """Put what --task stands for under the flags that are given beside it."""
    tasks = flags.get("task") or ()
    return {name: value for task, implied in TASKS.items() if task in tasks for name, value in implied.items()} | flags


def read_flags(program: str, words: Sequence[str], known: Flags, short: Mapping[str, str]) -> Flags:
    """Return the flags that are given, `known` or not. Those on the command line override those in its -c files."""
    words = list(words)
    if "--sentencepiece-options" in words[:-1]:  # Its value would be taken for a flag.
        place = words.index("--sentencepiece-options")
        words[place : place + 2] = ["=".join(words[place : place + 2])]
    parsed = parse_flags(program, words, known, _SHORT | dict(short), _BARE, others=True)
    command_line: Flags = {name: True if value == [] else value for name, value in parsed.items()}
    in_files: Flags = {}
    for path in map(Path, command_line.pop("config", [])):
        in_files |= _read_file(path, known, command_line)
    if "task" in command_line:
        in_files.pop("task", None)
    given = _with_tasks(in_files) | _with_tasks(command_line) if "task" in known else in_files | command_line
    if given.get("devices") == ["all"]:  # With no GPU, ask for GPU 0, so that the usual error explains it.
        given["devices"] = list(map(str, range(max(1, torch.cuda.device_count()))))
    return given


def unsupported(given: Flags, known: Flags) -> list[str]:
    """Return a line for each flag that is neither `known`, nor without effect, nor at its neutral value."""
    accepted = {name: f"--{name}" for name in ("encoding", *known, *by_name(NO_EFFECT))}
    found = {name: objection(name, value, NEUTRAL, accepted) for name, value in given.items() if name not in accepted}
    return [f"--{name} {problem}" for name, problem in found.items() if problem]


def search_settings(flags: Flags, longest: int) -> Flags:
    """Return our decoding settings for Marian's search. `longest` is the most tokens in a source."""
    return {
        "beam": flags["beam-size"],
        "length_penalty": flags["normalize"],
        "split_sentences": False,
        "length_ratio": flags["max-length-factor"],
        "piece_length": longest,
        "strict_length": True,
        "allow_unknown": flags["allow-unk"] or None,
    }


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
