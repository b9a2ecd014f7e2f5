from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqsmith.data.sampler import Sampler, shuffled
from seqsmith.data.store import StoreWriter, TokenStore


def store(stem, identities, vocab_size=1000):
    """The source is the example's identity, and the target has 1 to 9 tokens."""
    StoreWriter(stem, vocab_size).append([([identity], [0] * (1 + identity % 9)) for identity in identities])
    return TokenStore(stem, vocab_size, 2)


def updates(sampler, cursor, count):
    drawn = []
    for _ in range(count):
        examples, cursor = sampler.draw(cursor)
        drawn.append([int(source[0]) for source, _ in examples])
    return drawn, cursor


@settings(deadline=None)
@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.integers(0, 10**9))
def test_each_epoch_is_a_permutation(size, key, epoch):
    assert sorted(shuffled(epoch * size + np.arange(size), size, key)) == list(range(size))


def test_epochs_are_well_shuffled_and_differ():
    first, second = shuffled(np.arange(20_000), 10_000, key=0).reshape(2, -1)
    for other in (np.arange(10_000), second, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04


def test_updates_fill_their_budget_and_skip_nothing(tmp_path):
    drawn, _ = updates(Sampler([store(tmp_path / "a", range(500))], [1], 100, seed=1), [0], 70)
    assert all(90 < sum(2 + identity % 9 for identity in update) <= 100 for update in drawn)
    stream = [identity for update in drawn for identity in update]
    assert sorted(stream[:500]) == sorted(stream[500:1000]) == list(range(500))


def test_an_example_over_the_budget_is_an_update_of_its_own(tmp_path):
    assert updates(Sampler([store(tmp_path / "a", [70_001], 80_000)], [1], 2, seed=1), [0], 2)[0] == [[70_001]] * 2


def test_the_cursor_is_all_the_state_there_is(tmp_path):
    stores = [store(tmp_path / "a", range(50)), store(tmp_path / "b", range(50, 57))]
    whole, _ = updates(Sampler(stores, [2, 1], 700, seed=5), [0, 0], 9)
    first, cursor = updates(Sampler(stores, [2, 1], 700, seed=5), [0, 0], 4)
    assert first + updates(Sampler(stores, [2, 1], 700, seed=5), cursor, 5)[0] == whole
    assert updates(Sampler(stores, [2, 1], 700, seed=6), [0, 0], 9)[0] != whole


def test_weights_are_shares_of_examples_in_every_update(tmp_path):
    stores = [store(tmp_path / "a", range(900)), store(tmp_path / "b", range(900, 910))]
    drawn, _ = updates(Sampler(stores, [1, 3], 1200, seed=1), [0, 0], 5)
    for update in drawn:
        assert np.mean(np.array(update) >= 900) == pytest.approx(0.75, abs=0.02)
    seen = Counter(identity for update in drawn for identity in update if identity >= 900)
    assert max(seen.values()) - min(seen.values()) <= 1
