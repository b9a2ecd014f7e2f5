"""What we export computes, in the other library and from raw text, what we compute; and it opens here again."""

import json
import sys

import ctranslate2
import numpy as np
import pytest
import torch
import transformers
from helpers import bert_folder, logits, other_domain, scrambled, shared, write_pairs, zh_documents
from torch.testing import assert_close

import seqsmith
from seqsmith.config import build
from seqsmith.convert.hf.tokenizer import write_tokenizer
from seqsmith.utils import UserError
from seqsmith.vocab import learn_vocabulary, load_vocabulary
from seqsmith.vocab.grow import grow_vocabulary

SOURCE, TARGET = "The old dog sees Pharmacokinetics 🙂 42.", "Der Hund sieht ≥ 3 Pharmakokinetik."
PRE_NORM = {"preset": "marian-base", "model.norm_place": "pre", "model.tied": "output", "model.decoder_layers": 2}
LLAMA = {"model.norm_place": "pre", "model.kv_heads": 1, "model.rope_base": 500.0, "model.activation": "swish"}
CASES = [
    # The modern presets differ only in size.
    ("translation", {"preset": "small"}, "T5GemmaForConditionalGeneration"),
    ("denoising", {"preset": "tiny", "model.tied": "none"}, "T5GemmaForConditionalGeneration"),
    ("lm", {"preset": "base"}, "Gemma2ForCausalLM"),
    ("mlm", {"preset": "big"}, "EuroBertForMaskedLM"),
    ("translation", {"preset": "marian-base"}, "MarianMTModel"),
    ("denoising", {"preset": "marian-base"}, "MarianMTModel"),
    ("translation", {"preset": "bart-base"}, "BartForConditionalGeneration"),
    ("denoising", {"preset": "bart-base", "model.eos_start": True}, "BartForConditionalGeneration"),
    ("lm", {"preset": "eole-lm"}, "GPT2LMHeadModel"),
    ("mlm", {"preset": "bert-base"}, "BertForMaskedLM"),
    ("translation", PRE_NORM, "PegasusForConditionalGeneration"),
    ("lm", LLAMA, "LlamaForCausalLM"),
]


@pytest.fixture
def grown(train, tmp_path, pairs):
    def make(task, changes):
        old, new = train(task=task, steps=1, **changes), write_pairs(tmp_path, other_domain(pairs[:50]), "new")
        quick = {"steps": 1, "replay": 0, "validation.held_out": 0, "add_tokens": 30}
        return scrambled(seqsmith.continue_training(old, train=new, out=tmp_path / "grown", **quick))

    return make


def example_of(model):
    texts = (SOURCE, TARGET) if model.settings.task == "translation" else (SOURCE,)
    return model.task.scored(model.task.encode([texts])[0])[0]


@torch.no_grad()
@pytest.mark.parametrize(("task", "changes", "class_name"), CASES)
def test_every_preset_exports_after_growth(grown, cli, tmp_path, task, changes, class_name):
    with torch.enable_grad():
        run = grown(task, changes)
    model, hf, ct2 = seqsmith.load(run, precision="fp32"), tmp_path / "hf", tmp_path / "ct2"
    for kind, out in (("hf", hf), ("ctranslate2", ct2)):
        status, _, err = cli("export", run, "--format", kind, "--out", out)
        assert status == 0 and "Checked in" in err and "warning" not in err, err

    auto = {"lm": "CausalLM", "mlm": "MaskedLM"}.get(task, "Seq2SeqLM")
    stock, tokenizer = (
        getattr(transformers, f"AutoModelFor{auto}").from_pretrained(hf),
        transformers.AutoTokenizer.from_pretrained(hf),
    )
    vocab, encoded, example = model.vocab, tokenizer(SOURCE, return_tensors="pt"), example_of(model)
    ids = encoded.input_ids[0].tolist()
    assert type(stock).__name__ == class_name and max(ids) >= load_vocabulary(tmp_path / "run").size
    assert ids == [vocab.bos] * (task != "translation") + vocab.encode([SOURCE])[0] + [vocab.eos] * (task != "lm")
    assert tokenizer.decode(ids, skip_special_tokens=True) == SOURCE
    inputs = {"input_ids": torch.tensor(np.array([example.target]))}
    if task == "translation":
        inputs = encoded | {"labels": tokenizer(text_target=TARGET, return_tensors="pt").input_ids}
    elif task == "denoising":
        inputs = {"input_ids": torch.tensor(np.array([example.source])), "decoder_input_ids": inputs["input_ids"]}
        inputs["decoder_input_ids"][0, 0] = stock.generation_config.decoder_start_token_id
    theirs = stock(**inputs).logits[0, slice(None) if example.rows is None else example.rows, : vocab.size]
    assert_close(theirs, logits(model, example), rtol=1e-3, atol=1e-3)

    if task == "translation":
        (ours,) = model.translate([SOURCE], beam=1, protect=False)
        limit = int((len(ids) - 1) * model.settings.decoding.length_ratio) + 10
        assert (
            tokenizer.decode(
                stock.generate(**encoded, num_beams=1, max_length=limit + 1)[0], skip_special_tokens=True
            ).strip()
            == ours
        )
        assert seqsmith.load(run, engine="ctranslate2").translate([SOURCE], beam=1, protect=False) == [ours]
    elif task == "lm":
        banned = [[vocab.piece(token)] for token in vocab.controls - {vocab.eos}]
        options = {"max_length": 8, "include_prompt_in_result": False, "suppress_sequences": banned}
        (result,) = ctranslate2.Generator(str(ct2)).generate_batch([list(map(vocab.piece, ids))], **options)
        assert model.generate([SOURCE], max_new_tokens=8) == [
            (SOURCE + vocab.decode_after(result.sequences_ids)[0]).strip()
        ]
    else:
        assert vocab.find("[MASK]") in tokenizer("The [MASK] dog").input_ids
    for again in (seqsmith.load(hf), seqsmith.load(ct2)):
        assert again.settings.task == task
        assert_close(logits(again, example_of(again)), logits(model, example), rtol=1e-3, atol=1e-3)


def test_marian_gets_what_it_can_hold_and_refuses_the_rest(grown, train, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymarian", None)  # so that it is not found, even where it is installed
    run = grown("translation", PRE_NORM | {"model.embedding_norm": True})
    status, _, err = cli("export", run, "--format", "marian", "--out", tmp_path / "marian")
    assert status == 0 and "not checked" in err
    scores = [
        seqsmith.load(path, precision="fp32").score([SOURCE], [TARGET])
        for path in (run, tmp_path / "marian" / "model.npz")
    ]
    assert scores[0] == scores[1]
    assert (
        "--model.positions is rotary"
        in cli("export", train("rotary"), "--format", "marian", "--out", tmp_path / "no")[2]
    )
    odd = train("odd", **{"model.norm": "layer"})
    assert "--model.norm is layer, not rms" in cli("export", odd, "--format", "hf", "--out", tmp_path / "no")[2]
    assert "exists" in cli("export", run, "--format", "marian", "--out", tmp_path / "marian")[2]
    assert not list(tmp_path.glob("*no*"))


def test_the_self_check_can_fail(train, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "seqsmith.convert.portable.PortableModel.rescale_embeddings",
        lambda self, scaled: self.change(scale_embeddings=scaled),
    )
    with pytest.raises(UserError, match="differ"):
        seqsmith.export(scrambled(train(task="lm", preset="eole-lm")), "hf", tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


def test_int8_and_the_engine_translate_as_the_model_does(demo, trained, pairs, tmp_path, cli, capsys):
    lines = [english for english, _ in pairs[:30]]
    ours = trained.translate(lines)
    assert seqsmith.load(seqsmith.export(demo[0], "ctranslate2", tmp_path / "int8", "int8")).translate(lines) == ours
    for first in (True, False):
        capsys.readouterr()
        model = seqsmith.load(demo[0], engine="ctranslate2", int8=first)
        assert ("Converting" in capsys.readouterr().err) == first
        assert model.translate(["", *lines, " ".join(lines[:2])]) == ["", *ours, " ".join(ours[:2])]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "multi30k/bpe8k.model", "formats/bart/sp_model_unigram_8K.model"])
def test_an_exported_tokenizer_gives_the_same_ids_on_real_text(kind, tmp_path):
    lines = [*shared("medical-ende/dev.de").read_text().splitlines(), *zh_documents(20), " a  <s> <unk> <0x41> b "]
    vocab = load_vocabulary(shared(kind)) if "/" in kind else learn_vocabulary(lines[:200], kind, 1000)
    vocab = grow_vocabulary(vocab, [(line,) for line in lines[200:400]], 200)
    write_tokenizer(tmp_path, vocab, build({"task": "lm", "max_length": 512}), vocab.eos)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(lines, add_special_tokens=False).input_ids
    assert sum(own != other for own, other in zip(vocab.encode(lines), theirs, strict=True)) == 0


def test_a_bert_vocabulary_serves_the_fill_mask_pipeline(train, tmp_path):
    run = scrambled(train(task="mlm", preset="bert-base", **{"vocab.path": bert_folder(tmp_path / "bert")}))
    folder = seqsmith.export(run, "hf", tmp_path / "hf")
    (best, *_), line = seqsmith.load(run, precision="fp32").candidates(["我[MASK]去"])[0][0], "我[MASK]去"
    (theirs,) = transformers.pipeline("fill-mask", str(folder))(line, top_k=1)
    assert theirs["score"] == pytest.approx(best.probability, rel=1e-3)
    assert "auto_map" not in json.loads((folder / "config.json").read_text())
