"""LoRA trains adapters alone, and the run is a model like any other."""

import shutil

import pytest
import torch
from helpers import (
    CPU,
    MICRO,
    final_tensors,
    other_domain,
    random_examples,
    random_model,
    records,
    same_tensors,
    write_pairs,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import seqsmith
from seqsmith.checkpoint import MODEL, find_checkpoint
from seqsmith.config.loading import read_yaml
from seqsmith.config.schema import LoraSettings
from seqsmith.model.build import Placement, build_model
from seqsmith.model.lora import is_trained, merged
from seqsmith.model.packed import Batch
from seqsmith.training import hardware
from seqsmith.utils import UserError


@pytest.fixture
def adapt(train, tmp_path, pairs):
    """Continues a micro model, by default the translator `old`, with LoRA."""
    new = write_pairs(tmp_path, other_domain(pairs[200:300]), "new")

    def start(out="lora", origin=None, **changes):
        files = new[: 1 if changes.get("task") else 2]
        settings = {name: value for name, value in MICRO.items() if not name.startswith("model.")}
        settings |= {"train": files, "out": tmp_path / out, "lora.rank": 4, "replay": 0} | changes
        return seqsmith.continue_training(origin or tmp_path / "old", **settings)

    return start


def last(run):
    return find_checkpoint(run / "checkpoints" / "last")


@pytest.mark.parametrize("shape", [{}, {"preset": "marian-base", "tied": "none"}])
def test_the_gradients_are_those_of_the_merged_model(shape):
    whole, lora = random_model(**shape), LoraSettings(rank=3, alpha=5)
    rows = {f"trained_rows.{name}": one[-7:] + 1 for name, one in whole.state_dict().items() if "." not in name}
    model = build_model(
        whole.config, (50, 50), torch.float32, Placement(CPU), whole.state_dict() | rows, training=True, lora=lora
    )
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained.keys() == set(filter(is_trained, model.state_dict())) > rows.keys()
    for name, weight in trained.items():
        if name.endswith(".b"):
            torch.nn.init.normal_(weight, std=0.1)
    batch = Batch.of(random_examples([(5, 9), (12, 3)]), CPU)
    weights = merged(dict(model.named_parameters()), lora.scale, torch.float32)
    losses = model(batch, 0.1), torch.func.functional_call(whole, weights, (batch, 0.1))
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, list(trained.values())) for loss in losses), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("task", ["lm", "denoising", "mlm", None])
def test_each_task_learns_and_only_adapters_and_new_rows_change(train, adapt, corpus, task):
    own = {"task": task, "unit": "line"} if task else {}
    old = train("old", train=corpus[: 1 if task else 2], **own)
    run = adapt(add_tokens=20, precision="bf16", steps=8, **own)
    first, *_, final = (record["loss"] for record in records(run, "valid") if record["set"] == "valid")
    assert final < first
    before, saved, after = last(old).tensors(MODEL), load_file(last(run).path / MODEL), last(run).tensors(MODEL)
    assert all(map(is_trained, saved))
    assert len(saved["trained_rows.embedding"]) == len(after["embedding"]) - len(before["embedding"]) > 0
    assert not torch.equal(
        after["embedding"], find_checkpoint(run / "checkpoints" / "step-0").tensors(MODEL)["embedding"]
    )
    for name, weight in before.items():
        assert torch.equal(after[name][: len(weight)], weight) != (weight.ndim == 2 and ".blocks." in name), name


def test_the_base_is_held_in_the_compute_type_and_validated_as_it_is_loaded(train, adapt):
    class Watch(seqsmith.Callback):
        def on_end(self, run):
            valid.extend(record.texts for record in run.dataset.valid)

    train("old")
    valid = []
    run = adapt(callbacks=[Watch()], add_tokens=5, **{"optimizer.lr": 0.02})
    loaded = seqsmith.load(last(run).path, precision="fp32").evaluate(*zip(*valid, strict=True))
    assert loaded["loss"] == pytest.approx(
        [one for one in records(run, "valid") if one["set"] == "valid"][-1]["loss"], abs=1e-4
    )
    checkpoint = last(run)
    settings, sizes = checkpoint.settings, (checkpoint.vocab.size,) * 2
    model = build_model(
        settings.model, sizes, torch.bfloat16, Placement(CPU), checkpoint.unmerged(), training=True, lora=settings.lora
    )
    types = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}


def test_it_resumes_exactly_without_its_origin(train, adapt, tmp_path):
    old = train("old")
    changes = {"save_every": 2, "keep_checkpoints": 0, "add_tokens": 9, "precision": "bf16", "lora.dropout": 0.1}
    run = adapt(weight_smoothing=0.1, **changes)
    expected = {name: tensor.clone() for name, tensor in final_tensors(run).items()}
    shutil.rmtree(old)
    for step in (4, 6):
        shutil.rmtree(run / "checkpoints" / f"step-{step}")
    assert same_tensors(final_tensors(seqsmith.train(out=run)), expected)


def test_a_copied_checkpoint_finds_its_base_or_says_what_is_missing(train, adapt, tmp_path):
    train("old")
    run = adapt()
    for place in ("beside", "far/away"):
        shutil.copytree(last(run).path, tmp_path / place)
    assert same_tensors(find_checkpoint(tmp_path / "beside").tensors(MODEL), last(run).tensors(MODEL))
    with pytest.raises(UserError, match="Copy the folder checkpoints/base"):
        seqsmith.load(tmp_path / "far" / "away")


@pytest.mark.parametrize(
    ("changes", "same_base"),
    [
        ({"lora.rank": None}, True),
        ({"lora.rank": None, "add_tokens": 5}, True),
        ({"lora.rank": 2}, False),
        ({"lora.rank": 0}, False),
    ],
)
def test_continuing_a_lora_run_starts_from_what_it_learnt(train, adapt, changes, same_base):
    old = train("old")
    first = last(adapt(add_tokens=5))
    run = adapt("next", first.path, keep_checkpoints=0, **changes)
    start, learnt = find_checkpoint(run / "checkpoints" / "step-0"), first.tensors(MODEL)
    assert_close({name: one[: len(learnt[name])] for name, one in start.tensors(MODEL).items()}, learnt)
    name = "decoder.blocks.0.feed_forward.up.weight"
    assert torch.equal(start.unmerged()[name], last(old).tensors(MODEL)[name]) == same_base
    assert ("moments           kept" in (run / "train.log").read_text()) == same_base
    assert read_yaml(run / "config.yaml").get("lora.alpha") == {None: 8, 2: 4, 0: None}[changes["lora.rank"]]


def test_a_mean_is_that_of_the_merged_weights_and_needs_no_run(train, adapt, tmp_path):
    train("old")
    run = adapt(save_every=3)
    parts = [find_checkpoint(run / "checkpoints" / f"step-{step}").tensors(MODEL) for step in (3, 6)]
    expected = {name: (parts[0][name] + parts[1][name]) / 2 for name in parts[0]}
    mean = seqsmith.average(run, tmp_path / "mean", last=2)
    shutil.rmtree(run)
    assert_close(find_checkpoint(mean).tensors(MODEL), expected)
    whole = read_yaml(adapt("whole", mean, **{"lora.rank": None}) / "config.yaml")
    assert (whole["optimizer.name"], whole.get("lora.rank")) == ("adamw", None)


def test_targets_and_freezing_choose_what_is_trained(train, adapt):
    train("old")
    saved = load_file(last(adapt(freeze="encoder", **{"lora.targets": ["q_proj", "down", "embeddings"]})).path / MODEL)
    changed = {name.removesuffix(".adapter.b") for name, one in saved.items() if name.endswith(".b") and one.any()}
    assert changed == {
        f"decoder.blocks.0.{name}" for name in ("self_attention.query", "cross_attention.query", "feed_forward.output")
    }
    assert len(saved["trained_rows.embedding"]) == last(adapt("other")).vocab.size


@pytest.mark.parametrize("parallel", ["data", "fsdp"])
def test_two_processes_train_the_same_adapters(train, adapt, parallel):
    train("old")
    changes = {"steps": 3, "add_tokens": 5, "model.dropout": 0, "optimizer.eps": 1e-5, "optimizer.name": "adamw"}
    assert_close(
        final_tensors(adapt(processes=2, parallel=parallel, **changes)),
        final_tensors(adapt("alone", **changes)),
        rtol=0,
        atol=2e-4,
    )


def test_what_cannot_work_is_refused(train, adapt, monkeypatch):
    with pytest.raises(UserError, match=r"--lora.rank would have no effect, because no model is continued"):
        train(**{"lora.rank": 4})
    train("old", **{"model.gated": False})
    with pytest.raises(UserError, match=r"there is no --lora.rank"):
        adapt(**{"lora.rank": None, "lora.alpha": 8})
    with pytest.raises(UserError, match="gate is no part of this model"):
        adapt(**{"lora.targets": "gate"})
    monkeypatch.setattr(hardware, "machine_memory", lambda: 300_000)
    with pytest.raises(UserError, match=r"do not fit.* Train it with LoRA, as with --lora.rank 16"):
        adapt(**{"lora.rank": None})
    assert records(adapt(), "train")
