"""Monolingual text in: every form gives the same examples, and none loses text."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
from helpers import prepared, stored, write
from hypothesis import given, settings
from hypothesis import strategies as st

from seqsmith.data.dataset import Loader
from seqsmith.data.readers import json_stream
from seqsmith.data.readers.formats import read_texts
from seqsmith.utils import UserError

DOCUMENTS = ['First "line".\n  Indented, with ] and {.', "第二篇。", "Third."]
RECORDS = [json.dumps({"id": number, "content": text}, indent=2) for number, text in enumerate(DOCUMENTS)]
FORMS = {
    "array.json": "[" + ",\n".join(RECORDS) + "]",
    "no commas.JSON": "\ufeff[\r\n" + "\r\n".join(RECORDS) + "\r\n]\r\n",
    "strings.json": json.dumps(DOCUMENTS, ensure_ascii=False),
    "lines.jsonl.gz": "\n\n".join(json.dumps({"text": text.replace("\n", " \r\n")}) for text in DOCUMENTS),
    "blank lines.txt": "\n \n" + "\n\n\n".join(DOCUMENTS).replace("\n", "\r\n"),
    "shard.txt": "\n]]\n".join(DOCUMENTS) + "\n]]\n",
}


def texts(dataset):
    return dataset.vocab.decode([tokens for (tokens,) in stored(dataset)])


@pytest.mark.parametrize("name", FORMS)
def test_documents_and_lines_from_every_form(prepare, tmp_path, name):
    content = FORMS[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    lines = [line.strip() for text in DOCUMENTS for line in text.split("\n")]
    if name == "shard.txt":  # read by lines, the marks between documents are lines like any other
        lines = FORMS[name].replace("  ", "").splitlines()
    assert texts(prepare(tmp_path / name, task="lm", unit="document")) == DOCUMENTS
    assert texts(prepare(tmp_path / name, task="lm", unit="line")) == lines
    assert texts(prepare(tmp_path / name, task="lm")) == (lines if name.endswith(".txt") else DOCUMENTS)


@settings(deadline=None)
@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.booleans()))), st.booleans())
def test_streamed_json_is_what_the_json_module_reads(tmp_path_factory, records, indent):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(records, indent=indent or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "CHUNK", 3)
        patch.setattr("seqsmith.utils.lines.MAX_LINE", 5)
        assert [record for _, record in json_stream.read_json_records(path, "utf-8")] == records


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"content": "a"},\n{"content": "b",\n oops}]', "line 3: broken JSON in the record that begins on line 2"),
        ('[{"content": "a"},\n{"content": "b', "line 2: broken JSON"),
        ('[{"content": "a"},\n{"content": "b"}', "line 2: broken JSON: the file ends before its array"),
        ("[" * 100_000, "line 1: a record is nested too deeply"),
        ('{"body": "a"}', "Name the field with --text-key"),
        ("[]", "the corpus is empty"),
    ],
)
def test_broken_json_is_placed(prepare, tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(UserError, match=rf"bad\.json.*{message}"):
        prepare(tmp_path / "bad.json", task="lm")


def test_a_record_without_text_is_counted_and_named(prepare, tmp_path):
    path = write(tmp_path / "a.jsonl", ['{"body": "a"}', '{"body": null}', r'{"body": "\ud83d"}', '{"body": "b"}'])
    dataset = prepare(path, task="lm", text_key="body")
    assert texts(dataset) == ["a", "b"]
    assert dataset.audit["dropped"] == {"no_text": 1, "bad_unicode": 1}
    assert "a.jsonl: dropped 1 with no text in a field that is read, at line 2" in str(dataset.audit)


def test_folders_and_globs(prepare, train, tmp_path):
    folder = tmp_path / "books [1]"
    (folder / "inner").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "inner/c.md", ".hidden"):
        write(folder / name, [name])
    write(folder / "empty.txt", [])
    for _ in range(2):
        train(folder / "run", task="lm", train=tmp_path / "books*" / "**", cache=folder / "cache")
    with pytest.raises(UserError, match="would be read as data"):
        train(folder, task="lm", train=folder)
    dataset = prepare([folder, folder / "a.txt"], task="lm")
    assert texts(dataset) == ["a.txt", "b.txt", "inner/c.md"]
    assert "empty.txt: nothing in it can be used" in dataset.audit["warnings"][0]
    assert texts(prepare(tmp_path / "books*" / "[ab].txt", task="lm")) == ["a.txt", "b.txt"]
    with pytest.raises(UserError, match=r"no file matches .*\*\.gz"):
        prepare(tmp_path / "*.gz", task="lm")
    (tmp_path / "old").write_bytes(b"a\rb\rc\r")
    with pytest.raises(UserError, match="CR alone"):
        prepare(tmp_path / "old", task="lm")
    with pytest.raises(UserError, match=r"empty\.txt: the corpus is empty"):
        prepare(folder / "empty.txt", task="denoising")


@pytest.mark.parametrize(("mixing", "share"), [("size", 0.01), ("equal", 0.5), ("weight", 0.2)])
def test_mixing(tmp_path, mixing, share):
    files = [write(tmp_path / "large", [f"large {n}" for n in range(990)]), write(tmp_path / "small", ["small"] * 10)]
    weighted = [{"train": files[0], "weight": 4}, {"train": files[1], "weight": 1}]
    chosen = {"corpora": weighted} if mixing == "weight" else {"train": files, "mixing": mixing}
    dataset = prepared(tmp_path / "cache", task="lm", validation={"held_out": 0}, **chosen)
    examples = Loader(dataset, 30_000, seed=1).load().examples
    drawn = dataset.vocab.decode([example.labels.tolist() for example in examples])
    assert drawn.count("small") / len(drawn) == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("task", ["lm", "denoising"])
def test_windows_lose_nothing_and_filtering_and_slicing_are_counted(prepare, pairs, tmp_path, task):
    long = " ".join(source for source, _ in pairs[:20])
    path = write(tmp_path / "text", ["The dog.", long, "", "The cat."])
    chosen = {"task": task, "max_length": 16, "vocab": {"kind": "words"}}

    def labels(dataset):
        examples = dataset.task.examples(dataset.store.take(np.arange(len(dataset.store))), np.random.default_rng(0))
        assert max(example.length for example in examples) <= 16
        return [example.labels.tolist() for example in examples]

    windows = prepare(path, **chosen)
    assert " ".join(windows.vocab.decode(labels(windows))) == f"The dog. {long} The cat."
    assert [windows.audit[key] for key in ("read", "kept", "dropped")] == [4, 3, {"empty": 1}]

    filtered = prepare(path, overlong="filter", **chosen)
    assert filtered.vocab.decode(labels(filtered)) == ["The dog.", "The cat."]
    assert filtered.audit["dropped"] == {"empty": 1, "too_long": 1}

    sliced = prepare(path, overlong="slice", **chosen)
    *tokens, last = labels(sliced)[1]
    assert (sliced.vocab.decode([tokens]), last) == ([" ".join(long.split()[: len(tokens)])], sliced.vocab.eos)
    assert f"leaves out {len(long.split()) - len(tokens)} tokens" in sliced.audit["warnings"][0]


@pytest.mark.parametrize("unit", ["line", "document"])
def test_a_50_mb_line_is_read_in_parts_in_bounded_memory(tmp_path, unit):
    path = write(tmp_path / "text", ["before", "", "many words " * 4_600_000, "", "after"])
    tracemalloc.start()
    records = read_texts(path, "utf-8", unit, None)
    parts = [(record.line, record.continued, record.texts[0].count(" ") + 1) for record in records if not record.fault]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
    assert [line for line, continued, _ in parts if not continued] == [1, 3, 5]
    assert sum(words for _, _, words in parts) == 9_200_002
