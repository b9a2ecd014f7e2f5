"""Writes an export's model card: where the model came from, how it was trained, its scores, and how to use it."""

import json
from pathlib import Path
from typing import Any

from seqsmith.checkpoint import Checkpoint
from seqsmith.config import everything
from seqsmith.config.loading import yaml_text
from seqsmith.config.schema import Format
from seqsmith.convert.hf.original import Original
from seqsmith.convert.snippets import snippet
from seqsmith.inference.model import TrainedModel
from seqsmith.utils.files import read_json_lines

_SETTINGS = ["max_length", "batch_tokens", "optimizer.name", "optimizer.lr", "optimizer.weight_decay", "schedule.name"]
_SETTINGS += ["schedule.warmup", "model.dropout", "label_smoothing", "lora.rank", "replay", "precision", "seed"]
_LIMITS = (
    "This export translates plain text, a sentence at a time. It lacks what `seqsmith translate` does around the "
    "model: splitting lines into sentences, keeping placeholders, tags and numbers intact, and applying glossaries."
)


def _table(heads: tuple[str, str], rows: dict[str, Any]) -> str:
    return "\n".join([f"| {' | '.join(heads)} |", "|---|---|", *(f"| {name} | {one} |" for name, one in rows.items())])


def _origin(source: dict[str, Any]) -> str:
    name = source.get("folder") or source["base_model"]
    revision = f" at revision `{source['revision']}`" if "revision" in source else ""
    licence = source.get("license_name") or source.get("license")
    terms = f"whose licence, `{licence}`, applies to it" if licence else "whose card states no licence"
    return f"It derives from `{name}`{revision}, {terms}."


def _training(checkpoint: Checkpoint) -> list[str]:
    """Describe the run. Its data's size and its scores are known only while the checkpoint is in its folder."""
    state, settings, folder = checkpoint.state, everything(checkpoint.settings), checkpoint.path.resolve().parent
    text = f"It was trained for {state['step']:,} updates, on {state['tokens']:,} target tokens in all."
    scores: dict[str, str] = {}
    if folder.name == "checkpoints" and (file := folder.parent / "data.json").exists():
        audit = json.loads(file.read_bytes())
        sizes = (f"{side['tokens']:,} {name} tokens" for name, side in audit["lengths"].items())
        text += f" The corpus has {audit['kept']:,} {audit['unit']}s, with {' and '.join(sizes)}."
        for record in read_json_lines(folder.parent / "metrics.jsonl"):
            if (record.get("kind"), record["step"]) == ("valid", state["step"]):
                where = "" if record["set"] == "valid" else f" ({record['set']})"
                numbers = (name for name, value in record.items() if isinstance(value, float) and name != "time")
                scores |= {f"{name}{where}": f"{record[name]:.4g}" for name in numbers}
    shown = {f"`{name}`": settings[name] for name in _SETTINGS if name in settings}
    parts = ["## Training", text, _table(("Setting", "Value"), shown)]
    if scores:
        caveat = "These are from the validation data, by which the checkpoint was chosen, and not from a test set."
        parts += ["## Scores", caveat, _table(("Metric", "Value"), scores)]
    return parts


def write_card(checkpoint: Checkpoint, model: TrainedModel, format: Format, folder: Path, name: str) -> None:
    """Write README.md, and the licence files of the model that this one derives from."""
    original, settings = Original(checkpoint.original), model.settings
    (kind, pipeline), pairs = model.task.card, settings.model.language_pairs
    metadata = {"library_name": "transformers" if format == "hf" else format, "pipeline_tag": pipeline}
    metadata |= {key: original.source.get(key) for key in ("license", "license_name", "license_link", "base_model")}
    count = sum(weight.numel() for weight in model.transformer.parameters())
    summary = [f"{kind} of {count:,} parameters, {'trained' if checkpoint.state else 'converted'} with seqsmith."]
    if pairs:
        summary.append(f"Its languages are {', '.join(f'{source} to {target}' for source, target in pairs)}.")
    if original.source:
        summary.append(_origin(original.source))
    front = yaml_text({key: value for key, value in metadata.items() if value})
    parts = [f"---\n{front}---", f"# {name}", " ".join(summary), "## Use", snippet(model, format, folder)]
    if model.task.translates or model.task.languages.convention:
        parts.append(_LIMITS)
    if checkpoint.state:
        parts += _training(checkpoint)
    (folder / "README.md").write_bytes(("\n\n".join(parts) + "\n").encode())
    for file, content in original.notices.items():
        (folder / file).write_bytes(content)
