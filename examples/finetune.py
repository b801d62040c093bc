"""Fine-tunes a checkpoint on chats, and writes a LoRA adapter or, with --full, a whole model.

    python examples/finetune.py CHECKPOINT chats.jsonl OUTPUT
    accelerate launch examples/finetune.py CHECKPOINT chats.jsonl OUTPUT --full

Each line of the data is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.
It may also have "tools", and an assistant's message "reasoning_content" and "tool_calls". The model learns every
message of the assistant. It needs `pip install peft pydantic`.
"""

import argparse
import io
import json
import re
import sys
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, Literal

import torch
from jinja2 import TemplateError
from peft import LoraConfig, PeftModel, get_peft_model
from pydantic import AliasChoices, BaseModel, Field, Json, ValidationError, model_validator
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

Sample = dict[str, list[int]]


class Function(BaseModel):
    name: str
    arguments: dict[str, Any] | Json[dict[str, Any]] = {}  # OpenAI's format has a string here


class Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]  # a template may drop another without a word
    content: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[Call] | None = None
    weight: Literal[0, 1] = Field(1, exclude=True)  # 0 for an assistant's message that is only context

    @model_validator(mode="after")
    def complete(self) -> "Message":
        if self.content is None and not self.tool_calls:
            raise ValueError('a message needs "content" or "tool_calls"')
        self.content = self.content or ""
        return self


class Chat(BaseModel):
    messages: list[Message]
    tools: list[dict[str, Any]] | Json[list[dict[str, Any]]] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def answers(self) -> list[int]:
        return [index for index, m in enumerate(self.messages) if m.role == "assistant" and m.weight and index > 0]


def read_chats(path: Path, encoding: str | None) -> dict[int, Chat]:
    """The chats by line number. `datasets` would turn a text such as "2024-01-01" into a date."""
    raw, chats = path.read_bytes(), {}
    try:
        text = raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode ({error}). Name its encoding, as in --encoding cp1252.") from None
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                chats[number] = Chat.model_validate_json(line)
        except ValidationError as error:
            place, cause = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
            raise ValueError(f"{path}, line {number}, {place or 'which must be one JSON object'}: {cause}") from None
    if not chats:
        raise ValueError(f"{path} holds no chats.")
    return chats


def encode(chats: dict[int, Chat], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Sample]:
    samples = []
    for number, chat in chats.items():
        try:
            samples += encode_chat(chat, tokenizer, max_length)
        except (ValueError, TemplateError) as error:
            raise ValueError(f"The chat on line {number}: {error}") from None
    return samples


def encode_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Sample]:
    """Each answer is learned after the tokens that the model would be given for it.

    Most templates drop the reasoning of earlier answers. Where they do, the chat gives several samples.
    """
    if not chat.answers:
        raise ValueError('it has no message of the "assistant" to learn.')
    messages, samples = [message.model_dump(exclude_none=True) for message in chat.messages], []
    render = partial(tokenizer.apply_chat_template, tools=chat.tools or None, **chat.chat_template_kwargs)
    for index in chat.answers:
        answer, text = chat.messages[index], render(messages[: index + 1], tokenize=False)
        for part in (answer.reasoning_content or "", *(call.function.name for call in answer.tool_calls or ())):
            if part.strip() not in text:
                raise ValueError(
                    f"the chat template leaves out the reasoning or the calls of message {index + 1}. Write them into "
                    'its "content", or remove them.'
                )
        ids = render(messages[: index + 1])["input_ids"]
        # A template may open a new answer in another way than it writes a finished one.
        start = len(commonprefix([ids, render(messages[:index], add_generation_prompt=True)["input_ids"]]))
        if start >= max_length:
            raise ValueError(f"message {index + 1} begins after {max_length} tokens. Raise --max-length.")
        continues = samples and ids[: min(len(samples[-1]["input_ids"]), start)] == samples[-1]["input_ids"]
        labels = samples.pop()["labels"] if continues else []
        labels += [-100] * (start - len(labels)) + ids[start:]
        samples.append({"input_ids": ids[:max_length], "labels": labels[:max_length]})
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
