"""The settings that follow the machine, such as the micro-batch size. They are chosen again when a run moves."""

import torch
from torch import Tensor

from seqsmith.config import Role, Settings, flag, given, select, updated
from seqsmith.data.dataset import Dataset, Loader
from seqsmith.model.attention import has_varlen
from seqsmith.model.build import Placement, build_model
from seqsmith.model.lora import add_adapters
from seqsmith.model.loss import chunk_rows
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.training.graphs import MOST_WORK, can_capture
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import DTYPES, using_device
from seqsmith.utils.errors import first_line
from seqsmith.utils.memory import machine_memory

_PROBE_TOKENS = 2048
_USABLE = 0.85  # of a device's free memory
_HEADROOM = 1.25  # for what the backward pass makes on the way, and for an allocator's gaps
_REPAYS_COMPILING = 180  # seconds of training: compiling takes about a minute, and saves perhaps a third


def parameter_count(settings: Settings, dataset: Dataset) -> int:
    model = Transformer.on_meta_device(settings.model, dataset.vocab.size, dataset.vocab.source.size)
    return sum(weight.numel() for weight in model.parameters())


def trained_count(settings: Settings, dataset: Dataset) -> int:
    """Return how many parameters are kept in fp32: all of them, or LoRA's adapters."""
    model = Transformer.on_meta_device(settings.model, dataset.vocab.size, dataset.vocab.source.size)
    if settings.lora.rank:
        add_adapters(model, settings.lora, {})
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def state_bytes(settings: Settings, dataset: Dataset) -> int:
    """Return one process's memory for weights, their casts, gradients, moments and the moving average."""
    sharers = settings.processes if settings.parallel in ("fsdp", "tensor") else 1
    base = parameter_count(settings, dataset) * DTYPES[settings.precision].itemsize if settings.lora.rank else 0
    return (base + trained_count(settings, dataset) * (22 if settings.weight_smoothing else 18)) // sharers


def _refuse_what_cannot_fit(settings: Settings, dataset: Dataset, device: torch.device) -> None:
    """Refuse a model whose weights, gradients and moments alone need more than all of the device's memory."""
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[1]
    elif device.type in ("cpu", "mps"):
        memory = machine_memory()
    else:
        return
    count = parameter_count(settings, dataset)
    # Muon has one moment fewer, and a frozen weight has neither a gradient nor moments.
    each = 4 if settings.freeze else 12 if settings.optimizer.name == "muon" else 16
    sharers = settings.processes if settings.parallel in ("fsdp", "tensor") else 1
    if settings.lora.rank or count * each // sharers <= memory:
        return
    advice = "Choose a smaller model"
    if settings.origin:
        with_lora = state_bytes(updated(settings, {"lora.rank": 16}), dataset)
        advice = f"Train it with LoRA, as with --lora.rank 16, which needs {with_lora / 2**30:.1f} GB"
    raise UserError(
        f"the model and its optimizer do not fit: training all {count:,} parameters needs "
        f"{state_bytes(settings, dataset) / 2**30:.1f} GB before any activations, and {device} has "
        f"{memory / 2**30:.1f} GB. {advice}, or share it among several devices with --parallel fsdp."
    )


def _kept_bytes(settings: Settings, layers: tuple[int, int], batch: Batch) -> int:
    """Return the bytes of activations that this many encoder and decoder layers keep for the backward pass."""
    config = settings.model.model_copy(update={"layers": layers[0], "decoder_layers": layers[1]})
    model = Transformer(config, 1, DTYPES[settings.precision]).to(batch.labels.device)
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        # A window into something far larger is a dropout mask on a CPU, which costs nothing.
        if tensor.requires_grad or tensor.untyped_storage().nbytes() < 8 * tensor.nbytes:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.hidden(batch)
    weights = sum(model.get_parameter(name).numel() for name in model.hidden_matrices()) * model.dtype.itemsize
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) - weights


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


def _repays_compiling(settings: Settings, dataset: Dataset) -> bool:
    """Judge by rough figures for a recent GPU, uncompiled: 2 ms of launches a layer, and 100 TFLOP/s."""
    config = settings.model
    layers = config.layers + ((config.decoder_layers or config.layers) if config.stacks == "encoder-decoder" else 0)
    operations = 6 * parameter_count(settings, dataset) * settings.batch_tokens / settings.processes
    return settings.steps * max(0.002 * layers, operations / 1e14) >= _REPAYS_COMPILING


def _compiling_failure(settings: Settings, dataset: Dataset, device: torch.device) -> str | None:
    """Make a compiled pass with one layer of each kind, and return why it fails, if it does.

    The run reuses the code that this compiles. It is tuned to the first batch, so that has the run's size.
    """
    log.info("Compiling...")
    config = settings.model.model_copy(update={"layers": 1, "decoder_layers": 1})
    sizes, dtype = (dataset.vocab.size, dataset.vocab.source.size), DTYPES[settings.precision]
    tokens = min(settings.micro_batch_tokens, settings.batch_tokens // settings.processes)
    examples = Loader(dataset, tokens, settings.seed).load().examples
    try:
        with using_device(device):
            model = build_model(
                config, sizes, dtype, Placement(device), training=True, lora=settings.lora, compile=True
            )
            model(Batch.of(examples, device, config.stacks == "decoder"), settings.label_smoothing).backward()
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each fail in their own way.
        return f"{first_line(error)}. Compiling needs Triton, a C compiler and Python.h (gcc and python3-dev on Debian)"
    return None


def fit_to_hardware(
    settings: Settings, request: Settings, earlier: Settings | None, dataset: Dataset, device: torch.device
) -> Settings:
    """Choose the processes, compiling and the micro-batch size. `earlier` has the settings that a resumed run had."""
    settings = updated(settings, {"parallel": settings.parallel or "data", "processes": request.processes or 1})
    if settings.lora.rank and settings.parallel == "tensor" and settings.processes > 1:
        raise UserError("--parallel tensor cannot split LoRA's adapters: give --parallel data or fsdp")
    _refuse_what_cannot_fit(settings, dataset, device)
    # Compiling pays only with the variable-length attention kernel, with which one graph serves every batch.
    compiling = has_varlen(device, DTYPES[settings.precision], settings.model.head_width)
    if settings.model.positions == "relative":  # That kernel cannot add a bias to the scores.
        if request.compile or given(request).get("cuda_graphs"):
            raise UserError("a model with relative positions, such as T5, can use neither --compile nor --cuda-graphs")
        compiling = False
    if request.compile and not compiling:
        raise UserError("--compile needs a GPU with flash attention, and bf16 or fp16")
    if given(request).get("cuda_graphs"):
        if not can_capture(settings, device):
            raise UserError("--cuda-graphs needs one process, on a GPU with flash attention, and no --recompute")
        most = min(settings.micro_batch_tokens, MOST_WORK // parameter_count(settings, dataset))
        if settings.batch_tokens > most:
            raise UserError(f"--cuda-graphs would have no effect, because an update has more than {most:,} tokens")
    for name in ("heads", "kv_heads", "ffn"):
        if settings.parallel == "tensor" and (count := getattr(settings.model, name) or 0) % settings.processes:
            raise UserError(
                f"--parallel tensor cannot split {flag(f'model.{name}')} {count} among {settings.processes} processes"
            )
    moved = not earlier or select(given(earlier), Role.HARDWARE) != select(given(settings), Role.HARDWARE)
    if request.compile is not None:
        compiling = request.compile
    elif compiling:
        # A run that could have compiled on this hardware, and did not, was told not to or has failed to.
        declined = earlier and not moved and not earlier.compile and _repays_compiling(earlier, dataset)
        compiling = not declined and settings.parallel != "tensor" and _repays_compiling(settings, dataset)
    fitted = _with_micro_batch(updated(settings, {"compile": compiling}), request, moved, dataset, device)
    if not (compiling and (failure := _compiling_failure(fitted, dataset, device))):
        return fitted
    if request.compile:
        raise UserError(f"--compile has failed: {failure}. To train without it, give --no-compile.")
    log.warning(f"training without compiling, which has failed: {failure}.")
    return _with_micro_batch(updated(settings, {"compile": False}), request, moved, dataset, device)


def _with_micro_batch(
    settings: Settings, request: Settings, moved: bool, dataset: Dataset, device: torch.device
) -> Settings:
    if settings.memory:
        budget = settings.memory << 20
    elif device.type == "cuda" and not request.micro_batch_tokens:
        torch.cuda.empty_cache()  # What earlier trials have left in PyTorch's cache is free too.
        budget = max(0, int(_USABLE * torch.cuda.mem_get_info(device)[0]) - state_bytes(settings, dataset))
    else:
        return settings
    tokens = tokens_within(budget, settings, dataset, device)
    if request.micro_batch_tokens or not moved:  # The user, or running out of memory, has set a limit.
        tokens = min(tokens, settings.micro_batch_tokens)
    return updated(settings, {"micro_batch_tokens": tokens})
