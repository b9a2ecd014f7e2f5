import json
import math
import sys

import pytest
import torch
from helpers import CPU, TASKS, final_tensors, random_examples, random_model, records, same_tensors, write, write_pairs
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import seqsmith
from seqsmith.config.defaults import CorpusFacts
from seqsmith.config.loading import read_settings
from seqsmith.config.schema import OptimizerSettings
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.strategies import Strategy
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.tasks import resolve, with_task_defaults
from seqsmith.training.optim import Optimizer
from seqsmith.training.optim.muon import _QUINTICS, orthogonalise
from seqsmith.training.optim.schedule import learning_rate
from seqsmith.training.state import TrainingState
from seqsmith.training.step import TrainStep
from seqsmith.utils import UserError


def settings_with(**given):
    given = {"model.width": 32, "model.dropout": 0, "precision": "fp32"} | given
    return resolve(with_task_defaults(read_settings(None, given)), CorpusFacts(1000, 1000, 100, 10), "slow")


def learner_with(**given):
    return TrainStep(settings_with(**given), (50, 50), CPU, TrainingState({}, [], [0]))


def script(tmp_path, body):
    return f"{sys.executable} {write(tmp_path / 'score.py', ['import sys, pathlib', body])}"


def spoil_forward(monkeypatch, spoil):
    """`spoil(call, batch)` runs before each forward pass, and what it returns multiplies the gradient."""
    forward, calls = Transformer.forward, []

    def spoilt(model, batch, smoothing):
        calls.append(len(batch.labels))
        factor = spoil(len(calls), batch)
        loss = forward(model, batch, smoothing)
        loss.register_hook(lambda grad: grad * factor)
        return loss

    monkeypatch.setattr(Transformer, "forward", spoilt)
    return calls


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer.name": "adamw", "optimizer.lr": 0.01, "precision": "bf16", "weight_smoothing": 0.05},
        {"preset": "marian-base", "precision": "fp16", "micro_batch_tokens": 150, "optimizer.lr": 0.01},
        {"model.norm_place": "pre", "model.tied": "none", "vocab.kind": "words", "schedule.name": "cosine"},
    ],
)
def test_small_models_learn(train, pairs, tmp_path, changes):
    """Not just the target language: unseen targets must be far likelier after their own sources."""
    run = train(train=write_pairs(tmp_path, pairs[100:]), steps=300, batch_tokens=256, **changes)
    model, (sources, targets) = seqsmith.load(run), zip(*pairs[:100], strict=True)
    assert sum(model.score(sources, targets)) > 0.6 * sum(model.score(sources[::-1], targets))


def test_micro_batches_give_the_gradient_of_the_whole_batch():
    examples, gradients = random_examples([(5, 2), (9, 200)]), []
    for tokens in (202, 101):
        learner = learner_with(micro_batch_tokens=tokens)
        learner.gradients(examples)
        gradients.append([weight.grad for weight in learner.model.parameters()])
    model = learner_with().model
    plain = torch.autograd.grad(model(Batch.of(examples, CPU), 0.1) / 202, list(model.parameters()))
    assert_close(gradients, [list(plain)] * 2)


@pytest.mark.parametrize("loss_scale", [1.0, 1024.0])
@pytest.mark.parametrize(("name", "decay_vectors"), [("adamw", False), ("adamw", True), ("adam", True)])
def test_adam_and_adamw_with_clipping_and_decay_match_pytorch(name, decay_vectors, loss_scale):
    ours, theirs, batch = random_model(), random_model(), Batch.of(random_examples([(5, 7)]), CPU)
    chosen = {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.3}
    settings = OptimizerSettings(name=name, clip=0.5, decay_vectors=decay_vectors, **chosen)
    optimizer = Optimizer(ours, Strategy(CPU, ProcessGroup()), settings)
    vectors, matrices = ([weight for weight in theirs.parameters() if weight.ndim == n] for n in (1, 2))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.3 if decay_vectors else 0}]
    stock = (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(groups, lr=0.01, **chosen)
    for _ in range(3):
        for model, scale in ((ours, loss_scale), (theirs, 1)):
            model.zero_grad()
            (model(batch) * scale).backward()
        assert optimizer.step(0.01, torch.zeros(()), loss_scale) > 0.5
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        stock.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_adam_has_no_weight_decay_unless_it_is_given():
    assert settings_with(optimizer={"name": "adam"}).optimizer.weight_decay == 0
    assert settings_with(optimizer={"name": "adamw"}).optimizer.weight_decay > 0


def plain_muon_direction(matrix):
    """Apply Muon's polynomials to the singular values themselves, which an SVD gives."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm(4)
    for a, b, c in _QUINTICS:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


@torch.no_grad()
def test_the_default_optimizers_step_matches_a_plain_one():
    model, settings = random_model(tied="none", bias=True), settings_with().optimizer
    assert settings.name == "muon" and settings.weight_decay > 0
    optimizer, (beta1, beta2) = Optimizer(model, Strategy(CPU, ProcessGroup()), settings), settings.betas
    weights = {name: weight.double() for name, weight in model.named_parameters()}
    momenta, variances = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    # The first and the last gradient are clipped, and the second is too small for that.
    for step, (lr, size) in enumerate([(0.02, 0.1), (0.05, 0.001), (0.01, 0.02)], 1):
        grads = {name: torch.randn_like(weight) * size for name, weight in weights.items()}
        for name, weight in model.named_parameters():
            weight.grad = grads[name].float()
        optimizer.step(lr, torch.zeros(()), 1.0)
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        assert (norm > settings.clip) == (step != 2)
        for name, weight in weights.items():
            grad = grads[name] * min(1, settings.clip / norm)
            momenta[name] = beta1 * momenta[name] + (1 - beta1) * grad
            if weight.ndim == 2 and "embedding" not in name:
                ahead = beta1 * momenta[name] + (1 - beta1) * grad
                change = plain_muon_direction(ahead) * 0.1 * max(weight.shape) ** 0.5
            else:
                variances[name] = beta2 * variances[name] + (1 - beta2) * grad**2
                spread = (variances[name] / (1 - beta2**step)).sqrt() + settings.eps
                change = momenta[name] / (1 - beta1**step) / spread
            weight -= lr * (change + (settings.weight_decay * weight if weight.ndim == 2 else 0))
        assert_close(dict(model.named_parameters()), weights, check_dtype=False, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.15), (torch.bfloat16, 0.19)])
@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e4])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(dtype, tolerance, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, 32, 96), full_matrices=False)
    matrices = left * torch.logspace(0, -1.5, 32) @ right
    inner = left.mT @ orthogonalise((matrices * scale).to(dtype), dtype).float() @ right.mT
    assert (inner - torch.eye(32)).abs().max() < tolerance
    assert not orthogonalise(torch.zeros(1, 4, 4), dtype).any()


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "linear"}, {1: 0.1, 10: 1, 60: 0.5, 109: 0.01}),
        ({"name": "cosine"}, {5: 0.5, 35: (1 + math.cos(math.pi / 4)) / 2, 60: 0.5}),
        ({"name": "inverse-sqrt"}, {5: 0.5, 10: 1, 40: 0.5, 90: 1 / 3}),
        ({"name": "constant", "cooldown": 19 / 109}, {10: 1, 90: 1, 100: 0.5, 109: 0.05}),
        ({"name": "constant", "cooldown": 0, "warmup": 0}, {1: 1, 109: 1}),
    ],
)
def test_schedules(schedule, expected):
    settings = settings_with(steps=109, schedule={"warmup": 10} | schedule, optimizer={"lr": 1})
    assert {step: learning_rate(settings, step) for step in expected} == pytest.approx(expected)


def test_noam_is_eoles_formula():
    settings = settings_with(steps=100_000, schedule={"factor": 2, "warmup": 8000}, **{"model.width": 512})
    assert (settings.schedule.name, settings.optimizer.name) == ("noam", "adamw")
    for step in (1, 500, 8000, 60_000):
        assert learning_rate(settings, step) == pytest.approx(2 * 512**-0.5 * min(step**-0.5, step * 8000**-1.5))
    with pytest.raises(UserError, match="both set the peak"):
        settings_with(schedule={"factor": 2}, optimizer={"lr": 0.5})


def test_dropout_follows_its_schedule_also_after_a_resume(train, monkeypatch):
    seen, forward = [], Transformer.forward

    def watched(model, *arguments):
        block = model.decoder.blocks[0].self_attention
        seen.append((block.rates.dropout, block.rates.attention_dropout))
        return forward(model, *arguments)

    monkeypatch.setattr(Transformer, "forward", watched)
    chosen = {"model.dropout": 0.3, "schedule": {"dropout_steps": [1, 4], "dropout": [0.2, 0.0]}}
    chosen |= {"model.attention_dropout": 0.1}
    train(steps=3, **chosen)
    assert seqsmith.load(train(steps=5, **chosen)).settings.model.dropout == 0.3
    assert seen == [(0.3, 0.1), (0.2, 0.1), (0.2, 0.1), (0.2, 0.1), (0.0, 0.1)]
    with pytest.raises(UserError, match="a value for each"):
        train("other", schedule={"dropout_steps": [1, 4], "dropout": [0.2]})


def test_the_moving_average_is_what_is_validated_and_saved(train, pairs, tmp_path):
    valid = {"valid": write_pairs(tmp_path, pairs[-20:], "valid"), "steps": 14}
    plain = train("plain", save_every=1, keep_checkpoints=0, **valid)
    smooth, average = train("smooth", weight_smoothing=0.5, **valid), 0
    for step in range(1, 15):
        weights = load_file(plain / "checkpoints" / f"step-{step}" / "model.safetensors")["embedding"]
        average += max(0.5, 9 / (step + 9)) * (weights - average)
    assert_close(final_tensors(smooth)["embedding"], average, atol=1e-4, rtol=0)
    assert torch.equal(final_tensors(smooth)["raw/embedding"], weights)
    loss = seqsmith.load(smooth, precision="fp32").evaluate(*zip(*pairs[-20:], strict=True))["loss"]
    assert records(smooth, "valid")[-1]["loss"] == pytest.approx(loss) != records(plain, "valid")[-1]["loss"]


def test_the_run_folder_holds_the_metrics_twice_and_the_log(train):
    run = train(steps=5, log_every=2, valid_every=3, **{"validation.metrics": ["chrf", "bleu"]})
    logged, validated = records(run, "train"), records(run, "valid")
    assert [record["step"] for record in logged] == [2, 4, 5]
    assert 5 * 90 < logged[-1]["tokens"] <= 5 * 128
    assert [(record["step"], record["set"]) for record in validated] == [(3, "valid"), (5, "valid")]
    assert validated[0]["perplexity"] == pytest.approx(math.exp(validated[0]["loss"]))
    assert "tok:13a" in validated[0]["bleu_signature"]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([r["loss"] for r in logged])
    assert [event.step for event in board.Scalars("valid/chrf")] == [3, 5]
    assert "update 4/5: loss" in (run / "train.log").read_text()


def test_a_script_picks_the_best_and_stops_the_run_and_pruning_spares_it(train, tmp_path, capsys):
    body = (
        "assert len(open(sys.argv[1]).readlines()) == 10; n = pathlib.Path(__file__ + '.n'); n.open('a').write('x');"
        "print([1, 5, 2, 3, 4, 1, 9][len(n.read_text()) - 1], 'and words')"
    )
    chosen = {"validation.script": script(tmp_path, body), "validation.metrics": ["script"], "validation.patience": 4}
    run = train("a b; $(c)", steps=50, valid_every=2, keep_checkpoints=2, **chosen)
    assert [record["script"] for record in records(run, "valid")] == [1, 5, 2, 3, 4, 1]
    assert "Stopped early" in capsys.readouterr().err
    saved = {path.name: path.resolve().name for path in (run / "checkpoints").iterdir()}
    assert saved == {"best": "step-4", "last": "step-12"} | {f"step-{n}": f"step-{n}" for n in (4, 10, 12)}
    best = seqsmith.load(run, precision="fp32").transformer.state_dict()
    assert same_tensors(best, load_file(run / "checkpoints" / "step-4" / "model.safetensors"))
    script(tmp_path, "print(0)")
    assert records(train(run, steps=51, valid_every=2, **chosen), "valid")[-1]["step"] == 20


@pytest.mark.parametrize(("body", "message"), [("sys.exit('oops')", "status 1: oops"), ("print('x')", "a number")])
def test_a_failing_script_stops_the_run_and_costs_no_work(train, tmp_path, body, message):
    chosen = {"validation.script": script(tmp_path, body), "validation.metrics": ["script"], "valid_every": 4}
    with pytest.raises(UserError, match=message):
        train(save_every=100, **chosen)
    assert (tmp_path / "run" / "checkpoints" / "step-4").is_dir()
    script(tmp_path, "print(1)")
    assert [record["step"] for record in records(train(save_every=100, **chosen), "valid")] == [4, 6]


def test_two_pairs_train_without_validation(train, tmp_path, capsys):
    run = train(train=write_pairs(tmp_path, [("a", "x"), ("b", "y")]), steps=40, optimizer={"lr": 0.02})
    assert "the run is not validated" in capsys.readouterr().err
    assert seqsmith.load(run).translate(["b", "a"], beam=1) == ["y", "x"]


@pytest.mark.parametrize("task", TASKS)
def test_running_out_of_memory_splits_and_redoes_the_update(train, monkeypatch, capsys, task):
    settings = {"task": task, "steps": 9, "log_every": 1, "model.dropout": 0, "optimizer.name": "adamw"}
    settings |= {} if task == "translation" else {"max_length": 24}
    expected = train("whole", **settings)

    def spoil(call, batch):
        if call >= 7 and batch.target.lengths.sum() > 50:
            torch.empty(1 << 60, dtype=torch.uint8)
        return 1

    calls = spoil_forward(monkeypatch, spoil)
    run = train(**settings)
    assert "out of memory at update 7" in capsys.readouterr().err
    assert len(calls) > 9 + 3
    for name in ("loss", "tokens"):
        ours, theirs = ([record[name] for record in records(folder, "train")] for folder in (run, expected))
        assert ours == pytest.approx(theirs, rel=1e-5)


def test_running_out_of_memory_on_one_example_is_an_error(train, monkeypatch):
    spoil_forward(monkeypatch, lambda call, batch: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UserError, match="--max-length"):
        train()


@pytest.mark.parametrize("task", TASKS)
def test_one_infinite_gradient_is_skipped_and_twenty_stop_the_run(train, tmp_path, monkeypatch, task):
    spoil_forward(monkeypatch, lambda call, batch: math.inf if call == 3 or call > 6 else 1)
    with pytest.raises(UserError, match="20 updates in a row"):
        train(task=task, steps=50, log_every=1, save_every=1, valid_every=7, keep_checkpoints=4)
    run = tmp_path / "run"
    skipped = {record["step"]: record["skipped"] for record in records(run, "train")}
    assert skipped == {1: 0, 2: 0, 4: 1, 5: 1, 6: 1}
    assert all(tensor.isfinite().all() for tensor in final_tensors(run).values())
    assert (run / "checkpoints" / "step-6").is_dir()


def test_fp16_halves_its_loss_scale_until_the_gradient_fits(train, monkeypatch):
    spoil_forward(monkeypatch, lambda call, batch: 1e3)
    run = train(steps=19, precision="fp16")
    state = json.loads((run / "checkpoints" / "last" / "checkpoint.json").read_text())["state"]
    assert 0 < state["skipped"] < 19
    assert state["loss_scale"] == 2.0 ** (15 - state["skipped"])
