"""Each function of the Python interface does what its command does."""

import inspect
import json
import re
from pathlib import Path

import pytest
from helpers import other_domain, write_pairs

import seqsmith


def test_inspect(cli, corpus):
    status, printed, _ = cli("inspect", "--train", *corpus, "--json")
    assert status == 0 and json.loads(printed) == json.loads(json.dumps(seqsmith.inspect(train=corpus)))


def test_learning_and_growing_a_vocabulary(cli, corpus, pairs, tmp_path):
    new, (a, b, c, d) = write_pairs(tmp_path, other_domain(pairs[:50]), "new"), (tmp_path / n for n in "abcd")
    assert cli("vocab", "train", "--train", *corpus, "--size", 350, "--out", a)[0] == 0
    assert seqsmith.train_vocab(corpus, b, vocab={"size": 350}).read_bytes() == a.read_bytes()
    assert cli("vocab", "grow", a, "--train", *new, "--add", 8, "--out", c)[0] == 0
    assert seqsmith.grow_vocab(a, d, new, add=8).read_bytes() == c.read_bytes() != a.read_bytes()
    with pytest.raises(seqsmith.UserError, match="--steps would have no effect"):
        seqsmith.train_vocab(corpus, tmp_path / "e", steps=3)


def test_files_score_as_their_lines_do(trained, pairs, tmp_path):
    files, sides = write_pairs(tmp_path, pairs[:8]), list(zip(*pairs[:8], strict=True))
    assert list(trained.score_files(files)) == trained.score(*sides)
    assert trained.evaluate_files(files, beam=2) == trained.evaluate(*sides, beam=2)


def test_the_reference_page_shows_every_public_name_with_its_parameters():
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8")
    assert not [name for name in seqsmith.__all__ if f"seqsmith.{name}" not in page]
    shown = re.findall(r"^\| `(seqsmith|model)\.(\w+)\((.*?)\)` \|", page, re.MULTILINE)
    assert len(shown) > 15
    for owner, name, parameters in shown:
        real = inspect.signature(getattr(seqsmith.TrainedModel if owner == "model" else seqsmith, name)).parameters
        assert re.findall(r"(?:^|, )\**(\w+)", parameters) == [one for one in real if one != "self"], name
