"""Refuses settings that contradict each other, or that would otherwise have no effect."""

import shlex
import shutil

from seqsmith.config.loading import flag, given
from seqsmith.config.schema import DecodingSettings, Settings
from seqsmith.config.tasks import STACKS, is_paired, refuse_foreign
from seqsmith.utils import UserError

DROPOUTS = ("dropout", "attention_dropout", "ffn_dropout")


def refuse_unused(settings: Settings, reasons: dict[tuple[str, ...], object]) -> None:
    """`reasons` maps the starts of names to why such a setting would be idle, or to something false."""
    for name in given(settings):
        for prefixes, reason in reasons.items():
            if reason and name.startswith(prefixes):
                raise UserError(f"{flag(name)} would have no effect, because {reason}")


def check_vocabulary(settings: Settings) -> None:
    vocab, codes = settings.vocab, settings.onmt.codes
    if codes and not vocab.path:
        raise UserError(
            "--onmt.codes needs its Eole vocabulary in --vocab.path. To learn both, give --vocab.kind onmt."
        )
    refuse_unused(
        settings,
        {
            ("vocab.kind",): vocab.path and "the vocabulary is given by --vocab.path",
            ("vocab.source_size",): not vocab.source_path and "there is no --vocab.source-path",
            ("vocab.source_path",): not vocab.path and "the target's vocabulary is not given by --vocab.path",
            ("onmt.",): not (codes or vocab.kind == "onmt" or (vocab.path and settings.onmt.mode))
            and "there is neither --onmt.codes nor the kind onmt",
        },
    )


def check_request(settings: Settings) -> None:
    """What can be seen before any data is read."""
    if bool(settings.train) == bool(settings.corpora):
        raise UserError("give the training files with --train, or several corpora under `corpora`, but not both")
    refuse_foreign(given(settings), settings.task)
    check_vocabulary(settings)
    noise, schedule = settings.noise, settings.schedule
    refuse_unused(
        settings,
        {
            ("validation.held_out",): settings.valid and "--valid gives the validation data",
            ("validation.script",): "script" not in settings.validation.metrics
            and "script is not among --validation.metrics",
            ("validation.beam",): (settings.validation.beam or 1) > 1
            and not {"bleu", "chrf", "script"} & set(settings.validation.metrics)
            and "no metric needs translations",
            ("schedule.cooldown",): schedule.name not in (None, "constant") and "only the constant schedule has one",
            ("schedule.factor",): schedule.name not in (None, "noam") and "only the noam schedule has one",
            ("schedule.hold", "schedule.timescale"): schedule.name not in ("inverse-sqrt", "step")
            and "the schedule is neither inverse-sqrt nor step",
            ("schedule.decay",): schedule.name != "step" and "only the step schedule has one",
            ("schedule.end",): schedule.name in ("inverse-sqrt", "noam", "step") and "this schedule never ends",
            ("add_tokens", "terms", "replay", "reset", "keep_schedule", "freeze", "previous."): not settings.origin
            and "no model is continued: see `seqsmith continue`",
            ("previous.train",): settings.replay == 0 and "--replay is 0",
            ("quoted", "validation.max_length"): not is_paired(settings) and "the examples are not pairs",
            ("text_key",): is_paired(settings) and "pairs are not read from JSON",
            ("noise.rate", "noise.span", "noise.mask_"): noise.infilling is False and "infilling is switched off",
            ("noise.separator_",): noise.permutation is False and "permutation is switched off",
        },
    )
    if settings.keep_schedule and "schedule" in settings.reset:
        raise UserError("--keep-schedule and --reset schedule contradict each other")
    if schedule.name == "step" and not schedule.timescale:
        raise UserError("the step schedule needs the updates between its cuts in --schedule.timescale")
    check_decoding(settings.decoding)
    _check_data(settings)
    _check_validation(settings)
    changes = [values for name in DROPOUTS if (values := getattr(schedule, name)) is not None]
    steps = schedule.dropout_steps or []
    if (
        bool(steps) != bool(changes)
        or any(len(values) != len(steps) for values in changes)
        or steps != sorted(set(steps))
    ):
        raise UserError("--schedule.dropout-steps must rise, and --schedule.dropout and its kin need a value for each")


def check_decoding(decoding: DecodingSettings) -> None:
    if decoding.samples and decoding.beam > 1:
        raise UserError("--beam searches, and --temperature, --top-k and --top-p sample: give one or the other")


def _check_data(settings: Settings) -> None:
    if {corpus.weight is not None for corpus in settings.all_corpora} != {settings.mixing == "weight"}:
        raise UserError("--mixing weight needs a weight for every corpus under `corpora`, and other mixing takes none")
    if is_paired(settings) and settings.task in ("lm", "mlm"):
        raise UserError("--unit pair does not suit a language model, which reads lines or documents")
    if is_paired(settings) and settings.overlong == "window":
        raise UserError("--overlong window cannot keep the sides of a pair aligned: give filter or slice")


def _check_validation(settings: Settings) -> None:
    validation = settings.validation
    if settings.task != "translation" and (odd := {"bleu", "chrf", "script"}.intersection(validation.metrics)):
        raise UserError(f"--validation.metrics {min(odd)} is for translation, and the task is {settings.task}")
    if settings.task == "mlm" and "bits_per_byte" in validation.metrics:
        raise UserError("--validation.metrics bits_per_byte needs every token predicted, and mlm predicts a few")
    if "script" in validation.metrics and not validation.script:
        raise UserError("the metric script needs a command in --validation.script")
    if validation.script:
        try:
            program = shlex.split(validation.script)[0]
        except (ValueError, IndexError):
            raise UserError(f"--validation.script is not a command: {validation.script!r}") from None
        if not shutil.which(program):
            raise UserError(f"--validation.script: {program} is not found, or is not executable")


def check_model(settings: Settings) -> None:
    """For settings that have been resolved."""
    shape = settings.model
    if shape.stacks != STACKS[settings.task]:
        raise UserError(
            f"--task {settings.task} needs a model whose stacks are {STACKS[settings.task]}, "
            f"and this one's are {shape.stacks}: give another --preset"
        )
    if shape.width % shape.heads:
        raise UserError(f"--model.width {shape.width} is not a multiple of --model.heads {shape.heads}")
    if shape.heads % (shape.kv_heads or 1):
        raise UserError(f"--model.heads {shape.heads} is not a multiple of --model.kv-heads {shape.kv_heads}")
    if shape.positions == "learned":
        if shape.max_positions < settings.max_length:
            raise UserError(f"--max-length {settings.max_length} exceeds --model.max-positions {shape.max_positions}")
    elif (shape.width // shape.heads if shape.positions == "rotary" else shape.width) % 2:
        size = "--model.width / --model.heads" if shape.positions == "rotary" else "--model.width"
        raise UserError(f"{shape.positions} positions need {size} to be even")
    refuse_unused(
        settings,
        {
            ("model.max_positions",): shape.positions != "learned" and "the positions are not learned",
            ("model.zero_start",): shape.zero_start and shape.stacks == "encoder" and "there is no decoder",
            ("model.init_std",): shape.init not in ("normal", "uniform") and "--model.init is not normal or uniform",
            ("model.rope_base",): shape.positions != "rotary" and "the positions are not rotary",
        },
    )
