"""Carries every tensor that has a row for each token over to another vocabulary."""

import numpy as np
import torch
from torch import Tensor

from seqsmith.checkpoint import Tensors
from seqsmith.data.example import flattened
from seqsmith.model.transformer import VOCABULARY_TENSORS
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.lineage import Lineage, lineage
from seqsmith.vocab.sides import sides_of


def _rows(old: Tensor, kind: str, origins: Lineage) -> Tensor:
    """A token that was there before keeps its row, bit for bit."""
    new = np.flatnonzero(np.logical_not(origins.same))
    rows = old[[parts[0] if same else 0 for parts, same in zip(*origins, strict=True)]]
    if not len(new):
        return rows
    parts, counts = map(torch.from_numpy, flattened([origins.parts[token] for token in new]))
    owners, typical = torch.arange(len(new)).repeat_interleave(counts), old.mean(0)
    means = old.new_zeros(len(new), *old.shape[1:]).index_add_(0, owners, old[parts])
    means /= counts.clamp(min=1).view(-1, *[1] * (old.ndim - 1))
    means[counts == 0] = typical
    # Adam divides by the variance. Rare pieces have almost none, and the new token is about to be common.
    rows[new] = 0 if kind == "momentum" else torch.maximum(means, typical) if kind == "variance" else means
    return rows


def carried(old: Vocabulary, new: Vocabulary, *groups: Tensors) -> list[Tensors]:
    """Weights, averages and moments alike. A new token starts from the mean of the old ones that spelt it."""
    if new.data == old.data:
        return list(groups)
    (old_source, old_target), (new_source, new_target) = sides_of(old), sides_of(new)
    target = source = lineage(old_target, new_target)
    if old_source is not old_target or new_source is not new_target:
        source = lineage(old_source, new_source)
        # In a table that the sides share, a piece that only the source's tokenizer makes is spelt by that.
        if old_source.pieces == old_target.pieces and new_source.pieces == new_target.pieces:
            both = zip(target.parts, source.parts, strict=True)
            target = Lineage([min(parts, key=lambda one: (old.unk in one, len(one))) for parts in both], target.same)

    def carry(name: str, tensor: Tensor) -> Tensor:
        kind, _, weight = name.rpartition("/")
        if weight not in VOCABULARY_TENSORS or kind == "updates":
            return tensor
        return _rows(tensor, kind, source if weight == "source_embedding" else target)

    return [{name: carry(name, tensor) for name, tensor in tensors.items()} for tensors in groups]
