import json

import pytest
from helpers import final_tensors, same_tensors, shared, write

import seqsmith
from seqsmith.config.loading import read_settings
from seqsmith.utils import UserError
from seqsmith.vocab import given_vocabulary, load_vocabulary

pyonmttok = pytest.importorskip("pyonmttok")

TEXT = "WiFi costs $2,000 in THE U.S. for ｟name｠, was <s> and <unk>."
OPTIONS = ("joiner_annotate", "case_markup", "soft_case_regions", "preserve_placeholders", "preserve_segmented_tokens")


def test_learnt_codes_tokenise_as_pyonmttok_does_and_serve_eole_too(cli, train, pairs, tmp_path):
    text, out = write(tmp_path / "text", [*(target for _, target in pairs), TEXT]), tmp_path / "onmt"
    assert cli("vocab", "train", "--train", text, "--kind", "onmt", "--size", 300, "--out", out)[0] == 0
    vocab = load_vocabulary(out)
    assert 100 < vocab.size <= 300
    assert (tmp_path / "onmt.codes").read_text("utf-8").startswith("#version: 0.2\n")
    theirs = pyonmttok.Tokenizer("aggressive", bpe_model_path=f"{out}.codes", **dict.fromkeys(OPTIONS, True))
    (tokens,) = vocab.encode([TEXT])
    assert list(map(vocab.piece, tokens)) == theirs(TEXT)
    assert vocab.decode([tokens]) == [TEXT]
    assert vocab.decode(vocab.encode(["der\tHund\nsieht"])) == ["der Hund sieht"]

    whole = read_settings(None, {"vocab.path": f"{out}.vocab", "onmt.codes": out})
    assert given_vocabulary(whole).encode([TEXT]) == [tokens]
    files = {"task": "lm", "train": text, "vocab.path": f"{out}.vocab", "onmt.codes": f"{out}.codes"}
    from_files = train("files", **files)
    assert same_tensors(final_tensors(from_files), final_tensors(train(task="lm", train=text, vocab={"path": out})))
    train("files", **files, steps=8)
    for path in tmp_path.glob("onmt*"):
        path.unlink()
    assert seqsmith.load(from_files).generate(["Der HUND"], max_new_tokens=3)[0].startswith("Der HUND")


def test_eoles_files_get_eoles_ids():
    folder = shared("formats/eole")
    chosen = {"vocab.path": folder / "vocab-train.src", "onmt.codes": folder / "sample.bpe", "vocab.size": 1001}
    vocab = given_vocabulary(read_settings(None, chosen))
    assert [vocab.piece(token) for token in (0, 1, 2, 3, 7, 8, 1001, 1007)] == [
        *("<unk>", "<blank>", "<s>", "</s>", "the", ","),
        *("averyunlikelytoken0", "averyunlikelytoken6"),
    ]
    assert vocab.size == 1008
    plain = given_vocabulary(read_settings(None, chosen | {"onmt.case_markup": False}))
    assert plain.encode(["the"]) == [[4]]


def test_bad_files_are_named(tmp_path):
    codes, entries = write(tmp_path / "codes", ["#version: 0.2", "a b"]), write(tmp_path / "list", ["a\t3", "b c d"])
    for chosen, message in [((entries, codes), "list, line 2"), ((codes, entries), "list does not hold BPE codes")]:
        with pytest.raises(UserError, match=message):
            given_vocabulary(read_settings(None, dict(zip(("vocab.path", "onmt.codes"), chosen, strict=True))))
    content = {"options": {"mode": "space", "sp_model_path": str(codes)}, "codes": "", "tokens": ["<unk>", "</s>"]}
    with pytest.raises(UserError, match="sp_model_path"):
        load_vocabulary(write(tmp_path / "onmt.json", [json.dumps(content)]))
