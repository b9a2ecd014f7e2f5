"""The learning rate and dropout, as functions of the update alone."""

import math
from bisect import bisect_left

from seqsmith.settings.checks import DROPOUTS
from seqsmith.settings.schema import Settings


def learning_rate(settings: Settings, step: int) -> float:
    """For update `step`, counted from 1. Decays reach zero just after the last update, so none is wasted."""
    schedule, peak, end = settings.schedule, settings.optimizer.lr, settings.steps + 1
    if step <= schedule.warmup:
        return peak * step / schedule.warmup
    start = max(1, schedule.warmup)
    remaining = (end - step) / (end - start)
    match schedule.name:
        case "linear":
            return peak * remaining
        case "cosine":
            return peak * (1 - math.cos(math.pi * remaining)) / 2
        case "inverse-sqrt" | "noam":  # which differ only in how the peak is chosen
            return peak * math.sqrt(start / step)
        case "constant":
            return peak * min(1, (end - step) / (schedule.cooldown * settings.steps + 1))


def dropouts(settings: Settings, step: int) -> dict[str, float]:
    """The model's dropout settings for update `step`."""
    changes = bisect_left(settings.schedule.dropout_steps or [], step)
    rates = {name: [getattr(settings.model, name), *(getattr(settings.schedule, name) or [])] for name in DROPOUTS}
    return {name: values[min(changes, len(values) - 1)] for name, values in rates.items()}


def describe(settings: Settings, step: int) -> str:
    """What the rate does from update `step` on."""
    rates = [learning_rate(settings, t) for t in (step, settings.steps)]
    rising = step < settings.schedule.warmup < settings.steps
    peak = f" rises to {settings.optimizer.lr:.3g} at {settings.schedule.warmup}," * rising
    return (
        f"the learning rate is {rates[0]:.3g} at update {step},{peak} and follows the {settings.schedule.name} "
        f"schedule to {rates[1]:.3g} at {settings.steps}"
    )
