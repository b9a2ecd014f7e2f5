import re

import numpy as np
import pytest
from helpers import final_tensors, same_tensors, write_pairs

import seqsmith
from seqsmith.data.transforms.slots import Slots
from seqsmith.text.slots import CLOSERS, HINT, OPENERS, SLOTS
from seqsmith.utils import UserError


def augmented(dataset):
    stored = dataset.store.take(np.arange(len(dataset.store)))
    changed = Slots(dataset.task, 1024, dataset.sample).augment(stored, np.random.default_rng(0))
    return [tuple(dataset.vocab.decode(dataset.task.sides(fields))) for fields in changed]


def test_slots_are_planted_at_words_that_translate_each_other(prepare, pairs, tmp_path):
    examples = augmented(prepare(write_pairs(tmp_path, pairs)))
    planted = [pair for pair in examples if set(pair[0]) & set(SLOTS)]
    assert 0.1 < len(planted) / len(examples) < 0.3 and sum(map(set(pairs).__contains__, examples)) > 0.7 * len(
        examples
    )
    enclosed = []
    for source, target in planted:
        assert sorted(re.findall("[\1-\x1b]", source)) == sorted(re.findall("[\1-\x1b]", target)) and HINT not in target
        for slots in map("(.*)".join, zip(OPENERS, CLOSERS, strict=True)):
            if (words := re.search(slots, source)) and words[1] in (" cat", " cow", " house"):
                enclosed.append((words[1].strip(), re.search(slots, target)[1].strip()))
    assert set(enclosed) and set(enclosed) <= {("cat", "Katze"), ("cow", "Kuh"), ("house", "Haus")}


def test_a_corpus_teaches_its_own_markup_both_as_slots_and_as_text(prepare, pairs, tmp_path):
    marked = [(f"<b>{source}</b> %s", f"%s <b>{target}</b>") for source, target in pairs[:200]]
    examples = augmented(prepare(write_pairs(tmp_path, marked)))
    swapped = [(source, target) for source, target in examples if "<b>" not in source]
    assert 20 < len(swapped) < 80 and set(examples) - set(swapped) <= set(marked)
    assert all((source[-1], source[0], source[-3]) == (target[0], target[1], target[-1]) for source, target in swapped)


def test_one_switch_turns_slots_and_protection_off(train):
    plain, off = train("plain", slots=False), train("off", **{"decoding.protect": False})
    assert same_tensors(final_tensors(plain), final_tensors(off))
    assert not same_tensors(final_tensors(plain), final_tensors(train()))
    assert not seqsmith.load(off).settings.validation.protect and seqsmith.load(plain).settings.validation.protect
    with pytest.raises(UserError, match="--slots"):
        train("plain", slots=True, steps=8)


def test_a_model_that_is_to_rewrite_numbers_is_not_protected(train, tmp_path):
    digits = [(" ".join(str(number)), " ".join(reversed(str(number)))) for number in range(1203, 9000, 97)]
    settings = seqsmith.load(train(train=write_pairs(tmp_path, digits, "digits"))).settings
    assert not (settings.decoding.protect or settings.slots)
