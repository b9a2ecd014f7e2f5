"""Converts a model's generation settings to our decoding settings, and back."""

from pathlib import Path

import torch
from pydantic import ConfigDict, Field

from seqsmith.config import DecodingSettings, validate
from seqsmith.config.fields import Section
from seqsmith.convert.hf.config import Config, read_json
from seqsmith.convert.hf.conventions import GENERATION
from seqsmith.convert.portable import PortableModel
from seqsmith.inference.constraints import banned_sequences
from seqsmith.inference.search import banned_tokens
from seqsmith.tasks import task_of
from seqsmith.tasks.languages import Languages
from seqsmith.utils import log

# The other settings that change what transformers generates, each with the value at which it does nothing.
_NEUTRAL: Config = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints", "stop_strings")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha", "dola_layers", "token_healing", "watermarking_config")),
    **dict.fromkeys(("forced_decoder_ids", "do_sample", "max_new_tokens")),
}
_NEUTRAL_IN_SAMPLING: Config = {"typical_p": 1} | dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff"))


class _Generation(Section):
    """The settings that we can apply, with the defaults of transformers."""

    model_config = ConfigDict(extra="ignore")

    num_beams: int | None = None
    length_penalty: float | None = None
    max_length: int = 20
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    bad_words_ids: list[list[int]] = Field(default=[])
    suppress_tokens: list[int] = Field(default=[])
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0


def _always_banned(model: PortableModel) -> set[int]:
    one_line = model.command == "translate"
    return set(banned_tokens(model.vocab, torch.device("cpu"), one_line).tolist())


def _constraints(theirs: _Generation, model: PortableModel) -> Config:
    """Return the settings that forbid more than our search does anyway, by our names."""
    vocab = model.vocab
    # An encoder-decoder writes at least one token anyway, after those that it starts from.
    shortest = 1 if len(model.stacks) == 1 else len(model.format.target_prefix) + 1
    sequences = [*theirs.bad_words_ids, *([token] for token in theirs.suppress_tokens)]
    sequences = [ids for ids in sequences if ids and all(0 <= token < vocab.size for token in ids)]
    already = _always_banned(model) if sequences else set()
    banned = [" ".join(map(vocab.piece, ids)) for ids in sequences if ids[-1] not in already]
    chosen = {"banned_pieces": banned, "no_repeat_ngram_size": theirs.no_repeat_ngram_size}
    if theirs.repetition_penalty != 1:
        chosen["repetition_penalty"] = theirs.repetition_penalty
    if theirs.min_new_tokens:  # A forced BOS is a new token there, and a start token here.
        chosen["min_new_tokens"] = theirs.min_new_tokens - len(model.format.target_prefix[1:])
    elif theirs.min_length > shortest:
        chosen["min_length"] = theirs.min_length
    return {name: value for name, value in chosen.items() if value}


def read_generation(folder: Path, config: Config, model: PortableModel) -> Config:
    """Make the folder's generation settings the model's decoding settings, and name those that cannot be applied.

    Return what `as_published` needs in order to give them all back.
    """
    if (folder / GENERATION).exists():
        given = read_json(folder / GENERATION)
    else:  # An older folder has them among the other options.
        known = {*_Generation.model_fields, *_NEUTRAL, *_NEUTRAL_IN_SAMPLING, "early_stopping", "renormalize_logits"}
        given = {name: value for name, value in config.items() if name in known or name.endswith("_token_id")}
    stale = ("transformers_version", "_from_model_config")
    given = {name: value for name, value in given.items() if value is not None and name not in stale}
    theirs, command, vocab = validate(_Generation, given), model.command, model.vocab
    chosen, neutral, unused = _constraints(theirs, model), dict(_NEUTRAL), []
    if command == "fill":  # Filling is held to the text around the masks, which these could contradict.
        unused += ["bad_words_ids or suppress_tokens" if name == "banned_pieces" else name for name in chosen]
        chosen = {}
    beam = theirs.num_beams or model.settings.decoding.beam
    if beam > 1:
        neutral["early_stopping"] = False
        if chosen:
            neutral["renormalize_logits"] = False
    if beam > 1 or command == "translate":
        chosen["length_penalty"] = theirs.length_penalty
    if command != "fill" and not task_of(model.settings).translates:
        chosen["max_new_tokens"] = neutral["max_new_tokens"] = theirs.max_new_tokens
    if command == "generate" and theirs.do_sample and beam == 1:
        chosen |= {"temperature": theirs.temperature, "top_k": theirs.top_k or None}
        chosen["top_p"] = theirs.top_p if theirs.top_p < 1 else None
        neutral |= _NEUTRAL_IN_SAMPLING | {"do_sample": True}
    unused += [name for name, value in neutral.items() if given.get(name) and given[name] != value]

    # A token id may be 0, so these are neutral only if they are absent or name the token that we use.
    ids: Config = {} if len(model.stacks) == 1 else {"eos_token_id": vocab.eos}  # A lone decoder takes several.
    ids |= {"forced_eos_token_id": vocab.eos, "forced_bos_token_id": _start(model).get("forced_bos_token_id")}
    unused += [name for name, token in ids.items() if given.get(name, token) not in (token, [token])]
    # 20 is the default that old files spell out, and a limit of the model's whole length changes nothing.
    if theirs.max_length != 20 and theirs.max_length < model.settings.max_length and not theirs.max_new_tokens:
        unused.append("max_length")

    chosen = {name: value for name, value in chosen.items() if value is not None} | {"beam": beam}
    decoding = model.settings.decoding.overridden(validate(DecodingSettings, chosen))
    model.settings = model.settings.model_copy(update={"decoding": decoding})
    if unused:
        log.warning(f"{folder}: these generation settings are not applied here: {', '.join(unused)}")
    return {"given": given, "understood": _written(model)}


def _start(model: PortableModel) -> Config:
    """Return the tokens that an encoder-decoder is given first. A language is among them if the model has one pair."""
    if len(model.stacks) == 1:
        return {}
    languages, form = Languages(model.architecture, model.vocab), model.format
    if languages.convention and not languages.convention.as_text:
        if len({pair.target for pair in languages.pairs}) != 1:
            return {"forced_bos_token_id": None}
        form = languages.tagged(form, languages.pairs[0])
    first, forced, *_ = *form.target_prefix, None
    start = {} if model.architecture.zero_start else {"decoder_start_token_id": first}
    return {"forced_bos_token_id": forced} | start


def _written(model: PortableModel) -> Config:
    """Return our decoding settings by the names of transformers."""
    settings, decoding, vocab = model.settings, model.settings.decoding, model.vocab
    config: Config = {"num_beams": decoding.beam}
    if decoding.beam > 1:
        config["length_penalty"] = decoding.length_penalty
    if decoding.samples:
        config |= {"do_sample": True, "temperature": decoding.temperature or 1.0}
        config |= {"top_k": decoding.top_k or 0, "top_p": decoding.top_p or 1.0}
    config |= decoding.model_dump(include={"no_repeat_ngram_size", "repetition_penalty", "max_new_tokens"})
    config["bad_words_ids"] = banned_sequences(decoding, vocab) or None
    if len(stops := model.format.stops) > 1:
        config["eos_token_id"] = stops
    if len(model.stacks) == 1:
        config |= decoding.model_dump(include={"min_new_tokens", "min_length"})
        config["max_new_tokens"] = decoding.max_new_tokens or settings.max_length // 2
    else:
        start = len(model.format.target_prefix)
        config["min_length"] = start + max(1, decoding.fewest_new_tokens(start))
        if model.command == "fill" or not decoding.max_new_tokens:  # In filling, ours is the limit for one mask.
            config |= {"max_length": settings.max_length, "max_new_tokens": None}
    return {name: value for name, value in config.items() if value is not None}


def from_settings(model: PortableModel, pad: int) -> Config:
    config, tags = _written(model) | _start(model), Languages(model.architecture, model.vocab).tags
    # Suppressing a token that is forced would undo the forcing.
    allowed = {model.vocab.eos, config.get("forced_bos_token_id"), *tags.values(), *config.get("eos_token_id", [])}
    config["suppress_tokens"] = sorted((_always_banned(model) | {pad}) - allowed)
    return {name: value for name, value in config.items() if value is not None}


def as_published(model: PortableModel, original: Config, trained: bool) -> Config:
    """Return the settings that an imported model came with, but for those that have been changed here."""
    now, then = _written(model), original["understood"]
    changes = {name: now.get(name) for name in then | now if now.get(name) != then.get(name)}
    config = original["given"] | changes | (_start(model) if trained else {})
    limits = ("max_length", "max_new_tokens")
    # Without a limit transformers stops after 20 tokens, which would cut the answers that the model has learnt.
    if trained and (len(model.stacks) == 2 or task_of(model.settings).prompted) and not any(map(config.get, limits)):
        config |= {name: now.get(name) for name in limits}
    return {name: value for name, value in config.items() if value is not None}
