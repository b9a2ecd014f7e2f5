"""Seconds from launch to exit of a run that reaches the bits per byte that Eole has after ten minutes on WikiText-2.

Both score every line of the validation set by itself, and its end. Neither validates while it is timed.
"""

import json
import math
import re
from datetime import datetime
from pathlib import Path

import measure
from sentencepiece import SentencePieceProcessor
from workloads import EOLE_ADAM, eole_vocabulary, wikitext, without_blank_lines

PIECES = 8000
OURS = {
    "task": "lm",
    "steps": 900,
    "batch_tokens": 2048,
    "max_length": 128,
    "validation": {"held_out": 0},
    "device": "cpu",
}
# The best of four recipes that were tried for it, in shorter runs.
EOLE_SHAPE = {"layers": 4, "hidden_size": 256, "heads": 4, "transformer_ff": 512, "mlp_activation_fn": "gated-silu"}
EOLE_SHAPE |= {"query_norm": True, "key_norm": True, "head_dim": 64}
EOLE_TRAINING = {"train_steps": 2200, "batch_size": 2150, "learning_rate": 0.002, "warmup_steps": 200}
EOLE_TRAINING |= {"param_init_method": "normal", "param_init": 0.02}


def eole_recipe(text: Path, valid: Path, pieces: Path, seed: int) -> dict:
    shape = EOLE_SHAPE | {"architecture": "transformer_lm", "share_decoder_embeddings": True}
    shape |= {"embeddings": {"word_vec_size": shape["hidden_size"], "position_encoding_type": "Rotary"}}
    shape |= {"rope_config": {"rotary_interleave": False}}
    training = EOLE_ADAM | {"bucket_size": 24_000, "dropout": [0.0], "attention_dropout": [0.0], "max_grad_norm": 1}
    training |= EOLE_TRAINING | dict.fromkeys(("valid_steps", "save_checkpoint_steps"), EOLE_TRAINING["train_steps"])
    corpora = {"corpus": {"path_src": str(text)}, "valid": {"path_src": str(valid)}}
    return eole_vocabulary(pieces, PIECES) | {"seed": seed, "data": corpora, "model": shape, "training": training}


def train_eole(options, folder: Path, text: Path, valid: Path, seed: int) -> tuple[float, float]:
    pieces = text.with_name(f"wikitext-{PIECES}.model")
    program, recipe = measure.install_eole(options.peers), eole_recipe(text, valid, pieces, seed)
    seconds, said, _ = measure.train_eole(program, recipe, folder)
    began, ended = (
        datetime.fromisoformat(re.findall(rf"\[(.*) INFO\] {words}", said)[-1].replace(",", "."))
        for words in ("Step ", "Validation perplexity")
    )
    loss = math.log(float(re.search(r"Validation perplexity: (\S+)", said)[1]))
    lines = SentencePieceProcessor(model_file=str(pieces)).encode(valid.read_text("utf-8").splitlines())
    bits = loss * sum(len(line) + 1 for line in lines) / math.log(2)
    return seconds - (ended - began).total_seconds(), bits / valid.stat().st_size


def train_ours(options, folder: Path, text: Path, valid: Path, seed: int) -> tuple[float, float]:
    measure.YAML().dump(OURS | {"train": str(text), "seed": seed}, folder / "train.yaml")
    seconds = measure.timed([*measure.SEQSMITH, "train", "train.yaml", "--out", "model"], folder)
    said, _ = measure.run([*measure.SEQSMITH, "evaluate", "model", "--test", valid, "--json"], folder)
    return seconds, json.loads(said[said.index("{") :])["bits_per_byte"]


def main(options) -> None:
    text, _ = wikitext(options.data, options.scratch, PIECES)
    valid = without_blank_lines(options.data / "wikitext" / "valid.txt", options.scratch / "valid.txt")
    for seed in range(1, options.repeats + 1):
        for name, train in (("seqsmith", train_ours), ("Eole", train_eole)):
            if options.only in (None, name):
                (folder := options.scratch / f"lm-quality-{name}-{seed}").mkdir()
                seconds, bits = train(options, folder, text, valid, seed)
                print(f"LM-quality: {name}, seed {seed}: {bits:.4f} bits per byte in {seconds:.0f} s", flush=True)
