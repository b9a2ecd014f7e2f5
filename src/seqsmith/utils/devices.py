"""Choosing the device and the precision to compute with."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from seqsmith.utils.console import log
from seqsmith.utils.errors import UserError, first_line, import_optional

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # CDNA, and RDNA from its third generation
_INSTALL = (
    "Install a build of PyTorch that suits the card and its driver, from https://pytorch.org/get-started/locally. "
    "NVIDIA's cards before the T4 and RTX 20 series, and its drivers before 580, need one for CUDA 12, as in "
    "`pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126`."
)


def choose_device(names: str | None, rank: int | None = None) -> torch.device:
    """Return the device that `find_device` names, once it has been seen to compute."""
    device = find_device(names, rank)
    if device.type != "cpu":
        _try_kernel(device)
    elif not names:
        _warn_of_unused_gpu()
    return device


@cache
def _try_kernel(device: torch.device) -> None:
    """A GPU counts as available even if PyTorch was built without kernels for it."""
    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        advice = "Other programs may be using it." if is_out_of_memory(error) else _INSTALL
        raise UserError(
            f"{device} cannot compute ({first_line(error)}). {advice} To run on the CPU, give --device cpu."
        ) from None


def _unused_gpu() -> str:
    """Return why PyTorch has found no GPU although the machine seems to have one, or else an empty string."""
    if not torch.backends.cuda.is_built():
        return f"this PyTorch was built without CUDA. {_INSTALL}" if shutil.which("nvidia-smi") else ""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if not any(words in str(error) for words in ("Found no", "GPUs are available")):  # There is no driver or card.
            return f"CUDA cannot start ({first_line(error)}). {_INSTALL}"
    return ""


@cache
def _warn_of_unused_gpu() -> None:
    if reason := _unused_gpu():
        log.warning(f"running on the CPU, because {reason}")


def find_device(names: str | None, rank: int | None = None) -> torch.device:
    """Return the device that --device gives to the process with this local rank.

    From a list of devices, process n takes the nth. A single device is that of process 0, and the others count on.
    """
    listed = (names or "").lower().replace(" ", "").split(",")
    if rank is not None and 1 < len(listed) <= rank:
        raise UserError(f"--device lists {len(listed)} devices, and this machine runs more processes")
    name = listed[rank or 0] if len(listed) > 1 else listed[0]
    if name.startswith("tpu"):
        advice = "install torch-tpu. To run on the CPU, give --device cpu."
        import_optional("torch_tpu", f"a TPU needs its makers' PyTorch plug-in: {advice}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name.replace("gpu", "cuda")) if name else accelerator or torch.device("cpu")
    except RuntimeError:
        raise UserError(f"--device {names} is not a device; examples are cpu, cuda and cuda:1") from None
    if device.type == "cpu":
        return device
    if rank and len(listed) == 1:
        device = torch.device(device.type, (device.index or 0) + rank)
    count = torch.accelerator.device_count() if accelerator and device.type == accelerator.type else 0
    if (device.index or 0) >= count:
        found = f", where there are {count}" if count else ""
        if not count and device.type == "cuda" and (reason := _unused_gpu()):
            raise UserError(f"--device {device} is not available, because {reason}")
        raise UserError(f"--device {device} is not available here{found}. To run on the CPU, give --device cpu.")
    return device


def choose_precision(device: torch.device, wide: bool = False) -> str:
    """Return the default precision. It is bf16 only on hardware that has it, as emulated bf16 is slower than fp32.

    `wide` rules out fp16, for a model such as T5, whose activations exceed its range.
    """
    if device.type == "cuda":
        # `is_bf16_supported` answers for the current GPU only, and says yes for all of AMD's.
        gpu = torch.cuda.get_device_properties(device)
        native = gpu.gcnArchName.startswith(_AMD_WITH_BF16) if torch.version.hip else gpu.major >= 8
        return "bf16" if native else "fp32" if wide else "fp16"
    if device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return "bf16"
    return "bf16" if device.type == "tpu" else "fp32"


def matrix_rate(device: torch.device, dtype: torch.dtype, size: int = 2048) -> float:
    """Return the floating-point operations a second that a device reaches in products of square matrices."""
    products, seconds = 8, list[float]()
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=device)
    while sum(seconds[1:]) < 0.3:  # The first round loads the kernel, and an idle GPU takes a while to speed up.
        began, product = time.perf_counter(), matrix
        for _ in range(products):
            product = product @ matrix
        product[0, 0].item()  # Reading a value waits for the device.
        seconds.append(time.perf_counter() - began)
    return products * 2 * size**3 / min(seconds)


def is_out_of_memory(error: BaseException) -> bool:
    # The allocators of the CPU, of mps and of cuBLAS and hipBLAS raise a plain RuntimeError.
    signs = ("can't allocate memory", "not enough memory", "out of memory", "BLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(words in str(error) for words in signs)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the random generators of the CPU and of `device`, and leave those of other devices alone."""
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def using_device(device: torch.device) -> Iterator[None]:
    """Make `device` the current one inside this block, and afterwards restore it and the random generators."""
    accelerators = [] if device.type == "cpu" else [device.index or 0]
    with (
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"),
        torch.accelerator.device_index(device.index if accelerators else None),  # where collectives and kernels go
    ):
        yield
