"""Any change to a tensor's bytes changes its checksums, and nothing else does."""

import random

import pytest
import torch

from modeling.ops.checksum import kernels
from modeling.ops.checksum.entry import checksums

from ..tiny import using
from .compare import DEVICE

CHUNK = 2**15


@pytest.fixture(autouse=True, params=["torch", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setattr(kernels, "_CHUNK_BYTES", CHUNK)
    with using(request.param):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint8])
@pytest.mark.parametrize("size", [4, 12, CHUNK, CHUNK + CHUNK // 2 + 4])
def test_one_flipped_bit_anywhere_is_noticed(size, dtype):
    rng, memory = random.Random(size), torch.randint(256, (size + 16,), dtype=torch.uint8, device=DEVICE)
    tensors = [torch.ones(8, device=DEVICE), memory[:size].view(dtype)]
    before = checksums(tensors)
    for place in (0, rng.randrange(size), size - 1):
        memory[place] ^= (bit := 1 << rng.randrange(8))
        assert checksums(tensors) != before
        memory[place] ^= bit
    memory[size:] += 1
    assert checksums(tensors) == before


@pytest.mark.parametrize(
    "change",
    [lambda x: x.neg_(), lambda x: x[:2].copy_(x[:2].flip(0)), lambda x: x.copy_(x.roll(len(x) // 2, 0))],
    ids=["every sign", "two rows swapped", "two chunks swapped"],
)
def test_changes_that_leave_a_plain_sum_as_it_was_are_noticed(change):
    weight = torch.randn(2 * CHUNK // 64, 16, device=DEVICE)
    before = checksums([weight])
    change(weight)
    assert checksums([weight]) != before


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:5], lambda x: x[:3], lambda x: x[::2], lambda x: x.view(4, 4).T, lambda x: x[2]],
    ids=["unaligned", "odd bytes", "strided", "transposed", "scalar"],
)
def test_a_tensor_that_the_kernel_cannot_read_is_summed_too(view):
    memory = torch.randn(16, device=DEVICE).bfloat16()
    tensors = [view(memory), torch.ones(4, device=DEVICE)]
    before = checksums(tensors)
    assert checksums(tensors) == before
    memory[2] += 1
    assert checksums(tensors) != before
