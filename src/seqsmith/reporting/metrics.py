"""metrics.jsonl and TensorBoard. Both are rewound to the checkpoint when a run resumes."""

import json
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from seqsmith.training.state import TrainingState
from seqsmith.utils.files import append_json_lines, os_errors, read_json_lines, sync, write_atomic

Figures = dict[str, Any]  # a line of metrics.jsonl


class Metrics:
    def __init__(self, run: Path, state: TrainingState) -> None:
        self._lines = run / "metrics.jsonl"
        self._events = run / "tensorboard" / "events.out.tfevents.0.seqsmith"
        reached = {"train": state.step, "valid": state.validated}
        records = read_json_lines(self._lines)
        self.history = records = [
            one for one in records if one["step"] <= reached.get(one.get("kind"), -1) and "time" in one
        ]
        write_atomic(self._lines, "".join(json.dumps(record) + "\n" for record in records))
        with os_errors("write", self._events):
            self._events.parent.mkdir(exist_ok=True)
            for old in self._events.parent.glob("events.out.tfevents.*.seqsmith"):
                old.unlink()
        # A new name, because a TensorBoard that is already running only looks at what is appended.
        self._events = self._events.with_name(f"events.out.tfevents.{time.time_ns()}.seqsmith")
        self._append_events([Event(file_version="brain.Event:2"), *map(self._event, records)])

    @staticmethod
    def _event(record: Figures) -> Any:
        values = [
            Summary.Value(tag=f"{record.get('set', record['kind'])}/{name}", simple_value=value)
            for name, value in record.items()
            if isinstance(value, int | float) and name not in ("step", "time")
        ]
        return Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))

    def _append_events(self, events: list[Any]) -> None:
        with os_errors("write", self._events), self._events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def record(self, kind: str, step: int, values: Figures) -> Figures:
        record = {"kind": kind, "step": step, **values, "time": round(time.time(), 3)}
        append_json_lines(self._lines, [record])
        self._append_events([self._event(record)])
        self.history.append(record)
        return record

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut leaves no gap in the records that lead up to it."""
        with os_errors("write", self._lines):
            sync(self._lines)
