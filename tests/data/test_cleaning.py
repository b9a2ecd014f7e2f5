"""Noise is dropped by its reason and listed, and what is sound stays."""

import gzip
import json
import random
from collections import Counter

import pytest
from helpers import final_tensors, same_tensors, shared, stored, write, write_pairs

import seqsmith
from seqsmith.data.cleaning import Cleaner
from seqsmith.utils import UserError
from seqsmith.utils.files import CHECKSUMS, sha256
from seqsmith.utils.lines import read_lines


def rows(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def real_pairs(*names):
    return list(dict.fromkeys(zip(*(map(str.strip, read_lines(shared(name))) for name in names), strict=True)))


def verdicts(pairs):
    return Cleaner.learn(pairs).drop_reasons(list(map(list, zip(*pairs, strict=True))))


@pytest.fixture
def junk(pairs):
    """400 sound pairs, 200 repeats, 200 copies, 100 swapped pairs and 100 stubs, and the kind of each."""
    mixed = [(pair, "sound") for pair in pairs[:400]]
    mixed += [((source, source), "untranslated") for source, _ in pairs[400:600]]
    mixed += [(pair[::-1], "swapped") for pair in pairs[600:700]]
    mixed += [((source, "Ja."), "stub") for source, _ in pairs[700:800]]
    random.Random(0).shuffle(mixed)
    return list(zip(*mixed, *((pair, "repeat") for pair in pairs[:200]), strict=True))


def test_a_corpus_of_mostly_junk_is_cleaned_and_nothing_goes_silently(train, junk, tmp_path, capsys):
    examples, kinds = junk
    run = train(train=write_pairs(tmp_path, examples, "junk"))
    audit = json.loads((run / "data.json").read_bytes())
    assert (audit["read"], audit["kept"], audit["mended"]) == (1000, 500, 100)
    assert audit["dropped"] == {"repeat": 200, "untranslated": 200, "stub": 100}
    assert [(row["file"], row["line"], row["reason"], row["source"]) for row in rows(run / "dropped.jsonl")] == [
        ("junk.en", line, kind, pair[kind == "swapped"])
        for line, (pair, kind) in enumerate(zip(examples, kinds, strict=True), 1)
        if kind != "sound"
    ]
    assert "dropped 100 with a side that is only a stub" in capsys.readouterr().err
    assert examples[kinds.index("stub")][0] in seqsmith.report(run).read_text("utf-8").partition("Dropped: stub")[2]


def test_the_store_and_the_held_out_pairs_are_the_sound_and_the_mended_ones(prepare, junk, pairs, tmp_path):
    files = write_pairs(tmp_path, junk[0])
    dataset = prepare(files)
    texts = [tuple(dataset.vocab.decode(fields)) for fields in stored(dataset)] + [one.texts for one in dataset.valid]
    assert sorted(texts) == sorted(pairs[:400] + pairs[600:700]) and 20 <= len(dataset.valid) <= 30
    assert prepare(files, clean=False).audit["kept"] == 1000
    assert prepare(files, task="seq2seq").audit["dropped"] == {"repeat": 200}
    corpora = [{"train": files, "clean": False}, {"train": files}]
    assert [report["kept"] for report in prepare([], corpora=corpora).audit["corpora"]] == [1000, 500]


def test_a_swapped_copy_is_a_repeat_unless_the_corpus_has_both_directions(prepare, pairs, tmp_path):
    swapped = [pair[::-1] for pair in pairs]
    assert prepare(write_pairs(tmp_path, pairs + swapped[:50])).audit["dropped"] == {"repeat": 50}
    audit = prepare(write_pairs(tmp_path, pairs + swapped)).audit
    assert (audit["kept"], audit["mended"]) == (2000, 0)


def test_corrections_in_one_language_and_tagged_languages_are_left_alone(pairs):
    corrected = [(text if number % 2 else text.replace("e ", " ", 1), text) for number, (text, _) in enumerate(pairs)]
    assert not verdicts(corrected)
    assert Cleaner.learn([(f">>de<< {source}", target) for source, target in pairs]) is None


def test_names_and_codes_may_be_the_same_on_both_sides():
    same = ["New York", "=SUM(A1:B2)", "https://example.org/a", "1,000.5", "***", "Anna Schmidt", "Windows 10", "{0}"]
    untranslated = ["Open the file.", "Datei öffnen", "Print"]
    pairs = real_pairs("it-ende/train.en", "it-ende/train.de")[::4]
    found = verdicts([(text, text) for text in same + untranslated] + pairs)
    assert [found.get(index) for index in range(11)] == [None] * len(same) + ["untranslated"] * 3
    assert not verdicts([("filter", "Filter"), ("admin theme", "Admin-Theme"), *pairs]).keys() & {0, 1}


def test_converted_times_and_measures_are_no_noise():
    assert "misaligned" not in verdicts(real_pairs("ntrex/eng.txt.gz", "ntrex/deu.txt.gz")).values()


def test_the_same_sources_may_be_translated_into_several_languages(tmp_path):
    pairs = [pair for code in ("deu", "rus") for pair in real_pairs("ntrex/eng.txt.gz", f"ntrex/{code}.txt.gz")]
    assert seqsmith.clean(train=pairs, out=tmp_path / "kept.tsv")["kept"] > 0.98 * len(pairs)


@pytest.mark.parametrize(
    "files",
    [
        ("americasnlp/es-gn/train.es.gz", "americasnlp/es-gn/train.gn.gz"),
        ("ntrex/eng.txt.gz", "ntrex/zho-CN.txt.gz"),
        ("ntrex/eng.txt.gz", "ntrex/tha.txt.gz"),
    ],
)
def test_planted_noise_goes_in_languages_that_no_model_is_needed_for(files):
    pairs, draw = real_pairs(*files)[:5000], random.Random(0)
    foreign, noisy, kinds = list(read_lines(shared("ntrex/pol.txt.gz"))), [], []
    for number, (source, target) in enumerate(pairs):
        targets = {"copy": source, "stub": "OK", "foreign": draw.choice(foreign), "wrong": draw.choice(pairs)[1]}
        kinds.append([*targets, "wrong", *["sound"] * 15][number % 20])
        noisy.append((source, targets.get(kinds[-1], target)))
    total, gone = Counter(kinds), Counter(kinds[index] for index in verdicts(noisy))
    assert all(gone[kind] >= 0.95 * total[kind] for kind in ("copy", "stub", "foreign"))
    assert gone["sound"] <= 0.02 * total["sound"]
    if len(pairs) == 5000:  # NTREX's 800 pairs are too few for a lexicon that finds most wrong pairs.
        assert gone["wrong"] >= 0.8 * total["wrong"]


def test_numbers_that_differ_are_noise_only_where_they_are_common(pairs):
    def priced(every):
        return [(f"{a} {n},500", f"{b} {n}.{500 if n % every else 700}") for n, (a, b) in enumerate(pairs, 1)]

    assert not verdicts(priced(50))
    assert verdicts(priced(5)) == dict.fromkeys(range(4, 1000, 5), "misaligned")


def test_monolingual_repeats_are_counted_and_dropped_on_request(cli, prepare, pairs, tmp_path):
    text = write(tmp_path / "text", [source for source, _ in pairs[:50] + pairs[:20]] + ["", ""])
    assert "kept 20 that repeat an earlier one" in cli("inspect", "--task", "lm", "--train", text)[1]
    assert prepare(text, task="lm", clean=True).audit["dropped"] == {"repeat": 20, "empty": 2}
    assert cli("clean", "--task", "lm", "--train", text, "--out", tmp_path / "once.txt")[0] == 0
    assert list(read_lines(tmp_path / "once.txt")) == [source for source, _ in pairs[:50]]


def test_clean_keeps_documents_apart(tmp_path):
    lines = ["One line.", "", "Two", "lines.", "", "The end.", ""]
    seqsmith.clean(train=write(tmp_path / "text", lines), task="lm", unit="document", out=tmp_path / "a.txt")
    records = [{"text": text} for text in ("One line.", "Two\nlines.", "The end.")]
    seqsmith.clean(train=records, task="lm", out=tmp_path / "b.txt")
    assert list(read_lines(tmp_path / "a.txt")) == list(read_lines(tmp_path / "b.txt")) == lines


def test_clean_writes_each_form_and_overwrites_nothing(cli, junk, pairs, tmp_path):
    tabbed = pairs[900][0].replace(" ", "\t", 1), pairs[900][1]
    files = write_pairs(tmp_path, [*junk[0], tabbed])
    kept = [pair[::-1] if kind == "swapped" else pair for pair, kind in zip(*junk, strict=True) if kind[1] in "ow"]
    status, out, err = cli("clean", "--train", *files, "--out", tmp_path / "kept.tsv")
    assert (status, out) == (0, "") and "Read 1,001 and kept 501." in err
    assert list(read_lines(tmp_path / "kept.tsv")) == list(map("\t".join, [*kept, pairs[900]]))
    assert len(rows(tmp_path / "kept.dropped.jsonl")) == 600
    sides = [tmp_path / "new" / name for name in ("en.gz", "de.gz")]
    assert seqsmith.clean(train=files, out=sides)["mended"] == 100
    assert gzip.decompress(sides[1].read_bytes()).decode().split("\n")[:500] == [target for _, target in kept]
    seqsmith.clean(train=files, out=tmp_path / "all.jsonl")
    assert [(row["source"], row["target"]) for row in rows(tmp_path / "all.jsonl")] == [*kept, tabbed]
    before = set(tmp_path.iterdir())
    seqsmith.clean(train=files, out=sides)  # The same command again changes nothing, and so is allowed.
    edited = write(tmp_path / "kept.tsv", ["edited"])
    for out, message in (
        (files, "be overwritten"),
        (edited, "be overwritten"),
        (tmp_path / "kept.parquet", "can be written as a .tsv"),
    ):
        with pytest.raises(UserError, match=message):
            seqsmith.clean(train=files, out=out)
    with pytest.raises(UserError, match="must match line by line"):
        seqsmith.clean(train=[files[0], sides[1]], out=tmp_path / "never.tsv")
    assert set(tmp_path.iterdir()) == before and edited.read_bytes() == b"edited\n"


def test_a_run_from_before_cleaning_resumes_without_it(train, junk, tmp_path):
    class Stop(seqsmith.Callback):
        def on_save(self, run, checkpoint):
            raise KeyboardInterrupt

    chosen = {"train": write_pairs(tmp_path, junk[0], "junk"), "save_every": 3}
    unbroken = train("unbroken", **chosen, clean=False)
    with pytest.raises(KeyboardInterrupt):
        train(**chosen, clean=False, callbacks=[Stop()])
    saved = tmp_path / "run" / "checkpoints" / "step-3"
    for file in (saved / "config.yaml", tmp_path / "run" / "config.yaml"):
        file.write_text(file.read_text("utf-8").replace("clean: false\n", ""), "utf-8")
    manifest = json.loads((saved / "checkpoint.json").read_bytes())
    manifest["state"]["requested"].remove("clean")
    (saved / "checkpoint.json").write_text(json.dumps(manifest))
    write(saved / CHECKSUMS, [f"{sha256(file)}  {file.name}" for file in saved.iterdir() if file.name != CHECKSUMS])
    with pytest.raises(UserError, match="its --clean is False"):
        train(**chosen, clean=True)
    assert same_tensors(final_tensors(train(**chosen)), final_tensors(unbroken))
