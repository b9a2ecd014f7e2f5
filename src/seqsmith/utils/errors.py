"""The ways in which a command ends early without a bug being to blame."""


class UserError(Exception):
    """Something that the user can put right. The message says what, and is shown without a traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class Diverged(UserError):
    """The weights have become useless, and so must not be saved."""

    def __str__(self) -> str:
        return (
            f"training has diverged: {self.args[0]}. Earlier checkpoints are kept. "
            "Start a run with a lower --optimizer.lr or a longer --schedule.warmup."
        )
