"""Every command that reads text, on files as people save them: the clean file's result, or an error with the cause."""

import gzip
import json
import lzma
import math
import os
import shutil
from pathlib import Path

import pytest
from helpers import MICRO, TASKS, flags, write, write_pairs
from xopen import xopen

import seqsmith

# Neither a lone CR nor U+2028 ends a line, and a control token's name is text.
ODD = [("a\rb <s>9</s>", "c\u2028d <unk>"), ("Café 好。", "ş 🙂 x² ½")]
TINY = " ".join(flags(MICRO | {"steps": 1}))
MARIAN = "--type transformer --dim-emb 16 --transformer-dim-ffn 16 --after 1u --cpu-threads 1 --max-length 200"
# {a} and {b} are two sides, {x} is those that the task takes, and {model} has that task.
BY_TASK = {
    "train": "train --task {task} --train {x} --valid {x} --out out " + TINY,
    "continue": "continue {model} --train {x} --add-tokens 3 --steps 1 --replay 0 --out out",
    "inspect": "inspect --task {task} --train {x} --json",
    "score": "score {model} --test {x}",
    "evaluate": "evaluate {model} --test {x} --json",
}
COMMANDS = {f"{name}, {task}": (task, line) for name, line in BY_TASK.items() for task in TASKS} | {
    "translate": ("translation", "translate {model} --input {a} --beam 1"),
    "generate": ("lm", "generate {model} --input {a} --max-new-tokens 2"),
    "fill, denoising": ("denoising", "fill {model} --input {a}"),
    "fill, mlm": ("mlm", "fill {model} --input {a}"),
    "clean": ("translation", "clean --train {a} {b} --out out/0.txt"),
    "vocab train": ("lm", "vocab train --train {a} {b} --out out/vocab.model"),
    "vocab grow": ("lm", "vocab grow {model} --train {a} {b} --add 5 --out out/vocab.model"),
    "vocab encode": ("lm", "vocab encode {model} --input {a}"),
    "split": ("mlm", "split --input_path {a} --output_path out --shard 1 --worker 1"),
    "mask": ("mlm", "mask --input_path {a} --output_path out --tokenizer_path {model} --worker 1"),
    "marian": ("translation", "marian -t {a} {b} -v out/a.yml out/b.yml -m out/model.npz " + MARIAN),
    "marian-decoder": ("translation", "marian-decoder -m {model} -i {a} -b 1 --max-length-factor 0.2"),
    "eole build_vocab": ("lm", "eole build_vocab -config eole.yaml"),
    "eole train": ("lm", "eole train -config eole.yaml"),
    "bart": (
        "denoising",
        "bart --model-config-path bart.json --train-dataset-path {a} --dev-dataset-path {a} --sp-model-path {model} "
        "--auto-encoding --mask-token [MASK] --batch-size 2 --steps-per-epoch 1 --epochs 1 --output-path out",
    ),
}
ANSWERING = ["translate", "generate", "fill, denoising", "fill, mlm", "vocab encode", "marian-decoder"]
RESULTS = ("model.safetensors", "vocab.model", "0.txt", "*.h5", "*.yml", "vocab.list")


@pytest.fixture(scope="module")
def models(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("models")
    files = write_pairs(folder, pairs[:40])
    short = {"decoding.length_ratio": 0.2}
    return {
        task: seqsmith.train(**MICRO | more, task=task, train=files[: 1 + bool(more)], out=folder / task)
        for task, more in zip(TASKS, (short, {}, {}, {}), strict=True)
    }


@pytest.fixture
def command(cli, models, pairs, tmp_path, monkeypatch):
    """Runs a command on files that `save` makes of the texts. Returns its status, its results and its messages."""
    monkeypatch.chdir(tmp_path)
    write(Path("vocab.list"), ["The", "dog"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    Path("bart.json").write_text(json.dumps(sizes))

    def run(name, save=str.encode, ending="", options=(), examples=(*pairs[:8], *ODD)):
        (task, line), files = COMMANDS[name], [Path(f"语料 {side}{ending}") for side in "ab"]
        for file, texts in zip(files, zip(*examples, strict=True), strict=True):
            file.write_bytes(save("".join(f"{text}\n" for text in texts)))
        eole = {"data": {"one": {"path_src": str(files[0])}}, "src_vocab": "out/" * ("vocab" in name) + "vocab.list"}
        eole["model"] = {"architecture": "transformer_lm", "hidden_size": 16, "transformer_ff": 16}
        eole["training"] = {"optim": "adam", "learning_rate": 0.01, "train_steps": 1, "model_path": "out"}
        Path("eole.yaml").write_text(json.dumps(eole))
        meanings = {"{a}": files[:1], "{b}": files[1:], "{x}": files[: 1 + (task == "translation")]}
        meanings |= {"{task}": [task], "{model}": [models[task]]}
        status, out, err = cli(*(one for word in line.split() for one in meanings.get(word, [word])), *options)
        made = (path for pattern in RESULTS for path in Path("out").rglob(pattern) if ".npz" not in path.name)
        made = (path for path in made if "tokens" not in path.parts)  # A store is named for the bytes of its files.
        results = {path: path.read_bytes() for path in made}
        whole = list(Path("out").rglob("SHA256SUMS"))
        shutil.rmtree("out", ignore_errors=True)
        return status, (out.replace(ending, ""), results, len(whole)), err

    return run


def as_on_windows(text, space=" "):
    return text.replace("\n", f"{space}\r\n").removesuffix("\r\n").encode("utf-8-sig")


def zstd(text):
    with xopen("scratch.zst", "wb", threads=0) as file:
        file.write(text.encode())
    return Path("scratch.zst").read_bytes()


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_text_saved_otherwise_gives_the_same_result(command, name):
    status, clean, err = command(name)
    assert status == 0 and any(clean), err
    space = " " * (name != "vocab encode")  # which loses nothing, not even white space
    for save, ending, options in [
        (lambda text: gzip.compress(as_on_windows(text, space)), ".GZ", ()),
        (zstd, ".zst", ()),
        (lambda text: lzma.compress(text.encode("utf-16")), ".xz", ("--encoding", "utf-16")),
        (lambda text: text.encode("gb18030"), "", ("--encoding", "gb18030")),
    ]:
        assert command(name, save, ending, options)[:2] == (0, clean), ending


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_that_cannot_be_read_is_named_and_nothing_looks_complete(command, name):
    for save, ending, words in [
        (lambda text: text.encode("latin-1", "replace"), "", ("语料 ", ", line ", "--encoding")),
        (lambda text: text.encode("utf-16"), "", ("语料 a, line 1:", "--encoding")),
        (lambda text: gzip.compress(text.encode())[:-80], ".gz", ("语料 a.gz is damaged or cut short",)),
    ]:
        status, (_, results, whole), err = command(name, save, ending)
        assert status == 2 and all(word in err for word in words) and not results and not whole, err


@pytest.mark.parametrize("name", [*ANSWERING, *(f"score, {task}" for task in TASKS)])
def test_every_line_is_answered_in_its_place(command, name):
    long = "dog " * (300 if name == "score, mlm" else 3000 if name in ANSWERING else 600) + "[MASK]"
    lines = ["Hi", "", "  ", "a\rb\u2028c", long, "The dog."]
    status, (out, *_), err = command(name, examples=[(line, line) for line in lines])
    *answers, end = out.split("\n")
    assert status == 0 and len(answers) == len(lines) and not end, err
    assert (answers[1] == answers[2]) == (name != "vocab encode")
    alone = command(name, examples=[(lines[-1], lines[-1])])[1][0].strip()
    if name in ANSWERING:
        assert answers[-1] == alone and (not answers[1] or name == "generate")
    else:
        assert float(answers[-1]) == pytest.approx(float(alone), abs=0.05)


@pytest.mark.parametrize("name", ["train", "continue", "inspect", "score", "evaluate"])
def test_sides_of_unequal_length_are_refused_with_both_counts(command, name):
    status, (out, *_), err = command(f"{name}, translation", examples=[("a", "b")] * 8 + [("c\nd", "e")])
    assert status == 2 and "has 10 lines and" in err and "has 9" in err and not out


@pytest.mark.parametrize("name", [*ANSWERING, "score, lm", "score, translation"])
def test_a_line_past_the_limit_is_refused_by_commands_that_cannot_drop_it(command, name):
    status, _, err = command(name, examples=[("a", "a"), ("b" * 2_000_000, "b")])
    assert status == 2 and "line 2: a line must have under 1,000,000 characters" in err


def test_marian_vocab_reads_standard_input_as_others_read_files(cli, tmp_path):
    listed, own = [], os.dup(0)
    for content, options in (
        ("é a\rb\n".encode(), ()),
        (as_on_windows("é a\rb\n"), ()),
        (b"\xe9 a\rb", ("--encoding", "latin-1")),
    ):
        (tmp_path / "text").write_bytes(content)
        with (tmp_path / "text").open() as file:
            os.dup2(file.fileno(), 0)
            listed.append(cli("marian-vocab", *options)[1])
            os.dup2(own, 0)
    assert listed == ['</s>: 0\n<unk>: 1\n"a\\rb": 2\né: 3\n'] * 3


def test_inspect_reads_what_continue_would(cli, models, tmp_path):
    data = "--train", write(tmp_path / "new.txt", [f"Pharmacokinetics {n}" for n in range(5)]), "--add-tokens", 4
    audit = json.loads(cli("inspect", "--origin", models["lm"], *data, "--json")[1])
    assert cli("continue", models["lm"], *data, "--steps", 1, "--out", tmp_path / "run")[0] == 0
    assert audit.items() >= json.loads((tmp_path / "run" / "data.json").read_bytes()).items()
    assert audit["vocabulary"]["size"] == seqsmith.load(models["lm"]).vocab.size + 4


@pytest.mark.parametrize("idle", ["--seed", "--length-penalty"])
def test_a_flag_that_greedy_search_does_not_use_is_pointed_out(command, idle):
    assert f"{idle} has no effect" in command("generate", options=(idle, 2))[2]


def test_evaluate_points_out_a_length_penalty_without_a_beam(command):
    assert "has no effect" in command("evaluate, translation", options=("--beam", 1, "--length-penalty", 2))[2]


def test_neither_unknown_words_nor_subword_marks_flatter_bits_per_byte(train, tmp_path, capsys):
    known, text = write(tmp_path / "list", ["</s>", "<unk>", "do@@", "g"]), write(tmp_path / "text", ["do@@ g é"] * 9)
    run = train(task="lm", train=text, vocab={"path": known})
    assert json.loads((run / "data.json").read_bytes())["vocabulary"]["unknown_characters"] == {"é": 9}
    model = seqsmith.load(run)
    scores, bits = model.evaluate(["do@@ g été <unk>"]), -model.score(["do@@ g été <unk>"])[0] / math.log(2)
    assert scores["bits_per_byte"] == pytest.approx((bits + 8 * 5) / len("dog été <unk>\n".encode()))
    assert scores["unknown_rate"] == 0.5 and "50% of the tokens are unknown" in capsys.readouterr().err
    assert "unknown_rate" not in model.evaluate(["do@@ g"])
    model.generate(["dog"])
    assert "100% of the input's tokens are unknown" in capsys.readouterr().err


def test_settings_that_would_do_nothing_are_not_passed_over(train, models, corpus, tmp_path, capsys):
    train(schedule={"dropout_steps": [50], "dropout": [0.2]})
    assert "ends before dropout changes at update 50" in capsys.readouterr().err
    rows = seqsmith.mask(input_path=corpus[0], output_path=tmp_path / "rows", tokenizer_path=models["mlm"])
    with pytest.raises(seqsmith.UserError, match="--encoding would have no effect"):
        train("ids", task="mlm", train=rows, encoding="gbk", vocab={"path": models["mlm"]})
