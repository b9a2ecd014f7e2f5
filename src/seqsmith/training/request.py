"""What a user asked for, with what the files that it names add to it."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from seqsmith.config import Flat, Settings, build, given
from seqsmith.config.checks import check_request, refuse_unused
from seqsmith.config.loading import read_settings
from seqsmith.config.tasks import with_task_defaults
from seqsmith.convert.hf.config import bart_settings
from seqsmith.data.readers.hdf5 import seq_len
from seqsmith.data.readers.paths import expand, kind
from seqsmith.utils import UserError, log


def read_request(config: str | PathLike[str] | None, overrides: Mapping[str, Any]) -> Settings:
    request = read_settings(config, overrides)
    if not request.model.config:
        return request
    log.info(f"The shape is that of {request.model.config}. Its vocab_size and token ids give way to the vocabulary's.")
    chosen = bart_settings(request.model.config) | given(request)
    del chosen["model.config"]  # so that the run does not depend on the file
    return build(chosen)


def with_reading_defaults(request: Settings) -> Settings:
    """Checked, and with everything that reading the corpus depends on."""
    paths = [*request.train, *(path for corpus in request.corpora for path in corpus.train)]
    if mixed := {request.out, request.cache}.intersection([*paths, *request.valid]):
        raise UserError(f"{mixed.pop()} holds the data, and what is written there would be read as data too")
    files, implied = expand(paths), Flat()
    if request.task == "denoising" and "tfrecord" in map(kind, files):
        implied["unit"] = "pair"
    if request.task == "mlm" and (masked := [file for file in files if kind(file) == "hdf5"]):
        implied["max_length"] = max(4, *map(seq_len, masked))
        if masked == files:
            implied["noise.rate"] = None
            refuse_unused(request, {("noise.rate", "noise.dictionary"): "HDF5 rows are already masked"})
    others = (*expand(request.valid), *request.previous.train, *request.previous.valid)
    if files and {kind(file) for file in (*files, *others)} <= {"hdf5", "tfrecord"}:
        unusual = {"encoding": request.encoding != "utf-8", "unit": request.unit == "line"}
        refuse_unused(request, {(name,): odd and "the files hold ids, not text" for name, odd in unusual.items()})
    settings = with_task_defaults(request, implied)
    check_request(settings)
    return settings
