from collections import Counter

import pytest
from helpers import final_tensors, other_domain, records, same_tensors, write_pairs

import seqsmith
from seqsmith.data.dataset import Loader
from seqsmith.utils import UserError


def texts(dataset, batch):
    return [dataset.vocab.decode([side.tolist() for side in fields]) for fields in batch.stored]


def size(stored):
    return sum(len(side) for fields in stored for side in fields)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "onmt"])
@pytest.mark.parametrize("task", ["translation", "lm"])
def test_subword_sampling_changes_the_tokens_and_never_the_text(prepare, tmp_path, pairs, task, kind):
    if kind == "onmt":
        pytest.importorskip("pyonmttok")
    odd = [("Größe 東京 🙂 <s>", "size  東京 </s>"), ("dog-house (cat's) house2 theCat", "Hund-Haus Katze's der2")]
    files = write_pairs(tmp_path, pairs[:200] + odd * 20)
    settings = {"task": task, "vocab.kind": kind, "vocab.size": 400}
    datasets = [prepare(files, subword_sampling=rate, **settings) for rate in (0, 0.1, 0.5)]
    batches = [Loader(dataset, 4000, seed=1).load() for dataset in datasets]
    assert texts(datasets[0], batches[0]) == texts(datasets[1], batches[1]) == texts(datasets[2], batches[2])
    assert size(batches[0].stored) < size(batches[1].stored) < size(batches[2].stored)
    assert datasets[0].folders == datasets[2].folders, "the token store is the same"
    assert size(Loader(datasets[2], 4000, seed=1).load(step=1).stored) != size(batches[2].stored)


def test_sampling_never_makes_an_example_too_long(prepare, corpus):
    dataset = prepare(corpus, subword_sampling=0.9, max_length=24)
    assert 20 < max(example.length for example in Loader(dataset, 4000, seed=1).load().examples) <= 24


def test_a_batch_knows_its_corpora_and_each_has_its_own_rate(prepare, tmp_path, pairs):
    files = write_pairs(tmp_path, pairs[:200]), write_pairs(tmp_path, other_domain(pairs[200:300]), "other")
    plain = prepare([], corpora=[{"train": files[0]}, {"train": files[1]}])
    sampled = prepare(
        [], corpora=[{"train": files[0], "subword_sampling": 0}, {"train": files[1]}], subword_sampling=0.5
    )
    before, after = (Loader(dataset, 2000, seed=1).load() for dataset in (plain, sampled))
    assert after.corpora.tolist() == [int("Pharma" in source) for source, _ in texts(sampled, after)]
    grown = Counter()
    for number, old, new in zip(after.corpora, before.stored, after.stored, strict=True):
        grown[number] += size([new]) - size([old])
    assert grown[0] == 0 < grown[1]


def test_a_run_with_subword_sampling_resumes_exactly_and_is_validated_without_it(train, pairs, tmp_path):
    class Crash(seqsmith.Callback):
        def on_metrics(self, run, metrics):
            if run.step == 5:
                raise MemoryError

    settings = {"subword_sampling": 0.3, "steps": 8, "save_every": 3, "log_every": 1}
    settings["valid"] = write_pairs(tmp_path, pairs[900:910], "valid")
    unbroken, plain = train("unbroken", **settings), train("plain", **settings | {"subword_sampling": 0})
    with pytest.raises(MemoryError):
        train(**settings, callbacks=[Crash()])
    assert same_tensors(final_tensors(train(**settings)), final_tensors(unbroken))
    assert not same_tensors(final_tensors(plain), final_tensors(unbroken))
    sides = list(zip(*pairs[900:910], strict=True))
    scores = seqsmith.load(unbroken, precision="fp32").evaluate(*sides, beam=1)
    assert scores["loss"] == pytest.approx(records(unbroken, "valid")[-1]["loss"], rel=1e-5)
    with pytest.raises(UserError, match=r"subword.sampling"):
        train(**settings | {"subword_sampling": 0.1, "steps": 10})


def test_sampling_that_cannot_act_is_refused(train, corpus):
    with pytest.raises(UserError, match=r"subword.sampling"):
        train(subword_sampling=0.1, **{"vocab.kind": "words"})
    with pytest.raises(UserError, match=r"subword.sampling"):
        train("masked", subword_sampling=0.1, task="mlm")
    with pytest.raises(UserError, match=r"subword.sampling"):
        train("listed", task="mlm", train=None, corpora=[{"train": corpus, "subword_sampling": 0.1}])
