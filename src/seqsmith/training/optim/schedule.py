"""The learning rate and the dropout rates, which depend only on the settings and the number of the update."""

import math
from bisect import bisect_left

from seqsmith.config import Settings
from seqsmith.config.schema import DROPOUTS


def learning_rate(settings: Settings, step: int) -> float:
    """Return the rate for update `step`, counted from 1. Decays end just after the last update, so none is wasted."""
    schedule, peak = settings.schedule, settings.optimizer.lr
    floor, offset = schedule.floor or 0, schedule.offset or 0
    t = step + offset
    end = schedule.end or settings.steps + offset + 1
    hold = max(1, schedule.warmup) if schedule.hold is None else schedule.hold
    decay_start = schedule.warmup or 1 + min(0, offset)
    remaining = min(1, max(0, end - t) / max(1, end - decay_start))
    match schedule.name:
        case "linear":
            rate = floor + (peak - floor) * remaining
        case "cosine":
            rate = floor + (peak - floor) * (1 - math.cos(math.pi * remaining)) / 2
        case "inverse-sqrt" | "noam":  # these differ only in how the peak is chosen
            timescale = schedule.timescale or max(1, hold)
            rate = peak * math.sqrt(timescale / (timescale + max(0, t - hold)))
        case "constant":
            rate = peak * min(1, max(0, end - t) / (schedule.cooldown * settings.steps + 1))
        case "step":
            rate = peak * (schedule.decay or 0.5) ** max(0, (t - hold) // (schedule.timescale or 1) + 1)
    if schedule.repeat_warmup and t > schedule.warmup > 0:
        t = (t - 1) % schedule.warmup + 1
    return max(floor, rate * t / schedule.warmup if t < schedule.warmup else rate)


def dropouts(settings: Settings, step: int) -> dict[str, float]:
    """Return the model's dropout rates for update `step`."""
    changes = bisect_left(settings.schedule.dropout_steps or [], step)
    rates = {name: [getattr(settings.model, name), *(getattr(settings.schedule, name) or [])] for name in DROPOUTS}
    return {name: values[min(changes, len(values) - 1)] for name, values in rates.items()}


def describe(settings: Settings, step: int) -> str:
    """Describe the learning rate from update `step` to the end of the run."""
    first, last = learning_rate(settings, step), learning_rate(settings, settings.steps)
    top = settings.schedule.warmup - (settings.schedule.offset or 0)
    peak = f" rises to {learning_rate(settings, top):.3g} at {top}," if step < top < settings.steps else ""
    return (
        f"the learning rate is {first:.3g} at update {step},{peak} and follows the {settings.schedule.name} "
        f"schedule to {last:.3g} at {settings.steps}"
    )
