import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import CPU, MICRO, random_model, records, seqsmith_process, write
from torch.testing import assert_close

import seqsmith
from seqsmith.config import DecodingSettings
from seqsmith.inference.decoder import PromptDecoder
from seqsmith.inference.generate import sampler
from seqsmith.model.packed import Batch
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example

SHAPES = [{}, {"preset": "eole-lm"}, {"positions": "learned", "max_positions": 40}]
PROMPTS = ["The old dog", "", "Today my beautiful horses have seen the", "The"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("lm")
    text = write(folder / "text", [source for source, _ in pairs])
    chosen = {"steps": 200, "batch_tokens": 256, "max_length": 32, "validation.metrics": None}
    return seqsmith.train(**MICRO | chosen, task="lm", train=text, out=folder / "run")


@pytest.fixture(scope="module")
def lm(run):
    return seqsmith.load(run, precision="fp32")


def token_losses(model, texts):
    return model.log_probabilities(Batch.of([Example(None, text[:-1], text[1:]) for text in texts], CPU))[0]


def next_distribution(model, context):
    hidden = model.hidden(Batch.of([Example(None, context, context)], CPU))[len(context) - 1]
    return torch.nn.functional.linear(hidden, *model.output_layer(hidden.dtype)).log_softmax(-1)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_tokens_loss_depends_only_on_what_precedes_it_in_its_document(shape):
    model, text = random_model(stacks="decoder", **shape), list(range(5, 25))
    alone = token_losses(model, [text])
    packed = token_losses(model, [[9, 8, 7, 6], text, list(range(40, 10, -1))])
    assert_close(packed[3:22], alone)
    other_ending = token_losses(model, [text[:11] + [4] * 25])
    assert_close(other_ending[:10], alone[:10])
    assert (token_losses(model, [[4, *text[1:]]]) != alone).all()


@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_the_cache_agrees_with_a_whole_pass_and_slides_when_the_window_is_full(shape):
    model = random_model(stacks="decoder", **shape).eval().requires_grad_(False)
    contexts = [[2], [2, *range(5, 25)], [2, 7, 8]]
    decoder, tokens = PromptDecoder(model, contexts, window=40), None
    for step in range(45):
        expected = torch.stack([next_distribution(model, context) for context in contexts])
        assert_close(decoder.advance(tokens), expected, atol=1e-4, rtol=0)
        # The beams widen, the last sentence leaves, and from then on hypotheses change places within a beam.
        rows = {3: [0, 0, 1, 1, 2, 2], 6: [3, 2, 0, 0]}.get(step, [1, 0, 3, 3] if step > 6 else range(len(contexts)))
        decoder.select(torch.tensor(rows), torch.tensor([1, 0]) if step == 6 else None)
        tokens = torch.randint(50, (len(rows),))
        contexts = [[*contexts[row], token] for row, token in zip(rows, tokens.tolist(), strict=True)]
        contexts = [context[-20:] if len(context) > 40 else context for context in contexts]


def test_it_learns_more_than_word_frequencies(run, lm, pairs):
    counts = Counter(token for ids in lm.vocab.encode([source for source, _ in pairs]) for token in [*ids, -1])
    entropy = -sum(count * math.log(count / counts.total()) for count in counts.values()) / counts.total()
    last = records(run, "valid")[-1]
    assert last["loss"] < 0.65 * entropy
    assert last["perplexity"] == pytest.approx(math.exp(last["loss"]))
    assert 0.25 < last["accuracy"] < 1
    assert 0 < last["bits_per_byte"] < 1


@pytest.mark.parametrize("words", [0, 1, 31, 32, 33, 47, 48, 49, 200])
def test_a_sliding_window_scores_every_token_once(lm, pairs, words):
    text = " ".join(" ".join(source for source, _ in pairs).split()[:words])
    tokens, expected = [lm.vocab.bos, *lm.vocab.encode([text])[0], lm.vocab.eos], 0
    for place in range(1, len(tokens)):
        end = min(len(tokens) - 1, max(32, -(-place // 16) * 16))  # of the window that scores this place
        expected += next_distribution(lm.transformer, tokens[max(0, end - 32) : place])[tokens[place]].item()
    assert lm.score([text]) == pytest.approx([expected], rel=1e-4)


def test_score_and_evaluate_from_the_command_line(cli, run, lm, pairs, tmp_path):
    lines = [pairs[0][0], " ".join(source for source, _ in pairs[:30]), "a\rb é"]
    path = write(tmp_path / "test", [*lines, ""])
    scores = list(map(float, cli("score", run, "--test", path, "--precision", "fp32")[1].split()))
    assert scores == pytest.approx(lm.score([*lines, ""]), abs=1e-3)
    result = json.loads(cli("evaluate", run, "--test", path, "--json", "--precision", "fp32")[1])
    assert result["bits_per_byte"] == pytest.approx(-sum(scores[:3]) / math.log(2) / (path.stat().st_size - 1))
    assert "bleu" not in result
    assert "would have no effect" in cli("evaluate", run, "--test", path, "--beam", 3)[2]
    assert "which is used with generate" in cli("translate", run, "--input", path)[2]


def test_greedy_generation_takes_the_likeliest_token_each_time(lm):
    for prompt, text in zip(PROMPTS, lm.generate(PROMPTS, max_new_tokens=9), strict=True):
        context = [lm.vocab.bos, *lm.vocab.encode([prompt])[0]]
        for _ in range(9):
            if (token := int(next_distribution(lm.transformer, context).argmax())) == lm.vocab.eos:
                break
            context.append(token)
        assert text == lm.vocab.decode([context])[0]


def test_a_beam_as_wide_as_the_vocabulary_finds_the_likeliest_two_tokens(lm):
    context = [lm.vocab.bos, *lm.vocab.encode([PROMPTS[0]])[0]]
    first, totals = next_distribution(lm.transformer, context), {}
    for token in first.topk(30).indices.tolist():
        second = next_distribution(lm.transformer, [*context, token])
        totals[token, int(second.argmax())] = first[token] + second.max()
    found = lm.generate(PROMPTS[:1], beam=lm.vocab.size, length_penalty=0, max_new_tokens=2)
    assert found == lm.vocab.decode([[*context, *max(totals, key=totals.get)]])


def test_a_seed_fixes_samples_whatever_the_batch(run, lm):
    samples = lm.generate(PROMPTS * 2, seed=5, temperature=1.0)
    assert len(set(samples)) == 8
    assert samples != lm.generate(PROMPTS * 2, seed=6, temperature=1.0)
    assert samples[2:3] == lm.generate(PROMPTS[2:3], seed=5, first_line=2, temperature=1.0)
    options = "--seed", 5, "--temperature", 1, "--precision", "fp32"
    assert seqsmith_process("generate", run, *options, stdin="\n".join(PROMPTS).encode()).stdout.decode() == (
        "\n".join(samples[:4]) + "\n"
    )
    for narrowest in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0, "top_k": 5}):
        assert lm.generate(PROMPTS, **narrowest) == lm.generate(PROMPTS)
    with pytest.raises(UserError, match="one or the other"):
        lm.generate(PROMPTS, beam=2, top_k=3)


@pytest.mark.parametrize(
    ("chosen", "weights"),
    [
        ({"temperature": 1}, [1, 0, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 0, 16, 4, 9]),
        ({"top_k": 3}, [0, 0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_law(chosen, weights):
    following = torch.tensor([0.1, 0, 0.4, 0.2, 0.3]).log().expand(1000, -1)
    _, tokens = sampler(DecodingSettings(**chosen), torch.arange(1000.0)[:, None] / 1000)(
        following, torch.arange(1000), 0
    )
    assert np.bincount(tokens[:, 0], minlength=5) / 1000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.002)


def test_a_long_prompt_is_kept_whole_and_line_feeds_do_not_break_the_output(cli, train, tmp_path):
    poem = write(tmp_path / "poem", ["one two", "three four"] * 200)
    chosen = {"model.positions": "learned", "max_length": 16, "steps": 80, "unit": "document"}
    run, prompt = train(task="lm", train=poem, **chosen), "one two " * 20 + "one two"
    out = cli("generate", run, "--input", write(tmp_path / "in", [prompt]), "--max-new-tokens", 40)[1]
    assert out.startswith(prompt)
    assert "\\nthree four\\none two" in out
    assert out.count("\n") == 1
