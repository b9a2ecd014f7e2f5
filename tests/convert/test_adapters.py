"""PEFT loads a LoRA run's adapter, and computes what the run does."""

import json

import peft
import pytest
import torch
import transformers
from helpers import MICRO, other_domain, write_pairs
from test_importing import TEXT, assert_same_logits, tiny

import seqsmith
from seqsmith.utils import UserError

LORA = {name: value for name, value in MICRO.items() if not name.startswith("model.")}
LORA |= {"lora.rank": 2, "lora.alpha": 6, "optimizer.lr": 0.02, "steps": 3, "validation.held_out": 0, "replay": 0}


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("LlamaForCausalLM", {"add_tokens": 10}),
        ("GPT2LMHeadModel", {"lora.targets": ["query", "value", "down"]}),  # Its query, key and value are one layer.
        ("BertForMaskedLM", {"unit": "line"}),
        ("BartForConditionalGeneration", {}),
    ],
)
def test_the_adapter_goes_on_the_original_model(class_name, changes, tmp_path, pairs, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stock, files = tiny(class_name, tmp_path / "hf", pairs), write_pairs(tmp_path, other_domain(pairs[:50]))
    run = seqsmith.continue_training("hf", train=files[0], out="run", **LORA | changes)
    out, model = seqsmith.export(run, "peft", "adapter"), seqsmith.load(run, precision="fp32")
    assert "on the original model" in capsys.readouterr().err
    assert not (out / "model.safetensors").exists()
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == "hf"
    stock.resize_token_embeddings(model.vocab.size, mean_resizing=False)
    with pytest.raises(AssertionError):
        assert_same_logits(model, stock, TEXT, 1e-2)
    assert_same_logits(model, peft.PeftModel.from_pretrained(stock, out).get_base_model(), TEXT, 1e-4)


def test_an_adapter_of_our_own_model_comes_with_that_model(train, corpus, tmp_path):
    old = train("old")
    with pytest.raises(UserError, match=r"trained with --lora\.rank"):
        seqsmith.export(old, "peft", tmp_path / "none")
    run = seqsmith.continue_training(old, train=corpus, out=tmp_path / "run", add_tokens=5, **LORA)
    example = {"input_ids": torch.tensor([[300, 301, 3]]), "labels": torch.tensor([[302, 3]])}
    losses = []
    for format in ("hf", "peft"):
        stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(seqsmith.export(run, format, tmp_path / format))
        assert any("lora_A" in name for name in stock.state_dict()) == (format == "peft")
        losses.append(stock(**example).loss.item())
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
