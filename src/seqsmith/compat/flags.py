"""Parses another tool's flags from a table of their defaults, and warns about those that have no effect here."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from seqsmith.config import build
from seqsmith.utils import UserError, log

Flags = dict[str, Any]

_HELP = (
    "The flags have the same meaning as in the original tool, and its defaults are shown in brackets. "
    "An unsupported value is an error. The manual's page on that tool lists the differences."
)


def encoding(flags: Flags) -> str:
    return build({"encoding": flags.get("encoding") or "utf-8"}).encoding


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def typed(name: str, value: Any, like: Any) -> Any:
    """Convert a flag's value to the type of `like`, which is its default or a type. Items of a list become strings."""
    kind = like if isinstance(like, type) else type(like)
    if kind is list:
        return [str(item) for item in (value if isinstance(value, list) else [value])]
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        wrong_number = (isinstance(value, bool) and kind is not str) or (isinstance(value, float) and kind is int)
        if wrong_number or isinstance(value, list | dict):
            raise ValueError
        return kind(value)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "one value")
        raise UserError(f"{name} takes {expected}, not {value!s:.40}") from None


def parse_flags(
    program: str, words: Sequence[str], known: Flags, short: Mapping[str, str] = {}, bare: Mapping[str, Any] = {}
) -> Flags:
    """Return the flags given in `words`. `bare` holds the implied values of flags that may be given without one."""
    # Every command also takes our --encoding, because the error about a file that is not UTF-8 recommends it.
    known = known | {"encoding": str}
    parser = _Parser(
        f"seqsmith {program}", "%(prog)s FLAGS...", _HELP, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for name, like in known.items():
        implied = True if isinstance(like, bool) else bare.get(name)
        count = "+" if list in (like, type(like)) else "?" if implied is not None else None
        names = [f"--{name}", *(f"-{letter}" for letter, long in short.items() if long == name)]
        default = "" if isinstance(like, type) else f"[{' '.join(typed(name, like, list))}]"
        parser.add_argument(*names, dest=name, nargs=count, const=implied, metavar="X", help=default)
    found, unknown = parser.parse_known_args(words)
    if unknown:
        raise UserError(f"{unknown[0]} is not supported by `seqsmith {program}`. Its --help lists what is.")
    return {name: typed(f"--{name}", value, known[name]) for name, value in vars(found).items()}


def with_defaults(given: Flags, known: Flags) -> Flags:
    return {name: None if isinstance(like, type) else like for name, like in known.items()} | given


def report_unused(given: Mapping[str, Any], reasons: Mapping[str, Any], prefix: str = "--") -> None:
    """Warn of given flags that have no effect. `reasons` maps space-separated names to why, or to a false value."""
    for names, reason in reasons.items():
        if reason and (unused := [prefix + name for name in names.split() if name in given]):
            log.warning(f"{', '.join(unused)}: no effect here, because {reason}")
