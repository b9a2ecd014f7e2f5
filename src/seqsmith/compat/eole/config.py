"""Reads an Eole configuration file, and tracks which keys were read so that none is silently ignored."""

import os
from pathlib import Path
from typing import Any

from seqsmith.compat.flags import report_unused, typed
from seqsmith.config.loading import read_mapping
from seqsmith.utils import UserError

# Keys that are accepted in any section, and why they have no effect here.
_NO_EFFECT = {
    "save_data n_sample dump_samples": "no samples are written",
    "bucket_size bucket_size_init bucket_size_increment batch_size_multiple": "unpadded batches need no sorting",
    "num_workers prefetch_factor": "the corpus is tokenised once, and read from a memory map",
    "valid_batch_size": "validation sizes its own batches",
    "use_amp": "compute_dtype always means mixed precision",
    "torch_compile self_attn_backend": "the kernels are chosen for the device",
    "log_attention_entropy log_file": "the log is the run's train.log",
    "normalization": "the loss is always a mean over tokens",
    "position_encoding": "position_encoding_type decides, as in Eole",
    "rotary_interleave": "both ways of pairing features train an equivalent model",
    "master_ip master_port timeout": "processes on one machine find each other",
}


def is_eole(path: Path) -> bool:
    content = read_mapping(path) if path.is_file() else {}
    return isinstance(content.get("data"), dict) or "src_vocab" in content


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            leaves |= _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            leaves[f"{prefix}{key}"] = os.path.expandvars(value) if isinstance(value, str) else value
    return leaves


class Config:
    def __init__(self, path: Path) -> None:
        self.path, self._values = path, _flatten(read_mapping(path))
        self._read: set[str] = set()

    def get(self, key: str, like: Any) -> Any:
        """Return the value of a dotted key. `like` is Eole's default, or the value's type if there is no default."""
        self._read.add(key)
        if key not in self._values:
            return None if isinstance(like, type) else like
        return typed(f"{self.path}: {key}", self._values[key], like)

    def numbers(self, key: str, default: list[Any]) -> list[Any]:
        return [typed(f"{self.path}: {key}", value, default[0]) for value in self.get(key, default)] or default

    def choice(self, key: str, default: str, meanings: dict[str, Any]) -> Any:
        if (value := self.get(key, default)) not in meanings:
            given = value if key in self._values else f"Eole's default, {value},"
            raise self.refusal(key, f"{given} is not supported here, only {', '.join(meanings)}")
        return meanings[value]

    def under(self, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in self._values if key.startswith(prefix)]

    def refusal(self, key: str, problem: str) -> UserError:
        return UserError(f"{self.path}: {key}: {problem}")

    def ignore(self, reason: object, *keys: str) -> None:
        """Mark the keys as read. Unless `reason` is false, warn that those in the file have no effect."""
        report_unused(self._values, {" ".join(keys): reason}, prefix="")
        self._read.update(keys)

    def close(self) -> None:
        """Refuse any key that was never read, or only warn about it if it is known to have no effect."""
        unread = {key: key.rpartition(".")[2] for key in self._values if key not in self._read}
        if unknown := [key for key, name in unread.items() if name not in " ".join(_NO_EFFECT).split()]:
            raise self.refusal(unknown[0], "this key is not supported here")
        for names, reason in _NO_EFFECT.items():
            self.ignore(reason, *(key for key, name in unread.items() if name in names.split()))
