"""A CPU kernel for PyTorch's flash attention operator. Its signature, gradient formula and lowering are real."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from seqsmith.model import layers, transformer
from seqsmith.training import hardware


def _weights(query, key, query_offsets, key_offsets, longest_query, longest_key, rate, causal, state):
    """Return the [heads, queries, keys] attention weights and dropout mask, having checked what the kernel requires."""
    assert query_offsets.dtype == torch.int32 and (query_offsets[-1], key_offsets[-1]) == (len(query), len(key))
    assert query.stride(-1) == key.stride(-1) == 1
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        assert b - a <= longest_query and d - c <= longest_key
        visible[a:b, c:d] = True
    scores = torch.einsum("qhd,khd->hqk", query, _for_each_head(key, query)) * query.shape[2] ** -0.5
    weights = scores.masked_fill(~(visible.tril() if causal else visible), -torch.inf).softmax(-1).nan_to_num()
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(state[0].item()))
    return weights, (draws >= rate) / (1 - rate)


def _for_each_head(grouped, query):
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], 1)


def _forward(query, key, value, *options):
    state = torch.randint(1 << 30, (2,)).to(torch.uint64)
    weights, mask = _weights(query, key, *options[:6], state)
    output = torch.einsum("hqk,khd->qhd", weights * mask, _for_each_head(value, query)).contiguous()
    return output, torch.zeros(weights.shape[:2]), state, state.new_empty(()), query.new_empty(0)


def _backward(grad, query, key, value, output, logsumexp, *options):
    weights, mask = _weights(query, key, *options[:7])
    of_weights = torch.einsum("qhd,khd->hqk", grad, _for_each_head(value, query)) * mask
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * query.shape[2] ** -0.5
    of_query = torch.einsum("hqk,khd->qhd", of_scores, _for_each_head(key, query))
    of_key, of_value = (
        torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (key.shape[1], -1)).sum(2)
        for pair in ((of_scores, query), (weights * mask, grad))
    )
    return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()


@contextmanager
def as_on_a_gpu():
    """Make the CPU take a GPU's path: flash attention, joint products and PyTorch's own RMS norm."""

    def rms_norm(x, weight, eps):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        for module in (transformer, hardware):
            patch.setattr(module, "has_varlen", lambda *_: True)
        patch.setattr(layers, "_SEPARATE_PRODUCTS", ())
        patch.setattr(layers.RMSNorm, "forward", lambda self, x: rms_norm(x, self.weight.to(x.dtype), self.eps))
        yield
