"""translate, generate, fill, score and evaluate."""

import sys
from collections.abc import Iterator
from itertools import starmap
from json import dumps, loads
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.options import Input, Json, Model, Test, with_settings
from seqsmith.cli.streams import input_batches, write_lines
from seqsmith.config import Flat, build
from seqsmith.config.schema import EngineName
from seqsmith.config.values import FIELDS, tasks_of
from seqsmith.evaluation.metrics import Tokenizer
from seqsmith.utils import UserError

Engine = Annotated[EngineName, Parameter(help="What translates. For ctranslate2 the model is converted once.")]
Int8 = Annotated[bool, Parameter(negative=False, help="With ctranslate2: compute in 8-bit integers.")]

_READING = ("columns", "languages", "text_key", "quoted", "raw", "unit")
_COMMON = ("encoding", "device", "precision")


def _decoding_flags(*tasks: str) -> list[str]:
    return [name for name in FIELDS if name.startswith("decoding.") and set(tasks) & set(tasks_of(name))]


def _load(
    model: Path, settings: Flat, engine: EngineName = "torch", int8: bool = False
) -> tuple["seqsmith.TrainedModel", Flat]:
    """Return the model, and the other flags as keywords for its methods."""
    build(settings)  # A bad value is refused before the model is loaded.
    keywords = {name.removeprefix("decoding."): value for name, value in settings.items()}
    return seqsmith.load(model, keywords.pop("device", None), keywords.pop("precision", None), engine, int8), keywords


def _batches(
    trained: "seqsmith.TrainedModel", command: str, path: Path | None, keywords: Flat
) -> Iterator[tuple[int, list[str]]]:
    """Yield each batch of input with the number of its first line. The encoding is taken out of `keywords`."""
    trained.require(command)
    done = 0
    for lines in input_batches(path, build({"encoding": keywords.pop("encoding", None)}).encoding):
        yield done, lines
        done += len(lines)


@with_settings(*_COMMON, "raw", *_decoding_flags("translation", "seq2seq"), within="decoding.")
def translate(
    model: Model,
    /,
    *,
    input: Annotated[Path | None, Parameter(help="Read this text, PO, XLIFF, HTML or subtitle file.")] = None,
    output: Annotated[Path | None, Parameter(help="Write the translation of --input to this file, not stdout.")] = None,
    n_best: Annotated[int | None, Parameter(help="Print this many for each line: `line ||| text ||| score`.")] = None,
    engine: Engine = "torch",
    int8: Int8 = False,
    settings: Flat,
) -> None:
    """Translate lines from stdin to stdout, or a whole file, in which only the text changes."""
    from seqsmith.inference.documents import document_kind, translated_bytes

    if not input and (output or "raw" in settings):
        raise UserError(f"{'--output' if output else '--raw'} needs --input. Without it, stdin goes to stdout.")
    is_document = input and document_kind(input, settings.get("raw", False)) != "text"
    if n_best is not None and (is_document or output):
        raise UserError("--n-best prints to stdout, and takes only plain text")
    trained, keywords = _load(model, settings, engine, int8)
    if input and output:
        trained.translate_file(input, output, **keywords)
        return
    if input and is_document:
        sys.stdout.buffer.writelines(translated_bytes(trained, input, keywords))
        return
    keywords.pop("raw", None)
    for first, lines in _batches(trained, "translate", input, keywords):
        if n_best is None:
            write_lines(trained.translate(lines, **keywords))
        else:
            lists = enumerate(trained.n_best(lines, n_best, **keywords), first)
            write_lines(f"{line} ||| {one.text} ||| {one.score:.4f}" for line, ranked in lists for one in ranked)


@with_settings(*_COMMON, "seed", *_decoding_flags("lm"), within="decoding.")
def generate(
    model: Model,
    /,
    *,
    input: Input = None,
    chat: Annotated[bool | None, Parameter(help="Answer by the chat template. On after training on answers.")] = None,
    system: Annotated[str | None, Parameter(help="A system message to put before each prompt.")] = None,
    json: Annotated[bool, Parameter(negative=False, help="Each line is JSON: a text, messages or a record.")] = False,
    settings: Flat,
) -> None:
    """Continue each line of stdin and print it with its continuation, or answer it."""
    trained, keywords = _load(model, settings)
    for first, lines in _batches(trained, "generate", input, keywords):
        prompts = list(starmap(_parsed, enumerate(lines, first + 1))) if json else lines
        texts = trained.generate(prompts, first_line=first, chat=chat, system=system, **keywords)
        write_lines(
            dumps(text, ensure_ascii=False) if json else text.replace("\n", "\\n").replace("\r", "\\r")
            for text in texts
        )


def _parsed(number: int, line: str) -> Any:
    try:
        value = loads(line) if line.strip() else ""
        dumps(value, ensure_ascii=False).encode()  # An escape may be half of a character.
    except (ValueError, RecursionError) as error:
        raise UserError(f"line {number} is not one JSON value: {error}") from None
    return value


@with_settings(*_COMMON, *_decoding_flags("denoising"), within="decoding.")
def fill(
    model: Model,
    /,
    *,
    input: Input = None,
    top: Annotated[int | None, Parameter(help="For mlm: print JSON with this many candidates for each mask.")] = None,
    settings: Flat,
) -> None:
    """Restore what [MASK] stands for in each line of stdin."""
    trained, keywords = _load(model, settings)
    for _, lines in _batches(trained, "fill", input, keywords):
        if top is None:
            write_lines(trained.fill(lines, **keywords))
        else:
            trained.decoding(**keywords)  # This refuses flags that only a search would use.
            ranked = ([[one._asdict() for one in mask] for mask in line] for line in trained.candidates(lines, top))
            write_lines(dumps(line, ensure_ascii=False) for line in ranked)


@with_settings(*_COMMON, *_READING, "decoding.to", "decoding.from_", within="decoding.")
def score(model: Model, /, *, test: Test, settings: Flat) -> None:
    """Print the log-probability of each line, or of each pair's target."""
    trained, keywords = _load(model, settings)
    for value in trained.score_files(test, **keywords):
        write_lines([f"{value:.6f}"])


@with_settings(*_COMMON, *_READING, *_decoding_flags("translation", "seq2seq"), within="decoding.")
def evaluate(
    models: Annotated[list[Path], Parameter(help="One model, or several to compare with the first.")],
    /,
    *,
    test: Annotated[list[Path], Parameter(help="The test files: a source and its references, a TSV, or text.")],
    tokenize: Annotated[Tokenizer | None, Parameter(help="BLEU's tokenizer, if not the one for the script.")] = None,
    output: Annotated[list[Path] | None, Parameter(help="Write the translations to a file for each model.")] = None,
    json: Json = False,
    engine: Engine = "torch",
    int8: Int8 = False,
    settings: Flat,
) -> None:
    """Measure loss, accuracy and bits per byte on a test set, and for pairs BLEU, chrF or ROUGE."""
    loaded, keywords = zip(*(_load(model, settings, engine, int8) for model in models), strict=True)
    results = seqsmith.compare(loaded, test, output or (), tokenize=tokenize, **keywords[0])
    if len(models) == 1:
        write_lines([dumps(results[0])] if json else _score_lines(results[0]))
    elif json:
        write_lines([dumps([{"model": str(model)} | scores for model, scores in zip(models, results, strict=True)])])
    else:
        for model, scores in zip(models, results, strict=True):
            write_lines([str(model), *_score_lines(scores), *_verdicts(scores, results[0], models[0]), ""])


def _score_lines(scores: dict[str, Any]) -> Iterator[str]:
    for name, value in scores.items():
        if signature := scores.get(f"{name}_signature"):
            interval = f" ± {scores[f'{name}_interval']:.2f}" if f"{name}_interval" in scores else ""
            yield f"{name:<14}{value:>9.2f}{interval}  {signature}"
        elif not name.endswith(("_signature", "_interval", "_p_value")):
            yield f"{name:<14}{value:>11.4f}"


def _verdicts(scores: dict[str, Any], first: dict[str, Any], baseline: Path) -> Iterator[str]:
    for name in scores:
        if (p_value := scores.get(f"{name}_p_value")) is not None:
            difference = scores[name] - first[name]
            direction = "higher than" if difference > 0 else "lower than"
            verdict = f"significantly {direction}" if p_value < 0.05 else "not significantly different from"
            yield f"{name} is {verdict} that of {baseline}: {difference:+.2f}, p = {p_value:.3f}"
