"""Whether a command is the same run again, and with which settings it goes on."""

from seqsmith.checkpoint import Checkpoint
from seqsmith.config import Flat, Settings, build, everything, flag, given
from seqsmith.config.tasks import with_task_defaults
from seqsmith.convert.locate import open_vocabulary
from seqsmith.utils import UserError
from seqsmith.vocab import given_vocabulary

# These say how long, where and how visibly a run goes on, and not what it is.
MAY_CHANGE = frozenset(
    {"out", "cache", "steps", "device", "precision", "micro_batch_tokens", "keep_checkpoints"}
    | {"log_every", "valid_every", "save_every", "validation.patience", "validation.script"}
    | {"epochs", "processes", "parallel", "memory", "recompute", "compile", "schedule.end", "strict"}
)
# These are compared by what the files hold, so files may move.
_DATA = frozenset({"train", "corpora", "valid", "encoding", "previous.train", "previous.valid"})


def refusal(checkpoint: Checkpoint, differences: list[str]) -> UserError:
    return UserError(
        f"{checkpoint.path.parent.parent} holds another run: {'; '.join(differences)}. "
        "Nothing was changed. Give another --out, or repeat that run's settings to resume it."
    )


def resumed_settings(request: Settings, checkpoint: Checkpoint) -> Settings:
    """What was chosen for the run stays as it was chosen, whatever the defaults have become."""
    settings = checkpoint.settings_in(request.out)
    stored, wanted = everything(settings), given(request)
    free = MAY_CHANGE | _DATA | {"vocab.path", "vocab.source_path", "terms", "onmt.codes", "noise.dictionary"}
    if settings.origin and not settings.origin.exists() and settings.origin.is_absolute():
        free |= {"origin"}  # it has been moved
    differences = [
        f"its {flag(name)} is {stored.get(name, 'not set')}, not {value}"
        for name, value in wanted.items()
        if name not in free and value != stored.get(name)
    ]
    if request.train or request.corpora:  # a whole command, as opposed to --out alone
        fallback = everything(with_task_defaults(request))
        differences += [
            f"it was started with {flag(name)} {stored[name]}, which this command leaves out"
            for name in checkpoint.state["requested"]
            if name not in wanted.keys() | MAY_CHANGE | _DATA and stored.get(name) != fallback.get(name)
        ]
        stored = {name: value for name, value in stored.items() if name not in _DATA}
        if request.valid and "validation.held_out" in stored:
            differences.append("it validates on held-out examples, not on --valid")
    path = request.vocab.path
    comparable = path and path.exists() and not (checkpoint.settings.add_tokens or checkpoint.settings.terms)
    if path and (
        "vocab.path" not in stored
        or (comparable and given_vocabulary(request, open_vocabulary).data != checkpoint.vocab.data)
    ):
        differences.append(f"its vocabulary is not {path}")
    if differences:
        raise refusal(checkpoint, differences)
    return over_stored(stored, request)


def over_stored(stored: Flat, request: Settings) -> Settings:
    if (script := stored.get("validation.script")) and not request.validation.script:
        raise UserError(
            f"{request.out} validates with the command {script!r}. A folder may come from anywhere, "
            "so its command is run only if you give it again with --validation.script."
        )
    return build(stored | given(request))
