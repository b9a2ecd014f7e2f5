"""translate, generate, fill, score and evaluate."""

import json as json_module
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import seqsmith
from seqsmith.cli.options import Input, Json, Model, Test, with_settings
from seqsmith.cli.streams import input_batches, write_lines
from seqsmith.config import Flat, Settings, build
from seqsmith.config.schema import EngineName
from seqsmith.data.readers import read_test_records, test_settings
from seqsmith.utils import log

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel

Engine = Annotated[EngineName, Parameter(help="What translates. For ctranslate2 the model is converted once.")]
Int8 = Annotated[bool, Parameter(negative=False, help="With ctranslate2: compute in 8-bit integers.")]

_SCORED_AT_ONCE = 10_000
_FORMAT = ("text_key", "quoted", "unit")
_COMMON = ("encoding", "device", "precision")
_SEARCH = (*_COMMON, "decoding.beam", "decoding.length_penalty")
_CONSTRAINED = (*_SEARCH, "decoding.min_new_tokens", "decoding.no_repeat_ngram_size", "decoding.banned_pieces")
_TRANSLATING = (*_CONSTRAINED, "decoding.length_ratio", "decoding.split_sentences", "decoding.piece_length")
_SAMPLING = ("seed", "decoding.temperature", "decoding.top_k", "decoding.top_p")


def _load(model: Path, settings: Flat, engine: EngineName = "torch", int8: bool = False) -> "TrainedModel":
    return seqsmith.load(model, settings.get("device"), settings.get("precision"), engine, int8)


def _decoding(settings: Flat) -> dict[str, Any]:
    return build(settings).decoding.model_dump(exclude_unset=True)


def _warn_of_idle(trained: "TrainedModel", settings: Flat, scored: bool = False) -> None:
    chosen = trained.decoding(**_decoding(settings))
    if "seed" in settings and not chosen.samples:
        log.warning("--seed has no effect, because nothing is sampled. Give --temperature, --top-k or --top-p.")
    if "decoding.length_penalty" in settings and chosen.beam == 1 and not scored:
        log.warning("--length-penalty has no effect, because it ranks a beam's outputs, and --beam is 1.")


def _batches(
    trained: "TrainedModel", use: str, path: Path | None, settings: Flat, scored: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each batch of input, with the number of its first line."""
    trained.require(use)
    _warn_of_idle(trained, settings, scored)
    done = 0
    for lines in input_batches(path, build(settings).encoding):
        yield done, lines
        done += len(lines)


@with_settings(*_TRANSLATING, within="decoding.")
def translate(
    model: Model,
    /,
    *,
    input: Input = None,
    n_best: Annotated[int | None, Parameter(help="Print this many for each line: `line ||| text ||| score`.")] = None,
    engine: Engine = "torch",
    int8: Int8 = False,
    settings: Flat,
) -> None:
    """Translate lines from stdin to stdout."""
    decoding, trained = _decoding(settings), _load(model, settings, engine, int8)
    for first, lines in _batches(trained, "translate", input, settings, scored=bool(n_best)):
        if n_best is None:
            write_lines(trained.translate(lines, **decoding))
        else:
            lists = enumerate(trained.n_best(lines, n_best, **decoding), first)
            write_lines(f"{line} ||| {one.text} ||| {one.score:.4f}" for line, ranked in lists for one in ranked)


@with_settings(*_CONSTRAINED, *_SAMPLING, "decoding.max_new_tokens", within="decoding.")
def generate(model: Model, /, *, input: Input = None, settings: Flat) -> None:
    """Continue each line of stdin, and print it with its continuation."""
    decoding, trained = _decoding(settings), _load(model, settings)
    for first, lines in _batches(trained, "generate", input, settings):
        texts = trained.generate(lines, build(settings).seed, first, **decoding)
        write_lines(text.replace("\n", "\\n").replace("\r", "\\r") for text in texts)


@with_settings(*_SEARCH, "decoding.max_new_tokens", within="decoding.")
def fill(
    model: Model,
    /,
    *,
    input: Input = None,
    top: Annotated[int | None, Parameter(help="For mlm: print JSON with this many candidates for each mask.")] = None,
    settings: Flat,
) -> None:
    """Restore what [MASK] stands for in each line of stdin."""
    decoding, trained = _decoding(settings), _load(model, settings)
    for _, lines in _batches(trained, "fill", input, settings):
        if top is None:
            write_lines(trained.fill(lines, **decoding))
        else:
            ranked = ([[one._asdict() for one in mask] for mask in line] for line in trained.candidates(lines, top))
            write_lines(json_module.dumps(line, ensure_ascii=False) for line in ranked)


def _reading(trained: "TrainedModel", test: list[Path], settings: Flat) -> Settings:
    typed = build({name: value for name, value in settings.items() if name in ("encoding", *_FORMAT)})
    return test_settings(trained.settings, typed, test)


@with_settings(*_COMMON, *_FORMAT)
def score(model: Model, /, *, test: Test, settings: Flat) -> None:
    """Print the log-probability of each line, or of each pair's target."""
    trained = _load(model, settings)
    reading = _reading(trained, test, settings)
    for _ in read_test_records(test, reading, trained.vocab, whole=True) if all(map(Path.is_file, test)) else ():
        pass  # so that misaligned or broken files are refused before any score is printed
    records = read_test_records(test, reading, trained.vocab, whole=True)
    while chunk := list(islice(records, _SCORED_AT_ONCE)):
        write_lines(f"{value:.6f}" for value in trained.score_records(chunk))


@with_settings(*_TRANSLATING, *_FORMAT, within="decoding.")
def evaluate(
    model: Model, /, *, test: Test, json: Json = False, engine: Engine = "torch", int8: Int8 = False, settings: Flat
) -> None:
    """Measure loss, accuracy and bits per byte on a test set, and for translation BLEU and chrF."""
    decoding, trained = _decoding(settings), _load(model, settings, engine, int8)
    records = read_test_records(test, _reading(trained, test, settings), trained.vocab, whole=False)
    scores = trained.evaluate_records(records, **decoding)
    _warn_of_idle(trained, settings)
    if json:
        write_lines([json_module.dumps(scores)])
        return
    for name, value in scores.items():
        if not name.endswith("_signature"):
            signature = scores.get(f"{name}_signature")
            write_lines([f"{name:<14}{value:>9.2f}  {signature}" if signature else f"{name:<14}{value:>11.4f}"])
