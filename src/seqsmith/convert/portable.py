"""A model on its way in or out, and exact rewrites that fit it to what another tool's classes dictate."""

from dataclasses import dataclass
from typing import Any

import torch

from seqsmith.config import Flat, ModelSettings, Settings, build, everything
from seqsmith.config.checks import check_model
from seqsmith.config.tasks import with_task_defaults
from seqsmith.convert.weight_map import Tensors
from seqsmith.model.layers import sinusoids
from seqsmith.model.transformer import Transformer
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary

_SINUSOIDS = ("sinusoidal", "sinusoidal-marian", "sinusoidal-interleaved")
# What a model needs in order to be used as it was trained, besides its shape. None of it names a file or a command.
_USAGE = ("task", "max_length", "unit", "label_smoothing", "model.source_bos", "noise.", "decoding.")


def usage(settings: Flat) -> Flat:
    return {name: value for name, value in settings.items() if name.startswith(_USAGE) and name != "noise.dictionary"}


def imported_settings(chosen: Flat) -> Settings:
    """With defaults for what a run of ours would have learnt from its corpus."""
    defaults: Flat = {"model.init": "normal", "model.init_std": 0.02, "model.dropout": 0.1}
    if chosen.get("task", "translation") == "translation":
        defaults |= {"decoding.length_ratio": 3, "decoding.piece_length": 256}
    if chosen.get("model.init", "normal") != "normal":
        del defaults["model.init_std"]
    settings = with_task_defaults(
        build(defaults | {name: value for name, value in chosen.items() if value is not None})
    )
    check_model(settings)
    return settings


@dataclass
class PortableModel:
    settings: Settings
    vocab: Vocabulary
    weights: Tensors  # in fp32, by our names

    @property
    def architecture(self) -> ModelSettings:
        return self.settings.model

    @property
    def stacks(self) -> list[str]:
        return self.architecture.stacks.split("-")

    @property
    def table_length(self) -> int:
        """Of positions, where they are computed here and must be listed there."""
        return max(1024, 2 * self.settings.max_length)

    def copy(self) -> "PortableModel":
        """The rewrites replace tensors, and never change one."""
        return PortableModel(build(everything(self.settings)), self.vocab, dict(self.weights))

    def shapes(self) -> dict[str, torch.Size]:
        model = Transformer.on_meta_device(self.architecture, self.vocab.size, self.vocab.source.size)
        return {name: weight.shape for name, weight in model.state_dict().items()}

    def untie(self) -> None:
        """Give the source, the target and the output a table each."""
        if len(self.stacks) == 2:
            self.weights.setdefault("source_embedding", self.weights["embedding"])
        self.weights.setdefault("output_embedding", self.weights["embedding"])
        self.architecture.tied = "none"

    def tie_equal(self) -> None:
        for name, tied in (("output_embedding", "output"), ("source_embedding", "all")):
            if name in self.weights and not torch.equal(self.weights[name], self.weights["embedding"]):
                return
            self.weights.pop(name, None)
            self.architecture.tied = tied  # type: ignore[assignment]

    def add_biases(self, layers: bool, output: bool) -> None:
        self.architecture.bias, self.architecture.output_bias = (
            self.architecture.bias or layers,
            self.architecture.output_bias or output,
        )
        self.weights = {name: self.weights.get(name, torch.zeros(size)) for name, size in self.shapes().items()}

    def drop_zero_output_bias(self) -> None:
        if self.architecture.output_bias and not self.weights["output_bias"].any():
            del self.weights["output_bias"]
            self.architecture.output_bias = False

    def tabulate_positions(self) -> None:
        if self.architecture.positions in _SINUSOIDS:
            count = self.table_length
            table = sinusoids(torch.arange(count), self.architecture.width, self.architecture.positions)
            self.weights |= {f"{stack}.position_embedding": table for stack in self.stacks}
            self.architecture.positions, self.architecture.max_positions = "learned", count

    def recognise_sinusoids(self) -> None:
        names = [f"{stack}.position_embedding" for stack in self.stacks]
        for kind in _SINUSOIDS if self.architecture.positions == "learned" and self.architecture.width % 2 == 0 else ():
            table = sinusoids(torch.arange(self.architecture.max_positions), self.architecture.width, kind)
            if all(torch.allclose(self.weights[name], table, atol=1e-3, rtol=0) for name in names):
                self.weights = {name: weight for name, weight in self.weights.items() if name not in names}
                self.settings.model = self.architecture.model_copy(update={"positions": kind, "max_positions": None})
                return

    def _last_norm(self) -> str | None:
        """The norm whose output goes straight to the output layer."""
        if self.architecture.output_transform:
            return "output_transform.norm"
        return None if self.architecture.norm_place == "post" else f"{self.stacks[-1]}.norm"

    def rescale_embeddings(self, scaled: bool) -> None:
        """The last norm makes up for the change in the output layer, so a tied table stays tied."""
        if self.architecture.scale_embeddings != scaled and (norm := self._last_norm()):
            factor = self.architecture.width ** (-0.5 if scaled else 0.5)
            for name in self.weights.keys() & {"embedding", "source_embedding", "output_embedding"}:
                self.weights[name] = self.weights[name] * factor
            for name in self.weights.keys() & {f"{norm}.weight", f"{norm}.bias"}:
                self.weights[name] = self.weights[name] / factor
            self.architecture.scale_embeddings = scaled

    def absorb_output_bias(self) -> None:
        """A layer norm's output sums to zero before its gain and bias, so a constant added to a row is free to use."""
        if self.architecture.output_bias and self.architecture.norm == "layer" and (norm := self._last_norm()):
            self.untie()
            table, gain, shift = (self.weights[name] for name in ("output_embedding", f"{norm}.weight", f"{norm}.bias"))
            wanted, table = table @ shift + self.weights.pop("output_bias"), table * gain
            self.weights["output_embedding"] = table + ((wanted - table.sum(1)) / self.architecture.width)[:, None]
            self.weights[f"{norm}.weight"], self.weights[f"{norm}.bias"] = torch.ones_like(gain), torch.ones_like(gain)
            self.architecture.output_bias = False

    def start_from_bos(self) -> None:
        """The first position's vector cancels BOS's."""
        if self.architecture.zero_start and self.architecture.positions == "learned":
            table = self.weights["decoder.position_embedding"].clone()
            table[0] -= self.weights["embedding"][self.vocab.bos] * self.architecture.width ** (
                self.architecture.scale_embeddings / 2
            )
            self.weights["decoder.position_embedding"], self.architecture.zero_start = table, False

    def misfits(self, fixed: dict[str, Any]) -> list[str]:
        """How the shape differs from what a class dictates. An epsilon of 1e-6 for 1e-5 is lost in rounding."""
        found = []
        for name, wanted in fixed.items():
            own = getattr(self.architecture, name)
            alike = name == "norm_eps" and {own, wanted} == {1e-5, 1e-6}
            if not alike and (own or None) != (wanted or None):
                found.append(f"--model.{name.replace('_', '-')} is {own}, not {wanted}".lower())
        return found

    def require(self, fixed: dict[str, Any], target: str) -> None:
        if misfits := self.misfits(fixed):
            raise UserError(f"{target} cannot hold this model: {'; '.join(misfits)}")
