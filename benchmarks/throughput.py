"""Training speed and peak memory."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from unittest import mock

import measure
from workloads import WORKLOADS, mt_settings


def in_turns(trainers: dict, steps: int, options) -> dict:
    results = {name: [] for name in trainers if options.only in (None, name)}
    for _ in range(options.repeats):
        for name, runs in results.items():
            with tempfile.TemporaryDirectory() as folder:
                runs.append(trainers[name](Path(folder), steps, max(1, steps // 5)))
    return results


def show(results: dict, share=lambda speed: "") -> None:
    """Each is compared with the first."""
    medians = {name: [median(values) for values in zip(*runs, strict=True)] for name, runs in results.items()}
    first, (our_speed, our_memory, _) = next(iter(medians.items()))
    for name, (speed, memory, batch) in medians.items():
        each = ", ".join(f"{run.tokens_per_second:,.0f}" for run in results[name])
        line = f"  {name:<19}{speed:>7,.0f} tokens/s ({each}){share(speed)}"
        line += f", {memory:,.0f} MB, {batch:,.0f} tokens an update"
        ratios = f"; {first} has {our_speed / speed:.2f}x the speed in {our_memory / memory:.2f}x the memory"
        print(line + ratios * (name != first), flush=True)


def beside_peers(name: str, options) -> None:
    describe, steps = WORKLOADS[name]
    trainers, steps = describe(options.data, options.peers, options.scratch), options.steps or steps
    title = f"{name}, {steps} updates, median of {options.repeats}"
    show(in_turns(trainers, steps, options), share_of_rate(title, trainers["seqsmith"].args[0], options.scratch))


def share_of_rate(title: str, settings: dict, folder: Path):
    """Print the work and the matrix rate, and return a function that words a speed's share of that rate."""
    measure.YAML().dump({"device": "cpu"} | settings, folder / "work.yaml")
    # In a process of its own, because a child's peak memory starts from its parent's.
    output, _ = measure.run([sys.executable, Path(__file__).resolve().with_name("arithmetic.py"), "work.yaml"], folder)
    rate, work = map(float, output.split()[-2:])
    print(f"{title}: {work / 1e6:.0f} MFLOP a token, of {rate / 1e9:.0f} GFLOP/s")
    return lambda speed: f", {speed * work / rate:.0%} of the matrix rate"


def separately(settings: dict, folder: Path, steps: int, interval: int) -> measure.Result:
    """Two runs at once that share nothing but the machine, which is the most that two processes could reach."""
    folders = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda own: measure.seqsmith(settings, own, steps, interval), folders)
    return first._replace(tokens_per_second=first.tokens_per_second + second.tokens_per_second)


@mock.patch.dict(os.environ, {"OMP_NUM_THREADS": "1"})
def scaling(options) -> None:
    ours, steps = mt_settings(options.data), options.steps or 50
    print(f"scaling: workload MT, a thread for each process, {steps} updates, median of {options.repeats}")
    trainers = {f"{n} process(es)": partial(measure.seqsmith, ours | {"processes": n}) for n in (2, 1)}
    show(in_turns(trainers | {"2 separate runs": partial(separately, ours)}, steps, options))


def sharding(options) -> None:
    ours = mt_settings(options.data)
    large = ours | {
        "processes": 2,
        "batch_tokens": 256,
        "model": ours["model"] | {"layers": 6, "width": 1024, "ffn": 4096},
    }
    print("sharding: 6+6 layers of width 1,024 on two processes, 3 updates; memory is the larger process's")
    layouts = {kind: partial(measure.seqsmith, large | {"parallel": kind}) for kind in ("fsdp", "data")}
    show(in_turns(layouts, 3, SimpleNamespace(repeats=1, only=options.only)))


def memory(options) -> None:
    """Whether it stays flat. The peak so far is read from /proc."""
    steps, folder, peaks = options.steps or 2000, options.scratch, []
    settings = mt_settings(options.data) | {"steps": steps, "log_every": steps // 8, "save_every": steps}
    measure.YAML().dump(settings | {"validation.held_out": 0}, folder / "memory.yaml")
    command = [*measure.SEQSMITH, "train", "memory.yaml", "--out", "memory"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if update := re.match(r"update (\d+)/", line):
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
                peaks.append(f"{int(peak) / 2**10:,.0f} at {update[1]}")
    print(f"memory: workload MT, peak MB by update: {', '.join(peaks)}", flush=True)
