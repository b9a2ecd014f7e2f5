"""The learning rate, as a function of the update alone."""

import math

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
        case "inverse-sqrt":
            return peak * math.sqrt(start / step)
        case "constant":
            return peak * min(1, (end - step) / (schedule.cooldown * settings.steps + 1))


def describe(settings: Settings, step: int) -> str:
    """What the rate does from update `step` on."""
    rates = [learning_rate(settings, t) for t in (step, settings.steps)]
    rising = step < settings.schedule.warmup < settings.steps
    peak = f" rises to {settings.optimizer.lr:.3g} at {settings.schedule.warmup}," * rising
    return (
        f"the learning rate is {rates[0]:.3g} at update {step},{peak} and follows the {settings.schedule.name} "
        f"schedule to {rates[1]:.3g} at {settings.steps}"
    )
