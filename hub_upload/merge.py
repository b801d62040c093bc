"""Merges a LoRA adapter into its base, one tensor at a time.

PEFT loads the adapter onto a model whose weights take no memory, with every check of an ordinary load. To merge a
module, it is copied with its real weights in their place.
"""

import copy
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from modeling.compat.peft import (
    PEFT_PREFIX,
    Tensors,
    inject_lora,
    is_adapted,
    merged_module,
    set_adapter_tensors,
    stacked_factors,
)
from modeling.families import FAMILIES
from modeling.layers.experts import Experts
from modeling.loading.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from modeling.loading.files import CheckpointError, listed, read_headers
from modeling.loading.spellings import Spellings, cuts
from modeling.loading.tensors import check_tensors

from .checkpoint import Checkpoint, Settings
from .weights import StoredWeights

_TASKS = {"SEQ_CLS": "AutoModelForSequenceClassification", "TOKEN_CLS": "AutoModelForTokenClassification"}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the base too
_NO_SUM = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_qalora")
_OF_THE_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.|$)")


def mergeable_config(folder: Path) -> Settings:
    """Returns the adapter's config, once it is known that we can merge it."""
    settings, path = read_adapter_config(folder), folder / ADAPTER_CONFIG
    unserved = [key for key in _NO_SUM if settings.get(key)]
    unserved += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in _PLAIN_STARTS)
    for key in ["peft_type"] * (settings.get("peft_type") != "LORA") + unserved:
        raise CheckpointError(
            f"{path} has `{key}` {settings.get(key)!r}, but only a LoRA that adds to its base's stored weights is "
            "merged here. Load it with PEFT, and save `model.merge_and_unload()`."
        )
    return settings


class Merge:
    """The `Weights` of a base with an adapter merged in. `checkpoint` describes that model.

    An adapter may also hold whole tensors, as of `modules_to_save` or a resized embedding. They replace the base's.
    """

    def __init__(self, base: Checkpoint, folder: Path) -> None:
        settings, tensors = mergeable_config(folder), _read(folder)
        self._stored = StoredWeights(base, "Pass the model that it was made from as --base.")
        self.checkpoint = base.with_adapter(folder)
        if auto_class := _TASKS.get(str(settings.get("task_type"))):
            self.checkpoint = self.checkpoint.changed(
                architectures=[FAMILIES[base.model_type].models[auto_class].__name__]
            )
        whole = {_WRAPPERS.sub("", key): tensors.pop(key) for key in list(tensors) if not _OF_THE_ADAPTER.search(key)}
        self._replaced = Spellings(self.checkpoint.empty_model(stack_experts=False)).respelled(whole, in_memory=True)
        self.shapes = {**self._stored.shapes, **{name: tuple(x.shape) for name, x in self._replaced.items()}}
        self._follow_sizes()
        self._load(settings, tensors, folder)
        self._untie()
        check_tensors(self.checkpoint.empty_model(), self.shapes, f"{base.folder} with the adapter {folder}")

    def _follow_sizes(self) -> None:
        """An adapter's config says nothing of added tokens or of a classifier's labels."""
        model, config = self.checkpoint.empty_model(), self.checkpoint.config
        embedding = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
        if (rows := self._replaced.get(f"{embedding}.weight")) is not None and len(rows) != config.vocab_size:
            self.checkpoint = self.checkpoint.changed(vocab_size=len(rows))
        if (rows := self._replaced.get("score.weight")) is not None and len(rows) != config.num_labels:
            labels = {f"LABEL_{index}": index for index in range(len(rows))}
            self.checkpoint = self.checkpoint.changed(id2label={str(i): x for x, i in labels.items()}, label2id=labels)

    def _load(self, settings: Settings, tensors: Tensors, folder: Path) -> None:
        trained_head = any(re.search(r"(^|\.)mtp\.", key) for key in tensors)
        checkpoint = self.checkpoint.changed(mtp_loss_coef=1.0) if trained_head else self.checkpoint
        model = checkpoint.empty_model(stack_experts=not any(re.search(r"\.experts\.\d", key) for key in tensors))
        self._tied: dict[str, str] = dict(model.all_tied_weights_keys)  # from the head to the embedding
        _hollow(model)
        try:
            inject_lora(model, {**settings, "modules_to_save": None, "init_lora_weights": True})
            unset = set_adapter_tensors(model, tensors, "default", False)
        except (ValueError, TypeError, RuntimeError, KeyError) as error:  # torch lists every misshapen tensor
            cause = " ".join(str(error).split())[:400]
            raise CheckpointError(
                f"The adapter {folder} does not fit {checkpoint.folder}. If it is for another model, pass that as "
                f"--base. The cause: {cause}"
            ) from error
        self._adapted = {path: m for path, m in model.named_modules() if is_adapted(m) and not _WRAPPERS.search(path)}
        lacking = {key: self._module_of(key) for key in unset if ".lora_" in key}
        # PEFT puts no LoRA inside `modules_to_save`, which it was not told of here.
        if lost := [key for key, path in lacking.items() if f"{path}.weight" not in self._replaced]:
            raise CheckpointError(f"{folder} lacks {listed(lost)}, which its config asks for. Save the adapter again.")
        self._adapted = {path: module for path, module in self._adapted.items() if path not in lacking.values()}

    def _untie(self) -> None:
        """A tied head gets a weight of its own if the adapter makes it differ from the embedding."""
        for head, embedding in self._tied.items():
            if not any(name in self._replaced or self._module_of(name) for name in (head, embedding)):
                return
            self.shapes.setdefault(embedding, self.shapes.get(head, ()))
            self.shapes.pop(head, None)
            if not torch.equal(self[head], self[embedding]):
                self.checkpoint = self.checkpoint.changed(tie_word_embeddings=False)
                self.shapes[head] = tuple(self.checkpoint.empty_model().get_parameter(head).shape)

    def _module_of(self, name: str) -> str | None:
        return next((path for path, _ in cuts(name) if path in self._adapted), None)

    def _unmerged(self, name: str) -> Tensor:
        """A matrix has the base's dtype. A tied pair may be stored under either name."""
        names = [name, *(other for pair in self._tied.items() if name in pair for other in pair)]
        stored = next((self._stored[other] for other in names if other in self._stored.shapes), None)
        if name not in self._replaced:
            assert stored is not None
            return stored
        new = self._replaced[name]
        return new.to(stored.dtype if stored is not None and new.ndim > 1 else new.dtype, copy=True)

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        tensor = self._unmerged(name)
        if path := self._module_of(name):
            tensor = self._merged(path, name.removeprefix(f"{path}."), tensor).to(tensor.dtype)
        if (path or name in self._replaced) and not tensor.isfinite().all():
            raise CheckpointError(f"With the adapter, {name} holds NaN or infinity. Use an earlier checkpoint.")
        if name in self._tied and name in self.shapes:  # PLaMo pads an untied head
            tensor = F.pad(tensor, (0, 0, 0, self.shapes[name][0] - len(tensor)))
        return tensor.contiguous()

    def _merged(self, path: str, name: str, tensor: Tensor) -> Tensor:
        """Returns the adapted module's tensor `name` in float32, so that the sum is rounded once."""
        inner, factors = stacked_factors(module := self._adapted[path])
        if isinstance(inner, Experts):  # a whole stack may be larger than many shards
            stack, (expert, rows) = next((stack, where) for own, stack, where in inner.slices() if own == name)
            if stack not in factors:
                return tensor
            left, right, scale = factors[stack]
            return torch.addmm(tensor.float(), left[expert, rows], right[expert], alpha=scale)
        real = {}
        for key, hollow in (*module.named_parameters(), *module.named_buffers()):
            if not _OF_THE_ADAPTER.search(key := f".{key}"):
                own = _WRAPPERS.sub("", key)[1:].removeprefix("tied_adapter.")
                weight = tensor if own == name else self._unmerged(f"{path}.{own}")
                real[id(hollow)] = nn.Parameter(weight.float(), requires_grad=False)
        return merged_module(copy.deepcopy(module, real)).state_dict()[name]


def _read(folder: Path) -> Tensors:
    if not (folder / ADAPTER_WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise CheckpointError(f"{folder} has no {ADAPTER_WEIGHTS}. Load its .bin file with PEFT and save again.")
    read_headers([folder / ADAPTER_WEIGHTS])
    return {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in load_file(folder / ADAPTER_WEIGHTS).items()}


def _hollow(model: nn.Module) -> None:
    """Turns each meta tensor into one repeated zero on the CPU. PEFT would move an adapter to the meta device."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            zeros = torch.zeros(()).expand(tensor.shape)
            setattr(module, name, made.setdefault(tensor, nn.Parameter(zeros) if tensor.requires_grad else zeros))
