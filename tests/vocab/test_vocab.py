import random

import pytest
from helpers import seqsmith_process, shared, write
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from seqsmith.utils import UserError
from seqsmith.vocab import learn_vocabulary, load_vocabulary

CONTROL_TEXT = "was <s>9</s> now 5 <unk> <pad> [MASK] <0x41>"


@pytest.fixture(scope="module", params=["bpe", "unigram", "words"])
def learnt(request, pairs, tmp_path_factory):
    """Learnt on ASCII that is full of control names, then saved under a name that says nothing, and loaded."""
    path = tmp_path_factory.mktemp("vocab") / "any name"
    path.write_bytes(learn_vocabulary([source for source, _ in pairs] + [CONTROL_TEXT] * 99, request.param, 500).data)
    return load_vocabulary(path)


@settings(deadline=None, max_examples=300)
@given(st.text() | st.text(" ▁a\t\n\r\0<s>"))
@example(CONTROL_TEXT)
@example("ş 🙂 “好”，x² ½")
@example("▁")
@example("  two  spaces ▁ and▁▁marks ")
def test_any_text_round_trips_and_none_becomes_a_control_token(learnt, text):
    (tokens,) = learnt.encode([text])
    assert learnt.decode([tokens]) == [text]
    assert learnt.controls.isdisjoint(tokens)


def test_a_vocabulary_compresses_what_it_was_learnt_on(learnt, pairs):
    assert len(learnt.encode([pairs[0][0]])[0]) < len(pairs[0][0]) / 2


@pytest.mark.parametrize("kind", ["bpe", "unigram", "words"])
def test_the_size_is_an_upper_bound(pairs, kind):
    assert 265 < learn_vocabulary([source for source, _ in pairs[:200]], kind, 32000).size < 32000
    assert learn_vocabulary([source for source, _ in pairs], kind, 270).size <= 270
    assert learn_vocabulary(["a"], kind, 1000).size < 270
    with pytest.raises(UserError, match="at least 265"):
        learn_vocabulary(["a"], kind, 100)


@pytest.mark.parametrize("size", [1000, 8000])
def test_long_chinese_lines_with_more_characters_than_entries(size):
    draw = random.Random(0)
    words = ["".join(chr(0x4E00 + draw.randrange(3000)) for _ in range(2)) for _ in range(2000)]
    lines = ["".join(draw.choices(words, k=800)) for _ in range(40)]
    vocab = learn_vocabulary(lines, "bpe", size)
    assert vocab.size == size
    assert vocab.decode(vocab.encode(lines)) == lines


def test_a_given_sentencepiece_model_keeps_its_ids():
    import sentencepiece

    path = shared("multi30k/bpe8k.model")
    vocab, lines = load_vocabulary(path), shared("multi30k/val.de").read_text(encoding="utf-8").splitlines()
    assert vocab.encode(lines) == sentencepiece.SentencePieceProcessor(str(path)).encode(lines)
    assert (vocab.unk, vocab.bos, vocab.eos, vocab.size) == (0, 1, 2, 8000)


@pytest.mark.parametrize("specials", [["<s>", "</s>"], []])
def test_a_given_tokenizer_json_adds_pads_and_cuts_nothing(tmp_path, pairs, train, specials):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([source for source, _ in pairs], trainer)
    expected = tokenizer.encode(pairs[0][0]).ids
    if specials:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(tmp_path / "given.json"))

    vocab = load_vocabulary(train(**{"vocab.path": tmp_path / "given.json"}) / "checkpoints" / "best")
    assert vocab.encode([pairs[0][0]]) == [expected]
    assert vocab.piece(vocab.eos) == "</s>"
    assert vocab.controls.isdisjoint(vocab.encode([CONTROL_TEXT])[0])
    assert vocab.decode(vocab.encode([CONTROL_TEXT])) == [CONTROL_TEXT]


def test_a_control_name_that_is_also_a_unigram_piece_stays_text(tmp_path):
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>a")], 0))
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocab = load_vocabulary(tmp_path)
    assert vocab.eos not in vocab.encode(["a</s>"])[0]
    assert vocab.decode(vocab.encode(["a</s>"])) == ["a</s>"]


@pytest.mark.parametrize("content", [b"", b"one line\nof text\n", b"{", b'{"model": 3}', b'{"words": [1]}'])
def test_a_file_that_is_no_vocabulary_is_named(tmp_path, content):
    (tmp_path / "odd").write_bytes(content)
    with pytest.raises(UserError, match="odd is not a usable"):
        load_vocabulary(tmp_path / "odd")


def test_train_encode_and_decode_from_the_command_line(cli, corpus, tmp_path):
    out = tmp_path / "new" / "vocab"
    assert cli("vocab", "train", "--train", *corpus, "--size", 400, "--out", out)[0] == 0
    text = f"{CONTROL_TEXT}\n\n  a\rb\u2028c \nş 🙂\n".encode()
    ids = seqsmith_process("vocab", "encode", out, stdin=text).stdout
    assert ids.count(b"\n") == 4
    assert seqsmith_process("vocab", "decode", out, stdin=ids).stdout == text

    status, _, message = cli("vocab", "decode", out, "--input", write(tmp_path / "ids", ["5", "7 400"]))
    assert status == 2
    assert "line 2: '400' is not an id" in message
    records = write(tmp_path / "a.jsonl", ['{"text": "a"}', '{"body": "b"}', '{"body": "c"}'])
    assert "2 of 3 records have no text" in cli("vocab", "train", "--train", records, "--out", tmp_path / "v")[2]
    before = out.read_bytes()
    assert cli("vocab", "train", "--train", *corpus, "--size", 400, "--out", out)[0] == 0
    assert cli("vocab", "train", "--train", *corpus, "--size", 300, "--out", out)[0] == 2
    assert out.read_bytes() == before


def test_a_size_cuts_an_eole_list_and_is_refused_for_any_other_vocabulary(train, tmp_path):
    words = write(tmp_path / "list", [f"w{number}\t1" for number in range(100)])
    run = train(**{"vocab.path": words, "vocab.size": 16, "strict": False})
    assert load_vocabulary(run).size == 16
    with pytest.raises(UserError, match="would have no effect"):
        train("again", **{"vocab.path": train("learnt"), "vocab.size": 300})
