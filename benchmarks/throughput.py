"""Training speed and peak memory, beside the peers. Nothing else should be running.

The trainers take turns, so that a machine whose speed drifts slows them all alike.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from measure import data_folder
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, help="updates in a run; the first fifth is not timed")
    parser.add_argument("--only", metavar="TRAINER", help="run one trainer, such as seqsmith")
    parser.add_argument("--peers", type=Path, default=HERE / "peers", help="where peers are installed")
    options = parser.parse_args()
    data = data_folder()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is named {', '.join(unknown)}")

    for name in options.workloads or WORKLOADS:
        describe, steps = WORKLOADS[name]
        steps = options.steps or steps
        trainers = describe(data, options.peers.resolve(), scratch)
        results = {trainer: [] for trainer in trainers if options.only in (None, trainer)}
        for _ in range(options.repeats):
            for trainer, runs in results.items():
                with tempfile.TemporaryDirectory() as folder:
                    runs.append(trainers[trainer](Path(folder), steps, max(1, steps // 5)))
        medians = {trainer: [median(values) for values in zip(*runs, strict=True)] for trainer, runs in results.items()}
        print(f"{name}: {steps} updates, median of {options.repeats}")
        for trainer, (speed, memory, batch) in medians.items():
            each = ", ".join(f"{run.tokens_per_second:,.0f}" for run in results[trainer])
            line = f"  {trainer:<19}{speed:>7,.0f} tokens/s ({each}), {memory:,.0f} MB, {batch:,.0f} tokens an update"
            if trainer != "seqsmith" and (ours := medians.get("seqsmith")):
                line += f"; seqsmith has {ours[0] / speed:.2f}x the speed in {ours[1] / memory:.2f}x the memory"
            print(line, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shared_files:
        main(Path(shared_files))
