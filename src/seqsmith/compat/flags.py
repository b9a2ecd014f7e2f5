"""Parses another tool's flags, warns of those that have no effect here, and refuses those that are unsupported."""

import argparse
import difflib
import re
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NoReturn

from seqsmith.config import build
from seqsmith.utils import UserError, log

Flags = dict[str, Any]

_HELP = (
    "The flags have the same meaning as in the original tool, and its defaults are shown in brackets. "
    "The manual's page on that tool lists the differences, and says what becomes of its other flags."
)
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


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
            return _SWITCHES[str(value).lower()]
        wrong_number = (isinstance(value, bool) and kind is not str) or (isinstance(value, float) and kind is int)
        if wrong_number or isinstance(value, list | dict):
            raise ValueError
        return kind(value)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "one value")
        raise UserError(f"{name} takes {expected}, not {value!s:.40}") from None


def parse_flags(
    program: str,
    words: Sequence[str],
    known: Flags,
    short: Mapping[str, str] = {},
    bare: Mapping[str, Any] = {},
    others: bool = False,
) -> Flags:
    """Return the flags given in `words`. `bare` holds the implied values of flags that may be given without one.

    With `others`, a flag that is not `known` is returned too, with the list of words that follow it.
    """
    # Every command also takes our --encoding, because the error about a file that is not UTF-8 recommends it.
    known = known | {"encoding": str}
    parser = _Parser(
        f"seqsmith {program}", "%(prog)s FLAGS...", _HELP, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )

    def spellings(name: str) -> list[str]:
        return [f"--{name}", *(f"-{letter}" for letter, long in short.items() if long == name)]

    for name, like in known.items():
        implied = True if isinstance(like, bool) else bare.get(name)
        count = "+" if list in (like, type(like)) else "?" if implied is not None else None
        default = "" if isinstance(like, type) else f"[{' '.join(typed(name, like, list))}]"
        parser.add_argument(*spellings(name), dest=name, nargs=count, const=implied, metavar="X", help=default)
    if others:
        named = {match[1] for word in words if (match := re.fullmatch(r"--(\w[\w-]*)(=.*)?", word))}
        for name in named.union(short.values()) - {*known, "help"}:
            parser.add_argument(*spellings(name), dest=name, nargs="*", help=argparse.SUPPRESS)
    found, unknown = parser.parse_known_args(words)
    if unknown:
        named_flags = ", ".join(word for word in unknown if word.startswith("-")) or unknown[0]
        raise UserError(f"`seqsmith {program}` does not take {named_flags}. Its --help lists what it does.")
    return {
        name: typed(f"--{name}", value, known[name]) if name in known else value for name, value in vars(found).items()
    }


def with_defaults(given: Flags, known: Flags) -> Flags:
    return {name: None if isinstance(like, type) else like for name, like in known.items()} | given


def report_unused(given: Mapping[str, Any], reasons: Mapping[str, Any], prefix: str = "--") -> None:
    """Warn of given flags that have no effect. `reasons` maps space-separated names to why, or to a false value."""
    for names, reason in reasons.items():
        if reason and (unused := [prefix + name for name in names.split() if name in given]):
            log.warning(f"{', '.join(unused)}: no effect here, because {reason}")


def by_name(table: Mapping[str, Any]) -> Flags:
    """Expand a table whose keys are space-separated names."""
    return {name: value for names, value in table.items() for name in names.split()}


def _words(value: Any) -> list[float | str]:
    """Return a value in a form in which false, 0, 0.0, "0u" and "" are all the same."""
    plain: list[float | str] = []
    for word in (str(item).lower() for item in (value if isinstance(value, list) else [value])):
        number = re.fullmatch(r"(-?\d+\.?\d*)[ute]?", word or "0")
        plain.append(float(number[1]) if number else _SWITCHES.get(word, word))
    return plain


def objection(name: str, value: Any, neutral: Flags, known: Mapping[str, str]) -> str | None:
    """Return what is wrong with an option that is not honoured, or None if it is at its `neutral` value.

    `known` maps the names that may have been meant to how they are written.
    """
    if name not in neutral:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
        return "is not an option that is known here" + (f". Did you mean {known[close[0]]}?" if close else "")
    if all(given == wanted for given, wanted in zip(_words(value), cycle(_words(neutral[name])))):
        return None
    only = " ".join(typed(name, neutral[name], list))
    return f"is not supported here, except as {only}" if neutral[name] else "is not supported here"


def refuse(problems: Sequence[str], heading: str) -> None:
    """Raise one error that lists all of the problems, if there are any."""
    if distinct := list(dict.fromkeys(problems)):
        raise UserError(f"{heading}:" + "".join(f"\n  {problem}" for problem in distinct))
