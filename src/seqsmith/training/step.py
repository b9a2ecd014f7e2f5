"""One update of a model: forward and backward passes, the optimizer's step, and the moving average."""

import heapq
import math
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqsmith.checkpoint import Tensors
from seqsmith.config import ResolvedSettings
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.strategies import choose_strategy, full_tensor, local_shard, shard_like
from seqsmith.model.build import Placement, build_model
from seqsmith.model.lora import is_trained
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.training.graphs import GraphedPasses, uses_graphs
from seqsmith.training.optim import Optimizer
from seqsmith.training.optim.loss_scale import LossScale
from seqsmith.training.optim.schedule import dropouts, learning_rate
from seqsmith.training.state import TrainingState
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import DTYPES, is_out_of_memory, seed_generators
from seqsmith.utils.errors import Diverged
from seqsmith.utils.sequences import Example

MAX_SKIPPED_IN_A_ROW = 20
MOST_EXCESS_LOSS = 10  # See TrainingState.excess_loss.
_LOSS_MARGIN = 1.2
_MOST_PENDING = 10  # updates that an accelerator may run behind the host
_ALONE = ProcessGroup()


class OutOfMemoryAlone(Exception):
    """One process ran out of memory where the others cannot be told. Its argument is a micro-batch size to try."""


class _Pending:
    """An update's summed loss, gradient norm and next loss scale, which the device may not have computed yet."""

    def __init__(self, step: int, labels: int, figures: Tensor) -> None:
        self.step, self.labels, self._figures, self._copied = step, labels, figures, None
        if figures.is_cuda:  # A copy that is asked for later would wait behind all the updates queued since.
            self._figures = figures.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(figures.device).record_event()

    def wait(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._figures.tolist()


def _shares_of(examples: Sequence[Example], count: int) -> list[Sequence[Example]]:
    """Divide the examples evenly among `count` processes: the longest first, each to the process that has least."""
    if count == 1:
        return [examples]
    shares, loads = [list[Example]() for _ in range(count)], [(0, 0, rank) for rank in range(count)]
    for example in sorted(examples, key=lambda example: (len(example.target), example.length), reverse=True):
        targets, sources, rank = loads[0]
        shares[rank].append(example)
        source = 0 if example.source is None else len(example.source)
        heapq.heapreplace(loads, (targets + len(example.target), sources + source, rank))
    return list(shares)


def _micro_batches(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """Divide the examples into parts of at most `tokens` target tokens, or of one example, by similar length."""
    parts: list[list[Example]] = []
    room = 0
    for example in sorted(examples, key=lambda example: len(example.target)):
        if len(example.target) > room:
            parts.append([])
            room = tokens
        parts[-1].append(example)
        room -= len(example.target)
    return parts


def _halved(examples: Sequence[Example], tokens: int, processes: int, step: int) -> int:
    """Return the micro-batch size to try after running out of memory."""
    if len(_micro_batches(examples, tokens)) == len(examples):
        raise UserError(
            f"out of memory at update {step}, even with one example at a time. "
            "Give --recompute, lower --max-length, or choose a smaller model. "
            "A model that is continued needs less with --lora.rank."
        )
    return max(1, min(tokens, sum(len(example.target) for example in examples) // processes) // 2)


class TrainStep:
    """Holds the model and its optimizer. With several processes, every method must be called by all of them."""

    def __init__(
        self,
        settings: ResolvedSettings,
        vocab_sizes: tuple[int, int],
        device: torch.device,
        state: TrainingState,
        group: ProcessGroup = _ALONE,
        saved: tuple[Tensors, Tensors] | None = None,
    ) -> None:
        """`saved` has the weights and the training tensors to start from. Without it the model is initialised."""
        self.settings, self.state, self.group, self._vocab_sizes = settings, state, group, vocab_sizes
        self._strategy, (weights, training) = choose_strategy(settings.parallel, device, group), saved or (None, {})
        torch.default_generator.manual_seed(settings.seed)
        options = settings.model_dump(include={"freeze", "recompute", "compile"})
        dtype = DTYPES[settings.precision]
        self.model = build_model(
            settings.model, vocab_sizes, dtype, self._strategy, weights, training=True, lora=settings.lora, **options
        )
        self._optimizer = Optimizer(self.model, self._strategy, settings.optimizer)
        every = self.model.state_dict()
        self._raw: Tensors = {
            name: every.pop(name) for name in list(every) if is_trained(name) or not settings.lora.rank
        }
        self._base = every  # which LoRA leaves as it is, and which no checkpoint repeats
        self._average = {name: weight.clone() for name, weight in self._raw.items() if settings.weight_smoothing}
        # A frozen weight stays equal to its average, or the average would go on moving towards it.
        frozen = {f"raw/{name}" for name, weight in self.model.named_parameters() if not weight.requires_grad}
        for name, tensor in self.training_tensors.items():
            if name in training and name not in frozen:
                local_shard(tensor).copy_(shard_like(training[name], tensor))
        self._pending = deque[_Pending]()
        state.micro_batch_tokens = settings.micro_batch_tokens
        self._scale = LossScale(state, settings.precision, device)
        self._graphs = GraphedPasses(self.model, settings.label_smoothing) if uses_graphs(settings, device) else None

    @property
    def weights(self) -> Tensors:
        """The weights that are validated and used, which are the moving average if there is one."""
        return self._average or self._raw

    @property
    def training_tensors(self) -> Tensors:
        """The optimizer's state, and the raw weights behind a moving average."""
        return self._optimizer.state | {f"raw/{name}": self._raw[name] for name in self._average}

    def for_inference(self) -> Transformer:
        """Return the whole model, with the weights that are validated. LoRA's base is shared, and not copied."""
        settings, dtype, placement = self.settings, self.model.dtype, Placement(self.model.device)
        weights = {name: full_tensor(weight.to(dtype)) for name, weight in (self._base | self.weights).items()}
        return build_model(settings.model, self._vocab_sizes, dtype, placement, weights, lora=settings.lora)

    def _forward_backward(self, examples: Sequence[Example]) -> Tensor:
        """Accumulate the gradients of this process's share of the examples, and return its summed loss."""
        settings, state, strategy, device = self.settings, self.state, self._strategy, self.model.device
        rank, size = (self.group.rank, self.group.size) if strategy.splits_batch else (0, 1)
        # Dropout depends on the seed and the step alone, so there is no random state to save.
        seed = int(np.random.SeedSequence([settings.seed, state.step]).generate_state(rank + 1)[rank])
        vars(self.model.rates).update(dropouts(settings, state.step + 1))
        labels = sum(len(example.labels) for example in examples)
        scale = self._scale.value * (strategy.loss_factor / max(1, labels))
        shares = [_micro_batches(share, state.micro_batch_tokens) for share in _shares_of(examples, size)]
        # Sharded weights are gathered in every pass, so each process must make as many passes as the busiest.
        own, count = shares[rank], max(1, len(shares[rank]) if strategy.survives_oom else max(map(len, shares)))
        if self._graphs and count == 1 and (replayed := self._graphs.run(own[0], scale, seed)) is not None:
            return replayed
        seed_generators(seed, device)
        total = torch.zeros((), device=device)
        for number in range(count):
            if number == count - 1:
                strategy.before_last_micro_batch()
            if number < len(own):
                loss = self.model(
                    Batch.of(own[number], device, settings.model.stacks == "decoder"), settings.label_smoothing
                )
            else:  # This process has run out of examples, and makes a pass that counts for nothing.
                loss = 0 * self.model(Batch.of(examples[:1], device), settings.label_smoothing)
            (loss * scale).backward()
            total += loss.detach()
        return total

    def gradients(self, examples: Sequence[Example]) -> Tensor:
        """Leave the gradient of the mean loss, times the loss scale, in the model, and return the summed loss."""
        strategy, state = self._strategy, self.state
        while True:
            strategy.begin_update(self.model)
            try:
                loss = self._forward_backward(examples)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                loss = None  # The retry is outside the handler, whose traceback keeps the failed pass's tensors alive.
            if loss is None and not strategy.survives_oom:
                raise OutOfMemoryAlone(_halved(examples, state.micro_batch_tokens, 1, state.step + 1))
            strategy.end_update(self.model)
            if not self.group.all_max(loss is None) and loss is not None:
                return strategy.all_reduce(loss) if strategy.splits_batch else loss
            state.micro_batch_tokens = _halved(examples, state.micro_batch_tokens, self.group.size, state.step + 1)
            log.warning(
                f"out of memory at update {state.step + 1}: redoing it in parts of {state.micro_batch_tokens} tokens"
            )

    def update(self, examples: Sequence[Example]) -> None:
        state, loss = self.state, self.gradients(examples)
        state.step += 1
        state.tokens += sum(len(example.target) for example in examples)
        norm = self._optimizer.step(learning_rate(self.settings, state.step), loss, self._scale.value)
        self._scale.update(loss, norm)
        if self._average:
            # Early on the average follows closely, so that the initial weights do not linger in it.
            state.averaged += 1
            rate = max(self.settings.weight_smoothing, 9 / (state.averaged + 9))
            torch._foreach_lerp_(
                list(map(local_shard, self._average.values())), list(map(local_shard, self._raw.values())), rate
            )
        labels = sum(len(example.labels) for example in examples)
        self._pending.append(_Pending(state.step, labels, torch.stack([loss, norm, self._scale.value])))
        # Only the oldest update is awaited, so the device has work while the host prepares the next batch.
        self.synchronize(leave=_MOST_PENDING if self._optimizer.is_async else 0)

    def synchronize(self, leave: int = 0) -> None:
        """Wait for all but the last `leave` updates, and bring the state up to date with how they went."""
        state = self.state
        while len(self._pending) > leave:
            update = self._pending.popleft()
            step, labels = update.step, update.labels
            loss, norm, state.loss_scale = update.wait()
            if not math.isfinite(loss + norm):
                self._skip(step)
                continue
            self._watch_loss(step, loss / max(1, labels))
            state.interval_loss += loss
            state.interval_labels += labels
            state.last_labels, state.grad_norm = labels, norm
            state.healthy_streak, state.skipped_streak = state.healthy_streak + 1, 0

    def _watch_loss(self, step: int, loss: float) -> None:
        """Stop at a loss that is far worse than a guess, or a little worse for long. A short spike is let pass."""
        state = self.state
        state.worst_loss = state.worst_loss or max(loss, math.log(len(self.model.embedding)))
        state.excess_loss = max(0, state.excess_loss + loss / state.worst_loss - _LOSS_MARGIN)
        if state.excess_loss > MOST_EXCESS_LOSS:
            raise Diverged(f"the loss at update {step} is {loss:,.1f}, and at most {state.worst_loss:.1f} is normal")

    def _skip(self, step: int) -> None:
        state = self.state
        state.healthy_streak = 0
        state.skipped_streak += 1
        state.skipped += 1
        log.warning(f"skipped update {step}: its gradient is not finite ({state.skipped} skipped so far)")
        if state.skipped_streak >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"stopped: {state.skipped_streak} updates in a row had gradients that were not finite. "
                "The last healthy checkpoint is kept. Resume with a wider --precision, "
                "or start a run with a lower --optimizer.lr."
            )
