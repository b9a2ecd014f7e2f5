"""Settings in YAML files: a user's own, a run's config.yaml, and the copy in a checkpoint."""

import glob
import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from seqsmith.config.schema import Settings
from seqsmith.config.values import FIELDS, Flat, build, everything, flatten, given, nested
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small, written_by_run

CONFIG = "config.yaml"
PATH_SETTINGS = {"corpora", *(name for name, field in FIELDS.items() if "Path" in str(field.annotation))}
_MOST_VALUES = 200_000


def parse_mapping(content: bytes | str, name: Path | str, repeats: bool = False) -> dict[str, Any]:
    """With `repeats`, a key may be given again and its last value counts, as in the other tools' files."""
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError

    class LastCounts(SafeConstructor):
        def check_mapping_key(self, *_: Any, **__: Any) -> bool:
            return True

    reader = YAML(typ="safe", pure=True)
    reader.Constructor = LastCounts if repeats else SafeConstructor
    try:
        values = reader.load(content) or {}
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


def read_mapping(path: Path, repeats: bool = False) -> dict[str, Any]:
    return parse_mapping(read_small(path, "a settings file", megabytes=1), path, repeats)


def read_yaml(path: Path) -> Flat:
    values = read_mapping(path)
    try:
        return given(build(flatten(values)))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _with_paths(settings: Settings, change: Callable[[Path], Path]) -> Flat:
    """Return the settings that have been set and that name files, with each path changed."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: changed(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(changed, value))
        return (change(value) if value.is_absolute() else value).as_posix() if isinstance(value, Path) else value

    values = flatten(settings.model_dump(exclude_unset=True, exclude_none=True))
    return {name: changed(value) for name, value in values.items() if name in PATH_SETTINGS}


def shareable(settings: Settings) -> Flat:
    """Return every setting, with files by their names alone, so that nothing tells of the user's folders."""
    values = everything(settings) | _with_paths(settings, lambda path: Path(path.name))
    if script := values.get("validation.script"):
        values["validation.script"] = " ".join(word.replace("\\", "/").rpartition("/")[2] for word in script.split())
    return {name: value for name, value in values.items() if name not in ("cache", "scheduler", "workers")}


def read_run_config(run: Path) -> Flat:
    """Read a run's config.yaml. If the run has moved, a file that is gone is looked for as if it had moved too."""
    values = read_yaml(run / CONFIG)
    before = values.get("out", run)

    def moved(path: Path) -> Path:
        if path.drive.lower() != Path(before).drive.lower():  # On Windows, no relative path leads to another drive.
            return path
        there = Path(os.path.normpath(run.absolute() / os.path.relpath(path, before)))
        stays = not path.is_relative_to(before) and (path.exists() or glob.glob(str(path)))  # noqa: PTH207
        return there if not stays and (there.exists() or glob.glob(str(there))) else path  # noqa: PTH207

    return values | _with_paths(build(values), moved)


def _from_run(run: Path, written: Flat, changes: Flat) -> Flat:
    """Return what a run's own config.yaml asks for. It stands for the run that it lies in, wherever that began."""
    values, saved = read_run_config(run), {}
    for file in sorted(run.glob("checkpoints/step-*/config.yaml"), key=lambda file: (len(str(file)), file)):
        with suppress(UserError):
            saved = read_yaml(file)
    if "out" in saved and "out" in written and Path(written["out"]).name != Path(saved["out"]).name:
        values["out"] = written["out"]  # the user has edited it
    out = build({"out": changes.get("out", values.get("out", run))}).out
    if not saved or out.resolve() != run.resolve() or changes.keys() & {"train", "corpora"}:
        return values
    # The run has its settings already, and only those that were edited are the user's choice.
    edits = {name: value for name, value in values.items() if name not in PATH_SETTINGS and value != saved.get(name)}
    return edits | {name: values[name] for name in ("validation.script",) if name in values} | {"out": out}


def read_settings(config: str | PathLike[str] | None, overrides: Mapping[str, Any]) -> Settings:
    """Read the YAML file, if there is one, and apply the keywords or flags over it."""
    base, changes = read_yaml(Path(config)) if config else {}, flatten(overrides)
    if config and Path(config).name == CONFIG and CONFIG in written_by_run(Path(config).parent):
        base = _from_run(Path(config).parent, base, changes)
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
    return yaml_text(nested(everything(settings)))
