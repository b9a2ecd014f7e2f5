"""One interface over every tokenizer: loading one, and learning one."""

import json
from collections.abc import Iterable
from pathlib import Path

from seqsmith.errors import UserError
from seqsmith.files import os_errors
from seqsmith.settings.schema import VocabKind
from seqsmith.vocab.base import RESERVED, Vocabulary
from seqsmith.vocab.pieces import PieceVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary
from seqsmith.vocab.words import WordVocabulary

__all__ = ["FILENAMES", "Vocabulary", "learn_vocabulary", "load_vocabulary"]

FILENAMES = tuple(kind.filename for kind in (PieceVocabulary, TokenizerVocabulary, WordVocabulary))
MAX_FILE_BYTES = 256 << 20
SMALLEST_SIZE = RESERVED + 4


def load_vocabulary(path: Path) -> Vocabulary:
    """From a vocabulary file, whatever its name, or from a run, a checkpoint or another folder with one."""
    if path.is_dir():
        found = [path / name for name in FILENAMES if (path / name).is_file()]
        if not found:
            raise UserError(f"{path} holds no vocabulary: none of {', '.join(FILENAMES)} is there")
        path = found[0]
    with os_errors("read the vocabulary", path), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is too large for a vocabulary: the limit is {MAX_FILE_BYTES >> 20} MB")
    try:
        if not data:
            raise ValueError("it is empty")
        if not data.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{"):
            return PieceVocabulary(data)
        return WordVocabulary(data) if "words" in json.loads(data) else TokenizerVocabulary(data)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(f"{path} is not a usable SentencePiece model, tokenizer.json or words.json: {error}") from error


def learn_vocabulary(texts: Iterable[str], kind: VocabKind, size: int) -> Vocabulary:
    """`size` is an upper bound: a small corpus gives a smaller vocabulary."""
    if size < SMALLEST_SIZE:
        raise UserError(
            f"a vocabulary size of {size} is too small: it must be at least {SMALLEST_SIZE}, "
            f"because {RESERVED} entries go to the control tokens and the bytes that keep it lossless"
        )
    return WordVocabulary.learn(texts, size) if kind == "words" else PieceVocabulary.learn(texts, size, kind)
