"""Seconds from launch to exit of a run that reaches greedy BLEU 30 on Multi30k's validation set.

Neither trainer validates while it is timed. Each is scored afterwards, at its last update.
"""

import subprocess
from pathlib import Path
from statistics import median

import measure
from sacrebleu import corpus_bleu
from workloads import EOLE_ADAM, eole_vocabulary

OURS = {"steps": 300, "batch_tokens": 1536, "validation": {"held_out": 0}, "device": "cpu"}


def eole_recipe(data: Path, seed: int) -> dict:
    """The best of three recipes that were tried for it on this task."""
    folder = data / "multi30k"
    shape = {"architecture": "transformer", "layers": 3, "hidden_size": 256, "heads": 4, "transformer_ff": 1024}
    shape |= {"embeddings": {"word_vec_size": 256, "position_encoding_type": "Rotary"}}
    shape |= {"rope_config": {"rotary_interleave": False}, "share_embeddings": True, "share_decoder_embeddings": True}
    training = EOLE_ADAM | {"batch_size": 2340, "bucket_size": 29_000, "dropout": [0.0], "attention_dropout": [0.0]}
    training |= {"label_smoothing": 0.1, "max_grad_norm": 1, "warmup_steps": 150}
    return eole_vocabulary(folder / "bpe8k.model", 8000) | {
        "seed": seed,
        "model": shape,
        "data": {"corpus": {"path_src": str(folder / "train.en"), "path_tgt": str(folder / "train.de")}},
        "training": training | {"train_steps": 800, "save_checkpoint_steps": 800},
    }


def eole_predict(program: Path, source: Path, beam: int, batch: int = 64, dtype: str = "bf16") -> list:
    options = f"-model_path model -beam_size {beam} -batch_size {batch} -batch_type sents -compute_dtype {dtype}"
    return [program, "predict", *options.split(), "-src", source, "-output", "output.txt", "-report_time"]


def train_eole(options, folder: Path, seed: int) -> tuple[float, list[str]]:
    program = measure.install_eole(options.peers)
    seconds, _, _ = measure.train_eole(program, eole_recipe(options.data, seed), folder)
    measure.run(eole_predict(program, options.data / "multi30k" / "val.en", 1), folder, measure.ALLOCATOR)
    return seconds, (folder / "output.txt").read_text("utf-8").splitlines()


def train_ours(options, folder: Path, seed: int) -> tuple[float, list[str]]:
    source, target, valid = (options.data / "multi30k" / name for name in ("train.en", "train.de", "val.en"))
    measure.YAML().dump(OURS | {"train": [str(source), str(target)], "seed": seed}, folder / "train.yaml")
    seconds = measure.timed([*measure.SEQSMITH, "train", "train.yaml", "--out", "model"], folder)
    command = [*measure.SEQSMITH, "translate", "model", "--beam", "1", "--input", valid]
    return seconds, subprocess.run(
        command, cwd=folder, capture_output=True, encoding="utf-8", check=True
    ).stdout.splitlines()


TRAINERS = {"seqsmith": train_ours, "Eole": train_eole}


def trained(options, name: str) -> Path:
    """The folder of its first seed, for the rows that need a model."""
    if not (folder := options.scratch / f"quality-{name}-1").exists():
        folder.mkdir()
        TRAINERS[name](options, folder, 1)
    return folder


def main(options) -> None:
    references = (options.data / "multi30k" / "val.de").read_text("utf-8").splitlines()
    trainers = {name: train for name, train in TRAINERS.items() if options.only in (None, name)}
    results = {name: [] for name in trainers}
    for seed in range(1, options.repeats + 1):
        for name, train in trainers.items():
            (folder := options.scratch / f"quality-{name}-{seed}").mkdir()
            seconds, outputs = train(options, folder, seed)
            results[name].append(seconds)
            print(
                f"quality: {name}, seed {seed}: BLEU {corpus_bleu(outputs, [references]).score:.2f} in {seconds:.0f} s",
                flush=True,
            )
    if len(results) == 2:
        ours, theirs = map(median, results.values())
        print(f"quality: medians of {ours:.0f} s and {theirs:.0f} s, or {theirs / ours:.2f}x, if both reached BLEU 30")
