"""The factor on the loss that keeps small gradients from vanishing in fp16."""

import torch
from torch import Tensor

from seqsmith.training.state import TrainingState

_FIRST_SCALE = 2.0**15
_WINDOW = 2000  # healthy updates before the scale doubles


class LossScale:
    """It is kept on the device, so that the host can queue an update before it knows how the last one went."""

    def __init__(self, state: TrainingState, precision: str, device: torch.device) -> None:
        self._adapts = precision == "fp16"
        if not self._adapts:
            state.loss_scale = 1.0
        elif state.loss_scale == 1:
            state.loss_scale = _FIRST_SCALE
        self.value = torch.tensor(state.loss_scale, device=device)
        self._streak = torch.tensor(state.healthy_streak, device=device)

    def update(self, loss: Tensor, norm: Tensor) -> None:
        """Halve the scale if the loss or the gradient's norm is not finite, and double it after a healthy window."""
        if self._adapts:
            finite = (loss + norm).isfinite()
            self._streak.add_(1).mul_(finite)
            doubles = self._streak % _WINDOW == 0
            self.value *= torch.where(finite, 1.0 + doubles, 0.5)
