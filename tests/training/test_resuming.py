"""A run loses no work, and never passes for another."""

import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from helpers import COMMAND, MICRO, TASKS, final_tensors, flags, flip_byte, records, same_tensors, write, write_pairs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import seqsmith
from seqsmith.training.run_folder import RunFolder
from seqsmith.utils import UserError

# Several epochs, with everything on that has state.
LONG = {"steps": 120, "log_every": 3, "valid_every": 20, "save_every": 4, "weight_smoothing": 0.1}
LONG |= {"model.dropout": 0.2, "model.attention_dropout": 0.1, "precision": "bf16"}

# Dies without cleaning up at the nth call that makes a write durable or visible.
KILLED_WHILE_SAVING = """
import os, signal, sys
from seqsmith.cli.main import main
left = int(sys.argv.pop(1))
def dying(function):
    def call(*arguments, **keywords):
        global left
        if (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)
    return call
os.fsync, os.rename, os.replace = map(dying, (os.fsync, os.rename, os.replace))
main()
"""


@pytest.fixture
def arguments(corpus, tmp_path):
    return ["train", *flags(MICRO | LONG | {"train": corpus, "out": tmp_path / "run"})]


def started(arguments, until):
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    assert any(until in line for line in process.stderr)
    return process


def assert_same_run(run, expected):
    assert same_tensors(final_tensors(run), final_tensors(expected))
    for kind in ("train", "valid"):
        assert records(run, kind) == records(expected, kind)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [r["step"] for r in records(run, "train")]
    names = [{p.name: p.resolve().name for p in (folder / "checkpoints").iterdir()} for folder in (run, expected)]
    assert names[0] == names[1]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_killed_at_random_and_during_saves_it_ends_bit_for_bit_the_same(train, arguments, tmp_path):
    draw = random.Random(0)
    for call in (3, 24, 29, 33, 36):  # while tokenising, then at several points of a save
        done = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, str(call), *arguments], capture_output=True)
        assert done.returncode == -signal.SIGKILL
    for step in (30, 60, 81):
        with started(arguments, f"update {step}/") as process:
            time.sleep(draw.uniform(0, 0.03))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert subprocess.run([*COMMAND, *arguments], capture_output=True).returncode == 0
    assert_same_run(tmp_path / "run", train("unbroken", **LONG))


@pytest.mark.parametrize("task", ["lm", "denoising", "mlm"])
def test_the_other_tasks_resume_with_the_same_windows_and_noise(train, arguments, tmp_path, task):
    settings = {"task": task, "max_length": 12, "mixing": "equal"}
    with started([*arguments, *flags(settings)], "update 51/") as process:
        process.kill()
    assert_same_run(train(**LONG, **settings), train("unbroken", **LONG, **settings))


@pytest.mark.parametrize(("number", "task"), list(zip([signal.SIGTERM, signal.SIGINT] * 2, TASKS, strict=True)))
def test_a_signal_saves_and_says_how_to_resume(train, corpus, tmp_path, number, task):
    settings = LONG | {"task": task, "save_every": 1000, "keep_checkpoints": 1}
    with started(
        ["train", *flags(MICRO | settings | {"train": corpus, "out": tmp_path / "run"})], "update 9/"
    ) as process:
        process.send_signal(number)
        said = process.stderr.read()
    assert process.returncode == 128 + number
    step = (tmp_path / "run" / "checkpoints" / "last").resolve().name.removeprefix("step-")
    assert 9 <= int(step) < 120
    assert said.endswith(f"saved at update {step}. Run the same command again to resume.\n")
    assert_same_run(train(**settings), train("unbroken", **settings))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "training.safetensors", "checkpoint.json", "config.yaml", "vocab.model", "SHA256SUMS"]
)
def test_a_flipped_byte_falls_back_to_the_checkpoint_before(train, capsys, name):
    run = train(save_every=2)
    expected = {key: tensor.clone() for key, tensor in final_tensors(run).items()}
    file = run / "checkpoints" / "step-6" / name
    flip_byte(file, place=file.read_bytes().index(b"  model.safetensors") - 1 if name == "SHA256SUMS" else None)
    seqsmith.load(run)
    assert ("Falling back" in capsys.readouterr().err) == (name != "training.safetensors")
    train(save_every=2)
    said = capsys.readouterr().err
    assert "step-6 is damaged" in said
    assert "Resuming from update 4" in said
    assert same_tensors(final_tensors(run), expected)
    assert [record["step"] for record in records(run, "valid")] == [6]


def test_out_alone_restarts_a_run_that_ended_before_its_first_save(train):
    run = train()
    expected = contents(run / "checkpoints")[run / "checkpoints" / "step-6" / "model.safetensors"]
    shutil.rmtree(run / "checkpoints")
    assert (seqsmith.train(out=run) / "checkpoints" / "last" / "model.safetensors").read_bytes() == expected


def test_with_no_intact_checkpoint_it_does_not_start_over(train):
    run = train()
    flip_byte(run / "checkpoints" / "step-6" / "model.safetensors")
    before = contents(run)
    with pytest.raises(UserError, match="step-6 is damaged"):
        train()
    assert contents(run) == before


def test_a_full_disk_spares_earlier_checkpoints(train, corpus, tmp_path):
    """A limit on file size makes the real writes fail, as a full disk does."""
    run = train()
    before = contents(run / "checkpoints")
    done = subprocess.run(
        [*COMMAND, "train", *flags(MICRO | {"train": corpus, "out": run, "steps": 9})],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert f"cannot write {run}/checkpoints/step-9" in done.stderr
    assert "File too large" in done.stderr.splitlines()[-1]
    assert contents(run / "checkpoints") == before
    assert records(train(steps=9), "valid")[-1]["step"] == 9


@pytest.mark.parametrize("task", TASKS)
def test_another_run_in_the_same_folder_is_refused_by_name(train, pairs, tmp_path, task):
    train = partial(train, task=task)
    run = train(seed=3)
    before, other = contents(run), write_pairs(tmp_path, pairs[1:201], "other")
    for changes, message in [
        ({"seed": 3, "train": other}, "its training data is different"),
        ({"seed": 3, "valid": other}, "held-out examples, not on --valid"),
        ({"seed": 3, "model.width": 64}, "its --model.width is 32, not 64"),
        ({"seed": 3, "optimizer.lr": 0.5}, r"its --optimizer.lr is .*, not 0.5"),
        ({"seed": 3, "vocab.path": run}, "its vocabulary is not"),
        ({}, "started with --seed 3, which this command leaves out"),
        ({"seed": 3, "steps": 2}, "already made 6 updates"),
    ]:
        with pytest.raises(UserError, match=message):
            train(**changes)
    assert contents(run) == before


def test_a_run_that_is_still_going_is_left_alone(cli, arguments, tmp_path):
    with RunFolder(tmp_path / "run").claimed():
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 2
    assert "a run that is still going" in done.stderr


def test_a_folder_of_the_users_own_files_is_not_overwritten(train, tmp_path):
    (tmp_path / "run").mkdir()
    write(tmp_path / "run" / "config.yaml", ["# mine"])
    with pytest.raises(UserError, match=r"config\.yaml would be overwritten"):
        train()
    assert contents(tmp_path / "run") == {tmp_path / "run" / "config.yaml": b"# mine\n"}


@pytest.mark.parametrize("task", TASKS)
def test_more_steps_go_on_and_say_what_the_schedule_does(train, capsys, task):
    train = partial(train, task=task)
    schedule = {"schedule": {"name": "inverse-sqrt", "warmup": 3}, "log_every": 1, "model.dropout": 0.1}
    schedule |= {"optimizer.weight_decay": 0.1, "optimizer.lr": 0.01}
    train(**schedule)
    run = train(steps=12, **schedule)
    assert "--steps was 6 and is now 12: the learning rate is 0.00655 at update 7" in capsys.readouterr().err
    assert same_tensors(final_tensors(run), final_tensors(train("unbroken", steps=12, **schedule)))
    before = contents(run / "checkpoints")
    train(steps=12, **schedule)
    assert "already made its 12 updates" in capsys.readouterr().err
    assert contents(run / "checkpoints") == before


def test_runs_and_checkpoints_can_be_moved(train, corpus, tmp_path):
    run = train()
    expected = seqsmith.load(run).score(["The dog."], ["Der Hund."])
    shutil.copytree(run, tmp_path / "copy")  # which turns the links into folders
    alone = shutil.copytree(run / "checkpoints" / "best", tmp_path / "alone")
    (alone / "training.safetensors").unlink()
    shutil.rmtree(run)
    assert seqsmith.load(alone).score(["The dog."], ["Der Hund."]) == expected
    seqsmith.train(out=tmp_path / "copy", steps=8)
    assert json.loads((tmp_path / "copy/checkpoints/last/checkpoint.json").read_text())["state"]["step"] == 8
