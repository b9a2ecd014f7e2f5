"""Every command reads through the same readers, and so does a corpus that is given as Python objects."""

import csv
import json
import tempfile

import pyarrow as pa
import pytest
from helpers import final_tensors, same_tensors, stored, write, write_pairs
from reading import read

import seqsmith
from seqsmith.data.readers.memory import FOLDER, files_for
from seqsmith.utils import UserError


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_objects_in_memory_give_their_examples(pairs):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    pairs = pairs[:8]
    sources, targets = map(list, zip(*pairs, strict=True))
    nested = [{"id": number, "translation": {"en": en, "de": de}} for number, (en, de) in enumerate(pairs)]
    frame = pandas.DataFrame([*pairs, ("Alone", None)], columns=["en", "de"])
    for data in (
        pairs,
        zip(sources, targets, strict=True),
        (sources, targets),
        {"target": targets, "source": sources},
        nested,
        frame,
        pandas.DataFrame(pairs).to_numpy(),
        pa.Table.from_pylist(nested),
        datasets.Dataset.from_list(nested),
    ):
        with files_for({"corpora": [{"train": data}]}) as keywords:
            (path,) = keywords["corpora"][0]["train"]
            assert read(path) == pairs
        assert not path.exists()
    for data in (sources, iter(sources), frame["en"][:8], datasets.Dataset.from_dict({"text": sources})):
        with files_for({"previous": {"valid": data}}) as keywords:
            assert read(*keywords["previous"]["valid"], task="lm") == list(zip(sources))
    with pytest.raises(UserError, match="Give one of its splits"):
        seqsmith.inspect(train=datasets.DatasetDict(train=datasets.Dataset.from_list(nested)))


def test_mistyped_paths_are_not_taken_for_text():
    for paths in (["my corpus"], ["a.txt", "b c.txt", "books/d"]):
        with pytest.raises(UserError, match="No such file"):
            seqsmith.inspect(task="lm", train=paths)


def test_a_run_on_objects_resumes_and_keeps_its_text_to_itself(train, pairs, tmp_path, monkeypatch):
    class Stop(seqsmith.Callback):
        def on_save(self, *arguments):
            raise KeyboardInterrupt

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    valid, chosen = pairs[300:310], {"save_every": 3}
    expected = final_tensors(train("files", valid=write_pairs(tmp_path, valid, "valid"), **chosen))
    with pytest.raises(KeyboardInterrupt):
        train(train=iter(pairs[:200]), valid=valid, callbacks=[Stop()], **chosen)
    kept = set((tmp_path / "run" / FOLDER).iterdir())
    with pytest.raises(UserError, match="its training data is different"):
        train(train=pairs[1:200], valid=valid, **chosen)
    assert same_tensors(final_tensors(train(train=iter(pairs[:200]), valid=valid, **chosen)), expected)
    assert seqsmith.train(out=tmp_path / "run") == tmp_path / "run"
    assert set((tmp_path / "run" / FOLDER).iterdir()) == kept and len(kept) == 2
    with pytest.raises(UserError, match="--columns"):
        train("refused", train=[(*pair, pair[0].upper()) for pair in pairs[:20]])
    assert not (tmp_path / "refused").exists() and not list(scratch.rglob("*.jsonl"))


def test_files_name_the_languages_and_are_all_read_one_way(cli, train, prepare, pairs, tmp_path):
    def backwards(name, some):
        return write(tmp_path / name, [json.dumps({"translation": {"deu": de, "eng": en}}) for en, de in some])

    shards = [write_csv(tmp_path / "a.csv", [("English", "German"), *pairs[:100]]), backwards("b.json", pairs[100:200])]
    valid = backwards("valid.jsonl", pairs[300:310])
    sides = write_pairs(tmp_path, pairs[300:310], "valid")
    run = train(train=shards, valid=valid)
    assert same_tensors(final_tensors(run), final_tensors(train("plain", valid=sides, languages=["en", "de"])))
    assert train(train=shards, valid=valid) == run
    model = seqsmith.load(run)
    assert model.settings.model.language_pairs == [("en", "de")] and not model.settings.model.language_tags
    assert list(model.score_files([valid])) == list(model.score_files(sides))

    rows = [(en, de, f"Oder: {de}") for en, de in pairs[300:303]]
    several = write(tmp_path / "several.jsonl", [json.dumps({"source": en, "targets": refs}) for en, *refs in rows])
    scores = [
        model.evaluate_files([file], beam=1) for file in (several, write(tmp_path / "a.tsv", map("\t".join, rows)))
    ]
    assert scores[0] == scores[1] and "nrefs:2" in scores[0]["bleu_signature"]

    old = {"train": write_pairs(tmp_path, pairs[:50], "old"), "valid": sides}
    new = write(tmp_path / "new.tsv", [f"{de}\t{en}\t{en.upper()}" for en, de in pairs[400:450]])
    assert seqsmith.continue_training(run, train=new, columns=[2, 1], previous=old, steps=1, out=tmp_path / "more")

    other = write_csv(tmp_path / "c.csv", [("en", "fr"), *pairs[200:250]])
    assert len(stored(prepare([shards[0], other], strict=False, validation={"held_out": 0}))) == 150


def test_vocabularies_and_shards_get_the_text_alone(cli, pairs, tmp_path):
    rows = [(f"row_{number}", *pair) for number, pair in enumerate(pairs[:30])]
    table, words = write_csv(tmp_path / "a.csv", [("key", "en", "de"), *rows]), {"vocab": {"kind": "words"}}
    sources = [table, write_pairs(tmp_path, pairs[:30]), pairs[:30]]
    learnt = [seqsmith.train_vocab(one, tmp_path / f"{n}.yml", **words).read_bytes() for n, one in enumerate(sources)]
    assert learnt[0] == learnt[1] == learnt[2]
    assert (
        cli("vocab", "train", "--train", table, "--columns", "de", "--kind", "words", "--out", tmp_path / "de")[0] == 0
    )
    assert b"dog" in learnt[0] and b"dog" not in (tmp_path / "de").read_bytes()
    (shard,) = seqsmith.split(input_path=table, output_path=tmp_path / "shards", shard=1, worker=1, text_key="en")
    assert shard.read_text("utf-8").split("\n]]\n")[:3] == [en for en, _ in pairs[:3]]
