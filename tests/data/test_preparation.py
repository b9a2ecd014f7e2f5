"""However a corpus is prepared, the store is the same, and it is prepared only once."""

import os
import shutil
from functools import cache

import numpy as np
import pytest
from helpers import MICRO, flip_byte, prepared, shared, write, write_pairs
from hypothesis import example, given, settings
from hypothesis import strategies as st

import seqsmith
from seqsmith.data import survey
from seqsmith.data.cache import user_folder
from seqsmith.data.demo import generate_pairs
from seqsmith.data.encoder import Encoder
from seqsmith.utils import UserError
from seqsmith.utils.files import file_lock, verify
from seqsmith.vocab import learn_vocabulary, load_vocabulary


@pytest.fixture
def shards(tmp_path, pairs, monkeypatch):
    """Six files, and so six blocks, which count as a large corpus. Repeats and noise are spread over them."""
    monkeypatch.setattr(survey, "_FEW_BLOCKS", 2)
    examples = [*pairs, *pairs[:100], *((source, source) for source, _ in pairs[:100])]
    return [write(tmp_path / f"{number}.tsv", map("\t".join, examples[number::6])) for number in range(6)]


@pytest.fixture
def afresh(tmp_path):
    """Prepares a corpus with no help from earlier commands, and returns the checksums of the store."""

    def prepare(name, **chosen):
        shutil.rmtree(user_folder(), ignore_errors=True)
        return verify(prepared(tmp_path / name, **chosen).folders[0])

    return prepare


@pytest.fixture
def encoded(monkeypatch):
    """The numbers of the blocks that are encoded in this process."""
    numbers, original = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, job: numbers.append(job.number) or original(self, job))
    return numbers


@pytest.mark.parametrize("task", ["translation", "lm", "denoising", "mlm"])
def test_processes_make_the_same_store(afresh, shards, task, encoded):
    chosen = {"train": shards, "task": task, "raw": task != "translation"}
    several = afresh("several", **chosen, workers=2)
    assert not encoded
    assert afresh("one", **chosen, workers=1) == several


def test_a_dask_cluster_makes_the_same_store(afresh, shards, encoded):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        there = afresh("cluster", train=shards, scheduler=cluster.scheduler_address)
    assert not encoded
    assert afresh("here", train=shards, workers=1) == there


def test_the_bulk_route_stores_what_the_plain_one_does(afresh, shards, monkeypatch):
    chosen = {"train": shards, "workers": 1, "max_length": 12, "overlong": "slice"}
    bulk = afresh("bulk", **chosen)
    monkeypatch.setattr("seqsmith.tasks.translation.Translation.stores_sides", False)
    assert afresh("plain", **chosen) == bulk


def test_an_interrupted_preparation_goes_on_from_its_last_intact_block(afresh, shards, tmp_path, encoded, monkeypatch):
    unbroken, counted = afresh("unbroken", train=shards, workers=1), Encoder.__call__

    def interrupted(self, job):
        if job.number == 4:
            raise KeyboardInterrupt
        return counted(self, job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Encoder, "__call__", interrupted)
        afresh("cache", train=shards, workers=1)
    flip_byte(next(tmp_path.glob("cache/.*.blocks/0-3")))
    encoded.clear()
    assert afresh("cache", train=shards, workers=1) == unbroken
    assert encoded == [3, 4, 5] and not list(tmp_path.glob("cache/.*.blocks"))


def test_inspect_a_dry_run_and_two_runs_share_one_preparation(train, corpus, pairs, tmp_path, encoded, monkeypatch):
    audit = seqsmith.inspect(train=corpus)
    assert encoded == [0]
    with monkeypatch.context() as patch:
        patch.setattr(survey.Survey, "__init__", None)  # The corpus is not even read.
        seqsmith.dry_run(**MICRO, train=corpus)
        first, second = train("first"), train("second", seed=2)
        assert seqsmith.inspect(train=corpus) == audit
    assert not list(user_folder().glob("[!.]*")), "the run has taken the text out of the user's cache"
    shutil.rmtree(first)
    train("second", seed=2, steps=8)
    assert encoded == [0] and len(list(second.glob("tokens/[!.]*"))) == 1
    assert seqsmith.inspect(train=corpus, vocab={"size": 300})["vocabulary"]["size"] == 300
    assert seqsmith.inspect(train=write_pairs(tmp_path, pairs[:150]))["read"] == 150


def test_a_corpus_that_grows_while_it_is_read_is_refused(prepare, pairs, tmp_path, monkeypatch):
    files, jobs = write_pairs(tmp_path, pairs[:50]), survey.Survey.jobs
    monkeypatch.setattr(survey.Survey, "jobs", lambda self: write_pairs(tmp_path, pairs[:60]) and jobs(self))
    with pytest.raises(UserError, match="changed while it was being read"):
        prepare(files)


def test_the_users_cache_is_private_and_keeps_few_stores(pairs, tmp_path):
    for count in range(1, 7):
        seqsmith.inspect(train=write_pairs(tmp_path, pairs[:count]))
    assert len(list(user_folder().glob("[!.]*"))) == 4
    assert os.name == "nt" or user_folder().stat().st_mode & 0o077 == 0


def test_one_store_does_not_wait_for_another(corpus, pairs, tmp_path):
    seqsmith.inspect(train=corpus, cache=tmp_path / "cache")
    (busy,) = (tmp_path / "cache" / ".seqsmith-locks").iterdir()
    with file_lock(busy):
        assert seqsmith.inspect(train=write_pairs(tmp_path, pairs[:30], "new"), cache=tmp_path / "cache")["kept"] == 30


@cache
def vocabulary(name):
    if name.endswith(".model"):
        return load_vocabulary(shared(name))
    return learn_vocabulary((text for pair in generate_pairs(300) for text in pair), name, 500)


@pytest.mark.parametrize("name", ["bpe", "unigram", "multi30k/bpe8k.model", "formats/bart/sp_model_unigram_8K.model"])
@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([*" \t\n好🙂é\u0301\xa0´ﬁ.", "  ", " the", "dog", "<s>"])).map("".join)))
@example(["▁ ▁", "a"])
@example(["a \0 b", ""])
def test_words_that_are_looked_up_give_sentencepieces_tokens(name, texts):
    vocab, texts = vocabulary(name), [text.strip() for text in texts]
    tokens, lengths = vocab.encode_end_to_end(texts)
    assert vocab._words is not None
    assert [one.tolist() for one in np.split(tokens, lengths.cumsum())[:-1]] == vocab.encode(texts)
