"""From a request to all that a process needs in order to train: the settings, the data and the state to start from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from seqsmith.checkpoint import Checkpoint, Tensors
from seqsmith.config import Flat, ResolvedSettings, Role, Settings, fill_in, given, select, updated
from seqsmith.config.defaults import speed_of
from seqsmith.config.values import resolved
from seqsmith.convert.locate import open_vocabulary
from seqsmith.data.builder import DatasetBuilder
from seqsmith.data.dataset import Dataset, Loader
from seqsmith.data.findings import refuse_unsound
from seqsmith.data.replay import PREVIOUS, Previous
from seqsmith.data.transforms.slots import Slots, with_slots
from seqsmith.distributed.group import ProcessGroup
from seqsmith.tasks import check_model, resolve
from seqsmith.training.callbacks import Callback
from seqsmith.training.continuing import Origin
from seqsmith.training.hardware import fit_to_hardware
from seqsmith.training.resume import another_run, resumed_settings, with_new_length
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.state import TrainingState
from seqsmith.training.step import TrainStep
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import DTYPES, choose_device, choose_precision, is_out_of_memory, matrix_rate
from seqsmith.utils.files import FORMAT_VERSION, remove_folder


@dataclass(frozen=True)
class Plan:
    """Rank 0 makes it, and sends it to the other processes."""

    settings: ResolvedSettings
    dataset: Dataset
    state: TrainingState
    resumed: Checkpoint | None = None

    def train_step(self, device: torch.device, group: ProcessGroup, saved: tuple[Tensors, Tensors] | None) -> TrainStep:
        vocab = self.dataset.vocab
        try:
            return TrainStep(self.settings, (vocab.size, vocab.source.size), device, self.state, group, saved)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            advice = (
                ". With --lora.rank 16 they need far less"
                if self.settings.origin and not self.settings.lora.rank
                else ""
            )
            raise UserError(f"the model and its optimizer do not fit in the memory of {device}{advice}") from None


def plan_start(request: Settings, origin: Origin | None, run: RunFolder, callbacks: Sequence[Callback] = ()) -> Plan:
    """Prepare the data of a new run, and choose every setting that the request leaves out."""
    log.info("Reading the corpus...")
    device, cache, taken_over = choose_device(request.device), request.cache or run.tokens, dict[str, Any]()
    with TemporaryDirectory() as scratch:
        builder = (
            origin.builder(request, run.file(PREVIOUS).parent, Path(scratch)) if origin else DatasetBuilder(request)
        )
        dataset = builder.dataset(builder.vocabulary(open_vocabulary, origin.vocab if origin else None), cache)
        if request.strict:
            refuse_unsound(dataset.audit, length_chosen=bool(request.max_length))
        settings = _for_dataset(builder.settings, dataset, device)
        settings = with_slots(settings, dataset.task, dataset.sample, origin.settings if origin else None)
        settings = updated(settings, _from_callbacks(callbacks, settings, dataset))
        speed = "slow" if device.type == "cpu" else speed_of(matrix_rate(device, DTYPES[settings.precision]))
        choose = partial(resolve, corpus=dataset.facts, speed=speed, weight_scale=origin.weight_scale if origin else 0)
        if origin:
            settings = origin.with_replay(settings)
            usual = choose(updated(settings, {"steps": None, "epochs": None}), origin=origin.settings)
            settings = choose(settings, origin=origin.settings)
            # The copy suffices for twice the run's length, and for the usual length in case this is only a trial.
            most_steps = origin.copy_old_data(settings, run.path, max(2 * settings.steps, usual.steps))
            dataset = Previous(run.path, settings).added_to(dataset, cache)
            taken_over = origin.state(settings) | {"most_steps": most_steps}
        else:
            settings = choose(settings)
    check_model(settings)
    cursor = [0] * len(dataset.streams)
    sampler = Loader(dataset, settings.batch_tokens, settings.seed, settings.batch_examples).sampler
    for _ in range(settings.skip or 0):
        cursor = sampler.draw(cursor).cursor
    state = TrainingState(
        dataset.fingerprint, list(given(request)), cursor, data_version=FORMAT_VERSION, speed=speed, **taken_over
    )
    return _finished(settings, dataset, state, None, request, run)


def _for_dataset(settings: Settings, dataset: Dataset, device: torch.device) -> Settings:
    if settings.validation.script and not dataset.valid:
        raise UserError("--validation.script would have no effect: give validation data with --valid")
    chosen = {"device": str(device), "precision": choose_precision(device, wide=settings.model.unscaled_attention)}
    if dataset.vocab.source.pieces != dataset.vocab.pieces:
        if settings.model.tied == "all":
            raise UserError("the source has a vocabulary of its own, so --model.tied cannot be all")
        chosen["model.tied"] = "output"
    return fill_in(settings, chosen)


def _from_callbacks(callbacks: Sequence[Callback], settings: Settings, dataset: Dataset) -> Flat:
    return {name: value for one in callbacks for name, value in one.choose_settings(settings, dataset).items()}


def plan_resumption(request: Settings, checkpoint: Checkpoint, run: RunFolder, callbacks: Sequence[Callback]) -> Plan:
    """Check that the request is the run that `checkpoint` belongs to, and prepare its data again."""
    settings, state = resumed_settings(request, checkpoint), TrainingState(**checkpoint.state)
    previous, cache = Previous(run.path, settings, state.data_version), settings.cache or run.tokens
    builder, device = previous.builder(checkpoint.vocab), choose_device(settings.device)
    moved = device.type != checkpoint.settings.device.split(":")[0].lower()
    if not request.precision and (moved or (device.type, settings.precision) == ("cuda", "bf16")):
        settings = updated(settings, {"precision": choose_precision(device, settings.model.unscaled_attention)})
    if state.micro_batch_tokens and not request.micro_batch_tokens:
        settings = updated(settings, {"micro_batch_tokens": state.micro_batch_tokens})
    stores = set(run.tokens.glob("*"))
    dataset = builder.dataset(checkpoint.vocab, cache)
    if settings.origin:
        dataset = previous.added_to(dataset, cache)
    if changed := {name for name, _ in dataset.fingerprint.items() ^ state.fingerprint.items()}:
        for folder in set(dataset.folders) - stores:
            if folder.parent == run.tokens and not settings.cache:
                remove_folder(folder)
        raise another_run(checkpoint, [f"its {name} is different" for name in sorted(changed)])
    chosen = select(_from_callbacks(callbacks, settings, dataset), Role.FREE)
    settings = with_new_length(settings, request, chosen, state, dataset.facts, checkpoint)
    return _finished(settings, dataset, state, checkpoint, request, run)


def _finished(
    settings: Settings,
    dataset: Dataset,
    state: TrainingState,
    resumed: Checkpoint | None,
    request: Settings,
    run: RunFolder,
) -> Plan:
    state.stores, state.streams = [folder.name for folder in dataset.folders], dataset.streams
    state.parts = dataset.parts
    earlier = resumed.settings if resumed else None
    settings = fit_to_hardware(settings, request, earlier, dataset, choose_device(settings.device))
    if limit := run.micro_batch_limit():
        settings = updated(settings, {"micro_batch_tokens": min(settings.micro_batch_tokens, limit)})
    if settings.slots:
        dataset = replace(dataset, transforms=[Slots(dataset.task, settings.batch_tokens, dataset.sample)])
    return Plan(resolved(settings), dataset, state, resumed)
