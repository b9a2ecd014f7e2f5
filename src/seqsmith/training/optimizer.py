"""AdamW and Muon over named weights.

The state is a flat dictionary of tensors, keyed by weight name, so it is saved without pickle and does
not depend on the order of parameters.
"""

import math

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from seqsmith.model.transformer import Transformer
from seqsmith.settings.schema import OptimizerSettings
from seqsmith.training.muon import muon


class Optimizer:
    def __init__(self, model: Transformer, settings: OptimizerSettings) -> None:
        self._settings = settings
        self._weights = dict(model.named_parameters())
        hidden = model.hidden_matrices() if settings.name == "muon" else set()
        self._muon = [name for name in self._weights if name in hidden]
        self._adamw = [name for name in self._weights if name not in hidden]
        # fp16 lacks the range for an unscaled gradient.
        self._muon_dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
        self.state = {f"momentum/{name}": torch.zeros_like(weight) for name, weight in self._weights.items()}
        for name in self._adamw:
            self.state[f"variance/{name}"] = torch.zeros_like(self._weights[name])
            self.state[f"updates/{name}"] = torch.zeros((), device=model.device)

    def _grads(self, names: list[str]) -> list[Tensor]:
        grads = [self._weights[name].grad for name in names]
        assert all(grad is not None for grad in grads)
        return [grad for grad in grads if grad is not None]

    def _states(self, kind: str, names: list[str]) -> list[Tensor]:
        return [self.state[f"{kind}/{name}"] for name in names]

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float) -> bool:
        """Clip and apply the gradients. If they are not finite, change nothing and return False."""
        settings = self._settings
        grads = self._grads(list(self._weights))
        norm = float(torch.nn.utils.get_total_norm(grads)) / loss_scale
        if not math.isfinite(norm):
            return False
        factor = (settings.clip / norm if 0 < settings.clip < norm else 1) / loss_scale
        if factor != 1:
            torch._foreach_mul_(grads, factor)

        for matrices in (True, False):
            names = [name for name in self._adamw if (self._weights[name].ndim == 2) == matrices]
            adamw(
                [self._weights[name] for name in names],
                self._grads(names),
                self._states("momentum", names),
                self._states("variance", names),
                [],
                self._states("updates", names),
                fused=True,
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=settings.weight_decay * matrices,
                eps=settings.eps,
                maximize=False,
            )
        muon(
            [self._weights[name] for name in self._muon],
            self._grads(self._muon),
            self._states("momentum", self._muon),
            lr,
            settings.betas[0],
            settings.weight_decay,
            self._muon_dtype,
        )
        return True
