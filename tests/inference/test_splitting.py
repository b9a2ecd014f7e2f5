"""Layout and sentences in translation. The engine copies its input, and notes the pieces that it was given."""

import pytest
from helpers import write_pairs

import seqsmith
from seqsmith.data.transforms import Splitting, Translation


def pieces_of(model, line, **decoding):
    """Return the line with brackets around each piece that is translated."""
    splitting = Splitting(model.task, model.decoding(**decoding), 1)
    return splitting.around_decoding(lambda texts: [[Translation(f"[{text}]", 0)] for text in texts], [line])[0][0].text


@pytest.mark.parametrize(
    "marked",
    [
        "  [A dog.]\n\n- [a car]\n- [a bus]",
        "[A dog.]\t[A cat.]  [A cow.] \n[A hen.]",
        "[<b>Save. Then close</b>]",
        "<p><i>[Save it.] [Close it.]</i></p> [Go.]",
        "",
    ],
)
def test_layout_survives(copier, marked):
    line = marked.replace("[", "").replace("]", "")
    assert pieces_of(copier, line) == marked
    assert copier.translate([line]) == [line]


def test_without_protection_a_line_is_only_stripped_and_split(copier):
    assert pieces_of(copier, " - a\tb. C ", protect=False, split_sentences=False) == "[- a\tb. C]"


def test_the_space_between_sentences_follows_the_translations_script(copier):
    words = {"好。": "Good.", "走。": "Go.", "Good.": "好。", "Go.": "走。"}
    splitting = Splitting(copier.task, copier.decoding(), 1)
    found = splitting.around_decoding(
        lambda texts: [[Translation(words[t], 0)] for t in texts], ["好。走。", "Good. Go."]
    )
    assert [best.text for (best,) in found] == ["Good. Go.", "好。走。"]


def test_an_over_long_thai_line_loses_nothing(copier):
    line = "เด็กน้อยไปโรงเรียน" * 20
    assert copier.translate([line], piece_length=60) == [line]
    assert len(copier.seen) > 1


def test_a_run_learns_its_abbreviations_and_passes_them_on(train, pairs, tmp_path):
    titled = [(f"Bw. {english}", f"Hr. {german}") for english, german in pairs[:10]]
    run = train(train=write_pairs(tmp_path, titled + pairs[10:200], "titled"), steps=1)
    model = seqsmith.load(run)
    assert model.settings.decoding.abbreviations == ["Bw"]
    assert pieces_of(model, "Bw. Cat ran. Go.", piece_length=99) == "[Bw. Cat ran.] [Go.]"
    assert pieces_of(model, "Bw. Cat ran. Go.", piece_length=99, abbreviations=["ran."]) == "[Bw.] [Cat ran. Go.]"
    new = write_pairs(tmp_path, pairs[200:400], "new")
    continued = seqsmith.continue_training(run, train=new, out=tmp_path / "next", steps=1, replay=0, add_tokens=0)
    assert seqsmith.load(continued).settings.decoding.abbreviations == ["Bw"]
