"""Loading and learning vocabularies, which have one interface whatever their format."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from seqsmith.config import Settings
from seqsmith.config.schema import OnmtSettings, VocabKind
from seqsmith.utils import UserError
from seqsmith.utils.files import link_target, read_small
from seqsmith.vocab.base import RESERVED, Vocabulary
from seqsmith.vocab.bert import from_vocab_txt
from seqsmith.vocab.lists import MarianVocabulary, PlainVocabulary, eole_order
from seqsmith.vocab.onmt import OnmtVocabulary
from seqsmith.vocab.paired import ONE_SIDED, OpusVocabulary, PairedVocabulary, sides_of
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.subword_nmt import SubwordNmtVocabulary
from seqsmith.vocab.tensor2tensor import Tensor2TensorVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary
from seqsmith.vocab.words import WordVocabulary

__all__ = ["FILENAMES", "Vocabulary", "given_vocabulary", "learn_vocabulary", "load_vocabulary"]

FILENAMES = (*ONE_SIDED, PairedVocabulary.filename)
SMALLEST_SIZE = RESERVED + 4

# A format is recognised by how the file starts or by its JSON keys, whatever the file is called.
_STARTS: dict[bytes, type[Vocabulary]] = {
    b"#version": SubwordNmtVocabulary,
    b"'<pad>": Tensor2TensorVocabulary,
    b'"<pad>_': Tensor2TensorVocabulary,
}
_JSON_KEYS: dict[str, type[Vocabulary]] = {
    "words": WordVocabulary,
    "codes": OnmtVocabulary,
    "sides": PairedVocabulary,
    "segmenter": OpusVocabulary,
}


def _parse(path: Path, data: bytes) -> Vocabulary:
    start = data[:4096].lstrip(b"\xef\xbb\xbf \r\n\t")
    if not start:
        raise ValueError("it is empty")
    if path.name == PlainVocabulary.filename:  # a run's own list, whose tokens may look like any other format
        return PlainVocabulary(data)
    if b"\x15" in data[:64] and data.startswith(b"\n"):  # the protobuf tags of a piece's score and of a piece
        return SentencePieceVocabulary(data)
    if b"\r" in data.strip() and b"\n" not in data.strip() and not start.startswith(b'{"'):
        raise ValueError("its lines end in CR alone: save it with LF or CRLF")
    if re.match(rb'{\s*("|$)', start):
        content = json.loads(data)
        if isinstance(content.get("</s>"), int):
            return MarianVocabulary(data)
        return next((kind for key, kind in _JSON_KEYS.items() if key in content), TokenizerVocabulary)(data)
    for prefix, kind in _STARTS.items():
        if start.startswith(prefix):
            return kind(data)
    if re.search(rb"^\[(UNK|CLS|SEP|MASK)\][ \t\r]*$", data, re.MULTILINE):
        return TokenizerVocabulary(from_vocab_txt(path).to_str().encode())
    marian = re.search(rb"</s>['\"]?: +\d+[ \t\r]*(#.*)?$", data, re.MULTILINE)
    return MarianVocabulary(data) if marian else PlainVocabulary(data)


def load_vocabulary(path: Path) -> Vocabulary:
    """Load a vocabulary from its file, or from a run, a checkpoint or another folder that holds one."""
    if path.is_file():
        path = link_target(path) or path
    if path.is_dir():
        found = [path / name for name in (*FILENAMES, "vocab.txt") if (path / name).is_file()]
        # A run's folder may hold the user's own vocabularies too. The run's is the one that its checkpoints have.
        found.sort(key=lambda file: not any(path.glob(f"checkpoints/step-*/{file.name}")))
        if not found:
            raise UserError(f"{path} holds no vocabulary, such as vocab.model, tokenizer.json or vocab.txt")
        path = found[0]
    data = read_small(path, "a vocabulary", megabytes=256)
    try:
        return _parse(path, data)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(
            f"{path} is not a usable vocabulary ({error}). It may be a SentencePiece model, or in UTF-8 a "
            "tokenizer.json, a BERT vocab.txt, BPE codes, or a list from Marian, Eole or Tensor2Tensor."
        ) from error


def is_marian_list(vocab: Vocabulary) -> bool:
    """Return whether this is one of Marian's lists of tokens. Unlike Eole's, they have no BOS."""
    return isinstance(vocab, MarianVocabulary) or (isinstance(vocab, PlainVocabulary) and vocab.bos == vocab.eos)


def cut_marian_list(vocab: Vocabulary, size: int) -> Vocabulary:
    """Keep the first entries of one of Marian's lists, as its dim-vocabs does. Other vocabularies are left whole."""
    return MarianVocabulary.of(vocab.pieces[:size]) if is_marian_list(vocab) and 1 < size < vocab.size else vocab


def _given(path: Path, size: int | None, onmt: OnmtSettings, load: Callable[[Path], Vocabulary]) -> Vocabulary:
    if onmt.codes or onmt.mode:
        return OnmtVocabulary.from_files(path, onmt, size)
    vocab = load(path)
    if not size:
        return vocab
    if is_marian_list(vocab):
        return cut_marian_list(vocab, size)
    if isinstance(vocab, PlainVocabulary):
        return PlainVocabulary.of(eole_order(vocab.pieces, size))
    raise UserError("--vocab.size would have no effect, because the vocabulary is given by --vocab.path")


def given_vocabulary(settings: Settings, load: Callable[[Path], Vocabulary] = load_vocabulary) -> Vocabulary:
    """Load the vocabulary, or the two, that the settings name. A list is cut to vocab.size, as in Eole and Marian."""
    chosen = settings.vocab
    assert chosen.path
    target = _given(chosen.path, chosen.size, settings.onmt, load)
    if not chosen.source_path:
        return target
    source = _given(chosen.source_path, chosen.source_size or chosen.size, settings.onmt.of_source(), load)
    return PairedVocabulary.of(source.source, sides_of(target)[1])


def learn_vocabulary(texts: Iterable[str], kind: VocabKind, size: int, onmt: OnmtSettings | None = None) -> Vocabulary:
    """Learn a vocabulary of at most `size` entries. A small corpus gives fewer."""
    if size < SMALLEST_SIZE:
        raise UserError(
            f"a vocabulary size of {size} is too small: it must be at least {SMALLEST_SIZE}, "
            f"because {RESERVED} entries go to the control tokens and the bytes that keep it lossless"
        )
    if kind == "onmt":
        return OnmtVocabulary.learn(texts, size, onmt or OnmtSettings())
    return WordVocabulary.learn(texts, size) if kind == "words" else SentencePieceVocabulary.learn(texts, size, kind)
