"""Pairs that are not translations, ROUGE, and whether a translator's lines are split."""

import random

import pytest
from helpers import MICRO, prepared, records, write, write_pairs
from rouge_score.rouge_scorer import RougeScorer

import seqsmith
from seqsmith.evaluation.rouge import rouge_scores
from seqsmith.inference.search import Hypothesis
from seqsmith.tasks.translation import Translation
from seqsmith.utils import UserError

ROUGE = ["rouge1", "rouge2", "rougeL"]
ANIMALS, PLACES = "dog cat bird fox cow".split(), "park house garden forest".split()


def stories(count):
    """Four sentences, and a summary that needs both the first and the last."""
    draw = random.Random(0)
    for _ in range(count):
        animals, places = draw.choices(ANIMALS, k=2), draw.choices(PLACES, k=2)
        text = f"A {animals[0]} woke. It saw a {animals[1]}. It left the {places[0]}. It came to the {places[1]}."
        yield text, f"The {animals[0]} went to the {places[1]}."


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seq2seq")
    size = {"steps": 200, "valid_every": 200, "validation.metrics": None, "model.dropout": 0, "validation.held_out": 10}
    return seqsmith.train(
        **MICRO | size, task="seq2seq", train=write_pairs(folder, list(stories(300))), out=folder / "run"
    )


def test_a_summariser_is_validated_and_used_on_whole_texts(run, cli, tmp_path):
    assert records(run, "valid")[-1]["rougeL"] > 95
    text, summary = next(stories(1))
    assert cli("translate", run, "--input", write(tmp_path / "in", [text, " "]))[1] == f"{summary}\n\n"
    model = seqsmith.load(run)
    assert model.settings.decoding.max_new_tokens == (len(model.vocab.encode([summary])[0]) + 1) * 3 // 2
    assert len(model.vocab.encode(model.translate([text], max_new_tokens=2))[0]) == 2
    with pytest.raises(UserError, match="split-sentences would have no effect"):
        model.translate([text], split_sentences=True)


def test_text_reaches_the_model_as_it_is_and_too_much_is_cut_with_a_warning(run, caplog):
    model, seen = seqsmith.load(run), []

    def engine(sources, *_, **__):
        seen.extend(source[:-1] for source in sources)
        return [[Hypothesis(source[:1], 0, 0, False)] for source in sources]

    model.engine, lines = engine, ["A DOG WOKE. <b>It</b> saw {0}.", "12345"]
    model.translate(lines)
    assert model.vocab.decode(seen) == lines
    text, _ = next(stories(1))
    model.translate([text], piece_length=6)
    assert seen[-1] == model.vocab.encode([text])[0][:6] and "only the first 6 tokens" in caplog.text


def test_equal_sources_are_one_example_with_several_references(run):
    model, ((first, summary), (second, other)) = seqsmith.load(run), stories(2)
    scores = model.evaluate([first, second, first], ["Nothing alike", other, summary])
    assert [scores[name] for name in ROUGE] == [100] * 3 and scores["bleu"] == pytest.approx(100)
    assert model.evaluate([first, second], ["Nothing alike", other])["rouge1"] == 50


def test_rouge_is_the_librarys_on_english():
    output, references = "The cat's 2 kittens sat on the mat.", ["A dog", "the CAT sat with 2 kittens, on a mat"]
    theirs = RougeScorer(ROUGE).score_multi(references, output)
    assert rouge_scores([output], [references], ROUGE) == {name: 100 * theirs[name].fmeasure for name in ROUGE}


@pytest.mark.parametrize(
    ("output", "reference"),
    [
        ("Кошка спит", "кошка бежит"),
        ("我们今天", "我们明日"),
        ("बिल्ली सोती", "बिल्ली दौड़ती"),
        ("กินดี", "กินมา"),
        ("schön müde", "scho\u0308n mode"),
    ],
)
def test_rouge_counts_words_in_any_script(output, reference):
    assert rouge_scores([reference], [[reference]], ROUGE) == dict.fromkeys(ROUGE, 100)
    assert 50 <= rouge_scores([output], [[reference]], ROUGE)["rouge1"] < 60


def test_long_sources_keep_their_start_and_are_all_validated_on(train, tmp_path):
    files = write_pairs(tmp_path, list(stories(60)))
    valid = write_pairs(tmp_path, [("A cow woke. " * 40, "The cow.")], "valid")
    run = train(
        task="seq2seq", train=files, valid=valid, preset="bart-base", max_length=16, **{"model.max_positions": 16}
    )
    assert records(run, "valid")


def test_a_continued_model_takes_its_lengths_from_the_new_corpus(train, tmp_path):
    old = train(task="seq2seq", steps=1, decoding={"min_length": 56, "max_new_tokens": 142, "no_repeat_ngram_size": 3})
    files = write_pairs(tmp_path, list(stories(60)), "new")
    new = seqsmith.continue_training(old, **MICRO | {"train": files, "out": tmp_path / "new", "steps": 1})
    decoding = seqsmith.load(new).settings.decoding
    assert decoding.min_length is None and decoding.max_new_tokens < 60 and decoding.no_repeat_ngram_size == 3


@pytest.mark.parametrize(("merged", "parallel", "split"), [(0, 0, True), (5, 40, True), (40, 0, False), (0, 95, False)])
def test_the_corpus_decides_whether_translation_splits_lines(tmp_path, pairs, merged, parallel, split):
    chosen = [*stories(merged), *((f"{a} {a}", f"{b} {b}") for a, b in pairs[:parallel])]
    files = write_pairs(tmp_path, [*chosen, *pairs[100 : 200 - len(chosen)]])
    facts = prepared(tmp_path / "cache", train=files, clean=False).facts
    assert Translation.corpus_defaults(facts, None)["decoding.split_sentences"] is split


def test_a_translator_of_four_sentences_into_one_is_validated_on_whole_lines(run, tmp_path):
    files = write_pairs(tmp_path, list(stories(300)))
    new = seqsmith.continue_training(run, task="translation", train=files, out=tmp_path / "new", steps=1, clean=False)
    assert records(new, "valid")[0]["bleu"] > 90
