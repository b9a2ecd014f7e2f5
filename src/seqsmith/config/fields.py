"""How a setting is declared: its roles, its kind of default, and the value types that several settings share."""

import codecs
import os
import re
from enum import Flag
from enum import auto as next_flag
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer
from pydantic.fields import FieldInfo


class Role(Flag):
    """What the rest of the program must know about a setting. Nothing else lists settings by name."""

    # Every setting has exactly one of these four.
    STORE = next_flag()  # It shapes the token store, and so cannot change when a run resumes.
    CONTENTS = next_flag()  # It says where or how a file is read. What is read shapes the store, so it may change.
    FIXED = next_flag()  # It does not shape the store, and cannot change when a run resumes.
    FREE = next_flag()  # It does not shape the store, and may change when a run resumes.

    # A run that continues a model inherits the setting: always, or if it has the same task, optimizer or schedule.
    INHERITED = next_flag()
    WITH_TASK = next_flag()
    WITH_OPTIMIZER = next_flag()
    WITH_SCHEDULE = next_flag()

    ARCHITECTURE = next_flag()  # It says what the weights mean.
    EXPORTED = next_flag()  # An exported model needs it in order to be used as it was trained.
    BY_LENGTH = next_flag()  # Its default follows the length of the run.
    HARDWARE = next_flag()  # When it changes, the size of a micro-batch and compiling are chosen again.
    AUTO = next_flag()  # It is None until the task, the preset, the corpus or the device chooses it.
    OPTIONAL = next_flag()  # It applies only to some runs, and is saved only where it has been set.

    # The tasks that it serves. A setting that names none serves all of them.
    TRANSLATION = next_flag()
    SEQ2SEQ = next_flag()
    LM = next_flag()
    DENOISING = next_flag()
    MLM = next_flag()


NO_ROLE = Role(0)


def setting(default: Any, description: str, role: Role, **limits: Any) -> Any:
    """Declare a setting that has the same default in every run."""
    info: Any = Field(default=default, description=description, **limits)
    info.metadata.append(role)
    return info


def auto(description: str, role: Role, **limits: Any) -> Any:
    """Declare a setting whose default follows the task, the preset, the corpus or the device."""
    return setting(None, description, role | Role.AUTO, **limits)


def optional(description: str, role: Role = NO_ROLE, default: Any = None, **limits: Any) -> Any:
    """Declare a setting that most runs leave unset."""
    return setting(default, description, role | Role.OPTIONAL, **limits)


def has_shown_default(info: FieldInfo) -> bool:
    """Return whether help shows a setting's default. One that merely stands for "unset" is not shown."""
    return not info.is_required() and bool(info.default)


class Section(BaseModel):
    """A group of settings. It cannot be changed once it is made, and an unknown name is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, frozen=True)


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("not a text encoding; examples are utf-8, utf-16, latin-1 and gbk") from None
    return codecs.lookup(name).name


def _absolute(path: Path) -> Path:
    """Make a path absolute, so that a run's config.yaml means the same from any folder."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111  (Path.expanduser fails on `~draft.txt`)


def is_hub_name(path: Path) -> bool:
    """Return whether this is `owner/name` or `owner/name@revision`, and neither in a folder here nor a known file."""
    if path.suffix.lower() in (".model", ".spm", ".json", ".yml", ".yaml", ".txt", ".codes", ".vocab", ".npz"):
        return False
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", path.as_posix(), re.ASCII)
    return bool(named) and not Path(path.parts[0]).exists()


def _pattern(text: str) -> str:
    import regex

    try:
        regex.compile(text)
    except regex.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str | int | Path) else value)
_WITH_SLASHES = PlainSerializer(Path.as_posix, when_used="json")  # so that every platform can read a run's paths
File = Annotated[Path, AfterValidator(_absolute), _WITH_SLASHES]
FileOrName = Annotated[Path, AfterValidator(lambda path: path if is_hub_name(path) else _absolute(path)), _WITH_SLASHES]
Files = Annotated[list[File], ONE_OR_MORE]
Names = Annotated[list[str], ONE_OR_MORE]
Patterns = Annotated[list[Annotated[str, AfterValidator(_pattern)]], ONE_OR_MORE]
Columns = Annotated[list[Annotated[str, BeforeValidator(str)]], ONE_OR_MORE]  # YAML reads `columns: [2, 4]` as numbers
Encoding = Annotated[str, AfterValidator(_text_encoding)]
Share = Annotated[float, Field(ge=0, lt=1)]
