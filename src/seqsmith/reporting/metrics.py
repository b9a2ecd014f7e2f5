"""metrics.jsonl and TensorBoard. Both are rewound to the checkpoint when a run resumes."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from seqsmith.utils.files import append_json_lines, os_errors, read_json_lines, sync, write_atomic

Figures = dict[str, Any]  # a line of metrics.jsonl


def scalars(record: Figures) -> dict[str, float]:
    """Return the numbers of a record, under names such as `train/loss` and `valid/bleu`."""
    numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
    group = record.get("set", record["kind"])
    return {f"{group}/{name}": value for name, value in numbers.items() if name not in ("step", "time")}


class MetricsLog:
    def __init__(self, run: Path, step: int, validated: int) -> None:
        """Drop the training records after `step`, and the validation records after `validated`."""
        self._lines, self._board = run / "metrics.jsonl", run / "tensorboard"
        reached, records = {"train": step, "valid": validated}, read_json_lines(self._lines)
        self.history = [one for one in records if one["step"] <= reached.get(one.get("kind"), -1) and "time" in one]
        write_atomic(self._lines, "".join(json.dumps(record) + "\n" for record in self.history))
        with os_errors("write", self._board):
            # The events go to a new file, because a TensorBoard that is running only reads what is appended.
            earlier = list(self._board.glob("events.out.tfevents.*.seqsmith"))
            self._writer = SummaryWriter(str(self._board), filename_suffix=f".{time.time_ns()}.seqsmith")
            for file in earlier:
                with suppress(PermissionError):  # Windows does not delete a file that TensorBoard has open.
                    file.unlink()
        self._plot(self.history)

    def _plot(self, records: list[Figures]) -> None:
        with os_errors("write", self._board):
            for record in records:
                for name, value in scalars(record).items():
                    self._writer.add_scalar(name, value, record["step"], record["time"])
            self._writer.flush()

    def record(self, kind: str, step: int, values: Figures) -> Figures:
        record = {"kind": kind, "step": step, **values, "time": round(time.time(), 3)}
        append_json_lines(self._lines, [record])
        self._plot([record])
        self.history.append(record)
        return record

    def sync(self) -> None:
        """Put the records on disk before a checkpoint, so that a power cut leaves no gap before it."""
        with os_errors("write", self._lines):
            sync(self._lines)

    def close(self) -> None:
        with suppress(OSError):
            self._writer.close()
