"""The compiled casts against torch, bit for bit, and the CRC against zlib."""

import zlib
from itertools import permutations

import numpy as np
import pytest
import torch

from ckptcore.errors import OptionError
from ckptcore.native.library import call
from ckptcore.tensors import floats
from ckptcore.tensors.dtypes import BY_NAME

FLOATS = ["float64", "float32", "float16", "bfloat16"]


def numbers_of(name):
    """Every pattern of a short type. Of a wide type: all ties, their neighbours, and noise."""
    dtype = BY_NAME[name]
    if dtype.size <= 2:
        bits = np.arange(256**dtype.size, dtype=dtype.carrier)
        return torch.from_numpy(bits).view(getattr(torch, name))
    ties = np.arange(2**20, dtype=np.uint32) << 12
    noise = np.random.default_rng(0).integers(2**32, size=10**5, dtype=np.uint32)
    single = torch.from_numpy(np.concatenate([ties - 1, ties, ties + 1, noise])).view(torch.float32)
    return single if name == "float32" else single.double() * (1 + 2.0**-24)


def bits_of(tensor):
    return tensor.view(torch.uint8).numpy().view(f"<u{tensor.itemsize}")


def cast(numbers, source, target):
    out = np.empty(len(numbers), BY_NAME[target].carrier)
    floats.cast(bits_of(numbers), BY_NAME[source], BY_NAME[target], out)
    return torch.from_numpy(out).view(getattr(torch, target))


@pytest.mark.parametrize(
    ("source", "target"), [*permutations(FLOATS, 2), ("float8_e4m3fn", "float32")]
)
def test_casts_equal_torchs(source, target):
    numbers = numbers_of(source)
    want = (numbers if target == "float64" else numbers.float()).to(getattr(torch, target))
    overflows = want.isinf() & ~numbers.double().isinf()
    got, want = cast(numbers[~overflows], source, target), want[~overflows]
    assert torch.equal(got.isnan(), want.isnan())
    np.testing.assert_array_equal(bits_of(got[~got.isnan()]), bits_of(want[~want.isnan()]))
    for sign in (1, -1) if overflows.any() else ():
        least = numbers[overflows].abs().min() * sign
        with pytest.raises(OptionError, match=f"overflows {target}"):
            cast(torch.cat([torch.zeros(700, dtype=least.dtype), least[None]]), source, target)


def test_the_crc_of_every_short_length_at_any_alignment():
    data = np.random.default_rng(0).integers(256, size=2**20, dtype=np.uint8)
    for size in (*range(600), 2**20 - 20):
        part = data[size % 19 :][:size]
        assert call("checksum", part) == zlib.crc32(part)


def test_buffers_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        call("cast", np.zeros(8, np.float32), 1, np.zeros(7, np.uint16), 3)
    with pytest.raises(ValueError, match="do not fit"):
        frame, patterns = np.array([2, 4, 8, 0, 0, 4]), np.zeros(10, np.uint8)
        call("write_frames", frame, patterns, np.array([0]), np.zeros(13, np.uint8))
