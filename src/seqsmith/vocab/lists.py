"""Lists of tokens, as Marian and Eole keep them. Whatever a list lacks is encoded as its unknown token."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

from seqsmith.vocab.base import Vocabulary

EOLE_SPECIALS = ("<unk>", "<blank>", "<s>", "</s>")
_MARIAN_SPECIALS = ("</s>", "<unk>")
_FILLER = "averyunlikelytoken"
_ENTRY = re.compile(r"([^ \t]+)([ \t]+\d+)?")
_MAPPING = re.compile(r"(.+): +(\d+)(?: +#.*)?", re.DOTALL)


def _lines(data: bytes) -> list[str]:
    """Split at LF only, and trim only ASCII white space, because U+0085 and U+00A0 occur as tokens."""
    return [line.strip(" \t\r") for line in data.decode("utf-8-sig").split("\n")]


def read_entries(data: bytes) -> list[str]:
    """Return the tokens of a file that has one on each line, optionally followed by its count."""
    entries = []
    for number, line in enumerate(_lines(data), 1):
        if entry := _ENTRY.fullmatch(line):
            entries.append(entry[1])
        elif line:
            raise ValueError(f"line {number}: expected a token, and perhaps a tab and its count")
    if not entries:
        raise ValueError("it holds no tokens")
    return entries


def eole_order(entries: Sequence[str], size: int | None = None) -> list[str]:
    """Return the tokens in Eole's id order: its specials, the entries, then filler up to a multiple of 8."""
    tokens = list(dict.fromkeys([*EOLE_SPECIALS, *entries]))[:size]
    filled = sum(token.startswith(_FILLER) for token in tokens)
    return tokens + [f"{_FILLER}{filled + number}" for number in range(-len(tokens) % 8)]


def by_frequency(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda token: (-counts[token], token))


def in_id_order(ids: dict[str, int]) -> list[str]:
    if sorted(ids.values()) != list(range(len(ids))):
        raise ValueError("its ids do not run from 0 without a gap or a repeat")
    return sorted(ids, key=ids.__getitem__)


class ListVocabulary(Vocabulary):
    """A list of tokens. It takes text that is already segmented, unless a subclass overrides `segment`."""

    presegmented: ClassVar[bool] = True

    def _set_tokens(self, tokens: list[str], specials: Sequence[str], bos: str = "</s>") -> None:
        self.pieces, self.size = tokens, len(tokens)
        if missing := [name for name in ("</s>", "<unk>") if name not in self.ids]:
            raise ValueError(f"it has no {missing[0]}")
        self.unk, self.eos = self.ids["<unk>"], self.ids["</s>"]
        self.bos = self.ids.get(bos, self.eos)
        self.controls = frozenset(
            token for token, piece in enumerate(tokens) if piece in specials or piece.startswith(_FILLER)
        )
        self._text_ids = {piece: token for piece, token in self.ids.items() if token not in self.controls}

    def with_tokens(self, tokens: list[str]) -> Self:
        """Return a copy with these tokens added at the end."""
        raise NotImplementedError

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        return [[word for word in text.split(" ") if word] for text in texts]

    def _joined(self, pieces: list[str]) -> str:
        return " ".join(pieces)

    def missing(self, text: str) -> list[str]:
        return [piece for piece in self.segment([text])[0] if piece not in self.ids]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        unknown = self.ids["<unk>"]
        return [[self._text_ids.get(piece, unknown) for piece in pieces] for pieces in self.segment(texts)]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        hidden = self.controls - {self.unk}
        return [self._joined([self.pieces[token] for token in tokens if token not in hidden]) for tokens in sequences]


class PlainVocabulary(ListVocabulary):
    """One token on each line. The list is Marian's if it begins with Marian's specials, and otherwise Eole's."""

    filename = "vocab.list"

    def __init__(self, data: bytes) -> None:
        self.data, entries = data, read_entries(data)
        if tuple(entries[:2]) == _MARIAN_SPECIALS:
            self._set_tokens(entries, _MARIAN_SPECIALS)
        else:
            self._set_tokens(eole_order(entries), EOLE_SPECIALS, bos="<s>")

    @classmethod
    def of(cls, tokens: Sequence[str]) -> Self:
        listed = tokens[len(EOLE_SPECIALS) :] if tuple(tokens[:4]) == EOLE_SPECIALS else tokens
        return cls("".join(f"{token}\n" for token in listed).encode())

    def with_tokens(self, tokens: list[str]) -> Self:
        return self.of([*self.pieces, *tokens])

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        return super().segment([text.replace("\t", " ") for text in texts])  # the file cannot hold a tab


class MarianVocabulary(ListVocabulary):
    """`token: id` lines, or the same as JSON. A YAML loader is not used: it would misread `no`, `010` and the like."""

    filename = "vocab.yml"

    def __init__(self, data: bytes) -> None:
        self.data = data
        ids: dict[str, int] = {}
        lines = _lines(data)
        if "".join(lines[:9]).startswith("{"):
            ids, lines = json.loads(data), []
        for number, line in enumerate(lines, 1):
            if line.startswith("? "):  # a long key has its id on the next line
                lines[number] = line[2:] + lines[number]
            elif entry := _MAPPING.fullmatch(line):
                ids[_unquoted(entry[1])] = int(entry[2])
            elif line and line != "---" and not line.startswith("#"):
                raise ValueError(f"line {number}: expected `token: id`")
        tokens = in_id_order(ids)
        self._set_tokens(tokens, (*_MARIAN_SPECIALS, "<pad>") if tokens[-1:] == ["<pad>"] else _MARIAN_SPECIALS)

    @classmethod
    def of(cls, tokens: Sequence[str]) -> Self:
        return cls("".join(f"{_quoted(piece)}: {token}\n" for token, piece in enumerate(tokens)).encode())

    @classmethod
    def learn(cls, texts: Iterable[str], size: int | None) -> Self:
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(text.split(" "))
        del counts[""]
        return cls.of(list(dict.fromkeys([*_MARIAN_SPECIALS, *by_frequency(counts)]))[:size])

    def with_tokens(self, tokens: list[str]) -> Self:
        return self.of([*self.pieces, *tokens])


def _unquoted(key: str) -> str:
    if len(key) < 2 or key[0] not in "'\"" or key[0] != key[-1]:
        return key
    if key[0] == "'":
        return key[1:-1].replace("''", "'")
    if "\\" not in key:
        return key[1:-1]
    from ruamel.yaml import YAML

    return YAML(typ="safe", pure=True).load(key)


def _quoted(token: str) -> str:
    ordinary = re.fullmatch(r"[^\W\d_][\w@]*|</s>|<unk>", token)
    if not ordinary or token.lower() in ("null", "true", "false", "yes", "no", "on", "off", "y", "n"):
        escaped = json.dumps(token, ensure_ascii=False)
        token = re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda odd: f"\\u{ord(odd[0]):04x}", escaped)
    return token if len(token.encode()) < 1000 else f"? {token}\n"
