"""Compiling, through Inductor's CPU backend, and when a run does without it."""

import pytest
import torch
from flash import as_on_a_gpu
from helpers import CPU, random_examples, random_model, records
from torch._dynamo.utils import counters
from torch._inductor import config as inductor
from torch.testing import assert_close

import seqsmith
from seqsmith.checkpoint import find_checkpoint
from seqsmith.model.build import Placement, build_model
from seqsmith.model.packed import Batch
from seqsmith.training import hardware
from seqsmith.utils import UserError

BATCHES = [[(7, 9), (70, 3), (2, 121)], [(100, 90), (33, 60), (5, 64), (9, 2), (60, 70)], [(20, 11), (30, 80)]]


@pytest.fixture(autouse=True)
def gpu_path():
    torch.compiler.reset()
    counters.clear()
    # Finding out which vector instructions work, and starting workers, would take longer than the compiling.
    with as_on_a_gpu(), inductor.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        yield


def test_blocks_compile_once_and_agree_with_eager_with_and_without_recomputing():
    original = random_model(kv_heads=1, attention_dropout=0.2)

    def gradients(lengths, **options):
        weights = original.state_dict()
        model = build_model(original.config, (50, 50), torch.float32, Placement(CPU), weights, training=True, **options)
        torch.manual_seed(1)
        total = model(Batch.of(random_examples(lengths), CPU), 0.1)
        total.backward()
        return {"loss": total} | {name: weight.grad for name, weight in model.named_parameters()}

    for recompute in (True, False):
        for lengths in BATCHES:
            found = gradients(lengths, compile=True, recompute=recompute)
            assert_close(found, gradients(lengths), rtol=1e-3, atol=1e-3)
            assert counters["stats"]["unique_graphs"] == 3  # an encoder's block, a decoder's and the loss
    assert not counters["graph_break"]


def test_without_a_compiler_a_run_finishes_unless_compiling_was_asked_for(train, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "_REPAYS_COMPILING", 0)
    with inductor.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        run = train(task="lm")
        (warning,) = [line for line in capsys.readouterr().err.splitlines() if "without compiling" in line]
        assert "No working C++ compiler" in warning and "Python.h" in warning
        assert records(run, "train")[-1]["step"] == 6 and not find_checkpoint(run).settings.compile
        with pytest.raises(UserError, match=r"--compile has failed: .*No working C\+\+ compiler"):
            train("asked", task="lm", compile=True)


def test_only_a_run_that_repays_it_tries_to_compile(train, monkeypatch):
    tried = []
    monkeypatch.setattr(hardware, "_compiling_failure", lambda settings, *_: tried.append(settings.steps) or "no")
    monkeypatch.setattr(hardware, "_REPAYS_COMPILING", 0.03)  # eight updates of two layers
    run = train(steps=4)
    for steps in (10, 12):  # It is not tried again on the same hardware.
        seqsmith.train(out=run, steps=steps)
    train("declined", steps=11, compile=False)
    assert tried == [10]


def test_a_run_uses_the_code_that_its_trial_compiled(train, monkeypatch):
    calls, compile_ = [], torch.compile

    def backend(graph, inputs):
        return lambda *arguments: calls.append(graph) or graph(*arguments)

    monkeypatch.setattr(torch, "compile", lambda work, **options: compile_(work, backend=backend, **options))
    train(task="lm", compile=True, **{"model.layers": 2, "model.dropout": 0, "batch_tokens": 512})
    assert len(set(calls)) == 2 and len(calls) == 2 + 6 * 3  # a block and the loss, in the trial and in six updates
