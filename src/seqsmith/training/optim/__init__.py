"""Adam, AdamW and Muon over named weights.

The state is a flat dictionary of tensors, keyed by weight name, so it is saved without pickle and does
not depend on the order of parameters.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from seqsmith.config.schema import OptimizerSettings
from seqsmith.distributed.strategies import Strategy, local_shard
from seqsmith.model.transformer import Transformer
from seqsmith.training.optim.muon import muon

# Device types that run asynchronously, and whose fused Adam kernel can be told by a tensor to skip an update.
ASYNC_DEVICES = ("cuda",)


class Optimizer:
    def __init__(self, model: Transformer, strategy: Strategy, settings: OptimizerSettings) -> None:
        self._strategy, self._settings, self._dtype = strategy, settings, model.dtype
        self._weights: dict[str, Any] = dict(model.named_parameters())
        hidden = model.hidden_matrices() if settings.name == "muon" else set()
        trained = [name for name, weight in self._weights.items() if weight.requires_grad]
        self._muon = [name for name in trained if name in hidden]
        self._adam = [name for name in trained if name not in hidden]
        self.state = {f"momentum/{name}": torch.zeros_like(self._weights[name]) for name in trained}
        for name in self._adam:
            self.state[f"variance/{name}"] = torch.zeros_like(self._weights[name])
            self.state[f"updates/{name}"] = torch.zeros((), device=model.device)

    def _states(self, kind: str, names: list[str]) -> list[Tensor]:
        return [local_shard(self.state[f"{kind}/{name}"]) for name in names]

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor, loss_scale: float) -> Tensor:
        """Clip and apply the gradients, and return their norm. If that or the loss is not finite, nothing changes.

        On a GPU the host does not wait for that check: its result reaches the kernels as a tensor.
        """
        settings, weights = self._settings, self._weights
        grads = [weights[name].grad for name in self._muon + self._adam]
        norm = self._strategy.norm(grads) / loss_scale
        finite = (norm + loss).isfinite()
        is_async = norm.device.type in ASYNC_DEVICES
        if not is_async and not finite:
            return norm
        factor = (settings.clip / norm).clamp(max=1) if settings.clip else torch.ones_like(norm)
        if is_async or factor != loss_scale:
            torch._foreach_mul_(list(map(local_shard, grads)), factor / loss_scale)

        for matrices in (True, False):
            names = [name for name in self._adam if (weights[name].ndim == 2) == matrices]
            adam(
                [local_shard(weights[name]) for name in names],
                [local_shard(weights[name].grad) for name in names],
                self._states("momentum", names),
                self._states("variance", names),
                [],
                self._states("updates", names),
                fused=is_async or norm.is_cpu,
                found_inf=(~finite).float() if is_async else None,
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=settings.weight_decay if matrices or settings.decay_vectors else 0.0,
                decoupled_weight_decay=settings.name != "adam",
                eps=settings.eps,
                maximize=False,
            )
        hidden, momenta = [weights[name] for name in self._muon], self._states("momentum", self._muon)
        if is_async:  # Muon skips an update through rates of 0, and 0 times NaN would still be NaN
            for weight in hidden:
                local_shard(weight.grad).nan_to_num_(0, 0, 0)
        muon(hidden, momenta, finite * lr, finite * (1 - settings.betas[0]), settings, self._strategy, self._dtype)
        return norm
