"""From a request to all that a process needs to train: the settings, the data and the state to start from."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from seqsmith.checkpoint import CONFIG, Checkpoint, Tensors
from seqsmith.config import Settings, build, defaults, given
from seqsmith.config.checks import check_model
from seqsmith.config.loading import read_run_config
from seqsmith.data.dataset import Dataset, DatasetBuilder, Loader
from seqsmith.data.findings import refuse_unsound
from seqsmith.data.replay import keep_previous, preparation_of, with_previous
from seqsmith.data.sample import Hashes
from seqsmith.distributed.group import ProcessGroup
from seqsmith.training.callbacks import Callback
from seqsmith.training.continuing import Origin
from seqsmith.training.hardware import for_hardware
from seqsmith.training.resume import MAY_CHANGE, over_stored, refusal, resumed_settings
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.state import TrainingState
from seqsmith.training.step import TrainStep
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import choose_device, choose_precision, out_of_memory
from seqsmith.utils.files import FORMAT_VERSION, remove_folder, written_by_run

_MOST_REPLAYS = 4  # of a copy of the old data that is only a part of it


@dataclass(frozen=True)
class Plan:
    """The first process makes it, and sends it to the others."""

    settings: Settings
    dataset: Dataset
    state: TrainingState
    resumed: Checkpoint | None = None


def plan_start(request: Settings, origin: Origin | None, run: RunFolder, observer: Callback) -> Plan:
    if not (request.train or request.corpora) and CONFIG in written_by_run(run.path):  # it ended before its first save
        request = over_stored(read_run_config(run.path), request)
        origin = Origin(request) if request.origin else None
    log.info("Reading the corpus...")
    with ExitStack() as stack:
        if origin:
            preparation, *old = stack.enter_context(origin.prepared(request, run.file("previous")))
        else:
            preparation, old = DatasetBuilder(request), []
        try:
            return _plan_start(request, preparation, origin, old, run, observer)
        except UserError:
            if origin:
                remove_folder(run.previous)
            raise


def _plan_start(
    request: Settings,
    preparation: DatasetBuilder,
    origin: Origin | None,
    old: list[Any],
    run: RunFolder,
    observer: Callback,
) -> Plan:
    device, carried = choose_device(request.device), dict[str, Any]()
    vocab = preparation.vocabulary(origin.vocab if origin else None)
    dataset = preparation.dataset(vocab, request.cache or run.tokens)
    if request.strict is not False:
        refuse_unsound(dataset.audit, length_chosen=bool(request.max_length))
    if request.validation.script and not dataset.valid:
        raise UserError("--validation.script would have no effect: give validation data with --valid")
    settings = defaults.fill(preparation.settings, {"device": str(device), "precision": choose_precision(device)})
    if vocab.source.pieces != vocab.pieces:
        settings = defaults.fill(settings, {"model.tied": "output"})
        if settings.model.tied == "all":
            raise UserError("the source has a vocabulary of its own, so --model.tied cannot be all")
    settings = build(given(settings) | observer.sized(settings, dataset))
    if origin:
        settings, most_steps = _with_origin(settings, dataset, origin, old[0], old[1], run, device)
        dataset = with_previous(dataset, settings, run.previous, settings.cache or run.tokens, FORMAT_VERSION)
        carried = origin.state(settings) | {"most_steps": most_steps}
    else:
        settings = defaults.resolve(settings, dataset.facts, accelerated=device.type != "cpu")
    check_model(settings)
    cursor = [0] * len(dataset.streams)
    sampler = Loader(dataset, settings.batch_tokens, settings.seed, settings.batch_examples).sampler
    for _ in range(settings.skip or 0):
        cursor = sampler.draw(cursor).cursor
    state = TrainingState(dataset.fingerprint, list(given(request)), cursor, data_version=FORMAT_VERSION, **carried)
    return _finished(Plan(settings, dataset, state), request, run, device)


def _with_origin(
    settings: Settings,
    dataset: Dataset,
    origin: Origin,
    old: Dataset | None,
    seen: Hashes,
    run: RunFolder,
    device: torch.device,
) -> tuple[Settings, int | None]:
    """Choose the settings of a continued run, and copy the old data. Also return how many updates that suffices for."""
    named, alike = settings.previous, origin.has_task_of(settings)
    gone = "the model's old data is not at hand" if alike else "the model's old data is for another task"
    if not (old or named.train):
        if settings.replay:
            raise UserError(f"--replay {settings.replay}: {gone}. Name what to replay with --previous.train.")
        if alike and settings.replay is None:
            log.warning(
                f"{gone}, so nothing is replayed, and the model may forget it. "
                "Name it with --previous.train and --previous.valid."
            )
    settings = defaults.fill(settings, {"replay": defaults.REPLAY if old or named.train else 0.0})
    unlimited = build({name: value for name, value in given(settings).items() if name not in ("steps", "epochs")})
    settings, usual = (
        defaults.resolve(one, dataset.facts, device.type != "cpu", origin.settings) for one in (settings, unlimited)
    )
    # Enough for a run of twice the length, and for one of the usual length if this one is only a trial.
    steps = max(2 * settings.steps, usual.steps)
    tokens = settings.replay * steps * settings.batch_tokens
    keep_previous(old, seen, run.previous, settings, tokens)
    in_part = old and tokens and not named.train and tokens < old.store.last_lengths(np.arange(len(old.store))).sum()
    return settings, _MOST_REPLAYS * steps if in_part else None


def plan_resumption(request: Settings, checkpoint: Checkpoint, run: RunFolder, observer: Callback) -> Plan:
    settings, state = resumed_settings(request, checkpoint), TrainingState(**checkpoint.state)
    preparation = preparation_of(settings, run.previous, checkpoint.vocab, state.data_version)
    device = choose_device(settings.device)
    moved = device.type != checkpoint.settings.device.split(":")[0].lower()
    if request.precision is None and (moved or (device.type, settings.precision) == ("cuda", "bf16")):
        settings.precision = choose_precision(device)
    stores, cache = set(run.tokens.glob("*")), settings.cache or run.tokens
    dataset = preparation.dataset(checkpoint.vocab, cache)
    if settings.origin:
        dataset = with_previous(dataset, settings, run.previous, cache, state.data_version)
    names = dict.fromkeys([*dataset.fingerprint, *state.fingerprint])
    if changed := [name for name in names if dataset.fingerprint.get(name) != state.fingerprint.get(name)]:
        for folder in set() if settings.cache else set(dataset.folders) - stores:
            remove_folder(folder)
        raise refusal(checkpoint, [f"its {name} is different" for name in changed])
    length = {name: value for name, value in observer.sized(settings, dataset).items() if name in MAY_CHANGE}
    if request.epochs:
        length["steps"] = min(
            length.get("steps") or request.steps or defaults.ENDLESS,
            defaults.updates_in(request.epochs, given(settings), dataset.facts),
        )
    elif request.steps:
        settings.epochs = None
    elif (request.train or request.corpora) and {"steps", "epochs"}.intersection(state.requested):
        # The whole command without the length that it began with asks for the usual length.
        usual = _chosen_again(settings, {"steps", "epochs"}, dataset, state, device).steps
        if usual > settings.steps:
            length["steps"], settings.epochs = usual, None
    settings = build(given(settings) | length)
    if settings.steps < state.step:
        raise UserError(f"{run.path} has already made {state.step} updates, more than --steps {settings.steps}")
    if settings.steps != checkpoint.settings.steps and settings.steps > state.step:
        if settings.steps > (state.most_steps or settings.steps):
            raise UserError(
                f"{run.path} copied only enough of the old data for {state.most_steps} updates, and replaying it more "
                "often would make the model forget the rest. Give another --out."
            )
        derived = defaults.BY_LENGTH - {*state.requested, *given(request), *length}
        # A schedule that is the old model's own stays. So does the rate, if it is not known what it followed from.
        if settings.keep_schedule or "schedule" in settings.reset or (settings.origin and not state.origin):
            derived -= {"schedule.warmup", "optimizer.lr", "optimizer.weight_decay"}
        settings = _chosen_again(settings, derived, dataset, state, device)
        state.requested += sorted(given(request).keys() & {"steps", *defaults.BY_LENGTH} - set(state.requested))
    if settings.steps > checkpoint.settings.steps:  # asking for more also overrides an early stop
        state.stalled = 0
    return _finished(Plan(settings, dataset, state, checkpoint), request, run, device)


def _chosen_again(
    settings: Settings, names: set[str], dataset: Dataset, state: TrainingState, device: torch.device
) -> Settings:
    """Return the settings with the defaults that a new run would get for `names`."""
    others = build({name: value for name, value in given(settings).items() if name not in names})
    origin = build({"task": settings.task} | state.origin) if settings.origin else None
    fresh = given(defaults.resolve(others, dataset.facts, device.type != "cpu", origin))
    return build(given(settings) | {name: fresh[name] for name in names if name in fresh})


def _finished(plan: Plan, request: Settings, run: RunFolder, device: torch.device) -> Plan:
    plan.state.stores, plan.state.streams = [folder.name for folder in plan.dataset.folders], plan.dataset.streams
    earlier = plan.resumed.settings if plan.resumed else None
    settings = for_hardware(plan.settings, request, earlier, plan.dataset, device)
    if run.smaller_passes.exists() and (size := run.smaller_passes.read_text()).isdecimal():
        settings.micro_batch_tokens = min(settings.micro_batch_tokens, int(size))
    return Plan(settings, plan.dataset, plan.state, plan.resumed)


def new_learner(plan: Plan, device: torch.device, group: ProcessGroup, *tensors: Tensors) -> TrainStep:
    vocab = plan.dataset.vocab
    try:
        return TrainStep(plan.settings, (vocab.size, vocab.source.size), device, plan.state, group, *tensors)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise UserError(f"the model and its optimizer do not fit in the memory of {device}") from None
