"""A model goes on learning from new data, and keeps what it is said to keep."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from helpers import (
    final_tensors,
    logits,
    other_domain,
    records,
    same_tensors,
    scrambled,
    write,
    write_pairs,
    zh_documents,
)
from safetensors.torch import load_file

import seqsmith
from seqsmith.config.loading import read_yaml
from seqsmith.training.optim.schedule import learning_rate
from seqsmith.training.step import TrainStep
from seqsmith.utils import UserError
from seqsmith.utils.errors import Interrupted
from seqsmith.utils.files import sha256
from seqsmith.vocab import load_vocabulary

SHORT = {"steps": 4, "batch_tokens": 128, "precision": "fp32", "log_every": 1}


@pytest.fixture
def new_data(tmp_path, pairs):
    return write_pairs(tmp_path, other_domain(pairs[200:400]), "new")


@pytest.fixture
def onward(tmp_path, new_data):
    def start(model, out="next", **changes):
        return seqsmith.continue_training(model, **SHORT | {"train": new_data, "out": tmp_path / out} | changes)

    return start


def at_start(run):
    first = run / "checkpoints" / "step-0"
    return load_file(first / "model.safetensors") | load_file(first / "training.safetensors")


def printed(run):
    return dict(re.findall(r"\]   (\w+(?: \w+)?)  +(.*)", (run / "train.log").read_text()))


@pytest.mark.parametrize("tied", ["all", "none"])
def test_growth_leaves_old_rows_moments_and_logits_as_they_were(train, onward, pairs, tied):
    old = train(**{"model.tied": tied, "model.output_bias": True, "weight_smoothing": 0.01})
    before = {path: sha256(path) for path in old.rglob("*") if path.is_file()}
    new = onward(old, add_tokens=20, keep_checkpoints=0)
    assert before == {path: sha256(path) for path in old.rglob("*") if path.is_file()}
    was, now, size = final_tensors(old), at_start(new), load_vocabulary(old).size
    assert was.keys() == now.keys() and load_vocabulary(new).size == size + 20
    for name, tensor in was.items():
        assert torch.equal(now[name][:size] if tensor.shape[:1] == (size,) else now[name], tensor), name
    assert not now["momentum/embedding"][size:].any()
    assert (now["variance/embedding"][size:] >= was["variance/embedding"].mean(0)).all()

    models = [seqsmith.load(path, precision="fp32") for path in (old, new / "checkpoints" / "step-0")]
    parts = models[0].vocab.spell(models[1].vocab.pieces[-1])
    assert len(parts) > 1
    torch.testing.assert_close(now["embedding"][-1], was["embedding"][parts].mean(0))
    (example,) = models[0].task.scored(models[0].task.encode(pairs[:1])[0])
    torch.testing.assert_close(logits(models[1], example)[:, :size], logits(models[0], example), rtol=0, atol=1e-6)


def test_new_rows_do_not_jump(train, onward):
    old = train(steps=30, **{"optimizer.name": "adamw", "optimizer.betas": [0.9, 0.999]})
    new = onward(old, add_tokens=20, steps=1, keep_checkpoints=0, **{"optimizer.lr": 1e-3, "optimizer.weight_decay": 0})
    moved = (final_tensors(new)["embedding"] - at_start(new)["embedding"])[-20:].abs()
    assert 0 < moved.max() < 1e-3


@pytest.mark.parametrize("schedule", ["new", "reset", "kept"])
@pytest.mark.parametrize("moments", ["kept", "reset"])
def test_each_keep_and_reset_does_what_it_prints(train, onward, moments, schedule):
    old = train(**{"schedule.name": "inverse-sqrt", "schedule.warmup": 3, "optimizer.lr": 0.01})
    reset = ["optimizer"] * (moments == "reset") + ["schedule"] * (schedule == "reset")
    new = onward(old, reset=reset, keep_schedule=schedule == "kept", keep_checkpoints=0)
    said, was, now = printed(new), final_tensors(old), at_start(new)
    assert said["moments"].startswith(moments) and said["schedule"].startswith(schedule)
    for name, tensor in was.items():
        assert torch.equal(now[name], tensor * 0 if "/" in name and moments == "reset" else tensor)
    rates, own = [record["lr"] for record in records(new, "train")], partial(learning_rate, seqsmith.load(old).settings)
    if schedule == "new":
        assert rates == sorted(rates, reverse=True) and rates[0] < 0.01
    else:
        assert rates == [own(step + 6 * (schedule == "kept")) for step in range(1, 5)]
    assert f"is {rates[0]:.3g} at update 1" in said["schedule"] and said["best score"] == said["patience"] == "reset"
    assert [(one["step"], one["set"]) for one in records(new, "valid")][:2] == [(0, "valid"), (0, "previous")]


def test_a_new_rate_and_a_new_optimizer_are_applied(train, onward):
    new = onward(train(), keep_schedule=False, **{"optimizer.lr": 0.00123, "optimizer.name": "adamw"})
    assert records(new, "train")[0]["lr"] == 0.00123 and printed(new)["moments"] == "reset (they were muon's)"


def test_a_continued_run_resumes_exactly_without_its_origin(train, onward, monkeypatch, corpus, tmp_path):
    old, changes = train(weight_smoothing=0.01), {"add_tokens": 10, "steps": 8, "model.dropout": 0.1}
    unbroken, update = onward(old, "unbroken", **changes), TrainStep.update
    repeated = seqsmith.train(unbroken / "config.yaml", out=tmp_path / "repeated")

    def stopping(self, examples):
        update(self, examples)
        if self.state.step == 3:
            raise Interrupted(2)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(TrainStep, "update", stopping)
        onward(old, **changes)
    shutil.rmtree(old)
    corpus[0].unlink()
    for run in (onward(old, **changes), repeated):
        assert same_tensors(final_tensors(run), final_tensors(unbroken))
        assert records(run, "valid") == records(unbroken, "valid")


def test_replay_has_its_share_and_comes_from_the_run(train, onward, corpus, monkeypatch):
    old, seen, update = train(), [], TrainStep.update
    for file in corpus:
        file.unlink()
    monkeypatch.setattr(TrainStep, "update", lambda self, examples: (seen.extend(examples), update(self, examples)))
    new = onward(old, replay=0.4, batch_tokens=4096)
    texts = load_vocabulary(new).decode([example.labels.tolist() for example in seen])
    replayed = sum(len(example.labels) for example, text in zip(seen, texts, strict=True) if "≥" not in text)
    assert replayed / sum(len(example.labels) for example in seen) == pytest.approx(0.4, abs=0.03)
    held_out = (new / "previous" / "valid.target").read_text().splitlines()
    assert held_out and not set(held_out) & set(texts)
    assert records(new, "valid")[1]["loss"] == pytest.approx(records(old, "valid")[-1]["loss"])
    assert "--add-tokens" in (new / "train.log").read_text()
    assert json.loads((new / "data.json").read_text())["read"] == 200
    assert re.search(r"old data +tokens per word +[\d.]+ +[\d.]+", (new / "train.log").read_text())


def test_where_the_old_data_is_gone_it_says_so_and_can_be_named(train, onward, corpus, tmp_path, capsys):
    run = train()
    beside, moved = (shutil.copytree(run / "checkpoints" / "last", tmp_path / name) for name in ("beside", "far/moved"))
    assert read_yaml(onward(beside, "from-its-run") / "config.yaml")["replay"] > 0
    shutil.rmtree(run / "tokens")
    assert read_yaml(onward(run, "from-files") / "config.yaml")["replay"] > 0
    elsewhere = [file.rename(file.with_stem("old")) for file in corpus]
    capsys.readouterr()
    assert read_yaml(onward(moved, "gone") / "config.yaml")["replay"] == 0
    assert "--previous.train" in capsys.readouterr().err
    with pytest.raises(UserError, match="not at hand"):
        onward(moved, "insisting", replay=0.2)
    named = onward(moved, "named", previous={"train": elsewhere, "valid": elsewhere})
    assert printed(named)["replay"].endswith("old corpus") and records(named, "valid")[1]["set"] == "previous"


def test_another_vocabulary_carries_rows_over_by_token(train, onward):
    old = train()
    new = onward(old, keep_checkpoints=0, **{"vocab.kind": "words"})
    pieces, words = load_vocabulary(old), load_vocabulary(new)
    for theirs, ours in ((pieces.find("▁the"), words.find("the")), (pieces.eos, words.eos)):
        assert torch.equal(at_start(new)["embedding"][ours], final_tensors(old)["embedding"][theirs])
    assert printed(new)["vocabulary"].startswith("replaced")


@pytest.mark.parametrize("task", ["lm", "denoising", "mlm"])
def test_the_other_tasks_continue_and_grow(train, onward, corpus, tmp_path, task):
    old = train(task=task, train=corpus[0], unit="line")
    new = onward(old, train=write(tmp_path / "zh.txt", zh_documents(200)), add_tokens=40, steps=20)
    first, last = (record["loss"] for record in records(new, "valid") if record["set"] == "valid")
    assert last < first and load_vocabulary(new).find("中") and printed(new)["replay"] != "none"
    replayed = [
        json.loads(line)["text"].strip() for line in (new / "previous" / "train.jsonl").read_text().splitlines()
    ]
    assert set(replayed) <= set(corpus[0].read_text().splitlines())


def test_denoising_becomes_translation_with_a_frozen_encoder(train, onward, corpus):
    old = train(task="denoising")
    new = onward(old, task="translation", freeze=["encoder", "embeddings"], **{"validation.metrics": "loss"})
    was, now = final_tensors(old), final_tensors(new)
    assert all(torch.equal(was[name], now[name]) != name.startswith("decoder") for name in now if "/" not in name)
    assert len(seqsmith.load(new).translate(["The dog."])) == 1
    for changes, message in [
        ({"task": "lm"}, "stacks"),
        ({"model.width": 64}, "--model.width cannot change"),
        ({"freeze": "middle", "task": "translation"}, "no part"),
        ({"out": "run"}, "holds another run"),
    ]:
        with pytest.raises(UserError, match=message):
            onward(old, **{"out": "refused"} | changes)
    with pytest.raises(UserError, match="no model is continued"):
        train("other", add_tokens=5)


def test_replay_keeps_what_plain_continuation_forgets(demo, onward, pairs, tmp_path):
    shouted = write_pairs(tmp_path, [(f"{english} !", english.upper()) for english, _ in pairs[:300]], "shouted")
    changes = {"train": shouted, "steps": 40, "batch_tokens": 384, "validation.metrics": "loss"}
    plain, replayed = (records(onward(demo[0], f"r{share}", replay=share, **changes), "valid") for share in (0, 0.3))
    assert replayed[2]["loss"] < replayed[0]["loss"] / 2 and replayed[3]["loss"] < plain[3]["loss"] / 3


def test_average_is_the_mean_and_refuses_unlike_models(train, cli, tmp_path, pairs):
    run = train(save_every=2)
    assert cli("average", run, "--last", 2, "--out", tmp_path / "mean")[0] == 0
    mean, *parts = (
        load_file(path / "model.safetensors")
        for path in (tmp_path / "mean", *(run / "checkpoints" / f"step-{n}" for n in (4, 6)))
    )
    for name, weight in mean.items():
        torch.testing.assert_close(weight, (parts[0][name] + parts[1][name]) / 2)
    assert seqsmith.load(tmp_path / "mean").score(["a"], ["b"])[0] < 0
    others = {
        "--model.layers is 2, not 1": scrambled(train("deep", **{"model.layers": 2})),
        "vocabulary is different": train("other", train=write_pairs(tmp_path, pairs[500:700], "other")),
        "does not exist": tmp_path / "missing",
    }
    for message, other in others.items():
        status, _, err = cli("average", run, other, "--out", tmp_path / "refused")
        assert status == 2 and message in err and other.name in err and not (tmp_path / "refused").exists()
    assert "has 3 recent checkpoints" in cli("average", run, "--last", 9, "--out", tmp_path / "refused")[2]
    assert "exists" in cli("average", run, "--out", tmp_path / "mean")[2]


def test_replay_has_neither_unknown_tokens_nor_what_is_validated_on(train, onward, corpus, tmp_path):
    words = sorted({word for file in corpus for word in file.read_text().split()} - {"Hund"})
    old = train(**{"vocab.path": write(tmp_path / "list.txt", ["[SEP]\t1", *words])})
    replayed = (onward(old) / "previous" / "train.target").read_text().splitlines()
    assert 100 < len(replayed) < 190 and set(replayed) <= set(corpus[1].read_text().splitlines())
    named = onward(old, "named", previous={"train": corpus})
    assert json.loads((named / "checkpoints/last/checkpoint.json").read_text())["state"]["streams"][1][0] == 190


def test_a_chain_replays_every_earlier_corpus_and_frozen_averages_stay(train, onward, pairs, tmp_path):
    second = onward(first := train(weight_smoothing=0.01), freeze="encoder")
    name = "encoder.norm.weight"
    assert torch.equal(final_tensors(first)[name], final_tensors(second)[name])
    shutil.rmtree(second / "tokens")
    third = onward(second, "third", train=write_pairs(tmp_path, pairs[600:700], "third"))
    assert {"≥" in line for line in (third / "previous" / "train.source").read_text().splitlines()} == {True, False}
    with pytest.raises(UserError, match="may clear"):
        onward(first, "run/tokens/inside")
