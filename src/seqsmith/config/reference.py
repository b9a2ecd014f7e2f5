"""Describes the settings from their declarations: as a JSON Schema for editors, and as the manual's page."""

import re
from typing import Any

from seqsmith.config.fields import has_shown_default
from seqsmith.config.schema import Settings
from seqsmith.config.values import FIELDS, SECTIONS, tasks_of


def json_schema() -> dict[str, Any]:
    """Return a schema that, like the reader, also allows dotted names and one item in place of a list."""
    schema = Settings.model_json_schema()
    for definition in (schema, *schema["$defs"].values()):
        for name, field in definition["properties"].items():
            field.pop("title", None)
            if field.get("default", 0) is None:
                del field["default"]
            if field.get("type") == "array" and field.get("items", {}).get("type") == "string":
                definition["properties"][name] = {
                    "description": field.pop("description"),
                    "anyOf": [field, field["items"]],
                }
    for section, kind in SECTIONS.items():
        inner = schema["$defs"][kind.__name__]["properties"]
        schema["properties"] |= {f"{section}.{name}": field for name, field in inner.items()}
    return schema


def manual_page() -> str:
    lines = [
        "# Settings",
        "",
        "Made from the code by `make docs`. Each setting has one name in YAML, in Python and, with dashes, as a flag.",
        "One with no default here is unset, or follows the [preset, the corpus and the device](training.md#defaults).",
    ]
    for section in ("", *SECTIONS):
        lines += ["", f"## `{section}`" if section else "## General", ""]
        lines += ["| Setting | Default | Tasks | Meaning |", "|---|---|---|---|"]
        lines += [_row(name) for name in FIELDS if name.rpartition(".")[0] == section]
    return "\n".join(lines) + "\n"


def _row(name: str) -> str:
    field, tasks = FIELDS[name], tasks_of(name)
    default = f"`{field.default}`" if has_shown_default(field) else ""
    meaning = str(field.description)
    if choices := re.findall(r"'([\w-]+)'", str(field.annotation).partition("Literal")[2]):
        meaning += " Choices: " + ", ".join(f"`{choice}`" for choice in choices) + "."
    return f"| `{name}` | {default} | {'all' if tasks == tasks_of('task') else ', '.join(tasks)} | {meaning} |"
