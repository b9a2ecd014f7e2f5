"""The demo, and its model used through the command line and from Python."""

import itertools
import json
import math
import os
import pty
import re
import subprocess
import sys

import pytest
import sacrebleu
from helpers import COMMAND, MICRO, flags, seqsmith_process, write, write_pairs

import seqsmith
from seqsmith.data.readers.record import Record
from seqsmith.evaluation.metrics import bleu_tokenizer, text_scores
from seqsmith.inference.evaluate import to_be_scored
from seqsmith.inference.search import Hypothesis
from seqsmith.utils import UserError


@pytest.fixture(scope="module")
def unseen(demo):
    return [tuple(line.split("\t")) for line in (demo[0] / "generated" / "test.tsv").read_text("utf-8").splitlines()]


def test_the_demo_learns_its_grammar_and_says_that_it_is_generated(demo, unseen):
    folder, done = demo
    assert float(re.search(r"BLEU (\S+) on 200 unseen", done.stdout.decode())[1]) >= 90
    assert b"generated" in done.stderr
    assert b"seqsmith train --task translation --train" in done.stdout
    seen = {line.split("\t")[0] for line in (folder / "generated" / "train.tsv").read_text("utf-8").splitlines()}
    assert seen.isdisjoint(source for source, _ in unseen)


def test_every_line_in_gives_one_line_out(demo, trained, unseen):
    first, last = unseen[0][0], unseen[1][0]
    done = seqsmith_process("translate", demo[0], stdin=f"\ufeff{first}\r\n\n  \na\rb\u2028c\n{last}".encode())
    lines = done.stdout.decode().split("\n")
    assert lines == [*trained.translate([first, "", "", "a\rb\u2028c", last]), ""]
    assert [bool(line) for line in lines[:5]] == [True, False, False, True, True]
    assert trained.translate([]) == []


def test_each_piped_line_is_answered_at_once(demo, trained, unseen):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*COMMAND, "translate", demo[0]], **pipes) as process:
        for source, _ in unseen[:3]:
            print(source, file=process.stdin, flush=True)
            assert process.stdout.readline() == trained.translate([source])[0] + "\n"
    assert process.returncode == 0


def test_lines_before_an_undecodable_one_are_still_answered(cli, demo, tmp_path):
    (tmp_path / "in").write_bytes(b"The dog sees the cat.\ncaf\xe9\n")
    status, out, err = cli("translate", demo[0], "--input", tmp_path / "in")
    assert (status, out.count("\n")) == (2, 1)
    assert "in, line 2" in err
    assert cli("translate", demo[0], "--input", tmp_path / "in", "--encoding", "latin-1")[1].count("\n") == 2


def test_six_sentences_on_a_line_are_each_translated(trained, unseen):
    sources = [source for source, _ in unseen[:6]]
    assert trained.translate([" ".join(sources)]) == [" ".join(trained.translate(sources))]
    assert trained.translate([" ".join(sources[:2])], split_sentences=False, piece_length=99)[0].count(".") == 1


def test_a_3000_token_line_without_sentences_is_translated_in_pieces(trained, unseen, monkeypatch):
    long = ", ".join(["the old dog sees my cat behind the house"] * 300) + " because the king helps the mouse"
    assert len(trained.vocab.encode([long])[0]) >= 3000
    before, output, after = trained.translate([unseen[0][0], long, unseen[1][0]])
    assert [before, after] == trained.translate([unseen[0][0], unseen[1][0]])
    assert len(output.split()) > 1000
    monkeypatch.setattr(trained, "engine", lambda sources, *_: [[Hypothesis(one[:-1], 0, 0, False)] for one in sources])
    assert trained.translate([long]) == [long]  # from a model that copies


def test_an_output_stopped_at_the_limit_is_reported(trained, unseen, capsys):
    trained.translate([max(unseen, key=lambda pair: len(pair[0]))[0]], length_ratio=0.01)
    assert "stopped at the limit that --length-ratio sets" in capsys.readouterr().err


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_a_translation_does_not_depend_on_its_batch(demo, unseen, precision):
    """Scrambled sources leave the model in doubt, where the smallest difference would show."""
    model = seqsmith.load(demo[0], precision=precision)
    sources = [source for source, _ in unseen[:30]] + [" ".join(sorted(source.split())) for source, _ in unseen[:70]]
    assert model.translate(sources) == [model.translate([source])[0] for source in sources]


def test_n_best_is_ranked_and_agrees_with_score(cli, demo, unseen, tmp_path):
    source, model = unseen[0][0], seqsmith.load(demo[0], precision="fp32")
    options = "--n-best", 5, "--length-penalty", 0, "--precision", "fp32"
    out = cli("translate", demo[0], "--input", write(tmp_path / "in", ["", source]), *options)[1]
    numbers, texts, scores = zip(*(line.split(" ||| ") for line in out.splitlines()), strict=True)
    assert numbers == ("0", *"11111")
    assert list(map(float, scores[1:])) == sorted(map(float, scores[1:]), reverse=True)
    assert len(set(texts[1:])) == 5
    assert float(scores[1]) == pytest.approx(model.score([source], [texts[1]])[0], abs=1e-3)
    with pytest.raises(UserError, match="beam size, 2"):
        model.n_best([source], 3, beam=2)


def test_score_prints_one_log_probability_for_each_line(cli, demo, trained, unseen, tmp_path):
    pairs = [unseen[0], (unseen[0][0], unseen[1][1]), ("", ""), ("a\rb", "y\rz")]
    files = write_pairs(tmp_path, pairs)
    scores = list(map(float, cli("score", demo[0], "--test", *files)[1].split()))
    assert scores == pytest.approx(trained.score(*zip(*pairs, strict=True)), abs=1e-5)
    assert 0 > scores[0] > scores[1] + 10
    assert cli("score", demo[0], "--test", write(tmp_path / "t", ["it\tes", "a\tb"]))[1].count("\n") == 2
    write(files[1], ["one"])
    assert cli("score", demo[0], "--test", *files)[:2] == (2, "")
    ragged = write(tmp_path / "t", ["a\tb", "c\td", "a\tb\tc"])
    assert "line 3: the row has too few or too many columns" in cli("score", demo[0], "--test", ragged)[2]
    assert trained.translate([f"{pairs[0][0]} \r\n"]) == trained.translate([pairs[0][0]])


def test_evaluate_agrees_with_sacrebleu_and_with_score(cli, demo, trained, unseen, tmp_path):
    pairs = [*unseen[:30], *((source, "Etwas ganz anderes.") for source, _ in unseen[30:40])]
    sources, references = zip(*pairs, strict=True)
    scores = json.loads(cli("evaluate", demo[0], "--test", *write_pairs(tmp_path, pairs), "--beam", 2, "--json")[1])
    outputs = trained.translate(sources, beam=2)
    assert scores["bleu"] == sacrebleu.corpus_bleu(outputs, [references]).score < 90
    assert scores["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
    nats = -sum(trained.score(sources, references))
    assert scores["loss"] == pytest.approx(nats / sum(len(ids) + 1 for ids in trained.vocab.encode(references)))
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / (tmp_path / "train.de").stat().st_size)
    assert re.search(r"bleu +\d+\.\d\d +nrefs:1", cli("evaluate", demo[0], "--test", *write_pairs(tmp_path, pairs))[1])


def test_unspaced_references_get_their_own_tokenizer(trained):
    assert "tok:zh" in trained.evaluate(["The dog."], ["狗看见了 GPU 上的猫。"])["bleu_signature"]
    assert [bleu_tokenizer([text]) for text in ("犬が猫を見る。", "Das Wort 好 heißt gut.")] == ["char", "13a"]


def test_bleu_on_segmented_text_counts_words(train, tmp_path):
    files = write_pairs(tmp_path, [("a", "un@@ glaub@@ lich gut"), ("b", "sehr gut")])
    model = seqsmith.load(train(train=files, vocab={"kind": "words"}))
    test = [Record(1, ("a", "das ist un@@ glaub@@ lich gut so"))]
    marked = text_scores(*to_be_scored(model, test, ["das ist un@@ glaub@@ haft gut so"]), ["bleu"])
    assert (
        marked["bleu"] == sacrebleu.corpus_bleu(["das ist unglaubhaft gut so"], [["das ist unglaublich gut so"]]).score
    )


def test_mistakes_from_python_are_explained(trained, tmp_path):
    with pytest.raises(TypeError, match="list of strings"):
        trained.translate("One string.")
    with pytest.raises(UserError, match="Did you mean beam"):
        trained.translate(["a"], beams=2)
    with pytest.raises(UserError, match="1 sources and 2 targets"):
        trained.score(["a"], ["b", "c"])
    with pytest.raises(UserError, match="at most 4096 tokens"):
        trained.score(["a"], ["b " * 5000])
    with pytest.raises(UserError, match="holds no checkpoint"):
        seqsmith.load(tmp_path)


def test_a_terminal_gets_a_bar_with_speed_and_time_left(corpus, tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "train", *flags(MICRO | {"train": corpus, "out": tmp_path / "run"})]
    with (
        subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}),
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that it has closed
            while chunk := screen.read(4096):
                shown += chunk
    assert re.search(r"━.*6/6.* tokens/s, 0:00 left", shown.decode())


def test_commands_that_need_no_model_do_not_import_pytorch(corpus):
    code = "import sys; from seqsmith.cli.main import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    for words in (["train", "--help"], ["inspect", "--train", *corpus], ["split", "--help"]):
        assert subprocess.run([sys.executable, "-c", code, *words], capture_output=True).returncode == 0


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
def test_every_hypothesis_of_a_beam_keeps_to_the_constraints(demo, trained, pairs, engine, cli, tmp_path):
    vocab, lines = trained.vocab, [english for english, _ in pairs[:8]]
    sources = [[*tokens, vocab.eos] for tokens in vocab.encode(lines)]
    usual = vocab.encode(trained.translate(lines))[0][:2]
    banned = " ".join(map(vocab.piece, usual))
    settings = trained.decoding(min_new_tokens=30, no_repeat_ngram_size=2, banned_pieces=[banned])
    found = seqsmith.load(demo[0], engine=engine).engine(sources, [31, 40] * 4, settings)
    assert [len(ranked) for ranked in found] == [4] * 8
    for one in itertools.chain.from_iterable(found):
        bigrams = list(itertools.pairwise(one.tokens))
        assert len(one.tokens) >= 30 and len(set(bigrams)) == len(bigrams) and tuple(usual) not in bigrams

    command = "translate", demo[0], "--engine", engine, "--input", write(tmp_path / "in", lines[:1])
    assert not cli(*command, "--banned-pieces", banned)[1].startswith(vocab.decode([usual])[0])
    assert len(cli(*command, "--min-new-tokens", 90)[1]) > 150  # which is beyond the usual limit on length
    assert "'no-such-piece' has no effect" in cli(*command, "--banned-pieces", "no-such-piece")[2]
