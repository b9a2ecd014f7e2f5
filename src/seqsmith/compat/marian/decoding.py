"""Translates with the flags of `marian-decoder`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from seqsmith.compat.flags import Flags, encoding, report_unused, with_defaults
from seqsmith.compat.marian.flags import COMMON, hardware, read_flags
from seqsmith.compat.runs import COMMON_DECODING
from seqsmith.convert.loading import from_checkpoint, open_model
from seqsmith.convert.marian.options import read_vocabularies
from seqsmith.utils import UserError

_DECODER: Flags = COMMON | {"models": list, "input": list, "output": "stdout", "n-best": False, "max-length": 1000}
_DECODER |= {"max-length-crop": False}
_IDLE = {
    "workspace mini-batch mini-batch-words maxi-batch maxi-batch-sort": "decoding sizes and sorts its own batches",
    "log log-level quiet quiet-translation": "decoding keeps no log",
    "max-length-crop": "longer input is translated in pieces, not cut",
    "seed": "beam search draws nothing",
}


class Decoding(NamedTuple):
    input: Path | None
    output: Path | None
    encoding: str
    answer: Callable[[list[str], int], Iterator[str]]  # from input lines and the number of the first, to output lines


def decoder(words: Sequence[str]) -> Decoding:
    given = read_flags("marian-decoder", words, _DECODER, {"m": "models", "i": "input", "o": "output"})
    flags = with_defaults(given, _DECODER)
    for name, files in (("models", flags["models"] or []), ("input", flags["input"] or ["stdin"])):
        if len(files) != 1:
            raise UserError(f"--{name} takes one file here")
    # Every decoder file has the batch sizes, so they are worth a word only when they are typed.
    given = {name: value for name, value in given.items() if "batch" not in name or f"--{name}" in " ".join(words)}
    report_unused(given, _IDLE | {"devices": len(flags["devices"] or ()) > 1 and "decoding uses the first alone"})
    chosen, vocabs = hardware(flags), flags["vocabs"] and read_vocabularies(list(map(Path, flags["vocabs"])))
    model = from_checkpoint(open_model(flags["models"][0], vocabs), chosen.get("device"), chosen.get("precision"))
    search = COMMON_DECODING | {
        "beam": flags["beam-size"],
        "length_penalty": flags["normalize"],
        "split_sentences": False,
    }
    search |= {"length_ratio": flags["max-length-factor"], "piece_length": flags["max-length"], "strict_length": True}

    def answer(lines: list[str], first: int) -> Iterator[str]:
        for number, ranked in enumerate(model.n_best(lines, search["beam"] if flags["n-best"] else 1, **search), first):
            for one in ranked:
                scores = f"F0= {one.log_probability:.5f} ||| {one.score:.5f}"
                yield f"{number} ||| {one.text} ||| {scores}" if flags["n-best"] else one.text

    source, output = (flags["input"] or ["stdin"])[0], flags["output"]
    if source != "stdin" and Path(source).resolve() == Path(output).resolve():
        raise UserError("--output is the same file as --input")
    files = (None if name in ("stdin", "stdout") else Path(name) for name in (source, output))
    return Decoding(next(files), next(files), encoding(flags), answer)
