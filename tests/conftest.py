import json
from subprocess import CompletedProcess

import pytest
import torch
from helpers import MICRO, prepared, seqsmith_process, write_pairs

import seqsmith
from seqsmith.cli.main import run
from seqsmith.config import updated
from seqsmith.data.demo import generate_pairs
from seqsmith.inference.search import Hypothesis
from seqsmith.utils.files import file_lock

# Tests run the accelerator's path on the meta device, for which PyTorch has a fused Adam but no fused SGD.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_sgd_", "Meta"):
    torch.library.impl("aten::_fused_sgd_", "Meta", lambda *arguments, **options: None)


@pytest.fixture(scope="session")
def pairs():
    return generate_pairs(1000, seed=7)


@pytest.fixture
def corpus(tmp_path, pairs):
    return write_pairs(tmp_path, pairs[:200])


@pytest.fixture
def train(tmp_path, corpus):
    """Trains a micro model on `corpus`, unless told otherwise."""

    def start(out="run", **changes):
        return seqsmith.train(**MICRO | {"train": corpus, "out": tmp_path / out} | changes)

    return start


@pytest.fixture
def prepare(tmp_path):
    return lambda files, **settings: prepared(tmp_path / "cache", train=files, **settings)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, stdout and stderr."""

    def command(*arguments):
        capsys.readouterr()
        return run([str(argument) for argument in arguments]), *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def demo(tmp_path_factory, worker_id):
    """The demo's run folder and what it printed. Its model is the one that inference is tested on."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    folder, printed = root / "demo", root / "demo.json"
    with file_lock(root / "demo.lock"):  # the test processes share one
        if not printed.exists():
            done = seqsmith_process("demo", "--out", folder)
            assert done.returncode == 0, done.stderr.decode()
            printed.write_text(json.dumps([done.stdout.decode(), done.stderr.decode()]))
    return folder, CompletedProcess([], 0, *map(str.encode, json.loads(printed.read_text())))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, request):
    if not request.node.get_closest_marker("outside"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def trained(demo):
    return seqsmith.load(demo[0])


@pytest.fixture(scope="session")
def micro_run(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("micro")
    return seqsmith.train(**MICRO | {"train": write_pairs(folder, pairs[:200]), "out": folder / "run"})


@pytest.fixture
def copier(micro_run):
    """A model whose engine copies its input, and keeps in `seen` each text that it was given."""
    model = seqsmith.load(micro_run)
    model.settings, model.seen = updated(model.settings, {"decoding.piece_length": 200}), []

    def engine(sources, *_, **__):
        model.seen += model.vocab.decode([source[:-1] for source in sources])
        return [[Hypothesis(source[:-1], 0, 0, False)] for source in sources]

    model.engine = engine
    return model
