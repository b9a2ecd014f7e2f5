"""The settings, described from their declarations: for an editor, and as the manual's page."""

import re
from typing import Any

from seqsmith.config.loading import FIELDS, SECTIONS
from seqsmith.config.schema import Settings


def json_schema() -> dict[str, Any]:
    """It also takes what the reader takes: dotted names, and one item in place of a list."""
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
        lines += [
            "",
            f"## {f'`{section}`' if section else 'General'}",
            "",
            "| Setting | Default | Meaning |",
            "|---|---|---|",
        ]
        for name, field in FIELDS.items():
            if name.rpartition(".")[0] == section:
                choices = ", ".join(
                    f"`{choice}`" for choice in re.findall(r"'([\w-]+)'", str(field.annotation).partition("Literal")[2])
                )
                default = "" if field.default in (None, []) else f"`{field.default}`"
                lines.append(f"| `{name}` | {default} | {field.description}{f' Of: {choices}.' * bool(choices)} |")
    return "\n".join(lines) + "\n"
