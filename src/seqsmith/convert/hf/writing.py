"""Writes a model of ours as a folder that a stock transformers class loads."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from seqsmith.config import Role, everything, select
from seqsmith.convert.hf import generation
from seqsmith.convert.hf.config import from_settings
from seqsmith.convert.hf.families import FAMILIES, Family
from seqsmith.convert.hf.tokenizer import padding_token, write_tokenizer
from seqsmith.convert.portable import PortableModel
from seqsmith.model.transformer import VOCABULARY_TENSORS
from seqsmith.utils import UserError

_NEVER = -1e4  # an output bias that rules a token out, and still fits fp16


def _conformed(original: PortableModel, family: Family) -> tuple[PortableModel, list[str]]:
    """Return the model rewritten to suit a family as far as that is exact, and what still does not suit it."""
    model, fixed = original.copy(), dict(family.fixed)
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


def _choose_family(original: PortableModel) -> tuple[PortableModel, Family]:
    tried = []
    for family in (one for one in FAMILIES.values() if one.fixed["stacks"] == original.architecture.stacks):
        model, misfits = _conformed(original, family)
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


def write_model(original: PortableModel, folder: Path) -> str:
    """Write the folder, and return the name of the class that loads it."""
    model, family = _choose_family(original)
    vocab, architecture, name = model.vocab, model.architecture, family.weights.name
    pad = _with_zero_row(model) if architecture.zero_start else padding_token(vocab)
    tokens = {"pad_token_id": pad, "bos_token_id": vocab.bos, "eos_token_id": vocab.eos}
    if len(model.stacks) == 2:
        tokens["decoder_start_token_id"] = pad if architecture.zero_start else model.format.target_prefix[0]
    write_tokenizer(folder, vocab, model.settings, pad)

    tied = architecture.tied == "all" or (architecture.tied == "output" and len(model.stacks) == 1)
    config, sizes = (
        from_settings(architecture, family, model.table_length),
        {"vocab_size": len(model.weights["embedding"])},
    )
    config |= (
        tokens | sizes | {"tie_word_embeddings": tied, "seqsmith": select(everything(original.settings), Role.EXPORTED)}
    )
    for stack in config.keys() & {"encoder", "decoder"}:
        config[stack] |= tokens | sizes | {"tie_word_embeddings": tied}
    model.untie()
    tensors = family.weights_of(architecture).to_theirs({ours: model.weights[ours] for ours in model.shapes()})
    tensors[family.shared] = tensors[name("embedding")].clone()
    if tied:
        copies = ["embedding", "output_embedding"] + ([] if family.separate_embeddings else ["source_embedding"])
        tensors = {key: one for key, one in tensors.items() if key == family.shared or key not in map(name, copies)}
    if family.segments:
        tensors[family.segment_table] = torch.zeros(2, architecture.width)
        if not tied:
            tensors[family.untied_bias] = tensors[name("output_bias")].clone()
    if len(model.stacks) == 2:
        config |= {"is_encoder_decoder": True, "forced_eos_token_id": None}
    if family.names_mask:
        config["mask_token_id"] = pad if vocab.mask is None else vocab.mask
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_bytes(json.dumps(config, indent=1).encode())
    if "decoder" in model.stacks:
        (folder / generation.FILE).write_bytes(
            json.dumps(tokens | generation.from_settings(model, pad), indent=1).encode()
        )
    return family.class_name
