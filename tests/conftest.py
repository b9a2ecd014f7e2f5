import pytest
from helpers import MICRO, prepared, seqsmith_process, write_pairs

import seqsmith
from seqsmith.cli.main import run
from seqsmith.demo import generate_pairs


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
def demo(tmp_path_factory):
    """The demo's run folder and what it printed. Its model is the one that inference is tested on."""
    folder = tmp_path_factory.mktemp("demo")
    done = seqsmith_process("demo", "--out", folder)
    assert done.returncode == 0, done.stderr.decode()
    return folder, done


@pytest.fixture(scope="session")
def trained(demo):
    return seqsmith.load(demo[0])
