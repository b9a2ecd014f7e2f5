"""The weights with which a LoRA run starts, and the copy of its base that it keeps."""

from pathlib import Path

import torch

from seqsmith.checkpoint import BASE, MODEL, Tensors, write_tensors
from seqsmith.model.lora import TRAINED_ROWS, is_trained
from seqsmith.model.transformer import VOCABULARY_TENSORS
from seqsmith.utils.files import atomic_folder, verify


def with_rows_to_train(resized: Tensors, old: Tensors, first: int | None) -> Tensors:
    """Add the rows to train: those of new tokens, those that `old` trained, and any from `first` on."""
    rows = {}
    for name in resized.keys() & set(VOCABULARY_TENSORS):
        table, kept = resized[name], len(old[name]) - len(old.get(TRAINED_ROWS + name, ()))
        if not torch.equal(table[:kept].float(), old[name][:kept].float()):  # The vocabulary is another one.
            kept = 0
        kept = kept if first is None else min(kept, first)
        if kept < len(table):
            rows[TRAINED_ROWS + name] = table[kept:]
    return resized | rows


def write_base(checkpoints: Path, weights: Tensors) -> str:
    """Write the frozen weights beside a run's checkpoints, in bf16 where that loses nothing. Return their checksum."""
    base = {name: weight for name, weight in weights.items() if not is_trained(name)}
    halved = {name for name, weight in base.items() if torch.equal(weight.bfloat16().to(weight.dtype), weight)}
    with atomic_folder(checkpoints / BASE) as folder:
        write_tensors(folder / MODEL, base, iter(base.values()), halved)
    return verify(checkpoints / BASE, skip=(MODEL,))[MODEL]
