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
from seqsmith.training.optim.muon import muon_stacks

# Device types that run asynchronously, and whose fused optimizers can be told by a tensor to skip an update.
ASYNC_DEVICES = ("cuda",)


class Optimizer:
    def __init__(self, model: Transformer, strategy: Strategy, settings: OptimizerSettings) -> None:
        self._strategy, self._settings = strategy, settings
        self.is_async = model.device.type in ASYNC_DEVICES
        self._weights: dict[str, Any] = dict(model.named_parameters())
        adapters = {name for name in self._weights if ".adapter." in name}
        hidden = model.hidden_matrices() | adapters if settings.name == "muon" else set()
        trained = [name for name, weight in self._weights.items() if weight.requires_grad]
        self._muon = {name: self._weights[name] for name in trained if name in hidden}
        self._adam = [name for name in trained if name not in hidden]
        # Only a GPU is known to multiply faster in fp16 than in fp32.
        dtype = torch.float32 if model.dtype == torch.float16 and not self.is_async else model.dtype
        self._stacks = list(muon_stacks(self._muon, strategy, dtype))
        momenta = {name: torch.zeros_like(self._weights[name]) for name in self._adam}
        for stack in self._stacks:
            momenta |= stack.momenta
        self.state = {f"momentum/{name}": momenta[name] for name in trained}
        for name in self._adam:
            self.state[f"variance/{name}"] = torch.zeros_like(self._weights[name])
            self.state[f"updates/{name}"] = torch.zeros((), device=model.device)

    def _states(self, kind: str, names: list[str]) -> list[Tensor]:
        return [local_shard(self.state[f"{kind}/{name}"]) for name in names]

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor, loss_scale: Tensor | float) -> Tensor:
        """Clip and apply the gradients, and return their norm. If that or the loss is not finite, nothing changes.

        On a GPU the host does not wait for that check: its result reaches the kernels as a tensor.
        """
        settings, weights, is_async = self._settings, self._weights, self.is_async
        grads = [weights[name].grad for name in (*self._muon, *self._adam)]
        scaled_norm = self._strategy.norm(grads)
        norm = scaled_norm / loss_scale
        skip = ((norm + loss) * 0).isnan()  # This takes half the operations of `~isfinite`.
        if not is_async and skip:
            return norm
        # One division removes the loss scale and clips.
        divisor = (scaled_norm / settings.clip).clamp(min=loss_scale) if settings.clip else loss_scale
        if is_async or divisor != 1:
            torch._foreach_div_(list(map(local_shard, grads)), divisor)

        kernel: dict[str, Any] = {"fused": is_async or norm.is_cpu, "found_inf": skip.float() if is_async else None}
        for matrices in (True, False):
            names = [name for name in self._adam if (weights[name].ndim == 2) == matrices]
            adam(
                [local_shard(weights[name]) for name in names],
                [local_shard(weights[name].grad) for name in names],
                self._states("momentum", names),
                self._states("variance", names),
                [],
                self._states("updates", names),
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=settings.weight_decay if matrices or settings.decay_vectors else 0.0,
                decoupled_weight_decay=settings.name != "adam",
                eps=settings.eps,
                maximize=False,
                **kernel,
            )
        for stack in self._stacks:
            stack.step(lr, settings, skip if is_async else None, **kernel)
        return norm
