"""A small English-German corpus, generated from a grammar.

Word-for-word substitution cannot translate it. German articles and adjectives agree in gender, number
and case; verbs and prepositions choose the case; and the verb stands second in a main clause but last in
a subordinate one, with infinitives and participles at the end.
"""

from random import Random
from typing import NamedTuple

NOMINATIVE, ACCUSATIVE, DATIVE = range(3)
MASCULINE, FEMININE, NEUTER, PLURAL = range(4)


class Noun(NamedTuple):
    english: str
    english_plural: str
    german: str
    german_plural: str
    gender: int


class Verb(NamedTuple):
    english: str
    english_participle: str
    german: str  # the infinitive, which is also the plural
    german_singular: str
    german_participle: str
    case: int


class Phrase(NamedTuple):
    english: str
    german: str
    plural: bool = False


_BEINGS = [
    Noun("man", "men", "Mann", "Männer", MASCULINE),
    Noun("dog", "dogs", "Hund", "Hunde", MASCULINE),
    Noun("teacher", "teachers", "Lehrer", "Lehrer", MASCULINE),
    Noun("bird", "birds", "Vogel", "Vögel", MASCULINE),
    Noun("king", "kings", "König", "Könige", MASCULINE),
    Noun("woman", "women", "Frau", "Frauen", FEMININE),
    Noun("cat", "cats", "Katze", "Katzen", FEMININE),
    Noun("cow", "cows", "Kuh", "Kühe", FEMININE),
    Noun("mouse", "mice", "Maus", "Mäuse", FEMININE),
    Noun("child", "children", "Kind", "Kinder", NEUTER),
    Noun("horse", "horses", "Pferd", "Pferde", NEUTER),
    Noun("girl", "girls", "Mädchen", "Mädchen", NEUTER),
]
_PLACES = [
    Noun("tree", "trees", "Baum", "Bäume", MASCULINE),
    Noun("tower", "towers", "Turm", "Türme", MASCULINE),
    Noun("bridge", "bridges", "Brücke", "Brücken", FEMININE),
    Noun("school", "schools", "Schule", "Schulen", FEMININE),
    Noun("house", "houses", "Haus", "Häuser", NEUTER),
    Noun("village", "villages", "Dorf", "Dörfer", NEUTER),
]
_VERBS = [
    Verb("see", "seen", "sehen", "sieht", "gesehen", ACCUSATIVE),
    Verb("find", "found", "finden", "findet", "gefunden", ACCUSATIVE),
    Verb("hear", "heard", "hören", "hört", "gehört", ACCUSATIVE),
    Verb("visit", "visited", "besuchen", "besucht", "besucht", ACCUSATIVE),
    Verb("paint", "painted", "malen", "malt", "gemalt", ACCUSATIVE),
    Verb("call", "called", "rufen", "ruft", "gerufen", ACCUSATIVE),
    Verb("help", "helped", "helfen", "hilft", "geholfen", DATIVE),
    Verb("thank", "thanked", "danken", "dankt", "gedankt", DATIVE),
    Verb("trust", "trusted", "vertrauen", "vertraut", "vertraut", DATIVE),
]
_ADJECTIVES = [("old", "alt"), ("small", "klein"), ("big", "groß"), ("beautiful", "schön"), ("white", "weiß")]
_PREPOSITIONS = [("behind", "hinter"), ("beside", "neben"), ("in front of", "vor")]
_ADVERBS = [("today", "heute"), ("sometimes", "manchmal"), ("perhaps", "vielleicht"), ("now", "jetzt")]
_MODALS = [("can", "kann", "können"), ("must", "muss", "müssen"), ("will", "wird", "werden")]
_CONJUNCTIONS = [("because", "weil"), ("although", "obwohl"), ("if", "wenn")]

# By case, then by gender.
_DEFINITE = ("der die das die", "den die das die", "dem der dem den")
_POSSESSIVE = ("mein meine mein meine", "meinen meine mein meine", "meinem meiner meinem meinen")
_WEAK_ENDINGS = ("e e e en", "en e e en", "en en en en")
_MIXED_ENDINGS = ("er e es en", "en e es en", "en en en en")


def _noun_phrase(random: Random, nouns: list[Noun], case: int) -> Phrase:
    noun, plural = random.choice(nouns), random.random() < 0.3
    form = PLURAL if plural else noun.gender
    article, articles, endings = random.choice([("the", _DEFINITE, _WEAK_ENDINGS), ("my", _POSSESSIVE, _MIXED_ENDINGS)])
    english, german = [article], [articles[case].split()[form]]
    if random.random() < 0.5:
        adjective, stem = random.choice(_ADJECTIVES)
        english.append(adjective)
        german.append(stem + endings[case].split()[form])
    english.append(noun.english_plural if plural else noun.english)
    german.append(noun.german_plural if plural else noun.german)
    if plural and case == DATIVE and not german[-1].endswith("n"):
        german[-1] += "n"
    return Phrase(" ".join(english), " ".join(german), plural)


def _clause(random: Random, order: str) -> Phrase:
    """Return a random clause. `order` is a template for the German word order, with {subject}, {verb} and {rest}."""
    verb, subject = random.choice(_VERBS), _noun_phrase(random, _BEINGS, NOMINATIVE)
    english, rest, _ = _noun_phrase(random, _BEINGS, verb.case)
    if random.random() < 0.3:
        preposition, place = random.choice(_PREPOSITIONS), _noun_phrase(random, _PLACES, DATIVE)
        english += f" {preposition[0]} {place.english}"
        rest += f" {preposition[1]} {place.german}"
    match random.choice(["present", "modal", "perfect"]):
        case "present":
            verbs = verb.english if subject.plural else verb.english + "s"
            finite = verb.german if subject.plural else verb.german_singular
        case "modal":
            modal, *forms = random.choice(_MODALS)
            verbs, finite, rest = f"{modal} {verb.english}", forms[subject.plural], f"{rest} {verb.german}"
        case _:
            auxiliary, finite = ("have", "haben") if subject.plural else ("has", "hat")
            verbs, rest = f"{auxiliary} {verb.english_participle}", f"{rest} {verb.german_participle}"
    return Phrase(f"{subject.english} {verbs} {english}", order.format(subject=subject.german, verb=finite, rest=rest))


def _sentence(random: Random) -> tuple[str, str]:
    if random.random() < 0.4:
        adverb, clause = random.choice(_ADVERBS), _clause(random, "{verb} {subject} {rest}")
        english, german = f"{adverb[0]} {clause.english}", f"{adverb[1]} {clause.german}"
    else:
        english, german, _ = _clause(random, "{subject} {verb} {rest}")
    if random.random() < 0.3:
        conjunction, clause = random.choice(_CONJUNCTIONS), _clause(random, "{subject} {rest} {verb}")
        english += f" {conjunction[0]} {clause.english}"
        german += f", {conjunction[1]} {clause.german}"
    return f"{english[0].upper()}{english[1:]}.", f"{german[0].upper()}{german[1:]}."


def generate_pairs(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Return English-German pairs. No sentence occurs twice, so any part of the list can be held out from the rest."""
    random, pairs = Random(seed), dict[str, str]()
    while len(pairs) < count:
        pairs.setdefault(*_sentence(random))
    return list(pairs.items())
