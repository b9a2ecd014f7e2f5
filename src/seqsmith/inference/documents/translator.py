"""What a format needs from a model: its segments translated, and the language that they are translated into."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import regex

from seqsmith.inference.documents.segments import ForModel, Segment, has_words
from seqsmith.text.languages import completed, match, parse
from seqsmith.utils import UserError, log
from seqsmith.utils.console import progress_bar

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel

BATCH = 512  # texts between updates of the progress bar
_REMEDY = "If the file is a template, take that language out of it."


class Translator:
    """Translates the file at `path` with these decoding settings."""

    def __init__(self, model: "TrainedModel", path: Path, decoding: dict[str, Any]) -> None:
        self.path, self._model, self._decoding = path, model, dict(decoding)
        self.translated = 0

    def target_language(self, declared: str | None = None, source: str | None = None) -> str | None:
        """Return the tag, such as de or pt-BR, of the language that is written, if it is known. Call this first.

        The language that the file has `declared` stands in for --to, and its `source` language for --from. For a model
        that does not know its languages, --to only labels the file.
        """
        known, asked = self._model.task.languages.targets, self._decoding.get("to")
        if source and not self._decoding.get("from_") and len(sources := self._model.task.languages.sources) > 1:
            self._decoding["from_"] = match(source, sources)
        if declared and asked and parse(declared).code != parse(asked).code:
            raise UserError(f"{self.path} says that it is translated into {declared}, and --to is {asked}. {_REMEDY}")
        if not known:
            self._decoding.pop("to", None)
        elif declared and not asked:
            if not (found := match(declared, known) or match(parse(declared).code, known)):
                raise UserError(
                    f"{self.path} says that it is translated into {declared}, which this model lacks. {_REMEDY}"
                )
            self._decoding["to"] = found
        code = asked or self._model.settings.decoding.to or (known[0] if len(known) == 1 else None)
        if declared or not code:
            return declared
        short, script, region = parse(code)
        return "-".join(filter(None, (short, None if script == completed(short).script else script, region)))

    def lines(self, texts: Sequence[str]) -> list[str]:
        return self._model.translate(texts, **self._decoding)

    def _with_progress(self, texts: Sequence[str]) -> Iterator[str]:
        with progress_bar(len(texts)) as show:
            for done in range(0, len(texts), BATCH):
                show(done, "texts")
                yield from self.lines(texts[done : done + BATCH])

    def segments(
        self,
        segments: Sequence[Segment],
        soft: regex.Pattern | None = None,
        is_valid: Callable[[int, Segment], bool] = lambda number, translation: True,
    ) -> list[Segment | None]:
        """Return each segment's translation, or None where it would damage the document. One without words is copied.

        `soft` is that of `ForModel`. `is_valid` is the format's own check, and gets the segment's number too.
        """
        prepared = {number: ForModel(one, soft) for number, one in enumerate(segments) if has_words(one)}
        texts = list(dict.fromkeys(one.text for one in prepared.values()))
        translations = dict(zip(texts, self._with_progress(texts), strict=True))
        results: list[Segment | None] = list(segments)
        for number, one in prepared.items():
            restored = one.restored(translations[one.text])
            results[number] = restored if restored and is_valid(number, restored) else None
        failed = [one.text for number, one in prepared.items() if results[number] is None]
        if failed:
            log.warning(
                f"{len(failed)} text(s) stay untranslated, because the model's output was empty or had the wrong tags "
                f"or placeholders, such as {failed[0][:60]!r}"
            )
        self.translated += len(prepared) - len(failed)
        return results
