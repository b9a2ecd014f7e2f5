"""Other tools' models open here, and compute what they compute there."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import CPU, bert_folder, logits, other_domain, records, shared, write, write_pairs
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer
from torch.testing import assert_close

import seqsmith
from seqsmith.convert.locate import open_vocabulary
from seqsmith.inference.search import banned_tokens
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example
from seqsmith.vocab import learn_vocabulary

TEXT = "The old dog sees a small house."
STACKS = {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
STACKS |= {"d_model": 32, "max_position_embeddings": 128}
ONE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
CLASSES = {
    "BartForConditionalGeneration": STACKS | {"decoder_layers": 1},
    "MarianMTModel": STACKS | {"scale_embedding": True, "activation_function": "swish", "eos_token_id": 0},
    "BertForMaskedLM": ONE,
    "RobertaForMaskedLM": ONE | {"type_vocab_size": 1},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 2, "eos_token_id": 2},
    "LlamaForCausalLM": ONE | {"num_key_value_heads": 2, "rope_theta": 500.0, "bos_token_id": 0},
}


def tiny(class_name, folder, pairs):
    """Saved by transformers itself, with a tokenizer of the kind that the published ones have."""
    folder.mkdir()
    options, (english, german) = dict(CLASSES[class_name]), zip(*pairs[:200], strict=True)
    if class_name == "BertForMaskedLM":
        size = len((bert_folder(folder) / "vocab.txt").read_text().splitlines())
    elif class_name == "MarianMTModel":
        sides = [learn_vocabulary(texts, "unigram", 400) for texts in (english, german)]
        for name, side in zip(("source", "target"), sides, strict=True):
            (folder / f"{name}.spm").write_bytes(side.data)
        pieces = ["</s>", "<unk>", *dict.fromkeys(sides[0].pieces[5:] + sides[1].pieces[5:]), "<pad>"]
        (folder / "vocab.json").write_text(json.dumps({piece: token for token, piece in enumerate(pieces)}))
        size = len(pieces)
        options |= {"pad_token_id": size - 1, "decoder_start_token_id": size - 1}
    else:
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(
            english, 350, show_progress=False, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        )
        tokenizer.save_model(str(folder)) if class_name == "GPT2LMHeadModel" else tokenizer.save(
            str(folder / "tokenizer.json")
        )
        size = tokenizer.get_vocab_size() + 6 * (class_name == "LlamaForCausalLM")  # a padded table
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    stock = kind(kind.config_class(vocab_size=size, **options)).eval().requires_grad_(False)
    for name, weight in stock.named_parameters():
        if class_name != "MarianMTModel" or "embed_positions" not in name:
            weight.add_(torch.randn_like(weight) * 0.1)
    if class_name == "MarianMTModel":
        stock.model.shared.weight[-1] = 0
        stock.final_logits_bias.normal_()
    stock.save_pretrained(folder)
    return stock


@torch.no_grad()
def assert_same_logits(model, stock, text, tolerance):
    task, vocab = model.settings.task, model.vocab
    tokens = [vocab.bos, *vocab.encode([text])[0], vocab.eos]
    if task in ("lm", "mlm"):
        example, theirs = Example(None, tokens, tokens), stock(torch.tensor([tokens])).logits[0]
    else:  # transformers makes the decoder's input from the labels, in its own way
        (example,) = model.task.scored(model.task.encode([(text,) * (1 + (task == "translation"))])[0])
        labels = torch.tensor([tokens[task == "translation" :]])
        theirs = stock(torch.tensor(np.array([example.source])), labels=labels).logits[0, task == "denoising" :]
        theirs = theirs[:, : vocab.size]  # after growth, Marian's padding row has to be added again at the end
    assert_close(logits(model, example), theirs, rtol=tolerance, atol=tolerance)


def assert_continues(name, task, tmp_path, pairs, **changes):
    files = write_pairs(tmp_path, other_domain(pairs[:100]))[: 1 + (task == "translation")]
    changes |= {"unit": "line"} if task == "mlm" else {}
    run = seqsmith.continue_training(
        name, train=files, out=tmp_path / "next", **{"validation.metrics": "loss"} | changes
    )
    first, last = (record["loss"] for record in records(run, "valid"))
    assert last < first
    return run


@pytest.mark.parametrize("class_name", CLASSES)
def test_each_class_opens_continues_and_goes_back(class_name, tmp_path, pairs):
    stock = tiny(class_name, tmp_path / "hf", pairs)
    model = seqsmith.load(tmp_path / "hf")
    assert_same_logits(model, stock, TEXT, 1e-4)
    assert open_vocabulary(tmp_path / "hf").data == model.vocab.data
    run = assert_continues(
        tmp_path / "hf", model.settings.task, tmp_path, pairs, steps=5, add_tokens=10, batch_tokens=256
    )
    back = seqsmith.export(run, "hf", tmp_path / "back")
    assert json.loads((back / "config.json").read_text())["architectures"] == [class_name]
    assert_same_logits(
        seqsmith.load(run, precision="fp32"),
        getattr(transformers, class_name).from_pretrained(back),
        "Pharmakokinetik",
        1e-3,
    )
    if class_name == "MarianMTModel":
        for folder, vocab in ((tmp_path / "hf", model.vocab), (back, seqsmith.load(run).vocab)):
            tokenizer = transformers.MarianTokenizer.from_pretrained(folder)
            assert tokenizer(TEXT).input_ids[:-1] == vocab.source.encode([TEXT])[0] != vocab.encode([TEXT])[0]


def with_generation(folder, **settings):
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def generated(folder, model, **options):
    """Return the tokens that transformers writes for TEXT, less the end token, under our usual bans."""
    lm, vocab = model.settings.task == "lm", model.vocab
    stock = (transformers.AutoModelForCausalLM if lm else transformers.AutoModelForSeq2SeqLM).from_pretrained(folder)
    tokens = vocab.source.encode([TEXT])[0]
    tokens = model.task.format.prompt(tokens) if lm else [*tokens, vocab.eos]
    usual = [*banned_tokens(vocab, CPU, not lm).tolist(), *range(vocab.size, stock.config.vocab_size)]
    options["suppress_tokens"] = usual + (stock.generation_config.suppress_tokens or [])
    output = stock.generate(torch.tensor([tokens]), attention_mask=torch.ones(1, len(tokens)), **options)[0].tolist()
    return [token for token in output[len(tokens) if lm else 1 :] if token != vocab.eos]


@pytest.mark.parametrize("class_name", ["MarianMTModel", "GPT2LMHeadModel"])
@pytest.mark.parametrize(
    "name", ["no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "min_length", "min_new_tokens"]
)
def test_generation_settings_act_as_in_transformers_and_go_back(class_name, name, tmp_path, pairs, capsys):
    stock = tiny(class_name, folder := tmp_path / "hf", pairs)
    lm, eos = class_name == "GPT2LMHeadModel", stock.config.eos_token_id
    if name.startswith("min_"):  # Make the model end as soon as it may.
        if lm:
            stock.transformer.ln_f.bias += 50 * stock.lm_head.weight[eos]
        else:
            stock.final_logits_bias[0, eos] = 50
        stock.save_pretrained(folder)
    with_generation(folder, num_beams=1, forced_eos_token_id=None)
    model = seqsmith.load(folder)
    vocab = model.vocab
    limit = 20 if lm else len(vocab.source.encode([TEXT])[0]) * 3 + 10
    before = generated(folder, model, max_new_tokens=limit)
    values = {"no_repeat_ngram_size": 2, "min_length": 18, "min_new_tokens": 5}
    values |= {"bad_words_ids": [before[1:3], before[-1:], [eos]], "suppress_tokens": before[:1]}
    with_generation(folder, **{name: values[name]})
    expected = generated(folder, model, max_new_tokens=limit)
    assert expected != before and len(expected) > 1

    back = seqsmith.export(folder, "hf", tmp_path / "back")
    assert generated(back, model, max_new_tokens=limit) == expected
    for path in (folder, back):
        if lm:
            text = (TEXT + vocab.decode_after([expected])[0]).strip()
            assert seqsmith.load(path).generate([TEXT], max_new_tokens=limit) == [text]
        else:
            for engine in ("torch", "ctranslate2"):
                found = seqsmith.load(path, engine=engine).translate([TEXT], protect=False)  # A random model loops.
                assert found == [vocab.decode([expected])[0].strip()]
    assert "not applied" not in capsys.readouterr().err


def test_a_language_models_sampling_and_beam_are_its_defaults_and_flags_override_them(tmp_path, pairs):
    tiny("GPT2LMHeadModel", folder := tmp_path / "hf", pairs)
    plain = seqsmith.load(folder)
    sampled = plain.generate([TEXT], temperature=0.7, top_k=50, top_p=0.9, max_new_tokens=9)
    searched = plain.generate([TEXT], beam=3, max_new_tokens=9)
    assert len({*sampled, *searched, *plain.generate([TEXT], max_new_tokens=9)}) == 3
    with_generation(folder, do_sample=True, temperature=0.7, top_p=0.9, max_new_tokens=9)
    model = seqsmith.load(folder)
    assert model.generate([TEXT]) == sampled and model.generate([TEXT], beam=3) == searched
    with_generation(folder, do_sample=False, num_beams=3)
    model = seqsmith.load(folder)
    assert model.generate([TEXT]) == searched
    assert model.generate([TEXT], temperature=0.7, top_k=50, top_p=0.9) == sampled


@pytest.mark.parametrize(
    ("class_name", "settings", "named"),
    [
        (
            "MarianMTModel",
            {"encoder_repetition_penalty": 1.2, "do_sample": True, "forced_bos_token_id": 0, "max_length": 30},
            "encoder_repetition_penalty, do_sample, forced_bos_token_id, max_length",
        ),
        ("MarianMTModel", {"repetition_penalty": 1.0, "renormalize_logits": True, "max_length": 512}, None),
        ("GPT2LMHeadModel", {"do_sample": True, "min_p": 0.1, "eos_token_id": [2, 7]}, "min_p"),
        ("BartForConditionalGeneration", {"no_repeat_ngram_size": 3, "forced_bos_token_id": 0}, "no_repeat_ngram_size"),
    ],
)
def test_generation_settings_that_are_not_applied_are_named(class_name, settings, named, tmp_path, pairs, capsys):
    tiny(class_name, folder := tmp_path / "hf", pairs)
    with_generation(folder, **settings)
    seqsmith.load(folder)
    assert re.findall("not applied here: (.*)", capsys.readouterr().err) == ([named] if named else [])
    with_generation(folder, bad_words_ids=[3])
    with pytest.raises(UserError, match="bad_words_ids"):
        seqsmith.load(folder)


class RunsCode:
    def __reduce__(self):
        return print, ("this ran",)


def test_what_cannot_be_opened_is_named(tmp_path, pairs, capsys):
    tiny("LlamaForCausalLM", folder := tmp_path / "hf", pairs)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    up = "model.layers.1.mlp.up_proj.weight"
    for options, tensors, message in [
        ({}, {up: None}, f"the tensor {up} is missing"),
        ({}, {"lm_head.weight": None}, "the tensor lm_head.weight is missing"),
        ({}, {up: torch.zeros(3, 3)}, f"the tensor {up} is [3, 3]"),
        ({}, {"model.adapter.weight": torch.zeros(1)}, "model.adapter.weight has no place"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type is yarn"),
        ({"hidden_act": "mish"}, {}, "hidden_act is mish"),
        ({"head_dim": 16}, {}, "o_proj.weight is [32, 32], and should be [32, 64]"),
        ({"num_hidden_layers": 10**9}, {}, "model.layers"),
        ({"model_type": "mamba"}, {}, "model_type is mamba"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | options))
        save_file(
            {name: one for name, one in (weights | tensors).items() if one is not None}, folder / "model.safetensors"
        )
        with pytest.raises(UserError, match=re.escape(message)):
            seqsmith.load(folder)

    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    assert seqsmith.load(folder).score([TEXT])[0] < 0
    torch.save({"x": RunsCode()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="plain tensors"):
        seqsmith.load(folder)
    assert "this ran" not in capsys.readouterr().out


def test_a_model_trained_by_marian_scores_and_translates_as_there(cli, tmp_path):
    folder = shared("formats/marian/tiny")
    _, out, _ = cli("score", folder / "model.npz", "--test", folder / "source.en", folder / "target.de")
    assert np.loadtxt(out.splitlines()) == pytest.approx(np.loadtxt(folder / "scores.txt"), abs=1e-3)
    as_marian = "--beam", 6, "--length-penalty", 0.6, "--no-protect"
    _, out, _ = cli("translate", folder, *as_marian, "--input", folder / "source.en")
    assert out == (folder / "beam6.de").read_text()

    arrays = dict(np.load(folder / "model.npz"))
    del arrays["decoder_l1_ffn_W2"]
    np.savez(tmp_path / "model.npz", **arrays)
    assert "cannot tell which vocabulary" in cli("translate", tmp_path / "model.npz")[2]
    shutil.copy(folder / "vocab.yml", tmp_path)
    assert "decoder_l1_ffn_W2 is missing" in cli("translate", tmp_path / "model.npz")[2]
    assert "cannot be read" in cli("translate", write(tmp_path / "text.npz", ["text"]))[2]


@pytest.mark.outside
@pytest.mark.parametrize(
    "name",
    [
        "facebook/bart-base",
        "google-bert/bert-base-chinese",
        "FacebookAI/roberta-base",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M",
    ],
)
def test_published_models_open_by_name(name, tmp_path, pairs):
    model = seqsmith.load(name)
    auto = {"lm": "CausalLM", "mlm": "MaskedLM", "denoising": "Seq2SeqLM"}[model.settings.task]
    stock = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(name, dtype=torch.float32)
    assert_same_logits(model, stock, text := TEXT + " 我今天去北京。", 1e-3)
    assert (
        model.vocab.encode([text])[0]
        == transformers.AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False).input_ids
    )
    assert_continues(name, model.settings.task, tmp_path, pairs, steps=4, batch_tokens=192, add_tokens=8)
    shutil.rmtree(tmp_path / "next")
