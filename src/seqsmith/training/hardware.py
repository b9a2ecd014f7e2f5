"""The settings that follow the machine, and so are chosen again when a run moves to another."""

import importlib.util
import shutil

import torch

from seqsmith.config import Settings, build, given
from seqsmith.data.dataset import Dataset, Loader
from seqsmith.model.attention import has_varlen
from seqsmith.model.transformer import Transformer
from seqsmith.training.micro_batches import PROBE_TOKENS, fitted_tokens
from seqsmith.utils import UserError
from seqsmith.utils.devices import DTYPES

_USABLE = 0.85  # of a device's free memory


def parameter_count(settings: Settings, dataset: Dataset) -> int:
    model = Transformer.on_meta_device(settings.model, dataset.vocab.size, dataset.vocab.source.size)
    return sum(weight.numel() for weight in model.parameters())


def state_bytes(settings: Settings, dataset: Dataset) -> int:
    """Weights, gradients, moments and the average, in one process; and the narrow copies of the weights."""
    sharers = settings.processes if settings.parallel in ("fsdp", "tensor") else 1
    return parameter_count(settings, dataset) * (18 + 4 * bool(settings.weight_smoothing)) // sharers


def tokens_within(budget: int, settings: Settings, dataset: Dataset, device: torch.device) -> int:
    _, examples, _ = Loader(dataset, PROBE_TOKENS, settings.seed).load(0, [0] * len(dataset.streams))
    return fitted_tokens(settings, dataset.vocab.size, examples, device, budget)


def _compiles(settings: Settings, device: torch.device) -> bool:
    """Only with the variable-length kernel does a batch's shape not call for code of its own."""
    shape, dropping = settings.model, settings.model.attention_dropout or any(settings.schedule.attention_dropout or ())
    return not dropping and has_varlen(device, DTYPES[settings.precision], shape.width // shape.heads)


def for_hardware(
    settings: Settings, request: Settings, earlier: Settings | None, dataset: Dataset, device: torch.device
) -> Settings:
    """`earlier` is what a resumed run had."""
    settings = build({"parallel": "data"} | given(settings) | {"processes": request.processes or 1})
    if request.compile and not _compiles(settings, device):
        raise UserError("--compile needs an NVIDIA GPU with flash attention, bf16 or fp16, and no attention dropout")
    shape = settings.model
    for name, count in (("heads", shape.heads), ("kv-heads", shape.kv_heads or 0), ("ffn", shape.ffn)):
        if settings.parallel == "tensor" and count % settings.processes:
            raise UserError(
                f"--parallel tensor cannot split --model.{name} {count} among {settings.processes} processes"
            )
    facts = ("memory", "device", "precision", "processes", "parallel", "recompute")
    moved = not earlier or any(getattr(earlier, fact) != getattr(settings, fact) for fact in facts)
    usual = bool(importlib.util.find_spec("triton") and shutil.which("cc")) and settings.parallel != "tensor"
    wanted = request.compile if request.compile is not None else usual and (moved or settings.compile)
    settings.compile = bool(wanted) and _compiles(settings, device)

    if settings.memory:
        budget = settings.memory << 20
    elif device.type == "cuda" and not request.micro_batch_tokens:
        budget = max(0, int(_USABLE * torch.cuda.mem_get_info(device)[0]) - state_bytes(settings, dataset))
    else:
        return settings
    fitted = tokens_within(budget, settings, dataset, device)
    chosen = request.micro_batch_tokens or not moved  # by the user, or by running out of memory
    settings.micro_batch_tokens = min(fitted, settings.micro_batch_tokens) if chosen else fitted
    return settings
