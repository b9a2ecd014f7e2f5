"""Decoding as an accelerator does it, run on the CPU and on the meta device."""

import sys
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import CPU, random_examples, random_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqsmith
from seqsmith.config import DecodingSettings
from seqsmith.convert import ctranslate2
from seqsmith.convert.loading import as_portable, open_model
from seqsmith.evaluation.likelihood import score_examples
from seqsmith.inference import search
from seqsmith.inference.constraints import make_forbid
from seqsmith.inference.decoder import PromptDecoder, SourceDecoder
from seqsmith.inference.fill import _GAP, _HeldToTemplates, _Template
from seqsmith.inference.generate import sampler
from seqsmith.inference.search import Search, beam_search
from seqsmith.model import batching
from seqsmith.model.packed import to_device
from seqsmith.model.transformer import Transformer
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example

BOS, EOS = 2, 3
META = torch.device("meta")
SOURCES = [example.source for example in random_examples([(size, 1) for size in (1, 30, 4, 17, 9, 2, 6)], 12)]
PROMPTS = [[BOS, *source[:9]] for source in SOURCES]
LIMITS = [9, 21, 7, 20, 6, 18, 10]
TEMPLATES = [
    _Template([_GAP, *source[:2], _GAP, EOS], 1 + limit // 8, [False] * 2)
    for source, limit in zip(SOURCES, LIMITS, strict=True)
]
CONSTRAINTS = DecodingSettings(min_new_tokens=5, no_repeat_ngram_size=2)
CASES = [
    *(("translate", beam) for beam in (1, 4, 40)),
    *(("generate", beam) for beam in (1, 3, 40)),
    ("constrain", 4),
    ("fill", 4),
    ("top_k", 1),
    ("top_p", 1),
]


def prepared_search(kind, beam, device):
    """Return the arguments of `beam_search`. The prompts outgrow the window, so the caches are filled again."""
    stacks = "encoder-decoder" if kind in ("translate", "constrain", "fill") else "decoder"
    model = random_model(vocab_size=12, stacks=stacks, tied="none").eval().requires_grad_(False).to(device)
    settings, sample, forbid = Search(EOS, torch.tensor([0, 1, BOS], device=device), beam, 0.6), None, None
    if stacks == "decoder":
        decoder, settings = PromptDecoder(model, PROMPTS, 16), replace(settings, may_be_empty=True, free_cut=True)
    else:
        decoder = SourceDecoder(model, SOURCES, [BOS])
    if kind == "constrain":
        forbid = make_forbid(CONSTRAINTS, [[5], [6, 7], [8, 9, EOS]], EOS, [[BOS]] * len(SOURCES), device)
    elif kind == "fill":
        decoder = _HeldToTemplates(decoder, TEMPLATES, torch.tensor([0, 1, BOS, EOS], device=device))
    elif kind.startswith("top"):
        uniforms = torch.rand(len(PROMPTS), max(LIMITS) + 1).to(device)
        sample = sampler(DecodingSettings(**{kind: 5 if kind == "top_k" else 0.9}), uniforms)
    return decoder, LIMITS, settings, sample, forbid


@pytest.mark.parametrize(("kind", "beam"), CASES)
@torch.inference_mode()
def test_checking_every_few_steps_finds_what_checking_every_step_does(kind, beam, monkeypatch):
    expected = beam_search(*prepared_search(kind, beam, CPU))
    monkeypatch.setattr(search, "_CPU_STEPS_PER_CHECK", search._STEPS_PER_CHECK)
    for ranked, wanted in zip(beam_search(*prepared_search(kind, beam, CPU)), expected, strict=True):
        assert [(one.tokens, one.cut) for one in ranked] == [(one.tokens, one.cut) for one in wanted]
        assert [one.score for one in ranked] == pytest.approx([one.score for one in wanted], abs=1e-4)


class Uploads(TorchDispatchMode):
    """Notes the operations that would copy from the host and wait. Those of `to_device` do not wait."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [one for one in tree_leaves((args, kwargs, result)) if isinstance(one, torch.Tensor)]
        if any(one.is_meta for one in tensors) and any(one.is_cpu and one.ndim for one in tensors):
            frame = sys._getframe()
            while frame and frame.f_code is not to_device.__code__:
                frame = frame.f_back
            self.found += [] if frame else [func]
        elif "index_put" in func.__name__ and not args[2].ndim:  # CUDA copies the number from the host.
            self.found.append(func)
        return result


class Transfers(TorchFunctionMode):
    """Counts the calls that make a device's tensor from Python's values, and those that read a tensor's values."""

    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.step, self.reads, self.made = -1, Counter(), []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.step += func.__name__ == "log_softmax"
        self.reads[self.step] += func.__name__ in self.READS
        if func.__name__ in ("tensor", "as_tensor", "new_tensor") and result.is_meta:
            self.made.append(func)
        return result


@pytest.mark.parametrize(("kind", "beam"), CASES)
@torch.no_grad()
def test_the_steps_between_checks_never_wait(kind, beam, monkeypatch):
    """A tensor on the meta device has no values, so reading one fails, and so does a shape that depends on them."""

    def first_check(steps, *_):
        raise InterruptedError(len(steps))

    monkeypatch.setattr(search, "_STEPS_PER_CHECK", 8)  # past two limits, and past the window
    monkeypatch.setattr(search, "_read_finished", first_check)
    arguments = prepared_search(kind, beam, META)
    with Uploads() as uploads, Transfers() as transfers, pytest.raises(InterruptedError, match="8"):
        beam_search(*arguments)
    assert uploads.found == transfers.made == []


@pytest.mark.parametrize(("kind", "most"), [("translate", 4), ("generate", 5)])
@torch.inference_mode()
def test_only_every_fourth_step_reads_from_the_device(kind, most, monkeypatch):
    monkeypatch.setattr(search, "_CPU_STEPS_PER_CHECK", search._STEPS_PER_CHECK)
    arguments = prepared_search(kind, 4, CPU)
    with Transfers() as transfers:
        beam_search(*arguments)
    reads = +transfers.reads
    assert set(reads) - {transfers.step} == set(range(3, transfers.step, 4)) != set()
    assert max(reads.values()) == most


@pytest.mark.parametrize("size", [0, 1, 2, 3])
@pytest.mark.parametrize("steps", [0, 1, 2, 9])
def test_the_forbidden_tokens_are_those_that_a_plain_rule_finds(size, steps):
    torch.manual_seed(steps)
    contexts, banned = [[EOS], [EOS, 0, 1, 0], [BOS, 1]], [[4], [0, 1], [BOS, 1, 0], [1, EOS], [0, 0, 1, 1, 0, 2]]
    sentences, written, log_probs = torch.arange(60) % 3, torch.randint(3, (60, steps)), torch.zeros(60, 6)
    settings = DecodingSettings(min_length=4, no_repeat_ngram_size=size)
    make_forbid(settings, banned, EOS, contexts, CPU)(log_probs, sentences, written)
    for sentence, tokens, row in zip(sentences.tolist(), written.tolist(), log_probs, strict=True):
        text = contexts[sentence] + tokens
        seen = [text[start : start + size] for start in range(1, len(text) - size + 1)] if size else []
        expected = [any([*text, token][-len(one) :] == one for one in banned + seen) for token in range(6)]
        expected[EOS] |= len(text) < 4
        assert row.isinf().tolist() == expected


@torch.inference_mode()
def test_every_hypothesis_keeps_to_its_template():
    for template, ranked in zip(TEMPLATES, beam_search(*prepared_search("fill", 4, CPU)), strict=True):
        for one in ranked:
            first, second = template.spans(one.tokens)
            assert one.tokens == [*first, *template.tokens[1:-2], *second]
            assert 0 < len(first) <= template.longest and 0 < len(second) <= template.longest


@pytest.mark.parametrize("stacks", ["encoder-decoder", "decoder"])
@pytest.mark.parametrize("beam", [3, 40])
@torch.inference_mode()
def test_grouped_keys_are_cached_as_they_are(stacks, beam):
    model = random_model(vocab_size=12, stacks=stacks, heads=4, kv_heads=2).eval().requires_grad_(False)
    paired = stacks != "decoder"
    decoder = SourceDecoder(model, SOURCES[:3], [BOS]) if paired else PromptDecoder(model, [[BOS]] * 3, 64)
    found = beam_search(decoder, LIMITS[:3], Search(EOS, torch.tensor([0, 1, BOS]), beam, 1.0))
    assert {cached.shape[1] for cache in tree_leaves(decoder._caches) for cached in cache._cached} == {2}
    for source, ranked in zip(SOURCES, found, strict=False):
        examples = [Example(source if paired else None, [BOS, *one.tokens], [*one.tokens, EOS]) for one in ranked]
        expected = [scored.log_probability for scored in score_examples(model, examples)]
        assert [one.log_probability for one in ranked] == pytest.approx(expected, abs=1e-3)


def test_batches_follow_free_memory(monkeypatch):
    model = Transformer.on_meta_device(random_model(width=512, heads=8, layers=6, ffn=1408).config, 32_000, 32_000)

    def batch_size(free, size=112):
        monkeypatch.setattr(batching, "free_memory", lambda device: free)
        return batching.in_batches(lambda batch: [len(batch)] * len(batch), range(9000), [size] * 9000, 8192, model, 4)[
            0
        ]

    assert batch_size(None) == 8192 // 112
    assert [batch_size(free << 20) for free in (0, 500, 4000, 4400, 8000)] == [1, 16, 128, 128, 256]
    assert batch_size(1 << 40) * 4 * model.config.heads * 1.25 <= 65_535
    assert batch_size(1 << 40, size=8192) == 32


@pytest.mark.parametrize(
    ("task", "use"),
    [
        ("translation", lambda model, lines: model.translate(lines, length_ratio=0.5, protect=False)),
        ("translation", lambda model, lines: model.score(lines, lines)),
        ("lm", lambda model, lines: model.generate(lines, temperature=1.0, max_new_tokens=5)),
        ("denoising", lambda model, lines: model.fill([f"{line} [MASK]" for line in lines], max_new_tokens=2)),
        ("mlm", lambda model, lines: model.fill([f"{line} [MASK]" for line in lines])),
    ],
)
def test_a_batch_that_runs_out_of_memory_is_done_in_halves(task, use, train, pairs, monkeypatch):
    model, lines = seqsmith.load(train(task=task), precision="fp32"), [source for source, _ in pairs[:7]]
    expected, plan, room, held = use(model, lines), Transformer.plan_attention, 2, []

    def cramped(self, queries, *arguments, **keywords):
        assert not any(tensor() is not None for tensor in held)  # A failed batch has let go of its memory.
        if len(queries.lengths) > room:
            held.append(weakref.ref(queries.tokens))
            raise torch.OutOfMemoryError
        return plan(self, queries, *arguments, **keywords)

    monkeypatch.setattr(Transformer, "plan_attention", cramped)
    assert use(model, lines) == pytest.approx(expected, abs=1e-3) and len(held) == 3
    room = 0
    with pytest.raises(UserError, match="even for one line"):
        use(model, lines)


def test_other_errors_are_not_retried():
    with pytest.raises(RuntimeError, match="size"):
        batching.in_batches(lambda batch: torch.ones(2) + torch.ones(3), [0, 1], [1, 1], 8)


@pytest.mark.parametrize(
    ("device", "failure", "advice"),
    [
        ("cuda", "Library libcublas.so.12 is not found or cannot be loaded", "Install nvidia-cublas-cu12"),
        ("mps", None, "give --engine torch"),
        ("cuda", None, None),
    ],
)
def test_ctranslate2_uses_the_cpu_where_it_cannot_use_the_device(device, failure, advice, train, monkeypatch, capsys):
    """A stand-in for a CUDA translator computes on the CPU, or fails as the real one does without cuBLAS."""
    library, run, lines = pytest.importorskip("ctranslate2"), train(), ["The dog.", "A cat sees.", "Mice."]
    if device == "mps" and torch.backends.mps.is_available():
        pytest.skip("CTranslate2 may be able to use this device")
    real, model = library.Translator, seqsmith.load(run, "cpu", engine="ctranslate2")
    expected, portable = model.translate(lines), as_portable(open_model(run))

    class OnCuda:
        device = "cuda"

        def __init__(self, folder):
            self._real = real(folder)

        def translate_batch(self, sources, *arguments, **keywords):
            if failure or len(sources) > 2:
                raise RuntimeError(failure or "CUDA failed with error out of memory")
            return self._real.translate_batch(sources, *arguments, **keywords)

    if device == "cuda":
        monkeypatch.setattr(library, "get_supported_compute_types", lambda _: {"float32", "bfloat16"})
        monkeypatch.setattr(
            library, "Translator", lambda path, on, **more: OnCuda(path) if on == "cuda" else real(path, **more)
        )
    monkeypatch.setattr(Transformer, "device", torch.device(device))
    monkeypatch.setattr(batching, "free_memory", lambda device: 1 << 30)
    capsys.readouterr()
    model.engine = ctranslate2.engine_for(portable, model, None, may_move=True)
    said = capsys.readouterr().err
    assert model.translate(lines) == expected
    if advice is None:
        assert not said
        return
    assert said.count("\n") == 1 and "runs on the CPU" in said and advice in said
    with pytest.raises(UserError, match=f"cannot use {device}.*{advice}"):
        ctranslate2.engine_for(portable, model, None, may_move=False)
