"""Chooses the settings that a user leaves out, from the corpus and the device."""

import math
from dataclasses import dataclass

from seqsmith.settings.presets import PRESETS
from seqsmith.settings.reading import Flat, build, given
from seqsmith.settings.schema import Settings, VocabKind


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


def held_out(examples: int) -> int:
    return min(examples // 20, int(_clamp(examples / 100, 500, 2000)))


def _preset(tokens: int, accelerated: bool) -> str:
    if tokens < 100_000:
        return "tiny"
    if tokens < (5_000_000 if accelerated else 100_000_000):
        return "small"
    return "big" if accelerated and tokens > 500_000_000 else "base"


def resolve(settings: Settings, corpus: CorpusFacts, accelerated: bool) -> Settings:
    """Each choice may build on the earlier ones, whether they were made here or by the user."""
    tokens, chosen = corpus.target_tokens, given(settings)
    choose = chosen.setdefault

    for name, value in PRESETS[choose("preset", _preset(tokens, accelerated))].items():
        choose(f"model.{name}", value)
    width = chosen["model.width"]
    choose(
        "model.heads",
        max(heads for heads in (1, 2, 4, max(1, width // 64)) if width % (2 * heads) == 0 or heads == 1),
    )
    choose("model.ffn", width * (2 if chosen["model.gated"] else 4))

    # Larger corpora bear larger batches, and need fewer passes.
    batch = choose("batch_tokens", 1 << round(math.log2(_clamp(3 * math.sqrt(tokens), 512, 65_536))))
    passes = _clamp(10 * (500_000 / tokens) ** 0.1, 3, 20)
    steps = choose("steps", int(_round(max(200, passes * tokens / batch))))
    choose("micro_batch_tokens", 16_384 if accelerated else 4096)

    # Regularisation answers repetition: how often each example is seen, and how few there are.
    repeats = steps * batch / tokens
    ceiling = _clamp(0.25 - 0.075 * math.log10(tokens / 500_000), 0.1, 0.3)
    choose("model.dropout", round(_clamp(0.1 * math.log2(repeats / 2), 0, ceiling), 2))

    # Post-norm layers diverge at the rates, and after the short warm-up, that suit the others.
    fragile = chosen["model.norm_place"] == "post"
    muon = choose("optimizer.name", "muon") == "muon"
    peak = (0.02 if muon else 0.003) * min(1, 256 / width) ** 0.5 / (3 if fragile else 1)
    choose("optimizer.lr", _round(peak * min(1, 300 / steps) ** 0.25))
    choose("optimizer.betas", (0.85, 0.96) if muon else (0.9, 0.98))
    choose("optimizer.eps", 1e-9)
    choose("optimizer.weight_decay", 0.1)
    choose("optimizer.clip", 1.0)
    if choose("schedule.name", "constant" if "schedule.cooldown" in chosen else "linear") == "constant":
        choose("schedule.cooldown", 0.2)
    choose("schedule.warmup", min(4000, steps // (15 if muon and not fragile else 5)))
    choose("weight_smoothing", 0.0)

    choose("valid_every", int(_round(_clamp(steps / 8, 100, 5000))))
    choose("save_every", min(chosen["valid_every"], 1000))
    choose("log_every", int(_round(_clamp(steps / 50, 1, 100), digits=1)))
    choose("validation.metrics", ["script", "bleu", "chrf"] if settings.validation.script else ["bleu", "chrf"])
    choose("decoding.length_ratio", _round(max(2, 2 * tokens / corpus.source_tokens)))
    choose("decoding.piece_length", max(8, corpus.long_source))
    return build(chosen)
