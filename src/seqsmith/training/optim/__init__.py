"""Adam, AdamW and Muon over named weights.

The state is a flat dictionary of tensors, keyed by weight name, so it is saved without pickle and does
not depend on the order of parameters.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam

from seqsmith.config.schema import OptimizerSettings
from seqsmith.distributed.strategies import Strategy, local
from seqsmith.model.transformer import Transformer
from seqsmith.training.optim.muon import muon

QUEUED_ON = ("cuda",)  # where the host runs ahead of the device, and the fused kernel can be told to skip


class Optimizer:
    def __init__(self, model: Transformer, layout: Strategy, settings: OptimizerSettings) -> None:
        self._layout, self._settings, self._dtype = layout, settings, model.dtype
        self._weights: dict[str, Tensor] = dict(model.named_parameters())
        hidden = model.hidden_matrices() if settings.name == "muon" else set()
        trained = [name for name, weight in self._weights.items() if weight.requires_grad]
        self._muon = [name for name in trained if name in hidden]
        self._adam = [name for name in trained if name not in hidden]
        self.state = {f"momentum/{name}": torch.zeros_like(self._weights[name]) for name in trained}
        for name in self._adam:
            self.state[f"variance/{name}"] = torch.zeros_like(self._weights[name])
            self.state[f"updates/{name}"] = torch.zeros((), device=model.device)

    def _grads(self, names: list[str]) -> list[Tensor]:
        grads = [self._weights[name].grad for name in names]
        assert all(grad is not None for grad in grads)
        return [grad for grad in grads if grad is not None]

    def _states(self, kind: str, names: list[str]) -> list[Tensor]:
        return [local(self.state[f"{kind}/{name}"]) for name in names]

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor, loss_scale: float) -> Tensor:
        """Clip and apply the gradients, and return their norm. If that or the loss is not finite, nothing changes.

        On a GPU the host does not wait to learn which it was: the kernels are told by tensors.
        """
        settings, grads = self._settings, self._grads(self._muon + self._adam)
        norm = self._layout.norm(grads) / loss_scale
        healthy, queued = (norm + loss).isfinite(), norm.device.type in QUEUED_ON
        if not queued and not healthy:
            return norm
        factor = (settings.clip / norm).clamp(max=1) if settings.clip else torch.ones_like(norm)
        if queued or factor != loss_scale:
            torch._foreach_mul_(list(map(local, grads)), factor / loss_scale)

        for matrices in (True, False):
            names = [name for name in self._adam if (self._weights[name].ndim == 2) == matrices]
            adam(
                [local(self._weights[name]) for name in names],
                list(map(local, self._grads(names))),
                self._states("momentum", names),
                self._states("variance", names),
                [],
                self._states("updates", names),
                fused=queued or norm.is_cpu,
                found_inf=(~healthy).float() if queued else None,
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=settings.weight_decay if matrices or settings.decay_vectors else 0.0,
                decoupled_weight_decay=settings.name != "adam",
                eps=settings.eps,
                maximize=False,
            )
        for grad in self._grads(self._muon) if queued else ():
            local(grad).nan_to_num_(0, 0, 0)
        weights, momenta = [self._weights[name] for name in self._muon], self._states("momentum", self._muon)
        muon(weights, momenta, healthy * lr, healthy * (1 - settings.betas[0]), settings, self._layout, self._dtype)
        return norm
