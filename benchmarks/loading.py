"""How fast noised batches are built, and whether memory grows with the corpus."""

import gzip
import random
import sys
import time
from pathlib import Path

from measure import run

from seqsmith.api import read_request
from seqsmith.data.builder import DatasetBuilder
from seqsmith.data.dataset import Loader


def batch_speed(task: str, text: Path, folder: Path) -> None:
    """From the token store to tensors, in the processor time of one core."""
    import torch  # late, because a child's peak memory starts from its parent's

    from seqsmith.model.packed import Batch

    builder = DatasetBuilder(read_request(None, {"task": task, "train": text})[0])
    dataset = builder.dataset(builder.vocabulary(), folder / "tokens")
    for batch_tokens in (2048, 65_536):
        loader, cursor, tokens, began = Loader(dataset, batch_tokens, seed=1), [0], 0, time.process_time()
        for step in range(steps := 2_000_000 // batch_tokens):
            examples, _, _, cursor = loader.load(step, cursor)
            tokens += int(Batch.of(examples, torch.device("cpu")).target.lengths.sum())
        seconds = time.process_time() - began
        print(f"{task}, {batch_tokens:,} a batch: {tokens / seconds:,.0f} tokens/s, {seconds / steps * 1e3:.2f} ms")


def peak_memory(task: str, text: Path, folder: Path) -> float:
    """Of a whole short run, learning the vocabulary and tokenising included, with one model for both sizes."""
    settings = ["--steps", "20", "--batch-tokens", "2048", "--vocab.size", "8192", "--validation.held-out", "100"]
    command = [sys.executable, "-m", "seqsmith", "train", "--task", task, "--train", text, *settings]
    return run([*command, "--out", f"{task}-{text.stem}"], folder)[1]


def main(options) -> None:
    folder = options.scratch
    original = options.data / "wikitext" / "train.txt.gz"
    lines, larger = gzip.decompress(original.read_bytes()).decode().split("\n"), folder / "larger.txt"
    with larger.open("w", encoding="utf-8") as file:
        for copy in range(10):  # with the words shuffled, so that no line is a mere repeat
            draw = random.Random(copy)
            file.writelines(" ".join(draw.sample(words := line.split(), len(words))) + "\n" for line in lines)
    # First, while this process is small: a child's peak memory starts from its parent's.
    for task in ("lm", "denoising"):
        peaks = [peak_memory(task, text, folder) for text in (original, larger)]
        print(f"{task}: {peaks[0]:,.0f} MB on WikiText-2, {peaks[1]:,.0f} MB on ten times as much", flush=True)
    batch_speed("denoising", original, folder)
