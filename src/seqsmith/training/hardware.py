"""The settings that follow the machine, such as the micro-batch size. They are chosen again when a run moves."""

import importlib.util
import shutil

import torch
from torch import Tensor

from seqsmith.config import Role, Settings, flag, given, select, updated
from seqsmith.data.dataset import Dataset, Loader
from seqsmith.model.attention import has_varlen
from seqsmith.model.loss import chunk_rows
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.utils import UserError
from seqsmith.utils.devices import DTYPES

_PROBE_TOKENS = 2048
_USABLE = 0.85  # of a device's free memory
_HEADROOM = 1.25  # for what the backward pass makes on the way, and for an allocator's gaps


def parameter_count(settings: Settings, dataset: Dataset) -> int:
    model = Transformer.on_meta_device(settings.model, dataset.vocab.size, dataset.vocab.source.size)
    return sum(weight.numel() for weight in model.parameters())


def state_bytes(settings: Settings, dataset: Dataset) -> int:
    """Return one process's memory for weights, their casts, gradients, moments and the moving average."""
    sharers = settings.processes if settings.parallel in ("fsdp", "tensor") else 1
    return parameter_count(settings, dataset) * (22 if settings.weight_smoothing else 18) // sharers


def _kept_bytes(settings: Settings, layers: tuple[int, int], batch: Batch) -> int:
    """Return the bytes of activations that this many encoder and decoder layers keep for the backward pass."""
    config = settings.model.model_copy(update={"layers": layers[0], "decoder_layers": layers[1]})
    model = Transformer(config, 1, DTYPES[settings.precision]).to(batch.labels.device)
    weights = {size for weight in model.parameters() for size in (weight.shape, weight.shape[::-1])}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        # A window into something far larger is a dropout mask on a CPU, which costs nothing.
        if tensor.shape not in weights and tensor.untyped_storage().nbytes() < 8 * tensor.nbytes:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.hidden(batch)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def tokens_within(budget: int, settings: Settings, dataset: Dataset, device: torch.device) -> int:
    """Return the most target tokens that a pass can take in `budget` bytes, measured on one and on two layers."""
    examples, config = Loader(dataset, _PROBE_TOKENS, settings.seed).load().examples, settings.model
    # The models that are measured have a vocabulary of one token.
    blank = [
        one._replace(source=None if one.source is None else [0] * len(one.source), target=[0] * len(one.target))
        for one in examples
    ]
    batch, itemsize = Batch.of(blank, device), DTYPES[settings.precision].itemsize
    one, *two = (_kept_bytes(settings, layers, batch) for layers in ((1, 1), (2, 1), (1, 2)))
    counts = config.layers, config.decoder_layers or config.layers
    if settings.recompute:  # One block at a time has its activations, and every block keeps its input.
        rows = len(batch.target.tokens) + (len(batch.source.tokens) if batch.source else 0)
        kept = one + max(counts) * rows * config.width * itemsize
    else:
        kept = one + sum((count - 1) * (more - one) for count, more in zip(counts, two, strict=True))
    per_token = _HEADROOM * kept / sum(len(example.target) for example in examples)
    # A chunk of logits grows with the pass until it is full. Uncompiled, an accelerator has fp32 copies of it.
    logits = dataset.vocab.size * (itemsize if device.type == "cpu" else 2 * itemsize if settings.compile else 16)
    full = chunk_rows(device, dataset.vocab.size)
    return max(1, int(max(budget / (per_token + logits), (budget - full * logits) / per_token)))


def _can_compile(settings: Settings, device: torch.device) -> bool:
    """Compiling pays only with the variable-length attention kernel, with which one graph serves every batch."""
    config, dropping = (
        settings.model,
        settings.model.attention_dropout or any(settings.schedule.attention_dropout or ()),
    )
    return not dropping and has_varlen(device, DTYPES[settings.precision], config.width // config.heads)


def fit_to_hardware(
    settings: Settings, request: Settings, earlier: Settings | None, dataset: Dataset, device: torch.device
) -> Settings:
    """Choose the processes, compiling and the micro-batch size. `earlier` has the settings that a resumed run had."""
    settings = updated(settings, {"parallel": settings.parallel or "data", "processes": request.processes or 1})
    if request.compile and not _can_compile(settings, device):
        raise UserError("--compile needs an NVIDIA GPU with flash attention, bf16 or fp16, and no attention dropout")
    for name in ("heads", "kv_heads", "ffn"):
        if settings.parallel == "tensor" and (count := getattr(settings.model, name) or 0) % settings.processes:
            raise UserError(
                f"--parallel tensor cannot split {flag(f'model.{name}')} {count} among {settings.processes} processes"
            )
    moved = not earlier or select(given(earlier), Role.HARDWARE) != select(given(settings), Role.HARDWARE)
    usual = bool(importlib.util.find_spec("triton") and shutil.which("cc")) and settings.parallel != "tensor"
    wanted = request.compile if request.compile is not None else usual and (moved or settings.compile)
    settings = updated(settings, {"compile": bool(wanted) and _can_compile(settings, device)})

    if settings.memory:
        budget = settings.memory << 20
    elif device.type == "cuda" and not request.micro_batch_tokens:
        budget = max(0, int(_USABLE * torch.cuda.mem_get_info(device)[0]) - state_bytes(settings, dataset))
    else:
        return settings
    tokens = tokens_within(budget, settings, dataset, device)
    if request.micro_batch_tokens or not moved:  # The user, or running out of memory, has set a limit.
        tokens = min(tokens, settings.micro_batch_tokens)
    return updated(settings, {"micro_batch_tokens": tokens})
