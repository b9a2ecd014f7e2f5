"""Each command from launch to exit, on a small input and on a large one."""

import gzip
import shlex
import shutil
from statistics import median

import measure

QUICK = "--steps 1 --validation.held-out 0"
# {n} is the size. What a command writes at `out` is removed after it.
COMMANDS = {
    "--help": "--help",
    "vocab train": "vocab train --train {n}.en {n}.de --out out",
    "vocab grow": "vocab grow {data}/multi30k/bpe8k.model --train {n}.en {n}.de --add 2000 --out out",
    "vocab encode": "vocab encode {data}/multi30k/bpe8k.model --input {n}.en",
    "inspect": "inspect --train {n}.en {n}.de",
    "split": "split --input_path {n}.en --output_path out --shard 2",
    "mask": "mask --input_path {n}.en --output_path out --tokenizer_path {data}/formats/bert-zh",
    "train, one update and a save": "train --train {n}.en {n}.de --out out " + QUICK,
    "score": "score model --test {n}.en {n}.de",
    "export": "export model --format marian --out out",
}


def main(options) -> None:
    folder = options.scratch
    for side in ("en", "de"):
        lines = gzip.decompress((options.data / "news-ende" / f"train.{side}.gz").read_bytes()).splitlines(
            keepends=True
        )
        for size in (10, 10_000):
            (folder / f"{size}.{side}").write_bytes(b"".join(lines[:size]))
    words = (
        f"train --train 10000.en 10000.de --preset marian-base --model.layers 3 --model.width 256 --out model {QUICK}"
    )
    measure.run([*measure.SEQSMITH, *words.split()], folder)
    print("features: seconds on 10 and on 10,000 lines of news")
    for name, command in COMMANDS.items():
        results = []
        for size in (10, 10_000)[: 1 + ("{n}" in command)]:
            seconds = []
            for _ in range(options.repeats):
                words = shlex.split(command.format(n=size, data=shlex.quote(str(options.data))))
                seconds.append(measure.timed([*measure.SEQSMITH, *words], folder))
                shutil.rmtree(folder / "out", ignore_errors=True)
                (folder / "out").unlink(missing_ok=True)
            results.append(f"{median(seconds):7.2f}")
        print(f"  {name:<30}{''.join(results)}", flush=True)
