"""Trains a stock transformers model at its best, and prints its speed.

It is given the same examples as seqsmith, already noised and outside its timing, and sorted by length so
that it pays for almost no padding. It runs in bf16 with fused AdamW, and on a GPU it is compiled.
"""

import json
import os
import sys
import time
from pathlib import Path
from random import Random

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from seqsmith.api import read_request
from seqsmith.data.builder import DatasetBuilder
from seqsmith.data.dataset import Loader


def clock(device: str) -> float:
    """On a CPU less time in the kernel: its heap still grows in a short run, which a long one would not pay for."""
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - os.times().system * (device == "cpu")


def padded(rows, value):
    return pad_sequence([torch.tensor(list(map(int, row))) for row in rows], batch_first=True, padding_value=value)


def inputs(examples):
    first = [example.target if example.source is None else example.source for example in examples]
    batch = {"input_ids": padded(first, 0), "attention_mask": padded([[1] * len(row) for row in first], 0)}
    if examples[0].source is not None:
        batch["decoder_input_ids"] = padded([example.target for example in examples], 0)
        return batch | {"labels": padded([example.labels for example in examples], -100)}
    if examples[0].rows is None:  # a language model, whose labels are already shifted, and which never sees padding
        labels = padded([example.labels for example in examples], -100)
        return {"input_ids": batch["input_ids"], "labels": labels, "shift_labels": labels}
    labels = torch.full_like(batch["input_ids"], -100)
    for row, example in zip(labels, examples, strict=True):
        row[example.rows] = torch.as_tensor(example.labels)
    return batch | {"labels": labels}


def main() -> None:
    name, config, steps, untimed = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    settings, _ = read_request("settings.yaml", {})
    builder = DatasetBuilder(settings)
    dataset = builder.dataset(builder.vocabulary(), Path("tokens"))
    examples = Loader(dataset, steps * settings.batch_tokens, seed=1).load().examples
    batches, room = [], 0
    for example in sorted(examples, key=lambda example: len(example.target)):
        if len(example.target) > room:
            batches.append([])
            room = settings.batch_tokens
        batches[-1].append(example)
        room -= len(example.target)
    Random(0).shuffle(batches)

    kind = getattr(transformers, name)
    model = (
        kind(kind.config_class(**config | {"vocab_size": dataset.vocab.size}))
        .train()
        .to(device := settings.device or "cpu")
    )
    forward = model if device == "cpu" else torch.compile(model, dynamic=True)
    ready = [{name: tensor.to(device) for name, tensor in inputs(batch).items()} for batch in batches]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.98), weight_decay=0, fused=True)
    for step, tensors in enumerate(ready):
        if step == untimed:
            began = clock(device)
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = forward(**tensors, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds, tokens = clock(device) - began, sum(len(one.target) for batch in batches[untimed:] for one in batch)
    print(json.dumps([tokens / seconds, tokens / (len(batches) - untimed)]))


if __name__ == "__main__":
    main()
