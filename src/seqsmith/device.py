"""Where to compute, and in which number format."""

import ctypes
import platform
from functools import cache

import torch

from seqsmith.errors import UserError
from seqsmith.settings.schema import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name.lower()) if name else accelerator or torch.device("cpu")
    except RuntimeError:
        raise UserError(f"--device {name} is not a device; examples are cpu, cuda and cuda:1") from None
    if device.type == "cpu":
        _keep_freed_memory()
    elif (
        accelerator is None
        or device.type != accelerator.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise UserError(f"--device {name} is not available here. To run on the CPU, give --device cpu.")
    return device


def choose_precision(device: torch.device) -> Precision:
    """Emulated bf16 is slower than fp32, so it takes the instructions, not mere support."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return "bf16"
    return "fp32"


def out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel when they are freed, and each update faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max = -1, -2, -4  # from malloc.h
        for option, value in ((mmap_max, 0), (trim_threshold, 2**31 - 1), (top_pad, 64 << 20)):
            ctypes.CDLL(None).mallopt(option, value)
