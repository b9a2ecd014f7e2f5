"""Translates with CTranslate2. A model is converted once, and the result is kept in the user's cache."""

import hashlib
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from seqsmith.config import DecodingSettings
from seqsmith.convert.ctranslate2 import library, write_model
from seqsmith.convert.portable import PortableModel
from seqsmith.inference.constraints import banned_sequences
from seqsmith.inference.search import Hypothesis, banned_tokens
from seqsmith.inference.translate import Engine
from seqsmith.model.batching import in_batches
from seqsmith.utils import UserError, log
from seqsmith.utils.files import atomic_folder, exclusive, is_intact, os_errors

_BATCH_TOKENS = 4096  # source tokens times the beam


def _converted(model: PortableModel) -> Path:
    key = hashlib.sha256(
        repr((version("seqsmith"), library().__version__, model.architecture, model.settings.max_length)).encode()
    )
    for content in (model.vocab.data, *(weight.contiguous().numpy() for _, weight in sorted(model.weights.items()))):
        key.update(content)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqsmith" / "ctranslate2"
    folder = cache / key.hexdigest()[:32]
    with os_errors("write", cache):
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with exclusive(cache / "lock"):
        if not is_intact(folder):
            log.info(f"Converting the model for CTranslate2, once, into {folder}.")
            with atomic_folder(folder) as partial:
                write_model(model, partial, None)
    return folder


def engine_for(model: PortableModel, device: torch.device, compute_type: str) -> Engine:
    if compute_type not in library().get_supported_compute_types(device.type):
        raise UserError(f"CTranslate2 cannot compute in {compute_type} on this {device.type}")
    vocab, prefix = model.vocab, [model.vocab.piece(model.vocab.bos)] * bool(model.architecture.eos_start)
    threads = {"inter_threads": torch.get_num_threads(), "intra_threads": 1} if device.type == "cpu" else {}
    translator = library().Translator(
        str(_converted(model)), device.type, device_index=device.index or 0, compute_type=compute_type, **threads
    )
    banned = [[vocab.piece(token)] for token in banned_tokens(vocab, torch.device("cpu"), True).tolist()]

    room = (
        sys.maxsize
        if model.architecture.positions == "rotary"
        else model.architecture.max_positions or model.table_length
    )

    def start(
        sources: list[list[int]], limit: int, settings: DecodingSettings, also_banned: list[list[str]]
    ) -> list[Any]:
        fewest = max(1, min(limit, settings.fewest_new_tokens(1 + len(prefix))))
        return translator.translate_batch(
            [[vocab.source.pieces[token] for token in source] for source in sources],
            [prefix] * len(sources) if prefix else None,
            beam_size=settings.beam,
            num_hypotheses=settings.beam,
            length_penalty=settings.length_penalty,
            max_input_length=0,
            max_decoding_length=limit + len(prefix),
            min_decoding_length=fewest + len(prefix),
            no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
            suppress_sequences=[one for one in banned + also_banned if one != prefix],
            return_scores=True,
            asynchronous=True,
        )

    def hypotheses(result: Any, limit: int, penalty: float) -> list[Hypothesis]:
        found = []
        for pieces, score in zip(result.hypotheses, result.scores, strict=True):
            tokens = [vocab.find(piece) or 0 for piece in pieces[len(prefix) :]]
            found.append(Hypothesis(tokens[:limit], score * (len(tokens) + 1) ** penalty, score, len(tokens) >= limit))
        return found

    def engine(sources: list[list[int]], limits: list[int], settings: DecodingSettings) -> list[list[Hypothesis]]:
        if max(map(len, sources), default=0) > room:
            raise UserError(f"in CTranslate2 this model takes {room} tokens: give a lower --piece-length")
        limits = [min(limit, room - 2) for limit in limits]
        also_banned = [list(map(vocab.piece, tokens)) for tokens in banned_sequences(settings, vocab)]

        def work(batch: list[int]) -> list[Any]:
            limit = max(limits[index] for index in batch)
            return start([sources[index] for index in batch], limit, settings, also_banned)

        sizes = [max(8, len(source)) * max(2, settings.beam) for source in sources]
        pending = zip(in_batches(work, range(len(sources)), sizes, _BATCH_TOKENS), limits, strict=True)
        return [hypotheses(result.result(), limit, settings.length_penalty) for result, limit in pending]

    return engine
