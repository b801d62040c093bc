"""Trains a tiny model of each family on demo.txt, exports it, and generates from the export in a fresh process.

`python examples/demo.py MODEL` generates from that checkpoint (a hub id or a folder) instead.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import hybridlm  # noqa: F401
from hub_upload.export import export

TEXT = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").strip()
PROMPT = "On Tuesday a red boat"
STEPS, WINDOW = 80, 32
COMMON = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES: dict[str, dict[str, object]] = {
    "phi4flash": {"num_hidden_layers": 8, "sliding_window": 16},
    "jamba": {
        "num_hidden_layers": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 4,
        "mamba_dt_rank": 8,
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M-*-",
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
    },
    "kimi_linear": {
        "num_hidden_layers": 2,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 2,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
        },
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "mla_use_nope": True,
        "num_experts": 4,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
    },
    "plamo2": {
        "num_hidden_layers": 2,
        "hidden_size_per_head": 16,
        "mamba_num_heads": 4,
        "mamba_d_state": 16,
        "attention_window_size": 16,
    },
}
# All that a user of an export writes. The process never imports hybridlm.
GENERATE = """
import sys, torch, transformers
torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
prompt, *folders = sys.argv[1:]
for folder in folders:
    run = transformers.pipeline("text-generation", folder, trust_remote_code=True)
    text = run(prompt, max_new_tokens=28, do_sample=False)[0]["generated_text"]
    print(f"{type(run.model).__name__}: {text}", flush=True)
"""


def train_tokenizer() -> transformers.TokenizersBackend:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<pad>", "<bos>", "<eos>"], show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    markers = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return transformers.TokenizersBackend(tokenizer_object=backend, **markers)


def train(family: str, tokenizer: transformers.TokenizersBackend, folder: Path) -> None:
    transformers.set_seed(0)
    markers = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **markers, **{**COMMON, **FAMILIES[family]})
    # Every sentence also starts a sample, as a prompt would: without the space before it.
    samples = [
        tokenizer.encode(TEXT[start:] + " " + TEXT) for start in range(len(TEXT)) if TEXT.startswith("On", start)
    ]
    whole = tokenizer.encode(TEXT)
    samples = [whole[start:] for start in range(0, len(whole) - WINDOW, 8)] + samples
    data = [{"input_ids": ids[:WINDOW], "labels": ids[:WINDOW]} for ids in samples]
    options = TrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=8,
        learning_rate=6e-3,
        warmup_steps=5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=torch.accelerator.is_available(),
    )
    trainer = Trainer(AutoModelForCausalLM.from_config(config), options, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    print(f"{family}: loss {first:.2f} -> {last:.2f} in {STEPS} steps, {seconds:.0f} s", flush=True)


def main(model: str | None = None) -> None:
    transformers.logging.set_verbosity_error()
    if model:
        run = transformers.pipeline("text-generation", model, device_map="auto")
        print(run("The lighthouse keeper", max_new_tokens=48, do_sample=False)[0]["generated_text"])
        return
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # at this size more threads only wait for each other, and on a busy machine for long
    print(f"The text to learn:\n{TEXT}\n", flush=True)
    tokenizer = train_tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        exports = [Path(scratch, family) for family in FAMILIES]
        for folder in exports:
            train(folder.name, tokenizer, folder.with_suffix(".trained"))
            export(str(folder.with_suffix(".trained")), folder)
        print(f"\nA fresh process loads each export as remote code, and continues {PROMPT!r}:", flush=True)
        subprocess.run([sys.executable, "-W", "ignore", "-c", GENERATE, PROMPT, *exports], check=True, cwd=scratch)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, ValueError) as error:
        sys.exit(f"demo: {error}")
