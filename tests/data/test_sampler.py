from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqsmith.data.sampler import Sampler, Stream, shuffled
from seqsmith.data.store import StoreWriter, TokenStore, token_type


def labels(indices):
    return 2 + indices % 9


def updates(streams, batch_tokens, count, seed=1, cursor=None):
    sampler, drawn = Sampler([Stream(*stream) for stream in streams], labels, batch_tokens, seed), []
    for _ in range(count):
        indices, cursor = sampler.draw(cursor or [0] * len(streams))
        drawn.append(indices.tolist())
    return drawn, cursor


def order(positions, size, key):
    return shuffled(positions, np.full(len(positions), size), np.full(len(positions), key, dtype=np.uint64))


@settings(deadline=None)
@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.integers(0, 10**9))
def test_each_epoch_is_a_permutation(size, key, epoch):
    assert sorted(order(epoch * size + np.arange(size), size, key)) == list(range(size))


def test_epochs_are_well_shuffled_and_differ():
    first, second = order(np.arange(20_000), 10_000, key=0).reshape(2, -1)
    for other in (np.arange(10_000), second, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04


def test_updates_fill_their_budget_and_skip_nothing():
    drawn, _ = updates([(500, 1)], 100, 70)
    assert all(90 < labels(np.array(update)).sum() <= 100 for update in drawn)
    stream = [index for update in drawn for index in update]
    assert sorted(stream[:500]) == sorted(stream[500:1000]) == list(range(500))


def test_an_example_over_the_budget_is_an_update_of_its_own():
    assert updates([(1, 1)], 1, 2)[0] == [[0], [0]]


def test_the_cursor_is_all_the_state_there_is():
    streams = [(50, 2), (7, 1)]
    whole, _ = updates(streams, 700, 9)
    first, cursor = updates(streams, 700, 4)
    assert first + updates(streams, 700, 5, cursor=cursor)[0] == whole
    assert updates(streams, 700, 9, seed=6)[0] != whole


def test_weights_are_shares_of_examples_in_every_update():
    drawn, _ = updates([(900, 1), (10, 3)], 1200, 5)
    for update in drawn:
        assert np.mean(np.array(update) >= 900) == pytest.approx(0.75, abs=0.02)
    seen = Counter(index for update in drawn for index in update if index >= 900)
    assert len(seen) == 10
    assert max(seen.values()) - min(seen.values()) <= 1


def test_the_store_gives_back_ids_beyond_16_bits(tmp_path):
    writer = StoreWriter(tmp_path)
    for tokens, lengths in (([70_001, 1, 2], [1, 2]), ([], []), ([3, 4, 5, 6], [3, 1])):
        writer.append(np.array(tokens, token_type(80_000)), np.array(lengths, int))
    store = TokenStore(tmp_path, 80_000, 2)
    taken = [[field.tolist() for field in fields] for fields in store.take(np.array([1, 0]))]
    assert taken == [[[3, 4, 5], [6]], [[70_001], [1, 2]]]
    assert store.last_lengths(np.array([1, 0])).tolist() == [1, 2]
