"""demo."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.streaming import write_lines
from seqsmith.console import log
from seqsmith.demo import generate_pairs
from seqsmith.errors import UserError
from seqsmith.files import make_folder, write_atomic


def demo(*, out: Annotated[Path, Parameter(help="The run folder.")] = Path("runs/demo")) -> None:
    """Train and try a small translation model on generated text, with no network."""
    pairs, folder = generate_pairs(8400), out / "generated"
    parts = {"train": pairs[400:], "valid": pairs[200:400], "test": pairs[:200]}
    make_folder(folder)
    for name, part in parts.items():
        path, content = folder / f"{name}.tsv", "".join(f"{english}\t{german}\n" for english, german in part).encode()
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} would be overwritten. Give another --out.")
        write_atomic(path, content)
    log.info(f"The demo's English-German corpus is generated from a small grammar, not real text. It is in {folder}.")

    model = seqsmith.load(
        seqsmith.train(train=folder / "train.tsv", valid=folder / "valid.tsv", out=out, preset="tiny", steps=300)
    )
    english, german = zip(*parts["test"], strict=True)
    scores = model.evaluate(english, german)
    write_lines(["", "Generated sentences that the model has never seen:"])
    for source, output, reference in zip(english, model.translate(english[:5]), german, strict=False):
        write_lines(["", f"  English    {source}", f"  seqsmith   {output}", f"  reference  {reference}"])
    write_lines(
        [
            "",
            f"BLEU {scores['bleu']:.1f} on {len(english)} unseen sentences ({scores['bleu_signature']})",
            "",
            "With your own data, a sentence per line:",
            "",
            "  seqsmith train --task translation --train train.en train.de --out runs/mine",
            "  seqsmith translate runs/mine < input.en",
        ]
    )
