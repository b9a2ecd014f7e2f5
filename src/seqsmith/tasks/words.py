"""Text to tokens that know their words and sentences, and those to rows. `mask` and the mlm task share it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from seqsmith.data.example import Ints, starts_of
from seqsmith.data.masking import Masking
from seqsmith.text.sentences import split_sentences
from seqsmith.text.words import Dictionary, word_starts
from seqsmith.vocab import Vocabulary

# What a token begins.
NOTHING, WORD, SENTENCE = range(3)


def marked_tokens(
    texts: Sequence[str], vocab: Vocabulary, dictionary: Dictionary, lines_are_sentences: bool
) -> tuple[Ints, Ints, Ints]:
    """The texts' tokens end to end, what each begins, and how many each text has.

    A token that straddles two words makes them one, so a word is never masked in part.
    """
    text, tokens, places, lengths = vocab.locate(texts)
    begins = np.append(word_starts(text, dictionary), True)[places] & (np.diff(places, prepend=-1) > 0)
    begins &= ~vocab.continuations[tokens]
    begins[1:] &= ~vocab.blanks[tokens[:-1]]  # a space that is a token by itself goes with the word after it

    lines = text.split("\n")
    sentences = lines if lines_are_sentences else [one for line in lines for one in split_sentences(line + "\n")]
    sizes = np.fromiter(map(len, sentences), np.int64, len(sentences)) + lines_are_sentences
    # A sentence's first token may hold the space before it.
    spaces = np.fromiter((len(one) - len(one.rstrip()) for one in sentences), np.int64, len(sentences))
    firsts = np.searchsorted(places, sizes.cumsum() - spaces - lines_are_sentences)
    firsts = firsts[firsts < len(tokens)]
    marks = begins.astype(np.int64)
    marks[firsts[begins[firsts]]] = SENTENCE
    marks[starts_of(lengths)[lengths > 0]] = SENTENCE
    return tokens, marks, lengths


def row_bounds(marks: Ints, room: int) -> list[int]:
    """Cuts one text into rows of at most `room` tokens: between sentences if it can, or else between words."""
    bounds = [0]
    while (start := bounds[-1]) + room < len(marks):
        # The last of the strongest boundaries in reach.
        bounds.append(start + room - int(marks[start + room : start : -1].argmax()))
    return [*bounds, len(marks)] if len(marks) else bounds


def row_lengths(marks: Ints, lengths: Ints, room: int) -> Ints:
    """For several texts laid end to end. No row spans two."""
    texts = (marks[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()]))
    return np.array([end - start for text in texts for start, end in pairwise(row_bounds(text, room))], dtype=np.int64)


def masking(vocab: Vocabulary, mask: int, rate: float, most: int) -> Masking:
    return Masking(rate, mask, np.delete(np.arange(vocab.size), [mask, *vocab.controls]), most)
