"""Translates with the flags of `marian-decoder`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from seqsmith.compat.flags import Flags, by_name, encoding, refuse, report_unused, with_defaults
from seqsmith.compat.marian.flags import COMMON, hardware, read_flags, search_settings, unsupported
from seqsmith.compat.marian.tables import NO_EFFECT
from seqsmith.compat.runs import COMMON_DECODING
from seqsmith.convert.loading import from_checkpoint, open_model
from seqsmith.convert.marian.options import SHAPE, read_vocabularies
from seqsmith.utils import UserError

_DECODER: Flags = COMMON | {"models": list, "input": list, "output": "stdout", "n-best": False, "max-length": 1000}
_SHORT = {"m": "models", "i": "input", "o": "output", "g": "gemm-type"}
_IDLE = {
    "workspace mini-batch mini-batch-words": "decoding sizes and sorts its own batches",
    "log": "decoding keeps no log",
    "max-length-crop": "longer input is translated in pieces, not cut",
    "seed": "beam search draws nothing",
    " ".join([*SHAPE, "dim-vocabs"]): "the model has its own shape",
}


class Decoding(NamedTuple):
    input: Path | None
    output: Path | None
    encoding: str
    answer: Callable[[list[str], int], Iterator[str]]  # from input lines and the number of the first, to output lines


def decoder(words: Sequence[str]) -> Decoding:
    given = read_flags("marian-decoder", words, _DECODER, _SHORT)
    flags, problems = with_defaults(given, _DECODER), unsupported(given, _DECODER | by_name(_IDLE))
    for name, files in (("models", flags["models"] or []), ("input", flags["input"] or ["stdin"])):
        if len(files) != 1:
            problems.append(f"--{name} takes one file here")
    refuse(problems, "these flags cannot be used")
    # Every decoder file has the batch sizes, so they are worth a word only when they are typed.
    given = {name: value for name, value in given.items() if "batch" not in name or f"--{name}" in " ".join(words)}
    several = len(flags["devices"] or ()) > 1
    report_unused(given, NO_EFFECT | _IDLE | {"devices": several and "decoding uses the first alone"})
    chosen, vocabs = hardware(flags), flags["vocabs"] and read_vocabularies(list(map(Path, flags["vocabs"])))
    model = from_checkpoint(open_model(flags["models"][0], vocabs), chosen.get("device"), chosen.get("precision"))
    search = COMMON_DECODING | search_settings(flags, flags["max-length"])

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
