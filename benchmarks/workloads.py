"""The work that is timed. Within a workload, all trainers have the same shape, dropout and optimizer."""

import gzip
import json
from functools import partial
from pathlib import Path

import measure
from xopen import xopen

from seqsmith.utils.workers import available_cores

ADAM = {
    "optimizer": {"name": "adamw", "lr": 0.002, "betas": [0.9, 0.98], "weight_decay": 0, "clip": 0},
    "schedule": {"name": "cosine", "warmup": 50},
    "precision": "bf16",
    "batch_tokens": 2048,
}
EOLE_ADAM = {
    "optim": "adam",
    "learning_rate": 0.002,
    "adam_beta2": 0.98,
    "max_grad_norm": 0,
    "decay_method": "cosine",
    "warmup_steps": 50,
    "param_init_method": "xavier_uniform",
    "compute_dtype": "bf16",
    "use_amp": True,
    "batch_type": "tokens",
    "normalization": "tokens",
    # Its fastest settings on a CPU.
    "torch_compile": False,
    "num_workers": 0,
    "log_attention_entropy": False,
    "model_path": "model",
}


def eole_vocabulary(model: Path, size: int) -> dict:
    models = {"src_subword_model": str(model), "tgt_subword_model": str(model)}
    return {
        "seed": 1,
        "share_vocab": True,
        "src_vocab_size": size,
        "tgt_vocab_size": size,
        "transforms": ["sentencepiece"],
        "transforms_configs": {"sentencepiece": models},
    }


def mt_settings(data: Path) -> dict:
    source, target, pieces = (data / "multi30k" / name for name in ("train.en", "train.de", "bpe8k.model"))
    return ADAM | {
        "train": [str(source), str(target)],
        "vocab": {"path": str(pieces)},
        "label_smoothing": 0.1,
        "model": {
            "layers": 3,
            "width": 256,
            "heads": 4,
            "ffn": 1024,
            "activation": "relu",
            "gated": False,
            "norm": "layer",
            "norm_place": "pre",
            "positions": "sinusoidal",
            "output_bias": True,
            "tied": "all",
            "init": "xavier",
            "dropout": 0.1,
            "ffn_dropout": 0.1,  # Eole's dropout acts in both places
        },
    }


def beside_eole(ours: dict, size: int, padded_batch: int, peers: Path) -> dict:
    """Eole counts padding, so it needs `padded_batch` to get about 2,048 real tokens."""
    (source, target), shape = ours["train"], ours["model"]
    theirs = eole_vocabulary(Path(ours["vocab"]["path"]), size) | {
        "data": {"corpus": {"path_src": source, "path_tgt": target}},
        "model": {
            "architecture": "transformer",
            "layers": shape["layers"],
            "hidden_size": shape["width"],
            "heads": shape["heads"],
            "transformer_ff": shape["ffn"],
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {"word_vec_size": shape["width"], "position_encoding_type": "SinusoidalInterleaved"},
        },
        "training": EOLE_ADAM
        | {"batch_size": padded_batch, "bucket_size": 29_000, "dropout": [0.1], "attention_dropout": [0.0]}
        | {"label_smoothing": 0.1},
    }
    return {
        "seqsmith": partial(measure.seqsmith, ours),
        "Eole": partial(measure.eole, measure.install_eole(peers), theirs),
    }


def mt(data: Path, peers: Path, scratch: Path) -> dict:
    """Multi30k English-German: 3+3 pre-norm layers of width 256, 8,000 tied pieces, 2,048 tokens an update."""
    ours = mt_settings(data)
    shape = {"type": "transformer", "enc-depth": 3, "dec-depth": 3, "dim-emb": 256, "tied-embeddings-all": True}
    layers = {"heads": 4, "dim-ffn": 1024, "ffn-activation": "relu", "dropout": 0.1, "dropout-ffn": 0.1}
    layers |= {"preprocess": "n", "postprocess": "da", "postprocess-top": "n"}
    theirs = shape | {f"transformer-{name}": value for name, value in layers.items()}
    theirs |= {"train-sets": ours["train"], "vocabs": ours["vocab"]["path"], "max-length": 100, "shuffle-in-ram": True}
    theirs |= {"mini-batch-words": 2048, "mini-batch": 145, "maxi-batch": 200, "label-smoothing": 0.1, "clip-norm": 0}
    theirs |= {"cpu-threads": available_cores(), "sync-sgd": True, "workspace": 512}
    marian = partial(measure.marian, measure.install_marian(peers), theirs)
    return beside_eole(ours, 8000, 2340, peers) | {"Marian, fp32": marian}


def mt_long(data: Path, peers: Path, scratch: Path) -> dict:
    """News English-German at the size of marian-base, with 16,000 pieces. It is pre-norm, as Eole has no other."""
    files, pieces, ours = [scratch / f"news.{side}" for side in ("en", "de")], scratch / "news.model", mt_settings(data)
    for file in files:
        file.write_bytes(gzip.decompress((data / "news-ende" / f"train{file.suffix}.gz").read_bytes()))
    measure.run([*measure.SEQSMITH, "vocab", "train", "--train", *files, "--size", "16000", "--out", pieces], scratch)
    ours |= {"train": list(map(str, files)), "vocab": {"path": str(pieces)}}
    ours["model"] |= {"layers": 6, "width": 512, "heads": 8, "ffn": 2048}
    return beside_eole(ours, 16_000, 2400, peers)


def without_blank_lines(original: Path, copy: Path) -> Path:
    """Eole would train on them."""
    with xopen(original, encoding="utf-8") as lines:
        copy.write_text("".join(f"{line.strip()}\n" for line in lines if line.strip()), encoding="utf-8")
    return copy


def wikitext(data: Path, scratch: Path, size: int) -> tuple[Path, Path]:
    """WikiText-2, and a vocabulary for it."""
    text = without_blank_lines(data / "wikitext" / "train.txt.gz", scratch / "wikitext.txt")
    pieces = scratch / f"wikitext-{size}.model"
    pieces.unlink(missing_ok=True)
    measure.run([*measure.SEQSMITH, "vocab", "train", "--train", text, "--size", str(size), "--out", pieces], scratch)
    return text, pieces


def lm(data: Path, peers: Path, scratch: Path) -> dict:
    """The eole-lm shape on WikiText-2, a line per example, 28,664 pieces, 2,048 tokens an update."""
    text, pieces = wikitext(data, scratch, 28_664)
    ours = ADAM | {"task": "lm", "train": str(text), "preset": "eole-lm", "vocab": {"path": str(pieces)}}
    ours |= {"overlong": "filter", "model": dict.fromkeys(("dropout", "ffn_dropout", "attention_dropout"), 0.1)}
    theirs = eole_vocabulary(pieces, 28_664) | {
        "data": {"corpus": {"path_src": str(text)}},
        "model": {
            "architecture": "transformer_lm",
            "layers": 6,
            "hidden_size": 512,
            "heads": 8,
            "transformer_ff": 2048,
            "embeddings": {"word_vec_size": 512},
        },
        "training": EOLE_ADAM
        | {"batch_size": 2150, "bucket_size": 24_000, "dropout": [0.1], "attention_dropout": [0.1]},
    }
    theirs["transforms"].append("filtertoolong")
    theirs["transforms_configs"]["filtertoolong"] = {"src_seq_length": 511, "tgt_seq_length": 513}
    return {
        "seqsmith": partial(measure.seqsmith, ours),
        "Eole": partial(measure.eole, measure.install_eole(peers), theirs),
    }


def beside_transformers(settings: dict, name: str, config: dict) -> dict:
    """Its eager attention and its SDPA differ in speed on a CPU, so both are tried."""
    peers = {
        f"transformers {kind}": partial(measure.transformers, name, config | {"attn_implementation": kind}, settings)
        for kind in ("eager", "sdpa")
    }
    return {"seqsmith": partial(measure.seqsmith, settings)} | peers


def bart(data: Path, peers: Path, scratch: Path) -> dict:
    """The BART script's mini.json on WikiText-2 at length 256, with its 32,000 pieces."""
    (text, pieces), config = wikitext(data, scratch, 32_000), data / "formats" / "bart" / "mini.json"
    ours = ADAM | {
        "task": "denoising",
        "train": str(text),
        "vocab": {"path": str(pieces)},
        "model": {"config": str(config)},
    }
    return beside_transformers(ours, "BartForConditionalGeneration", json.loads(config.read_bytes()))


def mlm(data: Path, peers: Path, scratch: Path) -> dict:
    """A 4-layer BERT of width 256 with the bert-base-chinese vocabulary, at length 512."""
    ours = ADAM | {"task": "mlm", "train": str(data / "zh" / "train"), "preset": "bert-base", "max_length": 512}
    ours |= {"vocab": {"path": str(data / "formats" / "bert-zh")}}
    ours |= {"model": {"layers": 4, "width": 256, "dropout": 0.1, "attention_dropout": 0.1}}
    config = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    return beside_transformers(ours, "BertForMaskedLM", config)


# Each with the updates that a run makes.
WORKLOADS = {"MT": (mt, 200), "MT-long": (mt_long, 30), "LM": (lm, 60), "BART": (bart, 25), "MLM": (mlm, 25)}
