import numpy as np
import pytest
import torch
import xxhash

from shardkeep.shard_io.write import device_fingerprint, fingerprint

WAYS = {
    "host": lambda tensors: fingerprint.fingerprints([[tensor] for tensor in tensors]),
    "device": fingerprint.on_device,
}


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def of(request, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SLAB_BYTES", 4096)
    monkeypatch.setattr(device_fingerprint, "SLAB_BYTES", 3 * 4096)
    monkeypatch.setattr(fingerprint, "_SMALL_BYTES", 16)
    return request.param


def test_any_changed_byte_shows(of):
    original = torch.randint(256, (601 * 29,), dtype=torch.uint8)
    changed = [original ^ (128 * (torch.arange(601 * 29) == 29 * i)).byte() for i in range(601)]
    assert len(set(of([original, *changed]))) == 602


def test_order_shows(of):
    values = torch.arange(4096)
    assert len(set(of([values, values.flip(0), values.roll(512), values.roll(1)]))) == 4


def test_strides_and_neighbours_do_not_show(of):
    value = torch.randn(137, 111)
    turned = value.T.contiguous().T
    assert of([value]) == of([turned]) == of([torch.ones(3), torch.ones(0), value])[2:]


def test_on_the_host_it_is_xxh3_of_the_logical_bytes():
    value = torch.randn(300, 200, dtype=torch.complex64).conj().T
    expected = xxhash.xxh3_64_intdigest(value.resolve_conj().numpy().tobytes())
    assert fingerprint.fingerprints([[value]]) == [expected]


def test_on_a_device_it_is_xxh3_of_each_rows_weighted_sum():
    words = np.random.default_rng(0).integers(-(2**31), 2**31, 2500, dtype=np.int32)
    keys = device_fingerprint.keys().tolist()
    rows = (zip(words[at : at + 1024].tolist(), keys, strict=False) for at in (0, 1024, 2048))
    sums = [sum(word * key for word, key in row) % 2**64 for row in rows]
    expected = xxhash.xxh3_64_intdigest(np.array(sums, np.uint64).tobytes())
    assert fingerprint.on_device([torch.from_numpy(words)]) == [expected]


def test_flipping_any_pair_of_signs_shows():
    top_bits = [key % 2**33 for key in device_fingerprint.keys().tolist()]
    assert all(key % 2 for key in top_bits)
    assert len({*top_bits, *(2**33 - key for key in top_bits)}) == 2 * len(top_bits)


def test_a_tensor_can_still_be_resized_afterwards():
    value = torch.ones(100_000)
    fingerprint.fingerprints([[value]])
    assert value.resize_(200_000).shape == (200_000,)
