"""Decides whether a command is the same run again, and with which settings it goes on."""

from seqsmith.checkpoint import Checkpoint
from seqsmith.config import Flat, Role, Settings, build, everything, flag, given, updated
from seqsmith.config.defaults import ENDLESS, CorpusFacts, updates_in
from seqsmith.config.values import FIELDS, names_with
from seqsmith.convert.locate import open_vocabulary
from seqsmith.tasks import resolve, with_task_defaults
from seqsmith.training.state import TrainingState
from seqsmith.utils import UserError
from seqsmith.vocab import given_vocabulary

# What these name is compared by its contents, so the files may move.
_DATA = {"train", "corpora", "valid", "encoding", "previous.train", "previous.valid"}


def another_run(checkpoint: Checkpoint, differences: list[str]) -> UserError:
    return UserError(
        f"{checkpoint.path.parent.parent} holds another run: {'; '.join(differences)}. "
        "Nothing was changed. Give another --out, or repeat that run's settings to resume it."
    )


def resumed_settings(request: Settings, checkpoint: Checkpoint) -> Settings:
    """Return the run's settings under the request's. What was chosen for it stays, whatever the defaults are now."""
    settings = checkpoint.settings_in(request.out)
    stored, wanted, free = everything(settings), given(request), names_with(Role.FREE | Role.CONTENTS)
    if settings.origin and settings.origin.is_absolute() and not settings.origin.exists():
        free.add("origin")  # It has been moved.
    found = [
        f"its {flag(name)} is {stored.get(name, 'not set')}, not {value}"
        for name, value in wanted.items()
        if name not in free and value != stored.get(name, FIELDS[name].default)
    ]
    if request.train or request.corpora:  # This is the whole command, and not --out alone.
        fallback, exempt = everything(with_task_defaults(request)), wanted.keys() | names_with(Role.FREE) | _DATA
        found += [
            f"it was started with {flag(name)} {stored[name]}, which this command leaves out"
            for name in checkpoint.state["requested"]
            if name not in exempt and stored.get(name) != fallback.get(name)
        ]
        stored = {name: value for name, value in stored.items() if name not in _DATA}
        if request.valid and "validation.held_out" in stored:
            found.append("it validates on held-out examples, not on --valid")
        rates = [
            {n: one.subword_sampling for n, one in enumerate(side.corpora) if one.subword_sampling is not None}
            for side in (request, settings)
        ]
        if rates[0] != rates[1]:
            found.append("its corpora have other rates of subword sampling")
    if path := request.vocab.path:
        comparable = path.exists() and not (settings.add_tokens or settings.terms)
        if not settings.vocab.path or (
            comparable and given_vocabulary(request, open_vocabulary).data != checkpoint.vocab.data
        ):
            found.append(f"its vocabulary is not {path}")
    if found:
        raise another_run(checkpoint, found)
    return over_stored(stored, request)


def over_stored(stored: Flat, request: Settings) -> Settings:
    """Apply the request over a run's stored settings. A command that only the folder names is never run."""
    if (script := stored.get("validation.script")) and not request.validation.script:
        raise UserError(
            f"{request.out} validates with the command {script!r}. A folder may come from anywhere, "
            "so its command is run only if you give it again with --validation.script."
        )
    return build(stored | given(request))


def with_new_length(
    settings: Settings,
    request: Settings,
    chosen: Flat,
    state: TrainingState,
    corpus: CorpusFacts,
    checkpoint: Checkpoint,
) -> Settings:
    """Apply the length that the request or a callback has `chosen`, and choose again the defaults that follow it."""

    def defaults_for(names: set[str], settings: Settings) -> Flat:
        origin = build({"task": settings.task} | state.origin) if settings.origin else None
        fresh = given(resolve(updated(settings, dict.fromkeys(names)), corpus, state.speed, origin, state.weight_scale))
        return {name: fresh.get(name) for name in names}

    if request.epochs:
        limit = chosen.get("steps") or request.steps or ENDLESS
        chosen["steps"] = min(limit, updates_in(request.epochs, given(settings), corpus))
    elif request.steps:
        chosen["epochs"] = None
    elif (request.train or request.corpora) and {"steps", "epochs"}.intersection(state.requested):
        # The whole command, without the length that it began with, asks for the usual length.
        usual = defaults_for({"steps", "epochs"}, settings)
        chosen |= usual if usual["steps"] > settings.steps else {}
    settings, earlier = updated(settings, chosen), checkpoint.settings.steps
    if settings.steps < state.step:
        raise UserError(f"{request.out} has already made {state.step} updates, more than --steps {settings.steps}")
    if settings.steps in (earlier, state.step):
        return settings
    if settings.steps > (state.most_steps or settings.steps):
        raise UserError(
            f"{request.out} copied only enough of the old data for {state.most_steps} updates, and replaying it more "
            "often would make the model forget the rest. Give another --out."
        )
    if settings.steps > earlier:  # Asking for more also overrides an early stop.
        state.stalled = 0
    state.requested += sorted(given(request).keys() & {"steps", *names_with(Role.BY_LENGTH)} - set(state.requested))
    derived = names_with(Role.BY_LENGTH) - {*state.requested, *chosen}
    # A schedule that is the old model's own stays. So does the rate, if it is not known what it followed from.
    if settings.keep_schedule or "schedule" in settings.reset or (settings.origin and not state.origin):
        derived -= {"schedule.warmup", "optimizer.lr", "optimizer.weight_decay"}
    return updated(settings, defaults_for(derived, settings))
