"""bitsandbytes in 8 and 4 bits, and QLoRA, on the GPU where there is one."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import BitsAndBytesConfig

from hub_upload.verify import verify

from ..ops.compare import DEVICE
from ..tiny import TINY, WITH_EXPERTS, random_ids, tiny_model
from .checkpoints import as_bytes, assert_same, edit_config, load, modules_of, read, settings_of, write

SETTINGS = {
    4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    8: {"load_in_8bit": True},
}


@pytest.fixture(autouse=True)
def as_with_avx512_bf16(monkeypatch):
    """On such a CPU, a 4-bit layer that is left to itself repacks its weight at its first use."""
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)


def in_bits(folder, bits, device=DEVICE, **changes):
    return load(folder, quantization_config=BitsAndBytesConfig(**SETTINGS[bits] | changes), device_map=device)


def quantised_layers(model):
    return {name: m for name, m in modules_of(model) if isinstance(m, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt))}


def dequantised(model, name):
    """A plain model, with stacked experts, of the weights that `model` stands for."""
    weights = {
        f"{path}.weight": bnb.functional.dequantize_4bit(m.weight.data, m.weight.quant_state)
        if isinstance(m, bnb.nn.Linear4bit)
        else m.weight.data * m.weight.SCB[:, None] / 127
        for path, m in quantised_layers(model).items()
    }
    plain = tiny_model(name)
    assert not plain.load_state_dict(weights, strict=False).unexpected_keys
    return plain


@pytest.mark.parametrize("bits", SETTINGS)
@pytest.mark.parametrize("name", TINY)
def test_runs_as_dequantised_and_reloads(tmp_path, name, bits):
    tiny_model(name).save_pretrained(tmp_path / "plain")
    model = in_bits(tmp_path / "plain", bits)
    plain, layers = dequantised(model, name), quantised_layers(model)
    assert any(".experts.3." in path for path in layers) == (name in WITH_EXPERTS)
    assert not any(path.endswith(("dt_proj", "lm_head")) for path in layers)
    model.save_pretrained(tmp_path / "saved")
    verify(tmp_path / "saved", headers_only=True)
    again = load(tmp_path / "saved", device_map=DEVICE)
    assert quantised_layers(again).keys() == layers.keys()
    again.save_pretrained(tmp_path / "again")
    assert as_bytes(read(tmp_path / "again")) == as_bytes(read(tmp_path / "saved"))
    assert_same(again, model, 1e-6)
    if bits == 8:
        for layer in layers.values():  # every activation then counts as an outlier, and is not rounded to 8 bits
            layer.state.threshold = 1e-6
    assert_same(model, plain, 1e-4 if bits == 4 else 3e-2)


@pytest.mark.parametrize(
    ("name", "bits"), [("jamba", 8), *(pytest.param(name, 4, marks=pytest.mark.once) for name in TINY)]
)
def test_qlora(tmp_path, name, bits):
    tiny_model(name).save_pretrained(tmp_path / "plain")
    base, ids = prepare_model_for_kbit_training(in_bits(tmp_path / "plain", bits)), random_ids(4, 16).to(DEVICE)
    targets = {path.rpartition(".")[2] for path in quantised_layers(base)}
    model = get_peft_model(base, LoraConfig(target_modules=sorted(targets), lora_alpha=16)).train()
    adapters = {path: p for path, p in model.named_parameters() if p.requires_grad}
    assert any(".experts.3." in path for path in adapters) == (name in WITH_EXPERTS)
    optimiser, losses = torch.optim.Adam(adapters.values(), 3e-3), []
    for _ in range(2):
        optimiser.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[1] < losses[0]
    assert not [path for path, p in adapters.items() if p.grad is None or not (p.grad.any() or ".experts." in path)]
    assert any(p.grad.any() for path, p in adapters.items() if ".experts." in path) == (name in WITH_EXPERTS)

    model.eval().save_pretrained(tmp_path / "adapter")
    expected = model(ids).logits
    again = PeftModel.from_pretrained(in_bits(tmp_path / "plain", bits), tmp_path / "adapter")
    torch.testing.assert_close(again(ids).logits, expected)
    if bits == 4 and name in WITH_EXPERTS:
        attached = in_bits(tmp_path / "plain", bits)
        dequantised(attached, name).save_pretrained(tmp_path / "full")
        attached.load_adapter(tmp_path / "adapter")
        torch.testing.assert_close(attached(ids).logits, expected)
        ids, expected = ids.cpu(), expected.cpu()
        for stack_experts in (True, False):
            full = PeftModel.from_pretrained(load(tmp_path / "full", stack_experts=stack_experts), tmp_path / "adapter")
            full.merge_and_unload().save_pretrained(tmp_path / "merged")
            torch.testing.assert_close(load(tmp_path / "merged")(ids).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("nested", [False, True])
def test_inference_on_a_cpu_leaves_the_weights_fit_to_save_train_and_merge(tmp_path, nested):
    """These widths are among those that bitsandbytes can repack."""
    tiny_model("phi4flash", intermediate_size=64).save_pretrained(tmp_path)
    skipped = ["x_proj", "dt_proj"]
    model = in_bits(tmp_path, 4, "cpu", bnb_4bit_use_double_quant=nested, llm_int8_skip_modules=skipped)
    before, ids = copy.deepcopy(model.state_dict()), random_ids(2, 9)
    with torch.no_grad():
        logits = model(ids).logits
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(copy.deepcopy(model).dequantize()(ids).logits, logits, atol=1e-4, rtol=0)
    adapted = get_peft_model(model, LoraConfig(target_modules=["in_proj"])).train()
    adapted(ids, labels=ids).loss.backward()
    assert all(p.grad.any() for name, p in adapted.named_parameters() if "lora_B" in name)
    merged = adapted.merge_and_unload().eval()  # the adapter is still zero, and the merge quantises again
    assert (merged(ids).logits - logits).abs().max() < (0.3 if nested else 1e-3)


def test_the_cpu_kernel_is_never_given_rows_that_end_inside_a_block(tmp_path, monkeypatch):
    """Its AVX-512 form would take the wrong scales for them. The tiny widths are 32 and 48, and a block is 64."""
    name, shapes = "cdequantize_blockwise_cpu_nf4_fp32", []
    kernel = getattr(bnb.cextension.lib._lib, name)

    def recorded(*arguments):
        shapes.append([size.value for size in arguments[-3:]])
        kernel(*arguments)

    monkeypatch.setattr(bnb.cextension.lib, name, recorded)
    tiny_model("nemotron_h").save_pretrained(tmp_path)
    model = in_bits(tmp_path, 4, "cpu")
    model(random_ids(1, 3))
    assert {rows == 1 for block, rows, columns in shapes} == {True, False}
    assert all(rows == 1 or columns % block == 0 for block, rows, columns in shapes)
    up, path = model.backbone.layers[1].mixer.up_proj, "backbone.layers.1.mixer.up_proj.weight"
    assert (up(torch.eye(32)).T - read(tmp_path)[path]).abs().max() < 0.1


@pytest.mark.parametrize("bits", SETTINGS)
def test_a_users_skip_list_keeps_a_tied_head(tmp_path, bits):
    tiny_model("jamba", tie_word_embeddings=True).save_pretrained(tmp_path)
    skipped = ["in_proj"]
    model, ids = in_bits(tmp_path, bits, llm_int8_skip_modules=skipped), random_ids(2, 9).to(DEVICE)
    assert model.lm_head.weight is model.get_input_embeddings().weight and skipped == ["in_proj"]
    assert {path.rpartition(".")[2] for path in quantised_layers(model)} & {"in_proj", "dt_proj"} == {"dt_proj"}
    model.save_pretrained(tmp_path / "saved")
    settings = settings_of(tmp_path / "saved")
    assert settings["llm_int8_skip_modules"] == ["in_proj", "lm_head"]
    edit_config(tmp_path / "saved", quantization_config=settings | {"llm_int8_skip_modules": skipped})
    torch.testing.assert_close(load(tmp_path / "saved", device_map=DEVICE)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_four_bits_take_about_a_quarter(tmp_path, name):
    wide = {"intermediate_size": 2048} if name == "jamba" else {"moe_intermediate_size": 8192}
    plain = tiny_model(name, **wide).to(torch.bfloat16)
    plain.save_pretrained(tmp_path)
    held = sum(t.nbytes for t in in_bits(tmp_path, 4).state_dict().values())  # with all the scales
    assert held < 0.35 * sum(t.nbytes for t in plain.state_dict().values())


def test_the_tensors_decide_where_the_config_disagrees(tmp_path):
    tiny_model("jamba").save_pretrained(tmp_path)
    plain = read(tmp_path)
    in_bits(tmp_path, 8).save_pretrained(tmp_path / "saved")
    saved, router, up = (
        read(tmp_path / "saved"),
        *(f"model.layers.{x}" for x in ("0.feed_forward.router", "1.feed_forward.up_proj")),
    )
    write(
        tmp_path / "saved",
        {**saved, f"{router}.weight": torch.ones(4, 32, dtype=torch.int8), f"{router}.SCB": torch.ones(4)},
    )
    with pytest.raises(ValueError, match="router is quantised, but is not among"):
        load(tmp_path / "saved")
    write(
        tmp_path / "saved", {**{k: t for k, t in saved.items() if up not in k}, f"{up}.weight": plain[f"{up}.weight"]}
    )
    assert torch.equal(load(tmp_path / "saved").get_submodule(up).weight.cpu(), plain[f"{up}.weight"])


def test_a_checkpoint_with_stacked_experts_is_quantised_like_any_other(tmp_path):
    tiny_model("jamba").save_pretrained(tmp_path / "stacked", save_original_format=False)
    tiny_model("jamba").save_pretrained(tmp_path / "plain")
    torch.testing.assert_close(*(in_bits(tmp_path / name, 4).state_dict() for name in ("stacked", "plain")))
