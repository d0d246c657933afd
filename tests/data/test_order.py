"""The shuffle is a permutation, looks random, and never changes."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from shardkeep import ElasticDataLoader


def epoch_of(length, seed=0, epoch=0):
    loader = ElasticDataLoader(range(length), global_batch_size=4096, shuffle=True, seed=seed)
    loader.set_epoch(epoch)
    return [index for batch in loader for index in batch.tolist()]


def test_an_epoch_of_any_length_is_a_permutation():
    for length in [*range(1, 40), 1023, 1024, 1025, 9973]:
        assert sorted(epoch_of(length, seed=length)) == list(range(length))


def test_the_order_that_stored_positions_refer_to_stays():
    assert epoch_of(10, seed=7, epoch=3) == [4, 0, 5, 6, 2, 3, 1, 8, 7, 9]


def test_the_orders_of_a_few_samples_are_equally_likely():
    counts = Counter(tuple(epoch_of(3, epoch=epoch)) for epoch in range(600))
    chi_square = sum((counts[it] - 100) ** 2 / 100 for it in itertools.permutations(range(3)))
    assert chi_square < 20.5  # The 0.999 quantile, with five degrees of freedom.


def test_neither_place_nor_neighbour_nor_another_epoch_or_seed_predicts_an_index():
    length = 40_000
    order = np.array(epoch_of(length))
    others = np.arange(length), np.roll(order, 1), np.roll(order, 200)
    for other in (*others, epoch_of(length, epoch=1), epoch_of(length, seed=1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 4 / length**0.5


@pytest.mark.parametrize("length", [10**9, 2**62])
def test_a_huge_dataset_resumes_near_its_end_in_little_memory(length):
    tracemalloc.start()
    try:
        loader = ElasticDataLoader(range(length), global_batch_size=512, shuffle=True)
        loader.load_state_dict(loader.state_dict() | {"offset": length - 600})
        batches = [batch.tolist() for batch in loader]
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert list(map(len, batches)) == [512, 88] and len({*batches[0], *batches[1]}) == 600
    assert min(batches[0]) < length / 20 and length * 0.95 < max(batches[0]) < length
