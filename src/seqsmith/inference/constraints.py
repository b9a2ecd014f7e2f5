"""The decoding settings that forbid tokens: a minimum length, no repeated n-grams, and banned pieces."""

from collections import defaultdict
from collections.abc import Sequence

from seqsmith.config import DecodingSettings
from seqsmith.inference.search import Forbid
from seqsmith.utils import log
from seqsmith.vocab import Vocabulary


def banned_sequences(settings: DecodingSettings, vocab: Vocabulary) -> list[list[int]]:
    """Return `banned_pieces` as token ids. The end token alone is never banned, because every output needs it."""
    sequences = []
    for entry in settings.banned_pieces:
        pieces = entry.split() if vocab.find(entry) is None else [entry]
        tokens = [token for token in map(vocab.find, pieces) if token is not None]
        if len(tokens) < len(pieces):
            log.warning(f"--banned-pieces {entry!r} has no effect, because it is not made of the vocabulary's pieces")
        elif tokens not in ([], [vocab.eos]):
            sequences.append(tokens)
    return sequences


def make_forbid(
    settings: DecodingSettings, banned: list[list[int]], eos: int, contexts: Sequence[list[int]]
) -> Forbid | None:
    """Return the search's `forbid` function, or None if it needs none. A context is the start tokens and any prompt."""
    size = settings.no_repeat_ngram_size
    if not (size or banned or settings.min_length or settings.min_new_tokens):
        return None
    endings = defaultdict(list)  # for each prefix of a banned sequence, the tokens that would complete it
    for *beginning, last in banned:
        endings[tuple(beginning)].append(last)
    lengths = set(map(len, endings))

    def forbid(sentence: int, written: list[int]) -> list[int]:
        text = (*contexts[sentence], *written)
        found = [token for length in lengths for token in endings.get(text[len(text) - length :], ())]
        if size:  # The search starts at 1, because the start token may be the same as the end token.
            tail = text[len(text) - size + 1 :]
            found += [text[end] for end in range(size, len(text)) if text[end - size + 1 : end] == tail]
        if len(written) < settings.fewest_new_tokens(len(contexts[sentence])):
            found.append(eos)
        return found

    return forbid
