"""OpenNMT tokenisation: BPE codes and options for pyonmttok, with an Eole vocabulary.

The three are kept in one JSON file, so that a checkpoint cannot lose one of them.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from seqsmith.config.schema import OnmtSettings
from seqsmith.utils import UserError
from seqsmith.utils.errors import import_optional
from seqsmith.utils.files import read_small
from seqsmith.utils.lines import read_lines
from seqsmith.vocab.lists import EOLE_SPECIALS, ListVocabulary, by_frequency, eole_order, read_entries
from seqsmith.vocab.subword_nmt import WORD_END, read_merges

CASE_MARKS = ("｟mrk_case_modifier_C｠", "｟mrk_begin_case_region_U｠", "｟mrk_end_case_region_U｠")
# pyonmttok deletes tabs and line breaks, which would join the words around them, so they are made spaces first.
_BREAKS = str.maketrans("\t\n\r", "   ")


def _library() -> Any:
    return import_optional("pyonmttok", "OpenNMT tokenisation needs pyonmttok: install seqsmith with its extra [onmt]")


def _options(settings: OnmtSettings) -> dict[str, Any]:
    # A switch that is off by default is left out while it is off, so that older vocabularies keep their bytes.
    fields = OnmtSettings.model_fields
    names = [name for name in OnmtSettings.switches() if fields[name].default or getattr(settings, name)]
    options = settings.model_dump(include=set(names)) | {"mode": settings.mode or "aggressive"}
    return dict(sorted(options.items()))


def _tokenizer(options: dict[str, Any], codes: str | None = None, listed: Sequence[str] = ()) -> Any:
    OnmtSettings(**options)  # rejects unknown options, with which a downloaded model could name files to read
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "codes")
        path.write_bytes((codes or "").encode())
        try:
            return _library().Tokenizer(
                **options, bpe_model_path=str(path) if codes else None, vocabulary=listed or None
            )
        except ValueError as error:
            raise UserError(f"the --onmt settings do not go together: {error}") from None


def _read_codes(path: Path) -> str:
    """Read BPE codes from a file of codes, or from the JSON file that `vocab train` writes."""
    learning = f"`seqsmith vocab train --kind onmt --train FILE --out {path}` learns them"
    if not path.exists():
        raise UserError(f"the BPE codes {path} do not exist: {learning}")
    text = "".join(f"{line.strip()}\n" for line in read_lines(path) if line.strip())
    try:
        codes = json.loads(path.read_bytes())["codes"] if text.startswith("{\n") else text
        read_merges(codes)
    except (ValueError, KeyError, AttributeError):
        raise UserError(f"{path} does not hold BPE codes, which are two symbols a line: {learning}") from None
    return codes


class OnmtVocabulary(ListVocabulary):
    filename = "onmt.json"
    presegmented = False

    def __init__(self, data: bytes) -> None:
        self.data, self._content = data, json.loads(data)
        self.codes: str = self._content["codes"]
        self._set_tokens(self._content["tokens"], EOLE_SPECIALS, bos="<s>")
        # After growth, a merge can give a token whose form with a joiner is not listed. The tokenizer splits it again.
        listed = list(self._text_ids) if self._content.get("restricted") else []
        self._tokenizer = _tokenizer(self._content["options"], self.codes, listed)

    @classmethod
    def _of(cls, content: dict[str, Any]) -> Self:
        return cls(json.dumps(content, ensure_ascii=False, indent=0).encode())

    @classmethod
    def _assemble(cls, options: dict[str, Any], codes: str, entries: list[str], size: int | None) -> Self:
        marks = [mark for mark in CASE_MARKS if options["case_markup"] and mark not in entries]
        return cls._of({"options": options, "codes": codes, "tokens": eole_order([*marks, *entries], size)})

    @classmethod
    def from_files(cls, vocabulary: Path | None, settings: OnmtSettings, size: int | None) -> Self:
        """Build it from Eole's files. Without `vocabulary`, the result is only good for segmenting."""
        codes = _read_codes(settings.codes) if settings.codes else ""
        try:
            entries = read_entries(read_small(vocabulary, "a vocabulary", megabytes=256)) if vocabulary else []
        except ValueError as error:
            raise UserError(f"{vocabulary}, {error}") from None
        return cls._assemble(_options(settings), codes, entries, size)

    def with_tokens(self, tokens: list[str]) -> Self:
        return self._of(self._content | {"tokens": [*self.pieces, *tokens]})

    def with_codes(self, codes: str, restricted: bool) -> Self:
        return self._of(self._content | {"codes": codes, "restricted": restricted})

    @classmethod
    def learn(cls, texts: Iterable[str], size: int, settings: OnmtSettings) -> Self:
        """Learn BPE codes and their list, dropping merges until it fits: a symbol needs an entry per form of joiner."""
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
            excess = len(counts.keys() | CASE_MARKS) + len(EOLE_SPECIALS) - size
            if excess <= 0 or len(merges) <= 1:
                return cls._assemble(options, codes, by_frequency(counts), size)
            del merges[max(1, len(merges) - excess - size // 100) :]

    def eole_list(self) -> str:
        """Return the text of a vocabulary file from which Eole, and `from_files`, make the same ids."""
        return "".join(f"{piece}\n" for piece in self.pieces[len(EOLE_SPECIALS) : max(self._text_ids.values()) + 1])

    def segment(self, texts: Sequence[str]) -> list[list[str]]:
        return self._tokenizer.tokenize_batch([text.translate(_BREAKS) for text in texts], training=False)[0]

    def symbols(self, text: str) -> list[list[str]]:
        """Return each word's symbols, in the notation of the BPE codes."""
        words: list[list[str]] = []
        trailing = _library().TokenType.TRAILING_SUBWORD
        for token in self._tokenizer.tokenize(text.translate(_BREAKS), as_token_objects=True, training=False):
            if not token.is_placeholder():
                if token.type != trailing:
                    words.append([])
                words[-1].append(token.surface)
        return [[*word[:-1], word[-1] + WORD_END] for word in words]

    def _joined(self, pieces: list[str]) -> str:
        return self._tokenizer.detokenize(pieces)

    def spell(self, piece: str) -> list[int]:
        return self.encode([piece.strip("￭")])[0]
