"""The GPU tests, then training speed beside compiled transformers in bf16. Offline, and on generated text.

`--device cpu` goes through the same steps at a toy size.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import measure
import numpy as np
import throughput
from workloads import ADAM

HERE = Path(__file__).resolve().parent


def generate(path: Path, lengths, words: int) -> str:
    """Words whose frequencies fall as those of real text do."""
    random = np.random.default_rng(len(path.name))
    tokens = (words ** random.random(lengths.sum())).astype(int)
    path.write_text(
        "".join(" ".join(map("w{}".format, line)) + "\n" for line in np.split(tokens, lengths.cumsum()[:-1]))
    )
    return str(path)


def workloads(folder: Path, device: str):
    toy, random = device == "cpu", np.random.default_rng(0)
    layers, width, words, count = (1, 64, 500, 500) if toy else (6, 512, 32_000, 40_000)
    ours = ADAM | {"device": device, "batch_tokens": 512 if toy else 32_768, "vocab": {"kind": "words", "size": words}}
    ours |= {"model": {"layers": layers, "width": width, "heads": 8, "dropout": 0.1}}

    sentences = random.lognormal(3.2, 0.5, count).clip(3, 200)
    sides = {"source.txt": sentences, "target.de.txt": sentences * random.uniform(0.9, 1.25, count)}
    files = [generate(folder / name, lengths.astype(int), words) for name, lengths in sides.items()]
    sizes = {"layers": layers, "attention_heads": 8, "ffn_dim": 4 * width}
    marian = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    marian |= {"d_model": width, "activation_function": "swish", "pad_token_id": 0, "decoder_start_token_id": 0}
    yield "marian-base", ours | {"preset": "marian-base", "train": files}, "MarianMTModel", marian

    text = generate(folder / "text.txt", random.lognormal(4.7, 0.6, count // 4).clip(3, 500).astype(int), words)
    gpt = {"n_layer": layers, "n_embd": width, "n_head": 8, "activation_function": "relu", "attn_pdrop": 0}
    gpt |= {"tie_word_embeddings": False, "bos_token_id": 2, "eos_token_id": 3}
    yield "eole-lm", ours | {"preset": "eole-lm", "task": "lm", "train": text}, "GPT2LMHeadModel", gpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    tests = [sys.executable, "-m", "pytest", "-q", "tests/training/test_cuda_path.py", "-k", "gpu"]
    failed = not options.skip_tests and subprocess.run(tests, cwd=HERE.parent).returncode
    with tempfile.TemporaryDirectory() as scratch:
        for name, ours, class_name, config in workloads(folder := Path(scratch), options.device):
            ours |= {"cache": str(folder / "cache")}
            trainers = {"seqsmith": partial(measure.seqsmith, ours)}
            trainers["transformers"] = partial(measure.transformers, class_name, config, ours)
            results = throughput.in_turns(
                trainers, 10 if options.device == "cpu" else 100, SimpleNamespace(repeats=1, only=None)
            )
            throughput.show_with_rate(name, results, ours, folder)
    sys.exit(failed)


if __name__ == "__main__":
    main()
