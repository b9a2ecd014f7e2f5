"""A language model learns answers, conversations and translations, and is then used on them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import CHATML, MICRO, chat_vocabulary, prepared, records, stored, write, write_pairs

import seqsmith
from seqsmith.config.loading import read_yaml
from seqsmith.data.dataset import Loader
from seqsmith.utils import UserError

SHORT = {name: value for name, value in MICRO.items() if not name.startswith("model.")}
CAPITALS = {"France": "Paris", "Peru": "Lima", "Italy": "Rome", "Norway": "Oslo"}


def as_json(path, rows):
    return write(path, map(json.dumps, rows))


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def published(folder, pairs, template=CHATML):
    """A tiny Llama. Its end token is not the one that its template writes, as in a model that never learnt to chat."""
    vocab = chat_vocabulary(pairs)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **sizes, vocab_size=vocab.size, num_key_value_heads=2, bos_token_id=0, eos_token_id=1, initializer_range=0.1
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocab.tokenizer, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def chat(tmp_path_factory, pairs):
    """A run that has learnt some conversations by heart, and their file."""
    folder = tmp_path_factory.mktemp("chat")
    rows = [{"messages": talk(f"{land}?", f"{city}\nis it", "Again?", city)} for land, city in CAPITALS.items()]
    file = as_json(folder / "talks.jsonl", rows)
    settings = SHORT | {
        "steps": 80,
        "model.dropout": 0,
        "optimizer.lr": 0.01,
        "train": file,
        "valid": file,
        "out": folder / "run",
    }
    return seqsmith.continue_training(published(folder / "hf", pairs), **settings), file


def test_a_chat_model_answers_in_its_format_and_stops(chat, cli, tmp_path):
    run, file = chat
    model = seqsmith.load(run)
    assert model.generate(["Peru?", "", "Italy?"]) == ["Lima\nis it", "", "Rome\nis it"]
    assert model.generate([talk("Peru?", "Lima\nis it", "Again?")], beam=2) == ["Lima"]
    assert model.generate(["Peru?"], chat=False)[0].startswith("Peru?")
    assert cli("generate", run, "--input", write(tmp_path / "in.txt", ["Norway?"]))[1] == "Oslo\\nis it\n"
    assert list(map(json.loads, cli("generate", run, "--json", "--input", file)[1].splitlines())) == list(
        CAPITALS.values()
    )
    status, _, said = cli("generate", run, "--json", "--input", tmp_path / "in.txt")
    assert status == 2 and "line 1" in said
    with pytest.raises(UserError, match="this model takes 2,048"):
        model.generate(["Peru? " * 2000])


def test_scores_and_the_export_agree_with_transformers_on_every_answer(chat, tmp_path):
    run, file = chat
    stock, tokenizer = (
        kind.from_pretrained(run.parent / "hf")
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    messages = json.loads(file.read_text().splitlines()[0])["messages"]
    tokens = tokenizer.apply_chat_template(messages, return_dict=False)
    each = stock(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].detach()
    expected = 0
    for turn in (1, 3):
        start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False))
        expected += float(each[start - 1 : tokens.index(3, start)].sum())
    early = seqsmith.load(run / "checkpoints" / "step-0", precision="fp32")
    assert next(early.score_files([file])) == pytest.approx(expected, abs=1e-3)
    assert early.evaluate_files([file])["loss"] == pytest.approx(records(run, "valid")[0]["loss"], abs=1e-4)

    out = seqsmith.export(run, "hf", tmp_path / "hf")
    stock, tokenizer = (
        kind.from_pretrained(out) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    inputs = tokenizer.apply_chat_template(
        talk("Peru?"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    assert tokenizer.decode(stock.generate(**inputs)[0, inputs.input_ids.shape[1] :]) == "Lima\nis it<|end|>"
    assert seqsmith.load(out).generate(["Peru?"]) == ["Lima\nis it"]


def test_old_conversations_are_replayed_as_they_were(chat, tmp_path):
    run, file = chat
    new = as_json(tmp_path / "new.jsonl", [{"prompt": f"Spain{n}?", "completion": "Madrid"} for n in range(30)])
    other = as_json(tmp_path / "other.jsonl", [{"prompt": "Cuba?", "completion": "Havana"}])
    replayed = []

    class Watch(seqsmith.Callback):
        def on_start(self, run):
            replayed.extend(tuple(fields[-1]) for fields in stored(run.dataset))

    seqsmith.continue_training(
        run, **SHORT, train=new, out=tmp_path / "next", previous={"valid": other}, callbacks=[Watch()]
    )
    task = seqsmith.load(run).task
    assert {
        tuple(sides[-1])
        for sides in task.encode(
            [
                one.texts
                for one in prepared(tmp_path / "c", task="lm", train=file, valid=file, vocab={"path": run}).valid
            ]
        )
    } < set(replayed)


def test_a_new_model_learns_conversations_with_a_vocabulary_of_its_own(chat, train):
    _, file = chat
    run = train(task="lm", train=file, valid=file, steps=80, **{"model.dropout": 0})
    assert seqsmith.load(run).generate([talk("Italy?", "Rome\nis it", "Again?"), "Peru?"]) == ["Rome", "Lima\nis it"]


@pytest.mark.outside
def test_a_published_chat_model_answers_as_it_does_in_transformers():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", talk("Hi", "Hello!", "What is the capital of France?")
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    written = stock.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert written[-1] == tokenizer.eos_token_id
    assert seqsmith.load(name).generate([messages], max_new_tokens=30) == [tokenizer.decode(written[:-1])]


def test_each_kind_of_file_gives_the_same_examples(prepare, tmp_path, pairs):
    pairs = list(dict(pairs[:30]).items())
    (vocab := tmp_path / "tokenizer.json").write_bytes(chat_vocabulary(pairs).data)
    settings = {"task": "lm", "vocab.path": vocab, "validation.held_out": 0}
    kinds = [
        (write_pairs(tmp_path, pairs), {"unit": "pair"}),
        (write(tmp_path / "a.tsv", map("\t".join, pairs)), {"unit": "pair"}),
        (write(tmp_path / "b.csv", ["prompt,completion", *(f'"{a}","{b}"' for a, b in pairs)]), {}),
        (as_json(tmp_path / "c.jsonl", [{"q": a, "a": b} for a, b in pairs]), {"columns": ["q", "a"]}),
        (as_json(tmp_path / "d.jsonl", [{"prompt": a, "completion": b} for a, b in pairs]), {}),
        (as_json(tmp_path / "e.jsonl", [{"messages": talk(*pair)} for pair in pairs]), {}),
    ]
    first, *others = (prepare(files, **settings | own) for files, own in kinds)
    assert all(stored(other) == stored(first) for other in others)
    example = Loader(first, 50, 1).load().examples[0]
    prompt, answer = first.vocab.decode([example.target[: example.rows[0] + 1].tolist(), example.labels.tolist()])
    assert (prompt.removesuffix(" =>"), answer.strip()) in pairs
    assert example.labels[-1] == first.vocab.eos
    assert np.array_equal(example.target[example.rows[1:]], example.labels[:-1])
    lines = as_json(tmp_path / "f.jsonl", [{"q": "a\nb", "a": "c\n  d"}])
    assert prepare(lines, columns=["q", "a"], **settings).sample(1) == [("a\nb", "c\n  d")]


@pytest.mark.parametrize("task", [{"task": "lm", "unit": "pair"}, {"task": "seq2seq", "model.stacks": "decoder"}])
def test_the_length_limit_is_on_prompt_and_answer_together(prepare, tmp_path, task):
    files = write_pairs(tmp_path, [("a " * size + "x", "b " * size + "y") for size in range(1, 15)])
    settings = task | {"max_length": 24, "validation.held_out": 0, "vocab.size": 300, "strict": False}
    dropped, sliced = (prepare(files, overlong=how, **settings) for how in ("filter", "slice"))
    assert 0 < len(dropped.store) < len(sliced.store)
    assert max(example.length for example in Loader(dropped, 1000, 1).load().examples) in (23, 24)
    assert max(example.length for example in Loader(sliced, 1000, 1).load().examples) == 24


@pytest.mark.parametrize(("task", "template"), [("translation", None), ("seq2seq", CHATML)])
def test_a_language_model_becomes_a_translator_into_two_languages(task, template, pairs, tmp_path, cli):
    words = {"de": ["Hund läuft", "Katze"], "fr": ["chien court", "chat"]}
    corpora = []
    for code, targets in words.items():
        files = write_pairs(tmp_path, list(zip(["dog runs", "cat"], targets, strict=True)), code)
        corpora.append({"train": files, "valid": files, "languages": ["en", code]})
    settings = {
        "steps": 100,
        "model.dropout": 0,
        "optimizer.lr": 0.01,
        "batch_tokens": 32,
        "precision": "fp32",
        "clean": False,
        "out": tmp_path / "run",
    }
    run = seqsmith.continue_training(
        published(tmp_path / "hf", pairs, template), task=task, corpora=corpora, **settings
    )
    shutil.rmtree(tmp_path / "hf")
    model = seqsmith.load(run)
    assert read_yaml(run / "config.yaml")["model.chat_template"] == (template or model.settings.model.chat_template)
    for code, targets in words.items():
        assert model.translate(["dog runs", "", "cat"], to=code) == [targets[0], "", targets[1]]
    with pytest.raises(UserError, match="--to"):
        model.translate(["cat"])
    ((best, *_),) = model.n_best(["cat"], 2, to="fr", length_penalty=0)
    assert best.score == pytest.approx(model.score(["cat"], ["chat"], to="fr")[0], abs=0.05)
    scores = json.loads(cli("evaluate", run, "--test", *corpora[0]["train"], "--to", "de", "--json")[1])
    assert scores["chrf"] == 100
    assert seqsmith.load(seqsmith.export(run, "hf", tmp_path / "out")).translate(["cat"], to="de") == ["Katze"]
    if task == "translation":
        assert model.translate(["cat {0}", "14:30"], to="fr")[1] == "14:30"
        assert model.translate(["cat {0}"], to="fr")[0].count("{0}") == 1
