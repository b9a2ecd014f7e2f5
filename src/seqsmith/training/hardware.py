"""The settings that follow the machine, and so are chosen again when a run moves to another."""

import importlib.util
import shutil

import torch

from seqsmith.corpus.dataset import Dataset, Loader
from seqsmith.device import DTYPES
from seqsmith.errors import UserError
from seqsmith.model.transformer import Transformer
from seqsmith.model.varlen import has_varlen
from seqsmith.settings.reading import build, given
from seqsmith.settings.schema import Settings
from seqsmith.training.micro_batches import PROBE_TOKENS, fitted_tokens

_USABLE = 0.85  # of a device's free memory


def parameter_count(settings: Settings, dataset: Dataset) -> int:
    with torch.device("meta"):
        model = Transformer(settings.model, dataset.vocab.size, source_size=dataset.vocab.source.size)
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
    tools = importlib.util.find_spec("triton") and shutil.which("cc")
    wanted = request.compile if request.compile is not None else bool(tools) and settings.parallel != "tensor"
    settings.compile = wanted and _compiles(settings, device)

    facts = ("memory", "device", "processes", "parallel", "recompute")
    if request.micro_batch_tokens or (
        earlier and all(getattr(earlier, one) == getattr(settings, one) for one in facts)
    ):
        return settings
    if settings.memory:
        settings.micro_batch_tokens = tokens_within(settings.memory << 20, settings, dataset, device)
    elif device.type == "cuda":
        free = int(_USABLE * torch.cuda.mem_get_info(device)[0]) - state_bytes(settings, dataset)
        settings.micro_batch_tokens = tokens_within(max(free, 0), settings, dataset, device)
    return settings
