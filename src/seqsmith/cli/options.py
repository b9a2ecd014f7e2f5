"""Flags that several commands share. Those that are settings are derived from the settings' declarations."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from seqsmith.config import Flat, flag
from seqsmith.config.fields import has_shown_default
from seqsmith.config.values import FIELDS, SECTIONS

Command = Callable[..., None]

Model = Annotated[Path, Parameter(help="A run, a checkpoint, a Hugging Face folder or name, or a Marian .npz.")]
Vocab = Annotated[Path, Parameter(help="A vocabulary file, or any model.")]
Config = Annotated[Path | None, Parameter(help="A YAML file of settings. Flags override it.")]
Input = Annotated[Path | None, Parameter(help="Read this file, which may be compressed, and not stdin.")]
Test = Annotated[list[Path], Parameter(help="The test files: a source and a target, a TSV, or text.")]
Json = Annotated[bool, Parameter(negative=False, help="Print JSON.")]

TRAINING_FLAGS = [name for name in FIELDS if name != "corpora"]  # a list of corpora needs YAML

_GROUPS = {name: Group(name.capitalize() or "Settings", sort_key=order) for order, name in enumerate(["", *SECTIONS])}


def _plain(annotation: Any) -> Any:
    """Return the type that the parser needs. Checking the value is left to the settings, as for YAML and Python."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (list, tuple):
        return origin[tuple(map(_plain, arguments))]
    return annotation if origin in (None, Literal) else _plain(arguments[0])


def with_settings(*names: str, within: str = "") -> Callable[[Command], Command]:
    """Do `with_flags` for the training settings with these names."""
    return with_flags({name: FIELDS[name] for name in names}, within)


def with_flags(fields: Mapping[str, FieldInfo], within: str = "") -> Callable[[Command], Command]:
    """Give a command a flag for each setting, less the prefix `within`.

    The command's `settings` argument gets only those that were typed, so that they override a file or a
    model and defaults do not.
    """
    keys = {name.replace(".", "__"): name for name in fields}

    def decorate(command: Command) -> Command:
        def wrapper(*arguments: Any, **keywords: Any) -> None:
            typed: Flat = {name: keywords.pop(key) for key, name in keys.items() if key in keywords}
            command(*arguments, settings=typed, **keywords)

        parameters = [item for item in inspect.signature(command).parameters.values() if item.name != "settings"]
        parameters += [_parameter(key, name, fields[name], within) for key, name in keys.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {item.name: item.annotation for item in parameters}
        wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
        return wrapper

    return decorate


def _parameter(key: str, name: str, field: FieldInfo, within: str) -> inspect.Parameter:
    required, inherited = field.is_required(), bool(within) and name.startswith(within)
    option = Parameter(
        name=flag(name.removeprefix(within)),
        help=field.description,
        group=_GROUPS[name.rpartition(".")[0]],
        show_default=str(field.default) if has_shown_default(field) and not inherited else False,
    )
    annotation = Annotated[_plain(field.annotation) | None, option]  # type: ignore[valid-type]
    default = inspect.Parameter.empty if required else None
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
