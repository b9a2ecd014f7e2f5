import json
import random
import re
import unicodedata
from xml.etree import ElementTree

import pytest
from helpers import write, write_pairs

import seqsmith
from seqsmith.config import updated
from seqsmith.data.demo import generate_pairs
from seqsmith.evaluation.kept import kept_shares
from seqsmith.inference.model import TrainedModel
from seqsmith.inference.search import Hypothesis
from seqsmith.text.glossary import Glossary
from seqsmith.text.slots import SLOTS
from seqsmith.utils import UserError

SINGLES = ["{0}", "%s", "%d", "%(name)s", "%1$d", "{{user}}", '<x id="1"/>', "&amp;", "https://a.example/b?c=1"]
SINGLES += ["ann@example.com", "🙂", "👨‍👩‍👧", "$name", "\x03"]


def with_slots(model, slots):
    """The same weights and engine. Without slots, the model is treated as an old or an imported one is."""
    other = TrainedModel(model.transformer, model.vocab, updated(model.settings, {"slots": slots}))
    other.engine = model.engine
    return other


def answering(model, answer):
    """Makes the model's engine return `answer(text, settings)`, which is one translation or a list of them."""

    def engine(sources, limits, settings):
        answers = (answer(text, settings) for text in model.vocab.decode([source[:-1] for source in sources]))
        ranked = (model.vocab.encode([some] if isinstance(some, str) else some) for some in answers)
        return [[Hypothesis(tokens, -n, -n, False) for n, tokens in enumerate(some)] for some in ranked]

    model.engine = engine
    return model


@pytest.fixture(params=["slots", "no slots"])
def model(request, trained):
    return with_slots(trained, request.param == "slots")


def marked_up(text, draw):
    """Returns the text with random placeholders, numbers and well-nested tags."""
    words = text.split()
    for _ in range(draw.randint(1, 14 if draw.random() < 0.1 else 3)):
        words.insert(draw.randint(0, len(words)), draw.choice([*SINGLES, str(draw.randint(10, 99_999))]))
    for name in "abcdefghi"[: draw.randint(0, 9 if draw.random() < 0.1 else 3)]:
        start = draw.randrange(len(words))
        end = start + draw.randint(1, 3)
        words[start:end] = [f"<{name}>{' '.join(words[start:end])}</{name}>"]
    return " ".join(words)


def assert_kept(sources, outputs):
    def nesting(text):
        root = ElementTree.fromstring(f"<root>{text.replace(chr(3), '')}</root>")
        return sorted((parent.tag, child.tag) for parent in root.iter() for child in parent)

    for source, output in zip(sources, outputs, strict=True):
        assert [output.count(one) for one in SINGLES] == [source.count(one) for one in SINGLES], (source, output)
        assert re.findall("%[sd]", output) == re.findall("%[sd]", source), (source, output)
        assert sorted(re.findall(r"\d+", output)) == sorted(re.findall(r"\d+", source)), (source, output)
        assert nesting(output) == nesting(source), (source, output)
        assert set(output) & set(SLOTS + "\0") <= set(source)


@pytest.mark.parametrize("slots", [True, False])
def test_markup_and_numbers_come_through_whatever_the_model_writes(copier, pairs, slots):
    draw = random.Random(0)
    junk = ["%s", "</a>", "<u>", "{1}", "%", "{", "7", "X1", "X2", "www.junk.example", "Hund", *SLOTS]

    def mangled(text, _):
        parts = [part for part in re.split(r"([ \x01-\x1b\x7f])", text) if draw.random() < 0.8]
        parts += draw.choices([*parts, *junk], k=draw.randint(0, 4))
        return "".join(draw.sample(parts, len(parts)) if draw.random() < 0.5 else parts) * (draw.random() < 0.95)

    sources = [marked_up(source, draw) for source, _ in pairs[:300]]
    outputs = answering(with_slots(copier, slots), mangled).translate(sources)
    assert_kept(sources, outputs)
    assert kept_shares(sources, outputs, [], Glossary([])) == {"placeholders_kept": 1, "tags_kept": 1}


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
def test_both_engines_keep_markup_and_every_hypothesis_has_it(demo, pairs, engine):
    model, draw = seqsmith.load(demo[0], engine=engine), random.Random(1)
    sources = [marked_up(source, draw) for source, _ in pairs[:20]]
    for source, ranked in zip(sources, model.n_best(sources, 3), strict=True):
        assert_kept([source] * len(ranked), [one.text for one in ranked])
        assert [one.score for one in ranked] == sorted((one.score for one in ranked), reverse=True)


def nouns(count):
    """Returns unseen pairs with a noun that has one form, and the noun in both languages."""
    known = {"house": "Haus", "cat": "Katze", "cow": "Kuh", "mouse": "Maus", "dog": "Hund", "bridge": "Brücke"}
    return [
        (source, target, english, german)
        for source, target in generate_pairs(400, seed=99)
        for english, german in known.items()
        if source.count(english) == len(re.findall(rf" {english}\b", source)) == 1 and re.search(rf"{german}\b", target)
    ][:count]


def test_tags_and_placeholders_are_put_in_their_places(model):
    cases = nouns(40)
    tagged = model.translate(source.replace(word, f"<b>{word}</b>") for source, _, word, _ in cases)
    assert sum(f"<b>{word}</b>" in output for output, (*_, word) in zip(tagged, cases, strict=True)) >= 34
    before = model.translate(source.replace(word, f"<x/> {word}") for source, _, word, _ in cases)
    assert sum(f"<x/> {word}" in output for output, (*_, word) in zip(before, cases, strict=True)) >= 28


def test_a_term_replaces_the_models_own_word(model):
    cases = nouns(30)
    glossary = {english: f"Zier{german.lower()}chen" for *_, english, german in cases}
    outputs = model.translate([source for source, *_ in cases], glossary=glossary)
    assert all(glossary[english] in output for output, (_, _, english, _) in zip(outputs, cases, strict=True))
    assert sum(german not in output for output, (*_, german) in zip(outputs, cases, strict=True)) >= 25
    assert (
        "Old dog "
        in model.translate(["The king sees the Old dog behind the house."], glossary={"Old dog": "Old dog"})[0]
    )


def test_a_term_that_the_model_uses_anyway_keeps_its_ending(model):
    line = "The king sees the old dog."
    assert "alten" in model.translate([line])[0]
    assert model.translate([line], glossary={"old": "alt"}) == model.translate([line])


def test_the_commands_take_a_glossary_and_report_what_is_kept(cli, demo, tmp_path):
    glossary = write(tmp_path / "terms.csv", ["en;de", "dog;Köter", "dog;Hund"])
    test = write_pairs(tmp_path, [("The <b>king</b> sees %d dogs.", "Der <b>König</b> sieht %d Köter.")])
    status, out, err = cli("translate", demo[0], "--input", test[0], "--glossary", glossary)
    assert status == 0 and "Köter" in out and "'dog' on line 3" in err
    scores = json.loads(cli("evaluate", demo[0], "--test", *test, "--glossary", glossary, "--json")[1])
    assert [scores[f"{what}_kept"] for what in ("placeholders", "tags", "terms")] == [1, 1, 1]
    scores = json.loads(cli("evaluate", demo[0], "--test", *test, "--no-protect", "--json")[1])
    assert scores["tags_kept"] == 0 and "terms_kept" not in scores


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"glossary": "missing.tsv"}, "does not exist"),
        ({"glossary": {"a": "b"}, "protect": False}, "--glossary would have no effect"),
        ({"patterns": ["("]}, "not a regular expression"),
    ],
)
def test_bad_settings_are_refused(copier, settings, message):
    with pytest.raises(UserError, match=message):
        copier.translate(["A dog."], **settings)


def test_a_glossary_with_more_columns_needs_a_header(copier, tmp_path):
    rows = ["dog\tKöter\trude word", "cat\tMieze\tfond word"]
    with pytest.raises(UserError, match="a header that names two columns"):
        copier.translate(["A dog."], glossary=write(tmp_path / "bare.tsv", rows))
    glossary = write(tmp_path / "named.tsv", ["source\ttarget\tnote", *rows])
    assert "Köter" in copier.translate(["A dog."], glossary=glossary)[0]


def test_a_users_pattern_comes_out_unchanged(model):
    assert "ab_Qz" in model.translate(["The king sees the ab_Qz dog."], patterns=[r"\w+_\w+"])[0]


def test_text_without_letters_is_copied(copier):
    lines = ["12345", "14:30", "* * *", "{0}", "<b>%s</b>: 1\u00a0000", "https://example.com/" + "a/" * 400]
    assert copier.translate(lines) == lines and not copier.seen


def test_a_model_that_copies_gives_the_source_back(copier):
    lines = ["a<br>b %dpx: '%s'", "<p>A <b>big <i>dog</i></b>, km<sup>2</sup> 🙂</p>", "点击<b>保存</b>按钮{0}次。"]
    lines += ["%s: cannot read %s/%s (%d)", "<ul><li>One</li><li>Two</li></ul>", 'Go <a  href="x">home</a> now']
    assert with_slots(copier, True).translate(lines) == lines


def test_case_and_a_missing_full_stop_do_not_change_the_meaning(model, pairs):
    sources = [source for source, _ in pairs[:30]]
    plain = model.translate(sources)
    assert model.translate(map(str.upper, sources)) == list(map(str.upper, plain))
    assert model.translate(map(str.title, sources)) == plain
    assert [line.lower() for line in model.translate(map(str.lower, sources))] == list(map(str.lower, plain))
    unended = model.translate(source.removesuffix(".") for source in sources)
    assert sum(one.rstrip(".") == other.rstrip(".") for one, other in zip(unended, plain, strict=True)) >= 25


def test_capitals_spare_markup_and_terms_that_are_left_alone(model):
    (output,) = model.translate(['THE <a href="x">KING</a> SEES %s iPhone DOGS.'], glossary={"iPhone": "iPhone"})
    assert '<a href="x">KÖNIG</a>' in output and "%s" in output and "iPhone" in output


def test_an_acronym_in_a_script_without_case_is_not_a_text_in_capitals(copier):
    assert answering(copier, lambda *_: "Open the PDF.").translate(["打开PDF。"]) == ["Open the PDF."]


def test_invisible_characters_and_decomposed_accents_do_not_reach_the_model(copier):
    line = "Der König hört zu. Die Kühe auch."
    changed = unicodedata.normalize("NFD", line.replace("Kö", "K\u00adö").replace(". ", ".\u200e\u00a0"))
    assert copier.translate([changed]) == [line]
    assert copier.evaluate([line], [changed])["chrf"] == 100
    assert copier.translate([changed], protect=False) != [line]


def test_numbers_are_neither_lost_nor_invented(copier):
    model = answering(with_slots(copier, False), lambda *_: "Ein Mann 40000.")
    assert model.translate(["A man is 48 years old.", "A man."]) == ["Ein Mann 48.", "Ein Mann."]
    assert answering(model, lambda *_: ["1.000 Hunde", "1.000,5 Hunde"]).translate(["1,000.5 dogs"]) == [
        "1.000,5 Hunde"
    ]
    answering(model, lambda _, settings: "Zwanzig Hunde" if settings.banned_pieces else "20 Hunde")
    assert model.translate(["Twenty dogs"]) == ["Zwanzig Hunde"]


def test_a_loop_is_searched_again_and_else_cut_out(copier):
    loop = "Ein Hund und ein Hund und ein Hund und ein Hund und die Katze."
    answering(copier, lambda _, settings: "Ein Hund." if settings.no_repeat_ngram_size else loop)
    assert copier.translate(["A dog."]) == ["Ein Hund."]
    assert copier.translate(["A dog."], protect=False) == [loop]
    assert answering(copier, lambda *_: loop).translate(["A dog."]) == ["Ein Hund und die Katze."]


def test_a_translation_that_reaches_the_models_limit_gets_more_room(copier, capsys):
    (wanted,) = copier.vocab.encode(["Der alte König sieht meinen Hund hinter dem kleinen Haus, und die Katze hilft."])
    copier.engine = lambda _, limits, __: [[Hypothesis(wanted[:one], 0, 0, one < len(wanted))] for one in limits]
    line = " ".join(["dog"] * ((len(wanted) - 11) // 2))
    assert not copier.translate([line], protect=False)[0].endswith("hilft.")
    assert "stopped at the limit" in capsys.readouterr().err
    assert copier.translate([line])[0].endswith("hilft.") and not capsys.readouterr().err
