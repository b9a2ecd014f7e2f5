"""Sentences a second at beam 4, on Multi30k's validation set, without start-up.

Both models have workload MT's shape and vocabulary, and are trained until their outputs have the right length.
"""

import json
import os
import re
import sys
import time
from pathlib import Path
from statistics import median

import measure
import quality
from workloads import mt_settings


def main(options) -> None:
    source, theirs, ours = options.data / "multi30k" / "val.en", quality.trained(options, "Eole"), options.scratch
    settings = {key: value for key, value in mt_settings(options.data).items() if key not in ("optimizer", "schedule")}
    settings["model"] |= {"positions": "rotary", "init": "small", "dropout": 0, "ffn_dropout": 0}
    measure.YAML().dump(settings | quality.OURS, ours / "decoding.yaml")
    measure.run([*measure.SEQSMITH, "train", "decoding.yaml", "--out", "decoding"], ours)
    measure.run([*measure.SEQSMITH, "export", "decoding", "--format", "ctranslate2", "--out", "decoding-ct2"], ours)

    count, speeds = len(source.read_bytes().splitlines()), {}
    for _ in range(options.repeats):
        for batch in (64, 256):
            command = quality.eole_predict(measure.install_eole(options.peers), source, 4, batch)
            said, _ = measure.run(command, theirs, measure.ALLOCATOR)
            seconds = sum(map(float, re.findall(r"(?:Step 0 time|including all) \(s\): ([\d.]+)", said)))
            speeds.setdefault(f"Eole, batches of {batch}", []).append(count / seconds)
        output, _ = measure.run([sys.executable, Path(__file__).resolve(), source], ours)
        for name, seconds in json.loads(output.splitlines()[-1]).items():
            speeds.setdefault(name, []).append(count / seconds)
    for name, each in speeds.items():
        print(f"decoding: {name:<32}{median(each):>6.0f} sentences/s ({', '.join(f'{one:.0f}' for one in each)})")


def time_engines(lines: list[str]) -> dict[str, float]:
    import ctranslate2
    import torch

    import seqsmith

    own, seconds = seqsmith.load("decoding"), {}
    engines = {"seqsmith": own.translate}
    for kind in ("float32", "int8"):
        alone = ctranslate2.Translator(
            "decoding-ct2", compute_type=kind, inter_threads=torch.get_num_threads(), intra_threads=1
        )

        def bare(lines, alone=alone):
            found = alone.translate_batch(
                [[*one, "</s>"] for one in own.vocab.segment(lines)],
                beam_size=4,
                max_batch_size=64,
                max_decoding_length=70,
            )
            return own.vocab.decode([list(map(own.vocab.find, result.hypotheses[0])) for result in found])

        engines[f"--engine ctranslate2, {kind}"] = seqsmith.load(
            "decoding", engine="ctranslate2", int8=kind == "int8"
        ).translate
        engines[f"CTranslate2 alone, {kind}"] = bare
    for name, translate in engines.items():
        began = time.perf_counter()
        translate(lines)
        seconds[name] = time.perf_counter() - began
    return seconds


if __name__ == "__main__":
    os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())
    print(json.dumps(time_engines(Path(sys.argv[1]).read_text("utf-8").splitlines())))
