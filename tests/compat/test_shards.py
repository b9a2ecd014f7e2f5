"""split and mask."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
import rjieba
from helpers import COMMAND, bert_folder, shared, tables, write, zh_documents
from tokenizers import Tokenizer

import seqsmith
from seqsmith.utils import UserError
from seqsmith.vocab import load_vocabulary

# As in ColossalAI's instructions, no comma separates the two records.
SAMPLE = """[
    {"id": 0, "title": "打篮球", "content": "我今天去打篮球。不回来吃饭。"}
    {"id": 1, "title": "旅游", "content": "我后天去旅游。下周请假。"}
]"""


@pytest.fixture
def bert(tmp_path):
    return bert_folder(tmp_path / "bert")


def corpus_of(folder, sizes):
    folder.mkdir()
    documents = iter(zh_documents(sum(sizes)))
    for number, size in enumerate(sizes):
        write(folder / f"{number}.json", [json.dumps([{"content": next(documents)} for _ in range(size)])])
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def restored(table):
    """Each row's original ids, without CLS and SEP."""
    labels = table["masked_lm_positions"]
    rows = zip(np.where(labels < 0, table["input_ids"], labels), table["input_mask"].sum(1), strict=True)
    return [tuple(row[1 : length - 1].tolist()) for row, length in rows]


def test_the_two_document_sample_with_the_original_flags(cli, bert, tmp_path):
    (tmp_path / "raw").mkdir()
    write(tmp_path / "raw" / "0.json", [SAMPLE])
    assert cli("split", "--input_path", tmp_path / "raw", "--output_path", tmp_path / "shard", "--shard", 1)[0] == 0
    assert contents(tmp_path / "shard") == {
        "0.txt": "我今天去打篮球。\n不回来吃饭。\n]]\n我后天去旅游。\n下周请假。\n".encode()
    }

    paths = "--input_path", tmp_path / "shard", "--output_path", tmp_path / "h5", "--tokenizer_path", bert
    sizes = "--seq_len", 32, "--max_predictions_per_seq", 80, "--dupe_factor", 1, "--worker", 1
    status, _, said = cli("mask", *paths, *sizes, "--backend", "c++")
    assert (status, "one back end" in said, "shards: 1/1" in said) == (0, True, True)
    assert [path.name for path in (tmp_path / "h5").rglob("*h5*")] == ["0.h5"]
    table, vocab = tables(tmp_path / "h5" / "0.h5"), load_vocabulary(bert)
    assert {name: (rows.shape, rows.dtype) for name, rows in table.items()} == dict.fromkeys(
        ("input_ids", "input_mask", "segment_ids", "masked_lm_positions"), ((2, 32), np.int32)
    )
    assert set(restored(table)) == set(
        map(tuple, vocab.encode(["我今天去打篮球。不回来吃饭。", "我后天去旅游。下周请假。"]))
    )
    for ids, real, segments, labels in zip(
        *(table[name] for name in sorted(table, key=len)[:2]),
        table["segment_ids"],
        table["masked_lm_positions"],
        strict=True,
    ):
        length = real.sum()
        assert (ids[0], ids[length - 1], labels[0]) == (vocab.bos, vocab.eos, -1)
        assert not (ids[length:].any() or real[length:].any() or segments.any() or (labels[length - 1 :] >= 0).any())
        assert (labels >= 0).any()


def test_every_form_of_input_gives_the_same_shards_and_nothing_is_lost(tmp_path, capsys):
    documents = ["好。价格是3.14元。他说：“走吧！”然后……走了？！", "]]\n\n]] 不是结尾。One. Two.", "短"]
    records = [json.dumps({"content": text}) for text in documents] + ['{"title": "no content"}']
    forms = {"a.json": f"[{','.join(records)}]", "b.jsonl.gz": "\n".join(records), "c.json": f"[{' '.join(records)}]"}
    for name, text in forms.items():
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        (shard,) = seqsmith.split(input_path=tmp_path / name, output_path=tmp_path / name[0], shard=1, worker=1)
        assert shard.read_text("utf-8").split("\n") == [
            *("好。", "价格是3.14元。", "他说：“走吧！”", "然后……走了？！", "]]"),
            *(" ]]", " ]] 不是结尾。", "One.", "Two.", "]]", "短", ""),
        ]
        assert f"{name}: dropped 1 with no text" in capsys.readouterr().err


@pytest.mark.parametrize(("sizes", "shards"), [([3000], 7), ([1500, 3, 0, 900], 10), ([100] * 12, 2), ([2, 1], 100)])
def test_shards_are_balanced_whatever_the_files_and_the_same_for_any_workers(tmp_path, bert, sizes, shards):
    raw, results = corpus_of(tmp_path / "raw", sizes), []
    for worker in (1, 3):
        text, rows = tmp_path / f"text{worker}", tmp_path / f"rows{worker}"
        paths = seqsmith.split(input_path=raw, output_path=text, shard=shards, worker=worker)
        seqsmith.mask(input_path=text, output_path=rows, tokenizer_path=bert, seq_len=64, worker=worker)
        results.append(contents(text) | contents(rows))
    assert results[0] == results[1]
    assert [path.name for path in paths] == [f"{number}.txt" for number in range(min(shards, sum(sizes)))]
    found = [text.replace("\n", "") for path in paths for text in path.read_text("utf-8").split("]]\n")]
    assert Counter(found) == Counter(zh_documents(sum(sizes)))
    if shards < sum(sizes):
        assert max(path.stat().st_size for path in paths) < 1.04 * min(path.stat().st_size for path in paths)


def check_masking(shards, rows, tokenizer, dupe_factor, most):
    """Against the tokenizer and jieba themselves, a sentence at a time."""
    mask, counts = tokenizer.token_to_id("[MASK]"), Counter()
    for shard, path in zip(shards, rows, strict=True):
        table, ids, begins = tables(path), [], []
        sentences = [line for line in shard.read_bytes().decode().split("\n") if line != "]]"]
        for sentence, encoding in zip(
            sentences, tokenizer.encode_batch(sentences, add_special_tokens=False), strict=True
        ):
            starts = {start for _, start, _ in rjieba.tokenize(sentence)}
            ids += encoding.ids
            begins += [
                at in starts and piece[:2] != "##"
                for (at, _), piece in zip(encoding.offsets, encoding.tokens, strict=True)
            ]

        # Rows are shuffled, so they are put back in order by following the shard's own ids.
        originals, chosen = restored(table), table["masked_lm_positions"] >= 0
        by_content, lengths, place = {}, sorted({len(row) for row in originals}, reverse=True), 0
        for number, row in enumerate(originals):
            by_content.setdefault(row, []).append(number)
        begins = np.array(begins)
        while place < len(ids):
            row = next(row for size in lengths if by_content.get(row := tuple(ids[place : place + size])))
            for _ in range(dupe_factor):
                flags = chosen[by_content[row].pop(), 1 : len(row) + 1]
                assert not ((flags[1:] != flags[:-1]) & ~begins[place + 1 : place + len(row)]).any()
            assert begins[place]
            place += len(row)
        assert not any(by_content.values())

        assert chosen.sum(1).max() <= most
        inputs, labels = table["input_ids"][chosen], table["masked_lm_positions"][chosen]
        assert not {tokenizer.token_to_id(name) for name in ("[PAD]", "[CLS]", "[SEP]")} & set(inputs.tolist())
        counts.update(
            tokens=len(ids) * dupe_factor,
            chosen=len(labels),
            masked=(inputs == mask).sum(),
            same=(inputs == labels).sum(),
        )
    assert counts["chosen"] / counts["tokens"] == pytest.approx(0.15, abs=0.005)
    assert counts["masked"] / counts["chosen"] == pytest.approx(0.8, abs=0.005)
    assert counts["same"] / counts["chosen"] == pytest.approx(0.1, abs=0.005)


def test_masking_on_generated_text(tmp_path, bert):
    shards = seqsmith.split(
        input_path=corpus_of(tmp_path / "raw", [4000]), output_path=tmp_path / "text", shard=2, worker=1
    )
    chosen = {"tokenizer_path": bert, "seq_len": 128, "dupe_factor": 3, "max_predictions_per_seq": 24, "worker": 1}
    rows = seqsmith.mask(input_path=tmp_path / "text", output_path=tmp_path / "rows", **chosen)
    check_masking(shards, rows, Tokenizer.from_str(load_vocabulary(bert).data.decode()), 3, 24)
    table, long = tables(rows[0]), load_vocabulary(bert).encode(["华"])[0][0]  # only in a word of seven characters
    assert (table["masked_lm_positions"] == long).sum() / sum(
        row.count(long) for row in restored(table)
    ) == pytest.approx(0.15, abs=0.02)
    reseeded = seqsmith.mask(input_path=tmp_path / "text", output_path=tmp_path / "other", seed=2, **chosen)
    assert reseeded[0].read_bytes() != rows[0].read_bytes()


def test_masking_on_the_chinese_corpus(tmp_path):
    raw, bert = shared("zh/train"), shared("formats/bert-zh")
    shards = seqsmith.split(input_path=raw, output_path=tmp_path / "text", shard=4, worker=1)
    documents = [record["content"] for path in sorted(raw.iterdir()) for record in json.loads(path.read_bytes())]
    written = [text for shard in shards for text in shard.read_bytes().decode().split("\n]]\n")]
    assert ["".join(text.split()) for text in written] == ["".join(text.split()) for text in documents]
    rows = seqsmith.mask(
        input_path=tmp_path / "text", output_path=tmp_path / "rows", tokenizer_path=bert, dupe_factor=2, worker=1
    )
    check_masking(shards, rows, Tokenizer.from_file(str(bert / "tokenizer.json")), 2, 80)


def test_shards_among_the_input_and_names_that_are_not_utf8(tmp_path, bert):
    raw = corpus_of(tmp_path / "raw", [20])
    write(raw / os.fsdecode(b"\xd6\xd0.txt"), ["我今天去打篮球。"])
    assert len(seqsmith.mask(input_path=raw, output_path=tmp_path / "rows", tokenizer_path=bert, worker=1)) == 2
    for _ in range(2):
        assert len(seqsmith.split(input_path=raw / "*", output_path=raw / "shards", shard=2, worker=1)) == 2


def test_a_rerun_makes_only_what_is_missing_and_overwrites_nothing(tmp_path, bert, capsys):
    text, rows = tmp_path / "text", tmp_path / "rows"
    splitting = {"input_path": corpus_of(tmp_path / "raw", [50, 50]), "output_path": text, "shard": 6, "worker": 1}
    masking = {"input_path": text, "output_path": rows, "tokenizer_path": bert, "worker": 1}
    for command, settings, folder in ((seqsmith.split, splitting, text), (seqsmith.mask, masking, rows)):
        paths = command(**settings)
        whole, times = contents(folder), [path.stat().st_mtime_ns for path in paths]
        for number in (1, 2, 5):
            paths[number].unlink()
        command(**settings)
        assert "Skipping 3 of 6" in capsys.readouterr().err
        assert contents(folder) == whole
        assert [paths[number].stat().st_mtime_ns for number in (0, 3, 4)] == [times[number] for number in (0, 3, 4)]

    before = contents(text) | contents(rows)
    for command, settings, message in [
        (seqsmith.split, splitting | {"shard": 3}, "was made with --shard 6"),
        (seqsmith.split, splitting | {"input_path": tmp_path / "raw" / "0.json"}, "from other input"),
        (seqsmith.split, splitting | {"output_path": bert}, r"vocab\.txt was made from other input"),
        (seqsmith.split, splitting | {"output_path": tmp_path / "raw"}, "holds the input"),
        (seqsmith.mask, masking | {"seed": 2}, "was made with --seed 1"),
        (seqsmith.mask, masking | {"dictionary": write(tmp_path / "words", ["去吃饭"])}, "with --dictionary"),
    ]:
        with pytest.raises(UserError, match=message):
            command(**settings)
    assert contents(text) | contents(rows) == before


@pytest.mark.parametrize("worker", [1, 2])
def test_broken_json_names_the_file_and_the_place(cli, tmp_path, worker):
    raw = corpus_of(tmp_path / "raw", [5, 5])
    write(raw / "2.json", ['[{"content": "好"},', '{"content" "坏"}]'])
    status, _, said = cli("split", "--input_path", raw, "--output_path", tmp_path / "text", "--worker", worker)
    assert status == 2
    assert "2.json, line 2: broken JSON" in said
    assert not (tmp_path / "text").exists()


@pytest.fixture
def job(tmp_path, bert):
    """The arguments of a `mask` that takes a while, and what it should write."""
    seqsmith.split(input_path=corpus_of(tmp_path / "raw", [4000]), output_path=tmp_path / "text", shard=12, worker=1)
    chosen = {"input_path": tmp_path / "text", "tokenizer_path": bert, "dupe_factor": 40, "seq_len": 64}
    seqsmith.mask(**chosen, output_path=tmp_path / "expected", worker=1)
    flags = [str(word) for name, value in chosen.items() for word in (f"--{name}", value)]
    return [*COMMAND, "mask", *flags, "--output_path", tmp_path / "rows"], contents(tmp_path / "expected")


def wait_until_mid_shard(folder):
    deadline = time.monotonic() + 60
    while not (any(folder.glob("*.h5")) and any(folder.glob(".*/partial/*"))):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_killed_run_leaves_only_whole_shards_and_a_rerun_completes_it(job, tmp_path):
    (command, expected), rows = job, tmp_path / "rows"
    with subprocess.Popen([*command, "--worker", "2"], stderr=subprocess.PIPE) as process:
        wait_until_mid_shard(rows)
        process.kill()
        process.stderr.read()  # which ends when the workers have gone too
    assert 0 < len(contents(rows)) < len(expected)
    assert contents(rows).items() <= expected.items()
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert contents(rows) == expected
    assert not any(rows.glob(".*/partial"))


def test_a_dask_cluster_gives_the_same_bytes_even_if_a_worker_is_killed(job, tmp_path):
    (command, expected), rows, address = job, tmp_path / "rows", tmp_path / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", address]
    worker = ["worker", *local, "--nthreads", "1", "--no-nanny", "--local-directory", tmp_path]
    cluster = [
        subprocess.Popen([sys.executable, "-m", "dask", *words], stderr=subprocess.DEVNULL)
        for words in (["scheduler", *local, "--port", "0"], worker, worker)
    ]
    try:
        from distributed import Client

        with Client(scheduler_file=str(address), timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            scheduler = client.scheduler.address
        seqsmith.split(input_path=tmp_path / "raw", output_path=tmp_path / "again", shard=12, scheduler=scheduler)
        assert contents(tmp_path / "again") == contents(tmp_path / "text")
        with subprocess.Popen([*command, "--scheduler", scheduler], stderr=subprocess.DEVNULL) as process:
            wait_until_mid_shard(rows)
            os.kill(cluster[1].pid, signal.SIGKILL)
            assert contents(rows).items() < expected.items()
        assert process.returncode == 0
        assert contents(rows) == expected
    finally:
        for process in cluster:
            process.kill()
            process.wait()


def test_split_starts_without_numpy(tmp_path):
    text = write(tmp_path / "text.txt", ["One <b>dog</b>. Two cats."])
    script = "import sys; from seqsmith.cli.main import run; sys.exit(run(sys.argv[1:]) or 'numpy' in sys.modules)"
    options = ["--input_path", text, "--output_path", tmp_path / "out", "--worker", "1"]
    assert subprocess.run([sys.executable, "-c", script, "split", *options]).returncode == 0
