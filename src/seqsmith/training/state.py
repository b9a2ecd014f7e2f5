"""All that a run carries from one update to the next, apart from tensors. Checkpoints hold it as JSON."""

from dataclasses import dataclass, field
from typing import Any

from seqsmith.config.defaults import Speed


@dataclass
class TrainingState:
    fingerprint: dict[str, str]  # digests of the data that `cursor` points into
    requested: list[str]  # the settings that the user gave, as opposed to those chosen for them
    cursor: list[int]  # how many examples have been drawn from each stream
    # The token stores by name, and how they were mixed, for a later run to replay.
    stores: list[str] = field(default_factory=list)
    streams: list[Any] = field(default_factory=list)
    parts: list[Any] = field(default_factory=list)  # how many of their examples have which languages
    before: dict[str, Any] = field(default_factory=dict)  # the scores of the model that this run continues
    # Of the model that this run continues: the settings that this run's defaults depend on.
    origin: dict[str, Any] = field(default_factory=dict)
    weight_scale: float = 0.0  # the typical size of that model's weights, which a default rate follows
    # With LoRA: the `sha256` of the frozen weights, and whether they are those of a `published` model.
    base: dict[str, Any] = field(default_factory=dict)
    most_steps: int | None = None  # the most updates that a partial copy of the old data suffices for
    data_version: int = 1  # the format version that the run began with, by whose rules its corpus is read
    speed: Speed = "slow"  # the class of the device that the run began on, which its defaults follow
    interim: bool = False  # whether only the clock or a signal called for this checkpoint
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    micro_batch_tokens: int = 0  # which is lowered after running out of memory
    averaged: int = 0  # updates that the moving average has followed

    loss_scale: float = 1.0
    healthy_streak: int = 0
    skipped_streak: int = 0
    skipped: int = 0
    worst_loss: float = 0.0  # the highest normal loss: the first update's, or that of a uniform guess
    excess_loss: float = 0.0  # how far the latest updates have been above that, summed, in multiples of it

    # Since the last record of the training loss.
    interval_loss: float = 0.0
    interval_labels: int = 0
    # Of the last healthy update.
    last_labels: int = 0
    grad_norm: float = 0.0

    validated: int = 0  # the last step that was validated
    best_step: int | None = None
    best_score: list[float] | None = None
    stalled: int = 0  # validations since the best
