"""Workload Prep: JSON to masked HDF5 through `split` and `mask`, start-up included, beside jieba.lcut alone."""

import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from measure import SEQSMITH, run


def prepare(raw: Path, tokenizer: Path, cores: int) -> tuple[float, float]:
    """Seconds, and the peak memory of the largest process."""
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(everywhere)[:cores])
    command, workers = SEQSMITH, ["--worker", str(cores)]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        steps = (
            ["split", "--input_path", raw, "--output_path", "text", "--shard", "8"],
            ["mask", "--input_path", "text", "--output_path", "rows", "--tokenizer_path", tokenizer],
        )
        peak = max(run([*command, *step, *workers], Path(folder))[1] for step in steps)
        seconds = time.perf_counter() - began
    os.sched_setaffinity(0, everywhere)
    return seconds, peak


def jieba_seconds(files: list[Path]) -> float:
    """Without reading the files or loading its dictionary."""
    import jieba

    texts = [record["content"] for file in files for record in json.loads(file.read_bytes())]
    jieba.setLogLevel("ERROR")
    jieba.initialize()
    began = time.perf_counter()
    for text in texts:
        jieba.lcut(text)
    return time.perf_counter() - began


def main(options) -> None:
    data = options.data
    files = sorted((data / "zh" / "train").iterdir())
    megabytes = sum(file.stat().st_size for file in files) / 1e6

    # In a process of its own, because a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        baseline = megabytes / pool.submit(jieba_seconds, files).result()
    print(f"jieba.lcut alone, one core: {baseline:.2f} MB/s")

    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as raw:
            for copy in range(copies):
                for file in files:
                    shutil.copy(file, Path(raw, f"{copy}-{file.name}"))
            runs = [
                [prepare(Path(raw), data / "formats" / "bert-zh", cores) for cores in (1, 2)]
                for _ in range(options.repeats)
            ]
        for cores, results in enumerate(zip(*runs, strict=True), 1):
            seconds, peak = map(median, zip(*results, strict=True))
            speed = copies * megabytes / seconds
            print(
                f"{copies * megabytes:.0f} MB, {cores} core(s): {seconds:.1f} s, {speed:.1f} MB/s, "
                f"{speed / baseline:.1f}x jieba, {peak:.0f} MB"
            )
