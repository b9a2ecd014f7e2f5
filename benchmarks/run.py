"""The benchmarks, beside the peers. Nothing else should be running.

The contenders take turns, so that a machine whose speed drifts slows them all alike.
"""

import argparse
import compileall
import tempfile
from functools import partial
from pathlib import Path

import cleaning
import decoding
import features
import fine_tuning
import lm_quality
import loading
import prep
import protection
import quality
import recipe
import sizes
import throughput
from measure import data_folder
from workloads import WORKLOADS

import seqsmith

ROWS = {name: partial(throughput.beside_peers, name) for name in WORKLOADS} | {
    "memory": throughput.memory,
    "scaling": throughput.scaling,
    "sharding": throughput.sharding,
    "quality": quality.main,
    "LM-quality": lm_quality.main,
    "recipe": recipe.main,
    "fine-tuning": fine_tuning.main,
    "decoding": decoding.main,
    "protection": protection.main,
    "features": features.main,
    "sizes": sizes.main,
    "prep": prep.main,
    "cleaning": cleaning.found,
    "noise": cleaning.effect,
    "preparation": cleaning.speed,
    "preparation-memory": cleaning.memory,
    "loading": loading.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, help="updates in a timed run; the first fifth is not counted")
    parser.add_argument("--only", metavar="CONTENDER", help="run one, such as seqsmith")
    parser.add_argument("--peers", type=Path, default=Path(__file__).parent / "peers", help="where peers are installed")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no row is named {', '.join(unknown)}")
    options.data, options.peers = data_folder(), options.peers.resolve()
    compileall.compile_dir(seqsmith.__path__[0], quiet=1)  # as an installation does
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for name in (name for name in ROWS if name in (options.rows or ROWS)):
            ROWS[name](options)


if __name__ == "__main__":
    main()
