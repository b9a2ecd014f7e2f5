"""How well an English-German model keeps placeholders, tags, terms and numbers, and what that costs.

Run alone, `protection.py MODEL [--lines N]` measures any model. As a row of run.py it trains one on it-ende first.
"""

import argparse
import random
import re
import time
from pathlib import Path

import measure
from sacrebleu import corpus_bleu, corpus_chrf

import seqsmith
from seqsmith.evaluation.kept import kept_shares
from seqsmith.text.glossary import Glossary
from seqsmith.text.markup import find_markup, without_markup


def read(data: Path, name: str, endings=("en", "de")) -> list[tuple[str, ...]]:
    return list(zip(*((data / f"{name}.{end}").read_text("utf-8").splitlines() for end in endings), strict=True))


def some(rows: list, count: int | None) -> list[list[str]]:
    """Return the columns of a random sample of the rows."""
    return list(map(list, zip(*random.Random(1).sample(rows, min(count or len(rows), len(rows))), strict=True)))


def bare_chrf(outputs: list[str], references: list[str]) -> float:
    return corpus_chrf(list(map(without_markup, outputs)), [list(map(without_markup, references))]).score


def tags(text: str) -> list[str]:
    return [text[span.start : span.end] for span in find_markup(text) if span.kind == "tag"]


def markup(model, data: Path, count: int | None) -> None:
    """chrF is computed without markup, beside that of the same lines translated without their markup."""
    for name in ("po/git", "po/django", "po/wagtail", "markup/eurlex", "markup/salesforce"):
        sources, references = some([pair for pair in read(data, name) if find_markup(pair[0])], count)
        outputs, bare = model.translate(sources), model.translate(map(without_markup, sources))
        raw = model.translate(sources, protect=False)
        kept, unprotected = (kept_shares(sources, found, (), Glossary([])) for found in (outputs, raw))
        shares = ", ".join(f"{what} {share:.1%} (unprotected {unprotected[what]:.1%})" for what, share in kept.items())
        chrf = [bare_chrf(found, references) for found in (outputs, bare, raw)]
        print(
            f"{name}, {len(sources)} lines: {shares}; chrF {chrf[0]:.2f}, bare {chrf[1]:.2f}, unprotected {chrf[2]:.2f}"
        )
        if name.endswith("salesforce"):
            same = [tags(output) == tags(one) for output, one in zip(outputs, references, strict=True) if tags(one)]
            print(f"{name}: the reference's tag structure in {sum(same) / len(same):.1%} of {len(same)} lines")


def terms(model, data: Path, count: int | None) -> None:
    """Each line has its own terms. Lines that have none of each other's are translated together."""
    for name in ("terminology/iate.414", "terminology/wikt.727"):
        sources, references, cells = some(read(data, name, ("en", "de", "terms")), count)
        own = [dict(zip(one[::2], one[1::2], strict=True)) for one in (line.split("\t") for line in cells)]

        def disturbs(one: int, other: int, own=own, sources=sources) -> bool:
            return any(term.lower() in sources[other].lower() for term, _ in own[one].items() - own[other].items())

        left, outputs = list(range(len(sources))), [""] * len(sources)
        while left:
            group = []
            for line in left:
                if not any(disturbs(line, other) or disturbs(other, line) for other in group):
                    group.append(line)
            glossary = {term: translation for line in group for term, translation in own[line].items()}
            for line, text in zip(group, model.translate([sources[n] for n in group], glossary=glossary), strict=True):
                outputs[line] = text
                left.remove(line)
        for label, found in (("with the glossary", outputs), ("without", model.translate(sources))):
            used = [term.lower() in text.lower() for text, one in zip(found, own, strict=True) for term in one.values()]
            bleu = corpus_bleu(found, [references]).score
            print(f"{name}, {label}: {sum(used) / len(used):.1%} of {len(used)} terms used, BLEU {bleu:.2f}")


def case(model, sources: list[str], references: list[str]) -> None:
    changes = {"as it is": str, "capitals": str.upper, "title case": str.title, "lower case": str.lower}
    changes["no full stop"] = lambda line: line.removesuffix(".")
    scores = {}
    for name, change in changes.items():
        outputs = [line.casefold() for line in model.translate(map(change, sources))]
        scores[name] = corpus_chrf(outputs, [[line.casefold() for line in references]]).score
        print(f"{name}: chrF without case {scores[name]:.2f}, or {scores[name] / scores['as it is']:.1%}")


def numbers(model, sources: list[str]) -> None:
    """Each number of the sources, in digits or in words, is replaced by a random one of 2 to 7 digits."""
    draw, pattern = random.Random(1), re.compile(r"(?i)\b(\d+|two|three|four|five|six)\b")
    sources = [pattern.sub(lambda _: str(int(10 ** draw.uniform(1, 7))), one) for one in sources if pattern.search(one)]
    for protect in (True, False):
        outputs = [
            re.sub(r"(?<=\d)[. ](?=\d{3}\b)", "", one) + f" {one}" for one in model.translate(sources, protect=protect)
        ]
        kept = [
            number in re.findall(r"\d+", output)
            for source, output in zip(sources, outputs, strict=True)
            for number in re.findall(r"\b\d+\b", source)
        ]
        print(f"numbers, protect={protect}: {sum(kept) / len(kept):.1%} of {len(kept)} survive")


def plain(model, sources: list[str], references: list[str], repeats: int) -> None:
    seconds, bleu = {True: [], False: []}, {}
    for protect in [True, False] * repeats:
        began = time.process_time()
        outputs = model.translate(sources, protect=protect)
        seconds[protect].append(time.process_time() - began)
        bleu[protect] = corpus_bleu(outputs, [references]).score
    for protect, score in bleu.items():
        print(f"plain text, protect={protect}: BLEU {score:.2f} in {min(seconds[protect]):.2f} CPU seconds")


def report(model, data: Path, plain_set: str, count: int | None = None, repeats: int = 3) -> None:
    sources, references = some(read(data, plain_set), count)
    markup(model, data, count)
    terms(model, data, count)
    case(model, sources, references)
    numbers(model, sources)
    plain(model, sources, references, repeats)


def main(options) -> None:
    train, valid = ([options.data / f"it-ende/{name}.{side}" for side in ("en", "de")] for name in ("train", "dev"))
    run = seqsmith.train(train=train, valid=valid, out=options.scratch / "protection", steps=options.steps)
    report(seqsmith.load(run), options.data, "it-ende/test", repeats=options.repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--to", help="the model's code for German, if it needs one")
    parser.add_argument("--plain", default="it-ende/test", help="the set for case, numbers and speed")
    parser.add_argument("--lines", type=int, help="use at most this many lines of each set")
    given = parser.parse_args()
    report(seqsmith.load(given.model).between(to=given.to), measure.data_folder(), given.plain, given.lines)
