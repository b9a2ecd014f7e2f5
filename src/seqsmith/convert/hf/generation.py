"""Converts a model's generation settings to our decoding settings, and back."""

from pathlib import Path

import torch
from pydantic import ConfigDict, Field

from seqsmith.config import DecodingSettings, validate
from seqsmith.config.fields import Section
from seqsmith.convert.hf.config import Config, read_json
from seqsmith.convert.portable import PortableModel
from seqsmith.inference.constraints import banned_sequences
from seqsmith.inference.search import banned_tokens
from seqsmith.utils import log

FILE = "generation_config.json"

# The other settings that change what transformers generates, each with the value at which it does nothing.
_NEUTRAL: Config = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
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
    vocab, lm = model.vocab, model.command == "generate"
    sequences = [*theirs.bad_words_ids, *([token] for token in theirs.suppress_tokens)]
    sequences = [ids for ids in sequences if ids and all(0 <= token < vocab.size for token in ids)]
    already = _always_banned(model) if sequences else set()
    banned = [" ".join(map(vocab.piece, ids)) for ids in sequences if ids[-1] not in already]
    chosen = {"banned_pieces": banned, "no_repeat_ngram_size": theirs.no_repeat_ngram_size}
    if theirs.min_new_tokens:  # A forced BOS is a new token there, and a start token here.
        chosen["min_new_tokens"] = theirs.min_new_tokens - (len(model.format.target_prefix) - 1)
    elif theirs.min_length > (
        1 if lm else len(model.format.target_prefix) + 1
    ):  # Only a language model may write nothing.
        chosen["min_length"] = theirs.min_length
    return {name: value for name, value in chosen.items() if value}


def read_generation(folder: Path, config: Config, model: PortableModel) -> None:
    """Make the folder's generation settings the model's decoding settings, and name those that cannot be applied."""
    given = read_json(folder / FILE) if (folder / FILE).exists() else config
    given = {name: value for name, value in given.items() if value is not None}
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
    if command == "generate":
        chosen["max_new_tokens"] = neutral["max_new_tokens"] = theirs.max_new_tokens
        if theirs.do_sample and beam == 1:
            chosen |= {"temperature": theirs.temperature, "top_k": theirs.top_k or None}
            chosen["top_p"] = theirs.top_p if theirs.top_p < 1 else None
            neutral |= _NEUTRAL_IN_SAMPLING | {"do_sample": True}
    unused += [name for name, value in neutral.items() if given.get(name) and given[name] != value]

    # A token id may be 0, so these are neutral only if they are absent or name the token that we use.
    ids = {"eos_token_id": vocab.eos, "forced_eos_token_id": vocab.eos}
    ids["forced_bos_token_id"] = next(iter(model.format.target_prefix[1:]), -1)
    unused += [name for name, token in ids.items() if given.get(name, token) not in (token, [token])]
    # 20 is the default that old files spell out, and a limit of the model's whole length changes nothing.
    if theirs.max_length != 20 and theirs.max_length < model.settings.max_length and not theirs.max_new_tokens:
        unused.append("max_length")

    chosen = {name: value for name, value in chosen.items() if value is not None} | {"beam": beam}
    decoding = model.settings.decoding.overridden(validate(DecodingSettings, chosen))
    model.settings = model.settings.model_copy(update={"decoding": decoding})
    if unused:
        log.warning(f"{folder}: these generation settings are not applied here: {', '.join(unused)}")


def from_settings(model: PortableModel, pad: int) -> Config:
    settings, decoding, vocab = model.settings, model.settings.decoding, model.vocab
    suppressed = (_always_banned(model) | {pad}) - {vocab.eos}
    config: Config = {"num_beams": decoding.beam}
    if decoding.beam > 1:
        config["length_penalty"] = decoding.length_penalty
    if decoding.samples:
        config |= {"do_sample": True, "temperature": decoding.temperature or 1.0}
        config |= {"top_k": decoding.top_k or 0, "top_p": decoding.top_p or 1.0}
    for forced in model.format.target_prefix[1:]:
        config["forced_bos_token_id"] = forced
        suppressed.discard(forced)  # Suppressing it would undo the forcing.
    config |= {"suppress_tokens": sorted(suppressed), "no_repeat_ngram_size": decoding.no_repeat_ngram_size}
    config["bad_words_ids"] = banned_sequences(decoding, vocab) or None
    if model.command == "generate":
        config |= decoding.model_dump(include={"max_new_tokens", "min_new_tokens", "min_length"})
    else:
        start = len(model.format.target_prefix)
        config |= {"max_length": settings.max_length, "min_length": start + max(1, decoding.fewest_new_tokens(start))}
    return {name: value for name, value in config.items() if value is not None}
