import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer

from seqsmith.api import read_request
from seqsmith.checkpoint import find_checkpoint
from seqsmith.config import ModelSettings
from seqsmith.config.presets import preset_shape
from seqsmith.data.builder import DatasetBuilder
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.utils.sequences import Example
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

CPU = torch.device("cpu")
TASKS = ("translation", "lm", "denoising", "mlm")
COMMAND = [sys.executable, "-m", "seqsmith"]

# Small enough for an update to take a few milliseconds.
MICRO = {"model.layers": 1, "model.width": 32, "batch_tokens": 128, "steps": 6, "precision": "fp32"}
MICRO |= {"validation.metrics": ["loss"]}
SHAPES = [
    {},
    {"preset": "marian-base"},
    {"norm_place": "pre", "norm": "layer", "positions": "sinusoidal", "gated": False, "activation": "relu"},
    {"tied": "none", "decoder_layers": 1},
    {"preset": "bart-base"},
]


def shared(name):
    path = Path(os.environ.get("SEQSMITH_DATA", Path(__file__).parents[2] / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs {name} from the data folder; set SEQSMITH_DATA")
    return path


def write(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def write_pairs(folder, pairs, name="train"):
    return [write(folder / f"{name}.{side}", [pair[i] for pair in pairs]) for i, side in enumerate(("en", "de"))]


def flags(settings):
    words = []
    for name, value in settings.items():
        words += ["--" + name.replace("_", "-"), *map(str, value if isinstance(value, list) else [value])]
    return words


def seqsmith_process(*arguments, stdin=b""):
    return subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=300)


def prepared(cache, **settings):
    builder = DatasetBuilder(read_request(None, settings)[0])
    return builder.dataset(builder.vocabulary(), cache)


def stored(dataset):
    return [[field.tolist() for field in fields] for fields in dataset.store.take(np.arange(len(dataset.store)))]


def final_tensors(run):
    last = run / "checkpoints" / "last"
    return load_file(last / "model.safetensors") | load_file(last / "training.safetensors")


def same_tensors(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


def records(run, kind):
    """Without the clock readings, so that two runs can be compared."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k not in ("seconds", "time")} for line in lines if line["kind"] == kind]


def figures(run, kind):
    return [{name: value for name, value in one.items() if not isinstance(value, str)} for one in records(run, kind)]


def flip_byte(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


def random_model(preset="tiny", vocab_size=50, stacks="encoder-decoder", **changes):
    """Every weight is random, so that none can be ignored unnoticed, as one at its initial 0 or 1 could."""
    shape = preset_shape(preset, stacks) | {"layers": 2, "width": 32, "heads": 2, "ffn": 48, "dropout": 0.0} | changes
    torch.manual_seed(0)
    model = Transformer(ModelSettings(**shape), vocab_size)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=1.0 if name.endswith("norm.weight") else 0.0, std=0.2)
    return model


def random_examples(lengths, vocab_size=50):
    generator = torch.Generator().manual_seed(1)
    examples = []
    for sizes in lengths:
        source, labels = (torch.randint(4, vocab_size, (size,), generator=generator).tolist() for size in sizes)
        examples.append(Example(source, [2, *labels[:-1]], labels))
    return examples


ZH_WORDS = (
    "我 今天 明天 去 打篮球 旅游 吃饭 不 回来 中华人民共和国 人民 北京大学 学习 计算机科学 后天 下周 请假".split()
)


def bert_folder(folder, lower_case=True):
    """A small BERT vocabulary, which spells ASCII and `ZH_WORDS`."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789" + "AB" * (not lower_case)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"。，！？.,[]", *sorted(set("".join(ZH_WORDS)))]
    folder.mkdir(exist_ok=True)
    write(folder / "vocab.txt", [*pieces, *letters, *(f"##{letter}" for letter in letters), "play", "##ing"])
    return folder


def zh_documents(count, sentences=6):
    draw = random.Random(0)
    return [
        "".join("".join(draw.choices(ZH_WORDS, k=draw.randint(2, 9))) + "。" for _ in range(draw.randint(1, sentences)))
        for _ in range(count)
    ]


def tables(path):
    with h5py.File(path) as file:
        return {name: table[:] for name, table in file.items()}


def scrambled(run):
    """Makes every weight of the run's model random, so that none can be ignored unnoticed."""
    checkpoint, generator = find_checkpoint(run), torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(weight.shape, generator=generator) * 0.2 + name.endswith("norm.weight")
        for name, weight in checkpoint.tensors("model.safetensors").items()
    }
    replace(checkpoint, path=checkpoint.path.resolve()).write(weights, checkpoint.tensors("training.safetensors"))
    return run


def logits(model, example):
    """Of a loaded model, at the rows that have labels."""
    hidden = model.transformer.hidden(Batch.of([example], CPU))[: len(example.labels)]
    return torch.nn.functional.linear(hidden, *model.transformer.output_layer(hidden.dtype))


def other_domain(pairs):
    """The same grammar with words that the demo's vocabulary has never seen."""
    return [
        (f"{english} Pharmacokinetics ≥ {len(english)}", f"{german} Pharmakokinetik ≥ {len(english)}")
        for english, german in pairs
    ]


CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def chat_vocabulary(pairs):
    """A small byte-level vocabulary that has the markers of `CHATML`."""
    tokenizer, markers = ByteLevelBPETokenizer(), ["<s>", "</s>", "<|start|>", "<|end|>"]
    tokenizer.train_from_iterator(map(" ".join, pairs[:200]), 420, show_progress=False, special_tokens=markers)
    return TokenizerVocabulary(tokenizer.to_str().encode())
