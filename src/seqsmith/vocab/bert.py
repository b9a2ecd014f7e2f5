"""BERT's WordPiece: reading and writing a vocab.txt, and a fast way to tokenise with it.

BERT makes each Han character and each punctuation mark a word of its own, so those are looked up in a
table. Only the runs between them go to the tokenizer, each distinct run once.
"""

import json
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from seqsmith.text.words import code_points, distinct_points
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small
from seqsmith.utils.lines import read_lines
from seqsmith.utils.sequences import Ints, positions_within, starts_of

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_UNSEEN, _SPACE, _IN_RUN = -1, -2, -3  # the table's entries for characters that are not a token by themselves


def from_vocab_txt(path: Path) -> Any:
    """Build a BERT tokenizer. It is cased if a tokenizer_config.json beside it says so, or else if it has capitals."""
    lines = (line.strip(" \t") for line in read_lines(path))
    ids = {line: token for token, line in enumerate(lines) if line}
    if missing := [name for name in SPECIALS[1:] if name not in ids]:
        raise UserError(f"{path} is not a BERT vocab.txt: it has no line {missing[0]}")
    config: dict[str, Any] = {"do_lower_case": not any("A" <= piece[0] <= "Z" for piece in ids)}
    if (beside := path.with_name("tokenizer_config.json")).is_file():
        config |= json.loads(read_small(beside, "a tokenizer's settings", megabytes=16))
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.add_special_tokens([name for name in SPECIALS if name in ids])
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config["do_lower_case"],
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return tokenizer


def as_vocab_txt(tokenizer: Any, pieces: list[str]) -> bytes:
    if not isinstance(tokenizer.model, models.WordPiece):
        raise UserError("only a WordPiece vocabulary can be written as .txt: end --out in .json")
    return "".join(f"{piece}\n" for piece in pieces).encode()


def is_bert(tokenizer: Any) -> bool:
    """Return whether the tokenizer treats each character regardless of its neighbours, as `CharacterTable` requires."""
    return (
        isinstance(tokenizer.model, models.WordPiece)
        and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and all(token.special for token in tokenizer.get_added_tokens_decoder().values())
    )


class CharacterTable:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._table = np.full(0x110000, _UNSEEN, dtype=np.int32)

    def _probe(self, points: list[int]) -> None:
        """Fill in the table for these characters, by seeing how the tokenizer treats each between two letters."""
        probes = self._tokenizer.encode_batch([f"a{chr(point)}a" for point in points], add_special_tokens=False)
        for point, probe in zip(points, probes, strict=True):
            if probe.word_ids == [0, 1, 2] and probe.offsets[1] == (1, 2):
                self._table[point] = probe.ids[1]
            else:
                separates = probe.offsets == [(0, 1), (2, 3)] and probe.word_ids == [0, 1]
                self._table[point] = _SPACE if separates else _IN_RUN

    def locate(self, text: str) -> tuple[Ints, Ints]:
        """Return the ids of a text, and the character at which each begins."""
        points = code_points(text)
        self._probe(distinct_points(points[self._table[points] == _UNSEEN]))
        kinds = self._table[points]
        firsts, ends = np.flatnonzero(np.diff(kinds == _IN_RUN, prepend=False, append=False)).reshape(-1, 2).T

        distinct: dict[str, int] = {}
        bounds = zip(firsts.tolist(), ends.tolist(), strict=True)
        runs = np.array([distinct.setdefault(text[first:end], len(distinct)) for first, end in bounds], dtype=np.int64)
        encodings = self._tokenizer.encode_batch(list(distinct), add_special_tokens=False)
        sizes = np.fromiter(map(len, encodings), np.int64)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
        offsets = np.fromiter((offset for encoding in encodings for offset, _ in encoding.offsets), np.int64)

        counts = (kinds >= 0).astype(np.int64)  # the tokens of each character; a run's first character has all of its
        counts[firsts] = sizes[runs]
        places = np.arange(len(text)).repeat(counts)
        tokens = kinds[places].astype(np.int64)
        in_run = tokens < 0
        pieces = starts_of(sizes)[runs].repeat(sizes[runs]) + positions_within(sizes[runs])
        tokens[in_run] = ids[pieces]
        places[in_run] += offsets[pieces]
        return tokens, places
