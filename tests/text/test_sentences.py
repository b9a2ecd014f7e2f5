import gzip
import random
from itertools import accumulate, pairwise

import pytest
from helpers import shared
from hypothesis import given
from hypothesis import strategies as st

import seqsmith
from seqsmith.text.sentences import learn_abbreviations, split_sentences
from seqsmith.text.words import word_starts


@pytest.mark.parametrize(
    "marked",
    [
        "好。|价格是3.14元。|他说：“走吧！”|然后……走了？！",
        "本文提出一种方法.|实验表明精度为0.95,见www.example.com.|结果很好.",
        '他走了。|"你好。"|J.K.罗琳说。',
        "A man sits. |A dog runs! |Why? |Nobody knows.",
        'He said "Go." |"Where?" she asked. |Dr. J. R. Smith of the U.S. Army paid 3.14 at St. Paul.',
        "Am 3. Mai kam z. B. Prof. Weber. |Er blieb bis 1999. |Dann ging er.",
        "안녕하세요. |가격은 3.14원입니다. |좋아요!",
        "already lower-cased . |and tokenised , too .",
        "Wait... what? |Nothing...",
        "وہ گھر گیا۔ |پھر سو گیا۔",
        "Նա գնաց։ |Ես մնացի: |Նա ասաց. Ոչ:",
        "គាត់ទិញផ្លែឈើ ។ល។ |ខ្ញុំនៅផ្ទះ។",
        "သူလာတယ်၊ ထိုင်တယ်။ |ကျွန်တော်သွားတယ်။",
        "ཁོ་དང་། ང་ཡོང་གི་རེད། |མོ་འགྲོ་གི་རེད།",
        "እሱ መጣ። |እሷ ሄደች፡፡ |እኔ ቆየሁ:: |ጥሩ ነው።",
        "वह आया। |वह गया।",
        "Πού είσαι; |Είμαι εδώ.",
        "ის მოვიდა. |მე წავედი.",
        "ดร. สมชายเกิด พ.ศ. 2500 ที่กรุงเทพฯ",
        "I said no. |He left.",
        "I said no. |Nobody saw No. 5 or Fig. 3.",
        "She turned 40. |Her son came. |They lost 1-0. |Nobody cared.",
        "He lives in the U.S. |She does not, e.g. The Hague is her home.",
        "Он живёт на ул. Мира. |Doç. Dr. Kaya geldi.",
        "Zum 100. Mal kam er. |Er sagte: „Gut.“ |»Nein«, rief sie. |Bis 3. Mai.",
        "1. Open it. |2. Close it.",
        "Il dit : « Oui. » |Elle part. |« Non ! » |Fin.",
        "« Oui. »",
        "「はい。」と言った。|「いいえ。」|ところが来た。",
        'he said " go . " |she went .',
        "<b>Save. Then close</b>",
        '<b>Save.</b> |Close <a title="Wait. Go">it</a>.<br>|See {a. B}.[1] |Done.',
        "\nTitle\n\n|Text. \n|more text",
    ],
)
def test_sentence_ends(marked):
    assert seqsmith.split_sentences(marked.replace("|", "")) == marked.split("|")


@given(st.text() | st.text('aB3. ?！。”"好…\n<b>/།'))
def test_no_character_is_lost(text):
    assert "".join(split_sentences(text)) == text


NAMES = [f"{first}{last}" for first in "BDKMT" for last in ("ala", "ero", "imi", "ovu")]
PLAIN = [f"{name} came to the well." for name in NAMES] * 5


def test_abbreviations_are_learnt_from_lines():
    lines = [f"Bw. {name} saw the 2. Army." for name in NAMES[:4]] + [f"{name} came. Nobody came." for name in NAMES]
    assert (learnt := learn_abbreviations(lines + PLAIN)) == ["0", "Bw"]
    assert len(split_sentences(lines[0])) == 3 and split_sentences(lines[0], learnt) == [lines[0]]


def test_a_word_that_often_ends_sentences_in_paragraphs_is_no_abbreviation():
    draw = random.Random(0)
    sentences = [f"{name} {verb}." for name in NAMES for verb in ("geldi", "gitti", "yedi", "dedi", "sordu")]
    assert learn_abbreviations([" ".join(draw.sample(sentences, 4)) for _ in range(100)]) == []


@pytest.mark.parametrize("word", ["می\u200cخواهم", "ශ්\u200dරී"])
def test_a_joiner_does_not_end_a_word(word):
    assert word_starts(word).sum() == 1 < word_starts(word, old_rules=True).sum()


def test_joined_lines_of_news_come_apart():
    """Thai does not mark its sentences. Many lines are headlines, or have two sentences, so 100% is out of reach."""
    exactly_two = []
    for path in sorted(set(shared("ntrex").iterdir()) - {shared("ntrex/tha.txt.gz")}):
        lines = [line.strip() for line in gzip.decompress(path.read_bytes()).decode().split("\n")[400:] if line.strip()]
        space = "" if path.name.startswith(("zho", "jpn")) else " "
        split = [(first + space, split_sentences(first + space + second)) for first, second in pairwise(lines)]
        apart = [len(first) in accumulate(map(len, sentences)) for first, sentences in split]
        assert sum(apart) >= 0.8 * len(apart), path.name
        exactly_two += [len(sentences) == 2 for _, sentences in split]
    assert sum(exactly_two) >= 0.8 * len(exactly_two)
