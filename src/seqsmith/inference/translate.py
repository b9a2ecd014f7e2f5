"""Lines in, lines out: splits a line into sentences, translates those, and joins the results."""

import heapq
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from seqsmith.config import DecodingSettings, ModelSettings
from seqsmith.inference.constraints import banned_sequences, forbidder
from seqsmith.inference.decoder import SourceDecoder, start_tokens
from seqsmith.inference.search import Hypothesis, Search, banned_tokens, beam_search
from seqsmith.model.batching import in_batches
from seqsmith.model.transformer import Transformer
from seqsmith.text.sentences import halve, is_unspaced, split_sentences
from seqsmith.vocab import Vocabulary

_BATCH_TOKENS = 8192  # source tokens times the beam
_LENGTH_SLACK = 10


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length ** length_penalty, summed over the line's pieces
    cut: bool = False  # whether the model had to be stopped at the length limit
    log_probability: float = 0.0


# From sources with their BOS and EOS, and the most tokens that each may get, to their ranked hypotheses.
Engine = Callable[[list[list[int]], list[int], DecodingSettings], list[list[Hypothesis]]]


def own_engine(model: Transformer, vocab: Vocabulary) -> Engine:
    banned, start = banned_tokens(vocab, model.device, True), start_tokens(model, vocab)

    def engine(sources: list[list[int]], limits: list[int], settings: DecodingSettings) -> list[list[Hypothesis]]:
        search = Search(
            vocab.eos, banned, settings.beam, settings.length_penalty, free_cut=bool(settings.strict_length)
        )
        forbid = forbidder(settings, banned_sequences(settings, vocab), vocab.eos, [start] * len(sources))

        def work(batch: list[int]) -> list[list[Hypothesis]]:
            decoder = SourceDecoder(model, [sources[index] for index in batch], start)
            return beam_search(decoder, [limits[index] for index in batch], search, forbid=forbid)

        sizes = [max(8, len(source)) * max(2, settings.beam) for source in sources]
        return in_batches(work, range(len(sources)), sizes, _BATCH_TOKENS, model.device)

    return engine


def translate(
    engine: Engine,
    shape: ModelSettings,
    vocab: Vocabulary,
    lines: Sequence[str],
    settings: DecodingSettings,
    count: int = 1,
) -> list[list[Translation]]:
    """The best `count` translations of each line. A blank line has one, which is empty."""
    room, source = (shape.max_positions or sys.maxsize) - 1 - bool(shape.eos_start or shape.source_bos), vocab.source
    pieces = _pieces(lines, source, settings.split_sentences, min(settings.piece_length, room))
    distinct = list(dict.fromkeys(itertools.chain.from_iterable(pieces)))
    slack = math.ceil(settings.length_ratio) if settings.strict_length else _LENGTH_SLACK  # Marian counts the EOS
    fewest = settings.fewest_new_tokens(2 if shape.eos_start else 1)
    limits = [min(max(int(len(tokens) * settings.length_ratio), fewest) + slack, room) for tokens in distinct]
    before = [source.bos] if shape.source_bos else []
    found = engine([[*before, *tokens, source.eos] for tokens in distinct], limits, settings)
    translated = {
        tokens: [
            Translation(vocab.decode([best.tokens])[0].strip(), best.score, best.cut, best.log_probability)
            for best in ranked[:count]
        ]
        for tokens, ranked in zip(distinct, found, strict=True)
    }
    return [_combine([translated[source] for source in sources], count) for sources in pieces]


def _pieces(lines: Sequence[str], vocab: Vocabulary, by_sentence: bool, longest: int) -> list[list[tuple[int, ...]]]:
    """A model drops or garbles what is longer than it was trained on, so long sentences are cut up too."""

    def fit(text: str, tokens: list[int]) -> list[tuple[int, ...]]:
        if len(tokens) <= longest or len(text) == 1:
            return [tuple(tokens)] if tokens else []
        halves = [half.strip() for half in halve(text)]
        return [piece for half in zip(halves, vocab.encode(halves), strict=True) for piece in fit(*half)]

    split = [split_sentences(line) if by_sentence else [line] for line in lines]
    texts = [sentence.strip() for sentences in split for sentence in sentences]
    fitted = map(fit, texts, vocab.encode(texts))
    return [[piece for _ in sentences for piece in next(fitted)] for sentences in split]


def _combine(pieces: list[list[Translation]], count: int) -> list[Translation]:
    best = [Translation("", 0.0)]
    for choices in pieces:
        joined = (
            Translation(
                _join(left.text, right.text),
                left.score + right.score,
                left.cut or right.cut,
                left.log_probability + right.log_probability,
            )
            for left, right in itertools.product(best, choices)
        )
        best = heapq.nlargest(count, joined, key=lambda translation: translation.score)
    return best


def _join(left: str, right: str) -> str:
    tight = not (left and right) or is_unspaced(left.rstrip("”’")[-1:])
    return left + right if tight else f"{left} {right}"
