"""Beam search with its caches, against scoring and against a search written plainly."""

import pytest
import torch
from helpers import CPU, SHAPES, random_examples, random_model
from torch.utils.flop_counter import FlopCounterMode

from seqsmith.evaluation.likelihood import score_examples
from seqsmith.inference.cache import BeamMask
from seqsmith.inference.decoder import PromptDecoder, SourceDecoder
from seqsmith.inference.search import Search, beam_search, top_k
from seqsmith.model.packed import Batch
from seqsmith.utils.sequences import Example

BOS, EOS, BANNED = 2, 3, [0, 1, 2]
SOURCES = [example.source for example in random_examples([(size, 1) for size in (1, 30, 4, 17, 9, 2, 6)], 12)]
LIMITS = [3, 40, 7, 20, 1, 18, 5]


@torch.inference_mode()
def search(model, beam, penalty):
    return beam_search(SourceDecoder(model, SOURCES, [BOS]), LIMITS, Search(EOS, torch.tensor(BANNED), beam, penalty))


@torch.inference_mode()
def plain_search(model, source, limit, beam, penalty):
    alive, finished = [(0.0, [])], []
    while alive:
        candidates = []
        for total, tokens in alive:
            hidden = model.hidden(Batch.of([Example(source, [BOS, *tokens], [0])], CPU))[len(tokens)]
            following = torch.nn.functional.linear(hidden, *model.output_layer(hidden.dtype)).log_softmax(-1).tolist()
            allowed = [EOS] if len(tokens) == limit else range(EOS + (not tokens), len(following))
            candidates += [(total + following[token], [*tokens, token]) for token in allowed]
        best = sorted(candidates, reverse=True)[: beam - len(finished)]
        finished += [(total / len(tokens) ** penalty, tokens[:-1]) for total, tokens in best if tokens[-1] == EOS]
        alive = [(total, tokens) for total, tokens in best if tokens[-1] != EOS]
    return sorted(finished, reverse=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_cached_decoding_agrees_with_scoring(shape):
    model = random_model(vocab_size=12, output_bias=True, **shape).eval().requires_grad_(False)
    model.output_bias[EOS] = -3
    found = [(source, one) for source, ranked in zip(SOURCES, search(model, 3, 1.0), strict=True) for one in ranked]
    assert max(len(one.tokens) for _, one in found) > 16  # past the cache's first block
    scored = score_examples(model, [Example(source, [BOS, *one.tokens], [*one.tokens, EOS]) for source, one in found])
    assert [one.log_probability for _, one in found] == pytest.approx([s.log_probability for s in scored], abs=1e-3)


@pytest.mark.parametrize(("beam", "penalty"), [(1, 1.0), (4, 0.0), (4, 0.6), (14, 1.0), (40, 1.0)])
def test_batched_search_finds_what_a_plain_one_does(beam, penalty):
    model = random_model(vocab_size=12, tied="none").eval().requires_grad_(False)
    found = search(model, beam, penalty)
    for source, limit, ranked in zip(SOURCES, LIMITS, found, strict=True):
        scores, tokens = zip(*plain_search(model, source, limit, beam, penalty), strict=True)
        assert [one.tokens for one in ranked] == list(tokens)
        assert [one.score for one in ranked] == pytest.approx(scores, abs=1e-3)
    assert {one.cut for ranked in found for one in ranked} == {True, False}


@torch.inference_mode()
@pytest.mark.parametrize("stacks", ["encoder-decoder", "decoder"])
def test_the_arithmetic_of_a_search_is_in_proportion_to_its_beam(stacks):
    model, operations = random_model(vocab_size=1100, stacks=stacks).eval().requires_grad_(False), {}
    for beam in (128, 1024):
        if stacks == "decoder":
            decoder = PromptDecoder(model, [[BOS, 5, 6]], window=64)
        else:
            decoder = SourceDecoder(model, SOURCES[:1], [BOS])
        with FlopCounterMode(display=False) as counter:
            beam_search(decoder, [8], Search(EOS, torch.tensor(BANNED), beam, 1.0))
        operations[beam] = counter.get_total_flops()
    assert 6 < operations[1024] / operations[128] < 9


@torch.inference_mode()
def test_a_wide_beam_continues_prompts_past_the_window_as_a_narrow_one_would(monkeypatch):
    model, found = random_model(vocab_size=12, stacks="decoder").eval().requires_grad_(False), []
    for widest in (32, 40):
        monkeypatch.setattr(BeamMask, "_WIDEST_SHARED", widest)
        decoder = PromptDecoder(model, [[BOS, 5], [BOS, 7, 8, 9, 4], [BOS]], window=8)
        results = beam_search(decoder, [12, 3, 9], Search(EOS, torch.tensor(BANNED), 40, 1.0))
        found.append({(index, *one.tokens): one.score for index, ranked in enumerate(results) for one in ranked})
    assert found[0] == pytest.approx(found[1], abs=1e-4) and max(map(len, found[0])) == 13


@pytest.mark.parametrize("columns", [3, 700, 8003, 32_000])
def test_top_k_matches_pytorch(columns):
    scores = torch.randn(50, columns)
    scores[0, -1] = 99
    assert all(map(torch.equal, top_k(scores, 4), scores.topk(min(4, columns))))
