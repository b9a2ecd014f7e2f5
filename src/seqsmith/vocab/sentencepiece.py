"""SentencePiece models: the vocabularies that we learn, and those that users bring."""

import io
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress, count, repeat
from operator import is_
from typing import Any, Self

import numpy as np
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from seqsmith.utils.sequences import Ints
from seqsmith.vocab.base import BYTE_OF, BYTE_PIECES, CONTROLS, RESERVED, SPACE_MARK, Vocabulary

_LONGEST_SPAN = 512  # characters; the trainer is slow on long lines without spaces, and limits their length


class _EncodedWords:
    """The tokens of the words that have been seen, as bytes, because joining those is the quickest way to an array."""

    _END = "\0"  # stands between two texts as a word of its own, whose token is -1
    _MOST_WORDS, _MOST_CHARACTERS = 1_000_000, 10_000_000  # They then take about 200 MB.

    def __init__(self, encode: Callable[[list[str]], list[list[int]]], empty_word: list[int]) -> None:
        self._encode, self._characters = encode, 0
        self._fixed = {self._END: array("i", [-1]).tobytes(), "": array("i", empty_word).tobytes()}
        self._known = dict(self._fixed)

    def encode(self, texts: Sequence[str]) -> tuple[Ints, Ints] | None:
        """Return None if a text has the word that stands between texts, or the mark that stands for a space."""
        if len(self._known) > self._MOST_WORDS or self._characters > self._MOST_CHARACTERS:
            self._known, self._characters = dict(self._fixed), 0
        if SPACE_MARK in (joined := f" {self._END} ".join([*filter(None, texts), self._END])):
            return None
        words, known = joined.split(" ")[:-1], self._known
        found: list[Any] = list(map(known.get, words))
        missing = list(compress(count(), map(is_, found, repeat(None))))
        new = list({words[place] for place in missing})
        known.update(zip(new, [array("i", tokens).tobytes() for tokens in self._encode(new)], strict=True))
        self._characters += sum(map(len, new))
        for place in missing:
            found[place] = known[words[place]]
        tokens = np.frombuffer(b"".join(found), np.intc)
        lengths, ends = np.fromiter(map(bool, texts), np.int64), np.flatnonzero(tokens < 0)
        if len(ends) != lengths.sum():
            return None
        lengths[lengths > 0] = np.diff(ends, prepend=-1) - 1
        return tokens[tokens >= 0].astype(np.int64), lengths


class SentencePieceVocabulary(Vocabulary):
    filename = "vocab.model"

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._model = model = SentencePieceProcessor(model_proto=data)
        self.size, self.unk, self.eos = model.get_piece_size(), model.unk_id(), model.eos_id()
        if self.eos < 0:
            raise ValueError("it has no end-of-sentence piece")
        self.bos = model.bos_id() if model.bos_id() >= 0 else self.eos
        flags = model.is_control(list(range(self.size)))
        self.controls = frozenset([self.unk, *(token for token, control in enumerate(flags) if control)])

    @classmethod
    def learn(cls, texts: Iterable[str], size: int, kind: str) -> Self:
        """Learn a lossless model: nothing is normalised, and characters without a piece are spelt in bytes."""
        text = "\n".join(texts)
        counts = Counter(text)
        # The trainer gives a piece to every character that it sees, so the rarest characters are cut out of its text.
        room = max(0, (size - RESERVED) * 3 // 4 - 1)
        common = {character for character, _ in counts.most_common(room)} | {" "}
        cuts = "".join(map(re.escape, counts.keys() - common | {"\n", "\r", "\t", "\0", SPACE_MARK}))
        spans = [span for span in re.findall(f"[^{cuts}]{{1,{_LONGEST_SPAN}}}", text) if not span.isspace()]
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(spans or ["a"]),
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=1.0,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            split_digits=True,  # so that numbers never seen are copied as easily as common ones
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            control_symbols=list(CONTROLS[4:]),
            minloglevel=2,
        )
        return cls(model.getvalue())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        sequences: list[list[int]] = self._model.encode(list(texts)) if texts else []
        for index, text in enumerate(texts):
            if SPACE_MARK in text and self._spelt_mark:
                sequences[index] = self._encode_with_marks(text)
        return sequences

    @cached_property
    def _words(self) -> _EncodedWords | None:
        """None if a text's tokens are not simply those of its words, as when a piece has a space inside it."""
        proto = self.proto()
        rules = proto.normalizer_spec
        usual = rules.add_dummy_prefix and rules.escape_whitespaces and not rules.normalization_rule_tsv
        spaced = any(SPACE_MARK in one.piece[1:] or " " in one.piece for one in proto.pieces)
        if not usual or spaced or proto.trainer_spec.treat_whitespace_as_suffix or self.find(SPACE_MARK) is None:
            return None
        # Between two spaces is an empty word, which is a token of its own unless the model drops extra spaces.
        return _EncodedWords(self.encode, self._model.encode(" ")[:1])

    def encode_end_to_end(self, texts: Sequence[str]) -> tuple[Ints, Ints]:
        """Most words recur, so each one's pieces are found once and then looked up."""
        return (self._words is not None and self._words.encode(texts)) or super().encode_end_to_end(texts)

    @cached_property
    def _spelt_mark(self) -> list[int]:
        """The byte tokens that spell the space mark, or none if this model has no byte pieces."""
        tokens = [self._model.piece_to_id(BYTE_PIECES[byte]) for byte in SPACE_MARK.encode()]
        return tokens if all(self._model.is_byte(tokens)) else []

    def _encode_with_marks(self, text: str) -> list[int]:
        """Encode text that has a literal `▁`. It is spelt in bytes, because SentencePiece would read it as a space."""
        first, *others = text.split(SPACE_MARK)
        tokens: list[int] = self._model.encode(first)
        # A line feed is spelt as one byte and never merges, so it absorbs the space that `encode` prepends.
        prefix = len(self._model.encode("\n"))
        for part in others:
            tokens += self._spelt_mark + self._model.encode("\n" + part)[prefix:]
        return tokens

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self._model.decode(list(tokens)) if len(tokens) else "" for tokens in sequences]

    @cached_property
    def surfaces(self) -> list[bytes]:
        tokens = list(range(self.size))
        pieces = zip(self._model.id_to_piece(tokens), self._model.is_byte(tokens), strict=True)
        return [BYTE_OF[piece] if byte else piece.replace(SPACE_MARK, " ").encode() for piece, byte in pieces]

    def piece(self, token: int) -> str:
        return self._model.id_to_piece(token)

    def proto(self) -> Any:
        """Return a copy of the model's protobuf message, which the caller may change."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        return ModelProto.FromString(self.data)

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        return self._model.encode(list(texts), out_type=str) if texts else []

    def normalised(self, text: str) -> str:
        return self._model.normalize(text)

    @cached_property
    def _verbatim(self) -> Any:
        """The same model without normalisation, which encodes text exactly as it is given."""
        proto = self.proto()
        proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
        proto.normalizer_spec.precompiled_charsmap = b""
        return SentencePieceProcessor(model_proto=proto.SerializeToString())

    def spell(self, piece: str) -> list[int]:
        return self._verbatim.encode(piece.replace(SPACE_MARK, " "))
