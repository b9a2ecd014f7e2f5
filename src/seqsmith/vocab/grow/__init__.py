"""Adds pieces to a vocabulary by going on from its own segmentation. No old id moves."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from seqsmith.utils import UserError, log
from seqsmith.utils.lines import read_lines
from seqsmith.utils.sequences import Texts
from seqsmith.vocab.base import Vocabulary
from seqsmith.vocab.grow.formats import Grower, Merge, grower_for
from seqsmith.vocab.lists import by_frequency
from seqsmith.vocab.paired import OpusVocabulary, PairedVocabulary, sides_of

GROWTH_CHARACTERS = 5_000_000  # of the new text, from which pieces are learnt
_WORD = re.compile(r" ?[^ \t\r\n]{1,256}")  # with the space before it, which some tokenizers make part of it
_ROUNDS = 40  # of filling the places that are left, which nearly all fill in a few
_LONGEST_TERM = 100
_FIRST_LETTER = 0x10000  # from here on no character is white space


def read_terms(path: Path | None) -> list[str]:
    terms = [term for line in (read_lines(path) if path else ()) for part in line.split("\r") if (term := part.strip())]
    if long := [term for term in terms if len(term) > _LONGEST_TERM]:
        raise UserError(f"{path}: a term has at most {_LONGEST_TERM} characters, unlike {long[0][:40]!r}")
    if path and not terms:
        raise UserError(f"{path} holds no terms")
    return terms


def grow_vocabulary(vocab: Vocabulary, examples: Iterable[Texts], count: int, terms: Sequence[str] = ()) -> Vocabulary:
    """With `count` more entries, if the text bears that many, and beyond those with what makes each term a token."""
    examples = list(examples)
    if not isinstance(vocab, PairedVocabulary):
        return _grow(vocab, [text for texts in examples for text in texts], count, terms)
    texts = [[example[side] for example in examples] for side in (0, -1)]
    source, target = sides_of(vocab)
    if not (isinstance(source, OpusVocabulary) and isinstance(target, OpusVocabulary)):
        return PairedVocabulary.of(_grow(source, texts[0], count, terms), _grow(target, texts[1], count, terms))
    shares = zip((source, target), texts, (count // 2, count - count // 2), strict=True)
    segmenters = [_grow(side.segmenter, some, share, terms) for side, some, share in shares]
    added = [*segmenters[0].pieces[source.segmenter.size :], *segmenters[1].pieces[target.segmenter.size :]]
    tokens = [*target.pieces, *(piece for piece in dict.fromkeys(added) if target.find(piece) is None)]
    return PairedVocabulary.of(*(OpusVocabulary.of(segmenter, tokens) for segmenter in segmenters))


def _grow(vocab: Vocabulary, texts: list[str], count: int, terms: Sequence[str]) -> Vocabulary:
    if terms:
        wanted = Counter(f" {term}" for term in terms)
        vocab = _with_missing(grower_for(vocab, wanted), sys.maxsize, whole=True)
        vocab = _with_merges(grower_for(vocab, wanted), sys.maxsize, whole=True)
    goal, words = vocab.size + count, Counter(word for text in texts for word in _WORD.findall(text))
    if count:
        vocab = _with_missing(grower_for(vocab, words), count, whole=False)
        vocab = _with_merges(grower_for(vocab, words), goal, whole=False)
    if vocab.size < goal - 2:  # the last merge of a list of codes may need three places
        log.warning(f"the text is enough for only {count - goal + vocab.size:,} new pieces, not {count:,}")
    if split := [term for term in terms if not _is_one_token(vocab, term)]:
        log.warning(
            f"{len(split)} term(s) stay several tokens, because this tokenizer cuts text at spaces or punctuation "
            f"before it looks for pieces. The first is {split[0]!r}."
        )
    return vocab


def _is_one_token(vocab: Vocabulary, term: str) -> bool:
    """Spaces and case marks aside."""
    return sum(bool(vocab.surfaces[token].strip()) for token in vocab.encode([f" {term}"])[0]) <= 1


def _with_missing(grower: Grower, count: int, whole: bool) -> Vocabulary:
    """What would be lost comes before any merge. What is only spelt out must recur, and leaves room for merges."""
    counts: Counter[str] = Counter()
    for word, occurrences in grower.words.items():
        for piece in grower.missing(word):
            counts[piece] += occurrences
    pieces = by_frequency(counts)
    if grower.lossless and not whole:
        pieces, count = [piece for piece in pieces if counts[piece] > 1], count * 3 // 4
    return grower.with_pieces(pieces[:count]) if pieces else grower.vocab


def _with_merges(grower: Grower, size: int, whole: bool) -> Vocabulary:
    """A piece that no text reaches, such as one that longer ones shadow, gives its place to the next."""
    grown, chosen = grower.vocab, list[Merge]()
    candidates = _merges(grower, min(8 * (size - grown.size), 1_000_000), whole)
    for _ in range(_ROUNDS):
        if not (more := list(islice(candidates, max(0, size - grown.size)))):
            break
        tried, chosen = None, chosen + more
        while chosen != tried:
            grown = grower.with_merges(chosen, size)
            tried, chosen = chosen, grower.reached(grown, chosen)
    return grown


def _merges(grower: Grower, limit: int, whole: bool) -> Iterator[Merge]:
    """BPE over the old tokens, best first. Each stands in as a letter, so that the library's trainer does the work.

    `whole` goes on until each word is one token.
    """
    letters: dict[str, str] = {}
    stretches: Counter[str] = Counter()
    for word, occurrences in grower.words.items():
        for run in filter(None, grower.runs(word)):
            gaps = ["", *("" if whole or grower.joins(*pair) else " " for pair in pairwise(run))]
            spelt = (letters.setdefault(symbol, chr(_FIRST_LETTER + len(letters))) for symbol in run)
            stretches["".join(map(str.__add__, gaps, spelt)) + " "] += occurrences
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(vocab_size=len(letters) + limit, min_frequency=2 - whole, show_progress=False)
    learner.train_from_iterator((stretch * occurrences for stretch, occurrences in stretches.items()), trainer)
    symbols = {letter: symbol for symbol, letter in letters.items()}
    for pair in json.loads(learner.to_str())["model"]["merges"]:
        yield Merge(*(tuple(symbols[letter] for letter in side) for side in pair))
