"""One interface over every tokenizer: loading one, and learning one."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from seqsmith.errors import UserError
from seqsmith.files import read_small
from seqsmith.settings.schema import OnmtSettings, Settings, VocabKind
from seqsmith.vocab.base import RESERVED, Vocabulary
from seqsmith.vocab.bert import from_vocab_txt
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.pieces import PieceVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary
from seqsmith.vocab.words import WordVocabulary

__all__ = ["FILENAMES", "Vocabulary", "given_vocabulary", "learn_vocabulary", "load_vocabulary"]

FILENAMES = tuple(kind.filename for kind in (PieceVocabulary, TokenizerVocabulary, WordVocabulary, OnmtVocabulary))
SMALLEST_SIZE = RESERVED + 4


def load_vocabulary(path: Path) -> Vocabulary:
    """From a vocabulary file, whatever its name, or from a run, a checkpoint or another folder with one."""
    if path.is_dir():
        found = [path / name for name in (*FILENAMES, "vocab.txt") if (path / name).is_file()]
        if not found:
            raise UserError(f"{path} holds no vocabulary: none of {', '.join(FILENAMES)} or vocab.txt is there")
        path = found[0]
    data = read_small(path, "a vocabulary", megabytes=256)
    try:
        if not data:
            raise ValueError("it is empty")
        if re.search(rb"^\[(UNK|CLS|SEP|MASK)\][ \t\r]*$", data, re.MULTILINE):
            return TokenizerVocabulary(from_vocab_txt(path))
        if not data.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{"):
            return PieceVocabulary(data)
        keys = json.loads(data)
        return (WordVocabulary if "words" in keys else OnmtVocabulary if "codes" in keys else TokenizerVocabulary)(data)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(
            f"{path} is not a usable SentencePiece model, tokenizer.json, BERT vocab.txt or vocabulary of ours "
            f"({error}). An Eole vocabulary needs its --onmt.codes."
        ) from error


def given_vocabulary(settings: Settings) -> Vocabulary:
    assert settings.vocab.path
    if settings.onmt.codes:
        return OnmtVocabulary.from_files(settings.vocab.path, settings.onmt, settings.vocab.size)
    return load_vocabulary(settings.vocab.path)


def learn_vocabulary(texts: Iterable[str], kind: VocabKind, size: int, onmt: OnmtSettings | None = None) -> Vocabulary:
    """`size` is an upper bound: a small corpus gives a smaller vocabulary."""
    if size < SMALLEST_SIZE:
        raise UserError(
            f"a vocabulary size of {size} is too small: it must be at least {SMALLEST_SIZE}, "
            f"because {RESERVED} entries go to the control tokens and the bytes that keep it lossless"
        )
    if kind == "onmt":
        return OnmtVocabulary.learn(texts, size, onmt or OnmtSettings())
    return WordVocabulary.learn(texts, size) if kind == "words" else PieceVocabulary.learn(texts, size, kind)
