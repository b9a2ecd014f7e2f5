"""Choosing the device and the precision to compute with."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from seqsmith.utils.errors import UserError, import_optional

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(names: str | None, rank: int | None = None) -> torch.device:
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
        raise UserError(f"--device {device} is not available here{found}. To run on the CPU, give --device cpu.")
    return device


def choose_precision(device: torch.device) -> str:
    """Return the default precision. It is bf16 only on hardware that has it, as emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return "bf16"
    return "bf16" if device.type == "tpu" else "fp32"


def is_out_of_memory(error: BaseException) -> bool:
    # The allocators of the CPU and of mps raise a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "out of memory")
    )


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
