"""What an imported model has besides its weights. Checkpoints carry it as files, and an export gives it back."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load, save

from seqsmith.config.loading import parse_mapping
from seqsmith.convert.hf.config import NOTICES, Config, tokenizer_options
from seqsmith.convert.weight_map import Tensors
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small

_TENSORS = "unused.safetensors"
_BY_TOKEN = ("tokenizer.json", "generation.json")  # the files that are about the vocabulary's tokens
# Options that are about the publisher's machine or code, or that the export has in another place.
_STALE = {"_name_or_path", "name_or_path", "auto_map", "transformers_version", "torch_dtype", "_from_model_config"}
_STALE |= {"special_tokens_map_file", "tokenizer_file", "added_tokens_decoder"}


class Original:
    """Every part is empty for a model that was not imported."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files
        self.config = self._json("config.json")
        self.tokenizer = self._json("tokenizer.json")  # its options, and its post-processor
        self.generation = self._json("generation.json")  # as `given`, and as it was `understood` here
        self.source = self._json("source.json")  # the model's name, revision and licence, and its weights' dtype

    def _json(self, name: str) -> Config:
        return json.loads(self._files.get(name, b"{}"))

    @property
    def tensors(self) -> Tensors:
        """Those that have no use here, by their own names: a pooler, segment embeddings, or a table's first rows."""
        return load(self._files[_TENSORS]) if _TENSORS in self._files else {}

    @property
    def notices(self) -> dict[str, bytes]:
        """The licence files, which must go with every copy of the model."""
        return {name: data for name, data in self._files.items() if any(map(Path(name).match, NOTICES))}


def for_another_vocabulary(files: dict[str, bytes]) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if name not in _BY_TOKEN}


def _source(folder: Path, config: Config) -> Config:
    """Return where a model came from, and the licence that its card states. A local folder's path stays private."""
    card: Config = {}
    with suppress(UserError):  # A card is optional, and so is its metadata.
        text = read_small(folder / "README.md", "a model card", megabytes=1).decode("utf-8-sig", "replace")
        if metadata := re.match(r"\s*---\r?\n(.*?)\n---", text, re.DOTALL):
            card = parse_mapping(metadata[1], "README.md")
    source: Config = {name: card[name] for name in ("license", "license_name", "license_link") if name in card}
    cached = folder.parent.parent.name
    if folder.parent.name == "snapshots" and cached.startswith("models--"):
        return source | {"base_model": "/".join(cached.split("--")[1:]), "revision": folder.name}
    if "seqsmith" in config and "base_model" in card:
        source["base_model"] = card["base_model"]
    return source | {"folder": folder.resolve().name}


def files_of(
    folder: Path, config: Config, post_processor: Any, generation: Config, unused: Tensors, dtype: str
) -> dict[str, bytes]:
    """Return the files from which `Original` reads."""
    steps = json.loads(post_processor.__getstate__()) if post_processor else None
    parts = {
        "config.json": config,
        "tokenizer.json": tokenizer_options(folder) | {"post_processor": steps},
        "generation.json": generation,
        "source.json": _source(folder, config) | {"dtype": dtype},
    }
    files = {
        name: json.dumps({key: part[key] for key in part if key not in _STALE}, indent=1, default=str).encode()
        for name, part in parts.items()
    }
    for file in (file for pattern in NOTICES for file in folder.glob(pattern) if file.is_file()):
        files[file.name] = read_small(file, "a licence", megabytes=1)
    if unused:
        files[_TENSORS] = save({name: tensor.contiguous().clone() for name, tensor in unused.items()})
    return files
