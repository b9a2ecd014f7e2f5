"""The work that is timed. Within a workload, all trainers have the same shape, dropout and optimizer."""

from functools import partial
from pathlib import Path

import measure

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


def mt(data: Path, peers: Path) -> dict:
    """Multi30k English-German: 3+3 pre-norm layers of width 256, 8,000 tied pieces, 2,048 tokens an update."""
    source, target, pieces = (data / "multi30k" / name for name in ("train.en", "train.de", "bpe8k.model"))
    ours = ADAM | {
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
    theirs = eole_vocabulary(pieces, 8000) | {
        "data": {"corpus": {"path_src": str(source), "path_tgt": str(target)}},
        "model": {
            "architecture": "transformer",
            "layers": 3,
            "hidden_size": 256,
            "heads": 4,
            "transformer_ff": 1024,
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {"word_vec_size": 256, "position_encoding_type": "SinusoidalInterleaved"},
        },
        # Eole counts padding, so this size gives it about 2,048 real tokens.
        "training": EOLE_ADAM
        | {"batch_size": 2340, "bucket_size": 29_000, "dropout": [0.1], "attention_dropout": [0.0]}
        | {"label_smoothing": 0.1},
    }
    return {
        "seqsmith": partial(measure.seqsmith, ours),
        "Eole": partial(measure.eole, measure.install_eole(peers), theirs),
    }


# Each with the updates that a run makes.
WORKLOADS = {"MT": (mt, 200)}
