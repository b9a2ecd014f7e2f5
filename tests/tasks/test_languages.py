"""One model for several languages, and the ways in which published models are told which are meant."""

import random
from collections import Counter

import ctranslate2
import pytest
import sentencepiece
import transformers
from helpers import MICRO, final_tensors, prepared, records, same_tensors, scrambled, write, write_pairs
from tokenizers import ByteLevelBPETokenizer

import seqsmith
from seqsmith.data.dataset import Loader
from seqsmith.inference.search import Hypothesis
from seqsmith.text.languages import match
from seqsmith.training.step import TrainStep
from seqsmith.utils import UserError
from seqsmith.utils.errors import Interrupted
from seqsmith.vocab import learn_vocabulary
from seqsmith.vocab.grow.tags import with_tags
from seqsmith.vocab.paired import OpusVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

WORDS = {
    "en": "one two three four five six seven".split(),
    "de": "eins zwei drei vier fünf sechs sieben".split(),
    "fr": "un deux trois quatre cinq six sept".split(),
    "ru": "один два три четыре пять шесть семь".split(),
}
NLLB = "arb_Arab arb_Latn ayr_Latn deu_Latn nob_Latn pes_Arab prs_Arab aka_Latn twi_Latn zho_Hans zho_Hant".split()
PLAIN = {"clean": False, "slots": False}


def say(numbers, language):
    return " ".join(WORDS[language][number] for number in numbers).capitalize() + "."


def corpus_for(folder, target, size, source="en"):
    draw = random.Random(target)
    numbers = [draw.choices(range(7), k=draw.randint(2, 4)) for _ in range(size)]
    pairs = [(say(some, source), say(some, target)) for some in numbers]
    return {"train": write_pairs(folder, pairs, f"{source}-{target}"), "languages": [source, target]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    corpora = [corpus_for(folder, "de", 900), corpus_for(folder, "fr", 300)]
    corpora[1]["valid"] = write_pairs(
        folder, [(say([n, 0, n, 1, 2], "en"), say([n, 0, n, 1, 2], "fr")) for n in (3, 4)]
    )
    size = {"steps": 120, "batch_tokens": 256, "model.width": 48, "validation.metrics": ["chrf"], "model.dropout": 0}
    return seqsmith.train(**MICRO | PLAIN | size, corpora=corpora, out=folder / "run")


@pytest.fixture(scope="module")
def model(run):
    return seqsmith.load(run, precision="fp32")


@pytest.mark.parametrize(
    ("code", "known", "found"),
    [
        *((code, NLLB, "deu_Latn") for code in ("de", "deu", "ger", "deu_Latn", "de_DE", "DE-de", "German")),
        *zip(
            ["zh", "zh-TW", "ar", "fa", "no", "aym", "twi", "de_Cyrl", "xx"],
            [NLLB] * 9,
            ["zho_Hans", "zho_Hant", "arb_Arab", "pes_Arab", "nob_Latn", "ayr_Latn", "twi_Latn", None, None],
            strict=True,
        ),
        ("eng_Latn", ["en_XX", "es_XX"], "en_XX"),
        ("zh_TW", ["zh_CN"], None),
        ("por", ["pt_BR", "pt"], "pt"),
        ("pt-br", ["pt", "pt_BR"], "pt_BR"),
    ],
)
def test_a_code_finds_the_models_own(code, known, found):
    assert match(code, known) == found


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
def test_a_paragraph_is_answered_wholly_in_the_language_asked_for(run, engine):
    model, sentences = seqsmith.load(run, precision="fp32", engine=engine), ([0, 1], [2, 3, 4], [6, 1])
    english, german, french = (" ".join(say(one, code) for one in sentences) for code in ("en", "de", "fr"))
    assert model.translate([english], to="deu_Latn", from_="eng") == [german]
    assert model.translate([f">>fr<< {english}", english, "", f"<2de> {english}"], to="de") == [
        french,
        german,
        "",
        german,
    ]
    assert model.translate([f">>fra<< {english}", ""]) == [french, ""]


def test_a_missing_or_unknown_language_is_answered_with_the_models_own(run, model, cli, tmp_path):
    status, _, said = cli("translate", run, "--input", write(tmp_path / "in", ["One two."]))
    assert status == 2 and "--to. This model has de and fr." in said
    for line, languages, message in [
        ("One.", {"to": "es"}, "into es, only into de and fr"),
        (">>es<< One.", {}, "into es, only into de and fr"),
        ("One.", {"to": "de", "from_": "fr"}, "from fr, only from en"),
    ]:
        with pytest.raises(UserError, match=message):
            model.translate([line], **languages)


def test_a_model_of_one_pair_has_no_tags_and_checks_the_flags(train, micro_run):
    model = seqsmith.load(train(languages=["en", "de"], steps=1))
    assert model.vocab.data == seqsmith.load(micro_run).vocab.data and not model.settings.model.language_tags
    assert model.score(["A dog."], ["Ein Hund."], to="deu") == model.score(["A dog."], ["Ein Hund."])
    with pytest.raises(UserError, match="only into de"):
        model.translate(["A dog."], to="fr")
    with pytest.raises(UserError, match="--to would have no effect"):
        seqsmith.load(micro_run).translate(["A dog."], to="de")


def test_scoring_and_evaluating_take_the_language(run, model, cli, tmp_path):
    source, target = "One two three.", "Un deux trois."
    (right,), (wrong,) = (model.score([source], [target], to=code) for code in ("fr", "de"))
    assert right > wrong + 3 and model.score([f">>fr<< {source}"], [target]) == [right]
    files = write_pairs(tmp_path, [(source, target)])
    printed = cli("score", run, "--test", *files, "--from", "en", "--to", "fr", "--precision", "fp32")[1]
    assert float(printed) == pytest.approx(right, abs=1e-4)
    assert model.evaluate_files(files, to="fr")["chrf"] == 100 > model.evaluate_files(files, to="de")["chrf"]
    table = write(tmp_path / "three.tsv", ["de\tfr\ten", f"Eins zwei drei.\t{target}\t{source}"])
    assert [model.evaluate_files([table], to=code)["chrf"] for code in ("de", "fra")] == [100, 100]


def test_each_pair_is_validated_and_counts_the_same(run):
    last = records(run, "valid")[-1]
    for name in ("loss", "chrf"):
        assert last[name] == pytest.approx((last[f"en-de/{name}"] + last[f"en-fr/{name}"]) / 2)
    assert last["en-de/loss"] != last["en-fr/loss"] and last["en-de/chrf"] > 80
    assert "  en-fr: loss" in (run / "train.log").read_text("utf-8")


def tags_and_words(dataset, tokens):
    """Count the examples of one batch by their source's first token and by the languages that their target can be."""
    found, vocab = Counter(), dataset.vocab
    for example in Loader(dataset, tokens, 1).load().examples:
        words = set(vocab.decode([example.labels[:-1].tolist()])[0].lower().strip(".").split())
        tag = vocab.piece(int(example.source[0]))
        assert words <= set(WORDS[tag.strip("▁<>")])
        found[tag.strip("▁<>")] += 1
    return {code: count / found.total() for code, count in found.items()}


@pytest.mark.parametrize(("temperature", "share"), [(None, 1 / (1 + 9**0.2)), (1, 0.1), (2, 0.25)])
def test_pairs_are_sampled_by_temperature(tmp_path, temperature, share):
    (tmp_path / "more").mkdir()
    corpora = [
        corpus_for(tmp_path, "de", 800),
        corpus_for(tmp_path, "fr", 100),
        corpus_for(tmp_path / "more", "de", 100),
    ]
    corpora[2]["languages"] = ["eng", "de_DE"]
    settings = {"corpora": corpora, "mixing_temperature": temperature, "validation.held_out": 0, "clean": False}
    shares = tags_and_words(prepared(tmp_path / "cache", **settings), 4000)
    assert shares == pytest.approx({"fr": share, "de": 1 - share}, abs=0.01)


def test_corpora_whose_languages_are_unclear_are_refused(tmp_path):
    corpora = [corpus_for(tmp_path, code, 50) for code in ("de", "fr", "ru")]
    for settings, message in [
        ({"corpora": [*corpora[:2], {"train": corpora[2]["train"]}]}, "must be told the languages"),
        ({"corpora": corpora[:2], "valid": corpora[2]["train"]}, "each its own `valid`"),
        ({"corpora": [corpora[0] | {"languages": ["en"]}]}, "languages"),
    ]:
        with pytest.raises(UserError, match=message):
            prepared(tmp_path / "cache", clean=False, **settings)


def test_exports_take_the_tag_as_text(run, model, tmp_path):
    line, wanted = ">>fr<< Two one four.", model.translate(["Two one four."], to="fr", beam=1)
    hf, ct2 = (seqsmith.export(run, kind, tmp_path / kind) for kind in ("hf", "ctranslate2"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf)
    inputs = tokenizer(line, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == [*model.vocab.encode([line])[0], model.vocab.eos]
    output = transformers.AutoModelForSeq2SeqLM.from_pretrained(hf).generate(**inputs, num_beams=1)
    assert tokenizer.batch_decode(output, skip_special_tokens=True) == wanted == ["Deux un quatre."]

    segmenter = sentencepiece.SentencePieceProcessor(str(ct2 / "vocab.model"))
    (result,) = ctranslate2.Translator(str(ct2)).translate_batch([[*segmenter.encode(line, out_type=str), "</s>"]])
    assert [segmenter.decode(result.hypotheses[0])] == wanted
    for folder in (hf, ct2):
        assert seqsmith.load(folder).translate(["Two one four."], to="fr", beam=1) == wanted


class Watcher(seqsmith.Callback):
    def on_start(self, run):
        self.shares = tags_and_words(run.dataset, 4000)


def test_continuing_adds_a_language_and_replays_the_others_with_their_tags(run, model, tmp_path):
    size = {"steps": 100, "batch_tokens": 256, "precision": "fp32", "clean": False, "optimizer.lr": 0.02}
    new = corpus_for(tmp_path, "ru", 600) | {"out": tmp_path / "next"}
    grown = seqsmith.load(seqsmith.continue_training(run, callbacks=[watcher := Watcher()], **new, **size))
    assert watcher.shares.keys() == {"de", "fr", "ru"} and min(watcher.shares.values()) > 0.1
    assert grown.vocab.pieces[: model.vocab.size] == model.vocab.pieces
    assert {"▁>>ru<<", "▁четыре"} <= set(grown.vocab.pieces) - set(model.vocab.pieces)
    for code in ("de", "fr", "ru"):
        assert grown.translate(["Two one four."], to=code) == [say([1, 0, 3], code)]
    assert {"en-de/chrf", "en-fr/chrf"} <= [one for one in records(new["out"], "valid") if one["set"] == "previous"][
        -1
    ].keys()

    # A third run replays all three, from the second one's store and from its copy.
    size |= {"steps": 1, "out": tmp_path / "third", "callbacks": [watcher]}
    seqsmith.continue_training(new["out"], **corpus_for(tmp_path, "en", 100, source="de"), **size)
    assert watcher.shares.keys() == {"de", "fr", "ru", "en"}


def test_a_model_of_one_pair_gains_a_second_and_resumes_exactly(train, tmp_path, monkeypatch):
    old = train(**corpus_for(tmp_path, "de", 200) | PLAIN, steps=2)
    new = MICRO | corpus_for(tmp_path, "fr", 200) | {"steps": 4, "save_every": 2, "clean": False}
    whole = seqsmith.continue_training(old, out=tmp_path / "whole", callbacks=[watcher := Watcher()], **new)
    assert watcher.shares.keys() == {"de", "fr"}

    def interrupted(self, examples, update=TrainStep.update, calls=iter(range(9))):  # noqa: B008
        if next(calls) == 2:
            raise KeyboardInterrupt
        update(self, examples)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, Interrupted)):
        patch.setattr(TrainStep, "update", interrupted)
        seqsmith.continue_training(old, out=tmp_path / "broken", **new)
    assert same_tensors(final_tensors(seqsmith.train(out=tmp_path / "broken")), final_tensors(whole))


def test_a_run_does_not_resume_with_other_languages(train, tmp_path):
    corpora = [corpus_for(tmp_path, code, 100) for code in ("de", "fr")]
    train(train=None, corpora=corpora, steps=1, **PLAIN)
    swapped = [corpora[0] | {"languages": ["en", "fr"]}, corpora[1] | {"languages": ["en", "de"]}]
    with pytest.raises(UserError, match="holds another run"):
        train(train=None, corpora=swapped, steps=2, **PLAIN)


@pytest.mark.parametrize(
    ("convention", "source", "given"),
    [
        ("nllb", "en_Latn ▁One . </s>", "</s> de_Latn"),
        ("m2m", "__en__ ▁One . </s>", "</s> __de__"),
        ("mbart50", "en_XX ▁One . </s>", "</s> de_XX"),
        ("mbart", "▁One . </s> en_XX", "de_XX"),
        ("madlad", "▁<2de> ▁One . </s>", "<s>"),
    ],
)
def test_each_convention_in_training_and_in_both_engines(train, tmp_path, convention, source, given):
    corpora = [corpus_for(tmp_path, "de", 100), corpus_for(tmp_path, "en", 100, source="fr")]
    corpora[0]["train"] = write_pairs(tmp_path, [("One.", "Eins.")] * 3, "one")
    corpora.append(corpus_for(tmp_path, "de", 100, source="fr"))
    corpora.append(corpus_for(tmp_path, "fr", 100))
    settings = {"corpora": corpora, "model.language_tags": convention, "validation.held_out": 0, "clean": False}
    settings["model.eos_start"] = convention != "madlad"
    dataset = prepared(tmp_path / "cache", **settings)
    pieces = [
        tuple(" ".join(dataset.vocab.piece(int(token)) for token in side) for side in (one.source, one.target))
        for one in Loader(dataset, 500, 1).load().examples
    ]
    assert (source, f"{given} ▁Eins .") in pieces

    run = scrambled(train(train=None, steps=1, slots=False, **settings))
    ours, theirs = (seqsmith.load(run, precision="fp32", engine=name) for name in ("torch", "ctranslate2"))
    scores = set()
    for to in ("de", "fr"):
        ((own,),), ((other,),) = (one.n_best(["One two."], 1, from_="en", to=to, beam=1) for one in (ours, theirs))
        assert own.text == other.text != ""
        scores.add(own.score)
    assert len(scores) == 2 and theirs.translate(["One two."], from_="en", to="de", beam=3) != [""]
    if convention != "madlad":
        with pytest.raises(UserError, match=r"--from. This model has .*en.* and .*fr"):
            ours.translate(["One."], to="de")


@pytest.mark.parametrize("tag", [">>de<<", "<2de>", ">>de<< >>formal<<"])
def test_a_tag_that_the_model_learnt_as_text_reaches_each_sentence(copier, tag):
    copier.translate([f"{tag} One dog. Two cats. Three birds."])
    assert list(dict.fromkeys(copier.seen)) == [
        f"{tag} {sentence}" for sentence in ("One dog.", "Two cats.", "Three birds.")
    ]


def test_a_quotation_is_not_taken_for_a_tag(copier):
    lines = [">>Hallo<< said one. Two left.", ">>hallo<<"]
    assert list(map(str.lower, copier.translate(lines))) == list(map(str.lower, lines))


@pytest.mark.parametrize("kind", ["bpe", "unigram", "words", "tokenizer.json", "opus"])
def test_a_tag_becomes_one_token_and_changes_no_other_text(pairs, kind):
    texts = [text for pair in pairs[:100] for text in pair]
    if kind == "tokenizer.json":
        (learner := ByteLevelBPETokenizer()).train_from_iterator(texts, 400, show_progress=False)
        old = TokenizerVocabulary(learner.to_str().encode())
    else:
        old = learn_vocabulary(texts, "bpe" if kind == "opus" else kind, 400)
    if kind == "opus":
        (proto := old.proto()).normalizer_spec.remove_extra_whitespaces = True  # as in OPUS-MT's segmenters
        old = OpusVocabulary.of(type(old)(proto.SerializeToString()), old.pieces)
    new = with_tags(old, [">>fr<<"], as_text=True)
    assert new.pieces[:-1] == old.pieces and new.encode(texts) == old.encode(texts)
    assert new.encode([">>fr<<", f">>fr<< {texts[0]}"]) == [[old.size], [old.size, *old.encode(texts)[0]]]
    assert with_tags(new, [">>fr<<"], as_text=True) is new


def test_t5_is_a_translator_when_it_is_asked_for_a_language(train):
    model = seqsmith.load(train(task="seq2seq", steps=1, **{"model.language_tags": "t5"}))
    seen, prefix = [], "translate English to German:"

    def engine(sources, *_, **__):
        seen.extend(model.vocab.decode([source[:-1] for source in sources]))
        return [[Hypothesis(source[-3:-1], 0, 0, False)] for source in sources]

    model.engine = engine
    model.translate(["One dog. Two cats."], to="de", split_sentences=True)
    model.translate([f"{prefix} One dog. Two cats.", "summarize: One dog. Two cats."])
    assert seen == [f"{prefix} One dog.", f"{prefix} Two cats."] * 2 + ["summarize: One dog. Two cats."]


@pytest.mark.outside
def test_t5_translates_by_its_own_prefixes():
    model, line = seqsmith.load("google-t5/t5-small"), "The house is small. The book is good."
    assert model.translate([line], to="de") == ["Das Haus ist klein. Das Buch ist gut."]
    assert model.translate([line], to="fra") == model.translate([f"translate English to French: {line}"])
    with pytest.raises(UserError, match="only into de, fr and ro"):
        model.translate([line], to="es")
