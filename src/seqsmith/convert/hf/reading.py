"""Reads a Hugging Face folder as a model of ours."""

import re
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Encoding

from seqsmith.config import Role, flatten, select
from seqsmith.convert.hf import conventions, original
from seqsmith.convert.hf.config import Config, family_of, read_json, to_settings
from seqsmith.convert.hf.families import Family
from seqsmith.convert.hf.generation import read_generation
from seqsmith.convert.hf.tokenizer import read_tokenizer
from seqsmith.convert.portable import PortableModel, imported_settings
from seqsmith.convert.weight_map import Tensors
from seqsmith.model.layers import sinusoids
from seqsmith.model.transformer import VOCABULARY_TENSORS
from seqsmith.utils import UserError

# Buffers, copies, and the heads of other tasks.
_IGNORED = r"position_ids|inv_freq|\.attn\.(masked_)?bias|decoder\.bias|shared|embed_positions\.weights"
_OTHER_HEADS = "pooler|seq_relationship|classification_head"
_IGNORED += rf"|EncDecAttention\.relative_attention_bias|{_OTHER_HEADS}"


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists() and isinstance(
            shards := read_json(index).get("weight_map"), dict
        ):
            return sorted({folder / Path(str(shard)).name for shard in shards.values()})
    raise UserError("it has neither model.safetensors nor pytorch_model.bin")


def _tensors(folder: Path, family: Family) -> Tensors:
    tensors: Tensors = {}
    for file in _weight_files(folder):
        try:
            # With weights_only, a pickle can hold tensors and nothing that runs.
            if file.suffix == ".bin":
                tensors |= torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
            else:
                tensors |= load_file(file)
        except (SafetensorError, UnpicklingError, RuntimeError, EOFError, TypeError, OSError) as error:
            raise UserError(f"{file.name} cannot be read as plain tensors: {str(error)[:200]}") from None
    prefix = "" if any(name.startswith(family.prefix) for name in tensors) else family.prefix
    old_names = {"gamma": "weight", "beta": "bias"}
    return {prefix + re.sub("(gamma|beta)$", lambda old: old_names[old[0]], name): one for name, one in tensors.items()}


def _add_implied(tensors: Tensors, model: PortableModel, family: Family, config: Config) -> None:
    """Add the tensors that transformers makes for itself when it loads, and so need not save."""
    name, architecture, tied = family.weights.name, model.architecture, config.get("tie_word_embeddings", family.tied)
    shared = tensors.get(family.shared, tensors.get(name("embedding")))
    if shared is not None:
        tensors.setdefault(name("embedding"), shared)
        if tied:  # A table that is saved all the same, and differs, stays apart in transformers too.
            tensors.setdefault(name("output_embedding"), shared)
        if len(model.stacks) == 2 and (tied or not family.separate_embeddings):
            tensors.setdefault(name("source_embedding"), shared)
    if len(model.stacks) == 2 and architecture.output_bias:
        tensors.setdefault(name("output_bias"), torch.zeros(1, model.vocab.size))
    # The width is checked against a real tensor before a table is made as large as the config declares.
    if family.own_sinusoids and shared is not None and shared.shape[-1] == architecture.width:
        table = sinusoids(torch.arange(min(architecture.max_positions, 16_384)), architecture.width, "sinusoidal")
        for stack in model.stacks:
            tensors.setdefault(name(f"{stack}.position_embedding"), table)
    if family.segments:  # with one segment, its embedding is a constant
        positions, segments = name("encoder.position_embedding"), family.segment_table
        if segments not in tensors:
            raise UserError(f"the tensor {segments} is missing")
        if positions in tensors and tensors[positions].shape[-1] == tensors[segments].shape[-1]:
            tensors[positions] = tensors[positions].float() + tensors[segments][0]
        del tensors[segments]
        if not tied and family.untied_bias in tensors:
            tensors[name("output_bias")] = tensors[family.untied_bias]


def _drop_added_padding(tensors: Tensors, family: Family, size: int) -> None:
    for name in {family.shared, *map(family.weights.name, VOCABULARY_TENSORS)} & tensors.keys():
        tensors[name] = tensors[name][:, :size] if name.endswith("bias") else tensors[name][:size]


def _unused(tensors: Tensors, model: PortableModel, family: Family) -> Tensors:
    """Return what an export must give back, although the model does not compute with it here."""
    unused = {name: one for name, one in tensors.items() if re.search(_OTHER_HEADS, name) and one.ndim}
    if family.segments and family.segment_table in tensors:
        unused[family.segment_table] = tensors[family.segment_table]
    for table in (family.weights.name(f"{stack}.position_embedding") for stack in model.stacks):
        if family.weights.first_position and table in tensors:
            unused[table] = tensors[table][: family.weights.first_position]
    return unused


def read_model(folder: Path) -> PortableModel:
    config = read_json(folder / "config.json")
    family, (vocab, post_processor) = family_of(config), read_tokenizer(folder, config)
    chosen, tensors = to_settings(config, family), _tensors(folder, family)
    if isinstance(own := config.get("seqsmith"), dict):
        chosen |= {"model.context_length": None} | select(flatten(own), Role.EXPORTED)
    else:
        chosen["task"] = family.task
        if chosen["model.stacks"] == "decoder":
            added = post_processor.process(Encoding()).ids if post_processor else []
            chosen |= conventions.of_language_model(folder, config, vocab, adds_bos=added[:1] == [vocab.bos])
        elif chosen["model.stacks"] == "encoder-decoder":
            chosen |= conventions.of_translator(folder, config, vocab)
        if family.own_sinusoids:
            chosen["model.context_length"] = chosen["model.max_positions"]
    start = config.get("decoder_start_token_id", family.start_token)
    if chosen["model.stacks"] == "encoder-decoder" and start == vocab.eos != vocab.bos:
        chosen["model.eos_start"] = True
    if family.zero_padding and start == vocab.size == config.get("vocab_size", 0) - 1:
        _drop_added_padding(tensors, family, vocab.size)
        chosen["model.zero_start"] = True
    model = PortableModel(imported_settings(chosen | {"model.tied": "none"}), vocab, {})
    unused = _unused(tensors, model, family)
    types = {one.dtype for name, one in tensors.items() if name.endswith(".weight")}
    _add_implied(tensors, model, family, config)
    model.weights = family.weights_of(model.architecture).to_ours(tensors, model.shapes(), _IGNORED)
    if family.zero_padding and not model.weights["embedding"][vocab.bos].any():
        model.change(zero_start=True)
    model.tie_equal()
    model.drop_zero_output_bias()
    model.recognise_sinusoids()
    generation = read_generation(folder, config, model) if "decoder" in model.stacks else {}
    dtype = str(types.pop() if len(types) == 1 else torch.float32).removeprefix("torch.")
    model.original = original.files_of(folder, config, post_processor, generation, unused, dtype)
    return model
