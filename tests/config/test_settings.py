import json

import pytest
from helpers import MICRO, final_tensors, flags, same_tensors, write, write_pairs

import seqsmith
from seqsmith.config import everything
from seqsmith.config.checks import check_request
from seqsmith.config.defaults import CorpusFacts
from seqsmith.config.loading import read_settings
from seqsmith.tasks import check_model, is_paired, resolve, with_task_defaults
from seqsmith.utils import UserError


def resolved(tokens, accelerated=False, **given):
    return resolve(
        with_task_defaults(read_settings(None, given)), CorpusFacts(tokens, tokens, tokens // 20, 100), accelerated
    )


def test_yaml_flags_and_python_are_one_set_of_settings(cli, train, corpus, tmp_path):
    expected = final_tensors(train(optimizer={"lr": 1e-4, "betas": [0.8, 0.9]}, **{"model.gated": False}))
    words = flags(MICRO | {"train": corpus, "optimizer.lr": "1e-4", "optimizer.betas": [0.8, 0.9]})
    assert cli("train", *words, "--model.no-gated", "--out", tmp_path / "flags")[0] == 0
    lines = [f"{name}: {json.dumps(value)}" for name, value in MICRO.items()] + [f"train: [{corpus[0]}, {corpus[1]}]"]
    config = write(tmp_path / "a.yaml", [*lines, "seed: 9", "model: {gated: no}", "optimizer:", "  lr: 1e-4"])
    assert cli("train", config, "--seed", 1, "--optimizer.betas", 0.8, 0.9, "--out", tmp_path / "yaml")[0] == 0
    assert same_tensors(final_tensors(tmp_path / "flags"), expected)
    assert same_tensors(final_tensors(tmp_path / "yaml"), expected)


def test_a_runs_config_alone_repeats_it_from_any_folder(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = seqsmith.train(**MICRO, train=[path.name for path in corpus], out="first")
    monkeypatch.chdir("/")
    with pytest.raises(UserError, match="--preset would not set the shape"):
        seqsmith.train(first / "config.yaml", out=tmp_path / "b", preset="big")
    assert same_tensors(final_tensors(seqsmith.train(first / "config.yaml", out=tmp_path / "b")), final_tensors(first))


def test_weighted_corpora_from_yaml(corpus, pairs, tmp_path):
    small = write(tmp_path / "small.tsv", map("\t".join, pairs[900:910]))
    config = write(
        tmp_path / "mix.yaml",
        ["corpora:", f"- train: [{corpus[0]}, {corpus[1]}]", "  weight: 1", f"- train: {small}", "  weight: 4"],
    )
    run = seqsmith.train(
        config, **MICRO | {"steps": 20}, out=tmp_path / "run", valid=write_pairs(tmp_path, pairs[-5:], "v")
    )
    large, small = json.loads((run / "checkpoints" / "last" / "checkpoint.json").read_text())["state"]["cursor"]
    assert small / large == pytest.approx(4, rel=0.1)
    assert [part["kept"] for part in json.loads((run / "data.json").read_bytes())["corpora"]] == [200, 10]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  layer: 3", "unknown setting model.layer. Did you mean model.layers"),
        ("layer: 3", "Did you mean model.layers"),
        ("lr: 1e-4", "Did you mean optimizer.lr"),
        ("corpora:\n- train: a\n  wieght: 2", "Did you mean weight"),
        ("steps: true", "not a switch"),
        ("steps: 0", "steps: Input should be greater than 0"),
        ("steps: 1\nsteps: 2", "duplicate key"),
        ("model.width: 8\nmodel: {width: 16}", "given twice"),
        ("model: big", "model is a group of settings"),
        ("optimizer: {lr: .nan}", "finite"),
        ("encoding: rot13", "not a text encoding"),
        ("- steps", "expected settings"),
        ("steps: [", "while parsing"),
        ("steps: !!python/object/apply:os.getpid []", "could not determine a constructor"),
    ],
)
def test_a_mistake_in_yaml_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=f"(?s)bad.yaml: .*{message}"):
        read_settings(write(tmp_path / "bad.yaml", [text]), {})


@pytest.mark.parametrize(
    "given",
    [
        {"vocab.path": "v", "vocab.kind": "bpe"},
        {"valid": "v", "validation.held_out": 5},
        {"schedule.name": "cosine", "schedule.cooldown": 0.5},
        {"validation.metrics": ["bleu"], "validation.script": "true"},
        {"validation.metrics": ["loss"], "validation.beam": 8},
        {"task": "translation", "noise.rate": 0.2},
        {"task": "lm", "decoding.length_ratio": 2},
        {"task": "denoising", "noise.infilling": False, "noise.rate": 0.2},
        {"task": "lm", "onmt.case_markup": False},
        {"schedule.name": "linear", "schedule.factor": 2},
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(given):
    with pytest.raises(UserError, match="would have no effect"):
        settings = with_task_defaults(read_settings(None, {"train": "t", **given}))
        check_request(settings, is_paired(settings))


def test_defaults_follow_the_corpus_and_the_device():
    sizes = [10**3, 5 * 10**4, 10**6, 10**8, 10**9]
    plans = [resolved(tokens, accelerated=True) for tokens in sizes]
    assert [plan.preset for plan in plans] == ["tiny", "tiny", "small", "base", "big"]
    for name in ("steps", "batch_tokens"):
        values = [getattr(plan, name) for plan in plans]
        assert values == sorted(values)
        assert values[0] < values[-1]
    assert plans[1].model.dropout > plans[4].model.dropout
    assert resolved(10**7).model.width < resolved(10**7, accelerated=True).model.width


def test_defaults_build_on_what_the_user_gave():
    assert resolved(10**6, steps=100).model.dropout == 0  # nothing is seen twice
    assert resolved(10**6, batch_tokens=1000).steps == pytest.approx(
        2 * resolved(10**6, batch_tokens=2000).steps, rel=0.1
    )
    for width in (2, 24, 96, 200, 384, 1000):
        check_model(resolved(10**6, model={"width": width}))
    chosen = everything(resolved(10**6, preset="marian-base", model={"layers": 2}))
    assert [chosen[f"model.{name}"] for name in ("layers", "width", "heads", "ffn")] == [2, 512, 8, 2048]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model.layer", 3], "--model.layers"),
        (["--steps", "many"], "--steps"),
        (["--model.heads", 5], "not a multiple of --model.heads 5"),
        (["--device", "cuda:99"], "--device cpu"),
        (["--device", "abacus"], "not a device"),
        (["--validation.script", "./absent.sh"], "absent.sh is not found"),
    ],
)
def test_a_mistake_in_flags_exits_with_2_and_a_short_message(cli, corpus, tmp_path, words, message):
    status, out, err = cli("train", "--train", *corpus, "--out", tmp_path / "run", *words)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
