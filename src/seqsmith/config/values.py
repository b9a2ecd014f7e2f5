"""Settings as flat dictionaries by dotted name: checking them, building typed settings, and selecting by role."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from seqsmith.config.fields import NO_ROLE, Role, Section
from seqsmith.config.schema import CorpusSettings, ResolvedSettings, Settings, TaskName
from seqsmith.utils import UserError

Flat = dict[str, Any]  # by dotted name, such as model.layers
S = TypeVar("S", bound=Section)

SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Settings.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
FIELDS = {name: field for name, field in Settings.model_fields.items() if name not in SECTIONS} | {
    f"{section}.{name}": field for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()
}
ROLES = {
    name: next((one for one in field.metadata if isinstance(one, Role)), NO_ROLE) for name, field in FIELDS.items()
}


def names_with(role: Role) -> set[str]:
    """Return the names of the settings that have any of these roles."""
    return {name for name, roles in ROLES.items() if roles & role}


def select(values: Flat, role: Role) -> Flat:
    """Return those of the values whose settings have any of these roles."""
    return {name: value for name, value in values.items() if ROLES[name] & role}


def tasks_of(name: str) -> list[str]:
    """Return the tasks that a setting serves."""
    tasks = get_args(TaskName)
    return [task for task in tasks if Role[task.upper()] in ROLES[name]] or list(tasks)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-").rstrip("-")  # `from_` is --from


def flatten(values: Mapping[str, Any]) -> Flat:
    """Return the values by dotted name. Sections may be nested, names may have dashes, and None is left out."""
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
            if isinstance(item, bool) and FIELDS[name].annotation is not bool:  # pydantic would take it for 1 or 0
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


def nested(flat: Flat) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, leaf = name.rpartition(".")
        (values.setdefault(section, {}) if section else values)[leaf] = value
    return values


def build(flat: Flat) -> Settings:
    """Check the values and return them as settings. None leaves a setting unset."""
    return validate(Settings, nested({name: value for name, value in flat.items() if value is not None}))


def given(settings: Settings) -> Flat:
    """Return the settings that have been set, as plain values."""
    return flatten(settings.model_dump(mode="json", exclude_unset=True, exclude_none=True))


def everything(settings: Settings) -> Flat:
    """Return the settings that have been set, and the defaults that apply to every run."""
    chosen, values = given(settings), flatten(settings.model_dump(mode="json", exclude_none=True))
    return {name: value for name, value in values.items() if name in chosen or Role.OPTIONAL not in ROLES[name]}


def updated(settings: Settings, changes: Flat) -> Settings:
    """Return a copy with these changes. None unsets a setting."""
    return build(given(settings) | changes)


def fill_in(settings: Settings, defaults: Flat) -> Settings:
    """Return a copy in which the settings that are unset have these values."""
    return build(defaults | given(settings))


def resolved(settings: Settings) -> ResolvedSettings:
    """Return the final settings of a run, once every default has been chosen."""
    values = given(settings)
    unset = [name for name in names_with(Role.AUTO) - values.keys() if settings.task in tasks_of(name)]
    assert not unset, f"no default was chosen for {unset}"
    return validate(ResolvedSettings, nested(values))
