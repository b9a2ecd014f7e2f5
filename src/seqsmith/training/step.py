"""A model, its optimizer and its moving average: one update at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqsmith.checkpoint import Tensors
from seqsmith.config import Settings
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.strategies import choose_strategy, local, part, whole
from seqsmith.model.build import Placement, build_model
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.training.micro_batches import OutOfMemoryAlone, halved, micro_batches, shares_of
from seqsmith.training.optim import Optimizer
from seqsmith.training.optim.schedule import dropouts, learning_rate
from seqsmith.training.state import TrainingState
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import DTYPES, out_of_memory, seed_generators
from seqsmith.utils.errors import Diverged
from seqsmith.utils.sequences import Example

MAX_SKIPPED_IN_A_ROW = 20
_FIRST_LOSS_SCALE = 2.0**15
_LOSS_SCALE_WINDOW = 2000  # healthy updates before the scale doubles
_MOST_UNSETTLED = 10
_LOSS_MARGIN, MOST_EXCESS_LOSS = 1.2, 10
_ALONE = ProcessGroup()


class _Outcome(NamedTuple):
    step: int
    labels: int
    figures: Tensor  # the summed loss and the gradient's norm, which the device may not have reached yet


class TrainStep:
    """`sizes` are those of the target's vocabulary and the source's. With several processes, all is collective."""

    def __init__(
        self,
        settings: Settings,
        sizes: tuple[int, int],
        device: torch.device,
        state: TrainingState,
        group: ProcessGroup = _ALONE,
        weights: Tensors | None = None,
        training: Tensors | None = None,
    ) -> None:
        self.settings, self.state, self.group = settings, state, group
        self._sizes, self._layout = sizes, choose_strategy(settings.parallel, device, group)
        torch.default_generator.manual_seed(settings.seed)
        self.model = build_model(
            settings.model,
            sizes,
            DTYPES[settings.precision],
            self._layout,
            weights,
            training=True,
            freeze=settings.freeze,
            recompute=settings.recompute,
            compile=settings.compile,
        )
        self._optimizer = Optimizer(self.model, self._layout, settings.optimizer)
        self._raw: Tensors = self.model.state_dict()
        self._average = {name: weight.clone() for name, weight in self._raw.items() if settings.weight_smoothing}
        self._unsettled: list[_Outcome] = []
        self._restore(training or {})
        if settings.precision != "fp16":
            state.loss_scale = 1.0
        elif state.loss_scale == 1:
            state.loss_scale = _FIRST_LOSS_SCALE

    @property
    def weights(self) -> Tensors:
        """What is validated and used."""
        return self._average or self._raw

    @property
    def training_tensors(self) -> Tensors:
        return self._optimizer.state | {f"raw/{name}": self._raw[name] for name in self._average}

    def for_inference(self) -> Transformer:
        """The whole model, for inference."""
        dtype = self.model.dtype
        weights = {name: whole(weight.to(dtype)) for name, weight in self.weights.items()}
        return build_model(self.settings.model, self._sizes, dtype, Placement(self.model.device), weights)

    def _restore(self, training: Tensors) -> None:
        """Take over the saved moments, and the raw weights behind an average. What is not saved stays as it is."""
        # A frozen weight stays equal to its average, or the average would go on moving towards it.
        frozen = {f"raw/{name}" for name, weight in self.model.named_parameters() if not weight.requires_grad}
        for name, tensor in self.training_tensors.items():
            if name in training and name not in frozen:
                local(tensor).copy_(part(training[name], tensor))

    def _passes(self, examples: Sequence[Example]) -> Tensor:
        settings, state, layout = self.settings, self.state, self._layout
        rank, size = (self.group.rank, self.group.size) if layout.shares_batch else (0, 1)
        # Dropout depends on the seed and the step alone, so there is no random state to save.
        seed = np.random.SeedSequence([settings.seed, state.step]).generate_state(rank + 1)[rank]
        seed_generators(int(seed), self.model.device)
        for name, rate in dropouts(settings, state.step + 1).items():
            setattr(self.model.rates, name, rate)
        scale = state.loss_scale * layout.loss_factor / max(1, sum(len(example.labels) for example in examples))
        shares = [micro_batches(share, settings.micro_batch_tokens) for share in shares_of(examples, size)]
        # Sharded weights are gathered in every pass, so each process must make as many as the busiest.
        count = max(1, len(shares[rank])) if layout.survives_oom else max(map(len, shares))
        total = torch.zeros((), device=self.model.device)
        for number, some in enumerate([*shares[rank], *[None] * count][:count], 1):
            if number == count:
                layout.before_last_pass()
            loss = self.model(Batch.of(some or examples[:1], self.model.device), settings.label_smoothing) * bool(some)
            (loss * scale).backward()
            total += loss.detach()
        return total

    def gradients(self, examples: Sequence[Example]) -> Tensor:
        """Leave the gradient of the mean loss, times the loss scale, in the model. Returns the summed loss."""
        layout = self._layout
        while True:
            layout.begin_update(self.model)
            try:
                loss = self._passes(examples)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                loss = None  # and go on outside the handler, whose traceback keeps the failed pass's tensors alive
            if loss is None and not layout.survives_oom:
                raise OutOfMemoryAlone(halved(examples, self.settings.micro_batch_tokens, 1, self.state.step + 1))
            layout.end_update(self.model)
            if not self.group.largest(loss is None) and loss is not None:
                return layout.summed(loss) if layout.shares_batch else loss
            tokens = halved(examples, self.settings.micro_batch_tokens, self.group.size, self.state.step + 1)
            self.settings.micro_batch_tokens = tokens
            log.warning(f"out of memory at update {self.state.step + 1}: redoing it in parts of {tokens} tokens")

    def update(self, examples: Sequence[Example]) -> None:
        state, loss = self.state, self.gradients(examples)
        state.step += 1
        state.tokens += sum(len(example.target) for example in examples)
        norm = self._optimizer.step(learning_rate(self.settings, state.step), loss, state.loss_scale)
        if self._average:
            # Early on the average follows closely, so that the initial weights do not linger in it.
            state.averaged += 1
            rate = max(self.settings.weight_smoothing, 9 / (state.averaged + 9))
            torch._foreach_lerp_(list(map(local, self._average.values())), list(map(local, self._raw.values())), rate)
        labels = sum(len(example.labels) for example in examples)
        self._unsettled.append(_Outcome(state.step, labels, torch.stack([loss, norm])))
        # fp16's loss scale must answer at once.
        if loss.is_cpu or self.settings.precision == "fp16" or len(self._unsettled) >= _MOST_UNSETTLED:
            self.synchronize()

    def synchronize(self) -> None:
        """Wait for the device, and bring the state up to date with how the updates went."""
        state, outcomes, self._unsettled = self.state, self._unsettled, []
        for step, labels, figures in outcomes:
            loss, norm = figures.tolist()
            if not math.isfinite(loss + norm):
                self._skip(step)
                continue
            self._watch_loss(step, loss / max(1, labels))
            state.interval_loss += loss
            state.interval_labels += labels
            state.last_labels, state.grad_norm = labels, norm
            state.healthy_streak, state.skipped_streak = state.healthy_streak + 1, 0
            if self.settings.precision == "fp16" and state.healthy_streak % _LOSS_SCALE_WINDOW == 0:
                state.loss_scale *= 2

    def _watch_loss(self, step: int, loss: float) -> None:
        """Stop at a loss that is far worse than a guess, or a little worse for long. A short spike is let pass."""
        state = self.state
        state.worst_loss = state.worst_loss or max(loss, math.log(len(self.model.embedding)))
        state.excess_loss = max(0, state.excess_loss + loss / state.worst_loss - _LOSS_MARGIN)
        if state.excess_loss > MOST_EXCESS_LOSS:
            raise Diverged(f"the loss at update {step} is {loss:,.1f}, and at most {state.worst_loss:.1f} is normal")

    def _skip(self, step: int) -> None:
        state = self.state
        state.healthy_streak, state.skipped_streak, state.skipped = (
            0,
            state.skipped_streak + 1,
            state.skipped + 1,
        )
        if self.settings.precision == "fp16":
            state.loss_scale /= 2
        log.warning(f"skipped update {step}: its gradient is not finite ({state.skipped} skipped so far)")
        if state.skipped_streak >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"stopped: {state.skipped_streak} updates in a row had gradients that were not finite. "
                "The last healthy checkpoint is kept. Resume with a wider --precision, "
                "or start a run with a lower --optimizer.lr."
            )
