"""Reads an Eole file key by key, so that at the end it is known which keys nothing took."""

import os
from pathlib import Path
from typing import Any

from seqsmith.compat.flags import report_unused, typed
from seqsmith.config.loading import read_mapping
from seqsmith.utils import UserError

# Keys that are accepted anywhere, and why they change nothing.
_IDLE = {
    "save_data n_sample dump_samples": "no samples are written",
    "bucket_size bucket_size_init bucket_size_increment batch_size_multiple": "batches have no padding to sort away",
    "num_workers prefetch_factor": "the corpus is tokenised once, and read from a memory map",
    "valid_batch_size": "validation sizes its own batches",
    "use_amp": "compute_dtype always means mixed precision",
    "torch_compile self_attn_backend": "the kernels follow the device",
    "log_attention_entropy log_file": "the log is the run's train.log",
    "normalization": "the loss is always a mean over tokens",
    "position_encoding": "position_encoding_type decides, as in Eole",
    "rotary_interleave": "either pairing of features trains the same model",
    "master_ip master_port timeout": "processes on one machine find each other",
}


def is_eole(path: Path) -> bool:
    content = read_mapping(path) if path.is_file() else {}
    return isinstance(content.get("data"), dict) or "src_vocab" in content


def _leaves(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            leaves |= _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            leaves[f"{prefix}{key}"] = os.path.expandvars(value) if isinstance(value, str) else value
    return leaves


class Config:
    def __init__(self, path: Path) -> None:
        self.path, self._values = path, _leaves(read_mapping(path))
        self._taken: set[str] = set()

    def get(self, key: str, like: Any) -> Any:
        """`like` is Eole's default, or the type if there is none."""
        self._taken.add(key)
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
        return list(dict.fromkeys(key[len(prefix) :] for key in self._values if key.startswith(prefix)))

    def refusal(self, key: str, problem: str) -> UserError:
        return UserError(f"{self.path}: {key}: {problem}")

    def pass_over(self, reason: object, *keys: str) -> None:
        """With a false reason they are only marked as known."""
        report_unused(self._values, {" ".join(keys): reason}, prefix="")
        self._taken.update(keys)

    def close(self) -> None:
        left = [key for key in self._values if key not in self._taken]
        idle = {
            reason: [key for key in left if key.rpartition(".")[2] in names.split()] for names, reason in _IDLE.items()
        }
        if unknown := [key for key in left if not any(key in keys for keys in idle.values())]:
            raise self.refusal(unknown[0], "this key is not supported here")
        for reason, keys in idle.items():
            self.pass_over(reason, *keys)
