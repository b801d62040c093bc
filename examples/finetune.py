"""Fine-tunes a checkpoint on chats, and writes a LoRA adapter or, with --full, a whole model.

    python examples/finetune.py CHECKPOINT chats.jsonl OUTPUT
    accelerate launch examples/finetune.py CHECKPOINT chats.jsonl OUTPUT --full

Each line of the data is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.
The model learns each chat's last message. It needs `pip install peft`.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

import hybridlm  # noqa: F401  (registers the five families)

Chat = list[dict[str, str]]
ROLES = ("system", "developer", "user", "assistant", "tool")


def read_chats(path: Path, encoding: str | None) -> dict[int, Chat]:
    """The chats by line number."""
    raw = path.read_bytes()
    try:
        text = raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode ({error}). Name its encoding, as in --encoding cp1252.") from None
    chats = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):  # splitlines would also cut at U+2028 in a string
        if line.strip():
            try:
                chats[number] = parse_chat(line)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not chats:
        raise ValueError(f"{path} holds no chats.")
    return chats


def parse_chat(line: str) -> Chat:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.colno}. Write one whole JSON object on each line.") from None
    chat = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(chat, list) or len(chat) < 2:
        raise ValueError('expected {"messages": [...]} with at least a question and its answer.')
    if not all(isinstance(m, dict) and isinstance(m.get(key), str) for m in chat for key in ("role", "content")):
        raise ValueError('each message needs a "role" and a "content" that are strings.')
    for role in (message["role"] for message in chat):
        if role not in ROLES:  # a chat template may drop such a message without a word
            raise ValueError(f"the role {role!r} is not one of {', '.join(ROLES)}.")
    if chat[-1]["role"] != "assistant":
        raise ValueError('the last message is what the model learns, so its role must be "assistant".')
    return chat


def encode(chats: dict[int, Chat], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[dict[str, list[int]]]:
    samples = []
    for number, chat in chats.items():
        ids = tokenizer.apply_chat_template(chat)["input_ids"][:max_length]
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        # A template may open a new answer in another way than it writes a finished one.
        start = next((i for i, (a, b) in enumerate(zip(ids, prompt)) if a != b), len(prompt))
        if start >= len(ids):
            raise ValueError(f"The answer on line {number} begins after {max_length} tokens. Raise --max-length.")
        samples.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    return samples


def with_lora(model: PreTrainedModel, rank: int) -> PeftModel:
    experts = {
        ".".join(name.split(".")[-2:]) for name, p in model.named_parameters() if re.search(r"experts\.\w+$", name)
    }
    options = {"target_modules": "all-linear", "target_parameters": sorted(experts), "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, **options))


class HybridTrainer(Trainer):
    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        """Trainer itself spares biases, dt_bias among them."""
        return [name for name in super().get_decay_parameter_names(model) if not name.endswith((".A_log", ".D"))]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder or a hub id")
    parser.add_argument("data", type=Path, help="a JSON Lines file of chats")
    parser.add_argument("output")
    parser.add_argument("--full", action="store_true", help="train every weight, not an adapter")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--learning-rate", type=float, help="default: 2e-4, or 1e-5 with --full")
    parser.add_argument("--batch-size", type=int, default=4, help="chats that a device packs into one row")
    parser.add_argument("--accumulate", type=int, default=1, help="batches to a step")
    parser.add_argument("--max-length", type=int, default=4096, help="longer chats are cut to this many tokens")
    parser.add_argument("--encoding", help="of the data, if it is not UTF-8, UTF-16 or UTF-32")
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint in OUTPUT")
    args = parser.parse_args(argv)
    for name in ("rank", "epochs", "learning_rate", "batch_size", "accumulate", "max_length"):
        if getattr(args, name) is not None and not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    return args


def main(argv: list[str] | None = None) -> None:
    args, gpu = parse_arguments(argv), torch.cuda.is_available()
    bf16 = gpu and torch.cuda.is_bf16_supported()
    settings = TrainingArguments(  # before the model, which FSDP loads in one process only
        args.output,
        num_train_epochs=args.epochs,
        learning_rate=args.learning_rate or (1e-5 if args.full else 2e-4),
        weight_decay=0.01,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        ddp_find_unused_parameters=False,
        bf16=bf16,
        use_cpu=not gpu,
        logging_steps=10,
        save_total_limit=1,
        report_to="none",
    )
    try:
        chats = read_chats(args.data, args.encoding)
        tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
        samples = encode(chats, tokenizer, args.max_length)
        # Small updates would be rounded away in bfloat16, so weights that train are float32.
        dtype = torch.bfloat16 if bf16 and not args.full else torch.float32
        model = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=dtype)
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"finetune: {error}")
    model = model if args.full else with_lora(model, args.rank)
    trainer = HybridTrainer(model, settings, DataCollatorWithFlattening(), samples, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=args.resume)
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model()


if __name__ == "__main__":
    main()
