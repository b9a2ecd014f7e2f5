"""Each family computes here what it computes in transformers, from raw text, and goes back as the model that it was."""

import contextlib
import json
import re
import shutil

import pytest
import torch
import transformers
from helpers import CPU, logits, other_domain, write_pairs
from published import FAMILIES, M2M, MBART_50, TEMPLATE, published
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import seqsmith
from seqsmith.convert import locate
from seqsmith.convert.hf import layouts, writing
from seqsmith.convert.loading import open_model
from seqsmith.inference.search import banned_tokens
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example

SOURCE, TARGET = "The old dog sees a small house.", "Der alte Hund sieht ein kleines Haus."
PREFIXES = {"t5": "translate English to German: ", "madlad": "<2de> "}
CODES = {"nllb": ("eng_Latn", "deu_Latn"), "m2m": ("en", "de"), "mbart": ("en_XX", "de_DE")}
CODES["mbart50"] = CODES["mbart"]
VARIED = {"no_repeat_ngram_size": 2}  # A random model would otherwise write one token again and again.
QUICK = {"steps": 2, "batch_tokens": 128, "precision": "fp32", "validation.held_out": 0}


def in_transformers(folder):
    class_name = json.loads((folder / "config.json").read_text())["architectures"][0]
    stock = getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32)
    return stock, transformers.AutoTokenizer.from_pretrained(folder)


def plainly(model):
    """Return the decoding settings for a short output, without the checks that would mend a random model's."""
    return {"max_new_tokens": 20} if model.settings.task == "seq2seq" else {"protect": False}


def greedy(stock, tokenizer, model, inputs, **options):
    """Return the text that transformers writes, if it may not write the control tokens that our search never does."""
    one_line, stops = stock.config.is_encoder_decoder, {*map(model.vocab.find, model.settings.model.stop_pieces)}
    pieces = [model.vocab.piece(token) for token in banned_tokens(model.vocab, CPU, one_line).tolist()]
    known = tokenizer.get_vocab()
    banned = set(range(stock.config.vocab_size)) - {known[piece] for piece in known.keys() - pieces}
    options = {"num_beams": 1, "do_sample": False, "forced_eos_token_id": None} | VARIED | options
    output = stock.generate(**inputs, bad_words_ids=[[token] for token in banned - stops], **options)[0]
    return tokenizer.decode(output, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


@torch.no_grad()
def assert_alike(name, model, folder, source=SOURCE, target=TARGET):
    """Compare tokens, logits and greedy output with those of the folder in transformers."""
    (stock, tokenizer), vocab = in_transformers(folder), model.vocab
    if not stock.config.is_encoder_decoder:
        inputs, lm = tokenizer(source, return_tensors="pt"), model.settings.task == "lm"
        (tokens,) = vocab.encode([source])
        tokens = model.task.format.prompt(tokens) if lm else model.task.format.source(tokens)
        assert inputs.input_ids.tolist() == [tokens]
        assert_close(logits(model, Example(None, tokens, tokens)), stock(**inputs).logits[0], rtol=1e-3, atol=1e-3)
        if lm:
            ours = model.generate([source], max_new_tokens=12, temperature=0, **VARIED)
            assert ours == [greedy(stock, tokenizer, model, inputs, max_new_tokens=12)]
        return

    asked = {"from_": "en", "to": "de"} if name in CODES | PREFIXES else {}
    task = model.task.directed(model.task.languages.direction(asked.get("from_"), asked.get("to")))
    if name in CODES:
        tokenizer.src_lang, tokenizer.tgt_lang = CODES[name]
    inputs = tokenizer(PREFIXES.get(name, "") + source, return_tensors="pt")
    labels = tokenizer(text_target=target, return_tensors="pt").input_ids
    (example,) = task.scored(task.encode([(source, target)])[0])
    # An export of M2M-100 has its pieces in another order.
    ids = [tokenizer.convert_tokens_to_ids(piece) for piece in vocab.pieces] if name == "m2m" else range(vocab.size)
    assert inputs.input_ids.tolist() == [[ids[token] for token in example.source]]
    theirs = stock(**inputs, labels=labels).logits[0, len(task.format.target_prefix) - 1 :][: len(example.labels)]
    used = [token for token, piece in enumerate(vocab.pieces) if not piece.startswith(layouts.UNUSED)]
    assert_close(logits(model, example)[:, used], theirs[:, [ids[one] for one in used]], rtol=1e-3, atol=1e-3)

    tag, options = ids[task.format.target_prefix[-1]], {"min_new_tokens": len(task.format.target_prefix)}
    if name in CODES:
        options["decoder_start_token_id" if name == "mbart" else "forced_bos_token_id"] = tag
    model = model.between(**asked)
    asked = plainly(model)
    limit = model.task.output_limit(len(vocab.encode([source])[0]), model.decoding(**asked))
    options["max_new_tokens"] = limit + len(task.format.target_prefix) - 1
    expected = greedy(stock, tokenizer, model, inputs, **options)
    assert model.translate([source], beam=1, **asked, **VARIED) == [expected]


def run_snippet(folder, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    capsys.readouterr()
    with contextlib.chdir(folder):
        exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_agrees_with_transformers_both_ways(name, tmp_path, pairs, capsys):
    published(name, folder := tmp_path / "hf", pairs)
    model = seqsmith.load(folder)
    assert_alike(name, model, folder)

    files = write_pairs(tmp_path, other_domain(pairs[:60]))
    given = {"languages": ["en", "de"]} if name in CODES | PREFIXES else {"unit": "line"} if name == "xlm-r" else {}
    files = files if len(model.settings.model.stacks.split("-")) == 2 else files[:1]
    run = seqsmith.continue_training(folder, train=files, out=tmp_path / "run", add_tokens=20, **QUICK, **given)
    shutil.rmtree(folder)  # The checkpoints carry all that an export needs.
    back, trained = seqsmith.export(run, "hf", tmp_path / "back"), seqsmith.load(run, precision="fp32")
    assert json.loads((back / "config.json").read_text())["architectures"] == [FAMILIES[name][0]]
    assert max(trained.vocab.encode(["Pharmacokinetics"])[0]) >= model.vocab.size
    assert_alike(name, trained, back, "Pharmacokinetics sees the dog.", "Pharmakokinetik")
    assert (back / "LICENSE").read_text() == "Keep this notice.\n"
    assert "license: cc-by-nc-4.0" in (back / "README.md").read_text()
    run_snippet(back, capsys)

    run_snippet(seqsmith.export(run, "ctranslate2", tmp_path / "ct2"), capsys)
    (tmp_path / "ct2" / "README.md").write_text("Its owner has rewritten the card.")
    if trained.task.command == "translate":
        asked = VARIED | {"beam": 1} | plainly(trained)
        expected = trained.translate([SOURCE], **asked)
        for other in (seqsmith.load(run, engine="ctranslate2"), seqsmith.load(tmp_path / "ct2"), seqsmith.load(back)):
            assert other.translate([SOURCE], **asked) == expected


def test_nllbs_legacy_place_for_the_language_is_refused(tmp_path, pairs):
    published("nllb", folder := tmp_path / "hf", pairs)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"legacy_behaviour": True}))
    with pytest.raises(UserError, match="legacy_behaviour"):
        open_model(folder)


@pytest.mark.parametrize("spaced", [False, True])
def test_a_tokenizer_of_merges_adds_a_space_if_transformers_does(spaced, tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "Ġ": 1, "Ġa": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ a\n", encoding="utf-8")
    options = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": spaced}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)("a a")["input_ids"]
    assert layouts.published_tokenizer(tmp_path, {}).encode("a a").ids == theirs == [2 if spaced else 0, 2]


def test_the_languages_are_in_the_order_that_transformers_has():
    assert (MBART_50, M2M["m2m100"]) == (layouts.MBART_CODES, layouts.M2M_CODES)


@pytest.mark.parametrize("name", ["nllb", "m2m", "mbart50"])
def test_a_new_language_goes_out_with_its_tag(name, tmp_path, pairs, capsys):
    published(name, folder := tmp_path / "hf", pairs)
    files = write_pairs(tmp_path, pairs[:60])
    run = seqsmith.continue_training(folder, train=files, out=tmp_path / "run", languages=["en", "aym"], **QUICK)
    back, model = seqsmith.export(run, "hf", tmp_path / "back"), seqsmith.load(run, precision="fp32")
    (stock, tokenizer), tag = in_transformers(back), model.vocab.pieces[-1]
    assert "aym" in tag and stock.generation_config.forced_bos_token_id == tokenizer.convert_tokens_to_ids(tag)
    limit = model.task.output_limit(len(model.vocab.encode([SOURCE])[0]), model.decoding())
    inputs = tokenizer(SOURCE, return_tensors="pt")
    expected = greedy(stock, tokenizer, model, inputs, max_new_tokens=limit + 1, min_new_tokens=2)
    for one in (model, seqsmith.load(back)):
        assert one.translate([SOURCE], beam=1, protect=False, **VARIED) == [expected]
    run_snippet(back, capsys)


def test_a_sharded_chat_model_in_bf16_goes_back_as_it_came(tmp_path, pairs, capsys):
    stock = published("qwen3", folder := tmp_path / "hf", pairs).bfloat16()
    (folder / "model.safetensors").unlink()
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    stock.generation_config.update(**sampling)
    stock.save_pretrained(folder, max_shard_size="30KB")
    checkpoint = open_model(folder)
    assert {weight.dtype for weight in checkpoint.imported.values()} == {torch.bfloat16}
    imported = checkpoint.settings.model
    assert (imported.chat_template, imported.context_length) == (TEMPLATE, 8192)
    assert (checkpoint.vocab.piece(checkpoint.vocab.eos), imported.stop_pieces) == ("<|im_end|>", ["<|endoftext|>"])

    back = seqsmith.export(folder, "hf", tmp_path / "back")
    assert "within 0 of the original's" in capsys.readouterr().err
    assert_close(load_file(back / "model.safetensors"), stock.state_dict(), rtol=0, atol=0)
    files = write_pairs(tmp_path, pairs[:60])[:1]
    for steps in (1, 2):  # The second resumes.
        run = seqsmith.continue_training(folder, train=files, out=tmp_path / "run", **QUICK | {"steps": steps})
    (_, before), messages = in_transformers(folder), [{"role": "user", "content": SOURCE}]
    for export in (back, seqsmith.export(run, "hf", tmp_path / "trained")):
        again, after = in_transformers(export)
        assert again.config.max_position_embeddings == after.model_max_length == 8192
        assert after.apply_chat_template(messages) == before.apply_chat_template(messages)
        assert (after.special_tokens_map, len(after)) == (before.special_tokens_map, len(before))
        assert again.generation_config.to_diff_dict().items() >= (sampling | {"eos_token_id": [0, 2]}).items()


def test_the_pooler_and_the_segments_go_back(tmp_path, pairs):
    stock = published("xlm-r", folder := tmp_path / "hf", pairs)
    torch.manual_seed(0)
    pooler = {"roberta.pooler.dense.weight": torch.randn(32, 32), "roberta.pooler.dense.bias": torch.randn(32)}
    tensors = load_file(folder / "model.safetensors") | pooler
    tensors["roberta.embeddings.token_type_embeddings.weight"] = torch.randn(2, 32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stock.config.type_vocab_size = 2
    stock.config.save_pretrained(folder)
    assert_close(load_file(seqsmith.export(folder, "hf", tmp_path / "back") / "model.safetensors"), tensors)
    files = write_pairs(tmp_path, pairs[:60])[:1]
    run = seqsmith.continue_training(folder, train=files, out=tmp_path / "run", unit="line", **QUICK)
    trained = load_file(seqsmith.export(run, "hf", tmp_path / "trained") / "model.safetensors")
    assert all(torch.equal(trained[name], tensors[name]) for name in tensors if re.search("pooler|token_type", name))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ("seqsmith.convert.hf.generation.as_published", "repetition_penalty is None"),
        ("seqsmith.convert.hf.tokenizer.default_template", "chat_template is None"),
        ("seqsmith.convert.hf.reading.to_settings", "differ from the original's"),
    ],
)
def test_the_check_notices_what_the_original_has_and_the_export_lacks(broken, message, tmp_path, pairs, monkeypatch):
    published("qwen2", folder := tmp_path / "hf", pairs)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.2}')
    if broken.endswith("as_published"):
        monkeypatch.setattr(broken, lambda *_: {})
    elif broken.endswith("template"):
        monkeypatch.setattr(writing, "_tokenizer_options", lambda _, options: options | {"chat_template": None})
        monkeypatch.setattr(broken, lambda _: TEMPLATE)
    else:  # An import that misreads a weight gives an export that agrees with it.
        read = seqsmith.convert.hf.reading._tensors
        wrong = {"model.norm.weight": torch.ones(32)}
        monkeypatch.setattr("seqsmith.convert.hf.reading._tensors", lambda *given: read(*given) | wrong)
    with pytest.raises(UserError, match=message):
        seqsmith.export(folder, "hf", tmp_path / "back")


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen2", "madlad"])
def test_the_repetition_penalty_acts_as_in_transformers(name, tmp_path, pairs):
    published(name, folder := tmp_path / "hf", pairs)
    before = seqsmith.load(folder)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"repetition_penalty": 1.8}))
    model = seqsmith.load(folder)
    assert_alike(name, model, folder)
    if name == "qwen2":
        assert model.generate([SOURCE, "A"]) == [*model.generate([SOURCE]), *model.generate(["A"])]
        assert model.generate([SOURCE], beam=3) != before.generate([SOURCE], beam=3)
        assert model.generate([SOURCE]) != before.generate([SOURCE])
    else:
        assert model.translate([SOURCE], to="de", beam=1) != before.translate([SOURCE], to="de", beam=1)


def test_a_hub_name_may_have_a_revision_which_the_card_names(tmp_path, pairs, monkeypatch):
    folder, asked = tmp_path / "models--owner--name" / "snapshots" / "0123abc", []
    folder.parent.mkdir(parents=True)
    published("qwen2", folder, pairs)

    def download(name, revision, **_):
        asked.append((name, revision))
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    assert locate.open_vocabulary(locate.Path("owner/name@v1.0")).size and asked == [("owner/name", "v1.0")]
    files = write_pairs(tmp_path, pairs[:200])[:1]
    run = seqsmith.continue_training("owner/name@refs/pr/3", train=files, out="run", steps=2, batch_tokens=128)
    card = (seqsmith.export(run, "hf", "back") / "README.md").read_text()
    assert asked[-1] == ("owner/name", "refs/pr/3") and "base_model: owner/name" in card and "`0123abc`" in card
    assert "200 texts" in card and "| perplexity |" in card and "| `optimizer.lr` |" in card
    assert str(tmp_path) not in card


def test_a_chat_model_that_has_learnt_to_translate_goes_out_as_one(tmp_path, pairs, capsys):
    published("llama3", folder := tmp_path / "hf", pairs)
    files = write_pairs(tmp_path, pairs[:60])
    run = seqsmith.continue_training(folder, task="translation", train=files, out=tmp_path / "run", **QUICK)
    back, model = seqsmith.export(run, "hf", tmp_path / "back"), seqsmith.load(run, precision="fp32")
    assert in_transformers(back)[0].generation_config.max_new_tokens > 100
    assert "glossaries" in (back / "README.md").read_text()
    assert seqsmith.load(back).translate([SOURCE], **VARIED) == model.translate([SOURCE], **VARIED)
    run_snippet(back, capsys)


@pytest.mark.outside
@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "google/flan-t5-small",
        "FacebookAI/xlm-roberta-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_models_agree_with_transformers_both_ways(name, tmp_path, capsys):
    model, source = seqsmith.load(name), "The old dog sees 12 small houses near the river."
    assert_alike("t5" if "t5" in name else name, model, locate.locate(locate.Path(name))[0], source)
    back = seqsmith.export(name, "hf", tmp_path / "back")
    assert "of the original's" in capsys.readouterr().err and f"base_model: {name}" in (back / "README.md").read_text()
    assert_alike("t5" if "t5" in name else name, model, back, source)
    if "xlm" in name:
        (theirs,) = transformers.pipeline("fill-mask", name)("Berlin ist die <mask> von Deutschland.", top_k=1)
        assert model.fill(["Berlin ist die <mask> von Deutschland."]) == [theirs["sequence"]]
    run_snippet(back, capsys)
    shutil.rmtree(back)
