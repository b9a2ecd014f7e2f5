"""References, tokenizers and comparisons. The models' engines copy their input, so that the outputs are known."""

import json
import unicodedata

import pytest
import sacrebleu
from helpers import write
from sacrebleu.significance import PairedTest

import seqsmith
from seqsmith.evaluation.metrics import bleu_tokenizer, paired_bootstrap, text_scores
from seqsmith.utils import UserError

SOURCES = ["The dog sees the old cat.", "", "My king helps a small mouse."]
FIRST = ["The dog sees nothing at all.", "", "My king helps a small mouse."]
SECOND = ["The dog sees the old cat.", "", "Something else is said here."]


@pytest.fixture
def files(tmp_path):
    return [write(tmp_path / name, lines) for name, lines in (("src", SOURCES), ("one", FIRST), ("two", SECOND))]


def test_several_references_score_alike_however_they_are_given(copier, files, tmp_path):
    scores = copier.evaluate_files(files)
    assert scores["bleu"] == pytest.approx(100) and "nrefs:2|" in scores["bleu_signature"]
    assert copier.evaluate_files(files[:2])["bleu"] < 80
    assert scores["loss"] == copier.evaluate_files(files[:2])["loss"]
    on_a_line = write(tmp_path / "both", map("\t".join, zip(FIRST, SECOND, strict=True)))
    assert copier.evaluate_files([files[0], on_a_line]) == scores
    assert copier.evaluate(SOURCES, zip(FIRST, SECOND, strict=True)) == scores


def test_a_line_may_lack_one_of_its_references(copier, files):
    write(files[2], [SECOND[0], "", ""])
    scores = copier.evaluate_files(files)
    assert scores["bleu"] == pytest.approx(100) and "nrefs:var" in scores["bleu_signature"]


def test_a_stray_tab_does_not_make_two_references(copier, files):
    write(files[0], [*SOURCES, "One more."])
    write(files[1], ["The dog sees\tthe old cat.", *SOURCES[1:], "One more."])
    scores = copier.evaluate_files(files[:2])
    assert scores["bleu"] == pytest.approx(100) and "nrefs:1|" in scores["bleu_signature"]


def test_a_short_reference_file_is_refused(copier, files):
    write(files[2], SECOND[:1])
    with pytest.raises(UserError, match=r"has 3 lines and .*two has 1"):
        copier.evaluate_files(files)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("狗看见了 GPU 上的猫。", "zh"),
        ("犬が猫を見る。", "char"),
        ("개가 고양이를 본다.", "char"),
        ("ཁྱིས་ཞི་མི་མཐོང་སོང་།", "char"),
        ("หมาเห็นแมว", "char"),
        ("Das Wort 好 heißt gut.", "13a"),
        ("कुत्ता बिल्ली को देखता है।", "13a"),
    ],
)
def test_the_tokenizer_suits_the_script(text, tokenizer):
    assert bleu_tokenizer([text]) == tokenizer
    assert text_scores([text], [[text]], ["bleu"])["bleu"] == pytest.approx(100)


def test_text_is_compared_in_one_normal_form():
    text = "Tiếng Việt có rất nhiều dấu."
    scores = text_scores([text], [[unicodedata.normalize("NFD", text)]], ["bleu", "chrf"])
    assert (scores["bleu"], scores["chrf"]) == pytest.approx((100, 100))


def test_the_tokenizer_and_the_output_can_be_chosen(copier, files, tmp_path):
    scores = copier.evaluate_files(files[:2], tokenize="char", output=tmp_path / "out")
    assert (tmp_path / "out").read_text("utf-8").splitlines() == SOURCES
    assert scores["bleu"] == sacrebleu.corpus_bleu(SOURCES, [FIRST], tokenize="char").score
    with pytest.raises(UserError, match="must be one of 13a"):
        copier.evaluate_files(files, tokenize="moses")
    with pytest.raises(UserError, match="never overwritten"):
        copier.evaluate_files(files, output=files[2])
    assert files[2].read_text("utf-8").splitlines() == SECOND


def test_the_bootstrap_is_sacrebleus_and_tells_a_real_difference_from_chance(pairs):
    references = [german for _, german in pairs[:60]]
    cut = [" ".join(line.split()[:-1]) for line in references]
    systems = [cut, references, [references[0], *cut[1:]], cut]
    first, better, close, same = paired_bootstrap(systems, [[line] for line in references])
    assert "bleu_p_value" not in first and first["bleu_interval"] > 0
    assert better["bleu_p_value"] < 0.01 and better["chrf_p_value"] < 0.01
    assert close["bleu_p_value"] > 0.05 and same["bleu_p_value"] == 1
    _, table = PairedTest([("a", cut), ("b", systems[2])], {"BLEU": sacrebleu.BLEU()}, [references], "bs")()
    assert close["bleu_p_value"] == table["BLEU"][1].p_value


def test_the_command_compares_models_as_python_does(cli, train, files, tmp_path):
    runs, outputs = [train("a"), train("b", seed=2)], [tmp_path / "a.out", tmp_path / "b.out"]
    status, printed, _ = cli("evaluate", *runs, "--test", *files, "--beam", 1, "--json", "--output", *outputs)
    expected = seqsmith.compare(runs, files, beam=1)
    assert status == 0
    assert json.loads(printed) == [{"model": str(run)} | one for run, one in zip(runs, expected, strict=True)]
    assert "chrf_p_value" in expected[1] and "bs:1000" in expected[1]["chrf_signature"]
    assert outputs[1].read_bytes().decode().split("\n")[:-1] == seqsmith.load(runs[1]).translate(SOURCES, beam=1)
    printed = cli("evaluate", runs[0], runs[0], "--test", *files, "--beam", 1)[1]
    assert f"bleu is not significantly different from that of {runs[0]}: +0.00, p = 1.000" in printed
    status, _, error = cli("evaluate", *runs, "--test", *files, "--output", outputs[0])
    assert status == 2 and "a different file for each model" in error
