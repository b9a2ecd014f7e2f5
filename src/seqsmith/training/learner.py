"""A model, its optimizer and its moving average: one update at a time."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from seqsmith.checkpoint import MODEL, TRAINING, Checkpoint, Tensors
from seqsmith.console import log
from seqsmith.data.example import Example
from seqsmith.device import DTYPES, out_of_memory
from seqsmith.errors import UserError
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.settings.schema import Settings
from seqsmith.training.optimizer import Optimizer
from seqsmith.training.schedule import dropouts, learning_rate
from seqsmith.training.state import TrainingState

MAX_SKIPPED_IN_A_ROW = 20
_FIRST_LOSS_SCALE = 2.0**15
_LOSS_SCALE_WINDOW = 2000  # healthy updates before the scale doubles


def micro_batches(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """Parts of at most `tokens` target tokens, or of one example. Similar lengths go together."""
    parts: list[list[Example]] = []
    room = 0
    for example in sorted(examples, key=lambda example: len(example.target)):
        if len(example.target) > room:
            parts.append([])
            room = tokens
        parts[-1].append(example)
        room -= len(example.target)
    return parts


class Learner:
    def __init__(self, settings: Settings, vocab_size: int, device: torch.device, state: TrainingState) -> None:
        self.settings, self.state = settings, state
        self.model = Transformer(settings.model.model_copy(), vocab_size, DTYPES[settings.precision])
        torch.manual_seed(settings.seed)
        self.model.initialise()  # on the CPU, so that a seed means the same weights on any device
        self.model.to(device)
        self._optimizer = Optimizer(self.model, settings.optimizer)
        self._raw: Tensors = self.model.state_dict()
        self._average = {name: weight.clone() for name, weight in self._raw.items() if settings.weight_smoothing}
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

    def restore(self, checkpoint: Checkpoint) -> None:
        for file, tensors in ((MODEL, self.weights), (TRAINING, self.training_tensors)):
            saved = checkpoint.tensors(file)
            for name, tensor in tensors.items():
                tensor.copy_(saved[name])

    def gradients(self, examples: Sequence[Example]) -> float:
        """Leave the gradient of the mean loss, times the loss scale, in the model. Returns the summed loss."""
        settings, state = self.settings, self.state
        # Dropout depends on the seed and the step alone, so there is no random state to save.
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, state.step]).generate_state(1)[0]))
        for name, rate in dropouts(settings, state.step + 1).items():
            setattr(self.model.shape, name, rate)  # every layer shares this one object
        self.model.zero_grad()
        scale = state.loss_scale / max(1, sum(len(example.labels) for example in examples))
        losses = []
        for part in micro_batches(examples, settings.micro_batch_tokens):
            loss = self.model(Batch.of(part, self.model.device), settings.label_smoothing)
            (loss * scale).backward()
            losses.append(loss.detach())
        return float(sum(losses))

    def _gradients_within_memory(self, examples: Sequence[Example]) -> float:
        while True:
            try:
                return self.gradients(examples)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
            tokens = min(self.settings.micro_batch_tokens, sum(len(example.target) for example in examples)) // 2
            if len(micro_batches(examples, self.settings.micro_batch_tokens)) == len(examples):
                raise UserError(
                    f"out of memory at update {self.state.step + 1}, even with one example at a time. "
                    "Lower --max-length, or choose a smaller model."
                )
            self.settings.micro_batch_tokens = tokens
            log.warning(f"out of memory at update {self.state.step + 1}: redoing it in parts of {tokens} tokens")

    def update(self, examples: Sequence[Example]) -> None:
        state = self.state
        loss = self._gradients_within_memory(examples)
        state.step += 1
        state.tokens += sum(len(example.target) for example in examples)
        if not math.isfinite(loss) or not self._optimizer.step(
            learning_rate(self.settings, state.step), state.loss_scale
        ):
            self._skip()
            return
        state.interval_loss += loss
        state.interval_labels += sum(len(example.labels) for example in examples)
        state.healthy_streak, state.skipped_streak = state.healthy_streak + 1, 0
        if self.settings.precision == "fp16" and state.healthy_streak % _LOSS_SCALE_WINDOW == 0:
            state.loss_scale *= 2
        if self._average:
            # Early on the average follows closely, so that the initial weights do not linger in it.
            rate = max(self.settings.weight_smoothing, 9 / (state.step + 9))
            torch._foreach_lerp_(list(self._average.values()), list(self._raw.values()), rate)

    def _skip(self) -> None:
        state = self.state
        state.healthy_streak, state.skipped_streak, state.skipped = (
            0,
            state.skipped_streak + 1,
            state.skipped + 1,
        )
        if self.settings.precision == "fp16":
            state.loss_scale /= 2
        log.warning(f"skipped update {state.step}: its gradient is not finite ({state.skipped} skipped so far)")
        if state.skipped_streak >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"stopped: {state.skipped_streak} updates in a row had gradients that were not finite. "
                "The last healthy checkpoint is kept. Resume with a wider --precision, "
                "or start a run with a lower --optimizer.lr."
            )
