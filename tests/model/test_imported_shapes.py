"""The options that only imported families have, on each path that a model can take."""

import pytest
import torch
from flash import as_on_a_gpu
from helpers import CPU, figures, final_tensors, random_examples, random_model
from torch.testing import assert_close

from seqsmith.evaluation.likelihood import score_examples
from seqsmith.inference.decoder import SourceDecoder
from seqsmith.inference.search import Search, beam_search
from seqsmith.model.packed import Batch
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example

T5 = {"positions": "relative", "unscaled_attention": True, "scale_output": True, "head_size": 8, "tied": "input"}
QWEN = {"qk_norm": True, "qkv_bias": True, "head_size": 24, "rope_scaling": [8, 1, 4, 64]}
SHAPES = [T5 | {"heads": 4, "kv_heads": 2}, QWEN]
EXAMPLES = random_examples([(7, 9), (150, 3), (2, 140), (5, 6), (20, 11)])


def gradients(model, *batches):
    model.zero_grad()
    (total := sum(model(Batch.of(examples, model.device), 0.1) for examples in batches)).backward()
    return {"loss": total} | {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("shape", SHAPES)
def test_shared_bins_single_examples_and_an_accelerators_forms_agree(shape):
    model = random_model(**shape)
    expected = gradients(model, EXAMPLES)
    assert_close(gradients(model, *([one] for one in EXAMPLES)), expected, rtol=1e-3, atol=1e-3)
    with as_on_a_gpu():
        assert_close(gradients(model, EXAMPLES), expected, rtol=1e-3, atol=1e-3)
    model.to("meta").dtype = torch.bfloat16  # The meta device refuses whatever is left on the CPU.
    assert all(grad.is_meta for grad in gradients(model, EXAMPLES).values())


@torch.inference_mode()
@pytest.mark.parametrize("beam", [3, 40])
@pytest.mark.parametrize("shape", SHAPES)
def test_cached_decoding_agrees_with_scoring(shape, beam):
    model, sources = random_model(output_bias=True, **shape).eval(), [one.source for one in EXAMPLES[:3]]
    model.output_bias[3] = -2
    limits, search = [140 if beam == 3 else 12, 5, 9], Search(3, torch.tensor([0, 1, 2]), beam, 1.0)
    ranked = beam_search(SourceDecoder(model, sources, [2]), limits, search)
    found = [(source, one) for source, some in zip(sources, ranked, strict=True) for one in some]
    assert max(len(one.tokens) for _, one in found) == limits[0]
    scored = score_examples(model, [Example(source, [2, *one.tokens], [*one.tokens, 3]) for source, one in found])
    assert [one.log_probability for _, one in found] == pytest.approx([s.log_probability for s in scored], abs=1e-2)
    meta = SourceDecoder(model.to("meta"), sources, [2])
    assert meta.advance(None).device != CPU


@pytest.mark.parametrize("parallel", ["tensor", "fsdp"])
def test_two_processes_train_the_weights_that_serve_several_heads_as_one_does(train, parallel):
    changes = {f"model.{name}": value for name, value in (T5 | {"qk_norm": True, "dropout": 0}).items()}
    changes |= {"steps": 3, "optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-5}
    alone, shared = train("alone", **changes), train(processes=2, parallel=parallel, recompute=True, **changes)
    assert_close(final_tensors(shared), final_tensors(alone), rtol=0, atol=2e-4)
    assert_close(figures(shared, "valid"), figures(alone, "valid"), rtol=1e-4, atol=0)


def test_what_relative_positions_rule_out_is_refused(train):
    with pytest.raises(UserError, match="needs a model with an encoder and a decoder"):
        train(task="lm", **{"model.positions": "relative"})
    with as_on_a_gpu(), pytest.raises(UserError, match="such as T5, can use neither --compile"):
        train("compiled", compile=True, **{"model.positions": "relative"})
