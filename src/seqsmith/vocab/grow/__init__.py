"""Growing a vocabulary: new pieces are learnt on top of its own segmentation, and every old id stays the same."""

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

GROWTH_CHARACTERS = 5_000_000  # how much of the new text the pieces are learnt from
_WORD = re.compile(r" ?[^ \t\r\n]{1,256}")  # includes the space before a word, which some tokenizers make part of it
_ROUNDS = 40  # the most attempts to replace unreachable pieces; a few are nearly always enough
_LONGEST_TERM = 100
_FIRST_LETTER = 0x10000  # the first code point that stands in for a token; none from here on is white space


def read_terms(path: Path | None) -> list[str]:
    if path is None:
        return []
    terms = [term for line in read_lines(path) for part in line.split("\r") if (term := part.strip())]
    if long := [term for term in terms if len(term) > _LONGEST_TERM]:
        raise UserError(f"{path}: a term has at most {_LONGEST_TERM} characters, unlike {long[0][:40]!r}")
    if not terms:
        raise UserError(f"{path} holds no terms")
    return terms


def grow_vocabulary(vocab: Vocabulary, examples: Iterable[Texts], count: int, terms: Sequence[str] = ()) -> Vocabulary:
    """Add `count` entries, if the text is enough for that many, and any more that make each term one token."""
    examples = list(examples)
    if not isinstance(vocab, PairedVocabulary):
        texts = [text for texts in examples for text in texts]
        if isinstance(vocab, OpusVocabulary):
            return _with_segmenters([vocab], [_grow(vocab.segmenter, texts, count, terms)])
        return _grow(vocab, texts, count, terms)
    source_texts, target_texts = [texts[0] for texts in examples], [texts[-1] for texts in examples]
    source, target = sides_of(vocab)
    if not (isinstance(source, OpusVocabulary) and isinstance(target, OpusVocabulary)):
        return PairedVocabulary.of(_grow(source, source_texts, count, terms), _grow(target, target_texts, count, terms))
    segmenters = [
        _grow(source.segmenter, source_texts, count // 2, terms),
        _grow(target.segmenter, target_texts, count - count // 2, terms),
    ]
    return _with_segmenters([source, target], segmenters)


def _with_segmenters(sides: list[OpusVocabulary], segmenters: list[Vocabulary]) -> Vocabulary:
    """Return an OPUS-MT vocabulary with grown segmenters, whose new pieces join the list that the sides share."""
    added = [piece for side, new in zip(sides, segmenters, strict=True) for piece in new.pieces[side.segmenter.size :]]
    tokens = [*sides[-1].pieces, *(piece for piece in dict.fromkeys(added) if sides[-1].find(piece) is None)]
    return PairedVocabulary.of(OpusVocabulary.of(segmenters[0], tokens), OpusVocabulary.of(segmenters[-1], tokens))


def _grow(vocab: Vocabulary, texts: list[str], count: int, terms: Sequence[str]) -> Vocabulary:
    if terms:
        wanted = Counter(f" {term}" for term in terms)
        vocab = _with_missing(grower_for(vocab, wanted), sys.maxsize, whole=True)
        vocab = _with_merges(grower_for(vocab, wanted), sys.maxsize, whole=True)
    goal = vocab.size + count
    if count:
        words = Counter(word for text in texts for word in _WORD.findall(text))
        vocab = _with_missing(grower_for(vocab, words), count, whole=False)
        vocab = _with_merges(grower_for(vocab, words), goal, whole=False)
    if vocab.size < goal - 2:  # with BPE codes, the last merge may need three entries
        log.warning(f"the text is enough for only {count - goal + vocab.size:,} new pieces, not {count:,}")
    if split := [term for term in terms if not _is_one_token(vocab, term)]:
        log.warning(
            f"{len(split)} term(s) stay several tokens, because this tokenizer cuts text at spaces or punctuation "
            f"before it looks for pieces. The first is {split[0]!r}."
        )
    return vocab


def _is_one_token(vocab: Vocabulary, term: str) -> bool:
    """Return whether the term encodes to one token, not counting spaces and case marks."""
    return sum(bool(vocab.surfaces[token].strip()) for token in vocab.encode([f" {term}"])[0]) <= 1


def _with_missing(grower: Grower, count: int, whole: bool) -> Vocabulary:
    """Add up to `count` pieces for what the vocabulary cannot encode, the most frequent first."""
    counts: Counter[str] = Counter()
    for word, occurrences in grower.words.items():
        for piece in grower.missing(word):
            counts[piece] += occurrences
    pieces = by_frequency(counts)
    if grower.lossless and not whole:
        # Nothing is lost without these pieces, so only those that recur are added, and merges keep some room.
        pieces = [piece for piece in pieces if counts[piece] > 1]
        count = count * 3 // 4
    return grower.with_pieces(pieces[:count]) if pieces else grower.vocab


def _with_merges(grower: Grower, size: int, whole: bool) -> Vocabulary:
    """Add merges up to `size` entries. A piece that no text encodes to is dropped in favour of the next merge."""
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
    """Yield BPE merges of the old tokens, best first. With `whole`, go on until each word is one token.

    Each old token is written as one letter, so that the BPE trainer of `tokenizers` can do the work.
    """
    letters: dict[str, str] = {}
    stretches: Counter[str] = Counter()
    for word, occurrences in grower.words.items():
        for run in filter(None, grower.runs(word)):
            spelt = [letters.setdefault(symbol, chr(_FIRST_LETTER + len(letters))) for symbol in run]
            # A space keeps the trainer from merging two symbols that must stay apart.
            gaps = ["" if whole or grower.joins(*pair) else " " for pair in pairwise(run)]
            stretches["".join(map(str.__add__, spelt, [*gaps, " "]))] += occurrences
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    min_frequency = 1 if whole else 2
    trainer = trainers.BpeTrainer(vocab_size=len(letters) + limit, min_frequency=min_frequency, show_progress=False)
    learner.train_from_iterator((stretch * occurrences for stretch, occurrences in stretches.items()), trainer)
    symbols = {letter: symbol for symbol, letter in letters.items()}
    for left, right in json.loads(learner.to_str())["model"]["merges"]:
        yield Merge(tuple(symbols[letter] for letter in left), tuple(symbols[letter] for letter in right))
