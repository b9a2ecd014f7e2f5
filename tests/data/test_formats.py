"""Translation memories, catalogues, test sets and subtitles, and the files that have no reader."""

import gzip
import re
import zipfile

import pytest
from helpers import shared, write
from reading import faults, languages, read, records

from seqsmith.data.readers import po, xml
from seqsmith.utils import UserError

SAMPLES = {  # the files, their languages, their number of pairs, and how the first begins
    "en-ca.tmx": ("en ca", 259, "<b>%{target_username}</b> is now an", "<b>%{target_username}</b> és ara"),
    "utf16-inline.tmx": ("en fr", 7, "The big <b>black</b> <u>cat</u>", "Le gros <u>chat</u> <b>noir</b>"),
    "en-xx.xlf": ("", 3, "foo", "bar"),
    "xliff2.xlf": ("", 1, '<sc id="1" isolated="yes"/>High Altitude', '<sc id="1" isolated="yes"/>Oiseaux'),
    "mafand.json": ("en yo", 300, "--- President Buhari", "--- Àà"),
    "mafand.tsv": ("en yo", 300, "--- President Buhari", "--- Àà"),
    "tatoeba.tsv": ("", 300, "When I woke up", "Nuair a dhúisigh"),
    "mteval-src.xml mteval-ref.xml": ("fr en", 112, "La pénurie de neige", "Lack of snow"),
    "wmt.xml.gz": ("en ha", 1000, "Jeetendra, Shobha", "Jeetandra, Shobha"),
}


def sample(name):
    return shared(f"formats/corpora/{name}")


@pytest.mark.parametrize("names", SAMPLES)
def test_every_published_sample_gives_its_pairs(names):
    files, (codes, count, *beginnings) = list(map(sample, names.split())), SAMPLES[names]
    pairs = read(*files)
    assert len(pairs) == count and languages(*files) == codes.split()
    assert all(text.startswith(beginning) for text, beginning in zip(pairs[0], beginnings, strict=True))
    assert not any(re.search(r"\n|</?(seg|p|mrk|bpt)\b|&(quot|apos);", text) for pair in pairs for text in pair)


def test_the_samples_agree_with_each_other():
    assert read(sample("mafand.tsv")) == read(sample("mafand.json"))
    segments = sum(file.read_text("utf-8").count('<mrk mtype="seg"') for file in sample("sap").iterdir())
    pairs = read(sample("sap"))
    assert len(pairs) == segments / 2 and pairs[0] == ("Origin of Assets", "资产来源")
    assert "可以从此卡导航至<uicontrol>资产余额</uicontrol>应用。" in dict(pairs).values()
    assert read(sample("subtitles.srt"), task="lm")[1] == ("CE FILM RELATE DES ÉVÉNEMENTS QUI ONT EXISTÉ.",)
    published = (shared(f"po/git.{side}").read_text("utf-8").splitlines() for side in ("en", "de"))
    spaced = {tuple(" ".join(text.split()) for text in pair) for pair in read(shared("po/git.de.po"))}
    assert set(zip(*published, strict=True)) <= spaced


def tmx(*units, doctype=""):
    body = "\n".join(
        "<tu>" + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items()) + "</tu>"
        for unit in units
    )
    return f'<?xml version="1.0"?>{doctype}<tmx version="1.4"><header srclang="en-US"/><body>{body}</body></tmx>'


def test_the_header_names_the_source_in_any_form(tmp_path):
    assert read(write(tmp_path / "a.tmx", [tmx({"de": "Hund", "en": "dog"})])) == [("dog", "Hund")]


def test_a_reviewers_deletions_are_not_read(tmp_path):
    target = 'Ein <mrk mtype="x-sdl-deleted">blauer</mrk><mrk mtype="x-sdl-added">roter</mrk> Hund'
    unit = f"<trans-unit><source>A red dog</source><target>{target}</target></trans-unit>"
    assert read(write(tmp_path / "a.sdlxliff", [f"<xliff>{unit}</xliff>"])) == [("A red dog", "Ein roter Hund")]


def test_a_template_is_refused_for_lack_of_translations(prepare, tmp_path):
    with pytest.raises(UserError, match="without a finished translation"):
        prepare(write(tmp_path / "a.pot", ['msgid "A dog runs."', 'msgstr ""']))


def test_a_folder_of_catalogues(tmp_path):
    def catalogue(name, language, *entries):
        write(folder / name, ['msgid ""', f'msgstr "Language: {language}\\n"', "", *entries])

    (folder := tmp_path / "locale").mkdir()
    catalogue("a.po", "sr@latin", 'msgid "dog"', 'msgstr "pas"')
    catalogue("empty.po", "sr@latin")
    assert read(folder, languages=["en", "sr"]) == [("dog", "pas")]


def test_files_with_different_target_languages_are_not_mixed_silently(prepare, tmp_path):
    files = [write(tmp_path / f"{code}.tmx", [tmx({"en": "dog", code: "hund"})]) for code in ("da", "sv")]
    with pytest.raises(UserError, match="different languages: en to da, en to sv"):
        prepare(files)


def test_a_tmx_of_three_languages(tmp_path):
    path = tmp_path / "memory"
    units = {"de": "Hund", "en-US": "dog", "fr": "chien"}, {"EN-us": "cat", "fr": "chat"}
    path.write_bytes(tmx(*units).encode("utf-16"))
    with pytest.raises(UserError, match=r"has text in en, de, fr\. Choose the source's and the target's with --lang"):
        read(path)
    assert read(path, languages=["fra", "en"]) == [("chien", "dog"), ("chat", "cat")]
    assert read(path, languages=["en", "de"]) == [("dog", "Hund")]
    assert faults(path, languages=["en", "de"]) == {"unfinished": [2]}
    assert read(path, task="lm", languages="fr") == [("chien",), ("chat",)]
    with pytest.raises(UserError, match="none in en with es"):
        read(path, languages=["en", "es"])


def test_inline_tags_survive_as_tags(tmp_path):
    text = r'<bpt i="1">{\b </bpt>a<ept i="1">}</ept> <ph>%s</ph><!-- c --> <hi x="2">b<ph x="3"/></hi> &lt; c'
    expected = '<bpt i="1"/>a<ept i="1"/> %s <hi x="2">b<ph x="3"/></hi> < c'
    assert read(write(tmp_path / "a.tmx", [tmx({"en": text, "de": "x"})])) == [(expected, "x")]


def test_xml_loads_no_dtd_and_expands_no_entity(tmp_path):
    secret, dtd = write(tmp_path / "secret", ["SECRET"]), write(tmp_path / "a.dtd", ["broken, if it were loaded"])
    doctype = f'<!DOCTYPE tmx SYSTEM "{dtd.as_uri()}" [<!ENTITY file SYSTEM "{secret.as_uri()}"><!ENTITY own "long">]>'
    path = write(tmp_path / "a.tmx", [tmx({"en": "a &file; b", "de": "&own; &amp; &#228;"}, doctype=doctype)])
    assert read(path) == [("a &file; b", "&own; & ä")]


def test_xml_that_is_broken_or_past_a_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(xml, "MAX_UNIT_BYTES", 100_000)
    doubling = "".join(f'<!ENTITY e{n + 1} "&e{n};&e{n};">' for n in range(35))
    unit = {"en": "a", "de": "b"}
    for content, message in [
        (tmx(unit, {"en": "a & b"}), "line 2: broken XML"),
        (tmx(unit)[:-10], "broken XML"),
        (tmx({"en": "<hi>" * 300}), "broken XML"),
        (tmx({"en": "&e35;", "de": "b"}, doctype=f'<!DOCTYPE tmx [<!ENTITY e0 "a">{doubling}]>'), "broken XML"),
        (tmx({"en": "<ph/>" * 100_000}), "a translation unit, with what precedes it, must be under"),
    ]:
        with pytest.raises(UserError, match=message):
            read(write(tmp_path / "a.tmx", [content]))
    (tmp_path / "a.tmx.gz").write_bytes(gzip.compress(tmx(unit).encode())[:-20])
    with pytest.raises(UserError, match=r"a\.tmx\.gz is damaged or cut short"):
        read(tmp_path / "a.tmx.gz")


def test_xml_is_dropped_from_memory_as_it_is_read(tmp_path):
    path = write(tmp_path / "a.tmx", [tmx(*[{"en": "a" * 100, "de": "b"}] * 3000)])
    assert max(len(unit.getparent()) for unit in xml._elements(path, "tu")) < 500


def test_both_versions_of_xliff(tmp_path):
    first = """<xliff version="1.2"><file source-language="en-GB" target-language="de"><body>
        <trans-unit><source>A <g id="1">big</g> dog.<x id="2"/></source><target>Ein <g id="1">großer</g>
          Hund.<x id="2"/></target><alt-trans><source>No</source><target>Nein</target></alt-trans></trans-unit>
        <trans-unit><source>One. Two.</source>
          <seg-source><mrk mtype="seg" mid="1">One.</mrk> <mrk mtype="seg" mid="2">Two.</mrk></seg-source>
          <target><mrk mtype="seg" mid="2">Zwei.</mrk> <mrk mtype="seg" mid="1">Eins.</mrk></target></trans-unit>
        <trans-unit><source>Later</source><target state="needs-translation">Later</target></trans-unit>
        <group translate="no"><trans-unit><source>Acme</source><target>Acme</target></trans-unit></group>
        </body></file></xliff>"""
    second = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en" trgLang="de">
        <file><unit>
        <segment><source>A <pc id="1">dog</pc><ph id="2"/></source><target>Ein <pc id="1">Hund</pc><ph id="2"/></target>
        </segment><ignorable><source> </source></ignorable>
        <segment><source><mrk id="m" type="term">Two</mrk>.</source><target>Zwei<cp hex="002E"/></target></segment>
        </unit></file></xliff>"""
    first, second = write(tmp_path / "1.xlf", [first]), write(tmp_path / "2.xml", [second])
    tagged = ('A <g id="1">big</g> dog.<x id="2"/>', 'Ein <g id="1">großer</g> Hund.<x id="2"/>')
    assert read(first) == [tagged, ("One.", "Eins."), ("Two.", "Zwei.")] and faults(first) == {"unfinished": [7]}
    tagged = ('A <pc id="1">dog</pc><ph id="2"/>', 'Ein <pc id="1">Hund</pc><ph id="2"/>')
    assert read(second) == [tagged, ("Two.", "Zwei.")]
    assert read(first, second, languages=["de", "en"])[-1] == ("Zwei.", "Two.")


CATALOGUE = """# A comment
msgid ""
msgstr ""
"Language: pl\\n"
"Content-Type: text/plain; charset=ISO-8859-2\\n"
"Plural-Forms: nplurals=3; plural=(n==1 ? 0 : n%10>=2 && n%10<=4 ? 1 : 2);\\n"

msgctxt "menu"
msgid "Open \\"%s\\"\\n"
"now\f"
msgstr "Otwórz \\"%s\\""

#, fuzzy
msgid "Close"
msgstr "Zamknij"

msgid "%d file"
msgid_plural "%d files"
msgstr[0] "%d plik"
msgstr[1] "%d pliki"
msgstr[2] "%d plików"

msgid "Quit"
msgstr ""

#~ msgid "Old"
#~ msgstr "Stary"
"""


@pytest.mark.parametrize("chunk", [po.CHUNK, 30])
def test_po_with_plurals_and_fuzzy_entries(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(po, "CHUNK", chunk)
    files = [tmp_path / "a.po", tmp_path / "b.po"]
    files[0].write_bytes(CATALOGUE.encode("iso-8859-2"))
    files[1].write_bytes(CATALOGUE.replace("\n", "\r\n").encode("iso-8859-2"))
    pairs = [('Open "%s" now', 'Otwórz "%s"'), ("%d file", "%d plik"), ("%d files", "%d plików")]
    assert read(*files) == pairs * 2 and faults(files[0]) == {"unfinished": [13, 23]}
    assert read(files[0], languages=["pl", "en"]) == [pair[::-1] for pair in pairs]
    assert read(files[0], task="lm", languages="pl") == [(target,) for _, target in pairs]
    with pytest.raises(UserError, match="none in en with de"):
        read(files[0], languages=["en", "de"])
    files[0].write_bytes(CATALOGUE.replace('msgid "Quit"', "oops").encode("iso-8859-2"))
    with pytest.raises(UserError, match="line 23: this is not valid PO"):
        read(files[0])


def test_a_side_named_for_its_language_is_plain_text(tmp_path):
    assert read(write(tmp_path / "a.doc", ["# one"]), write(tmp_path / "a.po", ["{jeden}"])) == [("# one", "{jeden}")]


def sgml(role, *documents):
    lines = [f'<{role} setid="x" srclang="en" trglang="de">']
    for name, *texts in documents:
        segments = (f"<seg id={number}> {text} </seg>" for number, text in enumerate(texts, 1))
        lines += [f'<DOC docid="{name}">', "<p>", *segments, "</p>", "</DOC>"]
    return [*lines, f"</{role}>"]


def test_sgml_sides_are_matched_by_their_ids(tmp_path):
    sources = sgml("srcset", ("a", "R&D < 5", "x &amp;\ny"), ("b", "c"))
    references = sgml("refset", ("b", "C"), ("a", "F&E", "X"), ("b", "CC"))
    files = write(tmp_path / "src.sgm", sources), write(tmp_path / "ref.de", references)
    pairs = [("R&D < 5", "F&E"), ("x & y", "X"), ("c", "C"), ("c", "CC")]
    assert read(*files) == read(write(tmp_path / "both.xml", ["<mteval>", *sources, *references])) == pairs
    assert [record.line for record in records(*files)] == [4, 5, 11, 11] and languages(*files) == ["en", "de"]
    assert read(files[0], write(tmp_path / "plain", ["F&E", "X", "C"])) == pairs[:3]
    assert read(files[0], task="lm") == [("R&D < 5",), ("x & y",), ("c",)]
    with pytest.raises(UserError, match="holds only one side"):
        read(files[0])
    for lines, message in [
        (sgml("refset", ("a", "F&E", "X")), "line 11: segment 1 of the document 'b' is not in"),
        (sgml("refset", ("a", "1", "2", "3"), ("b", "C")), "has 1 segments that"),
        ([*references[:3], "<seg id=1> cut"], "line 4: a segment must end"),
    ]:
        with pytest.raises(UserError, match=message):
            read(files[0], write(files[1], lines))


SUBTITLES = {
    "a.srt": "1\n00:00:01,000 --> 00:00:02,000\n{\\an8}<i>One &</i>\ntwo\n\n2\n00:00:03,000 --> 00:00:04,000\nIn\n1984",
    "tight": "1\n00:00:01,000 --> 00:00:02,000\nOne & two\n2\n00:00:03,000 --> 00:00:04,000\nIn 1984\n",
    "a.vtt": "WEBVTT\n\n00:01.000 --> 00:02.000 align:start\n<v Bo>One &amp; two\n\nNOTE no\n\nname\n"
    "00:03.000 --> 00:04.000\nIn <00:03.500>1984\n",
    "a.ass": "[Script Info]\nTitle: no\n\n[Events]\n"
    "Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\i1}One &\\Ntwo\n"
    "Comment: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,no\nDialogue: 0,0:00:03.00,0:00:04.00,Default,,0,0,0,,In 1984\n",
}


@pytest.mark.parametrize("name", SUBTITLES)
def test_subtitles_are_monolingual_text(tmp_path, name):
    path = write(tmp_path / name, [SUBTITLES[name].replace("\n", "\r\n")])
    assert read(path, task="lm") == [("One & two",), ("In 1984",)]
    assert read(path, task="lm", unit="document") == [("One & two\nIn 1984",)]
    with pytest.raises(UserError, match="holds subtitles"):
        read(path, write(tmp_path / "other", ["a", "b"]))


@pytest.mark.parametrize("task", ["translation", "lm"])
def test_a_file_that_has_no_reader_is_named_for_what_it_is(tmp_path, task):
    for name in ("a.xlsx", "a.DOCX", "a.zip", "zip.csv"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("a", "b")
    write(tmp_path / "report", ["%PDF-1.7"])
    write(tmp_path / "page.txt", ["<!DOCTYPE html>", "<p>Hi</p>"])
    write(tmp_path / "strings.xml", ["<resources/>"])
    for name, message in [
        ("a.xlsx", r"\(XLSX\) is a spreadsheet or an office document\. Save it as CSV"),
        ("a.DOCX", r"\(DOCX\) is a spreadsheet or an office document"),
        ("a.zip", "is an archive"),
        ("zip.csv", "is an archive"),
        ("report", "is a PDF"),
        ("page.txt", "is an HTML page.*--raw"),
        ("strings.xml", "is XML, but not TMX"),
    ]:
        with pytest.raises(UserError, match=message):
            read(tmp_path / name, task=task)
