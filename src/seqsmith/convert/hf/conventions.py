"""Reads how a published model frames its text: end tokens, BOS, the chat template and language tags."""

from pathlib import Path

from seqsmith.config import Flat, ModelSettings
from seqsmith.config.schema import LanguageTags
from seqsmith.convert.hf.config import Config, optional_json, tokenizer_options
from seqsmith.tasks.languages import Languages
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small
from seqsmith.vocab import Vocabulary

TEMPLATE, GENERATION = "chat_template.jinja", "generation_config.json"
# The conventions that a model of each type may follow. Its vocabulary shows which it does.
_TAGS: dict[str, list[LanguageTags]] = {
    "marian": ["opus"],
    "m2m_100": ["m2m", "nllb"],
    "mbart": ["mbart"],
    "t5": ["madlad"],
}


def special_tokens(options: Config) -> dict[str, str]:
    """Return a tokenizer's tokens by their roles, such as eos_token. Older files put each in an object."""
    tokens = {name: one.get("content") if isinstance(one, dict) else one for name, one in options.items()}
    return {name: one for name, one in tokens.items() if name.endswith("_token") and isinstance(one, str)}


def end_tokens(folder: Path, config: Config) -> list[int]:
    given = [one.get("eos_token_id") for one in (config, optional_json(folder / GENERATION))]
    ids = [token for some in given for token in (some if isinstance(some, list) else [some])]
    return list(dict.fromkeys(token for token in ids if isinstance(token, int)))


def default_template(options: Config) -> str | None:
    template = options.get("chat_template")
    if isinstance(template, list):  # There are several, each with its name.
        return next((one.get("template") for one in template if one.get("name") == "default"), None)
    return template


def of_language_model(folder: Path, config: Config, vocab: Vocabulary, adds_bos: bool) -> Flat:
    options, file = tokenizer_options(folder), folder / TEMPLATE
    stops = [token for token in end_tokens(folder, config) if token != vocab.eos and 0 <= token < vocab.size]
    chosen: Flat = {"no_bos": not (adds_bos or options.get("add_bos_token")), "stop_pieces": [*map(vocab.piece, stops)]}
    if file.exists():
        text = read_small(file, "a chat template", megabytes=1).decode("utf-8-sig", "replace")
        chosen["chat_template"] = text.replace("\r\n", "\n")
    else:
        chosen["chat_template"] = default_template(options)
    return {f"model.{name}": value for name, value in chosen.items() if value}


def of_translator(folder: Path, config: Config, vocab: Vocabulary) -> Flat:
    """Return the settings that say how a model names languages, and which pair it translates by default."""
    options, kind = tokenizer_options(folder), config["model_type"]
    if kind == "m2m_100" and options.get("legacy_behaviour"):
        raise UserError(
            "its tokenizer has legacy_behaviour, which puts the language after the source, and is not supported here. "
            "NLLB was trained without it: unless this model was tuned with it, remove it from tokenizer_config.json."
        )
    for name in _TAGS.get(kind, []):
        if tags := Languages(ModelSettings(language_tags=name), vocab).tags:
            name = "mbart50" if name == "mbart" and "af_ZA" in tags else name
            generation = config | optional_json(folder / GENERATION)
            first = generation.get("decoder_start_token_id" if name == "mbart" else "forced_bos_token_id")
            target = next((code for code, token in tags.items() if token == first), options.get("tgt_lang"))
            pair = options.get("src_lang", "en_XX" if name == "mbart" else None), target  # mBART's default there
            pairs = [pair] if len(tags.keys() & pair) == 2 else None
            return {"task": "translation", "model.language_tags": name, "model.language_pairs": pairs}
    if kind == "t5" and "translation_en_to_de" in (config.get("task_specific_params") or {}):
        return {"model.language_tags": "t5"}
    pair = options.get("source_lang", ""), options.get("target_lang", "")
    # A longer code of OPUS-MT's may stand for a group of languages.
    return {"model.language_pairs": [pair]} if all(len(str(code)) == 2 for code in pair) else {}
