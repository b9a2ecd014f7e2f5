"""Adds language tags to a vocabulary, as one token each. Every old id stays the same."""

from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer

from seqsmith.vocab.base import SPACE_MARK, Vocabulary
from seqsmith.vocab.lists import ListVocabulary
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.paired import OpusVocabulary, PairedVocabulary, sides_of
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary
from seqsmith.vocab.words import WordVocabulary


def with_tags(vocab: Vocabulary, tags: Sequence[str], as_text: bool) -> Vocabulary:
    """Add the tags that the vocabulary lacks. With `as_text`, a tag at the start of a line encodes to its token.

    A format that has no way to keep such text whole stays as it is, and spells the tags in several tokens.
    """
    if isinstance(vocab, PairedVocabulary):
        return PairedVocabulary.of(*(with_tags(side, tags, as_text) for side in sides_of(vocab)))
    new = [tag for tag in dict.fromkeys(tags) if vocab.find(tag) is None and vocab.find(SPACE_MARK + tag) is None]
    if not new or isinstance(vocab, OnmtVocabulary):
        return vocab
    if isinstance(vocab, SentencePieceVocabulary):
        proto = vocab.proto()
        # SentencePiece puts a space before a line, which would be a token of its own if the tag did not include it.
        space = SPACE_MARK if as_text and proto.normalizer_spec.add_dummy_prefix else ""
        for tag in new:
            entry = proto.pieces.add(piece=space + tag, score=0)
            entry.type = entry.USER_DEFINED if as_text else entry.CONTROL
        proto.trainer_spec.vocab_size = len(proto.pieces)
        return SentencePieceVocabulary(proto.SerializeToString())
    if isinstance(vocab, TokenizerVocabulary):
        tokenizer = Tokenizer.from_str(vocab.tokenizer.to_str())
        tokenizer.add_tokens([AddedToken(tag, rstrip=as_text, normalized=False, special=not as_text) for tag in new])
        return TokenizerVocabulary(tokenizer.to_str().encode())
    if isinstance(vocab, OpusVocabulary):
        return OpusVocabulary.of(vocab.segmenter, [*vocab.pieces, *new])
    return vocab.with_tokens(new) if isinstance(vocab, ListVocabulary | WordVocabulary) else vocab
