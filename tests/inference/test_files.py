"""Whole files. The model's stand-in writes each word in capitals, so that it is plain to see what was translated."""

import gzip
import re
import shutil
import subprocess

import polib
import pytest
from helpers import shared
from lxml import etree

from seqsmith.config import updated
from seqsmith.inference.model import TrainedModel
from seqsmith.text.markup import find_markup
from seqsmith.utils import UserError


def shouted(text):
    kept = {place for span in find_markup(text) for place in range(span.start, span.end)}
    return "".join(letter if place in kept else letter.upper() for place, letter in enumerate(text))


@pytest.fixture
def shouter(copier):
    def translate(lines, **_):
        copier.seen += lines
        return list(map(shouted, lines))

    copier.translate = translate
    return copier


@pytest.fixture
def translated(shouter, tmp_path):
    def translate(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        output = shouter.translate_file(tmp_path / name, tmp_path / f"out.{name}", **settings).read_bytes()
        return output if isinstance(content, bytes) else output.decode()

    return translate


def check_catalogue(path):
    if not shutil.which("msgfmt"):
        pytest.skip("needs gettext's msgfmt")
    done = subprocess.run(
        ["msgfmt", "--check", "--use-fuzzy", "-o", path.with_suffix(".mo"), path], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


HEADER = r"""msgid ""
msgstr ""
"Language: ru\n"
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=3; plural=n%10==1 && n%100!=11 ? 0 : n%10>=2 && n%10<=4 ? 1 : 2;\n"
"""
# In these samples, `{{old|new}}` marks what the translation changes.
PO = r"""
#: main.c:1
{{|#, fuzzy
}}#| msgid "older"
msgctxt "menu"
msgid "open \"it\"\a"
msgstr "{{|OPEN \"IT\"\a}}"

#, {{|fuzzy, }}c-format
msgid ""
"\n"
"  %s runs\n"
msgstr ""{{|
"\n"
"  %s RUNS\n"}}

msgid "done"
msgstr "готово"

#, fuzzy
msgid "guessed"
msgstr "угадано"

#, read-only
msgid "locked"
msgstr ""

#, {{|fuzzy, }}c-format
msgid "%d file"
msgid_plural "%d files"
msgstr[0] "{{|%d FILE}}"
msgstr[1] "%d файла"{{|
msgstr[2] "%d FILES"}}{{
msgstr[2] ""|}}

#, fuzzy
#~ msgid "gone"
#~ msgstr "нет"

#, {{|fuzzy, }}c-format
msgid "one cat"
msgid_plural "%d cats"
msgstr[0] "{{|%d CATS}}"
msgstr[1] "{{|%d CATS}}"{{|
msgstr[2] "%d CATS"}}
"""
HTML = """<!DOCTYPE html>
<html lang="{{en|de}}"><head><title>{{a page|A PAGE}}</title>
<meta name="description" content='{{about "it"|ABOUT "IT"}}'><meta name=viewport content="width=device-width">
<style>p > b { color: red }</style><script>if (a < b) say("<p>hello</p>")</script></head>
<body><!-- a note --><nav><a href="/a?b=1&amp;c=2">{{home|HOME}}</a> | <a href=/b>{{about|ABOUT}}</a></nav>
<p class=lead>
  {{tom &amp; the
  caf&eacute;
  |TOM &amp; THE CAFÉ }}<B>{{sell|SELL}} <i>{{tea|TEA}}</i></B>{{, see|, SEE}} <code>man <b>tea</b></code>.<BR>{{a < b|A &lt; B}}
<p translate=no>left alone <span translate="yes">{{but this|BUT THIS}}</span>
<p translate=no>kept <button>and this</button> too<table><tr><td translate=no>kept<tr><td>{{cell|CELL}}</table>
<p>{{ask|ASK}} <span class="x notranslate">acme</span> <img src=a.png alt={{cat|"CAT"}}> {{now|NOW}}
<script>go()</script>{{so|SO}} <svg><g><text>x</text></g></svg> {{on|ON}}<pre>  raw   text</pre><input type=submit value="{{send|SEND}}"><input name=q value="stay">
</body></html>"""  # noqa: E501
SRT = """1
00:00:01,000 --> 00:00:02,500
{\\an8}<i>{{the old dog|THE OLD DOG}}
{{sees the cat.|SEES THE CAT.}}</i>

2
00:00:03,000 --> 00:00:04,000 X1:1 X2:2
-{{you & me?|YOU & ME?}}
- {{yes.|YES.}}
3
00:00:05,000 --> 00:00:06,000
42

4
00:00:07,000 --> 00:00:08,000
♪ {{la|LA}} ♪ [{{barks|BARKS}}]
"""
VTT = """WEBVTT - a title

NOTE not a cue

STYLE
::cue { color: red }

intro
00:01.000 --> 00:02.000 align:start
<v Bob>{{fish &amp;|FISH &amp;}} <c.loud>{{chips|CHIPS}}</c>
"""
ASS = r"""[Script Info]
Title: a film

[Events]
; a note
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,a note
Dialogue: 0,0:00:01.00,0:00:02.00,Default,bob,0,0,0,,{\pos(1,2)}{{well,|WELL,}} {\i1}{{go|GO}}{\i0}!\N{{now.|NOW.}}
Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\p1}m 0 0 l 1 1
"""
MARK = ' state="needs-review-translation" state-qualifier="mt-suggestion"'
XLIFF_1 = """<?xml version='1.0' encoding='UTF-8'?>
<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">
<!-- a note --><file source-language="en"{{| target-language="de"}}><body>
<trans-unit id="1">
  <source>a <g id="1">big<x id="2"/></g> <bpt id="3">&lt;b&gt;</bpt>dog<ept id="3">&lt;/b&gt;</ept> &amp; &lt;x0/&gt;</source>{{|
  <targetMARK>A <g id="1">BIG<x id="2"/></g> <bpt id="3">&lt;b&gt;</bpt>DOG<ept id="3">&lt;/b&gt;</ept> &amp; &lt;x0/&gt;</target>}}
  <note>stay</note>
</trans-unit>
<trans-unit id="2"><source><![CDATA[done]]></source><target>fertig</target></trans-unit>
<trans-unit id="3"><source>new</source><target{{ state="new">new|MARK>NEW}}</target></trans-unit>
<group translate="no"><trans-unit id="4"><source>locked</source></trans-unit></group>
<trans-unit id="5"><source>use <mrk mtype="protected">ls</mrk></source>{{<target/>|<targetMARK>USE <mrk mtype="protected">ls</mrk></target>}}</trans-unit>
<trans-unit id="6"><source>go. stay.</source><seg-source><mrk mtype="seg" mid="1">go.</mrk> <mrk mtype="seg" mid="2">stay.</mrk></seg-source>{{|<targetMARK><mrk mtype="seg" mid="1">GO.</mrk> <mrk mtype="seg" mid="2">STAY.</mrk></target>}}</trans-unit>
</body></file></xliff>
""".replace("MARK", MARK)  # noqa: E501
XLIFF_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"{{| trgLang="de"}}><file id="f">
<unit id="1"><segmentMARK><source>a <pc id="1">dog</pc><ph id="2"/> <sm id="3" translate="no"/>rex<em startRef="3"/></source>{{|<target>A <pc id="1">DOG</pc><ph id="2"/> <sm id="3" translate="no"/>rex<em startRef="3"/></target>}}</segment>
<ignorable><source> </source></ignorable><segment><source>done</source><target>fertig</target></segment></unit>
<unit id="2" translate="no"><segment><source>locked</source></segment></unit>
</file></xliff>""".replace("MARK", '{{| state="translated" subState="seqsmith:mt"}}')  # noqa: E501
SAMPLES = {"a.html": HTML, "a.srt": SRT, "a.vtt": VTT, "a.ass": ASS, "1.xlf": XLIFF_1, "2.xlf": XLIFF_2}
SAMPLES["a.po"] = HEADER.replace("Language: ru", "Language: de") + PO


def sides(marked):
    return [re.sub(r"\{\{(.*?)\|(.*?)\}\}", rf"\{side}", marked, flags=re.DOTALL) for side in (1, 2)]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", SAMPLES)
def test_only_the_text_changes(name, newline, translated):
    before, after = sides(SAMPLES[name].replace("\n", newline))
    assert translated(name, before, to="de") == after


@pytest.mark.parametrize("name", SAMPLES)
def test_a_format_is_known_by_its_contents_too(name, translated):
    before, after = sides(SAMPLES[name])
    assert translated("unnamed", before, to="de") == after


@pytest.mark.parametrize("name", ["a.po", "1.xlf", "2.xlf"])
def test_a_translated_file_has_nothing_more_to_translate(name, translated, shouter):
    after = sides(SAMPLES[name])[1]
    assert translated(name, after) == after and not shouter.seen


def test_the_model_gets_whole_sentences_and_nothing_else(translated, shouter):
    translated("a.srt", sides(SRT)[0])
    assert shouter.seen == ["the old dog sees the cat.", "you & me?", "yes.", "la", "barks"]
    translated("a.html", sides(HTML)[0])
    seen = [re.sub(r"\d", "", text) for text in shouter.seen]
    assert {"home", "about", "tom &amp; the café <g>sell <g>tea</g></g>, see <x/>.", "so <x/> on"} <= set(seen)


def test_a_wrapped_message_is_translated_whole_and_wrapped_again(translated, shouter):
    lines = ["When you have resolved this problem with the", "index, run the same command once more."]
    output = translated("a.po", f'{HEADER}\nmsgid "{lines[0]}\\n{lines[1]}\\n"\nmsgstr ""\n')
    assert shouter.seen == [" ".join(lines)]
    message = polib.pofile(output)[0].msgstr
    assert message.count("\n") == 2 and message.split() == " ".join(lines).upper().split()


def subrip(*cues):
    """Each cue is its start in seconds and its text, and lasts a second."""
    return "".join(f"1\n00:00:{start:02},000 --> 00:00:{start + 1:02},000\n{text}\n\n" for start, text in cues)


def test_a_sentence_over_several_cues_is_translated_whole_and_shared_out(translated, shouter):
    cues = [(1, "<i>When the old dog\ncame home at last,</i>"), (2, "<i>it slept.</i>"), (3, "So did"), (5, "I.")]
    assert translated("a.srt", subrip(*cues)) == subrip(*((start, shouted(text)) for start, text in cues))
    assert shouter.seen == ["When the old dog came home at last, it slept.", "So did I."]
    events = "Dialogue: 0:00:59.00,0:01:00.00,a dog\nDialogue: 0:01:00.50,0:01:02.00,ran off.\n"
    translated("a.ass", f"[Events]\nFormat: Start, End, Text\n{events}")
    assert shouter.seen[-1] == "a dog ran off."
    shouter.translate = lambda lines, **_: [line.replace(" ", "") for line in lines]  # too few words to share out
    assert translated("a.srt", subrip((1, "So did"), (2, "we all."))) == subrip((1, "Sodid"), (2, "weall."))


@pytest.mark.parametrize(
    "cues",
    [
        [(1, "Berlin"), (2, "It rained.")],
        [(1, "So did"), (9, "we all.")],
        [(1, "So did"), (1, "we all.")],
        [(1, "<v Ann>So did"), (2, "<v Bob>we all.")],
        [(1, "no marks"), (2, "at all")],
        [(start, f"word {start}") for start in range(4)] + [(4, "end.")],
    ],
)
def test_cues_that_may_not_be_one_sentence_stay_apart(cues, translated, shouter):
    translated("a.srt", subrip(*cues))
    assert len(shouter.seen) == len(cues)


def test_a_cue_is_one_sentence_in_a_file_with_mixed_line_ends(translated, shouter):
    translated("a.srt", subrip((1, "the old\r\ndog.\r")))
    assert shouter.seen == ["the old dog."]


def test_a_templates_code_stays(translated, shouter):
    page = '{% if a < b %}Z{% else %}Z {{ a && b }} Z{% endif %}<?php f($a->b, "<p>c"); ?>Z'
    page += '<a href="<?= "x>" ?>" title="Z"><img alt="{{ a|default:"b" }}">'
    assert translated("a.html", page.replace("Z", "z")) == page
    assert "z <x0/> z" in shouter.seen


def test_no_plural_form_is_lost(translated):
    forms = 'msgstr[0] "{}"\nmsgstr[1] "a\tb"\nmsgstr[2] "c"\n'
    output = translated("a.po", f'#, c-format\n\nmsgid "cat"\nmsgid_plural "cats"\n{forms.format("")}')
    assert output.endswith(forms.format("CAT")) and "#, fuzzy, c-format\n" in output


def test_to_only_labels_the_file_for_a_model_that_knows_no_languages(copier, tmp_path):
    (tmp_path / "a.pot").write_text('msgid "The dog runs."\nmsgstr ""\n')
    catalogue = polib.pofile(str(copier.translate_file(tmp_path / "a.pot", tmp_path / "de.po", to="de")))
    assert catalogue.metadata["Language"] == "de" and catalogue[0].msgstr == "The dog runs."


def test_a_template_gets_the_plural_forms_of_its_language(translated, tmp_path):
    header = r'"Content-Type: text/plain; charset=CHARSET\nPlural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"'
    entry = 'msgid "%d café"\nmsgid_plural "%d cafés"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    for language, forms in (("pl", ["%d CAFÉ", "%d CAFÉS", "%d CAFÉS"]), ("ja", ["%d CAFÉS"])):
        for start in (f'msgid ""\nmsgstr {header}\n\n', ""):
            catalogue = polib.pofile(translated("a.pot", start + entry, to=language))
            assert list(catalogue[0].msgstr_plural.values()) == forms and catalogue[0].fuzzy
            assert catalogue.metadata["Language"] == language
            check_catalogue(tmp_path / "out.a.pot")


@pytest.mark.parametrize("name", ["git.de.po", "django.contrib.humanize.django.po"])
def test_gettext_accepts_a_real_catalogue(name, translated, tmp_path):
    catalogue = polib.pofile(str(shared(f"po/{name}")))
    for entry in catalogue:
        entry.msgstr, entry.msgstr_plural = "", dict.fromkeys(entry.msgstr_plural, "")
    output = polib.pofile(translated(name, str(catalogue)))
    assert [entry.msgid for entry in output] == [entry.msgid for entry in catalogue]
    assert all(entry.fuzzy and (entry.msgstr or all(entry.msgstr_plural.values())) for entry in output)
    check_catalogue(tmp_path / f"out.{name}")


@pytest.mark.parametrize(
    ("name", "content", "answer"),
    [
        ("a.po", HEADER + '\n#, c-format\nmsgid "all of it"\nmsgstr ""\n', "100% davon"),
        ("a.po", HEADER + '\n#, python-brace-format\nmsgid "all of it"\nmsgstr ""\n', "alles }"),
        ("a.html", "<p>a <b>big</b> <i>dog</i> runs</p>", "ein <g1>großer <g5>Hund</g1></g5> rennt"),
        ("a.html", "<p>a <b>big</b> dog</p>", "ein Hund"),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nhello\n", "hallo\n\nwelt"),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nhello\n", "<b>hallo"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\nhello\n", "hallo --> welt"),
        ("a.ass", "[Events]\nFormat: Start, Text\nDialogue: 0:00:00.00,hello\n", "{hallo}"),
    ],
)
def test_a_translation_that_would_damage_the_file_is_left_out(name, content, answer, translated, shouter, capsys):
    shouter.translate = lambda lines, **_: [answer] * len(lines)
    assert translated(name, content) == content
    assert "1 text(s) stay untranslated" in capsys.readouterr().err


def test_a_models_output_never_becomes_markup(translated, shouter):
    shouter.translate = lambda lines, **_: ['"><script>a & b'] * len(lines)
    page = etree.HTML(translated("a.html", '<p title="hi">hello</p>'))
    assert page.find(".//script") is None and page.find(".//p").get("title") == page.find(".//p").text


def test_xml_neither_reads_nor_expands_entities(translated, tmp_path):
    (tmp_path / "secret").write_text("hidden")
    entities = f'<!ENTITY a SYSTEM "{(tmp_path / "secret").as_uri()}"><!ENTITY b "long"><!ENTITY c "&b;&b;">'
    unit = '<trans-unit id="1"><source>see &a; and &c;</source></trans-unit>'
    output = translated("a.xlf", f'<!DOCTYPE xliff [{entities}]><xliff version="1.2"><file>{unit}</file></xliff>')
    assert ">SEE &a; AND &c;</target>" in output and "hidden" not in output.lower()


def test_encodings(translated):
    before, after = sides(XLIFF_1.replace("UTF-8", "UTF-16"))
    assert translated("a.xlf", before.encode("utf-16"), to="de") == after.encode("utf-16")
    before, after = (side.replace("big", "bïg").replace("BIG", "BÏG") for side in sides(XLIFF_1))
    assert translated("a.xlf", before.encode("latin-1"), to="de", encoding="latin-1") == after.encode("latin-1")
    before, after = (side.replace("UTF-8", "ISO-8859-1").encode("latin-1") for side in (before, after))
    assert translated("a.xlf", before, to="de") == after
    assert translated("a.html", b"<meta charset=latin1><p>caf&eacute;") == b"<meta charset=latin1><p>CAF&#201;"
    assert translated("a.html", b"<p>caf\xe9", encoding="latin-1") == b"<p>CAF\xc9"
    before, after = sides(SRT)
    assert translated("a.srt", f"\ufeff{before}") == f"\ufeff{after}"
    catalogue = HEADER.replace("UTF-8", "ISO-8859-1") + '\nmsgid "café"\nmsgstr ""\n'
    assert polib.pofile(translated("a.po", catalogue.encode("latin-1")).decode())[0].msgstr == "CAFÉ"
    assert gzip.decompress(translated("a.txt.gz", gzip.compress(b"  a\r\n\r\nb\r\n"))) == b"  A\r\n\r\nB\r\n"


def test_a_file_for_another_language_is_refused(translated, shouter):
    with pytest.raises(UserError, match="into ru, and --to is de"):
        translated("a.po", HEADER, to="de")
    settings = updated(shouter.settings, {"model.language_pairs": [("en", "de")]})
    shouter.task = TrainedModel(shouter.transformer, shouter.vocab, settings).task
    with pytest.raises(UserError, match="into ru, which this model lacks"):
        translated("a.po", HEADER)
    assert 'trgLang="de"' in translated("2.xlf", sides(XLIFF_2)[0])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.po", HEADER + '\nmsgid "open\nmsgstr ""\n', "line 7: this is not a valid PO entry"),
        ("a.po", HEADER.replace("n%10==1", "exit()"), "Plural-Forms is not a valid rule"),
        ("a.xlf", "<xliff><file>", "broken XML"),
        ("a.xlf", "<tmx/>", "is not XLIFF"),
        ("a.html", "<p>a dog\n<!-- a note <p>", "line 2: .* never closed"),
        ("a.srt", "no times", "has no subtitles"),
        ("a.json", '{"title": "A dog."}', "structured file"),
        ("a.yml", "title: A dog.", "structured file"),
        ("a.txt", '<?xml version="1.0"?><a>A dog.</a>', "structured file"),
    ],
)
def test_what_cannot_be_translated_is_refused(name, content, message, translated, tmp_path):
    with pytest.raises(UserError, match=message):
        translated(name, content)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert translated(name, content, raw=True)


def test_an_evaluations_output_is_compressed_if_its_name_says_so(copier, tmp_path):
    copier.evaluate(["The dog runs."], ["Der Hund rennt."], output=tmp_path / "out.gz")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"The dog runs.\n"


def test_the_command(cli, micro_run, copier, tmp_path, monkeypatch):
    monkeypatch.setattr("seqsmith.load", lambda *_: copier)
    page, output = tmp_path / "a.html", tmp_path / "b.html"
    page.write_bytes(content := b"<ul><li>The <b>dog</b> runs. The cat sits.</li></ul>\n")
    assert cli("translate", micro_run, "--input", page, "--output", output)[0] == 0
    assert output.read_bytes() == content and "The cat sits." in copier.seen
    assert cli("translate", micro_run, "--input", page)[1] == content.decode()
    assert not any("li>" in piece for piece in copier.seen)
    (tmp_path / "link.html").hardlink_to(page)
    for options, message in (
        (["--input", page, "--output", tmp_path / "link.html"], "never overwritten"),
        (["--input", page, "--output", tmp_path / "no" / "b.html"], "a folder that exists"),
        (["--input", page, "--n-best", 2], "--n-best"),
        (["--output", output], "--input"),
    ):
        status, _, error = cli("translate", micro_run, *options)
        assert status == 2 and message in error
