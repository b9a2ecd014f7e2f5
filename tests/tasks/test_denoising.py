"""The noise is measured on what the training loader really yields."""

import gzip
import itertools
import json
import math
import struct
from collections import Counter

import numpy as np
import pytest
from helpers import MICRO, prepared, records, shared, stored, write, write_pairs
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

import seqsmith
from seqsmith.data.dataset import Loader
from seqsmith.tasks.denoising import infill
from seqsmith.utils import UserError

BOS, EOS, MASK = 2, 3, 4
WORDS = {"task": "denoising", "vocab.kind": "words", "validation.held_out": 0}


def drawn(dataset, updates, batch_tokens=2048):
    loader, cursor = Loader(dataset, batch_tokens, seed=1), [0]
    for step in range(updates):
        examples, _, _, cursor = loader.load(step, cursor)
        yield from (tuple(side.tolist() for side in example[:3]) for example in examples)


def span_lengths(source, text):
    """The text's tokens are distinct, so the source's visible tokens give each mask's span away."""
    place, places, lengths = 0, {token: place for place, token in enumerate(text)}, []
    for token, following in itertools.pairwise(source):
        if token == MASK:
            lengths.append(places[following] - place)
        else:
            assert places[token] == place + (lengths[-1] if place != places[token] else 0)
            place = places[token] + 1
    return lengths


@pytest.mark.parametrize(("rate", "span", "words"), [(None, None, 100), (None, None, 25), (0.15, 5, 200)])
def test_the_masked_share_and_the_poisson_law(prepare, tmp_path, rate, span, words):
    path = write(tmp_path / "text", [" ".join(f"w{n}" for n in range(words + extra)) for extra in range(9)])
    dataset, lengths, total = prepare(path, noise={"rate": rate, "span": span}, **WORDS), [], 0
    for source, target, labels in drawn(dataset, 100):
        assert (source[0], source[-1], target[0], labels[-1]) == (BOS, EOS, BOS, EOS)
        assert not {BOS, EOS} & set(source[1:-1])
        assert target[1:] == labels[:-1] == dataset.vocab.encode([" ".join(f"w{n}" for n in range(len(target) - 1))])[0]
        lengths += span_lengths(source, [*target, EOS])
        total += len(target) - 1
    assert sum(lengths) / total == pytest.approx(rate or 0.3, abs=0.01)
    mean, counts = span or 3, np.bincount(lengths, minlength=10)[:10]
    expected = np.array([len(lengths) * math.exp(-mean) * mean**k / math.factorial(k) for k in range(10)])
    assert ((counts - expected) ** 2 / expected).sum() < 30  # chi-squared; 29.6 is the 0.1% point


@settings(deadline=None)
@given(st.lists(st.integers(1, 12), min_size=1), st.floats(0.01, 0.8), st.floats(1, 20), st.integers(0, 99))
def test_infilling_keeps_order_bounds_and_limit_on_any_lengths(lengths, rate, span, seed):
    owners = np.arange(len(lengths)).repeat(lengths)
    tokens, sizes = infill(np.arange(len(owners)), np.array(lengths), rate, span, -1, 12, np.random.default_rng(seed))
    assert sizes.sum() == len(tokens)
    assert 0 < sizes.min() <= sizes.max() <= 12
    visible = tokens[tokens >= 0]
    assert (np.diff(visible) > 0).all()
    assert (owners[visible] == np.arange(len(lengths)).repeat(sizes)[tokens >= 0]).all()


@pytest.mark.parametrize(
    ("sentences", "between", "noise"),
    [
        (["Dr. Lee paid 3.14 dollars.", "Why?", "Nobody knows."], " ", {}),
        (["价格是3.14元。", "他说：“走吧！”", "然后……走了？！"], "", {}),
        (["안녕하세요.", "이름이 뭐니?", "나는 학생이야."], " ", {}),
        (["one. two", "three", "four five"], " | ", {"separator_token": "▁|"}),
    ],
)
def test_every_order_of_three_sentences_appears_equally(prepare, tmp_path, sentences, between, noise):
    text = between.join(sentences)
    dataset = prepare(write(tmp_path / "text", [text]), task="denoising", noise={"infilling": False} | noise)
    orders = Counter()
    for source, _, labels in drawn(dataset, 15):
        assert (source[0], source[-1], sorted(source[1:])) == (BOS, EOS, sorted(labels))
        assert dataset.vocab.decode([labels]) == [text]
        orders[dataset.vocab.decode([source])[0].replace(" ", "")] += 1
    assert set(orders) == {between.join(order).replace(" ", "") for order in itertools.permutations(sentences)}
    assert min(orders.values()) > 0.7 * max(orders.values())


def test_each_noise_can_be_switched_off(prepare, tmp_path):
    path = write(tmp_path / "text", ["One a b. Two c d. Three e f."])
    in_order = prepare(path, noise={"permutation": False}, **WORDS)
    for source, target, _ in drawn(in_order, 1):
        assert [token for token in source if token != MASK] == [t for t in [*target, EOS] if t in source]
    clean = prepare(path, noise={"permutation": False, "infilling": False}, **WORDS)
    assert all(source == [*target, EOS] for source, target, _ in drawn(clean, 1))


def test_noise_is_fresh_each_epoch_and_windows_end_between_sentences(prepare, pairs, tmp_path):
    dataset = prepare(write(tmp_path / "text", [" ".join(source for source, _ in pairs[:40])]), max_length=64, **WORDS)
    examples = list(drawn(dataset, 6, batch_tokens=300))
    assert len({tuple(labels) for _, _, labels in examples}) == len(dataset.store) < len(examples) / 2
    assert len({tuple(source) for source, _, _ in examples}) == len(examples)
    assert all(text.endswith(".") for text in dataset.vocab.decode([labels for _, _, labels in examples]))


def test_with_pairs_only_the_source_is_noised(train, prepare, corpus, pairs):
    dataset = prepare(corpus, unit="pair", **WORDS)
    sources, _, labels = zip(*drawn(dataset, 1), strict=True)
    assert set(dataset.vocab.decode(labels)) <= {target for _, target in pairs}
    assert set(" ".join(dataset.vocab.decode(sources)).split()) <= {word for s, _ in pairs for word in s.split()}
    assert sum(MASK in source for source in sources) > len(sources) / 2
    assert seqsmith.load(train(task="denoising", unit="pair")).score(["The dog."], ["Der Hund."])[0] < 0


def test_inspect_shows_examples_and_the_measured_rate(cli, corpus):
    words = "inspect", "--task", "denoising", "--train", *corpus, "--noise.rate", 0.2
    assert json.loads(cli(*words, "--json")[1])["noise"]["masked_share"] == pytest.approx(0.2, abs=0.01)
    out = cli(*words)[1]
    assert "masked share: 0." in out
    assert out.count("  input  <s> ") == out.count("  labels ") == 3
    assert "[MASK]" in out


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ({"mask_token": "<hole>"}, "--noise.mask-token '<hole>' is not a token"),
        ({"mask_id": 99_999}, "--noise.mask-id 99999 is outside the vocabulary"),
        ({"mask_token": "[MASK]", "mask_id": 0}, "has the id 4, and --noise.mask-id is 0"),
        ({"mask_id": EOS}, "cannot be </s>"),
        ({"separator_token": "|"}, "--noise.separator-token '|' is not a token"),
        ({"separator_id": 0}, "never occurs"),
    ],
)
def test_special_tokens_are_checked_against_the_vocabulary(prepare, corpus, noise, message):
    with pytest.raises(UserError, match=message):
        prepare(corpus, noise=noise, **WORDS)


def test_a_mask_id_of_zero_is_an_id_and_a_vocabulary_without_a_mask_says_so(prepare, corpus):
    assert any(0 in source for source, _, _ in drawn(prepare(corpus, noise={"mask_id": 0}, **WORDS), 1))
    with pytest.raises(UserError, match=r"no \[MASK\] or <mask>: name its mask with --noise\.mask-token"):
        prepare(corpus, task="denoising", vocab={"path": shared("multi30k/bpe8k.model")})


def write_tfrecord(path, id_pairs):
    with gzip.open(path, "wb") as file:
        for pair in id_pairs:
            sides = [TensorProto(dtype=3, tensor_content=struct.pack(f"<{len(ids)}i", *ids)) for ids in pair]
            RecordWriter(file).write(
                TensorProto(dtype=7, string_val=[s.SerializeToString() for s in sides]).SerializeToString()
            )
    return path


def test_tfrecords_keep_their_ids_and_their_faults_name_the_file(prepare, corpus, tmp_path):
    (tmp_path / "vocab").write_bytes(prepare(corpus, **WORDS).vocab.data)
    chosen = {"task": "denoising", "vocab.path": tmp_path / "vocab"}
    good = write_tfrecord(tmp_path / "good.tfrecord", [([BOS, 270, 271, EOS], [BOS, 272, EOS])] * 3)
    assert [fields[1:] for fields in stored(prepare(good, **chosen))] == [[[270, 271], [272]]] * 3

    plain, bad = gzip.decompress(good.read_bytes()), tmp_path / "bad.tfrecord"
    for content, message in [
        (good.read_bytes()[:-12], "is cut short in record"),
        (gzip.compress(plain[:-9]), "is cut short in record 3"),
        (plain[:-9] + b"\1" + plain[-8:], "record 3 cannot be read: it does not match its checksum"),
        (b"just some text, not records", "record 1 cannot be read"),
        (write_tfrecord(bad, [([BOS, 5, EOS], [BOS, 9999, EOS])]).read_bytes(), "record 1: the id 9999 is outside"),
        (write_tfrecord(bad, [([1, 5, 2], [1, 6, 2])]).read_bytes(), "record 1: it runs from the id 1 to 2"),
    ]:
        bad.write_bytes(content)
        with pytest.raises(UserError, match=rf"bad\.tfrecord.* {message}"):
            prepare(bad, **chosen)
    with pytest.raises(UserError, match=r"give the vocabulary that made them with --vocab\.path"):
        prepare(good, task="denoising")


def test_the_bart_scripts_own_files(train, tmp_path):
    folder = shared("formats/bart")
    chosen = {"task": "denoising", "vocab.path": folder / "test_sp_model_8K.model", "train": folder / "*.tf*"}
    dataset = prepared(tmp_path / "cache", **chosen)
    lines = (folder / "sample1.txt").read_text("utf-8").splitlines()
    assert [fields[1:] for fields in stored(dataset)] == [[ids, ids] for ids in dataset.vocab.encode(lines)]
    assert dataset.task.mask == 16

    run = train(**chosen, **{"model.config": folder / "mini.json", "model.layers": None, "steps": 2})
    shape = seqsmith.load(run).settings.model
    assert (shape.layers, shape.width, shape.ffn, shape.max_positions, shape.ffn_dropout) == (2, 32, 1024, 2048, 0.1)
    assert "mini.json" not in (run / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [({"n_embd": 8}, "not a BartConfig"), ({"d_model": 8, "decoder_ffn_dim": 5}, "decoder_ffn_dim is 5")],
)
def test_a_config_that_cannot_be_honoured_is_refused(train, tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        train(task="denoising", **{"model.config": write(tmp_path / "config.json", [json.dumps(config)])})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("denoising")
    runs = [" ".join("abcdefghijklmnopqrstuvwxyz"[start : start + 9]) for start in range(18)]
    chosen = {"steps": 300, "batch_tokens": 256, "max_length": 24, "model.dropout": 0, "validation.metrics": None}
    text = write(folder / "text", runs)
    return seqsmith.train(**MICRO | chosen, task="denoising", train=text, valid=text, out=folder / "run")


def test_it_learns_and_validation_noise_is_fixed(cli, run):
    result = json.loads(cli("evaluate", run, "--test", run.parent / "text", "--json", "--precision", "fp32")[1])
    assert result["loss"] == pytest.approx(min(record["loss"] for record in records(run, "valid")))
    assert result["accuracy"] > 0.9
    model = seqsmith.load(run, precision="fp32")
    assert model.score(["c d e f g", "", "x y"])[0] == pytest.approx(model.score(["c d e f g"])[0], abs=1e-4)


def test_fill_restores_spans_and_leaves_the_rest_as_it_is(cli, run, tmp_path):
    lines = ["c d [MASK] h i j k", "", "no  mask, ş", "k [MASK] [MASK] n o [MASK] r s", "[MASK] u v w x y z"]
    out = cli("fill", run, "--input", write(tmp_path / "in", lines))[1]
    assert out.split("\n") == ["c d e f g h i j k", "", "no  mask, ş", "k l m n o p q r s", "r s t u v w x y z", ""]

    before, after = "z  y 好 " * 40 + "e", "h <s> " + "q " * 60 + "x"
    (filled,) = seqsmith.load(run).fill([f"{before} [MASK] {after}"])
    assert filled.startswith(before)
    assert filled.endswith(after)
    assert len(filled) > len(before + after) + 1
    assert "MASK" not in filled


def test_pairs_and_lines_are_not_confused(run, tmp_path):
    with pytest.raises(UserError, match="scores lines, not pairs"):
        seqsmith.load(run).score(["a"], ["b"])
    with pytest.raises(UserError, match="needs a model whose stacks are encoder-decoder"):
        seqsmith.train(task="denoising", preset="eole-lm", train=write_pairs(tmp_path, ["ab"]), out=tmp_path / "run")
