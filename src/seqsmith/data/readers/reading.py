"""The choices that decide how a file is read."""

from dataclasses import dataclass
from typing import Literal

from seqsmith.config import Settings
from seqsmith.utils.files import FORMAT_VERSION

# Longer text is handed on in parts, so that no line or document has to fit in memory.
PART_CHARACTERS = 100_000


@dataclass(frozen=True)
class Reading:
    # What to take from each record: its one text, every text that it has, a source and a target, or a source and
    # any number of references. Several targets become several pairs, which have the same line number.
    take: Literal["text", "all", "pair", "references"] = "text"
    encoding: str = "utf-8"
    columns: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()
    quoted: bool | None = None  # None leaves it to the file
    raw: bool = False
    unit: str | None = None
    part: int = PART_CHARACTERS
    version: int = FORMAT_VERSION  # A run that began with an older format version must find the same text.
    prompts: bool = False  # Prompts and answers keep their line breaks, and may be conversations.

    @classmethod
    def of(cls, settings: Settings, version: int = FORMAT_VERSION) -> "Reading":
        from seqsmith.tasks import is_paired, task_of  # It loads NumPy, without which `split` starts sooner.

        return cls(
            "pair" if is_paired(settings) else "text",
            settings.encoding,
            (settings.text_key,) if settings.text_key else tuple(settings.columns),
            tuple(settings.languages),
            settings.quoted if "quoted" in settings.model_fields_set else None,
            settings.raw and version > 1,
            settings.unit,
            task_of(settings).part_characters,
            version,
            is_paired(settings) and task_of(settings).command == "generate",
        )

    @property
    def paired(self) -> bool:
        return self.take in ("pair", "references")
