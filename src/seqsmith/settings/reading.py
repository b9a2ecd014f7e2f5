"""Settings from YAML, keywords and flags, and back to YAML."""

import difflib
import io
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from seqsmith.errors import UserError
from seqsmith.files import read_small
from seqsmith.settings.schema import CorpusSettings, Section, Settings

Flat = dict[str, Any]  # by dotted name, such as model.layers
S = TypeVar("S", bound=Section)
_MOST_VALUES = 200_000

SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Settings.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
FIELDS = {name: field for name, field in Settings.model_fields.items() if name not in SECTIONS} | {
    f"{section}.{name}": field for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flatten(values: Mapping[str, Any]) -> Flat:
    """Sections may be nested or dotted, and names may have dashes. A null is a setting left out."""
    flat: Flat = {}
    for key, value in values.items():
        section = key in SECTIONS and isinstance(value, Mapping)
        for name, item in ({f"{key}.{inner}": v for inner, v in value.items()} if section else {key: value}).items():
            name = str(name).replace("-", "_")
            if name in flat:
                raise UserError(f"the setting {name} is given twice")
            if name in SECTIONS and item is not None:
                raise UserError(f"{name} is a group of settings: {', '.join(SECTIONS[name].model_fields)}")
            if name not in FIELDS and name not in SECTIONS:
                raise UserError(_unknown(name, list(FIELDS)))
            if isinstance(item, bool) and FIELDS[name].annotation is not bool:  # which would pass for 1 or 0
                raise UserError(f"{name} is not a switch, and cannot be {str(item).lower()}")
            if item is not None and item != []:
                flat[name] = item
    return flat


def _unknown(name: str, known: list[str]) -> str:
    section = name.rpartition(".")[0]
    leaves = {other.rpartition(".")[2]: other for other in sorted(known, key=lambda other: other.startswith(section))}
    close = difflib.get_close_matches(name.rpartition(".")[2], leaves, n=1, cutoff=0.8)
    guesses = [leaves[leaf] for leaf in close] or difflib.get_close_matches(name, known, n=1)
    return f"unknown setting {name}" + (f". Did you mean {guesses[0]}?" if guesses else "")


def validate(kind: type[S], values: Mapping[str, Any]) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError(_describe(error, kind)) from None


def _describe(error: ValidationError, kind: type[Section]) -> str:
    problems = []
    for problem in error.errors()[:5]:
        name, value = ".".join(map(str, problem["loc"])), problem["input"]
        if problem["type"] == "extra_forbidden":
            problems.append(_unknown(name, list((CorpusSettings if "corpora" in name else kind).model_fields)))
        else:
            given = f" (given: {value!s:.80})" if isinstance(value, str | int | float) else ""
            problems.append(f"{name}: {problem['msg'].removeprefix('Value error, ')}{given}")
    return "\n".join(problems)


def build(flat: Flat) -> Settings:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, leaf = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = value
    return validate(Settings, nested)


def given(settings: Settings) -> Flat:
    """The settings that have been set, as plain values."""
    return flatten(settings.model_dump(mode="json", exclude_unset=True, exclude_none=True))


def everything(settings: Settings) -> Flat:
    return flatten(settings.model_dump(mode="json", exclude_none=True))


def parse_mapping(content: bytes | str, name: Path | str) -> dict[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        values = YAML(typ="safe", pure=True).load(content) or {}
    except (YAMLError, RecursionError, ValueError, TypeError, AssertionError) as error:
        raise UserError(f"{name}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{name}: expected settings, as lines of `name: value`")
    # Aliases let a few lines stand for billions of values.
    pending, count = list[Any]([values]), 0
    while pending:
        inner = pending.pop()
        if (count := count + len(inner)) > _MOST_VALUES:
            raise UserError(f"{name} holds more than the limit of {_MOST_VALUES:,} values")
        pending += [
            one for one in (inner.values() if isinstance(inner, dict) else inner) if isinstance(one, dict | list)
        ]
    return values


def read_mapping(path: Path) -> dict[str, Any]:
    return parse_mapping(read_small(path, "a settings file", megabytes=1), path)


def read_yaml(path: Path) -> Flat:
    values = read_mapping(path)
    try:
        return given(build(flatten(values)))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_settings(config: str | PathLike[str] | None, overrides: Mapping[str, Any]) -> Settings:
    """A YAML file, if any, under keywords or flags."""
    base, changes = read_yaml(Path(config)) if config else {}, flatten(overrides)
    if changes.get("preset") not in (None, base.get("preset")) and base.keys() >= {"model.layers", "model.width"}:
        raise UserError(f"--preset would not set the shape, because {config} has model settings of its own")
    return build(base | changes)


def yaml_text(values: Mapping[str, Any]) -> str:
    from ruamel.yaml import YAML

    writer, text = YAML(pure=True), io.StringIO()
    writer.width = 4096
    writer.dump(values, text)
    return text.getvalue()


def to_yaml(settings: Settings) -> str:
    def pruned(values: dict[str, Any]) -> dict[str, Any]:
        inner = {name: pruned(value) if isinstance(value, dict) else value for name, value in values.items()}
        return {name: value for name, value in inner.items() if value not in ({}, [])}

    return yaml_text(pruned(settings.model_dump(mode="json", exclude_none=True)))
