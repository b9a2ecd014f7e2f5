"""An engine that translates with CTranslate2."""

from typing import Any

import torch

from seqsmith.config import DecodingSettings
from seqsmith.inference.constraints import banned_sequences
from seqsmith.inference.search import Hypothesis, banned_tokens
from seqsmith.inference.translate import Engine, search_costs
from seqsmith.model.batching import in_batches
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.utils import UserError

_BATCH_TOKENS = 4096  # source tokens times the beam


def ctranslate2_engine(translator: Any, task: Task, room: int, model: Transformer) -> Engine:
    """`translator` is CTranslate2's for `model`, and takes sources of at most `room` tokens."""
    # A CPU is given all batches at once, for its threads. A GPU gets one at a time, in case it runs out of memory.
    vocab, on_cpu = task.vocab, translator.device == "cpu"
    always_banned = [[token] for token in banned_tokens(vocab, torch.device("cpu"), True).tolist()]

    def hypotheses(result: Any, forced: int, limit: int, penalty: float) -> list[Hypothesis]:
        found = []
        for pieces, score in zip(result.hypotheses, result.scores, strict=True):
            tokens = [vocab.find(piece) or 0 for piece in pieces[forced:]]
            found.append(Hypothesis(tokens[:limit], score * (len(tokens) + 1) ** penalty, score, len(tokens) >= limit))
        return found

    def engine(sources: list[list[int]], limits: list[int], settings: DecodingSettings) -> list[list[Hypothesis]]:
        if max(map(len, sources), default=0) > room:
            raise UserError(f"in CTranslate2 this model takes {room} tokens: give a lower --piece-length")
        limits = [min(limit, room - 2) for limit in limits]
        # CTranslate2 starts from the first token of the prefix by itself, and is forced to write the others.
        first, *prefix = map(vocab.piece, task.format_in(settings).target_prefix)
        given = [first, *prefix] if task.languages.starts_decoder else prefix
        never = [ids for ids in always_banned if ids != [vocab.unk] or not settings.allow_unknown]
        banned = [list(map(vocab.piece, ids)) for ids in (*never, *banned_sequences(settings, vocab))]

        def start(batch: list[int]) -> list[Any]:
            limit = max(limits[index] for index in batch)
            fewest = max(1, min(limit, settings.fewest_new_tokens(1 + len(prefix))))
            return translator.translate_batch(
                [[vocab.source.pieces[token] for token in sources[index]] for index in batch],
                [given] * len(batch) if given else None,
                beam_size=settings.beam,
                num_hypotheses=settings.beam,
                length_penalty=settings.length_penalty,
                max_input_length=0,
                max_decoding_length=limit + len(prefix),
                min_decoding_length=fewest + len(prefix),
                no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
                repetition_penalty=settings.repetition_penalty or 1,
                suppress_sequences=banned,
                return_scores=True,
                asynchronous=on_cpu,
            )

        sizes = search_costs(sources, settings.beam)
        results = in_batches(start, range(len(sources)), sizes, _BATCH_TOKENS, None if on_cpu else model, settings.beam)
        return [
            hypotheses(one.result() if on_cpu else one, len(prefix), limit, settings.length_penalty)
            for one, limit in zip(results, limits, strict=True)
        ]

    return engine
