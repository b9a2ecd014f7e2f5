"""What a run says before it trains."""

from seqsmith.checkpoint import CONFIG
from seqsmith.console import log
from seqsmith.corpus.findings import summary
from seqsmith.settings.defaults import BY_LENGTH, ENDLESS
from seqsmith.settings.reading import everything, flag
from seqsmith.training import schedule
from seqsmith.training.continuing import Origin
from seqsmith.training.hardware import parameter_count
from seqsmith.training.planning import Plan


def announce(plan: Plan, origin: Origin | None, written: bool = True) -> None:
    settings, dataset, shape, step = plan.settings, plan.dataset, plan.settings.model, plan.state.step
    for line in summary(dataset.audit):
        log.info(line)
    for line in dataset.audit["warnings"]:
        log.warning(line)
    for line in origin.plan(settings, dataset.vocab, bool(dataset.previous)) if origin else ():
        log.info(line)
    layers = f"{shape.layers}" + f"+{shape.decoder_layers or shape.layers}" * (shape.stacks == "encoder-decoder")
    log.info(
        f"Model: {f'preset {settings.preset}, ' if settings.preset else ''}"
        f"{layers} layer{'s' * (layers != '1')} of width {shape.width}, "
        f"{parameter_count(settings, dataset):,} parameters, dropout {shape.dropout}."
    )
    batch = f"{settings.batch_examples} examples" if settings.batch_examples else f"{settings.batch_tokens} tokens"
    epochs = settings.steps * settings.batch_tokens * (1 - (settings.replay or 0)) / dataset.facts.target_tokens
    length = f"{settings.steps} updates of {batch} ({epochs:.1f} epochs)"
    shared = f", {settings.parallel}-parallel over {settings.processes} processes" * (settings.processes > 1)
    log.info(
        f"Plan: {length if settings.steps < ENDLESS else f'updates of {batch}, until it is stopped,'} with "
        f"{settings.optimizer.name} at {settings.optimizer.lr:g}, in {settings.precision} on {settings.device}"
        f"{shared}.{f' Every setting is in {settings.out / CONFIG}.' * written}"
    )
    if late := [change for change in settings.schedule.dropout_steps or () if change >= settings.steps]:
        log.warning(f"the run ends before dropout changes at update {late[0]} (--schedule.dropout-steps)")
    if plan.resumed and step < settings.steps:
        log.info(f"Resuming from update {step}.")
        if settings.steps != (earlier := plan.resumed.settings.steps):
            log.info(f"--steps was {earlier} and is now {settings.steps}: {schedule.describe(settings, step + 1)}.")
            before, now = everything(plan.resumed.settings), everything(settings)
            changes = [f"{flag(name)} {now[name]:g}" for name in sorted(BY_LENGTH) if now[name] != before[name]]
            if changes:
                log.info(f"For the new length, these are now: {', '.join(changes)}.")
    elif plan.resumed:
        limit = "epochs" if settings.epochs else "steps"
        log.info(f"This run has already made its {step} updates. To go on, give more --{limit}.")
