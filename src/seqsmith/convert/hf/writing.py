"""Writes a model of ours as a folder that a stock transformers class loads."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from seqsmith.checkpoint import MODEL, Checkpoint
from seqsmith.config import Role, everything, select
from seqsmith.config.schema import LoraSettings
from seqsmith.convert.hf import generation, layouts
from seqsmith.convert.hf.config import Config, from_settings, write_json
from seqsmith.convert.hf.conventions import GENERATION
from seqsmith.convert.hf.families import FAMILIES, Family
from seqsmith.convert.hf.original import Original
from seqsmith.convert.hf.tokenizer import padding_token, write_tokenizer
from seqsmith.convert.portable import PortableModel
from seqsmith.convert.weight_map import Tensors
from seqsmith.model.transformer import VOCABULARY_TENSORS
from seqsmith.tasks.languages import Languages
from seqsmith.utils import UserError
from seqsmith.vocab.paired import OpusVocabulary

_NEVER = -1e4  # an output bias that rules a token out, and still fits fp16


def with_languages_last(checkpoint: Checkpoint) -> Checkpoint:
    """Move the pieces that M2M-100 has gained before its languages, which its tokenizer numbers from its list's end."""
    vocab, tags = checkpoint.vocab, set(layouts.M2M_TAGS)
    if not isinstance(vocab, OpusVocabulary) or not tags.issubset(vocab.ids):
        return checkpoint
    last = [piece in tags or piece.startswith(layouts.UNUSED) for piece in vocab.pieces]
    if last == sorted(last):
        return checkpoint
    order, weights = sorted(range(vocab.size), key=last.__getitem__), dict(checkpoint.tensors(MODEL))
    weights |= {name: weights[name][order] for name in weights.keys() & set(VOCABULARY_TENSORS)}
    settings = checkpoint.settings.model_copy(update={"lora": LoraSettings()})
    moved = OpusVocabulary.of(vocab.segmenter, [vocab.pieces[token] for token in order])
    return replace(checkpoint, settings=settings, vocab=moved, imported=weights)


def _conformed(given: PortableModel, family: Family) -> tuple[PortableModel, list[str]]:
    """Return the model rewritten to suit a family as far as that is exact, and what still does not suit it."""
    model, fixed = given.copy(), dict(family.fixed)
    model.add_biases(fixed["bias"], fixed["output_bias"])
    if not fixed["output_bias"]:
        model.absorb_output_bias()
    if fixed["positions"] == "learned":
        model.tabulate_positions()
    if "scale_embeddings" in fixed:
        model.rescale_embeddings(fixed["scale_embeddings"])
    if family.zero_padding:
        del fixed["zero_start"]
    else:
        model.start_from_bos()
    if family.only_activation:
        fixed["activation"] = family.only_activation
    misfits = model.misfits(fixed)
    if family.padding_token not in (None, model.vocab.find("<pad>")):
        misfits.append(f"the padding token's id is not {family.padding_token}")
    return model, misfits


def _choose_family(given: PortableModel) -> tuple[PortableModel, Family]:
    tried, own = [], Original(given.original).config.get("model_type")
    candidates = [one for one in FAMILIES.values() if one.fixed["stacks"] == given.architecture.stacks]
    for family in sorted(candidates, key=lambda one: one.model_type != own):
        model, misfits = _conformed(given, family)
        if not misfits:
            return model, family
        tried.append((len(misfits), family.class_name, "; ".join(misfits)))
    _, nearest, why = min(tried)
    raise UserError(f"no stock transformers class can hold this model. The nearest is {nearest}, where {why}")


def _with_zero_row(model: PortableModel) -> int:
    """Give the model a padding token with a zero vector and return its id: the last, as OPUS-MT's tools expect."""
    pad = model.vocab.size - (model.vocab.pieces[-1] == "<pad>")
    for name in model.weights.keys() & set(VOCABULARY_TENSORS):
        old = model.weights[name]
        unchanged = pad < len(old) and not model.weights["embedding"][pad].any()
        row = old.new_full((1, *old.shape[1:]), _NEVER if name == "output_bias" else 0)
        model.weights[name] = old if unchanged else torch.cat([old[:pad], row])
    return pad


def _tensors(model: PortableModel, family: Family, tied: bool, unused: Tensors) -> Tensors:
    """Return the weights by the class's names, with the `unused` ones of the model that was imported."""
    name, one_input = family.weights.name, model.architecture.tied in ("all", "input")
    # These are the tables that the class takes from the shared one.
    copies = ["embedding", "output_embedding"] if tied else []
    if one_input and (family.always_shared or (tied and not family.separate_embeddings)):
        copies += ["embedding", "source_embedding"]
    model.untie()
    weights = {ours: model.weights[ours] for ours in model.shapes() if ours not in copies}
    if family.segments:
        segments = unused.setdefault(family.segment_table, torch.zeros(2, model.architecture.width))
        weights["encoder.position_embedding"] = weights["encoder.position_embedding"] - segments[0]
    tensors = family.weights_of(model.architecture).to_theirs(weights)
    tensors[family.shared] = model.weights["embedding"].clone()
    for theirs, rows in unused.items():
        tensors[theirs] = torch.cat([rows, tensors[theirs][len(rows) :]]) if theirs in tensors else rows
    if family.segments and not tied:
        tensors[family.untied_bias] = tensors[name("output_bias")].clone()
    return tensors


def _config(model: PortableModel, family: Family, published: Config, changes: Config) -> Config:
    """Return the config.json. An imported model gets its `published` one, but for what training can change."""
    config = from_settings(model.architecture, family, model.table_length)
    if published:
        lengths = ["max_positions", "context_length"] if len(model.stacks) == 1 else ["max_positions"]
        longer = [theirs for theirs, ours, _ in family.options if ours in lengths]
        config = published | {name: config[name] for name in ("architectures", *longer)}
    elif len(model.stacks) == 2:
        config |= {"is_encoder_decoder": True, "forced_eos_token_id": None}
    return config | changes | {stack: config[stack] | changes for stack in config.keys() & {"encoder", "decoder"}}


def _tokenizer_options(model: PortableModel, published: Config) -> Config:
    """Return an imported tokenizer's options, with the languages that the model has been trained on since."""
    languages = Languages(model.architecture, model.vocab)
    if not (published and languages.convention) or languages.convention.as_text:
        return published
    # These two classes refuse a language that they were not published with.
    known = {"m2m": layouts.M2M_CODES, "mbart50": layouts.MBART_CODES}.get(languages.name or "", languages.tags)
    options = dict(published)
    if len(languages.pairs) == 1:
        pair = zip(("src_lang", "tgt_lang"), languages.pairs[0], strict=False)
        options |= {name: code for name, code in pair if code in known}
    if languages.name == "m2m":  # A tag that is only in vocab.json would not be left out of decoded text.
        options.pop("extra_special_tokens", None)
        added = (model.vocab.piece(token) for code, token in languages.tags.items() if code not in known)
        options["additional_special_tokens"] = [*layouts.M2M_TAGS, *added]
    return options


def write_model(given: PortableModel, folder: Path, trained: bool) -> str:
    """Write the folder, and return the name of the class that loads it. `trained` is false for a mere import."""
    (model, family), original = _choose_family(given), Original(given.original)
    vocab, architecture = model.vocab, model.architecture
    published = original.config if original.config.get("model_type") == family.model_type else {}
    pad = _with_zero_row(model) if architecture.zero_start else padding_token(vocab)
    write_tokenizer(folder, vocab, model.settings, pad, _tokenizer_options(model, original.tokenizer))

    tokens = {"pad_token_id": pad, "bos_token_id": vocab.bos, "eos_token_id": vocab.eos}
    if len(model.stacks) == 2:
        tokens["decoder_start_token_id"] = pad if architecture.zero_start else model.format.target_prefix[0]
    if published and original.tokenizer and not (architecture.zero_start and pad != published.get("pad_token_id")):
        tokens = {}  # The published ids still hold.
    if "decoder" in model.stacks:
        if tokens:
            settings = original.generation.get("given", {}) | tokens | generation.from_settings(model, pad)
        else:
            settings = generation.as_published(model, original.generation, trained)
        write_json(folder / GENERATION, settings)
    if family.names_mask and tokens:
        tokens["mask_token_id"] = pad if vocab.mask is None else vocab.mask

    tied = architecture.tied == "all" or (architecture.tied == "output" and len(model.stacks) == 1)
    tied = tied and (not published or published.get("tie_word_embeddings", family.tied))
    changes = tokens | {"vocab_size": len(model.weights["embedding"]), "tie_word_embeddings": tied}
    if "decoder_vocab_size" in published:
        changes["decoder_vocab_size"] = changes["vocab_size"]
    # Training moves a weight by less than bf16 can show, so only an untrained model goes back to its own type.
    dtype = "float32" if trained else original.source.get("dtype", "float32")
    config = _config(model, family, published, changes | {"dtype": dtype})
    write_json(folder / "config.json", config | {"seqsmith": select(everything(given.settings), Role.EXPORTED)})
    tensors = _tensors(model, family, tied, original.tensors if published else {})
    for name, tensor in tensors.items():
        tensors[name] = tensor.to(getattr(torch, dtype))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return family.class_name
