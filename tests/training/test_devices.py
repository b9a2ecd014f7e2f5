"""What a run makes of the machine's GPUs and its launcher, with PyTorch's answers about them made up."""

from types import SimpleNamespace

import pytest
import torch

import seqsmith
from seqsmith.checkpoint import find_checkpoint
from seqsmith.config import build
from seqsmith.config.defaults import speed_of
from seqsmith.distributed import launcher
from seqsmith.training import plan
from seqsmith.utils import UserError, devices


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.fixture(autouse=True)
def forgetting():
    devices._warn_of_unused_gpu.cache_clear()
    devices._try_kernel.cache_clear()


def test_a_card_without_kernels_is_refused_before_the_corpus_is_read(train, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raising("CUDA error: no kernel image is available\nFor debugging..."))
    with pytest.raises(UserError, match=r"cuda cannot compute \(CUDA error: no kernel image is available\).*cu126"):
        train()
    assert not list(tmp_path.glob("run/tokens/*"))


@pytest.mark.parametrize(
    ("message", "warnings"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040).", 1),
        ("Found no NVIDIA driver on your system.", 0),
        ("No CUDA GPUs are available", 0),
    ],
)
def test_an_old_driver_is_reported_and_a_machine_without_a_gpu_is_not(monkeypatch, capsys, message, warnings):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", raising(message))
    assert devices.choose_device("cpu").type == "cpu" and not capsys.readouterr().err
    assert devices.choose_device(None).type == devices.choose_device(None).type == "cpu"
    assert capsys.readouterr().err.count("running on the CPU") == warnings
    with pytest.raises(UserError, match="too old" if warnings else "not available here"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("hip", "gpus"),
    [
        (None, [(7, ""), (8, "")]),
        ("7", [(10, "gfx1030"), (11, "gfx1100")]),
        ("7", [(9, "gfx906"), (9, "gfx90a:xnack-")]),
    ],
)
def test_bf16_is_chosen_only_for_a_gpu_that_has_it(monkeypatch, hip, gpus):
    properties = [SimpleNamespace(major=major, gcnArchName=name) for major, name in gpus]
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties[device.index])
    assert [devices.choose_precision(torch.device("cuda", index)) for index in (0, 1)] == ["fp16", "bf16"]


def test_cublas_running_out_of_memory_is_recognised():
    assert devices.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"))
    assert not devices.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"))


def test_a_new_run_on_an_accelerator_is_measured_and_no_other_run_is(train, monkeypatch):
    assert [speed_of(rate) for rate in (2e12, 3e13, 6e14)] == ["slow", "medium", "fast"]
    with monkeypatch.context() as patch:
        chosen = iter([SimpleNamespace(type="mps")])  # Only the choice of defaults sees an accelerator.
        patch.setattr(plan, "choose_device", lambda _: next(chosen, torch.device("cpu")))
        patch.setattr(plan, "matrix_rate", lambda *_: 3e13)
        run = train(device="cpu")
    monkeypatch.setattr(plan, "matrix_rate", raising("measured"))
    assert find_checkpoint(seqsmith.train(out=run, steps=8) / "checkpoints" / "last").state["speed"] == "medium"
    assert find_checkpoint(train("cpu", device="cpu")).state["speed"] == "slow"


def test_the_tasks_of_srun_form_one_run_if_they_know_where_to_meet(monkeypatch):
    for name, value in {"STEP_NUM_TASKS": 8, "STEP_NUM_NODES": 2, "PROCID": 6, "LOCALID": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert not launcher.is_worker() and launcher.process_count(build({})) == 1
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", "0")
    assert launcher.is_worker()
    with pytest.raises(UserError, match="srun has started 8"):
        launcher.process_count(build({"processes": 2}))
    monkeypatch.setattr(launcher.distributed, "init_process_group", lambda *_: None)
    monkeypatch.setattr(launcher.distributed, "destroy_process_group", lambda: None)
    for visible, local_rank in ((4, 2), (1, 0)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda visible=visible: visible)
        with launcher.join_as_worker() as group:
            assert (group.rank, group.size, group.local_rank) == (6, 8, local_rank)
