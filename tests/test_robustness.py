"""Damaged and hostile files get a quick, clear refusal, and stored runs keep opening."""

import gzip
import json
import resource
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import records, shared, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import seqsmith
from seqsmith.config.loading import read_yaml
from seqsmith.data.readers.formats import read_texts
from seqsmith.data.readers.glossaries import read_term_pairs
from seqsmith.data.readers.tfrecord import read_id_pairs
from seqsmith.utils import UserError
from seqsmith.vocab import load_vocabulary

HERE = Path(__file__).parent


def use_vocabulary(path):
    vocab = load_vocabulary(path)
    vocab.decode(vocab.encode(["the dog_ é 3"]))


def use_pairs(path):
    list(read_term_pairs(path))


SUBWORDS = "".join(f"'{piece}'\n" for piece in ["<pad>_", "<EOS>_", "the_", *"\\_u;0123456789"])
PARSERS = {
    "vocab.yml": (lambda: b'</s>: 0\n<unk>: 1\n"\\x85": 2\n? a\n: 3\n', use_vocabulary),
    "vocab.subwords": (SUBWORDS.encode, use_vocabulary),
    "vocab.codes": (lambda: b"#version: 0.2\nt h\nth e</w>\n", use_vocabulary),
    "vocab.list": (lambda: b"the\t3\ndog\t2\n", use_vocabulary),
    "a.json": (
        lambda: b'[{"content": "a\\u597d", "n": [1]}\n{"text": "b"}, "c"]',
        lambda path: list(read_texts(path, "utf-8", None, None)),
    ),
    "a.tsv": (lambda: b'a\tb\n"c""\t"\td\n', use_pairs),
    "a.csv": (lambda: b'Title,,\n,en,de\n0,"a, ""b""","c\nd"\n1,e,f\n', use_pairs),
    "pairs.json": (lambda: b'{"d": [{"t": {"en": "a", "de": ["b", "c"]}}, {"t": {"en": "d", "de": 1}}]}', use_pairs),
    "a.tmx": (
        lambda: b'<tmx ><tu><tuv lang="en"><seg>a<ph>b</ph></seg></tuv><tuv lang="de"><seg>c</seg></tuv></tu></tmx>',
        use_pairs,
    ),
    "a.po": (lambda: b'#, c-format\nmsgid "a"\nmsgid_plural "b"\nmsgstr[0] "c"\nmsgstr[1] ""\n"d"\n', use_pairs),
    "a.yaml": (lambda: b"model: {layers: 2}\ntrain: [a, b]\nseed: &s 3\nsteps: *s\n", read_yaml),
    "a.tfrecord": (
        lambda: gzip.decompress(shared("formats/bart/sample1.tfrecord").read_bytes()),
        lambda path: list(read_id_pairs(path)),
    ),
}
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1), st.integers(0, 4), st.binary(max_size=3) | st.sampled_from([b"\n", b'"', b"[", b": ", b"\\"])
    ),
    min_size=1,
    max_size=3,
)


def edited(content, edits):
    for where, removed, inserted in edits:
        place = int(where * len(content))
        content = content[:place] + inserted + content[place + removed :]
    return content


@pytest.mark.parametrize("name", PARSERS)
@given(edits=EDITS)
@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_a_damaged_file_is_read_or_refused(name, tmp_path, edits):
    content, read = PARSERS[name]
    (tmp_path / name).write_bytes(content())
    read(tmp_path / name)
    (tmp_path / name).write_bytes(edited(content(), edits))
    with suppress(UserError):
        read(tmp_path / name)


@given(edits=EDITS, member=st.sampled_from(["special:model.yml.npy", "decoder_l1_ffn_b1.npy"]))
@settings(max_examples=100, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_a_damaged_marian_model_is_read_or_refused(tmp_path, edits, member):
    folder = shared("formats/marian/tiny")
    shutil.copyfile(folder / "vocab.yml", tmp_path / "vocab.yml")
    with zipfile.ZipFile(folder / "model.npz") as old, zipfile.ZipFile(tmp_path / "model.npz", "w") as new:
        for name in old.namelist():
            new.writestr(name, edited(old.read(name), edits) if name == member else old.read(name))
    with suppress(UserError):
        assert seqsmith.load(tmp_path / "model.npz").vocab.size == 1000


HOSTILE = """
import sys
from seqsmith.cli.main import run
for line in sys.stdin:
    assert run(line.split()) == 2
"""


def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, corpus):
    write(tmp_path / "aliases.yaml", ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60))])
    write(tmp_path / "deep.yaml", ["train: " + "[" * 5000])
    write(tmp_path / "deep.json", ['[{"content": ' + "[" * 1_000_000])
    (tmp_path / "endless.json.gz").write_bytes(gzip.compress(b'[{"content": "') + gzip.compress(b"a" * 2**24) * 200)
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("Wemb.npy", bytes(2**26))
    (tmp_path / "hf").mkdir()
    shutil.copy(HERE / "format-1" / "checkpoints" / "step-4" / "vocab.model", tmp_path / "hf")
    (tmp_path / "hf" / "config.json").write_text(json.dumps({"model_type": "marian", "d_model": 2**40}))
    commands = {
        "train aliases.yaml": "limit of 200,000 values",
        "train deep.yaml": "deep.yaml",
        "inspect --task lm --train deep.json": "deep.json",
        "inspect --task lm --train endless.json.gz": "100,000,000",
        "translate bomb.npz": "would unpack",
        "translate hf": "model.width",
        f"train --train {corpus[0]} {corpus[1]} --out run --model.width 60000 --model.layers 900": "do not fit",
    }

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (40, 40))

    done = subprocess.run(
        [sys.executable, "-c", HOSTILE],
        input="\n".join(commands),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=capped,
    )
    errors = done.stderr.split("error: ")[1:]
    assert done.returncode == 0 and all(
        message in said for message, said in zip(commands.values(), errors, strict=True)
    ), done.stderr


def test_a_script_that_a_folder_names_is_not_run(train, tmp_path):
    mark, script = tmp_path / "ran", write(tmp_path / "score.sh", [f"touch {tmp_path / 'ran'}", "echo 1"])
    run = train(**{"validation.script": f"sh {script}", "validation.metrics": ["script"]})
    mark.unlink()
    with pytest.raises(UserError, match="give it again"):
        seqsmith.train(out=run, steps=8)
    shutil.rmtree(shutil.copytree(run, tmp_path / "unsaved") / "checkpoints")
    with pytest.raises(UserError, match="give it again"):
        seqsmith.train(out=tmp_path / "unsaved")
    seqsmith.load(run).evaluate(["a"], ["b"])
    train("next", origin=run, **{"validation.metrics": None})
    assert not mark.exists()


@pytest.mark.parametrize(("version", "score", "loss"), [(1, -128.7420, 5.2560), (2, -128.4796, 5.2422)])
def test_a_run_of_each_format_version_opens_resumes_and_continues(version, score, loss, tmp_path, monkeypatch):
    """The folders are never made again. A new format gets another beside them."""
    monkeypatch.chdir(run := shutil.copytree(HERE / f"format-{version}", tmp_path / "run"))
    model = seqsmith.load(run, precision="fp32")
    assert model.score(["The dog sees the cat."], ["Der Hund sieht die Katze."]) == pytest.approx([score], abs=1e-3)
    seqsmith.train(out=run, steps=6)
    assert [record["step"] for record in records(run, "train")] == [1, 2, 3, 4, 5, 6]
    assert records(run, "train")[-1]["loss"] == pytest.approx(loss, abs=1e-3)
    onward = seqsmith.continue_training(run, train="pairs.tsv", steps=1, add_tokens=5, out=tmp_path / "next")
    assert "kept (muon)" in (onward / "train.log").read_text()


def test_a_short_soak():
    words = [sys.executable, HERE / "soak.py", "--kills", "8", "--stride", "13", "--seed", "1"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("the same weights") == 3, done.stderr
