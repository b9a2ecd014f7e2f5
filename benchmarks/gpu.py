"""Ten minutes on a GPU, offline: its tests, `seqsmith check`, and training and decoding beside transformers.

Each part has a time limit, and writes a log to the output folder as it goes. A part that fails does not stop the
others. `--device cpu` rehearses the same steps at a toy size.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import measure
import numpy as np
import throughput
from workloads import ADAM

import seqsmith
from seqsmith.data.demo import generate_pairs

HERE = Path(__file__).resolve().parent
# Each part's share of the time. What one leaves unused goes to the next.
SHARES = {"tests": 160, "check": 80, "multi30k": 90, "decoding": 50, "marian-base": 110, "eole-lm": 90}
TRAINED = ("marian-base", "eole-lm")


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


def train(name: str, options, only_compile: bool = False) -> None:
    """Time both trainers on generated text. Our speed is printed first, in case theirs runs out of time."""
    _, ours, class_name, config = next(one for one in workloads(Path.cwd(), options.device) if one[0] == name)
    ours |= {"cache": str(Path("cache").absolute())}
    steps, once = 10 if options.device == "cpu" else 100, argparse.Namespace(repeats=1, only=None)
    theirs = {"transformers": partial(measure.transformers, class_name, config, ours)}
    if only_compile:
        throughput.in_turns(theirs, steps, once)
        return
    share, failure = throughput.share_of_rate(name, ours, Path.cwd()), None
    try:  # The run is too short to be compiled by default, and stands for a long one.
        compiled = partial(measure.seqsmith, ours | {"compile": options.device != "cpu"})
        results = throughput.in_turns({"seqsmith": compiled}, steps, once)
    except SystemExit as error:
        print(failure := error)
        plain = partial(measure.seqsmith, ours | {"compile": False})
        results = throughput.in_turns({"seqsmith uncompiled": plain}, steps, once)
    throughput.show(results, share)
    print("Beside transformers:")
    throughput.show(results | throughput.in_turns(theirs, steps, once), share)
    sys.exit(1 if failure else 0)


def corpus(options) -> Path:
    """Return Multi30k's folder, or else one with as many generated sentences."""
    if options.device != "cpu" and (real := measure.DATA / "multi30k").is_dir():
        return real
    print("This is generated text, not Multi30k. On a GPU, SEQSMITH_DATA can name the data folder.")
    size = 1 if options.device == "cpu" else 50
    pairs = generate_pairs(620 * size)
    for name, part in {
        "test2016": pairs[: 20 * size],
        "val": pairs[20 * size : 40 * size],
        "train": pairs[40 * size :],
    }.items():
        for side, lines in zip(("en", "de"), zip(*part, strict=True), strict=True):
            Path(f"{name}.{side}").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return Path.cwd()


def multi30k(options) -> None:
    """Time the default run from launch to exit, with nothing in the compiler's cache."""
    data, began = corpus(options), time.perf_counter()
    command = [*measure.SEQSMITH, "train", "--device", options.device, "--out", options.scratch / "run"]
    command += ["--train", data / "train.en", data / "train.de", "--valid", data / "val.en", data / "val.de"]
    command += ["--steps", "40", "--model.width", "64"] if options.device == "cpu" else []
    subprocess.run(command, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(Path("cold").absolute())}, check=True)
    print(f"the default run took {time.perf_counter() - began:.1f} s")


def decoding(options) -> None:
    """Time the default run's model at beam 4, here and exported to transformers, which gets sorted batches."""
    import torch
    import transformers
    from sacrebleu import corpus_bleu

    data, run = corpus(options), options.scratch / "run"
    if not any(run.glob("checkpoints/step-*")):  # The default run failed, or was not asked for.
        files, steps = [data / "train.en", data / "train.de"], 10 if options.device == "cpu" else 500
        run = seqsmith.train(train=files, out="run", steps=steps, device=options.device, compile=False)
    lines, references = ((data / f"test2016.{side}").read_text("utf-8").splitlines() for side in ("en", "de"))
    lines, references = zip(*sorted(zip(lines, references, strict=True), key=lambda pair: len(pair[0])), strict=True)

    def timed(name: str, translate) -> float:
        seconds = []
        for _ in range(2):
            began, outputs = time.perf_counter(), translate(lines)
            seconds.append(time.perf_counter() - began)
        first, again = (len(lines) / one for one in seconds)
        bleu = corpus_bleu(outputs, [references]).score
        print(f"{name}: {first:,.0f} sentences/s at first, then {again:,.0f}; BLEU {bleu:.1f}")
        return again

    model = seqsmith.load(run, options.device)
    ours, exported = timed("seqsmith", partial(model.translate, beam=4)), seqsmith.export(run, "hf", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(exported, dtype=model.transformer.dtype)
    peer.to(options.device)

    @torch.inference_mode()
    def generate_all(size: int, lines) -> list[str]:
        outputs = []
        for start in range(0, len(lines), size):
            inputs = tokenizer(list(lines[start : start + size]), padding=True, return_tensors="pt").to(options.device)
            limit = int(inputs.input_ids.shape[1] * model.settings.decoding.length_ratio) + 10
            found = peer.generate(**inputs, num_beams=4, early_stopping=True, max_length=limit + 1)
            outputs += tokenizer.batch_decode(found, skip_special_tokens=True)
        return outputs

    theirs = max(timed(f"transformers, batches of {size}", partial(generate_all, size)) for size in (1000, 250))
    print(f"seqsmith has {ours / theirs:.2f}x the speed")


def command_of(part: str, options) -> list:
    if part == "tests":  # Only the files that have such tests are loaded, because others need more libraries.
        files = sorted((HERE.parent / "tests").rglob("test_*.py"))
        files = [file for file in files if re.search(r"cuda\.is_available|@gpu", file.read_text("utf-8"))]
        workers = 0 if options.device == "cpu" else 4
        return [sys.executable, "-m", "pytest", "-v", "--tb=short", "-k", "gpu", f"--numprocesses={workers}", *files]
    if part == "check":
        return [*measure.SEQSMITH, "check", "--device", options.device, "--seconds", "600"]
    return [sys.executable, HERE / "gpu.py", "--device", options.device, "--scratch", options.scratch, "--inside", part]


def run_part(part: str, deadline: float, options, running: list) -> bool:
    """Run a part in a process group of its own, so that all that it starts can be stopped."""
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(dir=options.scratch))
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "TMPDIR": str(folder)}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(options.scratch / "compiled")
    with (path := options.out / f"{part.partition(':')[0]}.log").open("ab") as log:
        process = subprocess.Popen(
            command_of(part, options), cwd=folder, env=environment, stdout=log, stderr=log, process_group=0
        )
    running.append(process)
    try:
        outcome = "FAILED" if process.wait(deadline - began) else "done"
    except subprocess.TimeoutExpired:
        outcome = "OUT OF TIME"
    stop(running.pop(running.index(process)))
    ending = [] if ":" in part else path.read_text("utf-8", "replace").splitlines()[-20 if part == "check" else -10 :]
    report = "\n    ".join([f"{part}: {outcome} after {time.monotonic() - began:.0f} s", *ending])
    print(report, flush=True)
    with (options.out / "summary.txt").open("a", encoding="utf-8") as summary:
        print(report, file=summary)
    return outcome == "done"


def stop(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_parts(options) -> bool:
    parts = [part for part in SHARES if part in (options.parts or SHARES)]
    deadline, passed, running = time.monotonic(), [], []
    options.out.mkdir(parents=True, exist_ok=True)
    for name in ("summary.txt", "compile.log", *(f"{part}.log" for part in parts)):
        (options.out / name).unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        try:
            for part in parts:
                deadline += options.seconds * SHARES[part] / sum(map(SHARES.get, parts))
                # Compiling transformers takes minutes. The tests are not timed, so its cache is filled beside them.
                beside = [f"compile:{name}" for name in TRAINED if name in parts and part == "tests"]
                work = partial(run_part, deadline=deadline, options=options, running=running)
                outcome, *_ = pool.map(work, [part, *beside])
                passed.append(outcome)
        finally:
            for process in list(running):
                stop(process)
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(SHARES)}; by default all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the folder for summary.txt and the logs")
    parser.add_argument("--seconds", type=float, default=sum(SHARES.values()), help="the time for all the parts")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - SHARES.keys():
        parser.error(f"no part is named {', '.join(unknown)}")
    if options.inside:
        inside = {"multi30k": multi30k, "decoding": decoding} | {name: partial(train, name) for name in TRAINED}
        inside |= {f"compile:{name}": partial(train, name, only_compile=True) for name in TRAINED}
        inside[options.inside](options)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts are stopped too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        options.scratch = Path(scratch)
        sys.exit(0 if run_parts(options) else 1)


if __name__ == "__main__":
    main()
