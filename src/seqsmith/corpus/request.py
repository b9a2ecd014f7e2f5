"""What a user asked for, with other tools' files in it translated into settings."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from seqsmith.console import log
from seqsmith.formats.huggingface import bart_settings
from seqsmith.settings.reading import build, given, read_settings
from seqsmith.settings.schema import Settings


def read_request(config: str | PathLike[str] | None, overrides: Mapping[str, Any]) -> Settings:
    request = read_settings(config, overrides)
    if not request.model.config:
        return request
    log.info(f"The shape is that of {request.model.config}. Its vocab_size and token ids give way to the vocabulary's.")
    chosen = bart_settings(request.model.config) | given(request)
    del chosen["model.config"]  # so that the run does not depend on the file
    return build(chosen)
