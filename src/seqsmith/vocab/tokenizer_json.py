"""Hugging Face tokenizer.json files."""

import json
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders

from seqsmith.text.scripts import drop_spaces_before_cjk
from seqsmith.utils.sequences import starts_of
from seqsmith.vocab.base import BYTE_OF, Located, Vocabulary
from seqsmith.vocab.bert import CharacterTable, is_bert

# The file need not say which special token has which role. These are the names in common use.
_EOS_NAMES = ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[SEP]")
_BOS_NAMES = ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "[CLS]")


class TokenizerVocabulary(Vocabulary):
    filename = "tokenizer.json"

    def __init__(self, data: bytes) -> None:
        self.data = data
        content = data.decode("utf-8-sig")
        self.tokenizer = tokenizer = Tokenizer.from_str(content)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        # If the post-processor puts one token on each side of a text, those are BOS and EOS.
        frame = tokenizer.encode("").ids
        if len(frame) != 2 and not self._special(_EOS_NAMES):
            tokenizer.add_special_tokens(["</s>"])
        tokenizer.encode_special_tokens = True  # the name of a special token in a text is encoded as ordinary text

        self.ids = tokenizer.get_vocab()
        self.size = max(self.ids.values()) + 1
        self.eos = frame[1] if len(frame) == 2 else self._special(_EOS_NAMES)[0]
        self.bos = frame[0] if len(frame) == 2 else [*self._special(_BOS_NAMES), self.eos][0]
        model = json.loads(content)["model"]
        self.unk = tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        added = tokenizer.get_added_tokens_decoder()
        self._reserved = frozenset(token for token in added if added[token].special and token != self.unk)
        self.controls = self._reserved | (set() if self.unk is None else {self.unk})

        self.byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        self._table = CharacterTable(tokenizer) if is_bert(tokenizer) else None

    def _special(self, names: Sequence[str]) -> list[int]:
        added = self.tokenizer.get_added_tokens_decoder()
        return [token for name in names for token in added if added[token].content == name and added[token].special]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self._table:
            _, tokens, _, lengths = self.locate(texts)
            return [part.tolist() for part in np.split(tokens, lengths.cumsum())[:-1]]
        encodings = self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        sequences = (encoding.ids for encoding in encodings)
        return [tokens if self._reserved.isdisjoint(tokens) else self._without_controls(tokens) for tokens in sequences]

    def locate(self, texts: Sequence[str]) -> Located:
        text = "".join(f"{one}\n" for one in texts)
        sizes = np.array([len(one) + 1 for one in texts], dtype=np.int64)
        if self._table:
            tokens, places = self._table.locate(text)
            return Located(text, tokens, places, np.diff(np.searchsorted(places, sizes.cumsum()), prepend=0))
        encodings = self.tokenizer.encode_batch(list(texts), add_special_tokens=False)
        found = []
        for number, (start, encoding) in enumerate(zip(starts_of(sizes).tolist(), encodings, strict=True)):
            for token, (offset, _) in zip(encoding.ids, encoding.offsets, strict=True):
                for part in self._without_controls([token]):
                    found.append((part, start + offset, number))
        tokens, places, owners = np.array(found, dtype=np.int64).reshape(-1, 3).T
        return Located(text, tokens, np.maximum.accumulate(places), np.bincount(owners, minlength=len(texts)))

    @cached_property
    def is_space(self) -> NDArray[np.bool_]:
        return np.zeros(self.size, dtype=bool) if self._table else super().is_space  # BERT has no token for a space

    @cached_property
    def continuations(self) -> NDArray[np.bool_]:
        flags = np.zeros(self.size, dtype=bool)
        if prefix := getattr(self.tokenizer.model, "continuing_subword_prefix", None):
            flags[[token for piece, token in self.ids.items() if piece.startswith(prefix)]] = True
        return flags

    def decode_after(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = super().decode_after(sequences)
        # BERT's decoder puts a space before every word, even in a script that has none.
        return list(map(drop_spaces_before_cjk, texts)) if self._table else texts

    @cached_property
    def surfaces(self) -> list[bytes]:
        if not self.byte_level:
            texts = zip(self.pieces, self.decode_after([[token] for token in range(self.size)]), strict=True)
            return [BYTE_OF.get(piece) or text.encode() for piece, text in texts]
        # A byte-level token may be part of a character, which decoding would replace, so its letters are mapped back.
        # Printable bytes are written as themselves, and the others as the code points from 256 on.
        shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
        table = {chr(byte): bytes([byte]) for byte in shown}
        table |= {chr(point): bytes([byte]) for point, byte in enumerate(sorted(set(range(256)) - set(shown)), 256)}
        return [
            b"" if token in self._reserved else b"".join(table.get(letter) or letter.encode() for letter in piece)
            for token, piece in enumerate(self.pieces)
        ]

    def spell(self, piece: str) -> list[int]:
        return [part.id for part in self.tokenizer.model.tokenize(piece)]

    def _without_controls(self, tokens: list[int]) -> list[int]:
        """Spell out control tokens by letter. Unigram and word-level models match their names in text, as pieces."""
        spelt: list[int] = []
        for token in tokens:
            if token in self._reserved:
                spelt += [part for letter in self.piece(token) for part in self.spell(letter)]
            else:
                spelt.append(token)
        return spelt

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = [[token for token in tokens if token not in self._reserved] for tokens in sequences]
        return self.tokenizer.decode_batch(texts, skip_special_tokens=False)

    def piece(self, token: int) -> str:
        return self.tokenizer.id_to_token(token) or ""
