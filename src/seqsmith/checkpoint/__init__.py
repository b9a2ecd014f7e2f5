"""The checkpoint format: a checksummed folder of safetensors, JSON and YAML, with no pickle.

model.safetensors      the weights to use: the moving average, if the run keeps one
training.safetensors   only for resuming: the optimizer's state, and the raw weights behind an average
checkpoint.json        the format version, and where training stood
config.yaml            the run's settings, with files by their names alone
vocab.model            or whichever file the vocabulary is
original-*             if it descends from a Hugging Face model: what an export gives back besides the weights
SHA256SUMS

With LoRA, model.safetensors has only the adapters. The frozen weights are in the folder `base` beside the checkpoints.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from seqsmith.config import Settings, build, given, updated
from seqsmith.config.loading import CONFIG, PATH_SETTINGS, read_run_config, read_yaml, shareable, yaml_text
from seqsmith.config.values import nested, tasks_of
from seqsmith.model.build import Placement, build_model
from seqsmith.model.lora import merged
from seqsmith.model.transformer import Transformer
from seqsmith.tasks import check_model
from seqsmith.utils import UserError, log
from seqsmith.utils.files import FORMAT_VERSION, WINDOWS, Damaged, atomic_folder, link_target, verify
from seqsmith.vocab import Vocabulary, load_vocabulary

MODEL, TRAINING, MANIFEST = "model.safetensors", "training.safetensors", "checkpoint.json"
BASE = "base"
_ORIGINAL = "original-"

Tensors = dict[str, Tensor]
Files = dict[str, bytes]  # by name


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: Settings
    vocab: Vocabulary
    state: dict[str, Any]
    imported: Tensors | None = None  # the weights of another tool's model, which has no files of ours
    original: Files = field(default_factory=dict)  # of the imported model that this one is, or descends from

    @classmethod
    def open(cls, path: Path, for_training: bool = False) -> Self:
        """Open a checkpoint and check its files. Only training needs the training state, which can be deleted."""
        checked = verify(path, skip=() if for_training else (TRAINING,))
        if not checked.keys() >= {MODEL, MANIFEST, CONFIG}:
            raise Damaged(f"{path} is damaged: its checksums do not cover a whole checkpoint")
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format version {manifest['format_version']}: upgrade seqsmith to open it")
        settings = build(read_yaml(path / CONFIG))
        if manifest["format_version"] == 1 and settings.task in tasks_of("noise.old_boundaries"):
            settings = updated(settings, {"noise.old_boundaries": True})
        kept = (file for file in path.glob(f"{_ORIGINAL}*") if file.name in checked)
        original = {file.name.removeprefix(_ORIGINAL): file.read_bytes() for file in kept}
        return cls(path, settings, load_vocabulary(path), manifest["state"], None, original)

    def settings_in(self, run: Path) -> Settings:
        """Return the settings with the full paths of their files, which only the run's own config.yaml has."""
        own = {"clean": False} | given(self.settings)  # A run from before there was cleaning goes on without it.
        with suppress(UserError):
            found = read_run_config(run)
            names = own.keys() & {*PATH_SETTINGS, "validation.script"} | {"cache"}
            own |= {name: found[name] for name in names if name in found}
        return build(own)

    def write(self, weights: Tensors, training: Tensors, values: Iterator[Tensor] | None = None) -> None:
        """Write the checkpoint. If the tensors are sharded or on a device, `values` gives each whole, on the CPU."""
        values = values or chain(weights.values(), training.values())
        with atomic_folder(self.path) as folder:
            manifest = {"format_version": FORMAT_VERSION, "state": self.state}
            (folder / MANIFEST).write_bytes(json.dumps(manifest, indent=1).encode())
            (folder / CONFIG).write_bytes(yaml_text(nested(shareable(self.settings))).encode())
            (folder / self.vocab.filename).write_bytes(self.vocab.data)
            for name, content in self.original.items():
                (folder / f"{_ORIGINAL}{name}").write_bytes(content)
            for name, tensors in ((MODEL, weights), (TRAINING, training)):
                write_tensors(folder / name, tensors, values)

    def tensors(self, name: str) -> Tensors:
        """Return the tensors of TRAINING, if there are any, or those of MODEL with any adapters merged into them."""
        if name == MODEL:
            return self._merged(torch.float32)
        return _read_tensors(self.path / name) if self.imported is None and (self.path / name).exists() else {}

    def unmerged(self) -> Tensors:
        """Return the weights as they were trained: with LoRA, the base and the adapters."""
        if self.imported is not None:
            return self.imported
        base = _read_tensors(self._base() / MODEL) if self.settings.lora.rank else {}
        return base | _read_tensors(self.path / MODEL)

    def _merged(self, dtype: torch.dtype) -> Tensors:
        lora = self.settings.lora
        return merged(self.unmerged(), lora.scale, dtype) if lora.rank else self.unmerged()

    def _base(self) -> Path:
        """Find the frozen weights: in this checkpoint's run, or for a copy in a run that lies beside it."""
        here = self.path.resolve().parent
        for folder in (here / BASE, *sorted(here.glob(f"*/checkpoints/{BASE}"))):
            if folder.is_dir() and verify(folder, skip=(MODEL,)).get(MODEL) == self.state["base"]["sha256"]:
                verify(folder)
                return folder
        raise UserError(
            f"{self.path} holds only LoRA's adapters, and the weights that they adapt are not beside it. "
            f"Copy the folder checkpoints/{BASE} of its run to {here / BASE}."
        )

    def model(self, device: torch.device, dtype: torch.dtype) -> Transformer:
        check_model(self.settings)
        sizes = self.vocab.size, self.vocab.source.size
        try:
            return build_model(self.settings.model, sizes, dtype, Placement(device), self._merged(dtype))
        except RuntimeError as error:
            raise UserError(f"{self.path / MODEL} does not fit the settings beside it. {error}") from None


def _read_tensors(path: Path) -> Tensors:
    mapped = load_file(path)
    # Windows does not delete a file that is mapped, and the run must be able to prune its checkpoints.
    return {name: tensor.clone() for name, tensor in mapped.items()} if WINDOWS else mapped


def write_tensors(path: Path, tensors: Tensors, values: Iterator[Tensor], in_bf16: Collection[str] = ()) -> None:
    """Write safetensors' format one tensor at a time. Its own library would need them all in memory at once."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        kind, size = ("BF16", 2) if name in in_bf16 else ("F32", 4)
        start, end = end, end + size * tensor.numel()
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, value in zip(tensors, values, strict=False):
            bits, kind = (value.bfloat16().view(torch.int16), "<i2") if name in in_bf16 else (value.float(), "<f4")
            file.write(bits.numpy().astype(kind, order="C", copy=False).data)


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """Return the step-N folders of a run by step, newest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in checkpoints.glob("step-*"))
    return {step: checkpoints / f"step-{step}" for step in sorted((int(m[1]) for m in matches if m), reverse=True)}


def first_intact(paths: list[Path], for_training: bool = False) -> Checkpoint:
    """Open the first of these checkpoints that is not damaged."""
    for path in paths[:-1]:
        try:
            return Checkpoint.open(path, for_training)
        except Damaged as damage:
            log.warning(f"{damage}. Falling back to an earlier checkpoint.")
    return Checkpoint.open(paths[-1], for_training)


def read_state(path: Path) -> dict[str, Any]:
    """Return where training stood at a checkpoint, without reading its tensors. It is empty if that is damaged."""
    with suppress(Damaged, OSError):
        if MANIFEST in verify(path, skip=(MODEL, TRAINING)):
            return json.loads((path / MANIFEST).read_bytes())["state"]
    return {}


def find_checkpoint(model: Path) -> Checkpoint:
    """Open a checkpoint, or the best one of a run. Links are not relied on, because archives lose them."""
    model = (model.is_file() and link_target(model)) or model
    if (model / MANIFEST).exists():
        return Checkpoint.open(model)
    linked = model.name in ("best", "last") and model.parent.name == "checkpoints"
    if not (saved := saved_steps(model.parent if linked else model / "checkpoints")):
        problem = "holds no checkpoint" if model.exists() else "does not exist"
        raise UserError(f"{model} {problem}. A model is a run, a checkpoint, a Hugging Face folder or name, or a .npz.")
    paths = list(saved.values())
    best = None if linked and model.name == "last" else _best_step(paths)
    return first_intact(sorted(paths, key=lambda path: path.name != f"step-{best}"))


def _best_step(newest_first: list[Path]) -> int | None:
    for path in newest_first:
        if state := read_state(path):
            return state["best_step"]
        log.warning(f"{path} is damaged. Falling back to the best checkpoint that an earlier one knew.")
    return None
