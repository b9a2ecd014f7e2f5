"""Where to compute, and in which number format."""

import ctypes
import importlib
import platform

import torch

from seqsmith.errors import UserError
from seqsmith.settings.schema import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _load_tpu() -> None:
    try:
        importlib.import_module("torch_tpu")
    except ImportError:
        raise UserError(
            "a TPU needs its makers' PyTorch plug-in: install torch-tpu. To run on the CPU, give --device cpu."
        ) from None


def choose_device(names: str | None, rank: int | None = None) -> torch.device:
    """`rank` is that of a process on its machine, which takes its place in a list, or counts on from one device."""
    listed = (names or "").lower().replace(" ", "").split(",")
    if rank is not None and 1 < len(listed) <= rank:
        raise UserError(f"--device lists {len(listed)} devices, and this machine runs more processes")
    name = listed[rank or 0] if len(listed) > 1 else listed[0]
    if name.startswith("tpu"):
        _load_tpu()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name.replace("gpu", "cuda")) if name else accelerator or torch.device("cpu")
    except RuntimeError:
        raise UserError(f"--device {names} is not a device; examples are cpu, cuda and cuda:1") from None
    if device.type == "cpu":
        keep_freed_memory(True)
        return device
    if rank and len(listed) == 1:
        device = torch.device(device.type, (device.index or 0) + rank)
    count = torch.accelerator.device_count() if accelerator and device.type == accelerator.type else 0
    if (device.index or 0) >= count:
        raise UserError(
            f"--device {device} is not available here{f', where there are {count}' * bool(count)}. "
            "To run on the CPU, give --device cpu."
        )
    return device


def choose_precision(device: torch.device) -> Precision:
    """Emulated bf16 is slower than fp32, so it takes the instructions, not mere support."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return "bf16"
    return "bf16" if device.type == "tpu" else "fp32"


def out_of_memory(error: BaseException) -> bool:
    # The allocators of the CPU and of mps raise a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "out of memory")
    )


def keep_freed_memory(keep: bool) -> None:
    """glibc hands large blocks back to the kernel when they are freed, and each update faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold, mmap_max = -1, -2, -3, -4  # from malloc.h
        options = {
            mmap_max: 0 if keep else 65_536,
            mmap_threshold: 1 << 20,
            trim_threshold: 2**31 - 1,
            top_pad: 64 << 20,
        }
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
