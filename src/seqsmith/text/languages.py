"""Language codes as users and models write them: de, deu, deu_Latn, de_DE or German. The facts are Unicode's CLDR's."""

import re
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

ANY_REGION, ANY_SCRIPT = "XX", "Zzzz"


class Language(NamedTuple):
    code: str  # the shortest, such as de for deu
    script: str | None
    region: str | None


def _table(name: str) -> dict[str, str]:
    from babel.core import get_global

    return get_global(name)  # type: ignore[arg-type, return-value]


@cache
def _english_names() -> dict[str, str]:
    from babel import Locale

    return dict(Locale("en").languages)


@cache
def parse(code: str) -> Language:
    """Return what a code, or a language's English name, says."""
    first, *others = re.split("[-_]", code.lower())
    if len(first) > 3:
        first = next((short for short, name in _english_names().items() if name.lower() == code.lower()), first)
    first, *implied = _table("language_aliases").get(first, first).split("_")
    scripts = [part.title() for part in (*others, *implied) if len(part) == 4 and part.title() != ANY_SCRIPT]
    regions = [part.upper() for part in (*others, *implied) if len(part) != 4 and part.upper() != ANY_REGION]
    # Models list Norwegian either as such or as Bokmål, its usual written form.
    return Language("nb" if first == "no" else first, next(iter(scripts), None), next(iter(regions), None))


def completed(code: str) -> Language:
    """Do `parse`, and take the likeliest script and region where the code names none: zh_TW is written in Hant."""
    short, script, region = parse(code)
    likely = _table("likely_subtags")
    usual = parse(likely.get(f"{short}_{script or region}") or likely.get(short, short))
    return Language(short, script or usual.script, region or usual.region)


def english_name(code: str) -> str:
    return _english_names().get(parse(code).code, code)


def match(code: str, known: Collection[str]) -> str | None:
    """Return the one of the `known` codes that stands for the same language, if there is one."""
    if code in known:
        return code
    wanted, full = parse(code), completed(code)

    def fits(other: str) -> bool:
        own = parse(other)
        if own.code != wanted.code or len({own.region, wanted.region} - {None}) > 1:
            return False
        return not (wanted.script or wanted.region) or len({completed(other).script, full.script} - {None}) < 2

    def nearness(other: str) -> tuple[bool, ...]:
        own, spelt_alike = completed(other), other[:3].lower() == code[:3].lower()
        return own.script == full.script, parse(other).region == wanted.region, own.region == full.region, spelt_alike

    return max(filter(fits, known), key=nearness, default=None)
