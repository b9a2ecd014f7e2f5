"""Converts a Hugging Face folder's tokenizer to a vocabulary of ours, and back."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from seqsmith.config import Flat, ModelSettings, Settings
from seqsmith.config.schema import LanguageTags
from seqsmith.convert.hf.config import Config, read_json
from seqsmith.convert.hf.families import FAMILIES
from seqsmith.tasks import task_of
from seqsmith.tasks.languages import Languages
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small
from seqsmith.vocab import FILENAMES, Vocabulary, load_vocabulary
from seqsmith.vocab.base import MASK_NAMES, SPACE_MARK
from seqsmith.vocab.bert import from_vocab_txt
from seqsmith.vocab.lists import in_id_order
from seqsmith.vocab.paired import OpusVocabulary, PairedVocabulary, sides_of
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

_NEVER_MATCHED = -1000.0  # a unigram score, for pieces that no text may encode to
_ENCODERS = [name for name, family in FAMILIES.items() if family.fixed["stacks"] == "encoder"]
_INPUTS = ["input_ids", "attention_mask"]


def _frame(tokenizer: Any, before: Sequence[int], after: Sequence[int]) -> None:
    """Make the tokenizer put these special tokens around every text."""
    names = {f"token{token}": token for token in (*before, *after)}
    specials = [{"id": name, "ids": [one], "tokens": [tokenizer.id_to_token(one)]} for name, one in names.items()]
    single = [*(f"token{token}" for token in before), "$A", *(f"token{token}" for token in after)]
    pair = [*single, "$B:1", *(f"token{token}:1" for token in after)]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=specials)


def _published(folder: Path) -> Any:
    if not (folder / "tokenizer.json").exists() and (folder / "merges.txt").exists():
        tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        usual = ("<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>")
        tokenizer.add_special_tokens([name for name in usual if tokenizer.token_to_id(name) is not None])
        return tokenizer
    if (folder / "tokenizer.json").exists():
        content = read_small(folder / "tokenizer.json", "a vocabulary", megabytes=256)
        return Tokenizer.from_str(content.decode("utf-8-sig"))
    if (folder / "vocab.txt").exists():
        return from_vocab_txt(folder / "vocab.txt")
    return Tokenizer.from_buffer(load_vocabulary(folder).data)


def _optional(path: Path) -> Config:
    return read_json(path) if path.exists() else {}


def tokenizer_options(folder: Path) -> Config:
    return _optional(folder / "special_tokens_map.json") | {
        name: value for name, value in _optional(folder / "tokenizer_config.json").items() if value is not None
    }


def _content(token: Any) -> str:
    """Return a token's text, which older files put in an object."""
    return token["content"] if isinstance(token, dict) else token


def special_tokens(folder: Path) -> dict[str, str]:
    """Return the tokenizer's tokens by their roles, such as eos_token."""
    options = tokenizer_options(folder).items()
    return {name: _content(one) for name, one in options if name.endswith("_token") and isinstance(one, str | dict)}


def _end_tokens(folder: Path, config: Config) -> list[int]:
    given = [one.get("eos_token_id") for one in (config, _optional(folder / "generation_config.json"))]
    ids = [token for some in given for token in (some if isinstance(some, list) else [some])]
    return list(dict.fromkeys(token for token in ids if isinstance(token, int)))


def _chat_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_small(file, "a chat template", megabytes=1).decode("utf-8-sig")
    template = tokenizer_options(folder).get("chat_template")
    if isinstance(template, list):  # Several templates, each with its name.
        return next((one["template"] for one in template if one["name"] == "default"), None)
    return template


def _languages(folder: Path, config: Config, vocab: Vocabulary) -> Flat:
    """Return the settings that say how a model names languages, and which pair it translates by default."""
    options, kind = tokenizer_options(folder), config["model_type"]
    fifty = vocab.find("af_ZA") is not None
    ways = {
        "marian": ["opus"],
        "m2m_100": ["m2m", "nllb"],
        "mbart": ["mbart50" if fifty else "mbart"],
        "t5": ["madlad"],
    }
    for name in ways.get(kind, []):
        if tags := Languages(ModelSettings(language_tags=name), vocab).tags:
            generation = config | _optional(folder / "generation_config.json")
            first = generation.get("decoder_start_token_id" if name == "mbart" else "forced_bos_token_id")
            target = next((code for code, token in tags.items() if token == first), options.get("tgt_lang"))
            pair = options.get("src_lang"), target
            pairs = [pair] if len(tags.keys() & pair) == 2 else None
            return {"task": "translation", "model.language_tags": name, "model.language_pairs": pairs}
    if kind == "t5" and "translation_en_to_de" in (config.get("task_specific_params") or {}):
        return {"model.language_tags": "t5"}
    pair = options.get("source_lang", ""), options.get("target_lang", "")
    # A longer code of OPUS-MT's may stand for a group of languages.
    return {"model.language_pairs": [pair]} if all(len(str(code)) == 2 for code in pair) else {}


def read_conventions(folder: Path, config: Config, vocab: Vocabulary) -> Flat:
    """Return the settings that say how a published model's tokenizer frames a text."""
    if FAMILIES[config["model_type"]].fixed["stacks"] != "decoder":
        return _languages(folder, config, vocab)
    stops = [token for token in _end_tokens(folder, config) if token != vocab.eos and 0 <= token < vocab.size]
    adds_bos = _published(folder).encode("").ids[:1] == [vocab.bos] or tokenizer_options(folder).get("add_bos_token")
    chosen = {"no_bos": not adds_bos, "stop_pieces": list(map(vocab.piece, stops))}
    chosen["chat_template"] = _chat_template(folder)
    return {f"model.{name}": value for name, value in chosen.items() if value}


def read_vocabulary(folder: Path, config: Config) -> Vocabulary:
    """Read a folder's tokenizer. An export of ours also holds the vocabulary that it was made from, which is taken."""
    if own := [name for name in FILENAMES if name != "tokenizer.json" and (folder / name).exists()]:
        return load_vocabulary(folder / own[0])
    try:
        if (folder / "source.spm").exists():
            tokens = in_id_order(read_json(folder / "vocab.json"))
            sides = (load_vocabulary(folder / f"{side}.spm") for side in ("source", "target"))
            return PairedVocabulary.of(*(OpusVocabulary.of(side, tokens) for side in sides))
        tokenizer, rows = _published(folder), config.get("vocab_size", 0)
        added = _optional(folder / "added_tokens.json")
        tokenizer.add_tokens(
            [one for one in sorted(added, key=added.__getitem__) if tokenizer.token_to_id(one) is None]
        )
        # The table may have rows that no token has. They still take part in the softmax.
        spare = range(tokenizer.get_vocab_size(), min(rows, tokenizer.get_vocab_size() + 10_000))
        tokenizer.add_special_tokens([f"<unused row {row}>" for row in spare])
        # Of a chat model's several end tokens, the tokenizer names the one that ends an answer.
        ends, named = _end_tokens(folder, config), special_tokens(folder).get("eos_token")
        eos = next((token for token in ends if tokenizer.id_to_token(token) == named), next(iter(ends), None))
        start, bos = config.get("decoder_start_token_id"), config.get("bos_token_id")
        if start not in (None, eos) and config.get("model_type") != "mbart":  # mBART may start from a language.
            bos = start
        framed = len(tokenizer.encode("").ids) == 2 and config.get("model_type") in _ENCODERS
        if eos is not None and not framed:
            roles = [eos if bos is None else bos, eos]
            tokenizer.add_special_tokens(list(map(tokenizer.id_to_token, roles)))
            _frame(tokenizer, roles[:1], roles[1:])
        return TokenizerVocabulary(tokenizer.to_str().encode())
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(f"the tokenizer in {folder} cannot be used: {error}") from error


def _from_sentencepiece(vocab: SentencePieceVocabulary, pieces: list[str], masks: bool) -> Any:
    proto = vocab.proto()
    # SentencePiece's language tags include the space that it puts before a line. Here they are matched before that.
    pieces = [piece[1:] if re.fullmatch(f"{SPACE_MARK}>>.+<<", piece) else piece for piece in pieces]
    spec, fallback = proto.normalizer_spec, proto.trainer_spec.byte_fallback
    plain = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        ranked = sorted(plain, key=lambda piece: -plain[piece])
        halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in plain and right in plain]
        ids = {piece: token for token, piece in enumerate(pieces)}
        model: Any = models.BPE(
            ids, merges, unk_token=vocab.piece(vocab.unk or 0), fuse_unk=True, byte_fallback=fallback
        )
    elif proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        model = models.Unigram([(piece, plain.get(piece, _NEVER_MATCHED)) for piece in pieces], vocab.unk, fallback)
    else:
        raise UserError("of SentencePiece models, only BPE and unigram ones can be written for transformers")
    tokenizer, steps = Tokenizer(model), list[Any]()
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    own = [entry.piece for entry in proto.pieces if entry.type == entry.USER_DEFINED]
    own = [piece if piece in pieces else piece[1:] for piece in own]
    if (masks or own) and not spec.remove_extra_whitespaces:  # the text after such a token gets no space of its own
        scheme = "first" if spec.add_dummy_prefix else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, False)
    else:
        steps += [normalizers.Prepend(SPACE_MARK)] if spec.add_dummy_prefix else []
        steps.append(normalizers.Replace(" ", SPACE_MARK))
    tokenizer.normalizer = normalizers.Sequence(steps)
    undoing = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*undoing, decoders.Strip(" ", int(spec.add_dummy_prefix), 0)])
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in own])
    return tokenizer


def takes_raw_text(vocab: Vocabulary) -> bool:
    """Return whether the exported tokenizer segments raw text. If not, it takes our pieces with spaces between them."""
    return isinstance(sides_of(vocab)[1], SentencePieceVocabulary | TokenizerVocabulary | OpusVocabulary)


def padding_token(vocab: Vocabulary) -> int:
    named = (vocab.find(name) for name in ("<pad>", "[PAD]", "<blank>"))
    return next((token for token in named if token in vocab.controls and token is not None), vocab.eos)


def write_tokenizer(folder: Path, vocab: Vocabulary, settings: Settings, pad: int) -> None:
    """Write a tokenizer that transformers loads. `pad` may be one id past the vocabulary's."""
    task = task_of(settings)
    (source, target), pieces, masks = sides_of(vocab), list(vocab.pieces), task.command == "fill"
    if pad == vocab.size:
        pieces = [*("<unused pad>" if piece == "<pad>" else piece for piece in pieces), "<pad>"]
    roles: Config = {"eos_token": pieces[vocab.eos], "pad_token": pieces[pad], "model_input_names": _INPUTS}
    if not isinstance(vocab, TokenizerVocabulary):
        (folder / vocab.filename).write_bytes(vocab.data)
    if isinstance(source, OpusVocabulary) and isinstance(target, OpusVocabulary):
        for name, side in (("source", source), ("target", target)):
            (folder / f"{name}.spm").write_bytes(side.segmenter.data)
        (folder / "vocab.json").write_bytes(json.dumps({piece: token for token, piece in enumerate(pieces)}).encode())
        (folder / "tokenizer_config.json").write_bytes(
            json.dumps(roles | {"tokenizer_class": "MarianTokenizer"}).encode()
        )
        return
    if source is not target:
        raise UserError("a stock transformers tokenizer cannot hold one vocabulary for each side")
    if isinstance(vocab, SentencePieceVocabulary):
        tokenizer = _from_sentencepiece(vocab, pieces, masks)
    elif isinstance(vocab, TokenizerVocabulary):
        tokenizer = Tokenizer.from_str(vocab.tokenizer.to_str())
    else:
        ids = {piece: token for token, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordLevel(ids, pieces[vocab.eos if vocab.unk is None else vocab.unk]))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")

    roles["bos_token"] = pieces[vocab.bos]
    if masks and (mask := next((name for name in (settings.noise.mask_token, *MASK_NAMES) if name in pieces), None)):
        roles["mask_token"] = mask
        tokenizer.add_special_tokens([AddedToken(mask, lstrip=True, normalized=False, special=True)])
    tokenizer.add_special_tokens([pieces[token] for token in (vocab.bos, vocab.eos, pad)])
    form = task.format_of(settings.model, vocab)
    before, after = (form.target_prefix, ()) if task.stacks == "decoder" else (form.source_prefix, form.source_suffix)
    _frame(tokenizer, before, after)
    tokenizer.save(str(folder / "tokenizer.json"))
    # Where no mask needs writing, a control token's name in the text stays text, as it does here.
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": not masks}
    options |= {"clean_up_tokenization_spaces": False, "model_max_length": settings.max_length}
    (folder / "tokenizer_config.json").write_bytes(json.dumps(roles | options, indent=1).encode())
