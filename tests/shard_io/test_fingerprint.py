import numpy as np
import pytest
import torch
import xxhash

from shardkeep.shard_io import fingerprint

WAYS = {
    "host": lambda tensors: fingerprint.fingerprints([[tensor] for tensor in tensors]),
    "device": fingerprint.on_device,
}


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def of(request, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SLAB_BYTES", 256)
    monkeypatch.setattr(fingerprint, "_SMALL_BYTES", 16)
    return request.param


def test_any_changed_byte_shows(of):
    original = torch.randint(256, (601,), dtype=torch.uint8)
    changed = [original ^ (128 * (torch.arange(601) == i)).byte() for i in range(601)]
    assert len(set(of([original, *changed]))) == 602


def test_order_shows(of):
    values = torch.arange(128)
    assert len(set(of([values, values.flip(0), values.roll(32), values.roll(1)]))) == 4


def test_strides_and_neighbours_do_not_show(of):
    value = torch.randn(37, 11)
    turned = value.T.contiguous().T
    assert of([value]) == of([turned]) == of([torch.ones(3), torch.ones(0), value])[2:]


def test_on_the_host_it_is_xxh3_of_the_logical_bytes():
    value = torch.randn(300, 200, dtype=torch.complex64).conj().T
    expected = xxhash.xxh3_64_intdigest(value.resolve_conj().numpy().tobytes())
    assert fingerprint.fingerprints([[value]]) == [expected]


def test_on_a_device_it_is_the_sum_of_splitmix64():
    words = np.random.default_rng(0).integers(0, 2**64, 100, dtype=np.uint64)
    total = 0
    for position, word in enumerate(words.tolist(), 1):
        x = (word + position * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        total += x ^ x >> 31
    assert fingerprint.on_device([torch.from_numpy(words.view(np.int64))]) == [total % 2**64]


def test_a_tensor_can_still_be_resized_afterwards():
    value = torch.ones(100_000)
    fingerprint.fingerprints([[value]])
    assert value.resize_(200_000).shape == (200_000,)
