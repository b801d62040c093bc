"""Each family at a published width, in bfloat16: through pipeline and Trainer, quantised, and on the packages."""

import importlib
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BitsAndBytesConfig, PreTrainedTokenizerFast, Trainer, TrainingArguments, pipeline

from benchmarks.models import build

from ..loading.checkpoints import load
from ..tiny import random_ids, tiny_model, using
from ..tuning.helpers import logged

pytestmark = pytest.mark.gpu
CONV, FLASH = "causal_conv1d.causal_conv1d_fn", "flash_attn.flash_attn_func"
SCAN = "mamba_ssm.ops.selective_scan_interface.selective_scan_fn"
SSD = "mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined"
PACKAGE_CALLS = {
    "Jamba-Reasoning-3B:8": (CONV, SCAN, FLASH),
    "Phi-4-mini-flash:8": (CONV, SCAN, FLASH),
    "Nemotron-3-Nano-30B-A3B:7": (CONV, SSD, FLASH),
    "Kimi-Linear-48B-A3B:4": (CONV, "fla.ops.kda.chunk_kda", FLASH),
    "plamo-2-8b:4": (CONV, SSD, FLASH),
}


def assert_learns(model, folder, **changes):
    ids = torch.randint(1000, 60000, (640,))
    options = TrainingArguments(
        folder, max_steps=6, per_device_train_batch_size=1, bf16=True, logging_steps=1, save_strategy="no",
        report_to=[], disable_tqdm=True, **changes,
    )  # fmt: skip
    trainer = Trainer(model, options, train_dataset=[{"input_ids": ids, "labels": ids}] * 6)
    trainer.train()
    losses = logged(trainer)
    assert losses[-1] < losses[0] - 1, losses


@pytest.mark.parametrize("name", PACKAGE_CALLS)
def test_pipeline_and_trainer(name, tmp_path):
    model = build(name, "cuda")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(model.config.vocab_size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    generator = pipeline("text-generation", model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=words))
    text = generator("w5 w6 w7", max_new_tokens=8, do_sample=False)[0]["generated_text"]
    assert text.startswith("w5 w6 w7") and text.count("w") == 11
    assert_learns(model, tmp_path, learning_rate=1e-4, optim="adafactor")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ["Jamba-Reasoning-3B:8", "Nemotron-3-Nano-30B-A3B:2"])
def test_bitsandbytes_decodes_as_it_reads_and_trains_adapters(name, bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    build(name, "cuda").save_pretrained(tmp_path)
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_compute_dtype=torch.bfloat16)
    model, ids = load(tmp_path, quantization_config=settings), torch.randint(1000, 60000, (1, 20)).cuda()
    out = model.generate(ids, max_new_tokens=8, do_sample=False, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        whole = model(out.sequences[:, :-1]).logits[0, -8:].float()
    assert ((torch.cat(out.logits) - whole).norm(dim=-1) / whole.norm(dim=-1)).median() < 0.1

    lora = LoraConfig(r=16, lora_alpha=32, target_modules=["in_proj", "up_proj", "down_proj"])
    adapted = get_peft_model(prepare_model_for_kbit_training(model), lora)
    assert_learns(adapted, tmp_path, learning_rate=1e-3)


@pytest.mark.parametrize("name", PACKAGE_CALLS)
def test_the_packages_are_called_and_agree_with_the_torch_back_end(name, request):
    spies = []
    for path in PACKAGE_CALLS[name]:
        module, _, function = path.rpartition(".")
        pytest.importorskip(module)
        patch = mock.patch(path, wraps=getattr(importlib.import_module(module), function))
        spies.append(patch.start())
        request.addfinalizer(patch.stop)
    model, ids = build(name, "cuda", attn_implementation="flash_attention_2"), torch.randint(1000, 60000, (2, 300))

    table = model.requires_grad_(False).get_input_embeddings().weight.requires_grad_()

    def logits_and_gradient(backend):
        with using(backend):
            out = model(ids.cuda(), labels=ids.cuda(), use_cache=False)
            return out.logits.detach().float(), torch.autograd.grad(out.loss, table)[0][ids[:, :-1]].float()

    def error(got, exact):
        return ((got - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()

    plain = logits_and_gradient("torch")
    assert not any(spy.called for spy in spies)
    fast = logits_and_gradient("package")
    assert [spy.called for spy in spies] == [True] * len(spies)
    ours = logits_and_gradient("triton")
    model.float()
    # bfloat16 flips expert choices on every back end, so the measure is how far plain torch lands from float32.
    for exact, rounded, *others in zip(logits_and_gradient("torch"), plain, fast, ours):
        errors = [error(x, exact) for x in (rounded, *others)]
        assert max(errors[1:]) < 1.5 * errors[0] < 0.4, errors


def test_a_head_size_that_flash_attn_was_not_built_for_goes_to_torch():
    pytest.importorskip("flash_attn")
    model, ids = tiny_model("kimi_linear").to("cuda", torch.float16), random_ids(2, 20).cuda()
    want = model(ids).logits
    model.set_attn_implementation("flash_attention_2")
    torch.testing.assert_close(model(ids).logits, want, atol=0.05, rtol=0)
