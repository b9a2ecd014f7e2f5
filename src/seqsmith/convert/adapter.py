"""Writes a LoRA run's adapters as PEFT saves them."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from seqsmith.checkpoint import Checkpoint, Tensors
from seqsmith.config.schema import LoraSettings
from seqsmith.convert.hf.config import write_json
from seqsmith.convert.hf.families import FAMILIES
from seqsmith.convert.hf.original import Original
from seqsmith.convert.locate import locate
from seqsmith.convert.weight_map import WeightMap
from seqsmith.model.lora import TRAINED_ROWS, is_trained, with_rows_merged
from seqsmith.model.transformer import VOCABULARY_TENSORS, Transformer
from seqsmith.utils import UserError

_TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}


class LoraExport:
    """An adapter needs the model that it adapts. That is a published one, or else it is written into the folder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.settings.lora.rank:
            raise UserError("--format peft is for a run that was trained with --lora.rank. Give --format hf.")
        self._settings, self._weights = checkpoint.settings, checkpoint.unmerged()
        self._has_rows = any(name.startswith(TRAINED_ROWS) for name in self._weights)
        frozen = {name: one for name, one in with_rows_merged(self._weights).items() if not is_trained(name)}
        # This is the model without its adapters, but with the rows that were trained.
        self.base = replace(
            checkpoint, settings=self._settings.model_copy(update={"lora": LoraSettings()}), imported=frozen
        )
        # PEFT can resize a language model's table. Others have output biases and token ids that it would leave behind.
        usable = checkpoint.state["base"].get("published") and (
            self._settings.model.stacks == "decoder" or not self._has_rows
        )
        source = Original(checkpoint.original).source if usable else {}
        self._name: str | None = source.get("folder") or source.get("base_model")
        self._revision: str | None = source.get("revision")
        self.original: Path | None = None  # the published model's folder, if it is at hand
        origin = checkpoint.settings_in(checkpoint.path.resolve().parents[1]).origin
        if "folder" not in source and self._name:
            with suppress(UserError):
                self.original = locate(Path(f"{self._name}@{self._revision}"))[0]
        elif origin and origin.name == self._name and (origin / "config.json").exists():
            # A path from the working folder lets PEFT find the model, and tells nothing of the folders above it.
            self.original, near = origin, origin.is_relative_to(Path.cwd())
            self._name = origin.relative_to(Path.cwd()).as_posix() if near else origin.name

    def _factors(self, names: WeightMap) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Return A and B by the class's name for each layer. One that joins several of ours adds up their ranks."""
        weights, joined = self._weights, defaultdict[str, list[str]](list)
        for name in Transformer.on_meta_device(self._settings.model, 1, 1).state_dict():
            joined[names.name(name).removesuffix(".weight")].append(name.removesuffix("weight"))
        factors = {}
        for layer, parts in joined.items():
            if adapted := [part for part in parts if f"{part}adapter.a" in weights]:
                blocks = (
                    weights.get(f"{part}adapter.b", torch.zeros(len(weights[f"{part}weight"]), 0)) for part in parts
                )
                factors[layer] = torch.cat([weights[f"{part}adapter.a"] for part in adapted]), torch.block_diag(*blocks)
        return factors

    def write(self, folder: Path, class_name: str, name: str) -> None:
        """Add the adapter to the export of `base`, or put it in its place. The folder will be called `name`."""
        lora, config = self._settings.lora, self._settings.model
        family = next(one for one in FAMILIES.values() if one.class_name == class_name)
        factors, whole = self._factors(family.weights_of(config)), load_file(folder / "model.safetensors")
        tensors: Tensors = {}
        for layer, (a, b) in factors.items():
            tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
        if self._name and self._has_rows:
            tables = whole.keys() & {family.shared, *map(family.weights.name, VOCABULARY_TENSORS)}
            tensors |= {table: whole[table].clone() for table in tables}
        # Servers expect short names, such as q_proj, but those must not match any other layer.
        short = {layer.rpartition(".")[2] for layer in factors}
        layers = {key.removesuffix(".weight") for key in whole}
        exact = {layer for layer in layers if layer.rpartition(".")[2] in short} == factors.keys()
        ranks = {layer.rpartition(".")[2]: len(a) for layer, (a, _) in factors.items() if len(a) != lora.rank}
        options = {
            "peft_type": "LORA",
            "task_type": _TASK_TYPES.get(config.stacks),
            "base_model_name_or_path": self._name or name,
            "revision": self._revision,
            "r": lora.rank,
            "lora_alpha": lora.scale * lora.rank,
            "lora_dropout": lora.dropout,
            "target_modules": sorted(short if exact else factors),
            "rank_pattern": ranks,
            "alpha_pattern": {layer: lora.scale * rank for layer, rank in ranks.items()},
            "fan_in_fan_out": family.weights.transposed != WeightMap([]).transposed,
            "inference_mode": True,
        }
        write_json(folder / "adapter_config.json", options)
        prefixed = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
        save_file(prefixed, folder / "adapter_model.safetensors", {"format": "pt"})
        del whole  # Windows does not delete a file that is mapped.
        for file in ("config.json", "model.safetensors") if self._name else ():
            (folder / file).unlink()
