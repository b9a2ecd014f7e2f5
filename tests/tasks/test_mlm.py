import json
import math

import h5py
import numpy as np
import pytest
from helpers import MICRO, ZH_WORDS, bert_folder, records, tables, write, zh_documents

import seqsmith
from seqsmith.data.dataset import Loader
from seqsmith.model import loss
from seqsmith.utils import UserError

CLS, SEP, MASK = 2, 3, 4


def documents_file(folder, count):
    return write(folder / "documents.jsonl", [json.dumps({"content": text}) for text in zh_documents(count)])


def drawn(dataset, updates):
    loader, cursor = Loader(dataset, 2048, seed=1), [0]
    for step in range(updates):
        examples, _, _, cursor = loader.load(step, cursor)
        yield from examples


def original(example):
    tokens = example.target.copy()
    tokens[example.rows] = example.labels
    return tokens.tolist()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlm")
    # Each sentence's words determine each other, so a model that reads both sides can fill any one in.
    facts = ["我今天去打篮球。", "北京大学学习计算机科学。", "明天不回来吃饭。", "go playing now."]
    text = write(folder / "text", facts)
    chosen = {"steps": 300, "batch_tokens": 256, "model.dropout": 0, "validation.metrics": None, "max_length": 16}
    chosen |= {"vocab.path": bert_folder(folder / "bert"), "unit": "line"}
    return seqsmith.train(**MICRO | chosen, task="mlm", train=text, valid=text, out=folder / "run")


@pytest.mark.parametrize("kind", ["bert", "learnt"])
def test_the_loader_masks_whole_words_afresh(prepare, tmp_path, kind):
    text = " ".join(["中华人民共和国", "playing", "北京大学", "我", "打篮球"] * 12)
    vocab = {"path": bert_folder(tmp_path / "bert")} if kind == "bert" else {"size": 270}
    dataset = prepare(write(tmp_path / "text", [text]), task="mlm", vocab=vocab, max_length=1000)
    examples, vocab = list(drawn(dataset, 200)), dataset.vocab
    assert len({example.rows.tobytes() for example in examples}) == len(examples)
    for example in examples:
        assert original(example) == [vocab.bos, *vocab.encode([text])[0], vocab.eos]
        chosen = b"".join(vocab.surfaces[token] for token in example.labels).decode().replace(" ", "")
        for word in set(text.split()):
            chosen = chosen.replace(word, "")
        assert not chosen
    inputs = np.concatenate([example.target[example.rows] for example in examples])
    assert len(inputs) / sum(len(example.target) - 2 for example in examples) == pytest.approx(0.15, abs=0.005)
    assert (inputs == MASK).mean() == pytest.approx(0.8, abs=0.01)


def test_documents_and_their_shards_give_the_same_rows(prepare, tmp_path):
    documents, chosen = documents_file(tmp_path, 18), {"task": "mlm", "vocab.path": bert_folder(tmp_path / "bert")}
    seqsmith.split(input_path=documents, output_path=tmp_path / "shards", shard=3, worker=1)
    direct, sharded = (prepare(path, max_length=32, **chosen) for path in (documents, tmp_path / "shards"))
    assert direct.fingerprint == sharded.fingerprint
    assert len(direct.store) > 18


def test_a_file_that_is_one_long_document_still_has_a_part_held_out(prepare, tmp_path):
    dataset = prepare(write(tmp_path / "text", zh_documents(2000)), task="mlm")
    assert (dataset.audit["read"], bool(dataset.valid)) == (1, True)


def test_a_single_character_gets_a_mask_and_a_finite_loss(train, tmp_path):
    run = train(task="mlm", train=write(tmp_path / "text", ["好"]), log_every=1)
    assert len(records(run, "train")) == 6
    assert all(0 < record["loss"] < math.inf for record in records(run, "train"))


def test_logits_are_formed_only_at_chosen_positions(train, monkeypatch):
    seen, cross_entropy = [], loss.cross_entropy
    monkeypatch.setattr(
        loss, "cross_entropy", lambda hidden, *rest: seen.append(len(hidden)) or cross_entropy(hidden, *rest)
    )
    run = train(task="mlm", batch_tokens=1024, steps=2)
    assert records(run, "train")[-1]["tokens"] > 1700
    assert max(seen) <= 192


def test_hdf5_rows_are_trained_on_as_they_were_masked(prepare, train, cli, tmp_path):
    bert = bert_folder(tmp_path / "bert")
    (path,) = seqsmith.mask(
        input_path=documents_file(tmp_path, 60),
        output_path=tmp_path / "rows",
        tokenizer_path=bert,
        seq_len=40,
        dupe_factor=2,
    )
    table, chosen = tables(path), {"task": "mlm", "vocab.path": bert}
    # As ColossalAI writes it: contiguous tables, and now and then a row with nothing chosen.
    table["masked_lm_positions"][0] = -1
    with h5py.File(tmp_path / "theirs.h5", "w") as file:
        file.update(table)

    dataset = prepare(tmp_path / "theirs.h5", validation={"held_out": 0}, **chosen)
    rows = zip(table["input_ids"], table["masked_lm_positions"], table["input_mask"].sum(1), strict=True)
    expected = {(*ids[:length], *np.flatnonzero(labels >= 0), *labels[labels >= 0]) for ids, labels, length in rows}
    assert {(*one.target, *one.rows, *one.labels) for one in drawn(dataset, 8)} == expected

    assert prepare(tmp_path / "rows" / "*", **chosen).task.settings.max_length == 40
    write(tmp_path / "other.txt", ["[PAD]", "[UNK]", "[SEP]", "[CLS]", "[MASK]", *map(str, range(200))])
    with pytest.raises(UserError, match="not from BOS 3 to EOS 2"):
        prepare(path, task="mlm", vocab={"path": tmp_path / "other.txt"})

    run = train(train=tmp_path / "rows", valid=tmp_path / "theirs.h5", **chosen)
    result = json.loads(cli("evaluate", run, "--test", tmp_path / "theirs.h5", "--json", "--precision", "fp32")[1])
    assert result["loss"] == pytest.approx(records(run, "valid")[-1]["loss"])

    with h5py.File(tmp_path / "theirs.h5", "r+") as file:
        file["input_ids"][2, 1] = 5000
    path.write_bytes(path.read_bytes()[:3000])
    for files, changes, message in [
        (tmp_path / "theirs.h5", {}, r"theirs\.h5, record 3: the id 5000 is outside"),
        (path, {}, r"documents\.h5 cannot be read as HDF5"),
        (tmp_path / "theirs.h5", {"noise.rate": 0.3}, "already masked"),
        (tmp_path / "theirs.h5", {"vocab.path": None}, "holds ids"),
        (path, {"task": "lm"}, "needs --task mlm"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(files, **chosen | changes)


def test_it_learns_and_fills_masks(cli, run, tmp_path):
    assert records(run, "valid")[-1]["accuracy"] > 0.9
    assert "bits_per_byte" not in records(run, "valid")[-1]
    lines = ["我[MASK][MASK]去打篮球。", "", "no mask", "go [MASK][MASK] now.", "[MASK]今天去打篮球[MASK]"]
    out = cli("fill", run, "--input", write(tmp_path / "in", lines))[1]
    assert out.split("\n") == ["我今天去打篮球。", "", "no mask", "go playing now.", "我今天去打篮球。", ""]

    ranked = list(map(json.loads, cli("fill", run, "--input", tmp_path / "in", "--top", 3)[1].splitlines()))
    assert [[len(mask) for mask in line] for line in ranked] == [[3, 3], [], [], [3, 3], [3, 3]]
    shares = [candidate["probability"] for candidate in ranked[0][0]]
    assert ranked[0][0][0]["text"] == "今"
    assert 1 >= sum(shares) > shares[0] >= shares[1] >= shares[2]
    assert "would have no effect" in cli("fill", run, "--input", tmp_path / "in", "--beam", 3)[2]


def test_every_mask_of_a_long_line_is_filled(run):
    line = "[MASK]".join(ZH_WORDS * 5)
    assert len(seqsmith.load(run).candidates([line])[0]) == line.count("[MASK]")
    assert "MASK" not in seqsmith.load(run).fill([line])[0]


def test_score_is_the_sum_over_words_masked_in_turn(run):
    model = seqsmith.load(run, precision="fp32")
    words, expected = ["明天", "去", "打篮球"], 0
    for place, word in enumerate(words):
        line = "".join([*words[:place], "[MASK]" * len(word), *words[place + 1 :]])
        for character, ranked in zip(word, model.candidates([line], 999)[0], strict=True):
            expected += math.log(dict(ranked)[character])
    assert model.score(["3.14 e-mail", "好"])[0] == pytest.approx(model.score(["3.14 e-mail"])[0], abs=1e-4)
    assert model.score(["明天去打篮球", ""]) == pytest.approx([expected, 0], abs=1e-3)
