"""What cleaning finds, what it does for a model, and how fast a large corpus is prepared."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

import measure
from sentencepiece import SentencePieceProcessor

import seqsmith
from seqsmith.utils.lines import read_lines

CORPORA = {
    "multi30k": ("multi30k/train.en", "multi30k/train.de"),
    "it-ende": ("it-ende/train.en", "it-ende/train.de"),
    "es-gn": ("americasnlp/es-gn/train.es.gz", "americasnlp/es-gn/train.gn.gz"),
    "iwslt15-envi": ("iwslt15-envi/train.en.gz", "iwslt15-envi/train.vi.gz"),
    "news-ende": ("news-ende/train.en.gz", "news-ende/train.de.gz"),
}
KINDS = ("copy", "stub", "wrong language", "misaligned", "swapped")
STUBS = ("Ja.", "OK", "...", "N/A", "Yes.", "Error", "404")

# OpusFilter's rule filters, at their own defaults where they have any.
OPUSFILTER = """
import sys
from opusfilter.pipeline import FilterPipeline
rules = [{name: {}} for name in ("LengthFilter", "LongWordFilter", "AverageWordLengthFilter", "HtmlTagFilter")]
rules += [{"LengthRatioFilter": {"threshold": 3}}, {"TerminalPunctuationFilter": {}}, {"NonZeroNumeralsFilter": {}}]
rules += [{"CharacterScoreFilter": {"scripts": ["Latin", "Latin"]}}, {"LangidFilter": {"languages": ["en", "de"]}}]
pipeline = FilterPipeline.from_config(rules)
pairs = list(zip(*(open(name, encoding="utf-8", newline="\\n").read().split("\\n")[:-1] for name in sys.argv[1:])))
kept = set(pipeline.filter(pairs))
print([line for line, pair in enumerate(pairs) if pair not in kept])
"""


def distinct_pairs(data: Path, name: str) -> list[tuple[str, str]]:
    pairs = zip(*(map(str.strip, read_lines(data / file)) for file in CORPORA[name]), strict=True)
    return list(dict.fromkeys(filter(all, pairs)))


def with_noise(pairs: list, share: float, data: Path, seed: int = 1) -> tuple[list, list[str]]:
    """Add noise, in equal parts of each kind, until it is this share. Return the pairs and the kind of each."""
    draw, rows = random.Random(seed), [(pair, "sound") for pair in pairs]
    foreign = [
        line for code in "fra pol tur fin ces hun rus".split() for line in read_lines(data / f"ntrex/{code}.txt.gz")
    ]
    for number, (source, target) in enumerate(draw.sample(pairs, round(len(pairs) * share / (1 - share)))):
        others = source, draw.choice(STUBS), draw.choice(foreign), draw.choice(pairs)[1]
        noise = [*((source, other) for other in others), (target, source)]
        rows.append((noise[number % len(KINDS)], KINDS[number % len(KINDS)]))
    draw.shuffle(rows)
    return [pair for pair, _ in rows], [kind for _, kind in rows]


def write(pairs, folder: Path) -> list[Path]:
    folder.mkdir()
    paths = [folder / "source", folder / "target"]
    with paths[0].open("wb") as sources, paths[1].open("wb") as targets:
        for source, target in pairs:
            sources.write(f"{source}\n".encode())
            targets.write(f"{target}\n".encode())
    return paths


def dropped_lines(files: list[Path], folder: Path) -> set[int]:
    seqsmith.clean(train=files, out=folder / "kept.tsv")
    return {json.loads(row)["line"] - 1 for row in (folder / "kept.dropped.jsonl").read_bytes().splitlines()}


def found(options) -> None:
    """The share of each kind of planted noise that is dropped or mended, and the same for people's labels."""
    for name, share in (("multi30k", 0), ("it-ende", 0.15), ("es-gn", 0.15), ("iwslt15-envi", 0.15)):
        pairs, kinds = with_noise(distinct_pairs(options.data, name), share, options.data)
        lines = dropped_lines(write(pairs, options.scratch / name), options.scratch / name)
        # Of a pair and its swapped copy, the later one is dropped as a repeat, and no text is lost.
        doubled = {pair[::-1] for pair, kind in zip(pairs, kinds, strict=True) if kind == "swapped"}
        judged = [line for line, kind in enumerate(kinds) if kind != "sound" or pairs[line] not in doubled]
        total, gone = Counter(kinds[line] for line in judged), Counter(kinds[line] for line in judged if line in lines)
        print(f"{name}: " + ", ".join(f"{kind} {gone[kind] / total[kind]:.2%}" for kind in sorted(total)))

    files, labels = ([options.data / f"paracrawl/judged.{end}" for end in ends] for ends in (("en", "de"), ["label"]))
    python = measure.install_opusfilter(options.peers)
    theirs = set(json.loads(subprocess.check_output([python, "-c", OPUSFILTER, *files]).splitlines()[-1]))
    for name, lines in (("seqsmith", dropped_lines(files, options.scratch)), ("OpusFilter", theirs)):
        for noise in (("A", "L"), ("A", "L", "E", "MT", "T")):
            bad = {line for line, label in enumerate(read_lines(labels[0])) if label in noise}
            scores = f"precision {len(lines & bad) / len(lines):.0%}, recall {len(lines & bad) / len(bad):.0%}"
            print(f"ParaCrawl, {name}, {len(lines)} dropped, noise is {' '.join(noise)}: {scores}")


def effect(options) -> None:
    """Validation BLEU of a short default run on Multi30k, with and without 40% of noise."""
    pairs, valid = (
        distinct_pairs(options.data, "multi30k"),
        [options.data / f"multi30k/val.{end}" for end in ("en", "de")],
    )
    clean = write(pairs, options.scratch / "clean")
    noisy = write(with_noise(pairs, 0.4, options.data)[0], options.scratch / "noisy")
    steps = options.steps or 500
    for name, files, more in (
        ("noisy", noisy, {}),
        ("clean", clean, {}),
        ("noisy, --no-clean", noisy, {"clean": False}),
    ):
        short = {"steps": steps, "valid_every": steps, "out": options.scratch / f"run {name}"}
        scores = seqsmith.load(seqsmith.train(train=files, valid=valid, **short, **more)).evaluate_files(valid)
        print(f"{name}: BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}", flush=True)


def large_corpus(data: Path, count: int):
    """Yield pairs of about 21 words a side, nearly all distinct, with new words at the rate of a large news corpus."""
    draw, pairs = (
        random.Random(1),
        [one for name in ("news-ende", "it-ende", "multi30k") for one in distinct_pairs(data, name)],
    )
    short = [pair for pair in pairs if len(pair[0].split()) <= 6]
    words = [sorted({word for pair in pairs for word in pair[side].split() if word.isalpha()}) for side in (0, 1)]
    for _ in range(count):
        pair = list(map(" ".join, zip(draw.choice(pairs), draw.choice(short), strict=True)))
        if draw.random() < 0.3:
            pair = [
                f"{text} {draw.choice(some)}{draw.choice(some)[-4:]}" for text, some in zip(pair, words, strict=True)
            ]
        yield pair[0], draw.choice(pairs)[1] if draw.random() < 0.05 else pair[1]


def sentencepiece_seconds(files: list[Path], vocab: Path) -> float:
    """On every core. Reading the files is not counted, and nothing is written."""
    model, seconds = SentencePieceProcessor(model_file=str(vocab)), 0.0
    for path in files:
        with path.open(encoding="utf-8", newline="\n") as file:
            while lines := [line[:-1] for line in file.readlines(1 << 22)]:
                began = time.perf_counter()
                model.encode(lines, num_threads=len(os.sched_getaffinity(0)))
                seconds += time.perf_counter() - began
    return seconds


def watched(command: list, environment: dict) -> tuple[float, float]:
    """Seconds, and the peak of the megabytes that the process and its workers have taken together."""
    import psutil

    began, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=os.environ | environment, stdout=sys.stderr)
    while not psutil.wait_procs([process], timeout=0.5)[0]:
        try:
            peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children())))
        except psutil.Error:
            continue
    if process.returncode:
        sys.exit("seqsmith failed")
    return time.perf_counter() - began, peak / 2**20


def speed(options) -> None:
    """All of preparation, from launch to exit of `inspect`, beside SentencePiece's encoding alone."""
    vocab, cache = options.scratch / "vocab.model", {"XDG_CACHE_HOME": str(options.scratch / "cache")}
    for count in (1_000_000, 3_000_000):
        files = write(large_corpus(options.data, count), options.scratch / str(count))
        if not vocab.exists():
            seqsmith.train_vocab(files, vocab, vocab={"size": 32_000})
        command = [*measure.SEQSMITH, "inspect", "--train", *files, "--vocab.path", vocab]
        (first, peak), (second, _) = watched(command, cache), watched(command, cache)
        alone = sentencepiece_seconds(files, vocab)
        print(f"{count:,} pairs: {first:.1f} s, {peak:.0f} MB; again {second:.1f} s; SentencePiece alone {alone:.1f} s")


def memory(options) -> None:
    """What is kept for each pair does not depend on its length, so short pairs show the growth sooner."""
    short = [pair for pair in distinct_pairs(options.data, "it-ende") if len(pair[0]) + len(pair[1]) < 24]
    vocab, cache = options.data / "multi30k/bpe8k.model", {"XDG_CACHE_HOME": str(options.scratch / "cache")}
    for count in (2_000_000, 8_000_000):
        numbers = (f"{number // 3000} {number % 3000}" for number in range(count))  # which make the pairs distinct
        pairs = (
            (f"{source} {number}", f"{target} {number}") for number, (source, target) in zip(numbers, cycle(short))
        )
        files = write(pairs, options.scratch / f"short {count}")
        _, peak = watched([*measure.SEQSMITH, "inspect", "--train", *files, "--vocab.path", vocab], cache)
        print(f"{count:,} short pairs: {peak:.0f} MB", flush=True)
