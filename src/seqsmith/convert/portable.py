"""A model on its way in or out, and exact rewrites that fit it to what another tool's classes require."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from seqsmith.config import Flat, ModelSettings, Settings, build, fill_in, flag, updated
from seqsmith.config.values import tasks_of
from seqsmith.convert.weight_map import Tensors
from seqsmith.model.layers import sinusoids
from seqsmith.model.transformer import Transformer
from seqsmith.tasks import check_model, task_of, with_task_defaults
from seqsmith.tasks.sequence_format import SequenceFormat
from seqsmith.tasks.translation import PUBLISHED_DECODING
from seqsmith.vocab import Vocabulary

_SINUSOIDS = ("sinusoidal", "sinusoidal-marian", "sinusoidal-interleaved", "sinusoidal-fairseq")


def imported_settings(chosen: Flat) -> Settings:
    """Return an imported model's settings, with defaults for what a run of ours would have learnt from its corpus."""
    defaults: Flat = {"model.init": "normal", "model.dropout": 0.1}
    if task_of(build(chosen)).translates:
        defaults |= PUBLISHED_DECODING
    if chosen.get("model.init", "normal") == "normal":
        defaults["model.init_std"] = 0.02
    settings = build(chosen)
    settings = with_task_defaults(
        fill_in(settings, {name: defaults[name] for name in defaults if settings.task in tasks_of(name)})
    )
    check_model(settings)
    return settings


@dataclass
class PortableModel:
    """The rewrites replace its settings and its tensors, and never change a tensor in place."""

    settings: Settings
    vocab: Vocabulary
    weights: Tensors  # by our names; in fp32 on the way out, and on the way in of the type that their file has
    original: dict[str, bytes] = field(default_factory=dict)  # see `Checkpoint.original`

    @property
    def architecture(self) -> ModelSettings:
        return self.settings.model

    @property
    def stacks(self) -> list[str]:
        return self.architecture.stacks.split("-")

    @property
    def command(self) -> str:
        """What the model is for: translate, generate or fill."""
        return task_of(self.settings).command

    @property
    def format(self) -> SequenceFormat:
        return task_of(self.settings).format_of(self.architecture, self.vocab)

    @property
    def table_length(self) -> int:
        """How many positions to write into a table, for a tool that cannot compute them."""
        length = self.settings.max_length
        return max(self.architecture.context_length or max(1024, 2 * length), length)

    def copy(self) -> "PortableModel":
        return replace(self, weights=dict(self.weights))

    def change(self, **architecture: Any) -> None:
        self.settings = updated(self.settings, {f"model.{name}": value for name, value in architecture.items()})

    def shapes(self) -> dict[str, torch.Size]:
        model = Transformer.on_meta_device(self.architecture, self.vocab.size, self.vocab.source.size)
        return {name: weight.shape for name, weight in model.state_dict().items()}

    def untie(self) -> None:
        """Give the source, the target and the output a table each."""
        if len(self.stacks) == 2:
            self.weights.setdefault("source_embedding", self.weights["embedding"])
        self.weights.setdefault("output_embedding", self.weights["embedding"])
        self.change(tied="none")

    def tie_equal(self) -> None:
        """Tie the tables that are equal."""
        table = self.weights["embedding"]
        for name in self.weights.keys() & {"source_embedding", "output_embedding"}:
            if self.weights[name].is_set_to(table) or torch.equal(self.weights[name], table):
                del self.weights[name]
        own_source = "source_embedding" in self.weights
        if "output_embedding" not in self.weights:
            self.change(tied="output" if own_source else "all")
        elif len(self.stacks) == 2 and not own_source:
            self.change(tied="input")

    def add_biases(self, layers: bool, output: bool) -> None:
        self.change(bias=self.architecture.bias or layers, output_bias=self.architecture.output_bias or output)
        self.weights |= {name: torch.zeros(size) for name, size in self.shapes().items() if name not in self.weights}

    def drop_zero_output_bias(self) -> None:
        if self.architecture.output_bias and not self.weights["output_bias"].any():
            del self.weights["output_bias"]
            self.change(output_bias=False)

    def tabulate_positions(self) -> None:
        """Turn sinusoids into a table of learned positions."""
        if (kind := self.architecture.positions) in _SINUSOIDS:
            table = sinusoids(torch.arange(self.table_length), self.architecture.width, kind)
            self.weights |= {f"{stack}.position_embedding": table for stack in self.stacks}
            self.change(positions="learned", max_positions=len(table))

    def recognise_sinusoids(self) -> None:
        """Undo `tabulate_positions`, if the tables hold sinusoids."""
        config, names = self.architecture, [f"{stack}.position_embedding" for stack in self.stacks]
        if config.positions != "learned" or config.width % 2:
            return
        for kind in _SINUSOIDS:
            table = sinusoids(torch.arange(config.max_positions), config.width, kind)
            if all(torch.allclose(self.weights[name].float(), table, atol=1e-3, rtol=0) for name in names):
                self.weights = {name: weight for name, weight in self.weights.items() if name not in names}
                self.change(positions=kind, max_positions=None)
                return

    def _last_norm(self) -> str | None:
        """Return the name of the norm whose output goes straight to the output layer, if there is one."""
        if self.architecture.output_transform:
            return "output_transform.norm"
        return None if self.architecture.norm_place == "post" else f"{self.stacks[-1]}.norm"

    def rescale_embeddings(self, scaled: bool) -> None:
        """Move the embeddings' scale into or out of the table. The last norm makes up for it in the output layer."""
        if self.architecture.scale_embeddings != scaled and (norm := self._last_norm()):
            factor = self.architecture.width ** (-0.5 if scaled else 0.5)
            for name in self.weights.keys() & {"embedding", "source_embedding", "output_embedding"}:
                self.weights[name] = self.weights[name] * factor
            for name in self.weights.keys() & {f"{norm}.weight", f"{norm}.bias"}:
                self.weights[name] = self.weights[name] / factor
            self.change(scale_embeddings=scaled)

    def absorb_output_bias(self) -> None:
        """Fold the output bias into the table. A layer norm's output sums to zero, so each row has a spare constant."""
        if self.architecture.output_bias and self.architecture.norm == "layer" and (norm := self._last_norm()):
            self.untie()
            table, gain, shift = (self.weights[name] for name in ("output_embedding", f"{norm}.weight", f"{norm}.bias"))
            wanted, table = table @ shift + self.weights.pop("output_bias"), table * gain
            self.weights["output_embedding"] = table + ((wanted - table.sum(1)) / self.architecture.width)[:, None]
            self.weights[f"{norm}.weight"], self.weights[f"{norm}.bias"] = torch.ones_like(gain), torch.ones_like(gain)
            self.change(output_bias=False)

    def start_from_bos(self) -> None:
        """Replace a zero start vector by BOS, and cancel BOS's embedding in the first position's vector."""
        if self.architecture.zero_start and self.architecture.positions == "learned":
            scale = self.architecture.width**0.5 if self.architecture.scale_embeddings else 1
            self.weights["decoder.position_embedding"] = table = self.weights["decoder.position_embedding"].clone()
            table[0] -= self.weights["embedding"][self.vocab.bos] * scale
            self.change(zero_start=False)

    def misfits(self, fixed: dict[str, Any]) -> list[str]:
        """Return how the architecture differs from the settings that a class fixes."""
        found = []
        for name, wanted in fixed.items():
            own = getattr(self.architecture, name)
            alike = name == "norm_eps" and {own, wanted} == {1e-5, 1e-6}  # This difference is lost in rounding.
            if not alike and (own or None) != (wanted or None):
                found.append(f"{flag(f'model.{name}')} is {own}, not {wanted}".lower())
        return found
