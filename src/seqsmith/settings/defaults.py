"""Chooses the settings that a user leaves out, from the corpus and the device."""

import math
from dataclasses import dataclass

from seqsmith.errors import UserError
from seqsmith.settings.presets import preset_shape
from seqsmith.settings.reading import Flat, build, given
from seqsmith.settings.schema import Settings, VocabKind
from seqsmith.settings.tasks import STACKS


@dataclass(frozen=True)
class CorpusFacts:
    source_tokens: int
    target_tokens: int
    long_source: int  # tokens; all but one source in a thousand are no longer


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))


def _round(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")


def fill(settings: Settings, defaults: Flat) -> Settings:
    return build(defaults | given(settings))


def vocab_size(kind: VocabKind, characters: int) -> int:
    """Distinct words grow about as the square root of the text, and so does the vocabulary."""
    if kind == "words":  # the user has already chosen the segmentation
        return 64_000
    return 64 * round(_clamp(2.5 * math.sqrt(characters), 1024, 32_000) / 64)


def held_out(examples: int, characters: int) -> int:
    """Enough for a steady score, and little enough to be quick and not to be missed."""
    few_documents = max(10, 400_000 * examples // max(1, characters))
    return min(examples // 20, few_documents, int(_clamp(examples / 100, 500, 2000)))


def resolve(settings: Settings, corpus: CorpusFacts, accelerated: bool) -> Settings:
    """Each choice may build on the earlier ones, whether they were made here or by the user."""
    chosen = given(settings)
    _choose_shape(chosen, STACKS[settings.task], corpus.target_tokens, accelerated)
    _choose_length(chosen, corpus.target_tokens, accelerated)
    _choose_optimizer(chosen)
    _choose_regularisation(chosen, corpus.target_tokens)
    if settings.task == "translation":
        chosen.setdefault("decoding.length_ratio", _round(max(2, 2 * corpus.target_tokens / corpus.source_tokens)))
        chosen.setdefault("decoding.piece_length", max(8, corpus.long_source))
    return build(chosen)


def _preset(tokens: int, accelerated: bool) -> str:
    if tokens < 100_000:
        return "tiny"
    if tokens < (5_000_000 if accelerated else 100_000_000):
        return "small"
    return "big" if accelerated and tokens > 500_000_000 else "base"


def _choose_shape(chosen: Flat, stacks: str, tokens: int, accelerated: bool) -> None:
    choose = chosen.setdefault
    shape = preset_shape(choose("preset", _preset(tokens, accelerated)), stacks)
    max_positions = shape.pop("max_positions", 0)
    for name, value in shape.items():
        choose(f"model.{name}", value)
    width = chosen["model.width"]
    choose("model.heads", max([1, *(heads for heads in (2, 4, width // 64) if heads and width % (2 * heads) == 0)]))
    choose("model.ffn", width * (2 if chosen["model.gated"] else 4))
    if chosen["model.positions"] == "learned":
        choose("model.max_positions", max(max_positions, chosen["max_length"]))
    if chosen["model.init"] == "normal":
        choose("model.init_std", 0.02)


def _choose_length(chosen: Flat, tokens: int, accelerated: bool) -> None:
    """Larger corpora bear larger batches, and need fewer passes."""
    choose = chosen.setdefault
    total = tokens * _clamp(10 * (500_000 / tokens) ** 0.1, 3, 20)
    if not accelerated:  # further passes gain less and less, and on a CPU they cost hours
        total = min(total, max(4_000_000, tokens))
    batch = choose("batch_tokens", 1 << round(math.log2(_clamp(total**0.5, 512, 65_536))))
    steps = choose("steps", int(_round(max(200, total / batch))))
    choose("micro_batch_tokens", 16_384 if accelerated else 4096)
    choose("valid_every", int(_round(_clamp(steps / 8, 100, 5000))))
    choose("save_every", min(chosen["valid_every"], 1000))
    choose("log_every", int(_round(_clamp(steps / 50, 1, 100), digits=1)))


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
    peak = (0.02 if muon else 0.003) * min(1, 256 / width) ** 0.5 / (3 if fragile else 1)
    choose("optimizer.lr", _round(peak * min(1, 300 / steps) ** 0.25))
    choose("optimizer.betas", (0.85, 0.96) if muon else (0.9, 0.98))
    choose("optimizer.eps", 1e-9)
    choose("optimizer.clip", 1.0)


def _choose_regularisation(chosen: Flat, tokens: int) -> None:
    """Regularisation answers repetition: how often each example is seen."""
    repeats = chosen["steps"] * chosen["batch_tokens"] / tokens
    chosen.setdefault("model.dropout", round(_clamp(0.05 * math.log2(repeats / 2), 0, 0.3), 2))
    # Weights remember about 1 / (rate * decay) updates. That is set to one epoch, or to half of a short run.
    decay = max(2, repeats) / (chosen["optimizer.lr"] * chosen["steps"])
    chosen.setdefault("optimizer.weight_decay", _round(min(decay, 0.5 if chosen["optimizer.name"] == "muon" else 0.1)))
