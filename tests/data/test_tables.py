"""Pairs and texts in CSV, TSV, JSON, Parquet and Arrow, saved in the ways that people save them."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from helpers import write, write_pairs
from pyarrow import feather, parquet
from reading import faults, languages, read, records

from seqsmith.data.readers.formats import read_raw_records
from seqsmith.data.readers.glossaries import read_term_pairs
from seqsmith.utils import UserError

PAIRS = [
    ("Hello, world.", "Hallo, Welt."),
    ('She said "no".', 'Sie sagte "nein".'),
    ("One; two", "Eins; zwei"),
    ("The café is open.", "Das Café ist offen."),
    ("Thank you very much.", "Vielen Dank."),
]
SOURCES = [source for source, _ in PAIRS]
NUMBERED = [(number, *pair) for number, pair in enumerate(PAIRS)]
NESTED = [{"id": str(number), "translation": {"en": en, "de": de}} for number, en, de in NUMBERED]


def table(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **dialect).writerows(rows)
    return text.getvalue()


def plain(rows, delimiter="\t"):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def json_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def saved(folder, name, content):
    content = content.encode()
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


FORMS = {
    "commas.csv": table([("en", "de"), *PAIRS]),
    "headless.csv": table(PAIRS, lineterminator="\n"),
    "semicolons.CSV": "\ufeff" + table([("English", "Deutsch"), *PAIRS], ";"),
    "headless semicolons.csv": table(PAIRS, ";"),
    "bars.csv.gz": table([("SOURCE", "TARGET"), *PAIRS], "|", quoting=csv.QUOTE_ALL),
    "macintosh.csv": table([("en", "de"), *PAIRS], lineterminator="\r"),
    "tabs.csv": table([("src", "tgt"), *PAIRS], "\t"),
    "commas.tsv": table([("src", "tgt"), *PAIRS]),
    "hint.csv": "sep=;\n" + table([("en", "de"), *PAIRS], ";"),
    "spaced.csv": table([("en", "de"), *PAIRS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "pandas.csv": table([("", "en", "de"), *NUMBERED]),
    "pandas without names.csv": table([("", 0, 1), *NUMBERED]),
    "r.csv": table([("en", "de"), *NUMBERED], quoting=csv.QUOTE_ALL),
    "titled.csv": table([("My corpus", "", ""), ("", "", ""), ("No.", "Satz A", "Satz B"), *NUMBERED, ("", "", "")]),
    "dated.csv": table([("Exported", "May 2024"), (), ("source", "target"), *PAIRS]),
    "margins.csv": table([("", "en", "de", ""), *(("", *pair, "") for pair in PAIRS)]),
    "target first.csv": table([("target_text", "source_text"), *(pair[::-1] for pair in PAIRS)]),
    "notes.csv": table([("id", "en", "de", "Comment"), *((*row, f"Seen {row[0]} times") for row in NUMBERED)]),
    "no ending": table([("en", "de"), *PAIRS]),
    "spark.csv": table(PAIRS, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "pandas without index.csv": table([(0, 1), *PAIRS]),
    "numbered names.csv": table([("Column1", "Column2"), *PAIRS]),
    "long names.csv": table([("English sentences", "German Translation"), *PAIRS]),
    "remarks.csv": table([("Target text (German)", "Source text (English)"), *(pair[::-1] for pair in PAIRS)]),
    "chinese names.csv": table([("译文", "原文"), *(pair[::-1] for pair in PAIRS)]),
    "chinese languages.csv": table([("英文", "德语"), *PAIRS]),
    "hosts.tsv": plain((f"{'abcde'[n]}-shop.co.jp", 0.7, en, de) for n, en, de in NUMBERED),
    "missing.jsonl": json_lines({"src": en, "tgt": de} for en, de in [*PAIRS, ("Alone", float("nan"))]),
    "plain.tsv": plain(PAIRS),
    "plain.txt": plain([("Export",), (), ("source", "target", ""), ("en", "de"), *PAIRS]),
    "fast_align": plain(PAIRS, " ||| "),
    "spreadsheet.tsv": table(PAIRS, "\t"),
    "all quoted.tsv": table(PAIRS, "\t", quoting=csv.QUOTE_ALL),
    "broken cell.tsv": table([(source.replace(" is ", " is\r\n"), target) for source, target in PAIRS], "\t"),
    "tatoeba.tsv": plain((number, en, 90 + number, de) for number, en, de in NUMBERED),
    "with codes.tsv": plain((number, "eng", en, "deu", de) for number, en, de in NUMBERED),
    "anki.txt": plain((en, de, f"CC-BY 2.0 (France) Attribution: #{number}") for number, en, de in NUMBERED),
    "crawl.tsv": plain((f"http://a.org/{n}", f"https://a.org/de/{n}", en, de, 0.9) for n, en, de in NUMBERED),
    "nested.jsonl": json_lines(NESTED),
    "array.JSON": json.dumps(NESTED, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": NESTED}),
    "by key.json": json.dumps({f"k{number}": {"EN": en, "DE": de} for number, en, de in NUMBERED}),
    "pandas.json": json.dumps({"en": dict(enumerate(SOURCES)), "de": {number: de for number, _, de in NUMBERED}}),
    "columns.json": json.dumps({"source": SOURCES, "target": [de for _, de in PAIRS]}),
    "lists.json": json.dumps(PAIRS),
    "lists.jsonl": json_lines(PAIRS),
    "provenance.jsonl": json_lines({"source": "web", "translation": de, "text": en} for en, de in PAIRS),
    "sentences.jsonl": json_lines({"source": en.split(), "targets": [de]} for en, de in PAIRS),
    "shard-00001": json_lines(NESTED),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(tmp_path, name):
    path = saved(tmp_path, name, FORMS[name])
    assert read(path) == PAIRS
    assert faults(path).keys() <= {"header", "empty"}


def test_forms_give_the_same_store_through_the_command(cli, tmp_path):
    def audit(name):
        status, out, err = cli("inspect", "--json", "--train", saved(tmp_path, name, FORMS[name]))
        assert status == 0, err
        return [json.loads(out)[key] for key in ("kept", "lengths", "examples")]

    assert audit("plain.tsv")[0] == len(PAIRS)
    assert audit("plain.tsv") == audit("titled.csv") == audit("semicolons.CSV") == audit("wrapped.json")


def test_pairs_above_a_row_that_looks_like_a_header_are_no_titles(tmp_path):
    pairs = [*PAIRS[:2], ("Question", "Answer"), *PAIRS[2:]]
    assert read(saved(tmp_path, "a.tsv", plain([*pairs[:2], (), *pairs[2:]]))) == pairs


def test_a_tab_in_a_line_with_bars_is_text(tmp_path):
    pairs = [("One\ttwo", "Eins zwei"), *PAIRS]
    assert read(saved(tmp_path, "aligned", plain(pairs, " ||| "))) == pairs


def test_plain_lines_are_text_whatever_they_look_like(tmp_path):
    lines = ['"Go," he said.', "Well, well, well.", *SOURCES, "Yes.", "No."]
    assert read(write(tmp_path / "en.csv", lines), write(tmp_path / "de.csv", lines)) == [(one, one) for one in lines]
    spoken = [(f"Anna:\t{en}", f"Anna:\t{de}") for en, de in PAIRS]
    assert read(*write_pairs(tmp_path, spoken)) == spoken
    for first in ("WEBVTT is a format.", "[Script Info] is a section.", "Yes,English"):
        assert read(write(tmp_path / "text", [first, *SOURCES]), task="lm") == [(one,) for one in (first, *SOURCES)]


def test_instructions_are_not_left_out_silently(tmp_path):
    rows = [{"instruction": en, "input": "", "output": de} for en, de in PAIRS]
    with pytest.raises(UserError, match="--columns"):
        read(saved(tmp_path, "a.json", json.dumps(rows)), task="seq2seq")
    rows = [{"instruction": "Translate.", "input": en, "output": de} for en, de in PAIRS]
    assert read(saved(tmp_path, "b.json", json.dumps(rows))) == PAIRS


def test_a_saved_hugging_face_data_set(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(train=datasets.Dataset.from_list(NESTED)).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved")["train"].map(lambda row: row)  # This leaves a cache beside the data.
    assert read(tmp_path / "saved" / "train") == PAIRS
    with pytest.raises(UserError, match="holds the splits"):
        read(tmp_path / "saved")
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"
    with pytest.raises(UserError, match="git lfs pull"):
        read(saved(tmp_path, "a.parquet", pointer))


def write_stream(data, path):
    with pa.ipc.new_stream(str(path), data.schema) as writer:
        writer.write_table(data, max_chunksize=2)


@pytest.mark.parametrize("save", [parquet.write_table, feather.write_feather, write_stream])
def test_parquet_and_arrow(tmp_path, save):
    path = tmp_path / "no ending"
    save(pa.Table.from_pylist([*NESTED, {"id": "9", "translation": {"en": "Alone", "de": None}}]), path)
    assert read(path) == PAIRS and faults(path) == {"empty": [6]} and languages(path) == ["en", "de"]
    assert read(path, columns=["translation.de", "en"]) == [pair[::-1] for pair in PAIRS]
    assert read(path, task="lm", languages="de") == [(de,) for _, de in PAIRS]
    assert next(read_raw_records(path)) == (1, NESTED[0])
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="no ending is damaged"):
        read(path)


def test_a_parquet_map_of_languages(tmp_path):
    column = pa.array([[("en", en), ("de", de)] for en, de in PAIRS], pa.map_(pa.string(), pa.string()))
    parquet.write_table(pa.table({"translation": column}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == PAIRS


def test_columns_that_are_not_plain_to_see_are_shown_and_can_be_chosen(tmp_path):
    rows = [(en, de, f"Une phrase, la {number}e.") for number, en, de in NUMBERED]
    path = saved(tmp_path, "a.tsv", plain(rows))
    with pytest.raises(UserError, match=r"(?s)1\. 'Hello, world\.'.*3\. 'Une phrase.*--columns"):
        read(path)
    assert read(path, columns=[3, 1]) == [(fr, en) for en, _, fr in rows]
    for columns, message in (([1, 4], "None of them are called 4"), ([1], "must name the source's and the target's")):
        with pytest.raises(UserError, match=message):
            read(path, columns=columns)
    path = saved(tmp_path, "b.csv", table([("Alpha", "Beta", "Gamma"), *rows]))
    assert read(path, columns=["alpha", "Beta"]) == PAIRS
    with pytest.raises(UserError, match="--columns"):  # A key and a text are no pair.
        read(saved(tmp_path, "c.tsv", plain(enumerate(SOURCES))))


@pytest.mark.parametrize("codes", [("en", "de"), ("EN-us", "de_DE"), ("eng", "ger"), ("eng_Latn", "German")])
def test_languages_choose_columns_however_they_are_written(tmp_path, codes):
    path = saved(tmp_path, "a.csv", table([("de-DE", "Français", "eng"), *((de, f"le {en}", en) for en, de in PAIRS)]))
    assert read(path, languages=codes) == PAIRS
    with pytest.raises(UserError, match="They lack the languages en and es"):
        read(path, languages=["en", "es"])


@pytest.mark.parametrize("header", ["en\tyor", "english\tyoruba", "English\tYorùbá", "en\tbbj", "english\tghomala"])
def test_a_header_of_languages_is_dropped_and_counted(tmp_path, header):
    path = saved(tmp_path, "a.tsv", f"{header}\n{plain(PAIRS)}")
    assert read(path) == PAIRS and faults(path) == {"header": [1]}


@pytest.mark.parametrize(
    "pair", ["no\tnon", "Source\tQuelle", "English\tEnglisch", "German\tDeutsch", "Text\tText", "yes\tja", "man\tMann"]
)
def test_a_short_first_pair_is_no_header(tmp_path, pair):
    assert len(read(saved(tmp_path, "a.tsv", f"{pair}\n{plain(PAIRS)}"))) == 1 + len(PAIRS)


@pytest.mark.parametrize(
    "dialogue",
    [
        [('"Who is it?"', '"Wer da?"'), ('"Me, of course."', '"Ich, natürlich."')],
        [('"Yes.""No."', '"Ja.""Nein."')],
        [('"Yes." "No."', '"Ja." "Nein."'), ('"Go," he said.', '"Geh", sagte er.')],
        [('"Wait here', "Warte hier"), ("for me", "auf mich"), ('now."', "jetzt.")],
    ],
)
def test_dialogue_in_a_plain_tsv_keeps_its_quotes(tmp_path, dialogue):
    rows = [PAIRS[0], *dialogue, *PAIRS[2:]]
    assert read(saved(tmp_path, "a.tsv", plain(rows))) == rows


def test_quoting_is_found_far_into_a_file_and_can_be_stated(tmp_path):
    path = saved(tmp_path, "a.tsv", plain([("a" * 500, "b" * 500)] * 1200) + table(PAIRS, "\t"))
    assert read(path)[-5:] == PAIRS
    assert read(path, quoted=False)[-4][0] == '"She said ""no""."'
    excel = saved(tmp_path, "b.tsv", '"Hello, world."\t"Hallo, Welt."\n' + plain(PAIRS[2:]))
    assert read(excel) == [PAIRS[0], *PAIRS[2:]]


def test_with_quoted_the_first_row_is_a_header_and_a_stray_quote_swallows_nothing(tmp_path):
    path = write(tmp_path / "pairs", ["Export", "", "x\ty", '"a ""b""', 'c"\t"d', 'e"', "f\tg"])
    assert read(path, quoted=True) == [('a "b" c', "d e"), ("f", "g")]
    assert faults(path, quoted=True) == {"header": [1, 3], "empty": [2]}
    for last in ('say "d"\te', "d\te", "d" * 1_000_000 + '"\te'):
        with pytest.raises(UserError, match="line 2: a quote opens a cell"):
            read(write(path, ["x\ty", '"a\tb', last]), quoted=True)
    assert csv.field_size_limit() == 131072


def test_rows_that_cannot_be_read_are_placed(tmp_path):
    path = saved(
        tmp_path, "a.csv", table([("en", "de"), *PAIRS, ("a",), ("a", "b", "c"), ("", "b"), ("a" * 10**6, "b")])
    )
    assert faults(path) == {"header": [1], "columns": [7, 8], "empty": [9], "too_long": [10]}
    odd = [{"en": "a"}, {"en": "a", "de": None}, {"en": "\ud83d", "de": "b"}, {"en": "a" * 10**6, "de": "b"}, 7]
    path = saved(tmp_path, "a.jsonl", json_lines([{"en": en, "de": de} for en, de in PAIRS] + odd))
    assert faults(path) == {"no_text": [6, 10], "empty": [7], "bad_unicode": [8], "too_long": [9]}
    with pytest.raises(UserError, match="limit of 1,000 columns"):
        read(saved(tmp_path, "wide.csv", "a," * 100_000))


def test_a_long_tsv_is_read_alike_with_and_without_odd_rows(tmp_path):
    rows = [(f"Sentence {number} " + "a" * 200, f"Satz {number}") for number in range(8000)]
    path = saved(tmp_path, "a.tsv", plain([("en", "de"), *rows[:4000], ("odd",), *rows[4000:], ("", "leer")]))
    assert read(path) == rows and faults(path) == {"header": [1], "columns": [4002], "empty": [8003]}


def test_several_targets_are_several_pairs_of_one_line(tmp_path):
    expected = [(1, ("A b. C d.", "x y")), (1, ("A b. C d.", "z"))]
    path = saved(tmp_path, "a.jsonl", json_lines([{"source": ["A b.", "C d."], "targets": ["x y", "z"]}] * 2))
    assert [record[:2] for record in records(path)][:2] == expected
    assert read(saved(tmp_path, "a.csv", "source,ref1,ref2\na,b,c\nd,e,\n")) == [("a", "b"), ("a", "c"), ("d", "e")]


@pytest.mark.parametrize("name", ["nested.jsonl", "commas.csv", "plain.tsv", "shard-00001", "anki.txt"])
def test_two_files_of_equal_length_are_read_by_their_format(tmp_path, name):
    (tmp_path / "all").mkdir()
    files = [saved(tmp_path / "all", f"{number}{name}", FORMS[name]) for number in (1, 2)]
    assert read(*files) == read(tmp_path / "all") == read(tmp_path / "all" / f"*{name}") == PAIRS * 2


def test_two_structured_files_with_one_text_each_are_the_two_sides(tmp_path):
    sides = list(zip(*PAIRS, strict=True))
    for name, form in [
        ("jsonl", lambda texts: json_lines({"id": number, "text": text} for number, text in enumerate(texts))),
        ("csv", lambda texts: table([("id", "sentence"), *enumerate(texts)])),
        ("txt", lambda texts: plain(enumerate(texts))),
    ]:
        assert read(*(saved(tmp_path, f"{side}.{name}", form(sides[side])) for side in (0, 1))) == PAIRS


def test_a_side_may_look_like_json_and_raw_reads_anything_as_lines(tmp_path):
    parses = [json.dumps({"intent": text}) for text in SOURCES]
    files = write(tmp_path / "a.src", SOURCES), write(tmp_path / "a.tgt", parses)
    assert read(*files) == list(zip(SOURCES, parses, strict=True))
    assert read(files[1], task="lm", raw=True) == [(parse,) for parse in parses]
    assert read(write(tmp_path / "a.csv", ["en\tde", '"a ""b"""\tc']), raw=True) == [("en", "de"), ('"a ""b"""', "c")]


MONOLINGUAL = {
    "a.csv": table([("id", "text", "url"), *((number, en, f"http://a.org/{number}") for number, en, _ in NUMBERED)]),
    "headless.csv": table(enumerate(SOURCES)),
    "one column.csv": table([("text",), *zip(SOURCES)]),
    "unquoted.csv": plain([("sentence",), *zip(SOURCES)]),
    "leipzig.txt": plain(enumerate(SOURCES, 1)),
    "c4.json.00001": json_lines({"text": text, "url": "http://a.org"} for text in SOURCES),
    "dump": json_lines({"Text": text} for text in SOURCES),
}


@pytest.mark.parametrize("name", MONOLINGUAL)
def test_a_language_model_gets_the_text_alone(tmp_path, name):
    assert read(saved(tmp_path, name, MONOLINGUAL[name]), task="lm") == list(zip(SOURCES))


def test_a_language_model_is_not_given_a_guess(tmp_path):
    path = saved(tmp_path, "a.csv", FORMS["commas.csv"])
    with pytest.raises(UserError, match="which column holds the text"):
        read(path, task="lm")
    assert read(path, task="lm", columns="en") == read(path, task="lm", text_key="en") == list(zip(SOURCES))
    assert read(saved(tmp_path, "a.jsonl", FORMS["nested.jsonl"]), task="lm", text_key="translation.en") == list(
        zip(SOURCES)
    )
    documents = saved(tmp_path, "b.csv", table([("id", "text"), (1, "One. \r\n  Two.")]))
    assert read(documents, task="lm") == [("One.\n  Two.",)]
    assert read(documents, task="lm", unit="line") == [("One.",), ("Two.",)]


def test_a_run_of_format_version_1_keeps_its_rules(tmp_path):
    path = write(tmp_path / "a.csv", ["en\tyor", '"a ""b"""\tc', "d\te\tf"])
    assert read(path, version=1) == [("en", "yor"), ('"a ""b"""', "c")]
    path = write(tmp_path / "a.tsv", ["Export", "source\ttarget", "en\tde", '"a ', 'b"\tc', '"d" e\tf'])
    assert read(path, version=1, quoted=True) == [("a  b", "c")]
    path = saved(tmp_path, "c4.json.00001", MONOLINGUAL["c4.json.00001"])
    assert read(path, version=1, task="lm") == list(zip(MONOLINGUAL["c4.json.00001"].splitlines()))


def test_glossaries_and_raw_records(tmp_path):
    terms = [(2, "dog", "Hund"), (3, "ice cream", "Eis")]
    path = saved(tmp_path, "terms.csv", "de;en;note\nHund;dog;an animal\nEis;ice cream;\n")
    assert list(read_term_pairs(path, languages=["en", "de"])) == terms
    assert next(read_raw_records(path)) == (2, {"de": "Hund", "en": "dog", "note": "an animal"})
    mapping = saved(tmp_path, "terms.json", '{"cat": "Katze", "dog": "Hund", "ice cream": "Eis"}')
    assert list(read_term_pairs(mapping))[1:] == terms
    with pytest.raises(UserError, match="line 2: expected a term and its translation"):
        list(read_term_pairs(write(tmp_path / "terms.txt", ["dog\tHund", "cat"])))


def test_numbers_are_sources_unless_they_only_count_the_rows(prepare, tmp_path):
    spelt = {"12": "twelve apples", "3": "three pears", "40": "forty plums", "7": "seven figs"}
    assert prepare(write(tmp_path / "spelt.tsv", map("\t".join, spelt.items()))).audit["kept"] == 4
    with pytest.raises(UserError, match="Say which two columns"):
        prepare(write(tmp_path / "counted.tsv", [f"{row}\t{text}" for row, text in enumerate(spelt.values(), 8)]))
