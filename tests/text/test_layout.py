import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from seqsmith.text.layout import halve, split_layout


@pytest.mark.parametrize(
    "marked",
    [
        "|A dog.|",
        "  |A dog.|\n\n- |a car|\n- |a bus|",
        "|One.|\t|Two.| \r\n",
        "1. |Open it|\n   a) |now|\n> * [x] |done|",
        "|3. Mai, -5 degrees, 2.5 km and  two spaces|",
        "  |-v|    |be loud|",
        "|Stop.|\\n|Go to C:\\new|",
        '|See <a\n href="x">this</a>|\n',
    ],
)
def test_layout_is_taken_off(marked):
    assert split_layout(marked.replace("|", "")) == marked.split("|")


@given(st.text() | st.text("aB3.)- \t\n<b>/\\n"))
def test_no_character_is_lost(text):
    parts = split_layout(text)
    assert "".join(parts) == text and len(parts) % 2 and all(parts[1::2])
    assert "".join(halve(text)) == text
    assert len(text) < 2 or all(halve(text))


@pytest.mark.parametrize(
    "marked",
    [
        "one two three, |four five six seven eight",
        "one un@@ believ@@ ab@@ le |two three four",
        "one two six <b>ten, two</b> |three four five",
        '<a title="one two three four">five |six</a>',
        "<p>One two three, four. |Five six seven</p>",
        "ฉันชอบ |กินข้าวที่ร้านนี้มากที่สุดในโลกเลยทีเดียว",
        "ខ្ញុំចូលចិត្ត\u200b|ញ៉ាំបាយនៅហាងនេះ",
    ],
)
def test_where_a_long_text_is_halved(marked):
    assert halve(marked.replace("|", "")) == tuple(marked.split("|"))


@pytest.mark.parametrize("text", ["เด็กน้อยไปโรงเรียนที่นี่ทำการบ้าน", "ខ្ញុំស្រឡាញ់ភាសាខ្មែរណាស់", "ကျွန်တော်မြန်မာစကားပြောတတ်ပါတယ်"])
def test_a_script_without_spaces_is_cut_between_graphemes(text):
    for length in range(8, len(text)):
        left, right = halve(text[:length])
        assert not regex.match(r"\pM|[าำะ]|.်", right) and left[-1] not in "เแโใไ្္"
