"""Loads a model, and keeps its engine running for the server or the terminal chat."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file

from ..core.block_drafter import BlockDrafter
from ..families import FAMILIES
from ..loading.adapter_folder import base_of_adapter, is_adapter
from ..loading.files import read_text
from .adapters import load_adapter, load_adapters
from .service import Service

DRAFTERS = ("lookup", "mtp")  # any other is a model
_LOOKUP_DRAFTS = 7
UNBOUNDED = 2**31  # the server bounds its queue itself, before it reads a request


@dataclass(frozen=True)
class Options:
    """The command line's options, under their names."""

    model: str
    base: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    state_dtype: str | None = None
    kv_cache_dtype: str | None = None
    fp8_activations: bool = True
    drafter: str | None = None
    chat_template: Path | None = None
    served_model_name: str | None = None
    max_model_len: int | None = None
    max_requests_per_batch: int | None = None
    max_batch_tokens: int | None = None
    max_memory_percent: float | None = None
    adapters: Sequence[tuple[str, str]] = ()
    tp_size: int | None = None
    ep_size: int | None = None
    pp_size: int | None = None

    @property
    def name(self) -> str:
        return self.served_model_name or self.model


class Source(NamedTuple):
    """base: a checkpoint's folder or hub id, or a GGUF file. adapter: the folder of one that goes on top of it."""

    base: str
    revision: str | None = None
    adapter: Path | None = None


def load(options: Options) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    source, tokenizer = prepare(options)
    widths = {name: getattr(options, name) for name in ("state_dtype", "kv_cache_dtype", "fp8_activations")}
    model = _load_model(source.base, options.dtype, revision=source.revision, **widths, **_placement(options))
    if source.adapter is not None:
        load_adapter(model, str(source.adapter))
    return model, tokenizer


def _placement(options: Options) -> dict[str, object]:
    """Experts are divided among the processes of tensor parallelism, which without --tp-size divides nothing else."""
    if not (options.tp_size or options.ep_size or options.pp_size):
        return {"device_map": options.device}
    sizes: dict[str, object] = {"tp_size": options.tp_size or options.ep_size or 1, "pp_size": options.pp_size or 1}
    if options.ep_size:
        sizes.update(ep_size=options.ep_size, tp_plan=None if options.tp_size else {})
    return {"distributed_config": sizes}


def prepare(options: Options) -> tuple[Source, PreTrainedTokenizerBase]:
    """Whatever is quick to check is checked here, before the weights load."""
    if options.dtype not in ("auto", "float32", "bfloat16", "float16"):
        raise ValueError(f"--dtype is {options.dtype}. Choose auto, float32, bfloat16 or float16.")
    template = options.chat_template and read_text(options.chat_template).replace("\r\n", "\n")
    base, revision, adapter = source = _source(options)
    if adapter is not None and (adapter / "tokenizer_config.json").exists():
        base, revision = str(adapter), None
    tokenizer = AutoTokenizer.from_pretrained(**_place(base), revision=revision)
    if template is not None:
        tokenizer.chat_template = template
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except Exception as error:  # a template is a program, which may raise anything
            raise ValueError(f"--chat-template {options.chat_template} does not render: {error}") from None
    return source, tokenizer


def _source(options: Options) -> Source:
    """transformers itself loads a folder that holds both a model and an adapter."""
    name, folder = options.model, Path(options.model)
    if not folder.exists() and find_adapter_config_file(name) is not None:
        folder = Path(snapshot_download(name))
    if not is_adapter(folder, options.base):
        return _checked(Source(name))
    if options.tp_size or options.ep_size or options.pp_size:
        raise ValueError(f"{name} is an adapter, which a divided model cannot take. Merge it with `hybridlm export`.")
    with base_of_adapter(folder, options.base) as (base, revision):
        return _checked(Source(base, revision, folder))


def _checked(source: Source) -> Source:
    if (kind := AutoConfig.from_pretrained(**_place(source.base), revision=source.revision).model_type) not in FAMILIES:
        raise ValueError(f"{source.base} is a {kind} model. Serve it with `transformers serve`.")
    return source


def _place(name: str) -> dict[str, object]:
    """Returns from_pretrained's arguments for a folder, a hub id or a GGUF file."""
    path = Path(name)
    folder, file = (str(path.parent), {"gguf_file": path.name}) if path.is_file() else (name, {})
    return {"pretrained_model_name_or_path": folder, "trust_remote_code": False, **file}


def _load_model(name: str, dtype: str | torch.dtype, **options: object) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(**_place(name), dtype=dtype, **options)


def _load_drafter(name: str, model: PreTrainedModel) -> PreTrainedModel:
    """What is not a model of our families is taken for a block drafter, which refuses another by its keys."""
    if Path(name).is_file() or PreTrainedConfig.get_config_dict(name)[0].get("model_type") in FAMILIES:
        return _load_model(name, model.dtype, device_map=model.device)
    return BlockDrafter.from_pretrained(name, dtype=model.dtype, device_map=model.device)


@contextmanager
def running(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, options: Options) -> Iterator[Service]:
    drafting, assistant = GenerationConfig(), None
    if options.drafter == "lookup":
        drafting.prompt_lookup_num_tokens = _LOOKUP_DRAFTS
    elif options.drafter == "mtp":
        drafting.use_mtp = True
    elif options.drafter is not None:
        assistant = _load_drafter(options.drafter, model)
    batching = ContinuousBatchingConfig(
        max_requests_per_batch=options.max_requests_per_batch,
        max_batch_tokens=options.max_batch_tokens,
        max_memory_percent=options.max_memory_percent,
        max_queue_size=UNBOUNDED,
        disable_nccl_graph_mixing=False,
    )
    adapters = load_adapters(model, options.name, options.adapters)
    manager = model.eval().init_continuous_batching(drafting, batching, assistant_model=assistant)
    manager.watches_model = False
    manager.pace_streams(0.0008, 0.1)  # parsing and sending a chunk take the GIL from the engine
    service = Service(manager, tokenizer, options.name, options.max_model_len, adapters)
    manager.warmup()
    manager.start()
    try:
        yield service
    finally:
        manager.stop(hard_stop=True)
