"""Chooses the settings that a user leaves out, from the corpus and the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from seqsmith.config.presets import preset_shape
from seqsmith.config.schema import Settings, VocabKind
from seqsmith.config.values import Flat, build, given
from seqsmith.utils import UserError

if TYPE_CHECKING:
    from seqsmith.utils.sequences import Texts

ENDLESS = 10**9  # steps, for a run that only early stopping ends
REPLAY = 0.5  # the share of a continued run's tokens that come from the old corpus

# The class of a device. Classes are coarse, so that the noise in a measurement seldom changes a default.
Speed = Literal["slow", "medium", "fast"]
# Further passes gain less and less, so after one pass a run stops at about this many tokens.
_MOST_TOKENS = {"slow": 4_000_000, "medium": 400_000_000, "fast": math.inf}
_FINE_TUNING_PASSES = 3  # over the new corpus, for a published model


@dataclass(frozen=True)
class CorpusFacts:
    source_tokens: int
    target_tokens: int
    examples: int
    long_source: int  # the 99.9th percentile of the sources' lengths, in tokens
    sample: Callable[[int], list["Texts"]] = lambda count: []  # returns the texts of up to this many examples
    long_target: int = 0  # as `long_source` is


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))


def _round(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")


def speed_of(matrix_rate: float) -> Speed:
    """Return the class of an accelerator that does this many operations a second. A CPU is always slow."""
    return "slow" if matrix_rate < 5e12 else "medium" if matrix_rate < 1.2e14 else "fast"


def vocab_size(kind: VocabKind, characters: int) -> int:
    """Return a size that grows with the square root of the text, about as the number of distinct words does."""
    if kind == "words":  # the user has already chosen the segmentation
        return 64_000
    return 64 * round(_clamp(2.5 * math.sqrt(characters), 1024, 32_000) / 64)


def held_out(examples: int, characters: int) -> int:
    """Return how many examples to hold out: enough for a steady score, but few enough not to be missed."""
    few_documents = max(10, 400_000 * examples // max(1, characters))
    return min(examples // 20, few_documents, int(_clamp(examples / 100, 500, 2000)))


def choose_defaults(
    settings: Settings, stacks: str, corpus: CorpusFacts, speed: Speed, origin: Settings | None, weight_scale: float
) -> Settings:
    """Choose the architecture, the length and the optimizer. Each choice builds on the earlier ones and the user's."""
    chosen = given(settings)
    if not origin:
        _choose_architecture(chosen, stacks, corpus.target_tokens, speed)
    # A model that changes its task has nearly everything to learn about the new one.
    adapting = origin is not None and origin.task == settings.task
    # A published model knows the language already, unless it has needed more pieces for it.
    pretrained = origin is not None and origin.optimizer.lr is None and not settings.add_tokens
    _choose_length(chosen, corpus, speed, adapting, pretrained)
    if chosen.get("optimizer.name") == "adam":  # Added to the gradient, the usual decay would be far too strong.
        chosen.setdefault("optimizer.weight_decay", 0.0)
    if origin:
        _choose_safe_rate(chosen, origin, adapting, weight_scale)
    _choose_optimizer(chosen)
    _choose_regularisation(chosen, corpus.target_tokens)
    return build(chosen)


def updates_in(epochs: float, chosen: Flat, corpus: CorpusFacts) -> int:
    """Return how many updates it takes to see the corpus this many times."""
    examples = chosen.get("batch_examples")
    updates = corpus.examples / examples if examples else corpus.target_tokens / chosen["batch_tokens"]
    return math.ceil(epochs * updates / (1 - chosen.get("replay", 0)))


def _preset(tokens: int, speed: Speed) -> str:
    if tokens < 100_000:
        return "tiny"
    if tokens < (100_000_000 if speed == "slow" else 5_000_000):
        return "small"
    return "big" if speed == "fast" and tokens > 500_000_000 else "base"


def _choose_architecture(chosen: Flat, stacks: str, tokens: int, speed: Speed) -> None:
    choose = chosen.setdefault
    shape = preset_shape(choose("preset", _preset(tokens, speed)), stacks)
    max_positions = shape.pop("max_positions", 0)
    for name, value in shape.items():
        choose(f"model.{name}", value)
    width = chosen["model.width"]
    choose("model.heads", max([1, *(heads for heads in (2, 4, width // 64) if heads and width % (2 * heads) == 0)]))
    choose("model.ffn", width * (2 if chosen["model.gated"] else 4))
    if chosen["model.positions"] == "learned":
        choose("model.max_positions", max(max_positions, chosen["max_length"]))
    if chosen["model.init"] in ("normal", "uniform"):
        choose("model.init_std", 0.02)


def _choose_length(chosen: Flat, corpus: CorpusFacts, speed: Speed, adapting: bool, pretrained: bool) -> None:
    """Choose the batch size and the number of updates. A larger corpus gets larger batches and fewer passes."""
    choose, tokens = chosen.setdefault, corpus.target_tokens
    total = tokens * _clamp(10 * (500_000 / tokens) ** 0.1, 3, 20)
    total = min(total, max(_MOST_TOKENS[speed], tokens))
    if adapting:  # The run is shorter, and its larger batches disturb less of what the model knows.
        total = max(total / 2, tokens / (1 - chosen["replay"]))
    if pretrained:
        total = min(total, _FINE_TUNING_PASSES * tokens / (1 - chosen["replay"]))
    if "batch_examples" in chosen:
        average = math.ceil(chosen["batch_examples"] * tokens / corpus.examples)
        if choose("batch_tokens", average) != average:
            raise UserError("--batch-examples and --batch-tokens both set the size of an update: give one")
    wanted = math.sqrt(total) * (2 if adapting else 1)
    choose("batch_tokens", 2 ** round(math.log2(_clamp(wanted, 512, 65_536))))
    if "epochs" in chosen:
        chosen["steps"] = min(chosen.get("steps", ENDLESS), updates_in(chosen["epochs"], chosen, corpus))
    steps = choose("steps", int(_round(max(100 if pretrained else 200, total / chosen["batch_tokens"]))))
    choose("micro_batch_tokens", 4096 if speed == "slow" else 16_384)
    choose("valid_every", int(_round(_clamp(steps / (4 if adapting else 8), 100, 5000))))
    choose("save_every", min(chosen["valid_every"], 1000))
    choose("log_every", int(_round(_clamp(steps / 50, 1, 100), digits=1)))


def _peak_from_scratch(chosen: Flat) -> float:
    peak = (0.02 if chosen["optimizer.name"] == "muon" else 0.003) * min(1, 256 / chosen["model.width"]) ** 0.5
    return peak / (3 if chosen["model.norm_place"] == "post" else 1) * min(1, 300 / chosen["steps"]) ** 0.25


def _choose_safe_rate(chosen: Flat, origin: Settings, adapting: bool, weight_scale: float) -> None:
    """Choose the optimizer and the rate for a continued model.

    It keeps its optimizer, because Muon harms weights that come from Adam. Adapters are new, and so get Muon.
    """
    if rank := chosen.get("lora.rank"):
        chosen.setdefault("lora.alpha", 2 * rank)
    if rank or origin.lora.rank:  # How adapters are trained says nothing about the weights, nor the other way round.
        origin = Settings()
    name = chosen.setdefault("optimizer.name", origin.optimizer.name or ("muon" if rank else "adamw"))
    chosen.setdefault("schedule.warmup", min(500, max(1, chosen["steps"] // 15)))
    if chosen.get("schedule.name") == "noam" or "schedule.factor" in chosen:
        return
    if origin.optimizer.lr is None:
        # Adam moves a weight by about the rate, so the rate follows the weights' size. An adapter is a product of two.
        size = 0.8 * math.sqrt(weight_scale / chosen["lora.alpha"]) if rank else 0.04 * weight_scale
        safe = size / math.sqrt(chosen["model.width"]) * min(1, 20 / chosen["steps"]) ** 0.125
        safe *= 4 if name == "muon" else 1  # whose updates are that much smaller
    else:
        safe = _peak_from_scratch(chosen) * (0.2 if adapting else 0.6)
        safe = min(safe, origin.optimizer.lr) if name == origin.optimizer.name else safe
    chosen.setdefault("optimizer.lr", _round(safe))
    if adapting or origin.optimizer.lr is None:  # decay would wear away whatever the new text does not call on
        chosen.setdefault("optimizer.weight_decay", 0.01)


def _choose_optimizer(chosen: Flat) -> None:
    choose, steps, width = chosen.setdefault, chosen["steps"], chosen["model.width"]
    implied = "constant" if "schedule.cooldown" in chosen else "noam" if "schedule.factor" in chosen else "linear"
    schedule = choose("schedule.name", implied)
    if schedule == "constant":
        choose("schedule.cooldown", 0.2)
    muon = choose("optimizer.name", "adamw" if schedule == "noam" else "muon") == "muon"  # noam's rates are Adam's
    # Post-norm layers diverge at the rates, and after the short warm-up, that suit the others.
    fragile = chosen["model.norm_place"] == "post"
    choose("schedule.warmup", min(4000, steps // (15 if muon and not fragile else 5)))
    if schedule == "noam":
        peak = chosen.get("schedule.factor", 1) / math.sqrt(width * max(1, chosen["schedule.warmup"]))
        choose("optimizer.lr", peak)
        if not math.isclose(chosen["optimizer.lr"], peak) and "schedule.factor" in chosen:
            raise UserError("--optimizer.lr and --schedule.factor both set the peak rate, and disagree: give one")
    choose("optimizer.lr", _round(_peak_from_scratch(chosen)))
    choose("optimizer.betas", (0.85, 0.96) if muon else (0.9, 0.98))
    choose("optimizer.eps", 1e-9)
    choose("optimizer.clip", 1.0)


def _choose_regularisation(chosen: Flat, tokens: int) -> None:
    """Choose dropout and weight decay by how often each example is seen."""
    repeats = chosen["steps"] * chosen["batch_tokens"] * (1 - chosen.get("replay", 0)) / tokens
    chosen.setdefault("model.dropout", round(_clamp(0.05 * math.log2(repeats / 2), 0, 0.3), 2))
    # Weights remember about 1 / (rate * decay) updates. That is set to one epoch, or to half of a short run.
    decay = max(2, repeats) / (chosen["optimizer.lr"] * chosen["steps"])
    chosen.setdefault("optimizer.weight_decay", _round(min(decay, 0.5 if chosen["optimizer.name"] == "muon" else 0.1)))
