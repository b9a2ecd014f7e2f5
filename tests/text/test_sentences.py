import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqsmith.text.sentences import halve, split_sentences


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
    ],
)
def test_sentence_ends(marked):
    assert split_sentences(marked.replace("|", "")) == marked.split("|")


@given(st.text() | st.text("aB3. ?！。”好…\n"))
def test_no_character_is_lost(text):
    assert "".join(split_sentences(text)) == text
    assert "".join(halve(text)) == text
    assert len(text) < 2 or all(halve(text))


def test_halving_prefers_a_clause_and_keeps_subwords_together():
    assert halve("one two three, four five six seven eight") == ("one two three, ", "four five six seven eight")
    assert halve("one un@@ believ@@ ab@@ le two three four") == ("one un@@ believ@@ ab@@ le ", "two three four")
