"""Data, Trainer settings and comparisons for the fine-tuning tests."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments, default_data_collator
from transformers.trainer_callback import PrinterCallback

from tests.snippets import page
from tests.tiny import TINY, random_ids

DOCS = page("docs/fine-tuning.md")
FAMILIES = ["phi4flash", "jamba", "nemotron_h-moe", "kimi_linear", "plamo2"]
each_family = pytest.mark.parametrize("name", FAMILIES)
each_model = pytest.mark.parametrize("name", TINY)

QUIET = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "logging_steps": 1, "save_strategy": "no"}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = ["<pad>", "<unk>", "</s>", "system", "user", "assistant", "café", *(f"w{i}" for i in range(89))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)


def samples(count=8, time=10):
    """Rows with unequal numbers of real tokens, so that a mean of means would show."""
    ids = random_ids(count, time)
    mask = (torch.arange(time) < time - torch.arange(count)[:, None] * 3 % 7).long()
    return [{"input_ids": i * m, "attention_mask": m, "labels": i.where(m > 0, -100)} for i, m in zip(ids, mask)]


def batch(count=4):
    return default_data_collator(samples(count))


def trainer(model, folder, kind=Trainer, **changes):
    """SGD by default: Adam would turn the rounding of a zero gradient into a whole step."""
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.05, "optim": "sgd", **QUIET}
    made = kind(model, TrainingArguments(folder, **settings | changes), train_dataset=samples(), eval_dataset=samples())
    made.remove_callback(PrinterCallback)
    return made


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def trained(model, folder, **changes):
    """The weights after training."""
    trainer(model, folder, **changes).train()
    return model.state_dict()


def whole(tensors):
    return {k: (t.full_tensor() if hasattr(t, "full_tensor") else t).detach().clone() for k, t in tensors.items()}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return whole({name: p.grad for name, p in model.named_parameters() if p.requires_grad})


def assert_same(actual, expected, tolerance=3e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=10 * tolerance)
