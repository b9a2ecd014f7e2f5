"""The Multi30k recipe, scored as sacreBLEU does and as the literature does. As a script, it scores a given run."""

import sys
from pathlib import Path

import measure
from sacrebleu import BLEU
from sacremoses import MosesPunctNormalizer, MosesTokenizer

import seqsmith

RECIPE = Path(__file__).resolve().parents[1] / "recipes" / "multi30k.yaml"


def as_published(lines: list[str]) -> list[str]:
    """Multi30k's own preparation, which papers train and score on: lower case, then Moses's two scripts."""
    normaliser, tokenizer = MosesPunctNormalizer("de"), MosesTokenizer("de")
    return [tokenizer.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines]


def score(run: Path, folder: Path, name: str) -> str:
    sources, references = ((folder / f"{name}.{side}").read_text("utf-8").splitlines() for side in ("en", "de"))
    outputs = seqsmith.load(run).translate(sources)
    cased = BLEU().corpus_score(outputs, [references]).score
    tokenised = BLEU(tokenize="none", force=True).corpus_score(as_published(outputs), [as_published(references)]).score
    return f"{name}: BLEU {tokenised:.2f} lowercased and tokenised, and {cased:.2f} by cased sacreBLEU"


def main(options) -> None:
    (options.scratch / "multi30k").symlink_to(options.data / "multi30k")
    seconds = measure.timed([*measure.SEQSMITH, "train", RECIPE, "--out", "recipe"], options.scratch)
    print(f"recipe: {seconds:.0f} s; {score(options.scratch / 'recipe', options.data / 'multi30k', 'test2016')}")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(score(Path(sys.argv[1]), measure.data_folder() / "multi30k", name))
