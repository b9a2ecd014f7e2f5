"""Computing common beginnings once, and grouped heads together, changes neither the loss nor its gradients."""

import numpy as np
import pytest
import torch
from helpers import CPU, random_model
from torch.testing import assert_close

from seqsmith.model.packed import Batch
from seqsmith.utils.sequences import Example


def answered(prompt, answer):
    tokens = np.array([*prompt, *answer])
    return Example(None, tokens[:-1], answer, np.arange(len(prompt) - 1, len(tokens) - 1))


@pytest.mark.parametrize("shape", [{}, {"heads": 4, "kv_heads": 2}, {"positions": "learned", "max_positions": 128}])
def test_a_batch_gives_what_its_sequences_give_one_by_one(shape):
    model, draw = random_model(stacks="decoder", **shape), np.random.default_rng(0).integers
    system = draw(50, size=30).tolist()
    examples = [
        answered(system[:shared] + draw(50, size=own).tolist(), draw(50, size=5))
        for shared, own in [(30, 40), (30, 1), (20, 9), (0, 7), (25, 0)]
    ]
    examples += [examples[1], answered(system, examples[1].labels[:2])]  # a copy, whose labelled rows are shared too
    batch = Batch.of(examples, CPU, prompts=True)
    assert len(batch.shared.firsts) <= len(batch.target.tokens) - 128

    def alone(example):  # All rows go through every layer.
        states = model.hidden(Batch.of([example._replace(rows=None)], CPU))[example.rows]
        return torch.nn.functional.cross_entropy(
            states @ model.embedding.T, torch.tensor(example.labels), reduction="sum"
        )

    fast, plain = model(batch), sum(map(alone, examples))
    assert_close(fast, plain)
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (fast, plain)), atol=1e-4, rtol=1e-3)
