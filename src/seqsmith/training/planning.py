"""From a request to all that a process needs to train: the settings, the data and the state to start from."""

from dataclasses import dataclass

import torch

from seqsmith.checkpoint import CONFIG, Checkpoint
from seqsmith.console import log
from seqsmith.corpus.dataset import Dataset, Loader, Preparation
from seqsmith.corpus.replay import keep_previous, old_dataset, with_previous
from seqsmith.device import choose_device, choose_precision, out_of_memory
from seqsmith.errors import UserError
from seqsmith.files import remove_folder
from seqsmith.settings import defaults
from seqsmith.settings.checks import check_model
from seqsmith.settings.reading import build, given, read_yaml
from seqsmith.settings.schema import Settings
from seqsmith.settings.tasks import is_paired
from seqsmith.training.continuing import Origin
from seqsmith.training.group import Group
from seqsmith.training.hardware import for_hardware
from seqsmith.training.learner import Learner
from seqsmith.training.observer import Observer
from seqsmith.training.resuming import MAY_CHANGE, over_stored, refusal, resumed_settings
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.state import TrainingState


@dataclass(frozen=True)
class Plan:
    """The first process makes it, and sends it to the others."""

    settings: Settings
    dataset: Dataset
    state: TrainingState
    resumed: Checkpoint | None = None


def plan_start(request: Settings, origin: Origin | None, run: RunFolder, observer: Observer) -> Plan:
    if not (request.train or request.corpora) and (run.path / CONFIG).exists():  # it ended before its first save
        request = over_stored(read_yaml(run.path / CONFIG), request)
        origin = Origin(request) if request.origin else None
    preparation, device = Preparation(origin.inherited(request) if origin else request), choose_device(request.device)
    log.info("Reading the corpus...")
    vocab = preparation.vocabulary(origin.vocab if origin else None)
    dataset = preparation.dataset(vocab, request.cache or run.tokens)
    if request.validation.script and not dataset.valid:
        raise UserError("--validation.script would have no effect: give validation data with --valid")
    settings = defaults.fill(preparation.settings, {"device": str(device), "precision": choose_precision(device)})
    if vocab.source.pieces != vocab.pieces:
        settings = defaults.fill(settings, {"model.tied": "output"})
        if settings.model.tied == "all":
            raise UserError("the source has a vocabulary of its own, so --model.tied cannot be all")
    settings = build(given(settings) | observer.sized(settings, dataset))
    if origin:
        settings, dataset = _with_origin(settings, dataset, origin, run, device)
    else:
        settings = defaults.resolve(settings, dataset.facts, accelerated=device.type != "cpu")
    check_model(settings)
    cursor = [0] * len(dataset.streams)
    sampler = Loader(dataset, settings.batch_tokens, settings.seed, settings.batch_examples).sampler
    for _ in range(settings.skip or 0):
        cursor = sampler.draw(cursor).cursor
    carried = origin.state(settings) if origin else {}
    state = TrainingState(dataset.fingerprint, list(given(request)), cursor, **carried)
    return _finished(Plan(settings, dataset, state), request, run, device)


def _with_origin(
    settings: Settings, dataset: Dataset, origin: Origin, run: RunFolder, device: torch.device
) -> tuple[Settings, Dataset]:
    checkpoint, named = origin.checkpoint, settings.previous
    alike = (origin.settings.task, is_paired(origin.settings)) == (settings.task, is_paired(settings))
    needed = alike and not (named.valid and (named.train or settings.replay == 0))
    old_run, state = checkpoint.path.resolve().parent.parent, checkpoint.state if needed else {}
    with old_dataset(old_run, origin.settings, origin.vocab, state) as old:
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
        settings = defaults.resolve(settings, dataset.facts, device.type != "cpu", origin.settings)
        if old:
            keep_previous(old, run.previous, settings)
        elif run.previous.exists():
            remove_folder(run.previous)
    return settings, with_previous(dataset, settings, run.previous, settings.cache or run.tokens)


def plan_resumption(request: Settings, checkpoint: Checkpoint, run: RunFolder, observer: Observer) -> Plan:
    settings = resumed_settings(request, checkpoint)
    preparation, device = Preparation(settings), choose_device(settings.device)
    moved = device.type != checkpoint.settings.device.split(":")[0].lower()
    if request.precision is None and (moved or (device.type, settings.precision) == ("cuda", "bf16")):
        settings.precision = choose_precision(device)
    stores, cache = set(run.tokens.glob("*")), settings.cache or run.tokens
    dataset = preparation.dataset(checkpoint.vocab, cache)
    if settings.origin:
        dataset = with_previous(dataset, settings, run.previous, cache)
    state = TrainingState(**checkpoint.state)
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
    settings = build(given(settings) | length)
    if settings.steps < state.step:
        raise UserError(f"{run.path} has already made {state.step} updates, more than --steps {settings.steps}")
    if settings.steps > checkpoint.settings.steps:  # asking for more also overrides an early stop
        state.stalled = 0
    return _finished(Plan(settings, dataset, state, checkpoint), request, run, device)


def _finished(plan: Plan, request: Settings, run: RunFolder, device: torch.device) -> Plan:
    plan.state.stores, plan.state.streams = [folder.name for folder in plan.dataset.folders], plan.dataset.streams
    earlier = plan.resumed.settings if plan.resumed else None
    settings = for_hardware(plan.settings, request, earlier, plan.dataset, device)
    if run.smaller_passes.exists() and (size := run.smaller_passes.read_text()).isdecimal():
        settings.micro_batch_tokens = min(settings.micro_batch_tokens, int(size))
    return Plan(settings, plan.dataset, plan.state, plan.resumed)


def new_learner(plan: Plan, device: torch.device, group: Group) -> Learner:
    vocab = plan.dataset.vocab
    try:
        return Learner(plan.settings, (vocab.size, vocab.source.size), device, plan.state, group)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise UserError(f"the model and its optimizer do not fit in the memory of {device}") from None
