"""Turns the other tools' strengths of subword sampling into our rates.

They sample in the tokenizer, and we split stored tokens. A rate is chosen so that text grows by as many tokens.
"""

import math

import numpy as np

from seqsmith.config import Flat
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary

# From their alpha to our rate. Measured on Multi30k with 8,000 pieces and on WMT English-German with 16,000.
_UNIGRAM = {0: 0.9, 0.05: 0.87, 0.1: 0.71, 0.2: 0.39, 0.5: 0.06, 1: 0.01}
_SENTENCEPIECE_BPE = {0: 0, 0.05: 0.17, 0.1: 0.29, 0.2: 0.45, 0.5: 0.74, 1: 0.99}
_BPE_CODES = {0: 0, 0.05: 0.1, 0.1: 0.19, 0.2: 0.33, 0.5: 0.6, 1: 0.99}
_RATE_PER_DOUBLING = 1 / 60  # the most that sampling among the n best segmentations amounts to, as n doubles


def sampling_rate(vocab: Vocabulary | None, alpha: float, n_best: int = -1) -> float:
    """Return our rate for a SentencePiece model's sampling, or without one for BPE dropout. -1 is every candidate."""
    curve, most = _BPE_CODES, 1.0
    if isinstance(vocab, SentencePieceVocabulary):
        trainer = vocab.proto().trainer_spec
        curve = _UNIGRAM if trainer.model_type == trainer.UNIGRAM else _SENTENCEPIECE_BPE
        if curve is _UNIGRAM and n_best > 0:
            most = math.log2(n_best) * _RATE_PER_DOUBLING
    return round(min(most, float(np.interp(alpha, list(curve), list(curve.values())))), 2)


def sampling_settings(source: float, target: float) -> Flat:
    return {"subword_sampling": target or None, "source_subword_sampling": None if source == target else source}
