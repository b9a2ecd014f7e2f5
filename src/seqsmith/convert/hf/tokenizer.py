"""Converts a Hugging Face folder's tokenizer to a vocabulary of ours, and back."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from seqsmith.config import Settings
from seqsmith.convert.hf import layouts
from seqsmith.convert.hf.config import Config, optional_json, read_json, tokenizer_options, write_json
from seqsmith.convert.hf.conventions import TEMPLATE, default_template, end_tokens, special_tokens
from seqsmith.convert.hf.families import FAMILIES
from seqsmith.tasks import task_of
from seqsmith.utils import UserError
from seqsmith.vocab import FILENAMES, Vocabulary, load_vocabulary
from seqsmith.vocab.base import MASK_NAMES
from seqsmith.vocab.lists import in_id_order
from seqsmith.vocab.paired import OpusVocabulary, PairedVocabulary, sides_of
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

_ENCODERS = [name for name, family in FAMILIES.items() if family.fixed["stacks"] == "encoder"]
_INPUTS = ["input_ids", "attention_mask"]
_GENERIC: Config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": _INPUTS}


def read_tokenizer(folder: Path, config: Config) -> tuple[Vocabulary, Any]:
    """Return a folder's vocabulary, and the post-processor of the tokenizer that it was made from, if there is one.

    An export of ours also holds the vocabulary that it was made from, which is taken.
    """
    if own := [name for name in FILENAMES if name != "tokenizer.json" and (folder / name).exists()]:
        return load_vocabulary(folder / own[0]), None
    try:
        if (folder / "source.spm").exists():
            tokens = in_id_order(read_json(folder / "vocab.json"))
            sides = (load_vocabulary(folder / f"{side}.spm") for side in ("source", "target"))
            return PairedVocabulary.of(*(OpusVocabulary.of(side, tokens) for side in sides)), None
        if (folder / layouts.FAIRSEQ_MODEL).exists() and (folder / "vocab.json").exists():
            return layouts.m2m_vocabulary(folder, config), None
        tokenizer, added = layouts.published_tokenizer(folder, config), optional_json(folder / "added_tokens.json")
        post_processor = tokenizer.post_processor
        tokenizer.add_tokens(
            [one for one in sorted(added, key=added.__getitem__) if tokenizer.token_to_id(one) is None]
        )
        tokenizer.add_special_tokens(layouts.unused_rows(tokenizer.get_vocab_size(), config))
        _frame_with_roles(tokenizer, folder, config)
        return TokenizerVocabulary(tokenizer.to_str().encode()), post_processor
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(f"the tokenizer in {folder} cannot be used: {error}") from error


def _frame_with_roles(tokenizer: Any, folder: Path, config: Config) -> None:
    """Make the tokenizer put BOS and EOS around a text, which is how a vocabulary of ours knows them."""
    # Of a chat model's several end tokens, the tokenizer names the one that ends an answer.
    ends, named = end_tokens(folder, config), special_tokens(tokenizer_options(folder)).get("eos_token")
    eos = next((token for token in ends if tokenizer.id_to_token(token) == named), next(iter(ends), None))
    start, bos = config.get("decoder_start_token_id"), config.get("bos_token_id")
    if config.get("model_type") in ("t5", "mt5"):
        bos = start or 0
    elif start not in (None, eos) and config.get("model_type") != "mbart":  # mBART may start from a language.
        bos = start
    framed = len(tokenizer.encode("").ids) == 2 and config.get("model_type") in _ENCODERS
    if eos is not None and not framed:
        roles = [eos if bos is None else bos, eos]
        tokenizer.add_special_tokens(list(map(tokenizer.id_to_token, roles)))
        layouts.frame(tokenizer, roles[:1], roles[1:])


def takes_raw_text(vocab: Vocabulary) -> bool:
    """Return whether the exported tokenizer segments raw text. If not, it takes our pieces with spaces between them."""
    return isinstance(sides_of(vocab)[1], SentencePieceVocabulary | TokenizerVocabulary | OpusVocabulary)


def padding_token(vocab: Vocabulary) -> int:
    named = (vocab.find(name) for name in ("<pad>", "[PAD]", "<blank>"))
    return next((token for token in named if token in vocab.controls and token is not None), vocab.eos)


def _write_listed(folder: Path, source: OpusVocabulary, target: OpusVocabulary, pieces: list[str]) -> str:
    """Write OPUS-MT's or M2M-100's files, and return the name of the class that reads them."""
    if m2m := layouts.M2M_TAGS[0] in target.ids:
        (folder / layouts.FAIRSEQ_MODEL).write_bytes(target.segmenter.data)
        pieces = pieces[: target.ids[layouts.M2M_TAGS[0]]]
    else:
        for name, side in (("source", source), ("target", target)):
            (folder / f"{name}.spm").write_bytes(side.segmenter.data)
    write_json(folder / "vocab.json", {piece: token for token, piece in enumerate(pieces)})
    return "M2M100Tokenizer" if m2m else "MarianTokenizer"


def _write_as_published(folder: Path, vocab: TokenizerVocabulary, post_processor: Config | None) -> None:
    """Write an imported tokenizer with the pieces that it has gained, and without what the import changed in it."""
    content = json.loads(vocab.tokenizer.to_str()) | {"post_processor": post_processor}
    while content["added_tokens"] and (last := content["added_tokens"][-1])["content"].startswith(layouts.UNUSED):
        if last["id"] < len(content["model"]["vocab"]):  # New pieces follow it.
            break
        content["added_tokens"].pop()
    (folder / "tokenizer.json").write_bytes(json.dumps(content, ensure_ascii=False).encode())


def _write_own(folder: Path, vocab: Vocabulary, settings: Settings, pieces: list[str], pad: int) -> Config:
    """Write any vocabulary as a tokenizer.json, and return the options that go with it."""
    task = task_of(settings)
    masks = task.command == "fill"
    if isinstance(vocab, SentencePieceVocabulary):
        tokenizer = layouts.from_sentencepiece(vocab, pieces, masks)
    elif isinstance(vocab, TokenizerVocabulary):
        tokenizer = Tokenizer.from_str(vocab.tokenizer.to_str())
    else:
        ids = {piece: token for token, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordLevel(ids, pieces[vocab.eos if vocab.unk is None else vocab.unk]))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")

    options: Config = _GENERIC | {"bos_token": pieces[vocab.bos]}
    if masks and (mask := next((name for name in (settings.noise.mask_token, *MASK_NAMES) if name in pieces), None)):
        options["mask_token"] = mask
        tokenizer.add_special_tokens([AddedToken(mask, lstrip=True, normalized=False, special=True)])
    tokenizer.add_special_tokens([pieces[token] for token in (vocab.bos, vocab.eos, pad)])
    form = task.format_of(settings.model, vocab)
    if task.stacks == "decoder":
        layouts.frame(tokenizer, () if settings.model.no_bos else form.target_prefix, ())
    else:
        layouts.frame(tokenizer, form.source_prefix, form.source_suffix)
    tokenizer.save(str(folder / "tokenizer.json"))
    # Unless a mask or a template needs writing, a control token's name in the text stays text, as it does here.
    options["split_special_tokens"] = not (masks or settings.model.chat_template)
    return options | {"clean_up_tokenization_spaces": False, "model_max_length": settings.max_length}


def write_tokenizer(
    folder: Path, vocab: Vocabulary, settings: Settings, pad: int, published: Config | None = None
) -> None:
    """Write a tokenizer that transformers loads. `pad` may be one id past the vocabulary's.

    `published` has the options and the post-processor of the imported tokenizer that the vocabulary descends from.
    """
    (source, target), pieces, options = sides_of(vocab), list(vocab.pieces), dict(published or {})
    post_processor = options.pop("post_processor", None)
    if pad == vocab.size:
        pieces = [*("<unused pad>" if piece == "<pad>" else piece for piece in pieces), "<pad>"]
    roles: Config = {"eos_token": pieces[vocab.eos], "pad_token": pieces[pad], "model_input_names": _INPUTS}
    if not isinstance(vocab, TokenizerVocabulary):
        (folder / vocab.filename).write_bytes(vocab.data)
    if isinstance(source, OpusVocabulary) and isinstance(target, OpusVocabulary):
        options = roles | options | {"tokenizer_class": _write_listed(folder, source, target, pieces)}
    elif source is not target:
        raise UserError("a stock transformers tokenizer cannot hold one vocabulary for each side")
    elif published and isinstance(vocab, TokenizerVocabulary):
        _write_as_published(folder, vocab, post_processor)
        if settings.model.stacks == "decoder":  # Some language models' classes do not segment as their file says.
            options |= _GENERIC
            if "eos_token" not in options:
                options |= {"bos_token": pieces[vocab.bos], "eos_token": pieces[vocab.eos]}
    else:
        options = roles | _write_own(folder, vocab, settings, pieces, pad)
    if (template := settings.model.chat_template) and template != default_template(options):
        options.pop("chat_template", None)
        (folder / TEMPLATE).write_bytes(template.encode())
    write_json(folder / "tokenizer_config.json", options)
