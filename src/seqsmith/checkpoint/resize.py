"""Resizes the embeddings, and every other tensor that has a row for each token, for another vocabulary."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqsmith.checkpoint import Tensors
from seqsmith.model.transformer import VOCABULARY_TENSORS
from seqsmith.utils.sequences import concatenate
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.paired import sides_of


class Lineage(NamedTuple):
    """Which tokens of the old vocabulary each token of the new one comes from."""

    parts: list[list[int]]  # for each new token: the old tokens that spelt it, or the one that it is
    same: list[bool]  # for each new token: whether it is an old token itself


def lineage(old: Vocabulary, new: Vocabulary) -> Lineage:
    if type(old) is type(new) and new.pieces[: old.size] == old.pieces:
        added = [old.spell(piece) for piece in new.pieces[old.size :]]
        return Lineage([[token] for token in range(old.size)] + added, [True] * old.size + [False] * len(added))

    # Tokenizers write a piece in their own ways, so tokens are matched by the text that they stand for.
    by_text = {text: token for token, text in enumerate(old.surfaces) if token not in old.controls}
    roles = {new.unk: old.unk, new.bos: old.bos, new.eos: old.eos}
    parts, same = [], []
    for token, (piece, text) in enumerate(zip(new.pieces, new.surfaces, strict=True)):
        match = roles.get(token, old.find(piece)) if token in new.controls else by_text.get(text)
        spelt = [] if match is not None or token in new.controls else old.encode_after(text.decode(errors="ignore"))
        parts.append(spelt if match is None else [match])
        same.append(match is not None)
    return Lineage(parts, same)


def _rows(old: Tensor, kind: str, origins: Lineage) -> Tensor:
    """Return a row for each new token. One that was there before keeps its row, bit for bit."""
    new = np.flatnonzero(np.logical_not(origins.same))
    rows = old[[parts[0] if same else 0 for parts, same in zip(*origins, strict=True)]]
    if not len(new):
        return rows
    parts, counts = map(torch.from_numpy, concatenate([origins.parts[token] for token in new]))
    owners, typical = torch.arange(len(new)).repeat_interleave(counts), old.mean(0)
    means = old.new_zeros(len(new), *old.shape[1:]).index_add_(0, owners, old[parts])
    means /= counts.clamp(min=1).view(-1, *[1] * (old.ndim - 1))
    means[counts == 0] = typical
    # Adam divides by the variance. Rare pieces have almost none, and the new token is about to be common.
    rows[new] = 0 if kind == "momentum" else torch.maximum(means, typical) if kind == "variance" else means
    return rows


def resize_embeddings(old: Vocabulary, new: Vocabulary, *groups: Tensors) -> list[Tensors]:
    """Resize weights, averages and moments. A new token starts from the mean of the old tokens that spelt it."""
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
        return _rows(tensor.float(), kind, source if weight == "source_embedding" else target)

    return [{name: carry(name, tensor) for name, tensor in tensors.items()} for tensors in groups]
