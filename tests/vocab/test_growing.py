"""Vocabularies of every format grow, and the lists of other tools read as those tools read them."""

import io
import json

import pytest
from helpers import bert_folder, other_domain, seqsmith_process, shared, write
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import ByteLevelBPETokenizer, SentencePieceUnigramTokenizer, Tokenizer

from seqsmith.checkpoint.resize import lineage
from seqsmith.utils import UserError
from seqsmith.vocab import learn_vocabulary, load_vocabulary
from seqsmith.vocab.grow import grow_vocabulary
from seqsmith.vocab.lists import MarianVocabulary, PlainVocabulary
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.subword_nmt import SubwordNmtVocabulary
from seqsmith.vocab.tensor2tensor import Tensor2TensorVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

CODES = b"#version: 0.2\nt h\nth e</w>\ni n\n"
SUBWORDS = "".join(
    f"'{piece}'\n" for piece in ["<pad>_", "<EOS>_", "the_", *"\\_;0123456789abcdefghijklmnopqrstuvwxyz "]
)
WORDS = ("words", "marian", "eole")
KINDS = ["bpe", "unigram", "lossy", "byte-level", "json-unigram", "wordpiece", "codes", "onmt", "subwords", *WORDS]


def old_vocabulary(kind, texts, tmp_path):
    if kind in ("bpe", "unigram", "words", "onmt"):
        if kind == "onmt":
            pytest.importorskip("pyonmttok")
        return learn_vocabulary(texts, kind, 400)
    if kind == "lossy":
        SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=(model := io.BytesIO()),
            vocab_size=150,
            model_type="bpe",
            minloglevel=2,
        )
        return SentencePieceVocabulary(model.getvalue())
    if kind in ("byte-level", "json-unigram"):
        tokenizer = ByteLevelBPETokenizer() if kind == "byte-level" else SentencePieceUnigramTokenizer()
        unknown = {"unk_token": "<unk>", "special_tokens": ["<unk>"]} if kind == "json-unigram" else {}
        tokenizer.train_from_iterator(
            texts, vocab_size=320 if kind == "byte-level" else 120, show_progress=False, **unknown
        )
        tokenizer.add_special_tokens(["<s>", "</s>"])  # whose ids come after the model's
        return TokenizerVocabulary(tokenizer.to_str().encode())
    return {
        "wordpiece": lambda: load_vocabulary(bert_folder(tmp_path)),
        "codes": lambda: SubwordNmtVocabulary(CODES),
        "subwords": lambda: Tensor2TensorVocabulary(SUBWORDS.encode()),
        "marian": lambda: MarianVocabulary.learn(texts, None),
        "eole": lambda: PlainVocabulary(b"the\t9\ndog\t3\n"),
    }[kind]()


@pytest.mark.parametrize("kind", KINDS)
def test_growth_keeps_old_ids_and_adds_pieces_that_text_reaches(kind, pairs, tmp_path):
    old = old_vocabulary(kind, [english for english, _ in pairs[:300]], tmp_path)
    texts = [german for _, german in other_domain(pairs[300:600])]
    (tmp_path / "grown").write_bytes(grow_vocabulary(old, [(text,) for text in texts], 60).data)
    new = load_vocabulary(tmp_path / "grown")
    assert type(new) is type(old) and new.pieces[: old.size] == old.pieces and (new.bos, new.eos) == (old.bos, old.eos)
    assert new.size - old.size == pytest.approx(60, abs=4 if kind in ("codes", "eole") else 0)

    before, after = ([token for tokens in vocab.encode(texts) for token in tokens] for vocab in (old, new))
    if kind not in ("words", "marian", "eole", "onmt"):
        assert new.unk not in after
    assert (after.count(new.unk), len(after)) < (before.count(old.unk), len(before))
    for token in set(range(old.size, new.size)) - set(after) - new.controls:  # a part of a longer piece, then
        assert kind == "onmt" or new.spell(new.piece(token)) == [token]
    if kind in ("bpe", "unigram", "byte-level", "codes", "subwords", "words"):
        assert new.decode(new.encode(texts)) == texts
        spelt = lineage(old, new).parts
        assert old.decode([[part for token in new.encode(texts[:1])[0] for part in spelt[token]]]) == texts[:1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_term_becomes_one_token(kind, pairs, tmp_path):
    old = old_vocabulary(kind, [english for english, _ in pairs[:300]], tmp_path)
    (tokens,) = grow_vocabulary(old, [], 0, ["olanzapin"]).encode(["the olanzapin"])
    assert tokens[-1] >= old.size and tokens[:-1] == old.encode(["the"])[0]


def test_what_is_grown_is_an_ordinary_file_of_its_format(cli, pairs, tmp_path):
    texts = [german for _, german in other_domain(pairs[:200])]
    text, terms = (
        write(tmp_path / "new.txt", texts),
        write(tmp_path / "terms.txt", ["\ufeffNew York\r", "", "COVID-19 "]),
    )
    for kind, name in (("bpe", "new.model"), ("byte-level", "new.json"), ("wordpiece", "new.txt.txt")):
        (old := tmp_path / "old").write_bytes(old_vocabulary(kind, [one for one, _ in pairs], tmp_path).data)
        status, _, err = cli(
            "vocab", "grow", old, "--train", text, "--add", 30, "--terms", terms, "--out", tmp_path / name
        )
        assert status == 0 and "fewer tokens" in err and ("stay several tokens" in err) == (kind != "bpe")
    pieces = SentencePieceProcessor(str(tmp_path / "new.model"))
    assert pieces.encode("New York COVID-19", out_type=str) == ["▁New▁York", "▁COVID-19"]
    ours = load_vocabulary(tmp_path / "new.json").encode(texts[:1])[0]
    assert Tokenizer.from_file(str(tmp_path / "new.json")).encode(texts[0]).ids == ours
    assert "≥" in (tmp_path / "new.txt.txt").read_text().split("\n")
    assert cli("vocab", "grow", old, "--train", text, "--out", tmp_path / "x")[0] == 2


def test_growth_on_medical_text_cuts_its_tokens():
    old, folder = load_vocabulary(shared("multi30k/bpe8k.model")), shared("medical-ende")
    train, test = (
        [line for side in ("en", "de") for line in (folder / f"{name}.{side}").read_text().splitlines()]
        for name in ("train", "test")
    )
    new = grow_vocabulary(old, [(line,) for line in train], 2000)
    assert new.size == 10_000 and sum(map(len, new.encode(test))) < 0.73 * sum(map(len, old.encode(test)))


def test_codes_segment_as_subword_nmt_does():
    folder = shared("formats/subword-nmt")
    done = seqsmith_process(
        "vocab", "encode", folder / "bpe.codes", "--pieces", stdin=(folder / "corpus.en").read_bytes()
    )
    assert done.stdout == (folder / "corpus.bpe.en").read_bytes()


@given(st.text(st.characters(codec="utf-8")))
@settings(deadline=None, max_examples=200)
def test_codes_and_subword_lists_lose_nothing(text):
    for vocab in (SubwordNmtVocabulary(CODES), Tensor2TensorVocabulary(SUBWORDS.encode())):
        (tokens,) = vocab.encode([text])
        assert vocab.decode([tokens]) == [text] and vocab.controls.isdisjoint(tokens)


def test_a_real_subword_list_is_matched_greedily():
    vocab = load_vocabulary(shared("formats/t2t/vocab.translate_ende_wmt32k.32768.subwords"))
    assert (vocab.size, vocab.eos) == (33_708, 1)
    assert vocab.segment(["the house, a_b"])[0][:3] == ["the_", "house_", ", _"]


def test_marian_tokens_that_yaml_would_misread(tmp_path):
    odd = ["no", "true", "010", "1.0", "<<", "=", "\x85", "\u2028", "null", '"', "a:", "#", "\\", "x" * 1100, "{"]
    unquoted = "".join(f"{token}: {number}\r\n" for number, token in enumerate(["\ufeff</s>", "<unk>", *odd[:8]]))
    (tmp_path / "v.YML").write_bytes(f'{unquoted}"\\"": 10\n? long\n: 11'.encode())
    assert load_vocabulary(tmp_path / "v.YML").pieces[2:] == [*odd[:8], '"', "long"]
    written = MarianVocabulary.of(["</s>", "<unk>", *odd])
    assert written.pieces[2:] == odd == list(YAML(typ="safe", pure=True).load(written.data))[2:]
    assert written.encode(["no </s> unheard"]) == [[2, 1, 1]]
    (tmp_path / "v.json").write_text(json.dumps({"</s>": 0, "<unk>": 1, "words": 3}))
    with pytest.raises(UserError, match="gap"):
        load_vocabulary(tmp_path / "v.json")


def test_real_lists_have_their_tools_ids():
    marian, eole = (
        load_vocabulary(shared(f"formats/{name}")) for name in ("marian/vocab.en.yml", "eole/vocab-train.src")
    )
    assert (marian.size, marian.eos, marian.unk, marian.encode([", 2000"])) == (2000, 0, 1, [[4, 342]])
    assert eole.pieces[:6] == ["<unk>", "<blank>", "<s>", "</s>", "the", ","] and eole.size % 8 == 0
