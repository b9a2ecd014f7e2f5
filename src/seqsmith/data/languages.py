"""Training on several languages: their tags join the vocabulary, and each corpus gets its direction and its share."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from seqsmith.config import Settings, defaults, fill_in, updated
from seqsmith.data.dataset import Dataset, Part, digest
from seqsmith.data.readers.corpus import file_languages, group_files
from seqsmith.data.readers.paths import describe_files
from seqsmith.data.sampler import Stream
from seqsmith.tasks import task_of
from seqsmith.tasks.base import Task
from seqsmith.tasks.languages import CONVENTIONS, Direction, Languages, split_tags
from seqsmith.text.languages import ANY_REGION, ANY_SCRIPT, completed, match
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.grow.tags import with_tags


def _named(settings: Settings) -> list[list[str]]:
    """Return the pairs of languages that the settings name, those of the old data first."""
    if task_of(settings).command != "translate":
        return []
    named = [settings.previous.languages, *(settings.of_corpus(one).languages for one in settings.all_corpora)]
    if odd := [pair for pair in (*named, settings.languages) if len(pair) == 1]:
        raise UserError(f"languages needs the source's language and the target's, and has only {odd[0][0]}")
    return list(filter(None, named))


def with_file_languages(settings: Settings) -> Settings:
    """Take the languages from the files, if the user has named none and all files that name any agree on two.

    Every file is then read in one direction, whatever the order of its columns: the model's, or else the first file's.
    """
    corpora = [(settings.of_corpus(corpus), corpus) for corpus in settings.all_corpora]
    if not task_of(settings).translates or settings.previous.languages or any(own.languages for own, _ in corpora):
        return settings

    def named(paths: Sequence[Path], own: Settings) -> list[list[str]]:
        return list(filter(None, (file_languages(files, own) for files in group_files(paths, own))))

    trained = [pair for own, corpus in corpora for pair in named(corpus.train, own)]
    if not trained:
        return settings
    if settings.strict and len(set(map(frozenset, trained))) > 1 and len({target for _, target in trained}) > 1:
        raise UserError(
            f"the files translate into different languages: {', '.join(sorted(set(map(' to '.join, trained))))}. "
            "Give each pair as an entry of `corpora`, with its `languages`, so that the model is told which is "
            "wanted. To mix them as they are, give --no-strict."
        )
    validated = [pair for own, corpus in corpora for pair in named(corpus.valid, own)] + named(settings.valid, settings)
    if len(set(map(frozenset, trained + validated))) > 1:
        return settings
    chosen, known = trained[0], settings.model.language_pairs
    if known and not settings.model.language_tags:
        matched = [match(code, known[0]) for code in chosen]
        if set(matched) != set(known[0]):  # Another language would need tags, which are the user's to ask for.
            return settings
        chosen = chosen if matched == list(known[0]) else chosen[::-1]
    return updated(settings, {"languages": chosen})


def _own_codes(codes: Sequence[str], languages: Languages) -> dict[str, str]:
    """Return the model's own code for each of the user's. A language that it lacks gets a new one."""
    known, own = [*languages.sources, *languages.targets], dict[str, str]()
    for code in sorted(dict.fromkeys(codes), key=lambda code: code not in known):
        # Two varieties that a run names, such as pt and pt_PT, stay apart.
        taken = {theirs for other, theirs in own.items() if completed(other) != completed(code)}
        own[code] = match(code, [one for one in known if one not in taken]) or _new_code(code, languages.name)
        known.append(own[code])
    return own


def _new_code(code: str, convention: str | None) -> str:
    """Return a code in the model's own form. Where a tag is a bare code, that form keeps it apart from any word."""
    code = re.sub("^[^-_]+", lambda language: language[0].lower(), code)
    if convention not in ("nllb", "mbart", "mbart50") or "_" in code:
        return code
    return f"{code}_{completed(code).script or ANY_SCRIPT if convention == 'nllb' else ANY_REGION}"


def with_pieces_for_new_languages(settings: Settings, vocab: Vocabulary, characters: Callable[[], int]) -> Settings:
    """Choose to grow a continued model's vocabulary, if its corpus has a language that the model is known to lack."""
    languages = Languages(settings.model, vocab)
    known = {*languages.sources, *languages.targets}
    # A model that does not list its sources may well have these.
    codes = [code for pair in _named(settings) for code in (pair if languages.sources else pair[1:])]
    known.update(_own_codes(settings.previous.languages, languages).values())
    if not known or known.issuperset(_own_codes(codes, languages).values()) or settings.model.stacks == "decoder":
        return settings
    # One side of the corpus is new, and so it gets half of what a vocabulary for both would have.
    return fill_in(settings, {"add_tokens": defaults.vocab_size("bpe", characters()) // 2})


def with_languages(settings: Settings, vocab: Vocabulary, old_data: bool) -> tuple[Settings, Vocabulary]:
    """Add the corpora's languages to the model's settings, and to the vocabulary the tags that they need.

    `old_data` says whether a continued model's is at hand. Without it, a model that has no tags changes its languages.
    """
    if not ((named := _named(settings)) or settings.model.language_pairs):
        return settings, vocab
    languages = Languages(settings.model, vocab)
    own = _own_codes([code for pair in named for code in pair], languages)
    kept = languages.pairs if old_data or languages.convention or not named else []
    pairs = list(dict.fromkeys([*kept, *(Direction(own[source], own[target]) for source, target in named)]))
    name, targets = languages.name, [pair.target for pair in pairs]
    # A language model is told its languages in words. A model that always answers in the source's needs no tag.
    if len(set(targets)) > 1 and settings.model.stacks != "decoder" and any(len(set(pair)) > 1 for pair in pairs):
        name = name or "opus"
    if name and (convention := CONVENTIONS[name]).tag:
        codes = targets if convention.as_text else [code for pair in pairs for code in pair]
        vocab = with_tags(vocab, list(map(convention.tag.format, codes)), convention.as_text)
    return updated(settings, {"model.language_tags": name, "model.language_pairs": pairs}), vocab


def direction_of(task: Task, named: Sequence[str], first_source: str, what: str) -> Direction:
    """Return the direction of `what`, a corpus for which the user has `named` the languages or has not."""
    languages, convention = task.languages, task.languages.convention
    if task.command != "translate" or (convention and convention.as_text and split_tags(first_source)[0]):
        return Direction()  # The lines have their own tags.
    if named:
        every = [code for pair in _named(task.settings) for code in pair]
        own = _own_codes([*every, *named], languages)
        return languages.direction(own[named[0]], own[named[1]])
    if len(languages.pairs) == 1:
        return languages.pairs[0]
    if languages.must_be_told and (task.translates or languages.name != "t5"):
        raise UserError(
            f"{what}: this model must be told the languages. Give them with --languages, for each of several corpora "
            "with its key `languages`, or for the old data with --previous.languages."
        )
    return Direction()


def by_language(dataset: Dataset) -> Dataset:
    """Give each corpus and validation pair its direction, and mix by temperature if the settings say so."""
    task, settings, parts = dataset.task, dataset.task.settings, list[Part]()
    for corpus, size in zip(settings.all_corpora, dataset.corpus_sizes, strict=True):
        first = dataset.texts(np.array([sum(part.size for part in parts)]))[0][0] if task.languages.convention else ""
        named = settings.of_corpus(corpus).languages
        parts.append(Part(size, *direction_of(task, named, first, describe_files(corpus.train))))
    dataset = replace(dataset, parts=parts)
    if settings.mixing == "temperature":
        dataset = replace(dataset, streams=_by_temperature(parts, settings.mixing_temperature))
    directions = [part.direction for part in parts]
    if not any(map(any, directions)):
        return dataset
    if settings.valid and len(set(directions)) > 1:
        if not settings.languages or all(corpus.valid for corpus in settings.corpora):
            raise UserError("the corpora differ in their languages, so give each its own `valid` in place of --valid")
        shared = direction_of(task, settings.languages, "", "--valid")
        directions = [own if corpus.valid else shared for own, corpus in zip(directions, settings.corpora, strict=True)]
    fingerprint = dataset.fingerprint | {"choice of languages": digest(directions, parts)}
    valid = [record._replace(languages=directions[record.corpus]) for record in dataset.valid]
    return replace(dataset, valid=valid, fingerprint=fingerprint)


def _by_temperature(parts: Sequence[Part], temperature: float) -> list[Stream]:
    """Flatten the shares of the directions. Corpora that have the same one divide its share by their sizes."""
    keys = [part.direction if any(part.direction) else number for number, part in enumerate(parts)]
    totals = Counter[object]()
    for key, part in zip(keys, parts, strict=True):
        totals[key] += part.size
    pairs = zip(keys, parts, strict=True)
    return [Stream(part.size, part.size * totals[key] ** (1 / temperature - 1)) for key, part in pairs]
