"""What Windows and macOS lack or forbid, imitated so that a run of the tests on Linux notices a regression."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, MICRO, flags, same_tensors, write
from safetensors.torch import load_file

import seqsmith
from seqsmith.checkpoint import MODEL, TRAINING, find_checkpoint, saved_steps
from seqsmith.data.readers.paths import expand_paths
from seqsmith.utils import UserError, files

WITHOUT_POSIX = """
import importlib, os, pkgutil, signal, sys

def refuse(*arguments, **options):
    raise OSError("a required privilege is not held by the client")

sys.modules.update(resource=None, fcntl=None)
os.symlink = refuse
for module, names in ((signal, "SIGPIPE SIGHUP SIGKILL"), (os, "sched_getaffinity sysconf")):
    for name in names.split():
        vars(module).pop(name, None)

import seqsmith
for module in pkgutil.walk_packages(seqsmith.__path__, "seqsmith."):
    if module.name != "seqsmith.__main__":
        importlib.import_module(module.name)

seqsmith.training.hardware.machine_memory = lambda: 1 << 40  # psutil tells it on Windows, but needs POSIX here.

from seqsmith.cli.main import run
sys.exit(run([*sys.argv[1:], "--steps", "3"]) or run([*sys.argv[1:], "--steps", "6"]))
"""

WITHOUT_MAIN_GUARD = """
import multiprocessing, seqsmith

multiprocessing.get_all_start_methods = lambda: ["spawn"]
print(len(seqsmith.split(input_path="documents.txt", output_path="shards", shard=2, worker=2)))
"""


def last_tensors(run):
    checkpoint = find_checkpoint(run / "checkpoints" / "last")
    return checkpoint.tensors(MODEL) | checkpoint.tensors(TRAINING)


@pytest.fixture
def as_on_windows(monkeypatch):
    """Take the branches for Windows, and refuse as it does to move or delete what is mapped, or to open a folder."""
    if not (maps := Path("/proc/self/maps")).exists():
        pytest.skip("needs Linux's list of mapped files")

    def refusing(function, is_forbidden):
        def checked(path, *arguments, **options):
            if is_forbidden(path):
                raise PermissionError(13, "Access is denied", path)
            return function(path, *arguments, **options)

        return checked

    def is_mapped(path):
        return f"{path}/" in maps.read_text().replace("\n", "/")

    for module in ("utils.files", "checkpoint", "distributed.launcher"):
        monkeypatch.setattr(f"seqsmith.{module}.WINDOWS", True)
    for module, name in ((os, "replace"), (os, "rename"), (shutil, "rmtree")):
        monkeypatch.setattr(module, name, refusing(getattr(module, name), is_mapped))
    # Without descriptors of folders, rmtree also takes its route for Windows.
    monkeypatch.setattr(shutil, "_use_fd_functions", False)
    monkeypatch.setattr(shutil, "_rmtree_impl", shutil._rmtree_unsafe, raising=False)
    monkeypatch.setattr(os, "open", refusing(os.open, os.path.isdir))
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)


def test_every_module_imports_and_a_run_resumes_without_what_only_posix_has(tmp_path, corpus, train):
    settings = {name: value for name, value in MICRO.items() if name != "steps"}
    words = flags(settings | {"train": corpus, "out": tmp_path / "bare"})
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX, "train", *words], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    assert (tmp_path / "bare" / "checkpoints" / "last").read_bytes() == b"step-6"
    train(steps=3)
    assert same_tensors(last_tensors(tmp_path / "bare"), last_tensors(train(steps=6)))


def test_a_run_with_links_resumes_on_windows_and_prunes_a_checkpoint_that_is_in_use(train, request):
    settings = {"keep_checkpoints": 1, "save_every": 2, "validation.held_out": 0}
    run = train(steps=2, **settings)
    request.getfixturevalue("as_on_windows")
    model = seqsmith.load(run, precision="fp32")
    train(steps=6, **settings)
    assert list(saved_steps(run / "checkpoints")) == [6]
    assert (run / "checkpoints" / "last").read_bytes() == b"step-6"
    assert len(model.translate(["The cat sleeps."])) == 1


def test_a_checkpoint_that_another_program_holds_is_pruned_later(train, as_on_windows):
    settings = {"keep_checkpoints": 1, "save_every": 2, "validation.held_out": 0}
    run = train(steps=2, **settings)
    held = load_file(run / "checkpoints" / "step-2" / MODEL)
    assert list(saved_steps(train(steps=4, **settings) / "checkpoints")) == [4, 2]
    del held
    assert list(saved_steps(train(steps=6, **settings) / "checkpoints")) == [6]


@pytest.mark.parametrize("command", [["inspect"], ["train", "--dry-run"]])
def test_a_temporary_token_store_is_unmapped_before_it_is_deleted(cli, corpus, as_on_windows, command):
    status, _, printed = cli(*command, *flags(MICRO | {"train": corpus}))
    assert status == 0, printed


def test_a_rename_waits_for_a_program_that_has_the_file_open(tmp_path, monkeypatch, as_on_windows):
    refusals, replace = [PermissionError()] * 2, os.replace

    def busy_at_first(old, new):
        if refusals:
            raise refusals.pop()
        replace(old, new)

    monkeypatch.setattr(os, "replace", busy_at_first)
    files.write_atomic(tmp_path / "file", "text")
    assert (tmp_path / "file").read_bytes() == b"text"


def test_a_link_that_passes_for_a_folder_is_left_with_its_target(tmp_path, monkeypatch):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "last").symlink_to("step-1")
    monkeypatch.setattr(Path, "is_symlink", lambda path: False)
    files.link_atomic(tmp_path / "last", "step-2")
    assert (tmp_path / "last").samefile(tmp_path / "step-1")


def test_several_processes_are_refused_on_windows(train, as_on_windows):
    with pytest.raises(UserError, match="Give --processes 1"):
        train(processes=2)


def test_a_command_keeps_its_backslashes_on_windows(as_on_windows):
    words = files.command_words(r'"C:\Program Files\python.exe" tools\score.py #1')
    assert words == [r"C:\Program Files\python.exe", r"tools\score.py", "#1"]


def test_a_script_without_a_main_guard_runs_once_when_workers_are_spawned(tmp_path):
    write(tmp_path / "documents.txt", ["One.", "", "Two.", "", "Three."])
    script = write(tmp_path / "script.py", [WITHOUT_MAIN_GUARD])
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, timeout=300)
    assert (done.returncode, done.stdout.split()) == (0, [b"2"]), done.stderr.decode()


def test_the_streams_are_utf_8_whatever_the_code_page(tmp_path):
    def in_cp1252(*words, stdin=""):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.run([*COMMAND, *words], input=stdin.encode(), capture_output=True, env=environment)

    printed = in_cp1252("marian-vocab", stdin="猫 é\r\n").stdout.decode()
    assert "猫" in printed and "é" in printed and "\r" not in printed
    assert "猫é" in in_cp1252("report", tmp_path / "猫é").stderr.decode()


def test_no_text_is_read_or_written_in_the_platforms_own_encoding_or_line_ending():
    faults = []
    for path in Path(seqsmith.__file__).parent.rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call)):
            name, given = ast.unparse(call.func).rpartition(".")[2], {keyword.arg for keyword in call.keywords}
            texts = [one.value for one in call.args if isinstance(one, ast.Constant) and isinstance(one.value, str)]
            reads_text = (name in ("open", "read_text") and not call.args) or (name == "open" and "r" in texts)
            needed = set()
            if name == "write_text" or (name == "open" and {"w", "a", "x"}.intersection(texts)):
                needed = {"encoding", "newline"}
            elif reads_text or (name in ("run", "Popen", "check_output") and "text" in given):
                needed = {"encoding"}
            if not needed <= given:
                faults.append(f"{path.name}, line {call.lineno}")
    assert not faults


def test_the_files_that_windows_hides_in_a_folder_are_not_read_as_text(tmp_path):
    for name in ("a.txt", "B.txt", "desktop.ini", "Thumbs.db"):
        write(tmp_path / name, ["text"])
    assert [path.name for path in expand_paths([tmp_path])] == ["B.txt", "a.txt"]


def test_shards_whose_names_differ_only_in_case_are_refused(tmp_path):
    for folder, name in (("one", "news.txt"), ("two", "News.txt")):
        (tmp_path / "text" / folder).mkdir(parents=True)
        write(tmp_path / "text" / folder / name, ["text"])
    with pytest.raises(UserError, match="give them different names"):
        seqsmith.mask(input_path=tmp_path / "text", output_path=tmp_path / "h5", tokenizer_path=tmp_path)
