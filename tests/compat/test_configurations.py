"""Real users' files for Marian, Eole and OpenNMT-py, and what becomes of each kind of option in them."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import final_tensors, records, same_tensors, shared, write, write_pairs
from ruamel.yaml import YAML

import seqsmith
from seqsmith.api import read_request
from seqsmith.compat import runs
from seqsmith.compat.sampling import sampling_rate
from seqsmith.config.loading import read_yaml
from seqsmith.data.transforms import training_transforms
from seqsmith.tasks import make_task, with_task_defaults
from seqsmith.vocab import learn_vocabulary, load_vocabulary

SMALL = "--dim-emb 32 --transformer-dim-ffn 32 --enc-depth 1 --dec-depth 1 --cpu-threads 1 --max-length-factor 0.2"
MARIAN = f"marian --type transformer -t train.en train.de {SMALL} --mini-batch 8 --disp-freq 1"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, pairs):
    monkeypatch.chdir(tmp_path)
    write_pairs(Path(), pairs[:200])
    write_pairs(Path(), pairs[200:204], "valid")


@pytest.fixture
def run(cli):
    """Runs a command that must succeed, and returns what it logged."""

    def command(words, *more):
        status, _, err = cli(*words.split(), *more)
        assert status == 0, err
        return err

    return command


def settings(folder="model.npz.run"):
    return read_yaml(Path(folder, "config.yaml"))


def test_mozillas_teacher(run, pairs):
    folder = shared("formats/marian/configs")
    write(Path("corpus"), map("\t".join, pairs[:200]))
    write(Path("devset"), map("\t".join, pairs[200:204]))
    words = f"marian {SMALL} -w 2 --after 2u --tsv -t corpus --valid-sets devset -v v.spm v.spm --dim-vocabs 400 400"
    words += " --valid-metrics chrf ce-mean-words bleu-detok --valid-log valid.log -T . --shuffle batches"
    words += " --sharding local --no-restore-corpus --valid-reset-stalled --keep-best --tied-embeddings-all true -c"
    err = run(words, folder / "mozilla_teacher.yml", folder / "mozilla_teacher.train.yml")
    wanted = {"model.heads": 16, "model.width": 32, "model.activation": "relu", "optimizer.betas": [0.9, 0.998]}
    wanted |= {"optimizer.lr": 3e-4, "schedule.warmup": 8000, "subword_sampling": 0.06, "clean": False}
    assert wanted.items() <= settings().items() and "--shuffle, --tempdir: no effect" in err
    assert " : bleu-detok : " in Path("valid.log").read_text() and Path("model.npz.best-chrf.npz").exists()
    assert load_vocabulary(Path("v.spm")).find("▁Hund")


@pytest.mark.parametrize("more", ["", "--task transformer-base", "--optimizer-delay 10 --lr-warmup-cycle"])
def test_opus_mt_train(run, more):
    text = shared("formats/marian/configs/opus-mt-train.mk").read_text().replace("\\\n", " ")
    usual, stopping = re.search(r"_PARAMETER \?=(.*)", text)[1], re.search(r"_CRITERIA =(.*)", text)[1]
    recipe = re.search(r"(--workspace .*) 2>>", text)[1]
    recipe = re.sub(r"--(model|train-sets|log|devices) .*?(?=--)", "", recipe)
    values = {"MARIAN_OPTIMIZER_PARAMS": "0.9 0.98 1e-09", "MARIAN_LEARNING_RATE": "0.0003", "MARIAN_DROPOUT": "0.1"}
    values |= {"MARIAN_TIE_EMBEDDINGS": "--tied-embeddings-all", "MARIAN_SHUFFLE": "data", "MARIAN_MAX_LENGTH": "500"}
    values |= {"DEV_SRC": "valid", "DEV_TRG": "valid", "PRE_SRC": "en", "PRE_TRG": "de", "MARIAN_SHARDING": "local"}
    values |= {"MODEL_SRCVOCAB": "v.yml", "MODEL_TRGVOCAB": "v.yml", "WORKDIR": "."}
    words = f"{'' if '--task' in more else usual} {more} {stopping} {recipe}"
    words = re.sub(r"\$\{(\w+)\}", lambda name: values.get(name[1], "2"), words)
    run(f"marian {words} -t train.en train.de {SMALL} --after 2u")
    assert Path("model.npz.best-perplexity.npz").exists() and settings()["schedule.warmup"] == 16_000


def test_marians_throughput_file(run):
    shutil.copy(shared("multi30k/bpe8k.model"), "bpe8k.spm")
    run(f"marian -t train.en train.de {SMALL} --after 1u -c", shared("../peers/marian-throughput.yml"))
    assert settings()["model.norm_place"] == "pre"


def test_a_task_overrides_files_only_from_the_command_line(cli):
    write(Path("a.yml"), ["enc-depth: 2", "exponential-smoothing: True", "enc-depth: 3"])
    write(Path("b.yml"), ["task: transformer-big-prenorm", "learn-rate: 0.5"])

    def dumped(words):
        options = YAML().load(cli("marian", *words.split(), "--dump-config")[1])
        return [options[name] for name in ("enc-depth", "dim-emb", "learn-rate", "transformer-preprocess")]

    assert dumped("-c a.yml b.yml") == [3, 1024, 0.5, "n"]
    assert dumped("-c a.yml b.yml --task transformer-base --dim-emb 64") == [6, 64, 3e-4, ""]
    assert "exponential-smoothing: 0.0001" in cli("marian", "-c", "a.yml", "--dump-config", "minimal")[1]


def test_a_repeated_warm_up_has_marians_rates(run):
    run(f"{MARIAN} --lr-warmup 4 --lr-warmup-cycle -l 1e-3 --lr-decay-inv-sqrt 6 --after 10u")
    logged_by_marian = [0, 2.5e-4, 5e-4, 7.5e-4, 1e-3, 2.5e-4, 5e-4, 6.9437e-4, 8.6603e-4, 2.0412e-4]
    assert [one["lr"] for one in records(Path("model.npz.run"), "train")] == pytest.approx(logged_by_marian, rel=1e-4)


def test_an_existing_model_gives_its_type_and_shape(run):
    for name in ("model.npz", "vocab.yml"):
        shutil.copyfile(shared("formats/marian/tiny") / name, name)
    shape = seqsmith.load("model.npz").settings.model
    words = "marian -t train.en train.de -v vocab.yml vocab.yml --cpu-threads 1 --mini-batch 4 --enc-depth 9"
    assert "--enc-depth: no effect here, because model.npz has its own shape" in run(f"{words} --after 1u")
    assert "Resuming from update 1" in run("marian -c model.npz.yml --after 2u")
    assert (settings()["model.layers"], settings()["model.width"]) == (1, shape.width)


def test_harmless_and_neutral_flags_change_nothing(run):
    run(f"{MARIAN} --after 2u --model plain.npz")
    write(Path("c.yml"), ["dropout-src: 0.0", "right-left: false", "input-types: []", "log: ''", "dec-cell: ssru"])
    more = "-c c.yml --guided-alignment none --mini-batch-warmup 0u --logical-epoch 1e --word-penalty=0 --sqlite"
    assert "--sqlite: no effect" in run(f"{MARIAN} --after 2u {more} --early-stopping-on all -o adam --alibi false")
    assert same_tensors(final_tensors(Path("plain.npz.run")), final_tensors(Path("model.npz.run")))


def test_marian_reports_all_that_is_unsupported_at_once(cli):
    write(
        Path("c.yml"),
        ["transformer-decoder-autoreg: rnn", "dec-cell: ssru", "guided-alignment: 2", "lable-smoothing: 0"],
    )
    more = "-c c.yml --type s2s --right-left --lr-warmup 1e --valid-metrics bleu comet --dropout-src 0.1 --task big"
    status, _, err = cli(*f"{MARIAN} {more}".split())
    named = {line.split()[0].removeprefix("--") for line in err.splitlines()[1:]}
    wanted = "transformer-decoder-autoreg guided-alignment lable-smoothing type right-left lr-warmup valid-metrics"
    assert status == 2 and named == {*wanted.split(), "dropout-src", "task"} and len(err.splitlines()) == 10
    assert "Did you mean --label-smoothing?" in err and not list(Path().glob("model*"))


def test_marian_decoders_flags(cli):
    folder = shared("formats/marian/tiny")
    words = ["marian-decoder", "-m", folder / "model.npz", "-v", *[folder / "vocab.yml"] * 2, "--cpu-threads", 1]
    words += ["-i", folder / "source.en", "-b", 6, "-n", 0.6]
    write(Path("c.yml"), ["word-penalty: 0", "mini-batch-words: 5000", "skip-cost: true", "dim-emb: 8", "weights: [1]"])
    assert cli(*words, "-c", "c.yml", "-g", "packed8", "--quiet")[1] == (folder / "beam6.de").read_text()
    status, _, err = cli(*words, "--alignment", "soft", "--output-sampling", "--word-penalty", 1)
    assert status == 2 and len(err.splitlines()) == 4


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
def test_a_vocabulary_that_dim_vocabs_cuts_and_the_unknown_token(run, cli, engine):
    run(f"{MARIAN} --after 1u -v v.yml v.yml --model whole.npz")
    words = f"{MARIAN} -v v.yml v.yml -l 0.01"
    run(f"{words} --dim-vocabs 20 6 --after 8u")
    assert "Resuming from update 8" in run(f"{words} --after 9u")
    model = seqsmith.load("model.npz", engine=engine)
    assert (model.vocab.source.size, model.vocab.size) == (20, 6) and load_vocabulary(Path("v.yml")).size > 20
    assert (
        "<unk>" not in model.translate(["The dog"])[0]
        and "<unk>" in model.translate(["The dog"], allow_unknown=True)[0]
    )
    decode = "marian-decoder -c model.npz.decoder.yml -i valid.en -n --allow-unk --cpu-threads 1"
    assert "<unk>" in cli(*decode.split())[1]


def test_sentencepiece_options_and_sampling_of_one_side(run):
    words = f"{MARIAN} --after 1u -v v.spm v.spm --dim-vocabs 200 --sentencepiece-alphas 0.1 0"
    run(words, "--sentencepiece-options", "--model_type=bpe")
    vocab, chosen = load_vocabulary(Path("v.spm")), seqsmith.load("model.npz.run").settings
    assert (vocab.eos, vocab.size, chosen.source_subword_sampling, chosen.subword_sampling) == (0, 200, 0.29, 0)
    ids = [np.array(one) for one in vocab.encode(Path("train.en").read_text().splitlines())]
    (sampling,) = training_transforms(make_task(chosen, vocab), None)
    sources, targets = zip(*sampling.augment(list(zip(ids, ids, strict=True)), np.random.default_rng(0)), strict=True)
    assert sum(map(len, sources)) > sum(map(len, targets)) == sum(map(len, ids))


@pytest.mark.parametrize(("kind", "alpha"), [("unigram", 0.2), ("bpe", 0.1)])
def test_our_rate_lengthens_text_as_sentencepieces_sampling_does(kind, alpha):
    lines = gzip.decompress(shared("iwslt15-envi/train.en.gz").read_bytes()).decode().splitlines()[:3000]
    vocab = learn_vocabulary(lines, kind, 4000)
    chosen = with_task_defaults(read_request(None, {"subword_sampling": sampling_rate(vocab, alpha)})[0])
    ids = [(np.array(one),) for one in vocab.encode(lines) if one]
    ours = training_transforms(make_task(chosen, vocab), None)[0].augment(ids, np.random.default_rng(0))
    theirs = vocab._model.encode(lines, enable_sampling=True, alpha=alpha, nbest_size=-1)
    plain = sum(len(one) for (one,) in ids)
    assert sum(len(one) for (one,) in ours) - plain == pytest.approx(sum(map(len, theirs)) - plain, rel=0.3)


@pytest.mark.parametrize("name", ["wmt17_ende", "wmt17_ende_spm_onmt_tokenize", "onmtpy-wmt17_ende"])
def test_the_wmt17_recipes(run, name):
    config = shared(f"formats/eole/configs/{name}.yaml")
    Path("wmt17_en_de").mkdir()
    shutil.copy(shared("multi30k/bpe8k.model"), "wmt17_en_de/spm.model")
    for file, part, side in re.findall(r"path_...: wmt17_en_de/((\w+)\.(src|trg)\S*)", config.read_text()):
        shutil.copy(f"{part.replace('dev', 'valid')}.{'en' if side == 'src' else 'de'}", f"wmt17_en_de/{file}")
    run("eole build_vocab -config", config)
    sizes = "-hidden_size 32 -word_vec_size 32 -transformer_ff 32 -layers 1 -batch_size 10 -train_steps 2"
    run(f"eole train {sizes} -gpu_ranks -model_path run -config", config)
    wanted = {"model.heads": 16, "model.layers": 1, "model.tied": "all", "model.init": "xavier", "batch_tokens": 100}
    wanted |= {"model.positions": "sinusoidal-interleaved", "schedule.name": "noam", "label_smoothing": 0.1}
    assert (wanted | {"clean": False}).items() <= settings("run").items()
    assert settings("run")["model.norm_eps"] == (1e-6 if "onmtpy" in name else 1e-5)
    ours = "--device cpu --model.width 32 --model.ffn 32 --model.layers 1 --batch-tokens 100 --steps 1 --out ours"
    run("train", config, *ours.split(), "--train", "train.en", "train.de")
    assert settings("ours")["model.width"] == 32


FLAT = {
    "data": {"one": {"path_src": "train.en", "path_tgt": "train.de"}},
    "src_vocab": "src.txt",
    "tgt_vocab": "tgt.txt",
    "save_model": "run",
    "train_steps": 2,
    "optim": "adam",
    "encoder_type": "transformer",
    "decoder_type": "transformer",
    "position_encoding": True,
    "batch_size": 4,
    "rnn_size": 32,
    "word_vec_size": 32,
    "enc_layers": 1,
    "dec_layers": 2,
    "transformer_ff": 32,
    "learning_rate": 1e-3,
    "overwrite": True,
}


def flat(**changes):
    YAML().dump({name: value for name, value in (FLAT | changes).items() if value is not None}, Path("flat.yaml"))
    return Path("flat.yaml")


def test_opennmts_own_keys():
    chosen = read_request(
        flat(position_encoding=False, max_relative_positions=-1, num_kv=2, pos_ffn_activation_fn="gelu", layers=-1), {}
    )[0]
    assert (chosen.model.positions, chosen.model.kv_heads, chosen.model.activation) == ("rotary", 2, "gelu")
    assert (chosen.model.layers, chosen.model.decoder_layers, chosen.out.name) == (1, 2, "run")
    more = {"average_decay": 5e-4, "early_stopping_criteria": "CHRF", "valid_metrics": ["TER", "CHRF"], "layers": 3}
    chosen = read_request(flat(**more, src_vocab_threshold=0, copy_attn=False, mask_ratio=0.3), {"clean": True})[0]
    assert (chosen.weight_smoothing, chosen.validation.metrics[0], chosen.clean) == (5e-4, "chrf", True)
    assert (chosen.model.layers, chosen.model.decoder_layers) == (3, None)
    data = {"one": {"path_src": "train.en"}}
    config = flat(model_task="lm", data=data, encoder_type="transformer_lm", decoder_type="transformer_lm")
    write(config, [config.read_text(), "dec_layers: 5"])
    assert (read_request(config, {})[0].task, read_request(config, {})[0].model.layers) == ("lm", 5)


def test_minimum_frequencies_cut_the_vocabulary(run):
    write(Path("src.txt"), ["the\t9", "dog\t3", "cat\t2", "sees\t1"])
    write(Path("tgt.txt"), ["der\t9", "Hund\t1"])
    run("eole train -config", flat(src_words_min_frequency=3, vocab_size_multiple=1))
    vocab = load_vocabulary(Path("run"))
    assert vocab.source.find("dog") and not vocab.source.find("cat") and vocab.find("Hund")


def test_opennmts_tokenizer_with_codes_for_each_side_and_dropout(run):
    pytest.importorskip("pyonmttok")
    for side in ("en", "de"):
        run(f"vocab train --train train.{side} --kind onmt --size 300 --out {side}")
    options = "{'mode': 'aggressive', 'joiner_annotate': True, 'segment_numbers': True}"
    keys = {"transforms": ["onmt_tokenize"], "src_subword_model": "en.codes", "tgt_subword_model": "de.codes"}
    for side in ("src", "tgt"):
        keys |= {f"{side}_subword_type": "bpe", f"{side}_onmttok_kwargs": options}
    for action in ("build_vocab", "train"):
        run(f"eole {action} -config", flat(**keys, src_subword_alpha=0.1))
    vocab = load_vocabulary(Path("run"))
    assert vocab.source.segment(["dog 12"]) == [["dog", "1￭", "2"]] and vocab.segment(["dog"]) != [["dog"]]
    assert settings("run")["source_subword_sampling"] == 0.19 and "subword_sampling" not in settings("run")


def test_eole_reports_all_that_is_unsupported_at_once(cli):
    keys = {"encoder_type": None, "optim": "adagrad", "copy_attn": True, "lambda_align": 0.05}
    keys |= {"transforms": ["switchout", "bart"], "position_encoding": None}
    status, _, err = cli("eole", "train", "-config", flat(**keys, bridge=True, warmup_step=9))
    named = [line.split(":")[0].strip() for line in err.partition("cannot be used:\n")[2].splitlines()]
    assert status == 2 and sorted(named) == sorted([*keys, "transforms"]), err
    assert "its default, rnn," in err and re.search("warning: warmup_step: no effect.*Did you mean warmup_steps", err)


def test_a_run_that_began_without_a_common_setting_resumes(run, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.delitem(runs._COMMON, "raw")
        run(f"{MARIAN} --after 1u")
    assert "Resuming from update 1" in run(f"{MARIAN} --after 2u")


@pytest.mark.parametrize("tool", ["marian", "marian --tsv", "eole"])
def test_files_are_plain_lines_and_every_pair_is_kept(run, pairs, tool):
    odd = [
        ("source", "target"),
        ('{"en": "a",', '"b", c'),
        ("<seg>a</seg>", "b"),
        ("a copy", "a copy"),
        *pairs[:20] * 2,
    ]
    files = write(Path("en.json"), [one for one, _ in odd]), write(Path("de.csv"), [one for _, one in odd])
    if tool == "eole":
        config = flat(data={"one": {"path_src": "en.json", "path_tgt": "de.csv"}}, save_model="model.npz.run")
        run("eole build_vocab -config", config)
        run("eole train -config", config)
    else:
        files = [write(Path("both.xml"), map("\t".join, odd)), "--tsv"] if "tsv" in tool else files
        run(f"{MARIAN} --after 1u -v v.yml v.yml -t", *files)
    audit = json.loads(Path("model.npz.run/data.json").read_text())
    assert not audit["dropped"] and audit["kept"] == len(odd)
