"""`seqsmith check` passes on a sound machine, and each of its comparisons fails when the fast path is spoilt."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import random_examples, random_model
from torch.utils.flop_counter import FlopCounterMode

import seqsmith
from seqsmith.config import updated
from seqsmith.inference.decoder import SourceDecoder
from seqsmith.model.packed import Batch
from seqsmith.training import check
from seqsmith.training.plan import Plan
from seqsmith.training.step import TrainStep
from seqsmith.utils import log

COMPARED = ("loss", "gradients", "update", "search")


def by_subject(printed):
    return {line[:19].strip(): line[19:] for line in printed.splitlines()}


@pytest.fixture
def short_check(cli, monkeypatch):
    for name, value in {"_BATCHES": 2, "_REPEATS": 1, "_SENTENCES": 4}.items():
        monkeypatch.setattr(check, name, value)
    monkeypatch.setattr(check, "matrix_rate", lambda *_: 1e11)

    def run(*flags):
        status, printed, _ = cli("check", "--device", "cpu", "--precision", "fp32", *flags)
        return status, by_subject(printed)

    return run


def test_it_passes_here_and_leaves_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    random = torch.get_rng_state()
    passed, (printed, said) = seqsmith.check(device="cpu"), capsys.readouterr()
    found = by_subject(printed)
    assert passed and found["verdict"].startswith("passed.") and not said and "warning" not in found, printed
    assert all(found[subject].startswith("ok") for subject in COMPARED)
    assert "matrix rate" in found["training"] and "sentences/s" in found["decoding"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()] and torch.equal(random, torch.get_rng_state())


def wrong_loss(make, plan):
    (step := make(plan)).model.register_forward_hook(lambda model, inputs, loss: loss + 0.01 * loss.detach())
    return step


def one_wrong_gradient(make, plan):
    (step := make(plan)).model.decoder.norm.weight.register_hook(lambda grad: 1.1 * grad)
    return step


def wrong_momentum(make, plan):
    return make(replace(plan, settings=updated(plan.settings, {"optimizer.betas": (0.5, 0.96)})))


@pytest.mark.parametrize(
    ("spoil", "subject"), [(wrong_loss, "loss"), (one_wrong_gradient, "gradients"), (wrong_momentum, "update")]
)
def test_a_fault_in_training_is_found(short_check, monkeypatch, spoil, subject):
    train_step = Plan.train_step

    def spoilt(plan, device, group, saved):  # The plain model is the one that starts from saved tensors.
        if saved:
            return train_step(plan, device, group, saved)
        return spoil(lambda plan: train_step(plan, device, group, None), plan)

    monkeypatch.setattr(Plan, "train_step", spoilt)
    status, found = short_check()
    assert status == 1 and found["verdict"].startswith(f"FAILED: {subject}") and found["search"].startswith("ok")


def test_a_cache_that_follows_the_wrong_hypotheses_is_found(short_check, monkeypatch):
    select = SourceDecoder.select
    monkeypatch.setattr(SourceDecoder, "select", lambda self, rows, *rest: select(self, rows.sort().values, *rest))
    status, found = short_check()
    assert status == 1 and found["verdict"].startswith("FAILED: search.")


def test_a_stage_that_raises_is_a_line_without_paths_and_the_others_run(short_check, monkeypatch):
    def update(self, examples):
        log.warning(r"no compiler in C:\Users\alice\bin, see https://pytorch.org/")
        raise RuntimeError(f"cannot open '{Path.home()}{os.sep}kernel.so'\nor /tmp/torchinductor_alice/kernel.so")

    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("/home/Alice Smith")))
    monkeypatch.setattr(TrainStep, "update", update)
    status, found = short_check()
    assert (status, found["training"]) == (1, "FAILED: RuntimeError: cannot open 'PATH' or PATH")
    assert found["warning"] == "no compiler in PATH see https://pytorch.org/" and found["search"].startswith("ok")


def test_a_missing_device_is_a_failure_with_the_versions(cli):
    status, printed, _ = cli("check", "--device", "cuda:99")
    assert status == 1 and torch.__version__ in printed and printed.count("cuda:99 is not available") == 1


def test_compiling_is_checked_in_a_process_that_is_stopped_in_time(short_check, monkeypatch):
    monkeypatch.setattr(check, "_COMPILING_DEVICES", ("cpu",))
    monkeypatch.setattr(check._Machine, "training", lambda self: [])
    status, found = short_check("--seconds", "0")
    assert status == 0 and found["verdict"].startswith("passed, but compiling was not checked")
    status, found = short_check("--seconds", "600")
    assert (status, found["compiling"]) == (0, "off") and found["verdict"].startswith("passed.")


@pytest.mark.usefixtures("short_check")
def test_a_fault_in_compiled_code_is_found(tmp_path, monkeypatch):
    def miscompile(work, **options):
        return lambda *inputs: 1.1 * output if torch.is_tensor(output := work(*inputs)) else output

    monkeypatch.setattr(torch, "compile", miscompile)
    machine = check._Machine(tmp_path, "cpu", "fp32", compile=None)
    machine._plan = replace(machine._plan, settings=machine._plan.settings.model_copy(update={"compile": True}))
    found = dict(machine.compiled())
    assert found["compiling"] == "on" and found["compiled gradients"].startswith("FAILED")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_passes_on_a_gpu_in_other_precisions(precision, capsys):
    assert seqsmith.check("cuda", precision, seconds=0), capsys.readouterr().out


def test_the_count_of_operations_is_pytorchs():
    model, examples = random_model("small"), random_examples([(62, 126), (126, 62), (60, 252), (252, 60)])
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.log_probabilities(Batch.of(examples, model.device))
    counts = counter.get_flop_counts()["Global"]
    forward = counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)
    assert check.training_operations(model, examples) == pytest.approx(
        3 * forward, rel=0.05
    )  # Batches have filler rows.
