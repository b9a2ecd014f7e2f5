"""Finds what the noise needs among token ids: the mask token, and the ends of sentences."""

import numpy as np

from seqsmith.config.schema import NoiseSettings
from seqsmith.text.sentences import split_sentences
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.base import MASK_NAMES


def named_token(role: str, piece: str | None, token: int | None, vocab: Vocabulary) -> int | None:
    """The token that --noise.ROLE-token or --noise.ROLE-id names, if either is given."""
    if token is not None and token >= vocab.size:
        raise UserError(f"--noise.{role}-id {token} is outside the vocabulary, which has {vocab.size} entries")
    if piece is not None:
        if (found := vocab.find(piece)) is None:
            raise UserError(f"--noise.{role}-token {piece!r} is not a token of the vocabulary")
        if token not in (None, found):
            raise UserError(f"--noise.{role}-token {piece!r} has the id {found}, and --noise.{role}-id is {token}")
        token = found
    if token is not None and token in (vocab.bos, vocab.eos):
        raise UserError(f"the {role} token cannot be {vocab.piece(token)}, which marks a sequence's start or end")
    return token


def mask_token(noise: NoiseSettings, vocab: Vocabulary) -> int:
    named = named_token("mask", noise.mask_token, noise.mask_id, vocab)
    if (token := vocab.mask if named is None else named) is not None:
        return token
    raise UserError(
        f"the vocabulary has no {' or '.join(MASK_NAMES)}: name its mask with --noise.mask-token or --noise.mask-id"
    )


def sentence_ends(tokens: list[int], vocab: Vocabulary) -> list[int]:
    """After how many tokens each sentence ends. A line feed ends one too.

    It works from the ids, so the ids are the tokenizer's own for the whole text, and files of ids are served.
    """
    surfaces = [vocab.surfaces[token] for token in tokens]
    places, done = [], 0
    for line in b"".join(surfaces).decode(errors="surrogateescape").split("\n"):
        for sentence in split_sentences(line)[:-1]:
            # The space after a sentence belongs to the next one's first token.
            places.append(done + len(sentence.rstrip().encode(errors="surrogateescape")))
            done += len(sentence.encode(errors="surrogateescape"))
            line = line[len(sentence) :]
        done += len(line.encode(errors="surrogateescape")) + 1
        places.append(done)
    ends = np.searchsorted(np.cumsum(list(map(len, surfaces))), places[:-1]) + 1
    return sorted({*ends.tolist(), len(tokens)})
