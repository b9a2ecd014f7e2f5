"""Reads another tool's flags by a table of their defaults, and reports those that change nothing."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from seqsmith.config import build
from seqsmith.utils import UserError, log

Flags = dict[str, Any]

# Of ours, which every dialect takes too, because the message about a file that is not UTF-8 names it.
_ENCODING: Flags = {"encoding": str}


def encoding(flags: Flags) -> str:
    return build({"encoding": flags.get("encoding") or "utf-8"}).encoding


_HELP = (
    "The flags mean what they mean to the other tool, whose defaults stand in brackets. "
    "A value that is not supported here is refused by name, and the manual's page on that tool lists the differences."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def typed(name: str, value: Any, like: Any) -> Any:
    """`like` is the flag's default, or its type if it has none. A list takes strings."""
    kind = like if isinstance(like, type) else type(like)
    if kind is list:
        return [str(item) for item in (value if isinstance(value, list) else [value])]
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        if isinstance(value, list | dict) or (kind is int and isinstance(value, float)):
            raise ValueError
        return kind(value) if kind is str or not isinstance(value, bool) else kind("no number")
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "one value")
        raise UserError(f"{name} takes {expected}, not {value!s:.40}") from None


def parse_flags(
    program: str, words: Sequence[str], known: Flags, short: Mapping[str, str] = {}, bare: Mapping[str, Any] = {}
) -> Flags:
    """Those that are given. `bare` has what a flag means without a value, where it may have none."""
    known = known | _ENCODING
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
    """`reasons` maps names, several to a key, to why they have no effect here, or to something false."""
    for names, reason in reasons.items():
        if reason and (idle := [prefix + name for name in names.split() if name in given]):
            log.warning(f"{', '.join(idle)}: no effect here, because {reason}")
