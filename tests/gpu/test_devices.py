"""Models split between the GPU and the CPU, and quantised weights on the GPU."""

import pytest
import torch
from accelerate import dispatch_model
from transformers import BitsAndBytesConfig

from modeling.core.cache import CACHE_KEY

from ..loading.checkpoints import QUANTISED, SCHEMES, assert_same, compressed, load, placed
from ..tiny import TINY, random_ids, tiny_model

pytestmark = pytest.mark.gpu
TOLERANCE = 5e-3  # some kernel packages round float32 products to 10 bits


@pytest.mark.parametrize("name", TINY)
def test_offloaded_layers_run_on_the_gpu(tmp_path, name):
    whole = tiny_model(name)
    whole.save_pretrained(tmp_path)
    size = whole.get_memory_footprint()
    automatic = load(tmp_path, device_map="auto", max_memory={0: int(0.8 * size), "cpu": 2 * size})
    assert set(automatic.hf_device_map.values()) == {0, "cpu"}
    assert_same(automatic, whole, TOLERANCE)
    device_map = placed(whole, 0, "cpu")
    device_map[list(device_map)[2]] = "disk"
    assert_same(load(tmp_path, device_map=device_map, offload_folder=tmp_path / "disk"), whole, TOLERANCE)


@pytest.mark.parametrize("name", TINY)
def test_layers_run_on_two_devices(name):
    """With the CPU as its main device, accelerate runs each layer where it lies, as it does on several GPUs."""
    whole = tiny_model(name)
    model = dispatch_model(
        tiny_model(name), placed(whole, 0, "cpu"), main_device="cpu", skip_keys=["cache", "past_key_values"]
    )
    devices = [next(layer.parameters()).device for layer in model.base_model.blocks]
    assert {device.type for device in devices} == {"cuda", "cpu"}
    assert_same(model, whole, TOLERANCE)
    assert_same(model, whole, TOLERANCE, num_beams=2)
    ids = random_ids(2, 9)
    with torch.no_grad():
        cache = model.generate(ids.cuda(), max_new_tokens=2, return_dict_in_generate=True)[CACHE_KEY]
    pool = cache._rows.pool
    assert pool._tensors and all(tensor.device == devices[layer] for (layer, _), tensor in pool._tensors.items())

    packed = {"position_ids": torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4]).expand(2, -1), "labels": ids}
    for one in (model, whole):
        one.train()(ids, **packed).loss.backward()
    for split, expected in zip(model.parameters(), whole.parameters()):
        torch.testing.assert_close(split.grad, expected.grad, atol=TOLERANCE, rtol=0.02, check_device=False)


@pytest.mark.parametrize("name", QUANTISED)
def test_packed_formats(tmp_path, name):
    plain = QUANTISED[name](tmp_path)
    model = load(tmp_path, device_map="cuda")
    assert any(p.is_cuda and (p.itemsize == 1 or p.dtype == torch.int32) for p in model.parameters())
    assert_same(model, plain, TOLERANCE)
    assert_same(load(tmp_path, device_map=placed(plain, 0, "cpu")), plain, TOLERANCE)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["jamba", "nemotron_h"])
def test_compressed_tensors(tmp_path, name, scheme):
    pytest.importorskip("compressed_tensors")
    plain = compressed(tmp_path, name, scheme)
    assert_same(load(tmp_path, device_map="cuda"), plain, TOLERANCE)


@pytest.mark.parametrize("name", ["jamba", "nemotron_h"])
def test_four_bits(tmp_path, name):
    pytest.importorskip("bitsandbytes")
    tiny_model(name, hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    model, plain = (load(tmp_path, quantization_config=BitsAndBytesConfig(load_in_4bit=True)) for _ in range(2))
    assert_same(model, plain.dequantize(), TOLERANCE)


def test_loading_and_saving_peak_near_the_weights(tmp_path):
    tiny_model("jamba", intermediate_size=4096, num_experts=16).save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = load(tmp_path, device_map="cuda")
    model.save_pretrained(tmp_path / "saved")
    assert torch.cuda.max_memory_allocated() - before <= 1.2 * model.get_memory_footprint()
