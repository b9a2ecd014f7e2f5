"""Bad days, many times over: kills at random moments, a full disk at each write, a flipped byte in each file.

Every run must end with the weights and the records of one that was left in peace. Each attempt is a forked
process, which spares it the import of PyTorch.
"""

import argparse
import errno
import itertools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from helpers import MICRO, final_tensors, flags, flip_byte, records, same_tensors, write_pairs

from seqsmith.cli import main, training  # noqa: F401
from seqsmith.data.demo import generate_pairs
from seqsmith.training import run as _run  # noqa: F401

TASKS = ("translation", "lm", "denoising", "mlm")
BUSY = {"log_every": 3, "valid_every": 8, "save_every": 4, "weight_smoothing": 0.1, "model.dropout": 0.2}


def start(words, said, prepare=None):
    if process := os.fork():
        return process
    status = 70  # of a traceback
    try:
        os.dup2(os.open(said, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        if prepare:
            prepare()
        status = main.run(words)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def status_of(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


class Subject:
    def __init__(self, folder, task, steps):
        files = write_pairs(folder, generate_pairs(100, seed=3))
        settings = MICRO | BUSY | {"task": task, "train": files, "steps": steps}
        settings |= {} if task == "translation" else {"unit": "line"}
        self.words, self.said = ["train", *flags(settings), "--out"], folder / "said"
        self.run, self.calm = folder / "run", folder / "calm"
        for run in (self.run, self.calm):
            shutil.rmtree(run, ignore_errors=True)
        began = time.perf_counter()
        assert status_of(start([*self.words, str(self.calm)], self.said)) == 0, self.said.read_text()
        self.seconds = time.perf_counter() - began

    def attempt(self, prepare=None):
        return start([*self.words, str(self.run)], self.said, prepare)

    def finish(self, what):
        assert status_of(self.attempt()) == 0, f"{what}: {self.said.read_text()}"
        assert same_tensors(final_tensors(self.run), final_tensors(self.calm)), what
        assert all(records(self.run, kind) == records(self.calm, kind) for kind in ("train", "valid")), what
        shutil.rmtree(self.run)


def kills(subject, count, draw):
    """A run is killed again and again until it gets to its end, and then another begins."""
    while count:
        process = subject.attempt()
        time.sleep(draw.uniform(0, 0.7 * subject.seconds))
        os.kill(process, signal.SIGKILL)
        status = status_of(process)
        assert status in (0, -signal.SIGKILL), subject.said.read_text()
        count -= bool(status)
        if not (status and count):
            subject.finish("after kills")


def fill_disk_at(number):
    """From that write on, every write fails."""
    writes = itertools.count(1)

    def write(path):
        if "/run" in str(path) and next(writes) >= number:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def watch(event, arguments):
        if event in ("os.mkdir", "os.symlink") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            write(arguments[1 if event == "os.symlink" else 0])

    sys.addaudithook(watch)


def full_disks(subject, stride):
    for number in itertools.count(1, stride):
        status = status_of(subject.attempt(lambda number=number: fill_disk_at(number)))
        said = subject.said.read_text()
        assert status == 0 or (status == 2 and "No space left" in said and str(subject.run) in said), said
        subject.finish(f"a full disk at write {number}")
        if status == 0:
            break
    return number // stride


def flipped_bytes(subject):
    folders = [(subject.calm / "checkpoints" / "last").resolve(), *(subject.calm / "tokens").glob("[!.]*")]
    files = [file.relative_to(subject.calm) for folder in folders for file in folder.iterdir()]
    files = [file for file in files if (subject.calm / file).stat().st_size]
    for file in files:
        shutil.copytree(subject.calm, subject.run, symlinks=True)
        flip_byte(subject.run / file)
        subject.finish(f"a flipped byte in {file}")
        assert "is damaged" in subject.said.read_text(), f"{file}: {subject.said.read_text()}"
    return len(files)


def soak(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="over all the tasks")
    parser.add_argument("--stride", type=int, default=1, help="fill the disk at every this-many writes")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = os.devnull  # so that every run prepares its own corpus
    torch.set_num_threads(1)  # threads do not survive a fork
    print(f"seed {options.seed}")
    for task in TASKS:
        kills(Subject(folder, task, 40), options.kills // len(TASKS), random.Random(options.seed))
    print(f"{options.kills // len(TASKS) * len(TASKS)} kills, over {', '.join(TASKS)}: the same weights")
    short = Subject(folder, "translation", 8)
    print(f"{full_disks(short, options.stride)} full disks: a message, and then the same weights")
    print(f"{flipped_bytes(short)} flipped bytes: a warning, and the same weights")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        soak(Path(scratch).resolve())
