"""Several real processes, in each layout, do what one does."""

import os
import signal
import socket
import subprocess
import sys
import time
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from helpers import COMMAND, MICRO, figures, final_tensors, flags, other_domain, same_tensors, write, write_pairs
from torch.testing import assert_close

import seqsmith
from seqsmith.checkpoint import find_checkpoint
from seqsmith.config.loading import read_yaml
from seqsmith.utils import UserError

# The rate does not depend on the length of the run, so a run can be stopped by giving it fewer steps.
STEADY = {"schedule.name": "constant", "schedule.cooldown": 0, "schedule.warmup": 0, "optimizer.lr": 0.01}
STEADY |= {"optimizer.weight_decay": 0.1, "model.dropout": 0, "log_every": 1, "valid_every": 2, "save_every": 2}
STEADY |= {"optimizer.eps": 1e-5}  # or a gradient that is zero but for rounding would become a whole step


def assert_alike(run, alone):
    assert_close(final_tensors(run), final_tensors(alone), rtol=0, atol=2e-4)
    for kind in ("train", "valid"):
        assert_close(figures(run, kind), figures(alone, kind), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("task", "processes", "parallel", "changes"),
    [
        ("translation", 3, "data", {"validation.metrics": ["loss", "chrf"], "micro_batch_tokens": 30}),
        ("translation", 2, "tensor", {"preset": "marian-base", "optimizer.name": "adamw", "weight_smoothing": 0.1}),
        ("lm", 2, "data", {"optimizer.name": "adamw", "weight_smoothing": 0.1, "recompute": True}),
        ("lm", 2, "tensor", {"model.kv_heads": 2}),
        ("denoising", 3, "fsdp", {"weight_smoothing": 0.1, "micro_batch_tokens": 30, "recompute": True}),
        ("mlm", 2, "fsdp", {"optimizer.name": "adamw", "unit": "line", "preset": "bert-base"}),
    ],
)
def test_a_layout_gets_the_same_gradients_weights_and_scores(train, task, processes, parallel, changes):
    """The moments are part of what is compared, and they are the gradients' running means."""
    changes = STEADY | changes | {"task": task, "steps": 4}
    alone = train("alone", **changes | {"micro_batch_tokens": 4096, "recompute": False})
    assert_alike(train(processes=processes, parallel=parallel, **changes), alone)


def test_a_run_moves_between_layouts_and_process_counts(train):
    for steps, layout in (
        (2, {"processes": 2}),
        (4, {}),
        (6, {"processes": 3}),
        (8, {"processes": 2, "parallel": "fsdp"}),
    ):
        run = train(**STEADY | layout | {"steps": steps})
    assert_alike(train(**STEADY | {"steps": 10}), train("alone", **STEADY | {"steps": 10}))
    assert read_yaml(run / "config.yaml")["processes"] == 1


@pytest.mark.parametrize("parallel", ["data", "fsdp", "tensor"])
def test_a_continued_run_resumes_bit_for_bit_on_its_layout(train, pairs, tmp_path, parallel):
    new = write_pairs(tmp_path, other_domain(pairs[:100]), "new")
    changes = STEADY | {"origin": train("old"), "train": new, "add_tokens": 7, "model.dropout": 0.1}
    changes |= {"processes": 2, "parallel": parallel, "freeze": ["encoder"], "steps": 4}
    unbroken = train("unbroken", keep_checkpoints=0, **changes)
    expected = final_tensors(unbroken)
    (unbroken / "checkpoints" / "step-4").rename(tmp_path / "aside")
    assert same_tensors(final_tensors(train("unbroken", keep_checkpoints=0, **changes)), expected)


@pytest.mark.parametrize("parallel", ["data", "fsdp"])
def test_fewer_examples_than_processes_with_targets_of_2_and_200_tokens(train, tmp_path, parallel):
    files = write_pairs(tmp_path, [("a", "b"), ("c d", "e f " * 100)], "two")
    changes = STEADY | {"train": files, "valid": files, "batch_examples": 2, "batch_tokens": None, "steps": 2}
    assert_alike(train(processes=3, parallel=parallel, **changes), train("alone", **changes))


FAILING = """
import os
if os.environ.get("RANK") == "1":
    import torch
    from seqsmith.model.transformer import FeedForward
    from seqsmith.distributed import reducer
    from seqsmith.training.step import TrainStep

    reducer._BUCKET_VALUES = 4096

    passes, transform, now = TrainStep._forward_backward, FeedForward.transform, {}

    def fail(grad):
        raise torch.OutOfMemoryError("pretended")

    def watched(self, examples):
        now["failing"] = self.state.step == 6 and self.state.micro_batch_tokens > 100
        return passes(self, examples)

    def failing(self, x, *context):
        if now["failing"] and x.requires_grad:
            x.register_hook(fail)  # in the backward pass, when some gradients are already on their way
        return transform(self, x, *context)

    TrainStep._forward_backward, FeedForward.transform = watched, failing
"""


@pytest.mark.parametrize("parallel", ["data", "fsdp"])
def test_out_of_memory_on_one_process_at_update_7(train, tmp_path, monkeypatch, parallel):
    write(tmp_path / "sitecustomize.py", [FAILING])
    monkeypatch.setattr("seqsmith.distributed.reducer._BUCKET_VALUES", 4096)  # so that there are several buckets
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("seqsmith.distributed.launcher._GRACE", 600)  # which would end this process too
    run = train(processes=2, parallel=parallel, **STEADY | {"steps": 8})
    assert "out of memory" in (run / "train.log").read_text()
    assert find_checkpoint(run).state["micro_batch_tokens"] < 100
    assert_alike(run, train("alone", **STEADY | {"steps": 8}))


def wait_for(path, *jobs):
    while not path.exists():
        assert all(job.poll() is None for job in jobs)
        time.sleep(0.05)


def children(job):
    return [int(pid) for path in Path(f"/proc/{job.pid}/task").glob("*/children") for pid in path.read_text().split()]


@pytest.mark.parametrize("victim", ["follower", "first", "signal"])
def test_one_process_ending_ends_them_all(corpus, tmp_path, victim):
    settings = (
        MICRO
        | STEADY
        | {"train": corpus, "out": tmp_path / "run", "processes": 2, "steps": 10**6, "valid_every": 10**6}
    )
    with subprocess.Popen([*COMMAND, "train", *flags(settings)], stderr=subprocess.PIPE, text=True) as job:
        wait_for(tmp_path / "run" / "checkpoints" / "last", job)
        (follower,) = children(job)
        os.kill(job.pid if victim == "first" else follower, signal.SIGTERM if victim == "signal" else signal.SIGKILL)
        _, said = job.communicate(timeout=60)  # the follower shares stderr, so this waits for both
    assert "Traceback" not in said and job.returncode == {"follower": 2, "first": -9, "signal": 143}[victim]
    assert victim == "first" or "again to resume" in said


def test_two_torchrun_agents_train_and_resume_after_a_worker_is_killed(corpus, tmp_path, train):
    settings = (
        MICRO | STEADY | {"train": corpus, "out": tmp_path / "run", "steps": 60, "valid_every": 60, "save_every": 5}
    )

    def agents():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes",
            "2",
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            str(port),
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return [
            subprocess.Popen(
                [*launcher, "--node-rank", str(node), "-m", "seqsmith", "train", *flags(settings)],
                env=environment,
                stderr=subprocess.DEVNULL,
            )
            for node in range(2)
        ]

    nodes = agents()
    wait_for(tmp_path / "run" / "checkpoints" / "last", *nodes)
    os.kill(*children(nodes[1]), signal.SIGKILL)
    assert all(node.wait(60) for node in nodes) and not (tmp_path / "run" / "checkpoints" / "step-60").exists()
    assert [node.wait(120) for node in agents()] == [0, 0]
    assert same_tensors(
        final_tensors(tmp_path / "run"),
        final_tensors(seqsmith.train(**settings | {"out": tmp_path / "own", "processes": 2})),
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallel": "fsdp"}, "one process"),
        ({"parallel": "tensor", "processes": 3}, "--model.heads 4"),
        ({"device": "cpu,cpu", "processes": 3}, "lists 2"),
        ({"device": "cuda:0,cuda:99"}, "--device cpu"),
        ({"device": "TPU"}, "install torch-tpu"),
        ({"device": "cpu", "compile": True}, "needs a GPU with flash attention"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(train, changes, message):
    with pytest.raises(UserError, match=message):
        train(**changes)


def test_passes_are_fitted_to_a_memory_budget(train):
    def fitted(out, **changes):
        run = train(out, **{"steps": 1, "model.layers": 4, "validation.held_out": 0, "batch_tokens": 2048} | changes)
        return read_yaml(run / "config.yaml")["micro_batch_tokens"]

    small = fitted("small", memory=20)
    assert fitted("large", memory=40) > 1.8 * small and fitted("recomputed", memory=20, recompute=True) > 2 * small
    with torch.profiler.profile(profile_memory=True) as profile:
        fitted("measured", micro_batch_tokens=small)
    events = sorted(
        (one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"),
        key=lambda one: one.start_ns(),
    )
    assert 10 < max(accumulate(one.nbytes() for one in events)) / 2**20 < 20 + 3  # with the weights and moments
