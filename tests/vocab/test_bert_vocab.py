"""The table-driven WordPiece against the tokenizer itself, and where words begin."""

import numpy as np
import pytest
import transformers
from helpers import bert_folder, shared, write
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from seqsmith.tasks.whole_words import SENTENCE, marked_tokens, row_bounds
from seqsmith.text.words import read_dictionary
from seqsmith.utils import UserError
from seqsmith.vocab import learn_vocabulary, load_vocabulary

AWKWARD = "我a1 .。#\u0301\u0327\u200b\0\ufffd\t\n\u3000\xa0İΣßé≠́\uf900\U00020000\u2f00한ﬁ[MASK]"


@pytest.fixture(scope="module", params=["uncased", "cased", "bert-zh"])
def both(request, tmp_path_factory):
    made = bert_folder(tmp_path_factory.mktemp("bert"), lower_case=request.param == "uncased")
    vocab = load_vocabulary(shared("formats/bert-zh") if request.param == "bert-zh" else made)
    theirs = Tokenizer.from_str(vocab.data.decode())
    theirs.encode_special_tokens = True
    return vocab, theirs


@settings(deadline=None, max_examples=400)
@given(st.lists(st.text() | st.text(AWKWARD), max_size=4))
@example(["playing 打篮球 " + "x" * 101, "", "AB [MASK] [SEP]"])
def test_ids_and_places_are_the_tokenizers_own(both, texts):
    vocab, theirs = both
    encodings = theirs.encode_batch(texts, add_special_tokens=False)
    assert vocab.encode(texts) == [encoding.ids for encoding in encodings]
    whole = theirs.encode("\n".join(texts), add_special_tokens=False)
    assert vocab.locate(texts).places.tolist() == [start for start, _ in whole.offsets]


def test_every_character_of_the_basic_plane(both):
    vocab, theirs = both
    texts = [
        "".join(f"a{chr(n)}{chr(n)}我" for n in range(low, low + 256))
        for low in range(0, 0x10000, 256)
        if not 0xD8 <= low >> 8 < 0xE0
    ]
    assert vocab.encode(texts) == [encoding.ids for encoding in theirs.encode_batch(texts, add_special_tokens=False)]


def test_a_vocab_txt_gives_the_ids_of_transformers(tmp_path):
    folder, text = shared("formats/bert-zh"), "我用 iPhone 打篮球 and WiFi, café。"
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    assert load_vocabulary(folder).encode([text]) == load_vocabulary(folder / "vocab.txt").encode([text]) == [expected]
    windows = tmp_path / "vocab.txt"
    windows.write_bytes(b"\xef\xbb\xbf" + (folder / "vocab.txt").read_bytes().replace(b"\n", b"\r\n"))
    write(tmp_path / "tokenizer_config.json", ['{"do_lower_case": false}'])
    assert load_vocabulary(windows).encode([text]) == [expected]


def words(vocab, text, dictionary=()):
    tokens, marks, _ = marked_tokens([text], vocab, dictionary, lines_are_sentences=False)
    pieces = [
        ("", " ", " | ")[mark].encode() + vocab.surfaces[token].strip()
        for token, mark in zip(tokens, marks, strict=True)
    ]
    return b"".join(pieces).decode().strip(" |")


@pytest.mark.parametrize("kind", ["bert", "learnt"])
def test_words_and_sentences_in_mixed_text(tmp_path, kind):
    vocab = load_vocabulary(bert_folder(tmp_path)) if kind == "bert" else learn_vocabulary(["a b"], "bpe", 300)
    text = "我去中华人民共和国playing cafés。今天去北京大学 play 3.14\n不回来"
    expected = "我 去 中华人民共和国 playing cafés 。 | 今天 去 北京大学 play 3.14 | 不 回来"
    assert words(vocab, text) == (expected.replace("é", "e") if kind == "bert" else expected)


def test_languages_with_spaces_need_no_dictionary():
    vocab = learn_vocabulary(["a b"], "bpe", 300)
    assert words(vocab, "Привет, мир! Die Straße नमस्ते 안녕하세요") == "Привет , мир ! | Die Straße नमस्ते 안녕하세요"


def test_a_user_dictionary_joins_words(tmp_path):
    vocab, path = load_vocabulary(bert_folder(tmp_path)), tmp_path / "words"
    assert words(vocab, "我明天去吃饭") == "我 明天 去 吃饭"
    assert (
        words(vocab, "我明天去吃饭", read_dictionary(write(path, ["去吃饭", "", "我明天 100000 n"]))) == "我明天 去吃饭"
    )
    with pytest.raises(UserError, match="words, line 1"):
        read_dictionary(write(path, ["one two three"]))
    with pytest.raises(UserError, match="cannot be one word"):
        words(vocab, "我", read_dictionary(write(path, ["我，你"])))


def test_rows_end_between_sentences_or_else_between_words():
    marks = np.array([SENTENCE, 1, 0, SENTENCE, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1])
    assert row_bounds(marks, 5) == [0, 3, 7, 12, 15]
