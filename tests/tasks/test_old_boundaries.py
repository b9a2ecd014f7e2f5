"""A run of the first release stored sentences and words as that release found them, and must resume so."""

import json
from dataclasses import replace

import pytest
from helpers import final_tensors, same_tensors, write

from seqsmith import checkpoint
from seqsmith.config import updated


@pytest.mark.parametrize("task", ["denoising", "mlm"])
def test_a_released_run_resumes_with_its_own_boundaries(task, train, tmp_path, monkeypatch):
    text = write(tmp_path / "text", [f"I said no. He turned {age}. می\u200cخواهم۔ Go." for age in range(60)])
    settings = {"task": task, "train": text, "steps": 4, "save_every": 2, "validation.held_out": 0}
    old = train("old", **settings, noise={"old_boundaries": True})
    new = train("new", **settings)
    states = [json.loads((run / "checkpoints/step-4/checkpoint.json").read_bytes())["state"] for run in (old, new)]
    assert states[0]["fingerprint"] != states[1]["fingerprint"]

    expected = {name: tensor.clone() for name, tensor in final_tensors(old).items()}
    early = checkpoint.Checkpoint.open(old / "checkpoints/step-2", for_training=True)
    state = early.state | {"requested": [name for name in early.state["requested"] if "boundaries" not in name]}
    unset = updated(early.settings, {"noise.old_boundaries": None})
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 1)
        released = replace(early, path=tmp_path / "released/checkpoints/step-2", settings=unset, state=state)
        released.write(early.tensors(checkpoint.MODEL), early.tensors(checkpoint.TRAINING))
    assert same_tensors(final_tensors(train("released", **settings)), expected)
