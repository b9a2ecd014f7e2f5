"""The commands of Marian, Eole and the BART script, as their own guides give them, with sizes and devices changed."""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import final_tensors, other_domain, records, same_tensors, seqsmith_process, shared, write, write_pairs
from ruamel.yaml import YAML

import seqsmith
from seqsmith.compat.flags import with_defaults
from seqsmith.compat.marian import training as marian_training
from seqsmith.compat.marian.flags import COMMON, hardware, read_flags
from seqsmith.compat.marian.tables import TASKS
from seqsmith.config.loading import read_yaml
from seqsmith.inference.cache import KVCache
from seqsmith.model.layers import JointProjection
from seqsmith.model.transformer import Attention
from seqsmith.vocab import learn_vocabulary, load_vocabulary


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workflow(name):
    return shared(f"../workflows/{name}").read_text()


def rates(run):
    return [record["lr"] for record in records(Path(run), "train")]


def changed(words, **changes):
    """Flags with other values; None takes one out."""
    groups = {group[0]: group[1:] for group in map(shlex.split, re.split(" (?=--|-w )", " ".join(words)))}
    groups |= {"-" * (1 + (len(name) > 1)) + name.replace("_", "-"): value for name, value in changes.items()}
    return [
        str(word)
        for name, value in groups.items()
        if value is not None
        for word in (name, *(value if isinstance(value, list) else [value]))
    ]


@pytest.fixture
def marian(pairs):
    for folder in ("data", "scripts"):
        Path(folder).mkdir()
    write_pairs(Path("data"), pairs[:300], "corpus.bpe")
    write_pairs(Path("data"), [*pairs[300:305], ("", ""), ("a " * 120, "b"), *pairs[305:310]], "valid.bpe")
    write(Path("scripts/validate.sh"), ["#!/bin/sh", 'wc -l < "$1"']).chmod(0o755)
    words = (
        re.search(r"build/marian \\(.*?)\n\n", workflow("marian-transformer.txt"), re.DOTALL)[1]
        .replace("\\", "")
        .split()
    )
    sizes = {
        "enc_depth": 1,
        "dec_depth": 1,
        "dim_emb": 32,
        "transformer_dim_ffn": 32,
        "w": 2,
        "after": "8u",
        "valid_max_length": 130,
    }
    sizes |= {
        "valid_freq": 4,
        "save_freq": 4,
        "disp_freq": 1,
        "lr_warmup": 3,
        "lr_decay_inv_sqrt": 5,
        "max_length_factor": 0.1,
    }
    return lambda **changes: ["marian", *changed(words, **sizes | {"devices": None, "cpu_threads": 1} | changes)]


def test_marians_workflow(marian, cli):
    text = Path("data/corpus.bpe.en").read_bytes() + Path("data/corpus.bpe.de").read_bytes()
    Path("model").mkdir()
    Path("model/vocab.ende.yml").write_bytes(seqsmith_process("marian-vocab", "--max-size", 100, stdin=text).stdout)
    assert load_vocabulary(Path("model/vocab.ende.yml")).size == 100
    status, _, err = cli(*marian(keep_best=[]))
    assert status == 0 and "weight_smoothing: 0.0001" in err, err
    assert err.count("--maxi-batch: no effect here, because") == 1
    assert rates("model/model.npz.run") == pytest.approx(
        [3e-4 * min(1, t / 3) * min(1, (5 / max(t, 1)) ** 0.5) for t in range(8)]
    )

    log, valid = Path("model/train.log").read_text(), Path("model/valid.log").read_text().splitlines()
    form = (
        r"^\[.{19}\] Ep\. \d+ : Up\. 3 : Sen\. [\d,]+ : Cost [\d.]+ \* [\d,]+ @ [\d,]+ after [\d,]+ : Time [\d.]+s : "
    )
    assert re.search(form + r"[\d.]+ words/s : gNorm [\d.]+ : L\.r\. 3\.0000e-04$", log, re.MULTILINE)
    fields = [line.split(" ") for line in valid]
    assert [(one[7], one[9]) for one in fields] == [
        (up, name) for up in "48" for name in ("cross-entropy", "perplexity", "translation")
    ]
    assert valid[2].endswith("translation : 12 : new best") and valid[5].endswith("stalled 1 times (last best: 12)")
    assert all(line in log for line in valid) and Path("data/valid.bpe.en.output").read_text().split("\n")[5] == ""
    sources, targets = (
        [line for line in Path(f"data/valid.bpe.{side}").read_text().splitlines() if line] for side in ("en", "de")
    )
    scores = seqsmith.load("model/model.npz.best-perplexity.npz").score(sources, targets)
    assert -sum(scores) / len(scores) == pytest.approx(float(fields[3][11]), rel=0.01)

    decode = "marian-decoder -c model/model.npz.decoder.yml -m model/model.iter8.npz --cpu-threads 1 -b 12 -n -w 6000"
    done = seqsmith_process(*decode.split(), stdin=b"The dog\n\nA cat\n")
    ours = seqsmith.load("model/model.npz.run", precision="fp32").translate(
        ["The dog", "", "A cat"], beam=12, length_penalty=1, length_ratio=3, protect=False
    )
    assert done.stdout.decode().splitlines() == ours

    assert (
        "Resuming from update 8" in cli(*marian(keep_best=[], after="10u"))[2]
        and Path("model/model.iter10.npz").exists()
    )


def test_marian_from_a_file_with_two_vocabularies_and_from_its_own_model(marian, cli):
    options = {
        "type": "transformer",
        "train-sets": ["data/corpus.bpe.en", "data/corpus.bpe.de"],
        "dim-emb": 32,
        "cpu-threads": 1,
    }
    options |= {
        "transformer-dim-ffn": 32,
        "mini-batch": 100,
        "after": "2e",
        "disp-freq": 1,
        "optimizer-params": [0.9, 0.98, "1e-09"],
    }
    YAML().dump(options, Path("config.yml"))
    assert cli("marian", "-c", "config.yml")[0] == 0 and rates("model.npz.run") == [1e-4] * 6
    pair = ["The dog sees"], ["Der Hund sieht"]
    npz, run = seqsmith.load("model.npz"), seqsmith.load("model.npz.run", precision="fp32")
    assert npz.vocab.source.size != npz.vocab.size and npz.score(*pair) == run.score(*pair)
    Path("model.npz.run").rename("elsewhere")
    status, _, err = cli("marian", "-c", "config.yml", "--lr-warmup=12", "--after", "8u")
    assert status == 0 and "weights           kept" in err and rates("model.npz.run")[0] == pytest.approx(5e-5)
    assert seqsmith.load(next(Path().glob("model.orig-*.npz"))).score(*pair) == npz.score(*pair)
    assert sorted(path.name for path in Path().glob("model.iter*")) == ["model.iter6.npz", "model.iter8.npz"]
    Path("model.npz").write_bytes(b"put here by the user")
    assert cli("marian", "-c", "config.yml", "--lr-warmup=12", "--after", "9u")[0] == 0
    assert b"put here by the user" in [path.read_bytes() for path in Path().glob("model.orig-*.npz")]


@pytest.fixture
def small_marian(cli):
    """Runs `marian` on pairs whose targets, with their end tokens, are half as long as their sources."""
    files = write_pairs(Path(), [("a b c d e f g", "x y z")] * 200)
    words = "--type transformer --dim-emb 32 --transformer-dim-ffn 32 --cpu-threads 1 --disp-freq 1"
    return lambda more: cli("marian", "--train-sets", *files, *words.split(), *more.split())


@pytest.mark.parametrize(("flag", "size"), [("--mini-batch", 10), ("--mini-batch-words", 80)])
def test_marians_mini_batch_is_the_whole_update_and_counts_source_words(small_marian, flag, size):
    for updates in (1, 2):
        assert small_marian(f"{flag} {size} --optimizer-delay 4 --after {updates}u")[0] == 0
    assert [record["tokens"] for record in records(Path("model.npz.run"), "train")] == [40, 80]
    assert small_marian(f"{flag} {2 * size} --optimizer-delay 4 --after 3u")[0] == 2


@pytest.mark.parametrize(("flag", "name"), [("--mini-batch", "batch_examples"), ("--mini-batch-words", "batch_tokens")])
def test_a_marian_run_with_the_earlier_batch_size_and_decay_resumes(small_marian, monkeypatch, flag, name):
    command = f"{flag} 20 --optimizer-delay 2 --optimizer-params 0.9 0.98 1e-9 0.1"
    with monkeypatch.context() as earlier:
        earlier.setattr(marian_training, "_batching", lambda *_: {name: 40, "recompute": False})
        earlier.setattr(marian_training, "decay_of_all_weights", lambda *_: {"name": "adamw", "weight_decay": 0.1})
        assert small_marian(f"{command} --after 1u")[0] == 0
    assert "Resuming from update 1" in small_marian(f"{command} --after 2u")[2]
    stored = read_yaml(Path("model.npz.run/config.yaml"))
    assert stored[name] == 40 and "optimizer.decay_vectors" not in stored
    assert "decay_vectors: true" in small_marian(f"{command} --after 1u --model new.npz")[2]


def test_marians_devices_may_be_all(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    flags = with_defaults(read_flags("marian", ["--devices", "all"], COMMON, {}), COMMON)
    assert hardware(flags) == {"device": "cuda:0,cuda:1,cuda:2"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cpu_threads": None, "devices": [0, 99]}, "--cpu-threads"),
        ({"guided_alignment": "x"}, "--guided-alignment is not supported"),
        ({"type": "s2s"}, "only transformer"),
        ({"transformer_postprocess": "dhn"}, "--transformer-postprocess 'dhn'"),
        ({"valid_freq": "often"}, "--valid-freq takes"),
        ({"enc_depth": "deep"}, "--enc-depth takes a whole number"),
    ],
)
def test_marian_refuses_by_name(marian, cli, changes, message):
    status, _, err = cli(*marian(**changes))
    assert status == 2 and message in err and not Path("model").exists()


@pytest.fixture
def home():
    """An environment with Marian itself."""
    home = Path(os.environ.get("SEQSMITH_PEERS", Path(__file__).parents[2] / "benchmarks" / "peers")) / "marian"
    if not (home / "bin" / "pymarian").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin" / "pip", "install", "--quiet", "pymarian==1.12.42"], check=True)
    return home


@pytest.mark.outside
@pytest.mark.parametrize("task", TASKS)
def test_real_marians_options_are_all_accepted_and_its_tasks_are_ours(cli, home, task):
    for form in ("expand", "full"):
        words = [home / "bin" / "pymarian", "train", "--task", task, "-t", "a", "b", "--dump-config", form]
        Path(f"{form}.yml").write_bytes(subprocess.run(words, capture_output=True, check=True).stdout)
    assert cli("marian", "-c", "full.yml", "--dump-config")[0] == 0
    theirs = YAML().load(cli("marian", "-c", "expand.yml", "--dump-config")[1])
    ours = YAML().load(cli("marian", "--task", task, "-t", "a", "b", "--dump-config")[1])
    assert ours == theirs | {"task": [task]} and "task" not in theirs


@pytest.mark.outside
@pytest.mark.parametrize(
    "shape",
    [
        "",
        "--transformer-preprocess n --transformer-postprocess da --transformer-postprocess-top n",
    ],
)
def test_real_marian_decodes_what_we_train(pairs, cli, shape, monkeypatch, home):
    vocabs = (
        "en.yml de.yml --transformer-postprocess-emb nd"
        if shape
        else "both.spm both.spm --tied-embeddings-all --dim-vocabs 500"
    )
    words = "--type transformer --dim-emb 64 --transformer-dim-ffn 128 --learn-rate 0.003 --after 150u -n"
    words += f" --vocabs {vocabs} {shape}"
    assert cli("marian", *words.split(), "--mini-batch", 32, "--train-sets", *write_pairs(Path(), pairs[20:]))[0] == 0
    with monkeypatch.context() as patch:  # so that the export finds Marian, and checks itself
        patch.setenv("PYTHONPATH", str(packages := next(home.glob("lib/*/site-packages"))))
        patch.setattr(sys, "path", [*sys.path, str(packages)])
        assert "Checked in pymarian" in cli("export", "model.npz.run", "--format", "marian", "--out", "out")[2]

    def pymarian(command, lines=()):
        words = [home / "bin" / "pymarian", *command.split(), "--mini-batch", "1", "--cpu-threads", "1"]
        text = "".join(f"{line}\n" for line in lines)
        return subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout.splitlines()

    def best_translations():
        model = seqsmith.load("model.npz")
        return [ranked[0] for ranked in model.n_best(lines, 1, beam=4, split_sentences=False)]

    lines = [english for english, _ in pairs[:20]]
    ours = best_translations()
    assert len({one.text for one in ours}) > 10
    write_pairs(Path(), [(line, one.text) for line, one in zip(lines, ours, strict=True)], "ours")
    scores = pymarian(f"score -m model.npz -t ours.en ours.de -v {' '.join(vocabs.split()[:2])}")
    assert [one.log_probability for one in ours] == pytest.approx(list(map(float, scores)), abs=1e-3)

    if shape:
        monkeypatch.setattr(Attention, "forward", as_in_marians_pre_norm_decoder)
        ours = best_translations()
    for options in ("out/model.npz.decoder.yml", "model.npz.decoder.yml"):
        found = [line.split(" ||| ") for line in pymarian(f"decode -c {options} -b 4 --n-best", lines)][::4]
        assert [fields[1] for fields in found] == [one.text for one in ours]
        scores = [float(fields[2].removeprefix("F0=")) for fields in found]
        assert scores == pytest.approx([one.log_probability for one in ours], abs=1e-3)


def as_in_marians_pre_norm_decoder(self, x, attend, rotation, memory=None):
    """After the first step, Marian's decoder leaves the norm out of self-attention's keys and values."""
    normed = self.norm(x)
    if not isinstance(attend, KVCache):  # the encoder, or cross-attention
        return x + self.output(self.transform(normed, attend, rotation, memory))
    first = not attend._cached
    self.cross, self.projection = True, JointProjection([self.key, self.value])  # so that those two come from `x`
    attended = self.transform(normed, attend, rotation, x)
    return x + self.output(self.value(normed) if first else attended)


@pytest.fixture
def eole(pairs, cli):
    pytest.importorskip("pyonmttok")
    (folder := Path("data/wikitext-103-raw-v1")).mkdir(parents=True)
    write(folder / "train.txt", [english for english, _ in pairs[:300]])
    write(folder / "validation.txt", [english for english, _ in pairs[300:320]])
    assert (
        cli("vocab", "train", "--train", folder / "train.txt", "--kind", "onmt", "--size", 300, "--out", "learnt")[0]
        == 0
    )
    Path("learnt.codes").rename(folder / "subwords.bpe")
    sizes = {
        "layers": 1,
        "hidden_size": 32,
        "word_vec_size": 32,
        "transformer_ff": 32,
        "batch_size": 128,
        "warmup_steps": 3,
    }
    sizes |= {"train_steps": 6, "valid_steps": 3, "save_checkpoint_steps": 3, "report_every": 1, "gpu_ranks": []}

    def config(*replacements, training="", **changes):
        text = workflow("eole-wiki103.txt").partition("\n")[2].replace("training:\n", f"training:\n    {training}\n")
        for old, new in replacements:
            text = text.replace(old, new)
        for name, value in (sizes | changes).items():
            text = re.sub(rf"(?m)^( *{name}): .*", rf"\1: {value}", text)
        return write(Path("wiki.yaml"), [text])

    assert cli("eole", "build_vocab", "-config", config(), "-n_sample", -1)[0] == 0
    return config


def noam(t):
    return 2 * 32**-0.5 * min(t**-0.5, t * 3**-1.5)


def test_eoles_workflow(eole, cli):
    folder = Path("data/wikitext-103-raw-v1/run")
    assert re.search(r"\n｟mrk_case_modifier_C｠\t300\n", (folder / "example.vocab.src").read_text())
    status, _, err = cli("eole", "train", "-config", eole())
    assert status == 0 and "position_encoding: no effect here" in err, err
    assert rates(folder / "model-lm") == pytest.approx(list(map(noam, range(1, 7))))
    assert (
        seqsmith.load(folder / "model-lm" / "step_3").generate(["The dog"], max_new_tokens=3)[0].startswith("The dog")
    )
    assert list((folder / "tensorboard").glob("*/events.out.tfevents.*"))
    assert cli("train", "wiki.yaml", "--out", "same")[0] == 0
    assert same_tensors(final_tensors(Path("same")), final_tensors(folder / "model-lm"))
    assert "gpu_ranks to []" in cli("eole", "train", "-config", eole(gpu_ranks=[0, 99]))[2]
    assert "training.lora_layers: it is not" in cli("eole", "train", "-config", eole(training="lora_layers: [w_1]"))[2]


@pytest.mark.parametrize("optim", ["adam", "adamw"])
def test_eoles_weight_decay_is_that_of_its_optimizer_on_every_weight(eole, cli, optim):
    assert cli("eole", "train", "-config", eole(model_path="old", train_steps=1))[0] == 0
    for steps in (2, 3):
        config = eole(optim=optim, model_path="run", train_steps=steps, training="weight_decay: 0.01")
        assert cli("eole", "train", "-config", config)[0] == 0
    stored = read_yaml(Path("run/config.yaml"))
    assert [stored[f"optimizer.{name}"] for name in ("name", "weight_decay", "decay_vectors")] == [optim, 0.01, True]
    config = eole(optim=optim, model_path="new", train_steps=2, training="weight_decay: 0.01\n    train_from: old")
    assert "moments           kept" in cli("eole", "train", "-config", config)[2]


def test_eoles_commented_alternatives(eole, cli):
    uncommented = [(f"# {line}", line) for line in ("parallel_mode", "label_smoothing", "save_data")]
    config = eole(*uncommented, world_size=2, compute_dtype="fp16", optim="fusedadam", model_path="run", train_steps=2)
    status, _, err = cli("eole", "train", "-config", config)
    assert status == 0 and "in fp16 on cpu, tensor-parallel over 2 processes" in err, err
    assert read_yaml(Path("run/config.yaml"))["label_smoothing"] == 0.1


@pytest.mark.parametrize(
    ("reset", "moments", "first"),
    [("none", "kept", 4), ("states", "reset", 4), ("keep_states", "kept", 1), ("all", "reset", 1)],
)
def test_eoles_train_from_continues(eole, cli, pairs, reset, moments, first):
    assert cli("eole", "train", "-config", eole(model_path="old", train_steps=3))[0] == 0
    write(Path("data/wikitext-103-raw-v1/train.txt"), [english for english, _ in other_domain(pairs[:100])])
    config = eole(
        model_path="new",
        training=f"train_from: old/step_3\n    reset_optim: {reset}\n    update_vocab: {reset == 'all'}",
    )
    assert cli("eole", "build_vocab", "-config", config)[0] == 0
    status, _, err = cli("eole", "train", "-config", config)
    assert status == 0 and f"moments           {moments}" in err, err
    assert rates("new") == pytest.approx(list(map(noam, range(first, 7))))
    assert bool(load_vocabulary(Path("new")).find("≥")) == (reset == "all") and Path("new/step_6").exists()
    status, _, err = cli(
        "eole", "train", "-config", eole(model_path="new", train_steps=7, training="train_from: new/step_6")
    )
    assert status == 0 and rates("new")[-1] == pytest.approx(noam(7)), err


@pytest.mark.parametrize(
    ("method", "formula"),
    [
        ("cosine", lambda t: t / 2 if t < 2 else (1 + math.cos(math.pi * (t - 2) / 4)) / 2),
        ("rsqrt", lambda t: max(t, 2) ** -0.5),
        ("none", lambda t: 0.5 ** (max(0, t - 3 + 2) // 2)),
    ],
)
def test_eoles_translation_configs_and_schedules(cli, corpus, monkeypatch, method, formula):
    config = YAML().load(shared("../peers") / ("eole-quality.yaml" if method == "cosine" else "eole-throughput.yaml"))
    monkeypatch.setenv("DATA", str(shared(".")))
    config["data"] = {
        name: {"path_src": str(corpus[0]), "path_tgt": str(corpus[1]), "weight": 2} for name in ("one", "two")
    }
    config["model"].update(layers=1, hidden_size=32, transformer_ff=32)
    config["model"]["embeddings"]["word_vec_size"] = 32
    config["training"].update(
        train_steps=6, warmup_steps=2, batch_size=64, decay_method=method, start_decay_steps=3, decay_steps=2
    )
    config["report_every"] = 1
    if method == "none":  # a list for each side, of text that is already segmented
        del config["transforms"], config["transforms_configs"]
        config.update(share_vocab=False, tgt_vocab="eole/target.txt", src_vocab_size=40)
        config["model"]["share_embeddings"] = False
    YAML().dump(config, Path("config.yaml"))
    for action in ("build_vocab", "train"):
        status, _, err = cli("eole", action, "-config", "config.yaml")
        assert status == 0, err
    assert rates("eole/model") == pytest.approx([0.002 * formula(t) for t in range(1, 7)])
    assert load_vocabulary(Path("eole/model")).source.size == (40 if method == "none" else 8000)


@pytest.fixture
def bart():
    folder = shared("formats/bart")
    sizes = {"d_model": 32} | {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
    }
    Path("base.json").write_text(json.dumps(json.loads((folder / "base.json").read_text()) | sizes))
    words = re.search(r"scripts.train (.*)", workflow("bart-pretraining.txt"))[1].replace("\\", "").split()
    paths = dict.fromkeys(("train_dataset_path", "dev_dataset_path"), folder / "sample1.txt")
    paths |= {"model_config_path": "base.json", "sp_model_path": folder / "sp_model_unigram_8K.model"}
    return lambda **changes: [
        "bart",
        *changed(words, **paths | {"device": "CPU", "steps_per_epoch": 4, "epochs": 3} | changes),
    ]


def bart_rate(t, total, warmup):
    return max(1e-5, min(2e-4 * t / warmup, 2e-4 - (t - warmup) * (2e-4 - 1e-5) / (total - warmup)))


def test_the_bart_scripts_workflow_and_skipped_epochs(bart, cli):
    status, _, err = cli(*bart(warmup_rate=0.2, debug_nan_loss=[], shuffle_buffer_size=5))
    assert status == 0 and "NaN losses so far: 0" in err and "--shuffle-buffer-size: no effect" in err, err
    assert rates("output") == pytest.approx([bart_rate(t, 12, 3) for t in range(12)])
    saved = sorted(Path("output/models").iterdir())
    assert [re.fullmatch(r"model-(\d)epoch-[\d.]+loss_[\d.]+acc.ckpt", path.name)[1] for path in saved] == [
        "1",
        "2",
        "3",
    ]
    assert all(Path("output", name).exists() for name in ("argument_configs.txt", "model_config.yml", "logs"))

    assert cli(*bart(warmup_rate=0.2, output_path="later", pretrained_checkpoint=saved[1], skip_epochs=2))[0] == 0
    assert rates("later") == rates("output")[8:] and list(Path("later/models").glob("model-3epoch-*"))
    cursors = [
        json.loads(Path(run, "checkpoints/last/checkpoint.json").read_text())["state"]["cursor"]
        for run in ("later", "output")
    ]
    assert cursors == [[24], [24]]
    latest = next(Path("later/models").iterdir())
    assert (
        cli(*bart(warmup_steps=3, output_path="later", pretrained_checkpoint=latest, skip_epochs=3, epochs=4))[0] == 0
    )
    assert len(rates("later")) == 8
    assert "does not exist" in cli(*bart(output_path="none", pretrained_checkpoint="none/models/a.ckpt"))[2]
    assert (
        "--device CPU" in cli(*bart(device="GPU"))[2] and "torch-tpu" in cli(*bart(device="TPU", output_path="tpu"))[2]
    )


def test_the_bart_scripts_other_flags(bart, cli):
    listed = set(re.findall(r"--([a-z-]+)", workflow("bart-pretraining.txt")))
    assert listed <= set(re.findall(r"--([a-z-]+)", seqsmith_process("bart", "--help").stdout.decode()))
    tfrecord = shared("formats/bart/sample1.tfrecord")
    files = {"train_dataset_path": tfrecord, "dev_dataset_path": tfrecord, "use_tfrecord": [], "steps_per_epoch": None}
    assert cli(*bart(**files, num_total_dataset=10, warmup_steps=2, epochs=2, seed=0, mask_token_id=16))[0] == 0
    assert rates("output") == pytest.approx([bart_rate(t, 10, 2) for t in range(4)])

    Path("vocab.model").write_bytes(learn_vocabulary(['say "a" b.'], "bpe", 300).data)
    write(Path("a.txt"), ["first\tsecond", '"say ""a""\tb."\tb'])
    write(Path("b.txt"), ["first\tsecond", *["b. a\ta"] * 8, "a " * 30 + "\tb"])
    files = dict.fromkeys(("train_dataset_path", "dev_dataset_path"), "?.txt") | {
        "sp_model_path": "vocab.model",
        "auto_encoding": None,
    }
    options = {
        "repeat_each_file": [],
        "max_sequence_length": 20,
        "max_over_sequence_policy": "filter",
        "disable_text_infilling": [],
    }
    assert cli(*bart(**files, **options, output_path="pairs"))[0] == 0
    assert json.loads(Path("pairs/data.json").read_text())["dropped"] == {"header": 2, "too_long": 1}
    state = json.loads(Path("pairs/checkpoints/last/checkpoint.json").read_text())["state"]
    assert state["cursor"] == pytest.approx([12, 12], abs=1)
    assert json.loads(next(Path("pairs/tokens").glob("*/valid.json")).read_text())[0][1] == ['say "a"\tb.', "b"]
