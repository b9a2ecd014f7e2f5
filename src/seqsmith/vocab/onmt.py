"""OpenNMT tokenisation: BPE codes and options for pyonmttok, with an Eole vocabulary.

The three are kept in one JSON file, so that a checkpoint cannot lose one of them.
"""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from seqsmith.errors import UserError
from seqsmith.settings.schema import OnmtSettings
from seqsmith.text.lines import read_lines
from seqsmith.vocab.base import Vocabulary

_SPECIALS = ("<unk>", "<blank>", "<s>", "</s>")
_CASE_MARKS = ("｟mrk_case_modifier_C｠", "｟mrk_begin_case_region_U｠", "｟mrk_end_case_region_U｠")
_FILLER = "averyunlikelytoken"
_ENTRY = re.compile(r"(\S+)(\s+\d+)?")
# pyonmttok deletes these, which would join the words around them.
_BREAKS = str.maketrans("\t\n\r", "   ")


def _library() -> Any:
    try:
        import pyonmttok
    except ImportError:
        raise UserError("OpenNMT tokenisation needs pyonmttok: install seqsmith with its extra [onmt]") from None
    return pyonmttok


def _options(settings: OnmtSettings) -> dict[str, Any]:
    switches = dict.fromkeys(OnmtSettings.model_fields.keys() - {"codes"}, True)
    options = switches | {"mode": "aggressive"} | settings.model_dump(exclude={"codes"}, exclude_none=True)
    return dict(sorted(options.items()))


def _tokenizer(options: dict[str, Any], codes: str | None = None) -> Any:
    OnmtSettings(**options)  # a downloaded model's options must not be able to name files
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "codes")
        path.write_bytes((codes or "").encode())
        try:
            return _library().Tokenizer(**options, bpe_model_path=str(path) if codes else None)
        except ValueError as error:
            raise UserError(f"the --onmt settings do not go together: {error}") from None


class OnmtVocabulary(Vocabulary):
    filename = "onmt.json"

    def __init__(self, data: bytes) -> None:
        self.data = data
        content = json.loads(data)
        self.codes: str = content["codes"]
        self._tokens: list[str] = content["tokens"]
        self._tokenizer = _tokenizer(content["options"], self.codes)
        self.size, self.unk, self.bos, self.eos = len(self._tokens), 0, 2, 3
        fillers = (token for token, piece in enumerate(self._tokens) if piece.startswith(_FILLER))
        self.controls = frozenset([*range(len(_SPECIALS)), *fillers])
        self._ids = {piece: token for token, piece in enumerate(self._tokens) if token not in self.controls}

    @classmethod
    def _assemble(cls, options: dict[str, Any], codes: str, entries: list[str], size: int | None) -> Self:
        """Eole's order of ids: the specials, case marks that the list lacks, the list, then filler."""
        marks = [mark for mark in _CASE_MARKS if options["case_markup"] and mark not in entries]
        tokens = list(dict.fromkeys([*_SPECIALS, *marks, *entries]))[:size]
        tokens += [f"{_FILLER}{number}" for number in range(-len(tokens) % 8)]
        content = {"options": options, "codes": codes, "tokens": tokens}
        return cls(json.dumps(content, ensure_ascii=False, indent=0).encode())

    @classmethod
    def from_files(cls, vocabulary: Path, settings: OnmtSettings, size: int | None) -> Self:
        assert settings.codes
        merges = [line.strip() for line in read_lines(settings.codes) if line.strip()]
        if not merges or any(len(merge.split(" ")) != 2 for merge in merges[1:]):
            raise UserError(f"{settings.codes} does not hold BPE codes, which are two symbols a line")
        entries = []
        for number, line in enumerate(read_lines(vocabulary), 1):
            if entry := _ENTRY.fullmatch(line.strip()):
                entries.append(entry[1])
            elif line.strip():
                raise UserError(f"{vocabulary}, line {number}: expected a token, and perhaps a tab and its count")
        if not entries:
            raise UserError(f"{vocabulary} holds no tokens")
        return cls._assemble(_options(settings), "".join(f"{merge}\n" for merge in merges), entries, size)

    @classmethod
    def learn(cls, texts: Iterable[str], size: int, settings: OnmtSettings) -> Self:
        """A symbol may need several entries, with joiners and without, so fewer merges are tried until all fit."""
        options, texts = _options(settings), [text.translate(_BREAKS) for text in texts]
        learner = _library().BPELearner(tokenizer=_tokenizer(options), symbols=size)
        for text in texts or ["a"]:
            learner.ingest(text)
        with tempfile.TemporaryDirectory() as folder:
            try:
                learner.learn(f"{folder}/codes")
            except RuntimeError as error:
                raise UserError(f"BPE codes cannot be learnt from this text: {error}") from None
            header, *merges = Path(folder, "codes").read_bytes().decode().removesuffix("\n").split("\n")
        size -= size % 8
        while True:
            codes = "".join(f"{line}\n" for line in (header, *merges))
            tokenizer = _tokenizer(options, codes)
            counts = Counter(token for text in texts for token in tokenizer(text))
            excess = len(counts.keys() | _CASE_MARKS) + len(_SPECIALS) - size
            if excess <= 0 or len(merges) <= 1:
                return cls._assemble(options, codes, sorted(counts, key=lambda token: (-counts[token], token)), size)
            del merges[max(1, len(merges) - excess - size // 100) :]

    def eole_list(self) -> str:
        """The vocabulary file from which Eole, and `from_files`, make the same ids."""
        return "".join(f"{piece}\n" for piece in self._ids)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        batch, _ = self._tokenizer.tokenize_batch([text.translate(_BREAKS) for text in texts], training=False)
        return [[self._ids.get(piece, 0) for piece in pieces] for pieces in batch]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        hidden = self.controls - {self.unk}
        pieces = ([self._tokens[token] for token in tokens if token not in hidden] for tokens in sequences)
        return [self._tokenizer.detokenize(line) for line in pieces]

    def piece(self, token: int) -> str:
        return self._tokens[token]
