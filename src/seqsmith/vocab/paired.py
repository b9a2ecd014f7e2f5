"""Vocabularies that treat the source and the target differently. Each is kept in one JSON file."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Self

from seqsmith.utils.sequences import Ints
from seqsmith.vocab.base import SPACE_MARK, Vocabulary
from seqsmith.vocab.lists import ListVocabulary, MarianVocabulary, PlainVocabulary
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.subword_nmt import SubwordNmtVocabulary
from seqsmith.vocab.tensor2tensor import Tensor2TensorVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary
from seqsmith.vocab.words import WordVocabulary

_LANGUAGE = re.compile(r">>\S+<<")  # names the target language for a multilingual OPUS-MT model
FAIRSEQ_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
_M2M_CONTROL = re.compile(r"__[a-z][\w-]+__|<unused row \d+>")


class OpusVocabulary(ListVocabulary):
    """As in OPUS-MT and M2M-100: a SentencePiece model segments, and a list that both sides share gives the ids."""

    filename = "listed.json"
    presegmented = False

    def __init__(self, data: bytes) -> None:
        self.data, content = data, json.loads(data)
        self.segmenter = SentencePieceVocabulary(b64decode(content["segmenter"]))
        if tuple((tokens := content["tokens"])[:4]) == FAIRSEQ_SPECIALS:
            self._set_tokens(tokens, (*FAIRSEQ_SPECIALS, *filter(_M2M_CONTROL.fullmatch, tokens)), bos="<s>")
        else:
            self._set_tokens(tokens, ("</s>", "<unk>", "<pad>"), bos="<pad>")

    @classmethod
    def of(cls, segmenter: Vocabulary, tokens: list[str]) -> Self:
        return cls(json.dumps({"segmenter": b64encode(segmenter.data).decode(), "tokens": tokens}).encode())

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        tags = [tag[0] if (tag := _LANGUAGE.match(text)) and tag[0] in self.ids else "" for text in texts]
        rest = self.segmenter.segment([text[len(tag) :] for tag, text in zip(tags, texts, strict=True)])
        return [[tag, *pieces] if tag else pieces for tag, pieces in zip(tags, rest, strict=True)]

    def _joined(self, pieces: list[str]) -> str:
        return "".join(pieces).replace(SPACE_MARK, " ").removeprefix(" ")

    def spell(self, piece: str) -> list[int]:
        return [self.ids.get(self.segmenter.piece(part), self.ids["<unk>"]) for part in self.segmenter.spell(piece)]


ONE_SIDED: dict[str, type[Vocabulary]] = {
    kind.filename: kind
    for kind in (
        *(SentencePieceVocabulary, TokenizerVocabulary, WordVocabulary, OnmtVocabulary, MarianVocabulary),
        *(PlainVocabulary, SubwordNmtVocabulary, Tensor2TensorVocabulary, OpusVocabulary),
    )
}


class PairedVocabulary(Vocabulary):
    """A vocabulary for each side of a pair. Its methods are those of the target's, and `source` gives the other."""

    filename = "sides.json"

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._source, self.target = (ONE_SIDED[name](b64decode(file)) for name, file in json.loads(data)["sides"])
        self.size, self.controls = self.target.size, self.target.controls
        self.unk, self.bos, self.eos = self.target.unk, self.target.bos, self.target.eos

    @classmethod
    def of(cls, source: Vocabulary, target: Vocabulary) -> Vocabulary:
        if source.data == target.data:
            return target
        sides = [(side.filename, b64encode(side.data).decode()) for side in (source, target)]
        return cls(json.dumps({"sides": sides}).encode())

    @property
    def source(self) -> Vocabulary:
        return self._source

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.target.encode(texts)

    def encode_end_to_end(self, texts: Sequence[str]) -> tuple[Ints, Ints]:
        return self.target.encode_end_to_end(texts)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return self.target.decode(sequences)

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        return self.target.segment(texts)

    def piece(self, token: int) -> str:
        return self.target.piece(token)

    def desegment(self, text: str) -> str:
        return self.target.desegment(text)


def sides_of(vocab: Vocabulary) -> tuple[Vocabulary, Vocabulary]:
    return vocab.source, vocab.target if isinstance(vocab, PairedVocabulary) else vocab
