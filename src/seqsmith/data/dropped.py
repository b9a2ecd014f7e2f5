"""The list of every record that was dropped or mended, as JSON Lines, with its file, its line and the reason."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqsmith.data.readers.paths import FileGroup
from seqsmith.data.tally import NOISE, SWAPPED
from seqsmith.utils.sequences import Texts

DROPPED = "dropped.jsonl"
_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 200  # for each kind of noise, in the audit
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def short_names(groups: Sequence[FileGroup]) -> dict[FileGroup, str]:
    """Name each group by its first file, from the folder that all of them share, so that a corpus may be moved."""
    with suppress(ValueError):  # On Windows, files on different drives share no folder.
        common = os.path.commonpath([files[0].parent for files in groups])
        return {files: files[0].relative_to(common).as_posix() for files in groups}
    return {files: files[0].as_posix() for files in groups}


class DroppedList:
    def __init__(self, path: Path, groups: Sequence[FileGroup]) -> None:
        self._path, self._names = path, short_names(groups)
        self.examples: dict[str, list[dict[str, Any]]] = {}
        path.write_bytes(b"")

    def add(self, files: FileGroup, dropped: Iterable[tuple[str, int, Texts]]) -> None:
        rows = []
        for reason, line, texts in dropped:
            if len(texts) == 1 and reason == "empty":  # A blank line of monolingual text is no loss.
                continue
            row = {"file": self._names[files], "line": line, "reason": reason, "mended": reason == SWAPPED}
            sides = dict(zip(("source", "target") if len(texts) == 2 else ("text",), texts, strict=True))
            rows.append(_ENCODER.encode(row | sides) + "\n")
            if reason in NOISE and len(shown := self.examples.setdefault(reason, [])) < _EXAMPLES:
                shown.append(row | {side: text[:_EXAMPLE_CHARACTERS] for side, text in sides.items()})
        with self._path.open("ab") as file:
            file.write("".join(rows).encode())
