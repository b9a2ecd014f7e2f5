"""Parallel text as people really save it: the same run, a counted drop or a clear error."""

import gzip
import json
import os
import random
import tracemalloc

import pytest
from helpers import final_tensors, flip_byte, same_tensors, shared, stored, write, write_pairs
from xopen import xopen

from seqsmith.data.alignment import AlignmentCheck
from seqsmith.data.readers.record import Block
from seqsmith.data.text_sample import Sample
from seqsmith.utils import UserError
from seqsmith.utils.lines import read_lines


def stored_texts(dataset):
    return [tuple(dataset.vocab.decode(fields)) for fields in stored(dataset)]


def saved(folder, contents, suffix=""):
    paths = [folder / f"语料 {number}{suffix}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        with xopen(path, "wb", format=suffix[1:].lower() or None, threads=0) as file:
            file.write(content)
    return paths


def test_only_lf_ends_a_line(prepare, tmp_path):
    files = saved(tmp_path, ["a\rb\nc\u2028d\x85e\x0cf\n".encode(), b"x\ny\rz\n"])
    assert stored_texts(prepare(files)) == [("a\rb", "x"), ("c\u2028d\x85e\x0cf", "y\rz")]


WAYS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "no final newline": lambda text: text[:-1].encode(),
    "trailing spaces": lambda text: text.replace("\n", " \n").encode(),
    "blank lines at the end": lambda text: (text + "\n" * (len(text) % 5)).encode(),
    **dict.fromkeys([".gz", ".xz", ".zst", ".bz2", ".GZ"], str.encode),
    **{name: lambda text, name=name: text.encode(name) for name in ("latin-1", "utf-16", "utf-16-le", "gb18030")},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_same_text_saved_otherwise_gives_the_same_run(train, corpus, tmp_path, way):
    contents = [WAYS[way](path.read_text(encoding="utf-8")) for path in corpus]
    files, settings = saved(tmp_path, contents, way if way.startswith(".") else ""), {}
    if way in ("latin-1", "utf-16", "utf-16-le", "gb18030"):
        with pytest.raises(UserError, match=r"语料 \d, line \d+: .* --encoding"):
            train("other", train=files)
        settings = {"encoding": way}
    assert same_tensors(final_tensors(train("other", train=files, **settings)), final_tensors(train()))


def test_a_tsv_with_a_header_gives_the_same_run_as_two_files(train, pairs, tmp_path):
    tsv = write(tmp_path / "pairs.tsv", ["English\tGerman", *map("\t".join, pairs[:200])])
    assert same_tensors(final_tensors(train("tsv", train=tsv)), final_tensors(train()))
    assert json.loads((tmp_path / "tsv" / "data.json").read_bytes())["dropped"] == {"header": 1}


def test_two_sides_cut_from_a_tsv_are_not_taken_for_tsv_files(prepare, pairs, tmp_path):
    assert stored_texts(prepare(write_pairs(tmp_path, pairs[:5], "corpus.tsv"))) == pairs[:5]


def test_a_bad_byte_deep_in_a_file_is_placed_exactly(prepare, tmp_path):
    with pytest.raises(UserError, match="语料 1, line 5001: "):
        prepare(saved(tmp_path, [b"tea\n" * 5002, b"Tee\n" * 5000 + b"caf\xe9\nTee\n"]))


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".zst", ".bz2"])
def test_a_cut_archive_is_named_and_leaves_no_store(prepare, corpus, tmp_path, suffix):
    vocabulary = tmp_path / "vocabulary"
    vocabulary.write_bytes(prepare(corpus).vocab.data)
    before = set((tmp_path / "cache").iterdir())
    files = saved(tmp_path, [path.read_bytes() for path in corpus], suffix)
    files[1].write_bytes(files[1].read_bytes()[: files[1].stat().st_size // 2])
    with pytest.raises(UserError, match=f"语料 1{suffix} is damaged or cut short"):
        prepare(files, valid=corpus, vocab={"path": vocabulary})
    assert set((tmp_path / "cache").iterdir()) == before


def test_unequal_sides_are_refused_with_both_counts(train, pairs, tmp_path):
    files = write_pairs(tmp_path, pairs)
    write(files[1], [target for _, target in pairs[:999]])
    with pytest.raises(UserError, match=r"train\.en has 1000 lines and .*train\.de has 999"):
        train(train=files)
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.parametrize(("side", "name"), [(0, "source"), (1, "target")])
def test_drift_is_reported_near_its_line(prepare, pairs, tmp_path, side, name):
    files = write_pairs(tmp_path, pairs)
    assert not prepare(files).audit["corpora"][0]["drift"]
    lines = [pair[side] for pair in pairs]
    write(files[side], [*lines[:399], *lines[400:], "One more."])
    audit = prepare(files).audit
    assert abs(audit["corpora"][0]["drift"]["line"] - 400) <= 10
    assert any("drift apart near line" in line and f"{name} seems to lack 1" in line for line in audit["warnings"])


@pytest.mark.parametrize("name", ["multi30k", "it-ende", "medical-ende", "wmt-tok-ende", "news-ende"])
def test_drift_in_real_corpora_and_no_false_alarm(name):
    files = [shared(f"{name}/train.{side}" + ".gz" * (name == "news-ende")) for side in ("en", "de")]
    sources, targets = ([line.strip() for line in read_lines(file)] for file in files)

    def found(sources, targets):
        check = AlignmentCheck()
        check.add(Block(range(len(targets)), [sources[: len(targets)], targets]))
        return check.report()

    assert found(sources, targets) == (None, None)
    for line in (400, 1400, 2500):
        assert abs(found(sources, targets[: line - 1] + targets[line:])[0]["line"] - line) <= 30


def test_bad_pairs_are_dropped_whole_counted_and_never_held_in_memory(prepare, pairs, tmp_path):
    bad = [("", "leer"), ("blank", "  "), ("word " * 600, "lang"), ("huge", "x" * 50_000_000)]
    files = write_pairs(tmp_path, [*pairs[:5], *bad, *pairs[5:10]])
    del bad
    tracemalloc.start()
    dataset = prepare(files)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000
    assert stored_texts(dataset) == pairs[:10]
    assert [dataset.audit[key] for key in ("read", "kept", "dropped")] == [14, 10, {"empty": 2, "too_long": 2}]
    assert dataset.audit["corpora"][0]["first_dropped"] == {"empty": [6, 7], "too_long": [8, 9]}


def test_max_length_counts_eos(prepare, tmp_path):
    files = write_pairs(tmp_path, [("a b c", "d"), ("a", "b c d"), ("a b c d", "d")])
    assert prepare(files, max_length=4, vocab={"kind": "words"}).audit["dropped"] == {"too_long": 1}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([b"a\n" + (b"word " * 600 + b"\n") * 99, b"b\n" * 100], "99 of 100 records are longer than --max-length 512"),
        ([b"", b""], "语料 1: the corpus is empty"),
        ([b"one side\nonly\n"], "have too few or too many columns"),
        ([b"a\rb\rc\r", b"x\ry\rz\r"], "CR alone"),
        ([b"a\n"] * 3, "a source and a target file, or"),
    ],
)
def test_a_corpus_that_is_mostly_unusable_is_refused(prepare, tmp_path, contents, message):
    with pytest.raises(UserError, match=message):
        prepare(saved(tmp_path, contents))


def test_what_is_not_a_file_is_refused(prepare, corpus, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "cannot be read twice"), ("", "is a folder"), ("none", "No such file")):
        with pytest.raises(UserError, match=message):
            prepare([corpus[0], tmp_path / name])


def test_tsv_quotes_are_text_and_a_third_column_is_placed(prepare, tmp_path):
    dataset = prepare(saved(tmp_path, [b'"Hi\tHallo\nyes\tja\nbye"\ttschuess\na\tb\tc\n']))
    assert stored_texts(dataset) == [('"Hi', "Hallo"), ("yes", "ja"), ('bye"', "tschuess")]
    assert "dropped 1 with too few or too many columns, at line 4" in dataset.audit["warnings"][0]


def test_inspect_reports_validation_lines_in_the_training_data(cli, pairs, tmp_path):
    data = "--train", *write_pairs(tmp_path, pairs[:103]), "--valid", *write_pairs(tmp_path, pairs[100:150], "valid")
    status, out, _ = cli("inspect", "--task", "translation", *data)
    assert status == 0
    assert "dropped 3 that the validation data also holds, at lines 101, 102, 103" in out
    assert json.loads(cli("inspect", "--json", *data)[1])["valid"]["overlap"] == {
        "pairs": 3,
        "sources": 3,
        "targets": 3,
    }


def test_held_out_pairs_leave_the_training_data_with_all_their_copies(prepare, pairs, tmp_path):
    dataset = prepare(write_pairs(tmp_path, pairs[:200] * 2), clean=False)
    assert len(dataset.valid) == dataset.audit["held_out"] == 20
    held_out = [record.texts for record in dataset.valid]
    assert not set(held_out) & set(stored_texts(dataset))
    assert sorted(held_out + stored_texts(dataset)) == sorted(pairs[:200] * 2)


def test_a_lossy_vocabulary_has_its_unknown_rate_and_worst_characters_reported(prepare, tmp_path):
    files = write_pairs(tmp_path, [("A man 🙂 and 🙂", "Ein 好 Mann"), ("x²", "Hund")])
    report = prepare(files, vocab={"path": shared("multi30k/bpe8k.model")}).audit["vocabulary"]
    assert report["unknown_characters"] == {"🙂": 2, "好": 1}
    assert 0.1 < report["unknown_rate"] < 0.3
    assert report["altered_rate"] == 0.75


def test_the_store_is_reused_until_the_text_changes_or_it_is_damaged(prepare, corpus, pairs, tmp_path, capsys):
    first = prepare(corpus)
    tokens, texts = first.folders[0] / "tokens", stored_texts(first)
    written = tokens.stat().st_mtime_ns
    assert (prepare(corpus).folders[0] / "tokens").stat().st_mtime_ns == written
    flip_byte(tokens)
    assert stored_texts(prepare(corpus)) == texts
    assert "tokens does not match its checksum. Tokenising again" in capsys.readouterr().err
    assert prepare(write_pairs(tmp_path, pairs[1:201])).folders[0] != first.folders[0]


def test_memory_does_not_grow_with_the_corpus(prepare, corpus, tmp_path):
    vocabulary, peaks = tmp_path / "vocabulary", []
    vocabulary.write_bytes(prepare(corpus).vocab.data)
    for copies in (100, 400):
        files = saved(tmp_path, [gzip.compress(path.read_bytes()) * copies for path in corpus])
        tracemalloc.start()
        assert prepare(files, valid=corpus, vocab={"path": vocabulary}, workers=1).audit["read"] == 200 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_the_sample_is_bounded_fair_and_independent_of_order():
    lines, samples = [f"line {number:05}" for number in range(20_000)], []
    for order in (lines, random.Random(0).sample(lines, len(lines))):
        samples.append(Sample.of(((line,) for line in order), budget=80_000))
    assert list(samples[0]) == list(samples[1])
    assert len(list(samples[0])) == 1000
    assert 440 < sum(line < "line 10000" for (line,) in samples[0]) < 560
