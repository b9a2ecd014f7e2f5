"""Each feature on a small input and on a large one: as a command from launch to exit, and as a call in Python.

The text is news, on which nothing was tuned. Only translation needs a trained model, or outputs would never end; it
takes that of the quality row, and Multi30k's lines.
"""

import gzip
import json
import logging
import shlex
import shutil
import sys
import time
from pathlib import Path
from statistics import median

import measure
import quality

import seqsmith

SIZES = 10, 10_000
TASKS = "translation", "lm", "denoising", "mlm"
QUICK = {"steps": 1, "batch_tokens": 2048, "validation.held_out": 0}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in QUICK.items())


def lines(name: str) -> list[str]:
    return Path(name).read_text("utf-8").split("\n")[:-1]


def training(task: str) -> tuple:
    files = ["{n}.en", "{n}.de"][: 1 + (task == "translation")]
    return (
        f"train --task {task} --train {' '.join(files)} --out out {FLAGS}",
        lambda n, _: seqsmith.train(task=task, train=[file.format(n=n) for file in files], out="out", **QUICK),
    )


# A command, and the same in Python where it has a function. {n} is the size, and `out` is removed each time.
FEATURES = {
    "--help": ("--help", None),
    "train --help": ("train --help", None),
    "vocab train": ("vocab train --train {n}.en {n}.de --out out", None),
    "vocab grow": ("vocab grow {data}/multi30k/bpe8k.model --train {n}.en {n}.de --add 2000 --out out", None),
    "vocab encode": ("vocab encode translation --input {n}.en", None),
    "inspect": ("inspect --train {n}.en {n}.de", None),
    "split": (
        "split --input_path {n}.en --output_path out --shard 2",
        lambda n, _: seqsmith.split(input_path=f"{n}.en", output_path="out", shard=2),
    ),
    "mask": (
        "mask --input_path {n}.en --output_path out --tokenizer_path {data}/formats/bert-zh",
        lambda n, data: seqsmith.mask(input_path=f"{n}.en", output_path="out", tokenizer_path=data / "formats/bert-zh"),
    ),
    **{f"train {task}: one update": training(task) for task in TASKS},
    "resume": ("train --out translation", lambda *_: seqsmith.train(out="translation")),
    "translate": (
        "translate trained --input {n}.captions",
        lambda n, _: seqsmith.load("trained").translate(lines(f"{n}.captions")),
    ),
    "generate, a tenth of the lines": (
        "generate lm --input {n}.masked --max-new-tokens 20",
        lambda n, _: seqsmith.load("lm").generate(lines(f"{n}.masked"), max_new_tokens=20),
    ),
    "fill denoising, the same": (
        "fill denoising --input {n}.masked",
        lambda n, _: seqsmith.load("denoising").fill(lines(f"{n}.masked")),
    ),
    "fill mlm, the same": ("fill mlm --input {n}.masked", lambda n, _: seqsmith.load("mlm").fill(lines(f"{n}.masked"))),
    "score": (
        "score translation --test {n}.en {n}.de",
        lambda n, _: seqsmith.load("translation").score(lines(f"{n}.en"), lines(f"{n}.de")),
    ),
    "evaluate lm": ("evaluate lm --test {n}.en", lambda n, _: seqsmith.load("lm").evaluate(lines(f"{n}.en"))),
    **{
        f"export {kind}": (
            f"export translation --format {kind} --out out",
            lambda *_, kind=kind: seqsmith.export("translation", kind, "out"),
        )
        for kind in ("hf", "ctranslate2")
    },
    "report": ("report trained --out out", lambda *_: seqsmith.report("trained", "out")),
}


def prepare(options, folder: Path) -> None:
    texts = {side: gzip.decompress((options.data / f"news-ende/train.{side}.gz").read_bytes()) for side in ("en", "de")}
    for ending, text in (texts | {"captions": (options.data / "multi30k" / "train.en").read_bytes()}).items():
        for size in SIZES:
            (folder / f"{size}.{ending}").write_bytes(b"".join(line + b"\n" for line in text.split(b"\n")[:size]))
    for size in SIZES:
        starts = (line.split()[:12] for line in lines(folder / f"{size}.en")[: size // 10])
        text = "".join(" ".join([*words[:5], "[MASK]", *words[6:]]) + "\n" for words in starts)
        (folder / f"{size}.masked").write_text(text, "utf-8")
    for task in TASKS:
        command = training(task)[0].format(n=SIZES[1]).replace("--out out", f"--out {task}")
        measure.run([*measure.SEQSMITH, *command.split()], folder)
    (folder / "trained").symlink_to(quality.trained(options, "seqsmith") / "model")


def seconds(work, folder: Path, repeats: int) -> float:
    taken = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        taken.append(time.perf_counter() - began)
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").unlink(missing_ok=True)
    return median(taken)


def sizes_of(command: str, repeats: int) -> list[tuple[int, int]]:
    """Each with its repeats. The large input is timed once."""
    return [(SIZES[0], repeats), (SIZES[1], 1)][: 1 + ("{n}" in command)]


def main(options) -> None:
    (folder := options.scratch / "features").mkdir()
    prepare(options, folder)
    measure.run([sys.executable, Path(__file__).resolve(), str(options.repeats)], folder)
    called = json.loads((folder / "called.json").read_text())
    print(f"features: seconds on {SIZES[0]} and on {SIZES[1]:,} lines, as a command | in Python")
    for name, (command, _) in FEATURES.items():
        typed = []
        for size, repeats in sizes_of(command, options.repeats):
            words = [*measure.SEQSMITH, *shlex.split(command.format(n=size, data=shlex.quote(str(options.data))))]
            typed.append(seconds(lambda words=words: measure.run(words, folder), folder, repeats))
        columns = ("".join(f"{one:7.2f}" for one in taken).ljust(14) for taken in (typed, called.get(name, [])))
        print(f"  {name:<32}{' |'.join(columns)}", flush=True)


if __name__ == "__main__":
    logging.getLogger("seqsmith").setLevel(logging.ERROR)
    data, here = measure.data_folder(), Path()
    called = {
        name: [
            seconds(lambda call=call, size=size: call(size, data), here, repeats)
            for size, repeats in sizes_of(command, int(sys.argv[1]))
        ]
        for name, (command, call) in FEATURES.items()
        if call
    }
    Path("called.json").write_text(json.dumps(called))
