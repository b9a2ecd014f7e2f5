import pytest

from seqsmith.text.glossary import Glossary, find_translation
from seqsmith.text.invisible import visible
from seqsmith.text.loops import find_loops
from seqsmith.text.markup import find_markup, is_filled_by_position
from seqsmith.text.numbers import NUMBER, compare_numbers

MARKUP = r"""
%s %(name)s %1$d %-*.3lu %<PRIuMAX> %% %1 %@ %PRODUCTNAME %user% %{count} {0} {} {price:.2f} {{user}} ${HOME} $name
<b> </b> <0> <br/> &amp; &#x27; \n `ls` https://example.com/a_(b)?c=1&d=2 www.example.org a.b+c@example.co.uk
🙂 👍🏽 👨‍👩‍👧 🇩🇪 1️⃣
""".split()


def found(text, patterns=()):
    return [text[span.start : span.end] for span in find_markup(text, patterns)]


@pytest.mark.parametrize("markup", [*MARKUP, '<a href="a>b" c>', "{n, plural, one {# dog} other {# dogs}}"])
def test_markup_is_found_whole_and_without_the_punctuation_after_it(markup):
    assert found(f"See {markup}, or ({markup}). See {markup}.") == [markup] * 3


@pytest.mark.parametrize(
    "text", ["5% of 100%ig", "die 5%-Marke", "a < b > c", "US$5 & $10", "it &apos;s l&apos; eau", "at 14:30/15:00"]
)
def test_ordinary_text_is_not_markup(text):
    assert not found(text)


def test_only_well_nested_tags_are_partners():
    assert [span.partner for span in find_markup("</i><b>a<br><i>b</i></b><u>")] == [None, 5, None, 4, 3, 1, None]


def test_a_pattern_of_the_users_is_markup_and_may_overlap_ours():
    assert found("Order AB-12 by [[{0}]] now", [r"[A-Z]+-\d+", r"\[\[.*?\]\]", "x?"]) == ["AB-12", "[[{0}]]"]


def test_unclosed_markup_of_any_length_is_passed_over():
    assert not found("{" * 20_000 + '<a "' * 5000)


def test_only_unnamed_placeholders_are_filled_by_position():
    assert list(filter(is_filled_by_position, MARKUP)) == ["%s", "%-*.3lu", "%<PRIuMAX>", "%@", "{}"]


@pytest.mark.parametrize(
    ("source", "translation", "lost", "invented"),
    [
        ("1,000.5 and 25,000", "25 000 und 1.000,5", [], []),
        ("on 12/31/2020 at 7:00", "am 31.12.2020 um 7 Uhr", [], []),
        ("at 7 p.m.", "um 19 Uhr", [], []),
        ("1.5 billion", "1.500 millones", [], []),
        ("15,000 in March", "3月1万5000", [], []),
        ("48 years", "٤٨ سنة", [], []),
        ("十五个人", "15 people", [], []),
        ("48 years", "40000 Jahre", ["48"], ["40000"]),
        ("1000000 dogs", "100000 Hunde", ["1000000"], ["100000"]),
        ("3.5 kg", "3 kg 5", ["3.5"], ["3", "5"]),
        ("F1 or A1", "F1, F1 oder A1", [], ["F1"]),
        ("7 and 7", "7", ["7"], []),
        ("A4 paper", "A4 Papier 4", [], ["4"]),
    ],
)
def test_numbers_are_compared_however_a_language_writes_them(source, translation, lost, invented):
    numbers = [number[0] for number in NUMBER.finditer(source)]
    indices, places = compare_numbers(numbers, source, translation)
    assert ([numbers[index] for index in indices], [translation[a:b] for a, b in places]) == (lost, invented)


def test_invisible_characters_go_but_those_that_spell_a_word_stay():
    assert visible("\ufeffa\u00addo\u200dg\u200e\u00a0ru\u200bns\u202f\u2060!") == "adog runs !"
    for text in ("می\u200cخواهم", "ශ්\u200dරී", "ខ្ញុំ\u200bទៅ", "👩🏽\u200d🚀 ❤️", "好\u3000的"):
        assert visible(text) == text


def test_a_repetition_is_a_loop_unless_the_source_has_one():
    assert find_loops("Ein Hund und ein Hund und ein Hund und ein Hund und", "A dog.")
    assert find_loops("Ein TanzTanzTanzTanzTanzTanzTanz", "A dance.")
    assert not find_loops("Nein, nein, nein, nein!", "No, no, no, no!")
    assert not find_loops("Die Frau, die die 1000000000 Hunde ........ sieht.", "The woman.")


def test_terms_are_found_as_whole_words_and_the_longest_wins():
    terms = {"dog": "Hund", "hot dog": "Hotdog", "Apple": "Apple", "C++": "C++", ".NET": "DotNet", "银行": "Bank"}
    text = "Dogs, a dogma, hot dogs, an apple, Apple, APPLE, C++ and .NET 去银行了"
    assert [(text[a:b], word) for a, b, word in Glossary(terms.items()).find(text)] == [
        *[("Dogs", "Hund"), ("hot dogs", "Hotdog"), ("Apple", "Apple"), ("APPLE", "APPLE")],
        *[("C++", "C++"), (".NET", "DotNet"), ("银行", "Bank")],
    ]


def test_a_translation_is_used_if_it_is_inflected_or_in_a_compound():
    for term, text in [
        ("rot", "Rotes Haus"),
        ("Handel", "im Außenhandel"),
        ("银行", "去银行了"),
        ("은행", "은행에서는요"),
    ]:
        assert find_translation(term, text)
    assert not find_translation("hell", "Shell") and not find_translation("Handel", "wir handeln")
    assert not find_translation("Charme", "der Charmme", loose=True)
    assert find_translation("книга", "эту книгу", loose=True) and not find_translation("Apple", "Apples", exact=True)
