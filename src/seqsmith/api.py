"""The Python interface. Each function imports what it needs, so that it starts quickly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqsmith.utils import UserError, log

if TYPE_CHECKING:
    from seqsmith.config import Settings
    from seqsmith.config.schema import EngineName, Format, Precision, Quantization
    from seqsmith.inference.model import TrainedModel
    from seqsmith.training.callbacks import Callback

AnyPath = str | PathLike[str]


def _paths(paths: AnyPath | Sequence[AnyPath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))


def read_request(
    config: AnyPath | None, overrides: dict[str, Any], training: bool = True
) -> tuple[Settings, list[Callback]]:
    """Return what a YAML file, ours or Eole's, and the keywords ask for, with the callbacks that Eole's files need."""
    from seqsmith.compat.eole.config import is_eole
    from seqsmith.config import fill_in, updated
    from seqsmith.config.loading import read_settings
    from seqsmith.convert.hf.config import bart_settings

    if config and is_eole(Path(config)):
        from seqsmith.compat.eole.training import from_eole

        return from_eole(Path(config), overrides if training else {"device": "cpu"} | overrides)
    request = read_settings(config, overrides)
    if file := request.model.config:
        log.info(f"The architecture is that of {file}. Its vocab_size and token ids give way to the vocabulary's.")
        request = updated(fill_in(request, bart_settings(file)), {"model.config": None})
    return request, []


def train(config: AnyPath | None = None, /, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Path:
    """Train a model and return its run folder. The same call again resumes the run.

    Keywords override the YAML file `config`, ours or Eole's, and have our names: `steps=1000, model={"layers": 2}`.
    `train` and `valid` take files, or pairs, strings or records in memory.
    """
    from seqsmith.data.readers.memory import files_in_run, without_data
    from seqsmith.distributed.launcher import is_worker
    from seqsmith.training.callbacks import Callback
    from seqsmith.training.run import run_request

    def find_run() -> Path:
        if not (out := read_request(config, without_data(settings))[0].out):
            raise UserError("give the run folder with --out")
        return out

    if not isinstance(callbacks, Sequence) or not all(isinstance(one, Callback) for one in callbacks):
        raise TypeError("callbacks must be a list of instances of seqsmith.Callback")
    # Under torchrun every process makes this call, and only the first reads the data.
    with files_in_run(without_data(settings) if is_worker() else settings, find_run) as keywords:
        request, own = read_request(config, keywords)
        return run_request(request, [*own, *callbacks])


def continue_training(model: AnyPath, config: AnyPath | None = None, /, **settings: Any) -> Path:
    """Train `model` further on new data, in a new run folder. It takes the keywords that `train` takes."""
    return train(config, origin=model, **settings)


def dry_run(config: AnyPath | None = None, /, **settings: Any) -> str:
    """Return the settings that `train` would use, as YAML, with the count of parameters and estimates of cost."""
    from seqsmith.data.readers.memory import files_for
    from seqsmith.training.dry_run import describe_run

    with files_for(settings) as keywords:
        return describe_run(*read_request(config, keywords))


def inspect(config: AnyPath | None = None, /, **settings: Any) -> dict[str, Any]:
    """Return the audit of the data that `train` would read, with its `noise` figures and three `examples`."""
    from seqsmith.data.readers.memory import files_for
    from seqsmith.training.preparation import inspect_data

    with files_for(settings) as keywords:
        return inspect_data(read_request(config, keywords, training=False)[0])


def clean(config: AnyPath | None = None, /, *, out: AnyPath | Sequence[AnyPath], **settings: Any) -> dict[str, Any]:
    """Write what cleaning keeps of the data that `train` would read to one file or two, and return the counts."""
    from seqsmith.data.cleaned import write_cleaned
    from seqsmith.data.readers.memory import files_for

    with files_for({"clean": True} | settings) as keywords:
        return write_cleaned(read_request(config, keywords, training=False)[0], _paths(out))


def load(
    model: AnyPath,
    device: str | None = None,
    precision: Precision | None = None,
    engine: EngineName = "torch",
    int8: bool = False,
) -> TrainedModel:
    """Open a run folder at its best checkpoint, a checkpoint, a Hugging Face folder or name, or a Marian .npz."""
    from seqsmith.convert.loading import from_checkpoint, open_model
    from seqsmith.utils.devices import choose_device

    choose_device(device)  # A device that is not there is refused before any download.
    return from_checkpoint(open_model(model), device, precision, engine, int8)


def compare(
    models: Sequence[AnyPath | TrainedModel],
    test: AnyPath | Sequence[AnyPath],
    output: AnyPath | Sequence[AnyPath] = (),
    **settings: Any,
) -> list[dict[str, Any]]:
    """Evaluate each model on the test files, and test whether its BLEU and chrF differ from the first model's.

    `output` names a file for each model's translations. The keywords are those of `TrainedModel.evaluate_files`.
    """
    from seqsmith.inference import evaluate

    if isinstance(models, str):
        raise TypeError("models must be a list, not one string")
    loaded = [load(model) if isinstance(model, str | PathLike) else model for model in models]
    return evaluate.compare(loaded, _paths(test), _paths(output), settings)


def average(models: AnyPath | Sequence[AnyPath], out: AnyPath, last: int | None = None) -> Path:
    """Write the mean of some models' weights, or of one run's `last` checkpoints, to the new folder `out`."""
    from seqsmith.checkpoint.average import last_checkpoints, write_mean
    from seqsmith.convert.loading import open_model
    from seqsmith.utils.files import require_empty_folder

    if not (paths := _paths(models)):
        raise UserError("give the checkpoints to average")
    if last is not None and (len(paths) != 1 or last < 1):
        raise UserError("--last takes a positive number, and one run folder")
    require_empty_folder(Path(out))
    paths = paths if last is None else last_checkpoints(paths[0], last)
    write_mean(map(open_model, paths), Path(out))
    log.info(f"Wrote the mean of {len(paths)} to {out}: {', '.join(map(str, paths))}.")
    return Path(out)


def export(model: AnyPath, format: Format, out: AnyPath, quantization: Quantization | None = None) -> Path:
    """Write `model` to the new folder `out`, in the format hf, ctranslate2 or marian, and check it there."""
    from seqsmith.convert.export import export_model

    return export_model(model, format, Path(out).absolute(), quantization)


def report(runs: AnyPath | Sequence[AnyPath], out: AnyPath | None = None) -> Path:
    """Write an HTML page about runs and return its path: report.html in the run, or for several in this folder."""
    from seqsmith.reporting import page

    return page.report(_paths(runs), out)


def train_vocab(train: AnyPath | Iterable[Any], out: AnyPath, **settings: Any) -> Path:
    """Learn a vocabulary and write it to `out`. It takes `vocab`, `onmt` and the settings for reading files."""
    from seqsmith.data.readers.memory import files_for
    from seqsmith.training.preparation import learn_from_files

    with files_for(settings | {"train": train}) as keywords:
        learn_from_files(keywords, Path(out))
    return Path(out)


def grow_vocab(
    vocab: AnyPath, out: AnyPath, train: AnyPath | Iterable[Any] = (), add: int = 0, **settings: Any
) -> Path:
    """Grow a vocabulary by `add` pieces from the text in `train`, as `seqsmith vocab grow` does."""
    from seqsmith.data.readers.memory import files_for
    from seqsmith.training.preparation import grow_from_files

    with files_for(settings | {"vocab.path": vocab, "train": train, "add_tokens": add}) as keywords:
        grow_from_files(keywords, Path(out))
    return Path(out)


def split_sentences(text: str, abbreviations: Sequence[str] = ()) -> list[str]:
    """Return the sentences, each with the white space after it, so that they join to the text.

    `abbreviations` are added to the commonest ones. A model's are in its `settings.decoding.abbreviations`.
    """
    from seqsmith.text import sentences

    return sentences.split_sentences(text, {word.removesuffix(".") for word in abbreviations})


def split(**settings: Any) -> list[Path]:
    """Write the documents at `input_path` to `output_path` as `shard` files of sentences, and return those files."""
    from seqsmith.compat.colossalai import split

    return split.split(**settings)


def mask(**settings: Any) -> list[Path]:
    """Write each file at `input_path` to `output_path` as whole-word-masked HDF5, and return those files."""
    from seqsmith.compat.colossalai import mask

    return mask.mask(**settings)


def check(device: str | None = None, precision: Precision | None = None, seconds: float = 50) -> bool:
    """Test training and decoding on this machine, print what is found, and return whether nothing failed.

    Compiling is left unchecked if it has not finished `seconds` after the start.
    """
    from seqsmith import __version__
    from seqsmith.training.check import check_machine

    return check_machine(__version__, device, precision, seconds)
