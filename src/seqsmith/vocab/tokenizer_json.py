"""Hugging Face tokenizer.json files."""

import json
from collections.abc import Sequence

from tokenizers import Tokenizer

from seqsmith.vocab.base import Vocabulary

# The file does not say which special token has which role. These are the names in common use.
_EOS_NAMES = ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[SEP]")
_BOS_NAMES = ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "[CLS]")


class TokenizerVocabulary(Vocabulary):
    filename = "tokenizer.json"

    def __init__(self, data: bytes) -> None:
        self.data = data
        source = data.decode("utf-8-sig")
        self._tokenizer = tokenizer = Tokenizer.from_str(source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        if not self._special(_EOS_NAMES):
            tokenizer.add_special_tokens(["</s>"])
        tokenizer.encode_special_tokens = True  # their names in a text are text

        self.size = max(tokenizer.get_vocab().values()) + 1
        self.eos = self._special(_EOS_NAMES)[0]
        self.bos = [*self._special(_BOS_NAMES), self.eos][0]
        model = json.loads(source)["model"]
        self.unk = tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        added = tokenizer.get_added_tokens_decoder()
        self._reserved = frozenset(token for token in added if added[token].special and token != self.unk)
        self.controls = self._reserved | (set() if self.unk is None else {self.unk})

    def _special(self, names: Sequence[str]) -> list[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return [token for name in names for token in added if added[token].content == name and added[token].special]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        sequences = (encoding.ids for encoding in encodings)
        return [tokens if self._reserved.isdisjoint(tokens) else self._spell(tokens) for tokens in sequences]

    def _spell(self, tokens: list[int]) -> list[int]:
        """Unigram and word-level models also hold control names as pieces, and match them in text."""
        spelt: list[int] = []
        for token in tokens:
            if token in self._reserved:
                spelt += [part.id for letter in self.piece(token) for part in self._tokenizer.model.tokenize(letter)]
            else:
                spelt.append(token)
        return spelt

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = [[token for token in tokens if token not in self._reserved] for tokens in sequences]
        return self._tokenizer.decode_batch(texts, skip_special_tokens=False)

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""
