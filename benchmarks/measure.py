"""Runs one trainer on one workload, and reads its speed and peak memory."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

# They make PyTorch much faster on glibc. Peers are given them; seqsmith must do without.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8589934592", "MALLOC_TOP_PAD_": "268435456"}
SEQSMITH = [sys.executable, "-m", "seqsmith"]
EOLE = ["eole==0.6.4", "aiohttp"]
MARIAN = ["pymarian==1.12.42"]
OPUSFILTER = ["opusfilter==3.3.1", "py3langid==0.3.0"]  # It fails with a newer language identifier.
CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
DATA = Path(os.environ.get("SEQSMITH_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")).resolve()


class Result(NamedTuple):
    tokens_per_second: float  # real target tokens, after the first reporting interval
    peak_megabytes: float
    tokens_per_update: float


def data_folder() -> Path:
    if not DATA.is_dir():
        sys.exit(f"{DATA} does not exist: set SEQSMITH_DATA to the data folder")
    return DATA


def run(command, folder: Path, environment=None) -> tuple[str, float]:
    """Returns the output and the peak resident memory."""
    log = folder / "output.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed:\n{log.read_text()[-3000:]}")
    return log.read_text(), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def timed(command, folder: Path, environment=None) -> float:
    began = time.perf_counter()
    run(command, folder, environment)
    return time.perf_counter() - began


def seqsmith(settings: dict, folder: Path, steps: int, interval: int) -> Result:
    quiet = {"validation.held_out": 0, "save_every": steps, "device": settings.get("device", "cpu")}
    YAML().dump(settings | quiet | {"steps": steps, "log_every": interval}, folder / "settings.yaml")
    _, peak = run([*SEQSMITH, "train", "settings.yaml", "--out", "run"], folder)
    first, *_, last = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return Result(
        (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]), peak, last["tokens"] / steps
    )


def transformers(name: str, config: dict, settings: dict, folder: Path, steps: int, interval: int) -> Result:
    YAML().dump(settings | {"validation.held_out": 0}, folder / "settings.yaml")
    script = Path(__file__).resolve().with_name("transformers_peer.py")
    output, peak = run([sys.executable, script, name, json.dumps(config), str(steps), str(interval)], folder, ALLOCATOR)
    speed, batch = json.loads(output.splitlines()[-1])
    return Result(speed, peak, batch)


def _installed(program: Path, *stages: list[str]) -> Path:
    """In an environment of its own."""
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", program.parents[1]], check=True)
        for packages in stages:
            subprocess.run([program.with_name("pip"), "install", "--quiet", *packages], check=True)
    return program


def install_eole(peers: Path) -> Path:
    torch = re.search(r"^torch==\S+", CONSTRAINTS.read_text(), re.MULTILINE)[0]
    return _installed(peers / "eole" / "bin" / "eole", [torch], EOLE)


def install_marian(peers: Path) -> Path:
    return _installed(peers / "marian" / "bin" / "pymarian", MARIAN)


def install_opusfilter(peers: Path) -> Path:
    return _installed(peers / "opusfilter" / "bin" / "opusfilter", OPUSFILTER).with_name("python")


def marian(program: Path, options: dict, folder: Path, steps: int, interval: int) -> Result:
    """It is slow and at once steady, so it makes a fifth of the updates."""
    (folder / "vocab.spm").symlink_to(options["vocabs"])
    counts = {"after": f"{max(5, steps // 5)}u", "disp-freq": max(1, interval // 5), "disp-label-counts": True}
    YAML().dump(options | counts | {"vocabs": ["vocab.spm"] * 2}, folder / "marian.yml")
    output, peak = run([program, "train", "-c", "marian.yml"], folder)
    reports = re.findall(r" \* ([\d,]+) @ .* Time ([\d.]+)s", output)[1:]
    labels = sum(int(count.replace(",", "")) for count, _ in reports)
    return Result(labels / sum(float(one) for _, one in reports), peak, labels / len(reports) / counts["disp-freq"])


def train_eole(program: Path, config: dict, folder: Path) -> tuple[float, str, float]:
    """Returns the seconds that its vocabulary and its training took, the output, and the peak memory."""
    config = config | {"src_vocab": "vocab.txt", "save_data": "data", "overwrite": True}
    YAML().dump(config, folder / "train.yaml")
    # Its build_vocab fails on a corpus with no target side.
    corpora = {name: {"path_tgt": corpus["path_src"]} | corpus for name, corpus in config["data"].items()}
    YAML().dump(config | {"data": corpora}, folder / "vocab.yaml")
    began = time.perf_counter()
    run([program, "build_vocab", "-config", "vocab.yaml", "-n_sample", "-1"], folder)
    output, peak = run([program, "train", "-config", "train.yaml"], folder, ALLOCATOR)
    return time.perf_counter() - began, output, peak


def eole(program: Path, config: dict, folder: Path, steps: int, interval: int) -> Result:
    training = config["training"] | {"train_steps": steps, "save_checkpoint_steps": steps}
    _, output, peak = train_eole(program, config | {"report_every": interval, "training": training}, folder)
    reports = re.findall(r"bsz: *\d+/ *(\d+)/ *\d+; *\d+/ *(\d+) tok/s", output)[1:]
    sizes, seconds = [int(size) for size, _ in reports], [int(size) / int(speed) for size, speed in reports]
    return Result(sum(sizes) / sum(seconds), peak, sum(sizes) / len(sizes))
