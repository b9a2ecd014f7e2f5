"""Time and memory of what has a limit, at a usual size and at ten times that. Each is a whole command."""

import json
import time

import measure
import quality

TRAIN = "train --train text.en --task lm --steps 1 --batch-tokens 256 --validation.held-out 0 --out {n}.run"


def text(data, characters: int) -> str:
    return " ".join((data / "wikitext" / "valid.txt").read_text("utf-8").split())[:characters]


def nested(depth: int) -> str:
    return f'{{"text": "a", "more": {"[" * depth}{"]" * depth}}}\n' * 10_000


def corpora(count: int) -> str:
    return json.dumps({"task": "lm", "corpora": [{"train": "text.en", "weight": 1 + n} for n in range(count)]})


# The usual size, the command, and what makes the file {n} with its ending from the data folder and the size.
CASES = {
    "characters in a line to train on": (90_000, "inspect --task lm --train {n}.txt", text),
    "characters in a line to translate": (2000, "translate trained --input {n}.txt", text),
    "characters in a JSON record": (
        1_000_000,
        "split --input_path {n}.json --output_path {n}.shards",
        lambda data, size: json.dumps({"text": text(data, 1_000_000) * (size // 1_000_000)}),
    ),
    "levels of JSON, in 10,000 records": (5, "inspect --task lm --train {n}.json", lambda _, size: nested(size)),
    "corpora in a settings file": (20, "inspect {n}.yaml", lambda _, size: corpora(size)),
    "entries in a vocabulary": (
        50_000,
        "vocab encode {n}.yml --input text.en",
        lambda _, size: "</s>: 0\n<unk>: 1\n" + "".join(f"w{token}: {token}\n" for token in range(2, size)),
    ),
    "layers of width 256": (6, TRAIN + " --preset small --model.layers {n}", None),
}


def main(options) -> None:
    (folder := options.scratch / "sizes").mkdir()
    (folder / "text.en").symlink_to(options.data / "multi30k" / "val.en")
    (folder / "trained").symlink_to(quality.trained(options, "seqsmith") / "model")
    for name, (usual, command, content) in CASES.items():
        figures = []
        for size in (usual, 10 * usual):
            words = command.format(n=size).split()
            if content:
                file = next(word for word in words if word.startswith(f"{size}."))
                (folder / file).write_text(content(options.data, size), "utf-8")
            began = time.perf_counter()
            _, peak = measure.run([*measure.SEQSMITH, *words], folder)
            figures.append(f"{size:,}: {time.perf_counter() - began:.1f} s, {peak:,.0f} MB")
        print(f"sizes: {name:<36}{'; '.join(figures)}", flush=True)
