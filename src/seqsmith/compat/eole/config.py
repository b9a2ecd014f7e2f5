"""Reads a file of Eole's or of OpenNMT-py's, and tracks which keys were read so that none is silently ignored."""

import ast
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqsmith.compat.eole.tables import NEUTRAL, NO_EFFECT, OPENNMT_DEFAULTS, SYNONYMS
from seqsmith.compat.flags import Flags, by_name, objection, refuse, report_unused, typed
from seqsmith.config.loading import read_mapping
from seqsmith.utils import log

# Eole puts keys in these sections. OpenNMT-py has the same keys without them, and so has the command line.
_SECTION = re.compile(r"^(training|model(\.(encoder|decoder|embeddings|rope_config))?|transforms_configs\.\w+)\.")
_UNSET_AT_MINUS_1 = ("layers", "hidden_size", "rnn_size", "word_vec_size", "transformer_ff")


def is_eole(path: Path) -> bool:
    content = read_mapping(path, repeats=True) if path.is_file() else {}
    return isinstance(content.get("data"), dict) or "src_vocab" in content


def _flatten(values: Flags, prefix: str = "") -> Flags:
    leaves: Flags = {}
    for key, value in values.items():
        if str(key).endswith("_kwargs") and isinstance(value, str):  # OpenNMT-py has a Python dict in a string
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = ast.literal_eval(value)
        if isinstance(value, dict):
            leaves |= _flatten(value, f"{prefix}{key}.")
        elif value not in (None, "") and not (key in _UNSET_AT_MINUS_1 and value == -1):
            leaves[f"{prefix}{key}"] = os.path.expandvars(value) if isinstance(value, str) else value
    return leaves


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


class Config:
    """Keys are asked for by their dotted names in Eole, whichever of the two layouts the file has."""

    def __init__(self, path: Path, flags: Flags) -> None:
        """`flags` come from the command line, and override the file."""
        in_file, self._flags = _flatten(read_mapping(path, repeats=True)), _flatten(flags)
        kept = {key: value for key, value in in_file.items() if _SECTION.sub("", key) not in self._flags}
        self.path, self._values = path, kept | self._flags
        self.is_opennmt = not any(key.startswith(("model.", "training.", "transforms_configs.")) for key in in_file)
        self._read: set[str] = set()
        self._problems: list[str] = []

    def _names(self, key: str) -> list[str]:
        """Return the names under which a key is given, with the one that counts first."""
        bare = [_SECTION.sub("", key), *SYNONYMS.get(key, "").split()]
        section = key.removesuffix(bare[0])
        names = [name for name in bare if name in self._flags]
        names += bare if self.is_opennmt else [section + name for name in bare]
        return [name for name in dict.fromkeys(names) if name in self._values]

    def _shown(self, key: str) -> str:
        """Return a key's name as this file has it, or would have it."""
        return [*self._names(key), _SECTION.sub("", key) if self.is_opennmt else key][0]

    def get(self, key: str, like: Any) -> Any:
        """Return the value of a key. `like` is Eole's default, or the value's type if there is no default."""
        self._read.update([key, *(names := self._names(key))])
        if not names:
            default = None if isinstance(like, type) else like
            return OPENNMT_DEFAULTS.get(key, default) if self.is_opennmt else default
        value = self._values[names[0]]
        # A flag without a value is a switch that is on, or an empty list.
        return True if value == [] and isinstance(like, bool) else typed(f"{self.path}: {names[0]}", value, like)

    def numbers(self, key: str, default: list[Any]) -> list[Any]:
        return [typed(f"{self.path}: {key}", value, default[0]) for value in self.get(key, default)] or default

    def choice(self, key: str, default: str, meanings: Flags) -> Any:
        return self.meaning(key, self.get(key, default), meanings)

    def meaning(self, key: str, value: str, meanings: Flags) -> Any:
        """Return what a key's value means. If it is refused, any meaning will do, so that reading can go on."""
        if value not in meanings:
            given = value if self._names(key) else f"its default, {value},"
            self.reject(key, f"{given} is not supported here, only {', '.join(meanings)}")
        return meanings.get(value, next(iter(meanings.values())))

    def under(self, *prefixes: str) -> list[str]:
        return [key for key in self._values if key.startswith(prefixes)]

    def reject(self, key: str, problem: str) -> None:
        """Note a problem, which `check` will report with all the others."""
        self._problems.append(f"{self._shown(key)}: {problem}")

    def check(self) -> None:
        refuse(self._problems, f"{self.path} cannot be used")

    def ignore(self, reason: object, *keys: str) -> None:
        """Mark the keys as read. Unless `reason` is false, warn that those in the file have no effect."""
        names = [name for key in keys for name in ([key] if key in self._values else self._names(key))]
        report_unused(self._values, {" ".join(names): reason}, prefix="")
        self._read.update(names)

    def unread(self, *prefixes: str) -> list[str]:
        return [key for key in self.under(*prefixes) if key not in self._read]

    def close(self, implied: Flags) -> None:
        """Refuse every key that was never read, unless it has no effect, or has its neutral or `implied` value."""
        harmless, neutral = by_name(NO_EFFECT), NEUTRAL | implied
        known = {name: name for name in harmless} | {_leaf(key): self._shown(key) for key in sorted(self._read)}
        for key in self.unread(""):
            value = True if key in self._flags and self._values[key] == [] else self._values[key]
            if _leaf(key) in harmless or not (problem := objection(_leaf(key), value, neutral, known)):
                continue
            if self.is_opennmt and key not in (*neutral, *self._flags) and "." not in key:
                log.warning(f"{key}: no effect, as in OpenNMT-py, because it {problem}")
            else:
                self._problems.append(f"{key}: it {problem}")
        self.check()
        for names, reason in NO_EFFECT.items():
            self.ignore(reason, *(key for key in self.unread("") if _leaf(key) in names.split()))
