"""Refuses settings that contradict each other, or that would otherwise have no effect."""

import shutil
from collections.abc import Iterable

from seqsmith.config.schema import DROPOUTS, DecodingSettings, Settings
from seqsmith.config.values import FIELDS, flag, given, tasks_of
from seqsmith.utils import UserError
from seqsmith.utils.files import command_words

DECODED_METRICS = {"bleu", "chrf", "rouge1", "rouge2", "rougeL", "script"}  # which are computed from translations


def refuse_unused(settings: Settings, reasons: dict[tuple[str, ...], object]) -> None:
    """`reasons` maps prefixes of setting names to why such a setting has no effect, or to a false value if it has."""
    for name in given(settings):
        for prefixes, reason in reasons.items():
            if reason and name.startswith(prefixes):
                raise UserError(f"{flag(name)} would have no effect, because {reason}")


def refuse_other_tasks(names: Iterable[str], task: str) -> None:
    """Refuse the settings that only other tasks use."""
    for name in names:
        if name in FIELDS and task not in (tasks := tasks_of(name)):
            raise UserError(f"{flag(name)} would have no effect, because the task is {task}, not {' or '.join(tasks)}")


def check_vocabulary(settings: Settings) -> None:
    vocab, codes = settings.vocab, settings.onmt.codes
    if codes and not vocab.path:
        raise UserError("--onmt.codes needs its Eole vocabulary in --vocab.path. To learn both, give --vocab.kind onmt")
    uses_onmt = codes or vocab.kind == "onmt" or (vocab.path and settings.onmt.mode)
    reasons: dict[tuple[str, ...], object] = {
        ("vocab.kind",): vocab.path and "the vocabulary is given by --vocab.path",
        ("vocab.source_size", "onmt.source_codes"): not vocab.source_path and "there is no --vocab.source-path",
        ("vocab.source_path",): not vocab.path and "the target's vocabulary is not given by --vocab.path",
        ("onmt.",): not uses_onmt and "there is neither --onmt.codes nor the kind onmt",
    }
    refuse_unused(settings, reasons)


def check_request(settings: Settings, paired: bool) -> None:
    """Check all that can be checked before any data is read. `paired` says whether the examples are pairs."""
    if bool(settings.train) == bool(settings.corpora):
        raise UserError("give the training files with --train, or several corpora under `corpora`, but not both")
    per_corpus = (name for corpus in settings.corpora for name in corpus.model_dump(exclude_none=True))
    refuse_other_tasks([*given(settings), *per_corpus], settings.task)
    check_vocabulary(settings)
    noise, schedule, validation = settings.noise, settings.schedule, settings.validation
    continuing = ("add_tokens", "terms", "replay", "reset", "keep_schedule", "freeze", "previous.", "lora.")
    idle_beam = (validation.beam or 1) > 1 and DECODED_METRICS.isdisjoint(validation.metrics)
    reasons: dict[tuple[str, ...], object] = {
        ("validation.held_out",): settings.valid and "--valid gives the validation data",
        ("validation.script",): "script" not in validation.metrics and "script is not among --validation.metrics",
        ("mixing_temperature",): settings.mixing != "temperature" and f"the mixing is {settings.mixing}",
        ("validation.beam",): idle_beam and "no metric needs translations",
        ("schedule.cooldown",): schedule.name not in (None, "constant") and "only the constant schedule has one",
        ("schedule.factor",): schedule.name not in (None, "noam") and "only the noam schedule has one",
        ("schedule.hold", "schedule.timescale"): schedule.name not in ("inverse-sqrt", "step")
        and "the schedule is neither inverse-sqrt nor step",
        ("schedule.decay",): schedule.name != "step" and "only the step schedule has one",
        ("schedule.end",): schedule.name in ("inverse-sqrt", "noam", "step") and "this schedule never ends",
        continuing: not settings.origin and "no model is continued: see `seqsmith continue`",
        ("lora.alpha", "lora.targets", "lora.dropout"): not settings.lora.rank and "there is no --lora.rank",
        ("previous.train",): given(settings).get("replay") == 0 and "--replay is 0",
        ("quoted", "validation.max_length"): not paired and "the examples are not pairs",
        ("text_key",): paired and "pairs are not read from JSON",
        ("noise.rate", "noise.span", "noise.mask_"): noise.infilling is False and "infilling is switched off",
        ("noise.separator_",): noise.permutation is False and "permutation is switched off",
    }
    refuse_unused(settings, reasons)
    if {corpus.weight is not None for corpus in settings.all_corpora} != {settings.mixing == "weight"}:
        raise UserError("--mixing weight needs a weight for every corpus under `corpora`, and other mixing takes none")
    if paired and settings.overlong == "window":
        raise UserError("--overlong window cannot keep the sides of a pair aligned: give filter or slice")
    check_decoding(settings.decoding)
    _check_schedule(settings)
    _check_script(validation.script, needed="script" in validation.metrics)


def check_decoding(decoding: DecodingSettings) -> None:
    if decoding.samples and decoding.beam > 1:
        raise UserError("--beam searches, and --temperature, --top-k and --top-p sample: give one or the other")


def _check_schedule(settings: Settings) -> None:
    schedule, steps = settings.schedule, settings.schedule.dropout_steps or []
    if settings.keep_schedule and "schedule" in settings.reset:
        raise UserError("--keep-schedule and --reset schedule contradict each other")
    if schedule.name == "step" and not schedule.timescale:
        raise UserError("the step schedule needs the updates between its cuts in --schedule.timescale")
    counts = {len(rates) for name in DROPOUTS if (rates := getattr(schedule, name))}
    if (counts or {0}) != {len(steps)} or steps != sorted(set(steps)):
        raise UserError("--schedule.dropout-steps must rise, and each list of dropout rates needs a value for each")


def _check_script(script: str | None, needed: bool) -> None:
    if needed and not script:
        raise UserError("the metric script needs a command in --validation.script")
    if script:
        try:
            program = command_words(script)[0]
        except (ValueError, IndexError):
            raise UserError(f"--validation.script is not a command: {script!r}") from None
        if not shutil.which(program):
            raise UserError(f"--validation.script: {program} is not found, or is not executable")


def check_architecture(settings: Settings, stacks: str) -> None:
    """Check a model whose settings have all been chosen. `stacks` are those that its task needs."""
    model = settings.model
    if model.stacks != stacks:
        raise UserError(
            f"--task {settings.task} needs a model whose stacks are {stacks}, "
            f"and this one's are {model.stacks}: give another --preset"
        )
    if model.width % model.heads and not model.head_size:
        raise UserError(f"--model.width {model.width} is not a multiple of --model.heads {model.heads}")
    if model.heads % (model.kv_heads or 1):
        raise UserError(f"--model.heads {model.heads} is not a multiple of --model.kv-heads {model.kv_heads}")
    if model.positions == "learned":
        if model.max_positions < settings.max_length:
            raise UserError(f"--max-length {settings.max_length} exceeds --model.max-positions {model.max_positions}")
    elif model.positions == "relative":
        if model.stacks != "encoder-decoder":
            raise UserError("--model.positions relative needs a model with an encoder and a decoder")
    elif (model.head_width if model.positions == "rotary" else model.width) % 2:
        size = "--model.width / --model.heads" if model.positions == "rotary" else "--model.width"
        raise UserError(f"{model.positions} positions need {size} to be even")
    reasons: dict[tuple[str, ...], object] = {
        ("model.max_positions",): model.positions != "learned" and "the positions are not learned",
        ("model.zero_start",): model.zero_start and model.stacks == "encoder" and "there is no decoder",
        ("model.init_std",): model.init not in ("normal", "uniform") and "--model.init is not normal or uniform",
        ("model.rope_",): model.positions != "rotary" and "the positions are not rotary",
    }
    refuse_unused(settings, reasons)
