"""Quantised weights on a CPU, where no kernel reads them."""

import gc

import pytest
import torch

from modeling.ops import memory
from modeling.ops.linear import unpacked
from modeling.ops.linear.dequantise import dequantise
from modeling.ops.linear.quantised import quantised_linear

from ..tiny import using
from .test_dequantise import BY_NAME, encoded


@pytest.fixture(autouse=True)
def calls(monkeypatch, spy):
    monkeypatch.setattr(unpacked, "_KEPT", unpacked._Kept())
    with using("torch"):
        yield spy((unpacked, "dequantise"))


def check(weight, dtype=torch.float32):
    x = torch.randn(2, weight.K, dtype=dtype)
    with torch.inference_mode():
        torch.testing.assert_close(quantised_linear(x, weight), x @ dequantise(weight, dtype).T, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", BY_NAME)
def test_a_weight_is_unpacked_once_and_again_after_each_change(name, calls):
    weight = encoded(BY_NAME[name])[0]
    check(weight), check(weight)
    assert len(calls) == 1
    for tensor in (weight.data, *weight.scales):
        tensor.data.view(-1).view(torch.uint8)[0] ^= 1
        check(weight), check(weight)
    check(weight, torch.float64)
    assert len(calls) == 3 + len(weight.scales) and unpacked._KEPT.nbytes == 8 * weight.N * weight.K


def test_the_copy_goes_with_its_weight_and_training_keeps_none():
    weight = encoded(BY_NAME["NVFP4"])[0]
    quantised_linear(torch.randn(2, weight.K), weight)
    assert not unpacked._KEPT.matrices
    check(weight)
    assert unpacked._KEPT.matrices
    del weight
    gc.collect()
    assert not unpacked._KEPT.matrices and not unpacked._KEPT.nbytes


def test_without_memory_nothing_is_kept_and_the_extra_is_named_once(calls, monkeypatch, said, without_numba):
    weight = encoded(BY_NAME["GPTQ"])[0]
    monkeypatch.setattr(unpacked, "free_bytes", lambda device: 7 * weight.N * weight.K)
    check(weight), check(weight)
    assert len(calls) == 2 and said("too little memory") == said("packed: pip install") == 1


@pytest.mark.parametrize("limit", ["1000", "max"])
def test_a_containers_limit_bounds_the_free_memory(limit, tmp_path, monkeypatch):
    for name, text in {"max": limit, "current": "700", "stat": "anon 500\nactive_file 50\ninactive_file 150"}.items():
        (tmp_path / f"memory.{name}").write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    free = memory.free_bytes(torch.device("cpu"))
    assert free > 10**6 if limit == "max" else free == 500
