"""Lines in, lines out: splits a line into sentences, translates those, and joins the results."""

import heapq
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from seqsmith.inference.batching import in_batches
from seqsmith.inference.beam import Search, banned_tokens, beam_search
from seqsmith.inference.decoder import SourceDecoder
from seqsmith.model.transformer import Transformer
from seqsmith.settings.schema import DecodingSettings
from seqsmith.text.sentences import halve, is_unspaced, split_sentences
from seqsmith.vocab import Vocabulary

_BATCH_TOKENS = 8192  # source tokens times the beam
_LENGTH_SLACK = 10


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length ** length_penalty, summed over the line's pieces
    cut: bool = False  # whether the model had to be stopped at the length limit


@torch.inference_mode()
def translate(
    model: Transformer, vocab: Vocabulary, lines: Sequence[str], settings: DecodingSettings, count: int = 1
) -> list[list[Translation]]:
    """The best `count` translations of each line. A blank line has one, which is empty."""
    positions = model.shape.max_positions or sys.maxsize
    pieces = _pieces(lines, vocab, settings.split_sentences, min(settings.piece_length, positions - 1))
    search = Search(vocab.eos, banned_tokens(vocab, model.device, True), settings.beam, settings.length_penalty)

    def work(sources: list[tuple[int, ...]]) -> list[list[Translation]]:
        limits = [min(int(len(source) * settings.length_ratio) + _LENGTH_SLACK, positions - 1) for source in sources]
        found = beam_search(
            SourceDecoder(model, [[*source, vocab.eos] for source in sources], vocab.bos), limits, search
        )
        return [
            [Translation(vocab.decode([best.tokens])[0].strip(), best.score, best.cut) for best in ranked[:count]]
            for ranked in found
        ]

    distinct = list(dict.fromkeys(itertools.chain.from_iterable(pieces)))
    sizes = [max(8, len(source)) * max(2, settings.beam) for source in distinct]
    translated = dict(zip(distinct, in_batches(work, distinct, sizes, _BATCH_TOKENS), strict=True))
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
            Translation(_join(left.text, right.text), left.score + right.score, left.cut or right.cut)
            for left, right in itertools.product(best, choices)
        )
        best = heapq.nlargest(count, joined, key=lambda translation: translation.score)
    return best


def _join(left: str, right: str) -> str:
    tight = not (left and right) or is_unspaced(left.rstrip("”’")[-1:])
    return left + right if tight else f"{left} {right}"
